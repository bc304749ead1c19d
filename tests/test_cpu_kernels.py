"""The tuned CPU kernels match the portable ones bit for bit, on inputs that stress their error bounds."""

import naive
import numba
import numpy as np
import pytest
from checks import STRATEGIES, force_quantized_search
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist, squareform

from gpukmeans import KMeans, kmeans_plusplus
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.fixed_point import FixedPointFormat, MagnitudeRange, SumFormats
from gpukmeans.kernels.portable.assignment import AssignmentKernels
from gpukmeans.kernels.portable.seeding import SeedKernels
from gpukmeans.kernels.portable.sums import SumKernels


def make_blobs(rng, n_rows, n_features):
    """Far apart, so that most of the work can be pruned."""
    return (
        rng.normal(size=(n_rows, n_features))
        + 30 * rng.normal(size=(12, n_features))[rng.integers(12, size=n_rows)]
    )


def make_grid(rng, n_rows, n_features):
    """Exact ties everywhere."""
    return rng.integers(-2, 3, (n_rows, n_features)) * 1.0


def make_collinear(rng, n_rows, n_features):
    """The triangle inequality holds with equality."""
    return rng.integers(-500, 500, (n_rows, 1)) * rng.normal(size=n_features)


def make_simplex(rng, n_rows, n_features):
    """Every center is about as far as every other."""
    return np.eye(n_features)[rng.integers(n_features, size=n_rows)] + 1e-7 * rng.normal(
        size=(n_rows, n_features)
    )


def make_tight_blobs(rng, n_rows, n_features):
    """Blobs a few float32 ulps wide: dot products cancel for any choice of origin."""
    return (
        1e-3 * rng.normal(size=(n_rows, n_features))
        + 1e4 * rng.normal(size=(3, n_features))[rng.integers(3, size=n_rows)]
    )


def make_half_integers(rng, n_rows, n_features):
    """The int8 or int16 rounding error is maximal, and has the same sign in every column of a row."""
    max_value = rng.choice([127, 255, 2047, 32767])
    X = rng.integers(-3, 4, (n_rows, n_features)) + rng.choice([-0.499, 0.499], (n_rows, 1))
    X[:, 0] = rng.choice([-max_value, max_value], n_rows)
    return X


def make_corners(rng, n_rows, n_features):
    """Every column at its extreme, where integer products and their sums are largest."""
    return rng.choice([-1.0, 1.0], (n_rows, 1)) * np.where(rng.random((n_rows, n_features)) < 0.05, -1, 1)


def make_outliers(rng, n_rows, n_features):
    """A few rows that sampling misses, and that would dominate a shared scale."""
    X = rng.standard_cauchy((n_rows, n_features))
    X[rng.integers(n_rows, size=3)] *= 1e12
    return X


def make_mixed_scales(rng, n_rows, n_features):
    return rng.normal(size=(n_rows, n_features)) * rng.permutation(np.logspace(-12, 12, n_features))


def make_subnormal(rng, n_rows, n_features):
    """Subnormal in float32, among rows whose squares merely underflow."""
    return rng.normal(size=(n_rows, n_features)) * rng.choice([1e-43, 1e-39, 1e-22], (n_rows, 1))


def make_huge(rng, n_rows, n_features):
    """Even differences overflow float32."""
    return rng.uniform(-3e38, 3e38, (n_rows, n_features)) * rng.choice([1, 1e-19, 1e-38], (n_rows, 1))


def make_mixed_magnitudes(rng, n_rows, n_features):
    """A quarter of the rows are so small that the shifts of their centers underflow float32."""
    return rng.normal(size=(n_rows, n_features)) * rng.choice([1e20, 1e20, 1e20, 1e-30], (n_rows, 1))


def make_duplicates(rng, n_rows, n_features):
    return rng.normal(size=(60, n_features))[rng.zipf(1.3, n_rows) % 60]


