"""Validation of `weights_init`, `means_init` and `precisions_init`."""

from typing import Any

import numpy as np

from gpukmeans.arrays import to_numpy
from gpukmeans.core.mixture import get_covariance_shape, has_cross_terms, invert_cholesky
from gpukmeans.core.mixture_starts import InitialParameters
from gpukmeans.estimators.inputs import as_centers


def validate_initial_parameters(model: Any, n_features: int, dtype: np.dtype) -> InitialParameters:
    """The initial parameters that the `GaussianMixture` `model` was given, as checked host arrays."""
    k, covariance_type = model.n_components, model.covariance_type
    weights = _validate_array(model.weights_init, "weights_init", (k,))
    means = _validate_array(model.means_init, "means_init", (k, n_features))
    precisions = _validate_array(
        model.precisions_init, "precisions_init", get_covariance_shape(covariance_type, k, n_features)
    )
    if weights is not None and (weights.min() < 0 or abs(weights.sum() - 1) > 1e-6):
        raise ValueError(
            f"weights_init should be in the range [0, 1] and sum to 1, but the minimum is "
            f"{weights.min():.5f} and the sum is {weights.sum():.5f}."
        )
    if precisions is not None:
        is_symmetric = not has_cross_terms(covariance_type) or _is_symmetric(precisions)
        if not (is_symmetric and np.isfinite(invert_cholesky(precisions, covariance_type)).all()):
            raise ValueError("precisions_init should be symmetric, positive-definite.")
    return InitialParameters(
        weights, None if means is None else as_centers(means, "means_init", dtype), precisions
    )


def _validate_array(value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
    if value is None:
        return None
    values = np.array(to_numpy(value), np.float64)
    if values.shape != shape:
        raise ValueError(f"{name} should have the shape of {shape}, but got {values.shape}.")
    if not np.isfinite(values).all():
        raise ValueError(f"{name} contains NaN or infinity.")
    return values


def _is_symmetric(matrices: np.ndarray) -> bool:
    """To float32 rounding, on the scale of each row and column."""
    scales = np.sqrt(np.abs(np.diagonal(matrices, axis1=-2, axis2=-1)))
    return bool((np.abs(matrices - matrices.mT) <= 1e-5 * scales[..., None] * scales[..., None, :]).all())
