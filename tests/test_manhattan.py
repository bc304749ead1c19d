"""K-medians."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

from gpukmeans import KMeans


def compute_distances(X, centers):
    X, centers = np.asarray(X, np.float64), np.asarray(centers, np.float64)
    return sum(np.abs(X[:, column, None] - centers[:, column]) for column in range(X.shape[1]))


def fit_reference(X, start):
    """The fixed point's centers, and the inertia before each update."""
    centers, inertias = start, []
    while True:
        matrix = compute_distances(X, centers)
        inertias.append(matrix.min(axis=1).sum())
        groups = [X[matrix.argmin(axis=1) == j].astype(np.float64) for j in range(len(start))]
        new = np.array([np.median(group, axis=0) for group in groups], start.dtype)
        if np.array_equal(new, centers):
            return centers, inertias
        centers = new


def make_model(k, **options):
    return KMeans(k, metric="manhattan", **{"tol": 0, "random_state": 0, **options})


def make_heavy_tailed_rows(n, n_features, seed=0):
    rng = np.random.default_rng(seed)
    return 3 * rng.normal(size=(5, n_features))[rng.integers(5, size=n)] + rng.standard_t(2, (n, n_features))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_follows_the_reference_with_weights_as_repeats(backend, dtype, weighted):
    X = make_heavy_tailed_rows(150, 3).astype(dtype)
    repeats = np.random.default_rng(1).integers(0, 4, len(X)) if weighted else np.ones(len(X), int)
    start, weights = X[repeats > 0][:4], backend.asarray(repeats if weighted else None)
    centers, inertias = fit_reference(np.repeat(X, repeats, axis=0), start)
    model, rows = make_model(4, init=start, **backend.options), backend.asarray(X)
    states = list(model.iter_fit(rows, sample_weight=weights))
    np.testing.assert_array_equal(backend.numpy(model.cluster_centers_), centers)
    np.testing.assert_allclose([state.inertia for state in states], inertias, rtol=1e-12)
    np.testing.assert_array_equal(backend.numpy(model.labels_), compute_distances(X, centers).argmin(axis=1))
    np.testing.assert_allclose(
        backend.numpy(model.transform(rows)), cdist(X, centers, "cityblock"), rtol=1e-6
    )
    assert model.inertia_ == -model.score(rows, sample_weight=weights)


@pytest.mark.parametrize(
    "X",
    [
        pytest.param(make_heavy_tailed_rows(3001, 1), id="width 1"),
        pytest.param(make_heavy_tailed_rows(2500, 17).astype(np.float32), id="width 17"),
        pytest.param((make_heavy_tailed_rows(500, 3) + 1e5).astype(np.float32), id="offset"),
        pytest.param((make_heavy_tailed_rows(500, 3) * 1e30).astype(np.float32), id="huge"),
        pytest.param((make_heavy_tailed_rows(500, 3) * 1e-40).astype(np.float32), id="subnormal"),
        pytest.param(np.clip(make_heavy_tailed_rows(900, 4) + 4, 0, 8).astype(np.uint8), id="ties"),
        pytest.param(np.sort(make_heavy_tailed_rows(2000, 2), axis=0)[::-1], id="sorted"),
    ],
)
def test_hard_inputs(kernels, X):
    start = X[:: len(X) // 3][:3].astype(np.float32 if X.dtype == np.float32 else np.float64)
    centers, inertias = fit_reference(X, start)
    model = make_model(3, init=start, kernels=kernels).fit(X)
    np.testing.assert_array_equal(model.cluster_centers_, centers)
    np.testing.assert_array_equal(model.labels_, compute_distances(X, centers).argmin(axis=1))
    assert model.inertia_ == pytest.approx(inertias[-1], rel=1e-12)


@pytest.mark.parametrize("k", [1, 3, 257])
@pytest.mark.parametrize("scale", [1.0, 3e37])
@pytest.mark.parametrize("center_type", [np.float32, np.float64])
def test_labels_that_float32_cannot_decide(kernels, k, scale, center_type):
    rng = np.random.default_rng(k)
    X = (rng.integers(-9, 10, (333, 9)) * 0.7 * scale).astype(np.float32)
    centers = (rng.integers(-9, 10, (k, 9)) * 0.7 * scale).astype(center_type)
    model = KMeans.from_centers(centers, metric="manhattan", kernels=kernels)
    np.testing.assert_array_equal(model.predict(X), compute_distances(X, centers).argmin(axis=1))
    np.testing.assert_array_equal(model.distances(X), compute_distances(X, centers).min(axis=1))


@pytest.mark.parametrize("weight", [0.1, 1e-200, 3e100])
def test_equal_weights_of_any_size_change_no_median(kernels, weight):
    X = make_heavy_tailed_rows(1000, 2)
    model = make_model(1, kernels=kernels).fit(X, sample_weight=weight)
    np.testing.assert_array_equal(model.cluster_centers_[0], np.median(X, axis=0))


def test_an_outlier_neither_moves_a_center_nor_ends_the_fit(kernels):
    X = make_heavy_tailed_rows(2000, 2)
    fits = [
        make_model(5, init=X[:5], tol=1e-4, kernels=kernels).fit(np.vstack([X, [[far, far]]]))
        for far in (1e6, 1e15)
    ]
    assert fits[0].n_iter_ > 3
    np.testing.assert_array_equal(fits[0].cluster_centers_, fits[1].cluster_centers_)


def test_seeds_are_drawn_by_manhattan_distance():
    from gpukmeans.core.kmeans_plusplus import select_greedy_seeds
    from gpukmeans.core.metrics import METRICS
    from gpukmeans.estimators.inputs import Placement, prepare_input

    X, metric, rng = np.array([[0.0, 0], [1, 0], [2, 1]]), METRICS["manhattan"], np.random.RandomState(0)
    block = prepare_input(X, [1e9, 1, 1], metric, Placement(), 2, 1).source.in_memory_block
    second_seeds = [select_greedy_seeds(block, metric, 2, rng, n_trials=1)[1] for _ in range(600)]
    assert np.mean(np.equal(second_seeds, 2)) == pytest.approx(
        3 / 4, abs=0.045
    )  # squares would give 5/6 or 9/10


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("weighted", [False, True])
def test_every_kernel_set_and_thread_count_gives_the_same_bits(dtype, weighted):
    X = make_heavy_tailed_rows(6000, 20).astype(dtype)
    weights = np.random.default_rng(0).uniform(size=len(X)) if weighted else None
    first, *others = (
        make_model(9, max_iter=12, kernels=kernels, n_jobs=n_jobs).fit(X, sample_weight=weights)
        for kernels, n_jobs in [("portable", 1), ("tuned", 1), ("tuned", 3)]
    )
    for other in others:
        np.testing.assert_array_equal(first.cluster_centers_, other.cluster_centers_)
        assert first.history_ == other.history_


def test_an_empty_cluster_is_relocated_to_the_farthest_row_of_positive_weight(backend):
    X, weights = backend.asarray([[0.0], [1], [2], [9], [50]]), backend.asarray([1, 1, 1, 1, 0])
    model = make_model(2, init=[[1], [1]], max_iter=1, **backend.options).fit(X, sample_weight=weights)
    assert backend.numpy(model.cluster_centers_).tolist() == [[1], [9]]


def test_fewer_distinct_rows_than_clusters(kernels):
    with pytest.warns(ConvergenceWarning, match="distinct"):
        model = make_model(3, kernels=kernels).fit(np.tile([[0.1, 2], [3, 4]], (9, 1)))
    assert (model.inertia_, model.n_iter_) == (0, 1)