UINT8_GENERATORS = [make_blobs, make_grid, make_collinear, make_corners, make_duplicates]
GENERATORS = [
    *UINT8_GENERATORS,
    make_simplex,
    make_tight_blobs,
    make_half_integers,
    make_outliers,
    make_mixed_scales,
    make_subnormal,
    make_huge,
    make_mixed_magnitudes,
]
parametrize_generators = pytest.mark.parametrize(
    ("make_rows", "dtype"),
    [
        (make_rows, dtype)
        for dtype in ("f4", "f8", "u1")
        for make_rows in (UINT8_GENERATORS if dtype == "u1" else GENERATORS)
    ],
)
# (n_features, k): at and just past multiples of the vector and tile sizes.
SHAPES = [(1, 5), (2, 24), (3, 70), (8, 260), (17, 2), (33, 17), (64, 129), (131, 9), (259, 33)]


def cast_rows(X, dtype):
    return (np.rint((X - X.min()) * (255 / np.ptp(X))) if dtype == "u1" else X).astype(dtype)


def generate_cases(make_rows, dtype, n_rows):
    """Yield `rng`, `X` and `k` for each of SHAPES."""
    for n_features, k in SHAPES:
        rng = np.random.default_rng([GENERATORS.index(make_rows), n_features])
        yield rng, cast_rows(make_rows(rng, n_rows + int(rng.integers(64)), n_features), dtype), k


def get_kernel_pair(interface, X, k):
    """The portable kernels, and the tuned ones as a long fit would get them."""
    problem = ProblemSize(*X.shape, k, X.dtype.char, pass_count=40)
    portable, tuned = (
        Backend(np, "cpu", "cpu", name, problem, 2).get(interface) for name in ("portable", "tuned")
    )
    assert type(tuned) is not type(portable)
    return portable, tuned


def generate_centers(rng, X, k):
    """Yield centers that take Lloyd steps, interleaved with moves that stale bounds would miss."""
    dtype, max_value = naive.center_dtype(X), 3e38
    centers = X[rng.choice(len(X), k, replace=False)].astype(dtype)
    for move in [None, *rng.permutation(8).repeat(2), None]:
        labels = yield centers
        new, (a, b) = centers.astype("f8"), rng.choice(k, 2, replace=False)
        match move:
            case 0:  # onto a row of another cluster
                new[a] = X[rng.integers(len(X))]
            case 1:  # a tie for every row of a cluster
                new[a] = new[b]
            case 2:
                new[[a, b]] = new[[b, a]]
            case 3:  # beyond the range of the rows
                new[a] = 1e3 * np.abs(X).max().astype("f8") * rng.normal(size=X.shape[1])
            case 4:  # one ulp, which breaks ties
                new += np.spacing(centers) * rng.integers(-1, 2, new.shape)
            case 5:  # directly toward another center, so that the shift bound is tight
                new[a] += 0.45 * (new[b] - new[a])
            case _:
                sums, sizes = np.zeros_like(new), np.bincount(labels, minlength=k)
                np.add.at(sums, labels, X)
                new[sizes > 0] = sums[sizes > 0] / sizes[sizes > 0, None]
        centers = new.clip(-max_value, max_value).astype(dtype)


@numba.njit
def add_squared_differences(X, columns, totals):
    for i in range(len(X)):
        for t in range(len(columns)):
            for j in range(columns.shape[1]):
                totals[i, j] += (X[i, t] - columns[t, j]) ** 2


def compute_expected_labels(X, centers):
    """`naive.assign`'s labels, compiled: with this many ties, it and the portable search take minutes."""
    totals = np.zeros((len(X), len(centers)))
    add_squared_differences(X.astype("f8"), centers.T.astype("f8", order="C"), totals)
    return totals.argmin(axis=1).astype("i4")


def make_assigners(X, k):
    """A tuned `assign` for each of STRATEGIES, regardless of which one this shape would select."""

    def make_assigner(strategy, kernels):
        def assign(*args):
            with force_quantized_search(strategy):
                return kernels.assign(X, *args)

        return assign

    return {
        strategy: make_assigner(strategy, get_kernel_pair(AssignmentKernels, X, k)[1])
        for strategy in STRATEGIES
    }


