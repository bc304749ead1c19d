"""Each family of Triton kernels against a naive reference. Sizes are small enough for the interpreter."""

from fractions import Fraction

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans.arrays import to_numpy
from gpukmeans.data.source import get_streamed_cache_bytes
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.dispatch import choose_backend
from gpukmeans.kernels.fixed_point import FixedPointFormat, SumFormats
from gpukmeans.kernels.portable.assignment import AssignmentKernels
from gpukmeans.kernels.portable.normalize import NormalizeKernels
from gpukmeans.kernels.portable.seeding import SeedingPlan, SeedKernels
from gpukmeans.kernels.portable.sums import SumKernels
from gpukmeans.kernels.registry import get_tuned_class

pytestmark = pytest.mark.gpu

feature_counts = pytest.mark.parametrize("n_features", [3, 12])  # by direct differences, and on tensor cores


def make_tuned_kernels(family):
    """An instance that has skipped the self check, so that no fallback can hide a fault."""
    backend = choose_backend(None, ProblemSize(1, 1, 1, "f"), "cuda", "tuned", None)
    return get_tuned_class("cuda", family)(backend)


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def assert_finds_nearest(X, centers, cache_bytes_per_row=0):
    assignment = make_tuned_kernels(AssignmentKernels)
    rows, points = assignment.backend.store(X), assignment.backend.store(centers)
    labels, (expected, distances) = (
        assignment.assign(rows, points, cache_bytes_per_row),
        naive.assign(X, centers),
    )
    assert labels.dtype == np.int32
    assert_array_equal(to_numpy(labels), expected)
    assert_array_equal(to_numpy(assignment.compute_distances(rows, points, labels)), distances)


@pytest.mark.parametrize(
    ("n", "n_features", "k"),
    [(1, 1, 1), (513, 2, 17), (9, 8, 3), (1, 9, 1), (129, 17, 17), (70, 16, 257), (30, 65, 65), (20, 129, 3)],
)
def test_awkward_shapes(n, n_features, k):
    # Rows near the origin and centers far from it would favour a center that is only zero padding.
    assert_finds_nearest(
        draw_normal(n, n_features).astype("f4"), (draw_normal(k, n_features, seed=1) + 5).astype("f4")
    )


def test_a_streamed_block_leaves_no_packed_copy_on_the_device():
    assignment = make_tuned_kernels(AssignmentKernels)
    rows = assignment.backend.store(draw_normal(20, 16))
    assignment.assign(rows, rows[:2], get_streamed_cache_bytes(16))
    assert assignment.filter is None


def test_no_rows_launch_nothing():
    assignment = make_tuned_kernels(AssignmentKernels)
    rows = assignment.backend.store(draw_normal(2, 3))
    assert assignment.compute_distances(rows[:0], rows, assignment.assign(rows[:0], rows)).shape == (0,)


@feature_counts
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "uint8", "int64", "bool"])
def test_every_type_of_row(n_features, dtype):
    pytest.importorskip("ml_dtypes")
    X = (np.maximum(draw_normal(60, n_features), 0) * 60).astype(dtype)
    assert_finds_nearest(X, (X[:5].astype("f8") + 0.25).astype("f4" if "16" in dtype else "f8"))


@feature_counts
@pytest.mark.parametrize(
    ("scale", "offset", "dtype"),
    [
        (1, 1e5, "f4"),
        (1, 1.7e12, "f8"),
        (1, 300, "f2"),
        (1e30, 0, "f4"),
        (1e-30, 0, "f4"),
        (1e-41, 0, "f4"),
        (1e140, 0, "f8"),
        (1e-162, 0, "f8"),
    ],
)
def test_extreme_values(n_features, scale, offset, dtype):
    X = (draw_normal(60, n_features) * scale + offset).astype(dtype)
    assert_finds_nearest(X, X[:6].astype(naive.center_dtype(X)))


@feature_counts
def test_outliers_beyond_the_range_of_float16(n_features):
    X = draw_normal(60, n_features).astype("f4")
    X[[1, 2, 31, 32, 33]] *= np.array([1e15, 1e4, 1e15, 1e6, 1e3], "f4")[:, None]
    assert_finds_nearest(X, X[:6])


