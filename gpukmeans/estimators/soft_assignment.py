"""The base class of the models that assign each row to every cluster by responsibility."""

from typing import Any

import numpy as np

from gpukmeans.arrays import Array
from gpukmeans.core.moments import estimate_relative_cost, evaluate_block
from gpukmeans.estimators.base import Estimator
from gpukmeans.estimators.inputs import ValidatedInput
from gpukmeans.kernels.kernel_choice import LARGE_SECONDS
from gpukmeans.kernels.portable.mixture import Gaussians, OutputKind

# A large fit has compiled the tuned kernels, so its model selects them for this many times fewer rows.
COMPILED_THRESHOLD_DIVISOR = 200


class SoftAssignmentEstimator(Estimator):
    """Subclasses implement `_make_gaussians`."""

    _stored_private_attributes = {"_fit_was_large": "_fit_was_large"}
    _fit_was_large = False

    def predict_proba(self, X: Any) -> Array:
        """Compute each cluster's responsibility for each row.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)

        Returns
        -------
        responsibilities : array of shape (n_samples, n_clusters)
            Each row sums to 1.

        Examples
        --------
        >>> from gpukmeans import SoftKMeans
        >>> SoftKMeans.from_centers([[0], [2]], beta=1).predict_proba([[1], [2]]).round(2).tolist()
        [[0.5, 0.5], [0.12, 0.88]]
        """
        return self._evaluate(X, "responsibilities")

    def _make_gaussians(self, rows: ValidatedInput) -> Gaussians:
        """The fitted parameters in the kernels' representation."""
        raise NotImplementedError

    @property
    def _has_cross_terms(self) -> bool:
        return False

    def _evaluate(self, X: Any, output: OutputKind, factor: float = 1) -> Array:
        rows = self._prepare_inference_input(X, output_columns=self._k if output == "responsibilities" else 0)
        with rows.source.backend.activated():
            gaussians = self._make_gaussians(rows)
            float_dtype = np.promote_types(gaussians.means.dtype, rows.source.dtype)
            dtype = np.int32 if output == "labels" else float_dtype
            return rows.export(rows.source.collect(evaluate_block, gaussians, output, dtype, factor))

    def _finish_fit(self, X: Any, rows: ValidatedInput) -> None:
        super()._finish_fit(X, rows)
        self._fit_was_large = rows.source.backend.job.portable_seconds > LARGE_SECONDS

    def _prepare_input(
        self, matrix: Array, sample_weight: Any, passes: float, **options: Any
    ) -> ValidatedInput:
        if passes == 1 and self._fit_was_large:
            passes = COMPILED_THRESHOLD_DIVISOR
        passes *= estimate_relative_cost(matrix.shape[1], self._k, self._has_cross_terms)
        return super()._prepare_input(matrix, sample_weight, passes, **options)
