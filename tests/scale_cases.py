"""Rows, models and comparisons for the tests of disk, Dask and checkpoints."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import gpukmeans

K = 7
X = gpukmeans.datasets.blobs(3000, 5, 4, random_state=0)[0].astype(np.float32)
WEIGHTS = np.random.default_rng(0).uniform(size=len(X)) * (np.arange(len(X)) >= 700)
START = X[:K]
GAUSSIAN_START = {
    "weights_init": np.full(K, 1 / K),
    "means_init": START,
    "precisions_init": np.tile(np.eye(5), (K, 1, 1)),
}
MODELS = {
    "hard": lambda **options: gpukmeans.KMeans(K, init=START, **options),
    "cosine": lambda **options: gpukmeans.KMeans(K, init=START, metric="cosine", **options),
    "soft": lambda **options: gpukmeans.SoftKMeans(K, init=START, **options),
    "gaussian": lambda **options: gpukmeans.GaussianMixture(K, **GAUSSIAN_START, **options),
}


def assert_same_fit(model, expected):
    """Hard models add exactly, so their bits agree. The others add floats, in block order."""
    assert model.n_iter_ == expected.n_iter_
    if not hasattr(model, "predict_proba"):
        assert_array_equal(model.cluster_centers_, expected.cluster_centers_, strict=True)
        assert_array_equal(np.asarray(model.labels_), expected.labels_, strict=True)
        assert_allclose(model.cluster_sizes_, expected.cluster_sizes_, 1e-12)
        assert_allclose(model.inertia_, expected.inertia_, 1e-12)
    elif hasattr(model, "means_"):
        assert_allclose(model.means_, expected.means_, atol=1e-4)
        assert_allclose(model.covariances_, expected.covariances_, atol=1e-4)
    else:
        assert_allclose(model.cluster_centers_, expected.cluster_centers_, atol=1e-4)
