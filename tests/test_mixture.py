"""GaussianMixture: published answers, agreement with scikit-learn, and its own interface."""

import inspect
import pickle
from pathlib import Path

import numpy as np
import pytest
import sklearn.mixture
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpukmeans import GaussianMixture, KMeans, SoftKMeans, load
from gpukmeans.datasets import blobs, gaussian_mixture

pytestmark = pytest.mark.filterwarnings("ignore:Best performing initialization")

COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]
FITTED_ATTRIBUTES = ["weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"]
FAITHFUL = np.loadtxt(Path(__file__).parents[1] / "examples/faithful.csv", delimiter=",", skiprows=1)
X, _ = blobs(500, 3, 4, spread=3, random_state=0)


def make_initial_parameters(rows, k, covariance_type):
    n_features, precision = rows.shape[1], 1 / rows.var(dtype=np.float64)
    matrix = precision * (np.eye(n_features) + 0.2 / n_features)
    precisions = {
        "full": np.tile(matrix, (k, 1, 1)),
        "tied": matrix,
        "diag": np.full((k, n_features), precision),
        "spherical": np.full(k, precision),
    }
    return {
        "n_components": k,
        "covariance_type": covariance_type,
        "weights_init": np.full(k, 1 / k),
        "means_init": rows[:k].astype(np.float64),
        "precisions_init": precisions[covariance_type],
    }


def assert_same_fit(actual, reference, tolerance=1e-8, to_host=np.asarray):
    assert (actual.n_iter_, actual.converged_) == (reference.n_iter_, reference.converged_)
    assert_allclose(actual.lower_bound_, reference.lower_bound_, tolerance)
    for name in FITTED_ATTRIBUTES:
        expected = getattr(reference, name)
        assert_allclose(
            to_host(getattr(actual, name)), expected, atol=tolerance * np.abs(expected).max(), rtol=0
        )


def get_expected_failures(estimator):
    return {"check_sample_weight_equivalence_on_dense_data": "repeating rows changes what the seeding draws"}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [GaussianMixture(2), SoftKMeans(3, n_init=2)], expected_failed_checks=get_expected_failures
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_same_parameters_and_defaults():
    actual = inspect.signature(GaussianMixture).parameters
    for name, reference in inspect.signature(sklearn.mixture.GaussianMixture).parameters.items():
        assert (actual[name].default, actual[name].kind) == (reference.default, reference.kind)


def test_old_faithful(backend):
    rows = backend.asarray(FAITHFUL)
    model = GaussianMixture(2, tol=1e-10, random_state=0, **backend.options).fit(rows)
    assert model.score(rows) * len(FAITHFUL) == pytest.approx(-1130.264, abs=5e-4)
    assert_allclose(np.sort(backend.numpy(model.weights_)), [0.35587, 0.64413], atol=1e-5)


def test_tilted_covariances_are_recovered(kernels):
    truth = np.array([[[4, 3.6], [3.6, 4]], [[3, -2.5], [-2.5, 3]]])
    rows, _ = gaussian_mixture([[0, 0], [6, 0]], truth, [12_000, 8_000], random_state=0)
    model = GaussianMixture(2, tol=1e-7, random_state=0, kernels=kernels).fit(rows)
    order = np.argsort(model.means_[:, 0])
    assert_allclose(model.covariances_[order], truth, rtol=0.05)
    assert_allclose(model.weights_[order], [0.6, 0.4], atol=0.01)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_agrees_with_scikit_learn_from_the_same_start(backend, covariance_type):
    start, rows, new = (
        make_initial_parameters(X, 4, covariance_type),
        backend.asarray(X),
        backend.asarray(X * 1.5),
    )
    actual = GaussianMixture(**start, random_state=0, **backend.options).fit(rows)
    reference = sklearn.mixture.GaussianMixture(**start, random_state=0).fit(X)
    assert_same_fit(actual, reference, to_host=backend.numpy)
    assert_allclose(actual.lower_bounds_, reference.lower_bounds_, 1e-10)
    for method in ["predict", "predict_proba", "score_samples"]:
        assert_allclose(
            backend.numpy(getattr(actual, method)(new)), getattr(reference, method)(X * 1.5), 1e-8
        )
    for method in ["score", "bic", "aic"]:
        assert_allclose(getattr(actual, method)(new), getattr(reference, method)(X * 1.5), 1e-10)
    for drawn, expected in zip(actual.sample(50), reference.sample(50), strict=True):
        assert_allclose(backend.numpy(drawn), expected, atol=1e-8)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 3e-4)])
