"""The kernels for transform, silhouettes, neighbors, Manhattan and sparse rows, against naive code."""

from importlib import import_module

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn import metrics

from gpukmeans import KMeans, silhouette_score
from gpukmeans.arrays import to_numpy
from gpukmeans.core import silhouette
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.dispatch import choose_backend
from gpukmeans.kernels.portable.manhattan import ManhattanKernels, ManhattanSeedKernels
from gpukmeans.kernels.portable.medians import MedianKernels
from gpukmeans.kernels.portable.neighbors import ManhattanNeighborKernels, NeighborKernels
from gpukmeans.kernels.portable.pairwise import PairwiseKernels
from gpukmeans.kernels.portable.segmented_sum import SegmentedSumKernels
from gpukmeans.kernels.portable.sparse import SparseKernels
from gpukmeans.kernels.registry import get_tuned_class

pytestmark = pytest.mark.gpu

TOLERANCES = {np.float32: 3e-6, np.float64: 1e-11}
CUDA_PACKAGE = "gpukmeans.kernels.cuda"


def create_kernels(family):
    """An instance that has skipped the self test, so that no fallback can answer instead."""
    return get_tuned_class("cuda", family)(
        choose_backend(None, ProblemSize(1, 1, 1, "f"), "cuda", "tuned", None)
    )


def upload_arrays(kernels, *arrays):
    return [None if array is None else kernels.backend.store(array) for array in arrays]


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def compute_manhattan_table(X, centers):
    return np.cumsum(np.abs(X.astype(float)[:, None] - centers.astype(float)), axis=2)[..., -1]


def assert_table_is_accurate(X, centers):
    kernels = create_kernels(PairwiseKernels)
    kernels.min_product_terms = 0
    table = to_numpy(kernels.compute_distance_matrix(*upload_arrays(kernels, X, centers)))
    assert table.dtype == centers.dtype
    expected = np.sqrt(naive.squared_distances(X, centers))
    assert_allclose(table, expected, rtol=TOLERANCES[table.dtype.type], atol=0)


@pytest.mark.parametrize(
    ("n_rows", "n_features", "k", "row_dtype", "center_dtype"),
    [(1, 1, 1, "f4", "f4"), (65, 3, 129, "f2", "f4"), (65, 17, 65, "u1", "f8"), (9, 5, 17, "f8", "f8")],
)
def test_direct_table(n_rows, n_features, k, row_dtype, center_dtype):
    X = np.abs(50 * draw_normal(n_rows, n_features)).astype(row_dtype)
    centers = (50 * draw_normal(k, n_features, seed=1)).astype(center_dtype)
    centers[-1] = X[-1]
    assert_table_is_accurate(X, centers)


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e5), (1e30, 0), (1e-30, 0)])
def test_direct_table_at_extremes(scale, offset):
    X = (draw_normal(20, 5) * scale + offset).astype(np.float32)
    assert_table_is_accurate(X, X[:19])


def test_product_table_repairs_inexact_entries(monkeypatch):
    monkeypatch.setattr(f"{CUDA_PACKAGE}.pairwise.CHUNK_ITEMS", 128 * 128)
    X, centers = draw_normal(130, 65) + 3, draw_normal(129, 65, seed=1) + 3
    X[:20] = centers[:20] + np.geomspace(1e-3, 0.5, 20)[:, None] * draw_normal(20, 65, seed=2)
    X[20], X[21] = centers[-1], 3 + 1e4 * np.eye(65)[0]
    X[70] *= 1e15  # out of range, so that its whole tile is recomputed
    assert_table_is_accurate(X.astype(np.float32), centers.astype(np.float32))


def test_product_table_of_rows_with_equal_values():
    X = np.repeat(draw_normal(256, 1), 256, axis=1).astype(np.float32)
    backend = create_kernels(PairwiseKernels).backend
    rows, centers, table = backend.store(X[:128]), backend.store(X[128:]), backend.zeros((128, 128), "f4")
    import_module(f"{CUDA_PACKAGE}.split_product").SplitProduct(backend, rows, centers, None).fill_table(
        rows, table, None
    )
    is_accurate = (table := to_numpy(table)) >= 0
    assert is_accurate.mean() > 0.9
    assert_allclose(table[is_accurate], cdist(X[:128], X[128:])[is_accurate], rtol=TOLERANCES[np.float32])