@feature_counts
def test_columns_of_very_different_scale(n_features):
    X = (draw_normal(60, n_features) * np.logspace(-9, 9, n_features)).astype("f4")
    assert_finds_nearest(X, X[:6])


@feature_counts
def test_the_lowest_index_wins_a_tie(n_features):
    rng = np.random.default_rng(0)
    centers = (2 * rng.integers(-1, 2, (140, n_features)) + 1000).astype("f4")
    centers[[7, 63, 64, 127, 128, 139]] = centers[2]
    X = (centers[rng.integers(140, size=60)] + centers[2]) / 2
    assert_finds_nearest(X, centers)


@feature_counts
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_rows_at_every_small_distance_from_a_boundary(n_features, dtype):
    centers, along = draw_normal(2, n_features), draw_normal(200, n_features, seed=1)
    across = centers[1] - centers[0]
    steps = np.logspace(-17, -1, 200) * (-1) ** np.arange(200) - along @ across / (across @ across)
    X = centers.mean(axis=0) + along + np.outer(steps, across)
    assert_finds_nearest(X.astype(dtype), centers.astype(dtype))


def test_the_filter_decides_most_rows():
    assignment, X = make_tuned_kernels(AssignmentKernels), (draw_normal(256, 32) + 1000).astype("f4")
    assignment.assign(assignment.backend.store(X), assignment.backend.store(X[:16]), cache_bytes_per_row=100)
    assert to_numpy(assignment.filter.state)[-2:].sum() < 256 / 20


def test_a_kept_copy_serves_centers_that_have_moved_far():
    assignment, X = make_tuned_kernels(AssignmentKernels), draw_normal(60, 12).astype("f4")
    rows = assignment.backend.store(X)
    for centers in X[:5], X[5:9] * 1e4, X[:7] * 1e-6:
        labels = assignment.assign(rows, assignment.backend.store(centers), cache_bytes_per_row=48)
        assert_array_equal(to_numpy(labels), naive.assign(X, centers)[0])


def test_rows_packed_a_piece_at_a_time(monkeypatch):
    monkeypatch.setattr("gpukmeans.kernels.cuda.assignment.SCRATCH_BYTES", 112 * 33)
    X = draw_normal(70, 13).astype("f4")
    assert_finds_nearest(X, X[[0, 1, 2, 1]])


@pytest.mark.parametrize("bad", [None, np.nan, -np.inf])
def test_extents(bad):
    kernels, X = make_tuned_kernels(SumKernels), draw_normal(700, 3).astype("f4")
    X[5] = 0
    X[-1, -1] = bad or X[-1, -1]
    largest, smallest = kernels.compute_range(kernels.backend.store(X))
    assert_array_equal([largest, smallest], [np.abs(X).max(), np.nanmin(np.abs(X[X != 0]))])


def compute_exact_sums(values, labels, k):
    return [[sum(map(Fraction, column)) for column in values[labels == j].T] for j in range(k)]


def as_fractions(parts, grid):
    units = np.array([Fraction(unit) for unit in grid.units])
    return np.moveaxis(to_numpy(parts).astype(object), 1, -1).dot(units).tolist()


