"""SoftKMeans: MacKay's update, and its two limits."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, pdist
from scipy.special import logsumexp, softmax

from gpukmeans import KMeans, SoftKMeans, load
from gpukmeans.datasets import blobs

FAITHFUL = np.loadtxt(Path(__file__).parents[1] / "examples/faithful.csv", delimiter=",", skiprows=1)
X, _ = blobs(400, 5, 4, spread=4, random_state=0)


def compute_logits(rows, centers, beta):
    return -beta * cdist(rows, centers, "sqeuclidean") / 2


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-4)])
@pytest.mark.parametrize("beta", [0.01, 0.1, 2])
def test_each_update_is_mackay_s(backend, beta, dtype, tolerance):
    rows, weights = X.astype(dtype), np.random.default_rng(0).uniform(0, 3, len(X))
    centers = rows[:5]
    model = SoftKMeans(5, beta=beta, init=centers, max_iter=4, **backend.options)
    for state in model.iter_fit(backend.asarray(rows), sample_weight=backend.asarray(weights)):
        logits = compute_logits(rows, centers, beta)
        responsibilities = softmax(logits, axis=1) * weights[:, None]
        centers = backend.numpy(state.centers)
        assert_allclose(
            centers, responsibilities.T @ rows / responsibilities.sum(axis=0)[:, None], atol=tolerance, rtol=0
        )
        assert_allclose(backend.numpy(state.sizes), responsibilities.sum(axis=0), tolerance)
        assert_allclose(state.inertia, -2 * np.sum(responsibilities * logits) / beta, tolerance)
    assert_allclose(model.history_[-1]["free_energy"], -2 * weights @ logsumexp(logits, 1) / beta, tolerance)
    responsibilities = backend.numpy(model.predict_proba(backend.asarray(rows)))
    assert responsibilities.dtype == centers.dtype == dtype
    assert_allclose(responsibilities, softmax(compute_logits(rows, centers, beta), axis=1), atol=tolerance)
    assert_array_equal(backend.numpy(model.labels_), responsibilities.argmax(axis=1))


@pytest.mark.parametrize("beta", [1e9, 1e308])
def test_a_large_beta_gives_hard_k_means(backend, beta):
    hard = KMeans(6, init=X[:6]).fit(X)
    soft = SoftKMeans(6, beta=beta, init=X[:6], **backend.options).fit(backend.asarray(X))
    assert (soft.n_iter_, soft.inertia_) == (hard.n_iter_, pytest.approx(hard.inertia_))
    assert_allclose(backend.numpy(soft.cluster_centers_), hard.cluster_centers_)
    assert_array_equal(backend.numpy(soft.predict_proba(backend.asarray(X))), np.eye(6)[hard.labels_])


def test_old_faithful_splits_at_the_top_eigenvalue(kernels):
    rows = (FAITHFUL - FAITHFUL.mean(axis=0)) / FAITHFUL.std(axis=0, ddof=1)

    def compute_center_distance(beta):
        model = SoftKMeans(2, beta=beta, tol=1e-14, max_iter=2000, random_state=0, kernels=kernels)
        return pdist(model.fit(rows).cluster_centers_)[0]

    assert compute_center_distance(0.98 / 1.8938) < 1e-4
    assert compute_center_distance(1.02 / 1.8938) > 0.3


def test_the_free_energy_never_increases(kernels):
    model = SoftKMeans(7, beta=0.1, tol=0, max_iter=50, random_state=0, kernels=kernels).fit(X)
    assert np.diff([entry["free_energy"] for entry in model.history_]).max() < 1e-8


@pytest.mark.parametrize("scale", [1e-30, 1e-3, 1e30])
def test_the_default_beta_follows_the_scale(kernels, scale):
    plain, scaled = (
        SoftKMeans(4, random_state=0, kernels=kernels).fit((X * s).astype(np.float32)) for s in (1, scale)
    )
    assert_allclose(scaled.beta_ * scale**2, plain.beta_, 1e-5)
    assert_allclose(scaled.cluster_centers_ / scale, plain.cluster_centers_, atol=1e-4)


@pytest.mark.parametrize("scales", [[1], [1, 1], [1] * 30, [1] + [0.01] * 9, [1, 0]])
def test_the_default_beta_keeps_centers_apart(scales):
    rows = np.random.default_rng(0).uniform(size=(1000, len(scales))) * scales
    model = SoftKMeans(8, tol=1e-8, random_state=0).fit(rows)
    assert pdist(model.cluster_centers_).min() > 0.05


def test_integer_weights_repeat_or_drop_rows(kernels):
    weights, model = (
        np.random.default_rng(0).integers(0, 4, len(X)),
        SoftKMeans(4, init=X[:4], kernels=kernels),
    )
    weighted = dict(vars(model.fit(X, sample_weight=weights)))
    model.fit(np.repeat(X, weights, axis=0))
    for name in ["beta_", "n_iter_", "cluster_centers_", "cluster_sizes_", "inertia_"]:
        assert_allclose(weighted[name], getattr(model, name))


def test_the_best_of_several_starts_is_kept_and_yielded_last():
    model = SoftKMeans(9, n_init=5, random_state=0)
    *states, last = model.iter_fit(X)
    assert sum(state.iteration == 1 for state in states) == 5
    assert_array_equal(last.centers, model.cluster_centers_)
    first = SoftKMeans(9, random_state=0).fit(X)
    assert model.history_[-1]["free_energy"] < first.history_[-1]["free_energy"]


@pytest.mark.parametrize("second", [X[0], np.full(5, 1e6)], ids=["repeated", "far"])
def test_a_repeated_or_distant_initial_center_is_relocated(backend, second):
    model = SoftKMeans(3, init=np.array([X[0], second, X[1]]), **backend.options).fit(backend.asarray(X))
    assert backend.numpy(model.cluster_sizes_).min() > 50


def test_saving_and_from_centers(tmp_path):
    model = SoftKMeans(3, random_state=0).fit(X)
    model.save(tmp_path / "model")
    for copy in [load(tmp_path / "model"), SoftKMeans.from_centers(model.cluster_centers_, beta=model.beta_)]:
        assert_array_equal(copy.predict_proba(X), model.predict_proba(X))
    with pytest.raises(ValueError, match="needs beta"):
        SoftKMeans.from_centers(X[:3])