@pytest.mark.parametrize(
    ("n_rows", "n_features", "k", "spread"),
    [(65, 1, 1, 1), (1025, 2, 9, 1), (700, 5, 3, 20), (1100, 17, 5, 20), (1100, 17, 6, 2), (900, 36, 2, 3)],
)
def test_shapes_around_the_tiles(kernels, covariance_type, dtype, tolerance, n_rows, n_features, k, spread):
    rows, _ = blobs(n_rows, n_features, k, spread=spread, random_state=1, dtype=dtype)
    options = make_initial_parameters(rows, k, covariance_type) | {"max_iter": 3, "tol": 0, "reg_covar": 0.01}
    actual = GaussianMixture(**options, kernels=kernels).fit(rows)
    reference = sklearn.mixture.GaussianMixture(**options).fit(exact := rows.astype(np.float64))
    assert_same_fit(actual, reference, tolerance)
    assert (
        {getattr(actual, name).dtype for name in FITTED_ATTRIBUTES}
        == {actual.predict_proba(rows).dtype}
        == {rows.dtype}
    )
    assert_allclose(actual.predict_proba(rows), reference.predict_proba(exact), atol=tolerance)
    assert_allclose(actual.score_samples(rows), reference.score_samples(exact), tolerance)
    assert_array_equal(actual.predict(rows), actual.predict_proba(rows).argmax(axis=1))


@pytest.mark.parametrize("method", ["kmeans", "k-means++", "random", "random_from_data"])
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_the_same_seed_gives_scikit_learn_s_fit(backend, method, covariance_type):
    options = {"covariance_type": covariance_type, "init_params": method, "n_init": 2, "random_state": 3}
    actual = GaussianMixture(3, **options, **backend.options).fit(backend.asarray(X))
    assert_same_fit(actual, sklearn.mixture.GaussianMixture(3, **options).fit(X), 1e-6, backend.numpy)


@pytest.mark.parametrize("method", ["k-means++", "random_from_data"])
def test_a_tied_start_on_rows_does_not_depend_on_the_origin(method):
    options = {"covariance_type": "tied", "init_params": method, "random_state": 3}
    near, far = (GaussianMixture(3, **options).fit(X + offset) for offset in (0, 100))
    assert_allclose(far.means_ - 100, near.means_, atol=1e-8)
    assert near.score(X) > sklearn.mixture.GaussianMixture(3, **options).fit(X).score(X)


@pytest.mark.parametrize("part", ["weights_init", "means_init", "precisions_init"])
def test_a_partial_start(part):
    options = {part: make_initial_parameters(X, 3, "full")[part], "random_state": 0}
    assert_same_fit(
        GaussianMixture(3, **options).fit(X), sklearn.mixture.GaussianMixture(3, **options).fit(X)
    )


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_the_likelihood_never_decreases(kernels, covariance_type):
    model = GaussianMixture(
        6, covariance_type=covariance_type, tol=0, max_iter=60, random_state=0, kernels=kernels
    )
    assert np.diff([*model.fit(X).lower_bounds_, model.score(X)]).min() > -1e-12


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_integer_weights_repeat_or_drop_rows(backend, covariance_type):
    weights, start = (
        np.random.default_rng(0).integers(0, 4, len(X)),
        make_initial_parameters(X, 3, covariance_type),
    )
    rows, repeated = backend.asarray(X), np.repeat(X, weights, axis=0)
    actual = GaussianMixture(**start, **backend.options).fit(rows, sample_weight=backend.asarray(weights))
    reference = sklearn.mixture.GaussianMixture(**start).fit(repeated)
    assert_same_fit(actual, reference, to_host=backend.numpy)
    for method in ["score", "bic", "aic"]:
        assert_allclose(
            getattr(actual, method)(rows, sample_weight=weights), getattr(reference, method)(repeated)
        )