@pytest.mark.parametrize(
    ("n", "n_features", "weighted", "copies"),
    [(1100, 1, False, True), (150, 5, True, True), (20, 130, True, False)],
)
def test_sums_are_exact_as_rows_join_and_move(n, n_features, weighted, copies):
    rng, kernels, k = np.random.default_rng(0), make_tuned_kernels(SumKernels), 4
    backend, X = kernels.backend, draw_normal(n, n_features).astype("f4")
    X[3] = 1e15
    weights = rng.choice([0, 0.1, 1, 7.5], n) if weighted else np.ones(n)
    products = X * weights[:, None]
    formats = SumFormats(
        *(
            FixedPointFormat.from_range(kernels.compute_range(backend.store(part)), 53, n)
            for part in (products, weights)
        )
    )
    kernels.min_copied_rows = 0 if copies else n + 1
    sums, counted, labels = kernels.allocate_sums(k, n_features, formats), None, rng.integers(k - 1, size=n)
    for fraction in 0, 0.3, 0:
        labels = np.where(rng.random(n) < fraction, rng.integers(k - 1, size=n), labels)
        device_weights = backend.store(weights) if weighted else None
        counted = kernels.move_rows(
            sums, backend.store(X), device_weights, counted, backend.asarray(labels, np.int32)
        )
        assert_array_equal(to_numpy(counted), labels)
        assert as_fractions(sums.values, formats.values) == compute_exact_sums(products, labels, k)
        assert [[size] for size in as_fractions(sums.weights, formats.weights)] == compute_exact_sums(
            weights[:, None], labels, k
        )

    arguments = sums, backend.store(X[-k:]), backend.store(draw_normal(1, n_features))
    found, expected = kernels.update(*arguments), SumKernels(backend).update(*arguments)
    assert_array_equal(to_numpy(found.centers)[-1], X[-1])  # an empty cluster keeps its center
    assert_array_equal(to_numpy(found.centers), to_numpy(expected.centers))
    assert_array_equal(to_numpy(found.weights), to_numpy(expected.weights))
    assert_allclose(to_numpy(found.shifts), to_numpy(expected.shifts), rtol=1e-12)
    terms = to_numpy(expected.weights) * to_numpy(expected.shifts)
    assert (
        abs(to_numpy(found.between_sum_of_squares - expected.between_sum_of_squares)) <= 1e-12 * terms
    ).all()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_unit_rows_have_the_portable_bits(dtype):
    X, kernels = draw_normal(70, 11).astype(dtype), make_tuned_kernels(NormalizeKernels)
    portable, result = NormalizeKernels(kernels.backend.on_host()), np.dtype(naive.center_dtype(X))
    X[0], X[1, 0], X[2, 0], X[3] = 0, np.nan, np.inf, X[3] * np.finfo(dtype).smallest_normal
    X[4:30] = portable.normalize(X[4:30], result)
    unit = to_numpy(kernels.normalize(kernels.backend.store(X), result))
    assert_array_equal(unit, portable.normalize(X, result), strict=True)
    assert_allclose(np.linalg.norm(unit[3:], axis=1), 1, rtol=1e-6)


def select_seeds(kernels, X, weights, plan):
    """The seeds after row 0, and the next random number."""
    store, rng = kernels.backend.store, np.random.RandomState(0)
    closest = naive.squared_distances(X, X[:1])[:, 0]
    kernels.initialize(store(X), None if weights is None else store(weights), store(closest))
    return kernels.select_seeds(plan, rng), rng.uniform()


def assert_selects_portable_seeds(X, weights, plan):
    kernels = make_tuned_kernels(SeedKernels)
    seeds, next_number = select_seeds(kernels, X, weights, plan)
    assert (seeds, next_number) == select_seeds(SeedKernels(kernels.backend.on_host()), X, weights, plan)
    return seeds


@feature_counts
@pytest.mark.parametrize("weighted", [False, True])
def test_seeds_and_random_numbers_are_the_portable_ones(n_features, weighted):
    X = (draw_normal(600, n_features) + 1e3).astype("f4")
    weights = np.random.default_rng(0).choice([0, 0.3, 5], 600) if weighted else None
    seeds = assert_selects_portable_seeds(X, weights, SeedingPlan(20, 3, 12, 1e-9))
    assert len(seeds) == 19 and (weights is None or weights[seeds].all())


@pytest.mark.parametrize(("outlier", "scale"), [(1e15, 1), (1e150, 1), (1, 1e-158), (1, 1e140)])
def test_seeds_among_extreme_values(outlier, scale):
    X = draw_normal(70, 12) * scale
    X[[9, 40]] *= outlier / 4
    assert_selects_portable_seeds(X, None, SeedingPlan(6, 3, 0, 1e-9))


def test_seeding_ends_when_no_distinct_row_is_left():
    X = np.tile(np.eye(11, dtype="f4"), (4, 1))
    assert len(assert_selects_portable_seeds(X, None, SeedingPlan(14, 2, 8, 1e-9))) == 10
