import tracemalloc

import naive
import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.exceptions import NotFittedError

from gpukmeans import KMeans


def check_nearest_centers(X, centers, n, backend):
    model = KMeans.from_centers(centers, **backend.options)
    for rows in (X, X[:11]):  # a few rows take a separate code path
        indices, distances = map(backend.numpy, model.nearest_centers(backend.asarray(rows), n))
        matrix = naive.squared_distances(rows, centers)
        order = np.argsort(matrix, kind="stable").astype("i4")
        np.testing.assert_array_equal(indices, order[:, :n], strict=True)
        np.testing.assert_array_equal(distances, np.sqrt(np.sort(matrix)[:, :n]), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("n_rows", "n_features", "k", "n"),
    [(1, 1, 1, 1), (65, 3, 257, 5), (33, 17, 40, 40), (7, 769, 61, 2), (130, 40, 1500, 70), (2, 8, 13, 12)],
)
def test_equals_the_sorted_distance_matrix(backend, dtype, n_rows, n_features, k, n):
    rng = np.random.default_rng(0)
    check_nearest_centers(
        rng.normal(size=(n_rows, n_features)).astype(dtype),
        rng.normal(size=(k, n_features)).astype(dtype),
        n,
        backend,
    )


@pytest.mark.parametrize("n_features", [2, 35])
def test_the_lowest_index_wins_a_tie(backend, n_features):
    rng = np.random.default_rng(1)
    centers = rng.integers(2, size=(30, n_features))[rng.integers(30, size=300)].astype(float)
    check_nearest_centers(rng.integers(3, size=(70, n_features), dtype=np.uint8), centers, 9, backend)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_features", [3, 50])
def test_centers_at_almost_equal_distances(backend, dtype, n_features):
    rng = np.random.default_rng(2)
    centers = rng.normal(size=(200, n_features))
    centers /= np.linalg.norm(centers, axis=1, keepdims=True)
    X = rng.normal(size=(60, n_features)) * 10.0 ** rng.integers(-16, 0, size=(60, 1))
    check_nearest_centers(X.astype(dtype), centers.astype(dtype), 6, backend)


@pytest.mark.parametrize("n_features", [5, 40])
@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [("f4", 1, 1e5), ("f4", 1e30, 0), ("f4", 1e-30, 0), ("f8", 1e140, 0), ("f8", 1e-162, 0), ("f8", 0, 1)],
)
def test_extreme_values(backend, n_features, dtype, scale, offset):
    X = (np.random.default_rng(3).normal(size=(90, n_features)) * scale + offset).astype(dtype)
    check_nearest_centers(X[30:], X[:50], 4, backend)


@pytest.mark.parametrize("n_features", [5, 40])
@pytest.mark.parametrize("far", [0, 40, 70])
def test_an_outlier_among_the_rows_or_the_centers(backend, n_features, far):
    X = np.random.default_rng(4).normal(size=(90, n_features)).astype(np.float32)
    X[far] += 1e15
    check_nearest_centers(X[30:], X[:50], 4, backend)


@pytest.mark.parametrize(
    ("metric", "storage"),
    [(metric, np.asarray) for metric in ("cosine", "manhattan")]
    + [(metric, sparse.csr_array) for metric in ("euclidean", "cosine")],
)
def test_other_metrics_and_sparse_rows(kernels, metric, storage):
    rng = np.random.default_rng(5)
    X, centers = rng.normal(size=(40, 9)) * (rng.uniform(size=(40, 9)) < 0.6), rng.normal(size=(11, 9))
    X[3] = 0
    model = KMeans.from_centers(centers, metric=metric, kernels=kernels)
    indices, distances = model.nearest_centers(storage(X), 3)
    matrix = np.nan_to_num(cdist(X, centers, metric.replace("manhattan", "cityblock")), nan=1)
    np.testing.assert_array_equal(indices, np.argsort(matrix, kind="stable")[:, :3])
    np.testing.assert_array_equal(indices[:, 0], model.predict(storage(X)))
    np.testing.assert_allclose(distances, np.sort(matrix)[:, :3])


def test_rows_in_chunks():
    X = np.random.default_rng(6).normal(size=(50, 4))
    model, chunked = KMeans.from_centers(X[:9]), pytest.importorskip("dask.array").from_array(X, (17, 4))
    for actual, expected in zip(model.nearest_centers(chunked, 2), model.nearest_centers(X, 2), strict=True):
        np.testing.assert_array_equal(actual.compute(), expected, strict=True)


def test_allocates_no_distance_matrix(kernels):
    X = np.random.default_rng(7).normal(size=(8000, 4)).astype(np.float32)
    model = KMeans.from_centers(X[:2000], kernels=kernels, n_jobs=2)
    model.nearest_centers(X, 3)  # compiles
    tracemalloc.start()
    model.nearest_centers(X, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8000 * 2000 * X.itemsize / 2


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (4, ValueError), (1.5, TypeError)])
def test_rejects_an_invalid_n(n, error):
    with pytest.raises(error, match="^n "):
        KMeans.from_centers(np.eye(3)).nearest_centers(np.eye(3), n)


def test_needs_a_fit():
    with pytest.raises(NotFittedError):
        KMeans().nearest_centers(np.eye(3), 1)
