"""Refinement and max_samples."""

import naive
import numpy as np
import pytest
import scipy.sparse
from checks import assert_consistent
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import KMeans
from gpukmeans.core.refinement import compute_sweep_budget
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.cpu import hartigan
from gpukmeans.kernels.dispatch import choose_backend
from gpukmeans.kernels.portable.hartigan import MAX_NORM, HartiganKernels


def make_blob_grid(side=7, blob_size=30, seed=0):
    """Rows, and the means of their blobs, which are the best centers. k-means++ seldom finds them all."""
    corners = np.indices((side, side)).reshape(2, -1).T
    blobs = corners[:, None] + np.random.default_rng(seed).normal(0, 0.15, (side**2, blob_size, 2))
    return blobs.reshape(-1, 2), blobs.mean(axis=1)


def compute_inertia(X, centers, weights=1.0):
    return (naive.assign(X, centers)[1] * weights).sum()


def fit_plain_and_refined(k, X, weights=None, **options):
    """A plain fit and a default fit."""
    return [KMeans(k, refine=refine, **options).fit(X, sample_weight=weights) for refine in (False, "auto")]


def test_finds_every_blob(backend):
    X, means = make_blob_grid()
    plain, refined = fit_plain_and_refined(49, backend.asarray(X), random_state=0, **backend.options)
    assert refined.inertia_ <= compute_inertia(X, means) < 0.95 * plain.inertia_
    assert (refined.n_iter_, refined.history_) == (plain.n_iter_, plain.history_)
    assert_consistent(backend, refined, X)


@pytest.mark.parametrize(
    "dtype, scale, shift",
    [("f4", 1, 1e4), ("f4", 1e30, 0), ("f4", 1e-30, 0), ("f8", 1e140, 0), ("f8", 1, 1e11), ("u1", 30, 40)],
)
def test_finds_every_blob_at_any_scale(kernels, dtype, scale, shift):
    X, means = make_blob_grid()
    X = (X * scale + shift).astype(dtype)
    model = KMeans(49, init="random", n_init=1, random_state=0, kernels=kernels).fit(X)
    assert model.inertia_ <= 1.001 * compute_inertia(X, means * scale + shift)


def test_a_far_outlier_does_not_hide_the_blobs(kernels):
    X, means = make_blob_grid()
    plain, refined = fit_plain_and_refined(50, np.vstack([[1e15, 0], X]), random_state=0, kernels=kernels)
    assert refined.inertia_ <= 1.005 * compute_inertia(X, means) < plain.inertia_


@pytest.mark.parametrize("weighted", [False, True])
def test_a_sample_of_many_rows_keeps_a_tiny_cluster(kernels, weighted):
    X, means = make_blob_grid(side=5, blob_size=1300)
    X, means = np.vstack([X, [[60.0, 60.0]]]), np.vstack([means, [[60.0, 60.0]]])
    weights = np.random.default_rng(0).uniform(1, 3, len(X)) if weighted else None
    start = np.vstack([X[:2600:104], X[-1]])
    model = KMeans(26, init=start, refine=True, random_state=0, kernels=kernels)
    assert model.fit(X, sample_weight=weights).inertia_ <= 1.001 * compute_inertia(
        X, means, weights if weighted else 1
    )


def test_follows_the_weights(kernels):
    X, means = make_blob_grid()
    rng = np.random.default_rng(1)
    weights = np.concatenate([rng.uniform(1e-9, 5e-9, len(X)), np.zeros(500), np.full(500, 1e-16)])
    X = np.vstack([X, rng.uniform(1e8, 2e8, (500, 2)), rng.uniform(8, 14, (500, 2))])
    plain, refined = fit_plain_and_refined(49, X, weights, random_state=0, kernels=kernels)
    assert refined.inertia_ <= 1.001 * compute_inertia(X, means, weights) < plain.inertia_


def test_cosine(kernels):
    X, means = (np.column_stack([rows - 3, np.full(len(rows), 20)]) for rows in make_blob_grid())
    X[::100] = 0
    best = KMeans(49, init=means, metric="cosine").fit(X)
    plain, refined = fit_plain_and_refined(49, X, metric="cosine", random_state=0, kernels=kernels)
    assert refined.inertia_ <= best.inertia_ + 1e-4 < plain.inertia_
    assert_allclose(np.linalg.norm(refined.cluster_centers_, axis=1), 1)
    assert_array_equal(refined.labels_, refined.predict(X))