@pytest.mark.parametrize(("n_rows", "n_features"), [(20, 3), (128, 64)])
def test_cosine_table_with_zero_rows(n_rows, n_features):
    X = draw_normal(2 * n_rows, n_features)
    X = (X / np.linalg.norm(X, axis=1, keepdims=True)).astype(np.float32)
    X[[3, -2]], X[-1] = 0, X[0]
    kernels = create_kernels(PairwiseKernels)
    kernels.min_product_terms = 0
    table = kernels.compute_cosine_matrix(*upload_arrays(kernels, X[:n_rows], X[n_rows:]))
    expected = naive.squared_distances(X[:n_rows], X[n_rows:]) / 2
    expected[3] = expected[:, -2] = 1
    assert_allclose(to_numpy(table), expected, rtol=6e-6, atol=0)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_silhouette_with_clusters_that_span_groups(monkeypatch, metric):
    monkeypatch.setattr(silhouette, "GROUP_ROWS", {"cuda": 17})
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(5), [17, 1, 38, 2, 1]))
    X = draw_normal(len(labels), 2) + labels[:, None]
    score = silhouette_score(X, labels, metric=metric, device="cuda", kernels="tuned")
    expected = metrics.silhouette_score(
        cdist(X, X, metric.replace("manhattan", "cityblock")), labels, metric="precomputed"
    )
    assert score == pytest.approx(expected, abs=1e-12)


def assert_finds_neighbors(X, centers, n, family=NeighborKernels, compute_table=naive.squared_distances):
    kernels, table = create_kernels(family), compute_table(X, centers)
    indices, distances = map(to_numpy, kernels.find_nearest(*upload_arrays(kernels, X, centers), n))
    assert_array_equal(indices, np.argsort(table, kind="stable")[:, :n].astype(np.int32), strict=True)
    assert_array_equal(distances, np.sort(table)[:, :n], strict=True)


@pytest.mark.parametrize(
    ("n_rows", "n_features", "k", "n"), [(1, 1, 1, 1), (5, 130, 257, 5), (3, 3, 40, 40), (2, 8, 300, 33)]
)
def test_neighbors(n_rows, n_features, k, n):
    X, centers = draw_normal(n_rows, n_features), draw_normal(k, n_features, seed=1)
    assert_finds_neighbors(X.astype(np.float32), centers.astype(np.float32), n)


def test_neighbors_in_several_chunks(monkeypatch):
    monkeypatch.setattr(f"{CUDA_PACKAGE}.neighbors.CHUNK_PAIRS", 1)
    assert_finds_neighbors(draw_normal(129, 2), draw_normal(9, 2, seed=1), 2)


def test_lowest_index_wins_among_tied_neighbors():
    rng = np.random.default_rng(0)
    X, centers = rng.integers(3, size=(4, 2), dtype=np.uint8), rng.integers(2, size=(140, 2)).astype(float)
    assert_finds_neighbors(X, centers, 4)
    assert_finds_neighbors(X, centers, 4, ManhattanNeighborKernels, compute_manhattan_table)


def test_neighbors_at_almost_equal_distances():
    centers = draw_normal(30, 4)
    centers /= np.linalg.norm(centers, axis=1, keepdims=True)
    assert_finds_neighbors(draw_normal(4, 4, seed=1) * np.geomspace(1e-15, 1e-2, 4)[:, None], centers, 3)


@pytest.mark.parametrize(("scale", "outlier"), [(1e30, 0), (1e-30, 0), (1, 1e15)])
def test_neighbors_at_extremes(scale, outlier):
    X = draw_normal(24, 4) * scale
    X[[0, -1]] += outlier
    assert_finds_neighbors(X[:4].astype(np.float32), X[4:].astype(np.float32), 3)


@pytest.mark.parametrize(("n_rows", "n_features", "k", "dtype"), [(1, 1, 1, "f8"), (65, 7, 67, "f4")])
def test_manhattan_is_bit_exact(n_rows, n_features, k, dtype):
    X = (draw_normal(n_rows, n_features) * np.geomspace(1e-6, 1e6, n_features)).astype(dtype)
    centers = X[np.random.default_rng(0).integers(n_rows, size=k)]  # with duplicates
    kernels, expected = create_kernels(ManhattanKernels), compute_manhattan_table(X, centers)
    arrays = upload_arrays(kernels, X, centers)
    labels = kernels.assign(*arrays)
    assert_array_equal(to_numpy(labels), expected.argmin(axis=1).astype(np.int32), strict=True)
    assert_array_equal(to_numpy(kernels.compute_distances(*arrays, labels)), expected.min(axis=1))
    assert_array_equal(
        to_numpy(kernels.compute_distance_matrix(*arrays)), expected.astype(dtype), strict=True
    )


