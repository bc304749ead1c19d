"""Compare a KMeans fit with the naive reference."""

from contextlib import contextmanager
from unittest import mock

import naive
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import KMeans

STRATEGIES = ["int16", "int8"]


@contextmanager
def force_quantized_search(strategy):
    """Make the tuned CPU search prune, with the codes that `strategy` names, however small the input."""
    from gpukmeans.kernels.cpu import assignment, bounds, brute_force

    with (
        mock.patch.object(brute_force, "MAX_CYCLES", 0),
        mock.patch.object(assignment, "_is_tiny", lambda n_rows, n_features, k: n_rows < 4),
        mock.patch.object(
            bounds,
            "_is_int8_faster",
            lambda *_, evaluated_fraction: strategy == "int8" and bounds.HAS_INT8_DOT,
        ),
        mock.patch.object(bounds, "MIN_PRUNED_CENTERS", 2),
    ):
        yield


def fit(backend, X, start, weights=None, **options):
    model = KMeans(len(start), init=start, **backend.options, **options)
    return model.fit(backend.asarray(X), sample_weight=backend.asarray(weights))


def assert_consistent(backend, model, X, weights=None):
    """Labels, sizes and inertia match the model's centers exactly."""
    rows, centers = backend.asarray(X), backend.numpy(model.cluster_centers_)
    labels, distances = naive.assign(X, centers)
    costs = distances if weights is None else distances * weights
    assert centers.dtype == naive.center_dtype(X)
    assert_array_equal(backend.numpy(model.labels_), labels)
    assert_array_equal(backend.numpy(model.predict(rows)), labels)
    assert_allclose(backend.numpy(model.cluster_sizes_), np.bincount(labels, weights, len(centers)), 1e-12)
    assert_allclose(backend.numpy(model.cluster_inertia_), np.bincount(labels, costs, len(centers)), 1e-10)
    assert_allclose(model.inertia_, costs.sum(), 1e-10)
    assert model.inertia_ == -model.score(rows, sample_weight=backend.asarray(weights))


def assert_matches_reference(backend, X, start, weights=None, **options):
    """Fit from `start`, compare everything with naive Lloyd, and return the model."""
    model, expected = fit(backend, X, start, weights, **options), naive.lloyd(X, start, weights, **options)
    assert model.n_iter_ == expected.n_iter
    assert_array_equal(backend.numpy(model.labels_), expected.labels)
    # The reference's float64 sums have rounding errors relative to each column's typical magnitude.
    typical = np.median(np.abs(np.asarray(X, np.float64)), axis=0)
    tolerance = 2 * np.spacing(np.abs(expected.centers)) + 1e-13 * (typical + np.abs(expected.centers))
    error = np.abs(backend.numpy(model.cluster_centers_) - expected.centers)
    assert (error <= tolerance).all(), f"centers differ by up to {error.max()}"
    assert_consistent(backend, model, X, weights)
    return model