def test_wide_rows_gain_from_single_row_moves(kernels):
    X = np.random.default_rng(0).normal(size=(600, 200))
    plain, refined = fit_plain_and_refined(20, X, random_state=0, kernels=kernels)
    assert refined.inertia_ < 0.995 * plain.inertia_


@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
@pytest.mark.parametrize("seed", range(30))
def test_never_worse_and_the_same_bits_on_any_kernels(seed):
    rng = np.random.default_rng(seed)
    n, n_features = rng.integers(2, 400), rng.choice([2, 3, 8, 17])
    X = [rng.normal, rng.standard_cauchy, lambda size: rng.integers(3, size=size)][seed % 3](
        size=(n, n_features)
    )
    weights = rng.pareto(0.7, n) * (np.arange(n) % 5 != 1) if seed % 2 else None
    k, X = rng.integers(1, min(n, 50) + 1), X.astype(np.float32 if seed % 4 < 2 else np.float64)
    plain, portable = fit_plain_and_refined(k, X, weights, random_state=seed, kernels="portable")
    tuned = KMeans(k, random_state=seed, kernels="tuned").fit(X, sample_weight=weights)
    assert portable.inertia_ <= plain.inertia_
    assert_array_equal(tuned.cluster_centers_, portable.cluster_centers_)
    assert_array_equal(tuned.labels_, naive.assign(X, tuned.cluster_centers_)[0])


