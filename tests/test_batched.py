import itertools

import naive
import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from gpukmeans import KMeans, kmeans_batched
from gpukmeans.core import batched

CODE_PATHS = {"batched": {}, "threaded": {"THREAD_WORK_THRESHOLD": 0}, "serial": {"DEVICE_WORK_THRESHOLD": 0}}


@pytest.fixture(params=CODE_PATHS)
def code_path(request, monkeypatch):
    for name, value in CODE_PATHS[request.param].items():
        monkeypatch.setattr(batched, name, value)


def make_problems(count, n, n_features, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(count, n, n_features)) + 3 * rng.integers(3, size=(count, n, 1))).astype(dtype)


def assert_equals_single_fits(actual, X, starts, **options):
    for centers, labels, inertia, rows, start in zip(*actual, X, starts, strict=True):
        model = KMeans(len(start), init=start, kernels="portable", **options).fit(rows)
        np.testing.assert_array_equal(centers, model.cluster_centers_, strict=True)
        np.testing.assert_array_equal(labels, model.labels_, strict=True)
        assert inertia == pytest.approx(model.inertia_, rel=1e-13, abs=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "n_features", "k"), [(33, 1, 3), (50, 3, 1), (41, 17, 9)])
def test_each_problem_is_the_naive_fit(backend, dtype, n, n_features, k):
    X = make_problems(4, n, n_features, dtype)
    actual = kmeans_batched(backend.asarray(X), k, backend.asarray(X[:, :k]), **backend.options)
    for centers, labels, inertia, rows in zip(*map(backend.numpy, actual), X, strict=True):
        expected = naive.lloyd(rows, rows[:k])
        np.testing.assert_array_equal(labels, expected.labels)
        np.testing.assert_allclose(centers, expected.centers, rtol=1e-6, atol=1e-12)
        assert inertia == pytest.approx(expected.inertia)


@pytest.mark.parametrize("options", [{}, {"tol": 0.05}, {"tol": 0}, {"max_iter": 2}])
def test_each_problem_has_the_single_fits_bits_whatever_its_scale(kernels, code_path, options):
    X = make_problems(6, 70, 3) * np.array([1, 1e-9, 7e3, 1e40, 0.3, 1e-60])[:, None, None]
    actual = kmeans_batched(X, 5, X[:, :5], kernels=kernels, **options)
    assert_equals_single_fits(actual, X, X[:, :5], **options)


def test_empty_clusters_are_relocated_as_in_the_single_fit(backend):
    X = make_problems(4, 40, 2)
    starts = X[:, :5].copy()
    starts[0, 1:3], starts[2, 3:] = starts[0, 0], 1e3
    actual = kmeans_batched(backend.asarray(X), 5, backend.asarray(starts), **backend.options)
    assert_equals_single_fits(map(backend.numpy, actual), X, starts)


@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.int64, np.float64])
def test_ties_and_duplicates(kernels, dtype):
    X = np.random.default_rng(1).integers(3, size=(25, 12, 2)).astype(dtype)
    X = X * 0.1 if dtype == np.float64 else X
    assert_equals_single_fits(kmeans_batched(X, 6, X[:, :6], kernels=kernels), X, X[:, :6])


@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_features", [1, 6, 33])
def test_rows_almost_midway_between_centers(kernels, dtype, n_features):
    rng = np.random.default_rng(n_features)
    starts = rng.normal(size=(12, 5, n_features))
    X = (starts[:, rng.integers(5, size=67)] + starts[:, rng.integers(5, size=67)]) / 2
    X += rng.normal(size=X.shape) * 10.0 ** rng.integers(-16, -4, size=(12, 67, 1))
    X[0::4, 0] += 1e4  # the filter's origin is far from the other rows
    X[1::4, 9] += 1e15
    starts[2::4, 3] = 1e30
    X, starts = X.astype(dtype), starts.astype(dtype)
    assert_equals_single_fits(
        kmeans_batched(X, 5, starts, max_iter=2, kernels=kernels), X, starts, max_iter=2
    )


