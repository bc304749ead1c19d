import naive
import numpy as np
import pytest
from sklearn import cluster

from gpukmeans import KMeans

TOLERANCE = {np.float32: 3e-6, np.float64: 1e-11}


def check_transform(X, centers, backend):
    model = KMeans.from_centers(centers, **backend.options)
    for rows in (X[:3], X):  # a few rows take a separate code path
        distances = backend.numpy(model.transform(backend.asarray(rows)))
        expected = np.sqrt(naive.squared_distances(rows, centers))
        np.testing.assert_allclose(distances, expected, rtol=TOLERANCE[distances.dtype.type], atol=0)
    return distances


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("n", "n_features", "k"), [(1, 1, 1), (2, 50, 9), (13, 3, 17), (97, 24, 33), (50, 769, 49)]
)
def test_distances_are_right_and_zero_at_a_center(backend, dtype, n, n_features, k):
    rng = np.random.default_rng(0)
    X, centers = (
        rng.normal(size=(n, n_features)).astype(dtype),
        rng.normal(size=(k, n_features)).astype(dtype),
    )
    X[-1] = centers[-1]
    distances = check_transform(X, centers, backend)
    assert (distances.dtype, distances[-1, -1]) == (dtype, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_features", [5, 40])
@pytest.mark.parametrize(
    ("scale", "offset", "outlier"), [(1, 1e5, 0), (1e30, 0, 0), (1e-30, 0, 0), (1, 0, 1e15)]
)
def test_no_digits_are_lost_at_extremes(backend, dtype, n_features, scale, offset, outlier):
    X = np.random.default_rng(1).normal(size=(40, n_features)) * scale + offset
    X[0] += outlier
    check_transform(X.astype(dtype), X[:19].astype(dtype), backend)


@pytest.mark.parametrize(("rows", "centers"), [("u1", "f8"), ("f4", "f8"), ("f8", "f4")])
def test_mixed_types_give_float64(backend, rows, centers):
    X = np.random.default_rng(2).uniform(0, 255, size=(30, 27))
    assert check_transform(X.astype(rows), X[:5].astype(centers), backend).dtype == np.float64


def test_equals_scikit_learn_at_any_thread_count():
    X = np.random.default_rng(3).normal(size=(3001, 30))
    expected = cluster.KMeans(70, init=X[:70], max_iter=1).fit(X)
    results = [
        KMeans.from_centers(expected.cluster_centers_, kernels="tuned", n_jobs=n).transform(X) for n in (1, 3)
    ]
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], expected.transform(X), atol=1e-6)