@parametrize_generators
def test_labels_as_centers_move(make_rows, dtype):
    for rng, X, k in generate_cases(make_rows, dtype, 700):
        tuned, labels, trajectory = make_assigners(X, k), None, generate_centers(rng, X, k)
        cache_bytes_per_row = int(rng.choice([4, 16, 32, 5 * X.shape[1] + 48], p=[0.1, 0.1, 0.2, 0.6]))
        for step in range(18):
            centers = trajectory.send(labels)
            labels = compute_expected_labels(X, centers)
            for strategy, assign in tuned.items():
                assert_array_equal(
                    assign(centers, cache_bytes_per_row), labels, f"{strategy}, {X.shape}, step {step}"
                )


@parametrize_generators
def test_labels_and_distances_of_rows_on_a_boundary(make_rows, dtype):
    for _, X, k in generate_cases(make_rows, dtype, 600):
        centers = X[:k].astype(naive.center_dtype(X))
        distances = squareform(pdist(centers.astype("f8")))
        X[-k:] = centers / 2 + centers[np.where(distances > 0, distances, np.inf).argmin(axis=1)] / 2
        labels = compute_expected_labels(X, centers)
        for strategy, assign in make_assigners(X, k).items():
            assert_array_equal(assign(centers), labels, f"{strategy}, {X.shape}", strict=True)
        portable, tuned = pair = get_kernel_pair(AssignmentKernels, X, k)
        for kernels in pair:
            assert_array_equal(kernels.assign(X[-9:], centers), labels[-9:], X.shape, strict=True)
        for arguments in [(centers, labels), (centers[:1], None), (centers[:1].astype("f8") / 3, None)]:
            assert_array_equal(
                tuned.compute_distances(X, *arguments), portable.compute_distances(X, *arguments), strict=True
            )


@pytest.mark.parametrize("n_features", [3, 70])
def test_change_of_k_or_dtype_resets_bounds(n_features):
    X = make_blobs(np.random.default_rng(0), 900, n_features).astype("f4")
    tuned = make_assigners(X, 100)
    for k, dtype in [*[(100, "f4")] * 3, *[(100, "f8")] * 3, (101, "f8"), (1, "f4"), (300, "f4")]:
        centers = (X[:k] + np.float64(0.1)).astype(dtype)
        for assign in tuned.values():
            assert_array_equal(assign(centers, 4 * n_features + 32), compute_expected_labels(X, centers))


@pytest.mark.parametrize("cache_bytes_per_row", [0, 16, 32])
def test_centers_share_bounds_in_groups(cache_bytes_per_row):
    X = np.random.default_rng(0).integers(200, size=(20_300, 2)).astype("f4")
    _, tuned = get_kernel_pair(AssignmentKernels, X[:300], 20_000)
    for centers in X[300:] + np.float32([0, 0.1, 0.2, 0.5])[:, None, None]:
        assert_array_equal(
            tuned.assign(X[:300], centers, cache_bytes_per_row), compute_expected_labels(X[:300], centers)
        )


@parametrize_generators
def test_seeding_keeps_exact_distances_and_finds_the_best_gain(make_rows, dtype):
    for rng, X, k in generate_cases(make_rows, dtype, 300):
        weights = rng.choice([0, 1e-3, 1, 50], len(X)) if rng.random() < 0.5 else None
        portable, tuned = pair = get_kernel_pair(SeedKernels, X, k)
        for kernels in pair:
            kernels.initialize(X, weights, naive.squared_distances(X, X[:1])[:, 0])
        for _ in range(3):
            uniforms = np.append(rng.random(11), 1e-12)
            candidates = portable.sample_rows(uniforms)
            assert_array_equal(tuned.sample_rows(uniforms), candidates)
            if candidates is None:
                break
            for kernels in pair:
                kernels.set_candidates(candidates)
            for positions in np.split(np.arange(12), 3):
                expected, gains = portable.compute_gains(positions), tuned.compute_gains(positions)
                close = expected >= expected.max() * (1 - 1e-6)
                if close.sum() > 1:
                    assert_allclose(gains[close], expected[close], rtol=1e-11)
                assert (gains[~close] < gains[close].max() * (1 - 1e-7)).all()
                for kernels in pair:
                    kernels.add(positions[expected.argmax()])
                assert_array_equal(
                    tuned.get_min_distances(np.arange(len(X))), portable.get_min_distances(np.arange(len(X)))
                )


