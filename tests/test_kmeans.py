"""KMeans against published answers and the naive reference, on every backend."""

from pathlib import Path

import naive
import numpy as np
import pytest
from checks import assert_consistent, assert_matches_reference, fit
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import KMeans
from gpukmeans.datasets import blobs, gaussian_mixture
from gpukmeans.standardize import Standardization


@pytest.fixture(scope="module")
def faithful():
    X = np.loadtxt(Path(__file__).parent.parent / "examples" / "faithful.csv", delimiter=",", skiprows=1)
    return Standardization.from_array(X).apply(X)


def test_old_faithful_matches_r(backend, faithful):
    model = KMeans(2, random_state=0, **backend.options).fit(backend.asarray(faithful))
    sizes = backend.numpy(model.cluster_sizes_)
    order = sizes.argsort()
    assert_array_equal(sizes[order], np.array([98, 174], np.int64), strict=True)
    centers = [[-1.2577669, -1.1993566], [0.7083975, 0.6754997]]
    assert_allclose(backend.numpy(model.cluster_centers_)[order], centers, rtol=0, atol=5e-8)
    assert_allclose(backend.numpy(model.cluster_inertia_)[order], [24.89206, 54.39134], rtol=0, atol=5e-6)


def test_old_faithful_step_by_step(backend, faithful):
    model = KMeans(2, init=[[1, -1], [-1, 1]], **backend.options)
    sizes = [backend.numpy(step.sizes).tolist() for step in model.iter_fit(backend.asarray(faithful))]
    assert sizes[:6] == [[137, 135], [136, 136], [103, 169], [100, 172], [99, 173], [98, 174]]
    assert sizes[-1] == [98, 174]


def test_one_column(backend):
    X, _ = gaussian_mixture([1, -1], [1, 1.5**2], [100, 200], random_state=0)
    assert_matches_reference(backend, X, X[:2])


def test_two_correlated_gaussians(backend):
    covariances = [[[0.1, 0.2], [0.2, 0.5]], [[0.2, -0.2], [-0.2, 0.6]]]
    X, true_labels = gaussian_mixture([[2, 2], [-1, -1]], covariances, [100, 200], random_state=0)
    labels = backend.numpy(KMeans(2, random_state=0, **backend.options).fit_predict(backend.asarray(X)))
    assert max(np.mean(labels == true_labels), np.mean(labels != true_labels)) >= 0.98


@pytest.mark.parametrize("seed", range(12))
def test_random_mixtures_match_the_reference(backend, seed):
    rng = np.random.default_rng(seed)
    n, n_features, k = rng.integers(50, 600), rng.choice([2, 5, 16, 33, 70]), rng.integers(2, 20)
    X, _ = blobs(n, n_features, 6, spread=rng.uniform(1, 9), random_state=rng, dtype=["f4", "f8"][seed % 2])
    weights = rng.exponential(size=n) if seed % 3 == 0 else None
    assert_matches_reference(backend, X, X[:k], weights, tol=rng.choice([0, 1e-4, 1e-2]))


@pytest.mark.parametrize(("n", "n_features", "k"), [(40_000, 3, 40), (20_000, 12, 9), (6_000, 96, 70)])
def test_many_blocks_match_the_reference(backend, n, n_features, k):
    X, _ = blobs(n, n_features, 25, spread=4, random_state=0, dtype="f4")
    assert_matches_reference(backend, X, X[:k], max_iter=6)


def test_iter_fit_and_history_follow_the_reference(backend):
    X, _ = blobs(300, 3, 4, spread=5, random_state=1)
    model, expected = KMeans(5, init=X[:5], **backend.options), naive.lloyd(X, X[:5])
    steps = list(model.iter_fit(backend.asarray(X)))
    assert [step.iteration for step in steps] == list(range(1, expected.n_iter + 1))
    for step, record, expected_step in zip(steps, model.history_, expected.steps, strict=True):
        assert_allclose(backend.numpy(step.centers), expected_step.centers)
        assert_array_equal(backend.numpy(step.sizes), expected_step.sizes)
        assert_allclose([step.inertia, record["inertia"]], expected_step.inertia)
        assert_allclose(record["shift"], expected_step.shift, atol=1e-20)
        assert record["iteration"] == step.iteration


@pytest.mark.parametrize("options", [{}, {"n_init": 3, "init": "random"}, {"max_iter": 2}])
def test_iter_fit_leaves_the_model_as_fit_would(kernels, options):
    X, _ = blobs(400, 2, 9, random_state=2)
    fitted, stepped = (KMeans(9, random_state=0, kernels=kernels, **options) for _ in range(2))
    fitted.fit(X)
    *_, last = stepped.iter_fit(X)
    assert_array_equal(last.centers, fitted.cluster_centers_)
    for name in ["cluster_centers_", "labels_", "inertia_", "n_iter_", "history_"]:
        np.testing.assert_equal(getattr(stepped, name), getattr(fitted, name))


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_fitted_attributes_match_the_centers(backend, init):
    X, _ = blobs(300, 4, 7, spread=2, random_state=3, dtype="f4")
    model = KMeans(7, init=init, n_init=2, random_state=0, **backend.options).fit(backend.asarray(X))
    assert_consistent(backend, model, X)


def test_n_init_keeps_the_best_start():
    X, _ = blobs(300, 2, 8, random_state=4)
    starts = [X[8 * i : 8 * i + 8] for i in range(4)]
    queue = iter(starts)
    model = KMeans(8, init=lambda X, n_clusters, random_state: next(queue), n_init=4, refine=False).fit(X)
    best = min((naive.lloyd(X, start) for start in starts), key=lambda result: result.inertia)
    assert_allclose(model.cluster_centers_, best.centers)
    assert model.n_iter_ == best.n_iter == len(model.history_)


def test_from_centers_predicts_without_a_fit(backend):
    X, _ = blobs(50, 3, 4, random_state=5)
    model, rows = KMeans.from_centers(X[:4]).set_params(**backend.options), backend.asarray(X)
    assert (model.n_clusters, model.n_features_in_) == (4, 3)
    assert_array_equal(backend.numpy(model.predict(rows)), naive.assign(X, X[:4])[0])
    assert_allclose(model.score(rows), -naive.inertia(X, X[:4]))


def test_backend_attribute_names_the_library_and_kernels(backend):
    model = fit(backend, np.eye(3), np.eye(3))
    assert f"{backend.kernels} kernels" in model.backend_
    assert backend.library in model.backend_


def test_auto_takes_the_tuned_kernels_for_large_input():
    X, _ = blobs(500_000, 4, 8, random_state=0, dtype="f4")
    assert "tuned" in KMeans(32, init=X[:32], max_iter=20, device="cpu").fit(X).backend_


@pytest.mark.parametrize("verbose", [0, 1])
def test_progress_shows_only_under_verbose(capsys, faithful, verbose):
    KMeans(2, random_state=0, verbose=verbose).fit(faithful)
    assert any(capsys.readouterr()) == verbose