@pytest.mark.parametrize("n_features", [1, 2, 5, 64])
def test_the_longest_rows_do_not_overflow_on_any_number_of_threads(n_features):
    rng = np.random.default_rng(n_features)
    X = rng.normal(size=(6001, n_features))
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    scale, weights = MAX_NORM - n_features**0.5, rng.integers(1, 2**31 // len(X), len(X))
    results = []
    for kernels, n_jobs in [("portable", 1), ("tuned", 1), ("tuned", 3)]:
        hartigan_kernels = choose_backend(X, ProblemSize(*X.shape, 1, "d"), "cpu", kernels, n_jobs).get(
            HartiganKernels
        )
        assert isinstance(hartigan_kernels, hartigan.HartiganKernels) == (kernels == "tuned")
        hartigan_kernels.initialize(X, np.zeros(n_features), scale, weights, 801)
        many, few = np.rint(X[:801] * scale), np.rint(X[:3] * scale)
        sweeps = [(0, 0, 6001), (1, 0, 960), (1, 960, 6001), (2, 0, 6001)]
        costs = [hartigan_kernels.sweep(centers, *sweep) for centers in (many, few) for sweep in sweeps]
        results.append([costs, many, few, *hartigan_kernels.get_cluster_statistics(3)])
    for result in results[1:]:
        for actual, expected in zip(result, results[0], strict=True):
            assert_array_equal(actual, expected)


def test_an_empty_cluster_gains_only_the_rows_that_are_nearest_to_it(kernels):
    X = np.array([[-140.0], [-60], [60], [140]])
    hartigan_kernels = choose_backend(X, ProblemSize(4, 1, 1, "d"), "cpu", kernels, None).get(HartiganKernels)
    hartigan_kernels.initialize(X, np.zeros(1), 1.0, np.ones(4, np.int64), 3)
    centers = np.array([[-100.0], [100], [0]])
    for sweep_index in range(4):
        hartigan_kernels.sweep(centers, sweep_index, 0, 4)
    assert hartigan_kernels.get_cluster_statistics(3).weights.tolist() == [2, 2, 0]


def test_the_sweep_budget_is_zero_for_huge_problems():
    assert compute_sweep_budget(5000, 2, 100, 20) > compute_sweep_budget(50_000, 768, 1024, 20) > 0
    assert compute_sweep_budget(500_000, 128, 16_384, 20) == 0


def test_a_given_start_is_refined_only_on_request():
    X, means = make_blob_grid()
    start = X[:490:10]
    plain, default = fit_plain_and_refined(49, X, init=start)
    assert_array_equal(default.cluster_centers_, plain.cluster_centers_)
    assert KMeans(49, init=lambda *_, **__: start, n_init=1).fit(X).inertia_ == plain.inertia_
    assert KMeans(49, init=start, refine=True, random_state=0).fit(X).inertia_ <= compute_inertia(X, means)


@pytest.mark.parametrize(
    "store, options",
    [(np.asarray, {"max_iter": 1}), (np.asarray, {"metric": "manhattan"}), (scipy.sparse.csr_array, {})],
)
def test_unsupported_fits_are_not_refined(store, options):
    plain, default = fit_plain_and_refined(49, store(make_blob_grid()[0]), random_state=0, **options)
    assert_array_equal(default.cluster_centers_, plain.cluster_centers_)


@pytest.mark.parametrize("options", [{}, {"max_samples": 700}])
def test_iter_fit_ends_with_one_state_for_the_result(options):
    X, _ = make_blob_grid()
    model, fitted = KMeans(49, random_state=0, **options), KMeans(49, random_state=0, **options).fit(X)
    states = list(model.iter_fit(X))
    assert len(states) == model.n_iter_ + 1
    assert states[-1].inertia == fitted.inertia_
    assert_array_equal(states[-1].centers, fitted.cluster_centers_)
    assert_array_equal(states[-1].sizes, fitted.cluster_sizes_)


@pytest.mark.parametrize("weighted", [False, True])
def test_max_samples_labels_every_row(backend, weighted):
    X, means = make_blob_grid(side=3, blob_size=300)
    weights = np.random.default_rng(0).integers(3, size=len(X)).astype(float) if weighted else None
    model = KMeans(9, max_samples=600, random_state=0, **backend.options)
    model.fit(backend.asarray(X), sample_weight=backend.asarray(weights))
    assert_consistent(backend, model, X, weights)
    assert 1.001 < model.inertia_ / compute_inertia(X, means, weights if weighted else 1) < 1.1


def test_max_samples_trains_on_that_many_seeded_rows():
    X = np.random.default_rng(0).normal(size=(200, 3))
    fits = [KMeans(5, max_samples=5, random_state=seed).fit(X).cluster_centers_ for seed in (0, 0, 1)]
    assert np.count_nonzero(naive.assign(X, fits[0])[1] == 0) == 5
    assert_array_equal(fits[0], fits[1])
    assert not np.array_equal(fits[0], fits[2])


def test_max_samples_keeps_a_heavy_row_at_its_weight():
    X, weights = np.zeros((5000, 2)), np.ones(5000)
    X[17], weights[17] = 1, 4999
    model = KMeans(1, max_samples=500, random_state=0).fit(X, sample_weight=weights)
    assert_allclose(model.cluster_centers_, 0.5, atol=0.04)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_max_samples_takes_the_same_sparse_and_dense_rows(metric):
    X = scipy.sparse.random_array((400, 12), density=0.5, format="csr", random_state=0)
    model = KMeans(4, metric=metric, max_samples=100, refine=False, random_state=0)
    assert_array_equal(model.fit(X).labels_, model.fit(X.toarray()).labels_)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("weighted", [False, True])
def test_max_samples_brings_dask_rows_into_memory(metric, weighted):
    da = pytest.importorskip("dask.array")
    X, _ = make_blob_grid()
    weights = np.arange(len(X)) % 3.0 if weighted else None
    model = KMeans(12, metric=metric, max_samples=500, random_state=0)
    expected = model.fit(X, sample_weight=weights).labels_
    assert_array_equal(model.fit(da.from_array(X, chunks=400), sample_weight=weights).labels_, expected)


def test_max_samples_at_its_limits():
    X, _ = make_blob_grid(side=3)
    unsampled = KMeans(9, max_samples=len(X), random_state=0).fit(X)
    assert_array_equal(unsampled.cluster_centers_, KMeans(9, random_state=0).fit(X).cluster_centers_)
    with pytest.raises(ValueError, match="max_samples=8 should be >= n_clusters=9"):
        KMeans(9, max_samples=8).fit(X)