@pytest.mark.parametrize("weighted", [False, True])
def test_manhattan_seeding(weighted):
    X, candidates = draw_normal(70, 3), np.array([5, 9, 69])
    weights, table = np.arange(70.0) % 3 if weighted else None, compute_manhattan_table(X, X)
    kernels = create_kernels(ManhattanSeedKernels)
    kernels.initialize(*upload_arrays(kernels, X, weights, table[0]))
    kernels.set_candidates(candidates)
    gains = np.maximum(table[0] - table[candidates], 0)
    assert_allclose(
        kernels.compute_gains(np.arange(3)), gains @ weights if weighted else gains.sum(axis=1), rtol=1e-13
    )
    kernels.add(1)
    assert_array_equal(kernels.get_min_distances(np.arange(70)), np.minimum(table[0], table[9]))


def assert_finds_medians(X, weights, labels, total_weights):
    centers = np.full((len(total_weights), X.shape[1]), 7, naive.center_dtype(X))
    kernels, expected = create_kernels(MedianKernels), centers.copy()
    for cluster in np.flatnonzero(total_weights):
        repeats = (labels == cluster) * (1 if weights is None else weights.astype(int))
        expected[cluster] = np.median(np.repeat(X.astype(float), repeats, axis=0), axis=0) + 0.0
    medians = to_numpy(kernels.update(*upload_arrays(kernels, X, weights, labels, centers), total_weights))
    assert_array_equal(medians, expected, strict=True)
    assert_array_equal(np.signbit(medians), np.signbit(expected))


@pytest.mark.parametrize(
    ("dtype", "scale", "weighted"),
    [("f4", 1e30, False), ("f4", 1e-40, True), ("f8", 1, False), ("f2", 1e-4, False), ("i1", 30, True)],
)
def test_medians(dtype, scale, weighted):
    X, labels = (draw_normal(41, 3) * scale).astype(dtype), np.arange(41, dtype=np.int32) % 3
    X[:30, 0] = -0.0
    weights = np.arange(41.0) % 4 if weighted else None
    total_weights = np.bincount(labels, weights, minlength=4) * np.array([1.0, 1, 0, 1])
    assert_finds_medians(X, weights, labels, total_weights)


def test_medians_over_several_programs_and_column_ranges(monkeypatch):
    monkeypatch.setattr(f"{CUDA_PACKAGE}.medians.MAX_MEDIANS", 2 * 33)
    monkeypatch.setattr(f"{CUDA_PACKAGE}.medians.TILES_PER_PROGRAM", 1)
    X = np.random.default_rng(0).integers(256, size=(20, 34), dtype=np.uint8)
    labels = (np.arange(20) % 3 == 0).astype(np.int32)
    assert_finds_medians(X, None, labels, np.bincount(labels).astype(float))


@pytest.mark.parametrize(("k", "dtype"), [(3, "f4"), (129, "f8")])
def test_sparse_rows(k, dtype):
    X, centers = np.maximum(draw_normal(9, 7), 0).astype(dtype), draw_normal(k, 7, seed=1).astype(dtype)
    X[2], centers[-1] = 0, X[-1]
    actual, expected = (
        KMeans.from_centers(centers, device=device, kernels=kernels)
        for device, kernels in [("cuda", "tuned"), ("cpu", "portable")]
    )
    assert_array_equal(actual.predict(csr_array(X)), naive.assign(X, centers)[0])
    assert_array_equal(actual.transform(csr_array(X)), expected.transform(csr_array(X)), strict=True)


def test_manhattan_fit_equals_the_cpu_fit():
    X = np.random.default_rng(0).integers(50, size=(40, 2)).astype(np.float32)
    options = {"metric": "manhattan", "random_state": 0, "max_iter": 2, "tol": 0}
    expected = KMeans(3, device="cpu", kernels="portable", **options).fit(X)
    actual = KMeans(3, device="cuda", kernels="tuned", **options).fit(X)
    assert_array_equal(actual.labels_, expected.labels_)
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)


@pytest.mark.parametrize(
    "family",
    [
        PairwiseKernels,
        SegmentedSumKernels,
        NeighborKernels,
        ManhattanKernels,
        ManhattanSeedKernels,
        MedianKernels,
        SparseKernels,
    ],
)
def test_self_check_passes(family):
    backend = choose_backend(None, ProblemSize(200, 2, 4, "float32"), "cuda", "tuned", None)
    assert type(backend.get(family)) is get_tuned_class("cuda", family), backend