def test_rows_that_lie_on_their_centers_leave_them_in_place(kernels):
    starts = np.random.default_rng(0).uniform(size=(8, 4, 3))
    centers, _, inertia = kmeans_batched(np.tile(starts, (1, 7, 1)), 4, starts, kernels=kernels)
    np.testing.assert_array_equal(centers, starts)
    assert not inertia.any()


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_too_few_distinct_rows_warn_once(kernels, code_path, init):
    X = make_problems(4, 20, 2)
    X[1], X[3] = 0, X[3, :2].repeat(10, axis=0)
    with pytest.warns(ConvergenceWarning, match="2 of the problems, first in problem 1") as caught:
        centers, _, inertia = kmeans_batched(X, 3, init, random_state=0, kernels=kernels)
    assert len(caught) == 1
    assert np.isfinite(centers).all()
    assert (inertia == 0).tolist() == [False, True, False, True]


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_a_seed_gives_the_same_labels_on_every_backend(backend, init):
    X = make_problems(5, 77, 3, np.float32)
    expected = kmeans_batched(X, 9, init, random_state=4, kernels="portable", n_jobs=1)
    actual = kmeans_batched(backend.asarray(X), 9, init, random_state=4, n_jobs=3, **backend.options)
    np.testing.assert_array_equal(backend.numpy(actual.labels), expected.labels)
    assert (kmeans_batched(X, 9, init, random_state=5).labels != expected.labels).any()


def test_random_initial_centers_are_distinct_and_uniform():
    rows = batched._draw_distinct_indices(20_000, 5, 3, np.random.RandomState(0))
    subsets, counts = np.unique(np.sort(rows), axis=0, return_counts=True)
    assert subsets.tolist() == list(map(list, itertools.combinations(range(5), 3)))
    np.testing.assert_allclose(counts, 2000, rtol=0.1)


def test_seeding_finds_small_far_groups(kernels, code_path):
    groups = np.repeat(np.arange(6), [50, 1, 2, 1, 30, 1])
    X = make_problems(10, len(groups), 2) + 1e4 * groups[:, None]
    _, labels, _ = kmeans_batched(X, 6, max_iter=1, random_state=0, kernels=kernels)
    assert all(len(set(zip(actual, groups, strict=True))) == 6 for actual in labels)


def test_a_large_batch_is_split(kernels, monkeypatch):
    monkeypatch.setattr(batched, "MAX_ROWS_PER_CALL", 70)
    X = make_problems(5, 30, 2)
    assert_equals_single_fits(kmeans_batched(X, 3, X[:, :3], kernels=kernels), X, X[:, :3])


def test_a_transposed_read_only_view_and_one_start_for_all(kernels):
    X = make_problems(60, 4, 2, np.float32).transpose(1, 0, 2)
    X.setflags(write=False)
    start = [[0, 0], [3, 3], [6, 6]]
    assert_equals_single_fits(kmeans_batched(X, 3, start, kernels=kernels), X, [np.array(start)] * 4)


@pytest.mark.parametrize(
    ("X", "k", "options", "message"),
    [
        (np.ones((4, 2)), 2, {}, r"\(batch, rows, width\)"),
        (np.ones((0, 4, 2)), 2, {}, "non-empty"),
        (np.ones((2, 4, 2)), 5, {}, "4 rows"),
        (np.ones((2, 4, 2)), 0, {}, "k == 0"),
        (np.ones((2, 4, 2)), 2, {"init": np.ones((3, 2, 2))}, "init has shape"),
        (np.ones((2, 4, 2)), 2, {"init": np.full((2, 2), np.nan)}, "init contains NaN"),
        (np.ones((2, 4, 2)), 2, {"init": "first"}, "init must be"),
        (np.ones((2, 4, 2)), 2, {"max_iter": 0}, "max_iter"),
        ([[[1.0], [2.0]], [[3.0], [np.nan]]], 2, {}, "NaN at row 3"),
    ],
)
def test_invalid_input_is_rejected(X, k, options, message):
    with pytest.raises(ValueError, match=message):
        kmeans_batched(X, k, **options)