@parametrize_generators
def test_sums_as_rows_change_cluster(make_rows, dtype):
    for rng, X, k in generate_cases(make_rows, dtype, 70):
        k = min(k, 70)
        portable, tuned = pair = get_kernel_pair(SumKernels, X, k)
        weights = rng.lognormal(0, 3, len(X)) if rng.random() < 0.5 else None
        value_range = portable.compute_range(X)
        weight_extent = MagnitudeRange(1, 1) if weights is None else portable.compute_range(weights)
        assert tuned.compute_range(X) == value_range
        formats = SumFormats(
            *(
                FixedPointFormat.from_range(each, 53, len(X))
                for each in (value_range.multiply(weight_extent), weight_extent)
            )
        )
        centers, labels = X[:k].astype(naive.center_dtype(X)), rng.integers(k, size=len(X), dtype="i4")
        results = []
        new_labels = np.where(rng.random(len(X)) < 0.2, np.roll(labels, 1), labels)
        for kernels in pair:
            sums = kernels.allocate_sums(k, X.shape[1], formats)
            kernels.move_rows(sums, X, weights, kernels.move_rows(sums, X, weights, None, labels), new_labels)
            results.append([sums.values, sums.weights, *kernels.update(sums, centers, X[:1].astype("f8"))])
        np.testing.assert_equal(*results)


@pytest.mark.parametrize(
    ("make_rows", "dtype", "n_rows", "n_features", "k"),
    [
        (make_blobs, "u1", 40_000, 3, 30),
        (make_tight_blobs, "f4", 12_000, 8, 50),
        (make_outliers, "f8", 20_000, 19, 7),
        (make_collinear, "f4", 17_000, 64, 30),
        (make_blobs, "f8", 5_000, 210, 40),
        (make_corners, "u1", 300, 4_100, 25),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_fits_with_threads_and_batched_seeding(make_rows, dtype, n_rows, n_features, k):
    X = cast_rows(make_rows(np.random.default_rng(0), n_rows, n_features), dtype)
    results = []
    for kernels in ["portable", "tuned"]:
        options = {"kernels": kernels, "device": "cpu", "n_jobs": 3}
        start, indices = kmeans_plusplus(X, k, random_state=0, **options)
        model = KMeans(k, init=start, tol=0, max_iter=8, **options).fit(X)
        results.append([indices, model.cluster_centers_, model.labels_, model.inertia_, model.history_])
    np.testing.assert_equal(*results)


def test_large_sums_are_split_by_cluster(monkeypatch):
    monkeypatch.setattr("gpukmeans.kernels.cpu.sums.MAX_PRIVATE_SIZE", 40)
    monkeypatch.setattr("gpukmeans.kernels.threads.MIN_WORK_PER_TASK", 100)
    rng, k = np.random.default_rng(0), 13
    X = rng.integers(-99, 100, size=(3001, 19)).astype("f4")  # integers, whose sums are exact
    _, tuned = get_kernel_pair(SumKernels, X, k)
    formats = SumFormats(FixedPointFormat.from_range(tuned.compute_range(X), 24, len(X)))
    sums, summed_labels = tuned.allocate_sums(k, X.shape[1], formats), None
    for _ in range(3):
        labels = rng.integers(k, size=len(X), dtype="i4")
        summed_labels = tuned.move_rows(sums, X, None, summed_labels, labels)
        assert_array_equal(summed_labels, labels)
        assert_array_equal(sums.weights[:, 0], np.bincount(labels, minlength=k))
        expected = [X[labels == j].sum(axis=0) for j in range(k)]
        assert_array_equal(tuned.limbs_to_float64(sums.values, formats.values), expected)