@pytest.mark.parametrize("method", ["kmeans", "k-means++", "random", "random_from_data"])
def test_no_start_uses_a_row_of_zero_weight(method):
    weights = np.arange(len(X)) % 10 == 0
    model = GaussianMixture(5, init_params=method, max_iter=0, random_state=0)
    assert np.abs(model.fit(X + 1e4 * ~weights[:, None], sample_weight=weights).means_).max() < 30


@pytest.mark.parametrize("n_init", [1, 3])
def test_iter_fit_leaves_the_model_as_fit_would(backend, n_init):
    rows, options = backend.asarray(X), {"n_init": n_init, "random_state": 0, **backend.options}
    model, fitted = GaussianMixture(5, **options), GaussianMixture(5, **options).fit(rows)
    first, *_, last = model.iter_fit(rows)
    assert (first.iteration, last.iteration, model.history_) == (1, fitted.n_iter_, fitted.history_)
    assert backend.numpy(last.sizes).sum() == pytest.approx(len(X))
    assert_array_equal(backend.numpy(last.centers), backend.numpy(fitted.means_))
    assert_array_equal(backend.numpy(last.covariances), backend.numpy(fitted.covariances_))


def test_warm_start_continues_the_fit():
    single_fit = GaussianMixture(4, max_iter=6, tol=0, random_state=0).fit(X)
    split_fit = GaussianMixture(4, max_iter=3, tol=0, random_state=0, warm_start=True).fit(X).fit(X)
    assert_array_equal(split_fit.covariances_, single_fit.covariances_)
    with pytest.raises(ValueError, match="2 features"):
        split_fit.fit(X[:, :2])
    with pytest.raises(ValueError, match="from 4 components to 5"):
        split_fit.set_params(n_components=5).fit(X)


def test_reaching_max_iter_warns():
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        assert not GaussianMixture(4, max_iter=1).fit(X).converged_


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_saved_and_pickled_models_predict_the_same(backend, covariance_type, tmp_path):
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0, **backend.options)
    expected = backend.numpy(model.fit(backend.asarray(X)).score_samples(backend.asarray(X)))
    model.save(tmp_path / "model")
    for copy in [load(tmp_path / "model"), pickle.loads(pickle.dumps(model))]:
        assert_allclose(copy.score_samples(X), expected, 1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights_init": [0.5, 0.6]}, "sum to 1"),
        ({"weights_init": [1.5, -0.5]}, "range"),
        ({"means_init": np.zeros((2, 2))}, r"means_init should have the shape of \(2, 3\)"),
        ({"means_init": np.full((2, 3), np.nan)}, "means_init contains NaN"),
        ({"precisions_init": np.ones((2, 3, 3))}, "positive-definite"),
        ({"precisions_init": [np.eye(3), np.tri(3) + np.eye(3)]}, "symmetric"),
        ({"precisions_init": [1, 0], "covariance_type": "spherical"}, "positive"),
        ({"n_components": 501}, "n_samples=500 should be >= n_components=501"),
    ],
)
def test_a_bad_start_is_rejected(options, message):
    model = GaussianMixture(**{"n_components": 2, **options})
    with pytest.raises(ValueError, match=message):
        model.fit(X)
    with pytest.raises(NotFittedError):
        model.sample()


def test_inconsistent_attributes_are_rejected():
    with pytest.raises(ValueError, match="covariance_type='diag'"):
        GaussianMixture(2).fit(X).set_params(covariance_type="diag").predict(X)


def test_a_mixture_built_by_setting_its_attributes(tmp_path):
    reference, actual = sklearn.mixture.GaussianMixture(3, random_state=0).fit(X), GaussianMixture(3)
    for name in FITTED_ATTRIBUTES:
        setattr(actual, name, getattr(reference, name))
    actual.save(tmp_path / "model")
    for model in (actual, load(tmp_path / "model")):
        assert_allclose(model.score_samples(X), reference.score_samples(X))
        assert model.sample(4)[0].shape == (4, 3)


def test_backend_names_the_kernels_of_the_mixture_and_not_of_its_start():
    KMeans(3, kernels="tuned", refine=False).fit(X)  # once loaded, these take small jobs too
    assert "portable" in GaussianMixture(3).fit(X).backend_
    assert "tuned" in GaussianMixture(3, kernels="tuned").fit(X).backend_
