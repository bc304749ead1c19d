"""A scikit-learn user changes one import."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpukmeans
from gpukmeans import KMeans
from gpukmeans.datasets import blobs

X, _ = blobs(400, 4, 5, spread=4, random_state=0)


def get_expected_failures(estimator):
    reason = "repeating and shuffling rows changes what the seeding draws"
    return {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [
        *(KMeans(n_init=2, metric=metric) for metric in ("euclidean", "cosine", "manhattan")),
        gpukmeans.MiniBatchKMeans(n_init=2),
    ],
    expected_failed_checks=get_expected_failures,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ["KMeans", "kmeans_plusplus"])
def test_same_parameters_and_defaults(name):
    actual, expected = (
        inspect.signature(getattr(module, name)).parameters for module in (gpukmeans, sklearn.cluster)
    )
    for parameter in expected.values():
        assert (actual[parameter.name].default, actual[parameter.name].kind) == (
            parameter.default,
            parameter.kind,
        )


@pytest.mark.parametrize("options", [{}, {"tol": 0}, {"tol": 0.05}, {"max_iter": 3}, {"algorithm": "elkan"}])
@pytest.mark.parametrize("first", [0, 10, 20])
def test_same_result_from_the_same_start(kernels, options, first):
    start = X[first : first + 7]
    actual = KMeans(7, init=start, kernels=kernels, **options).fit(X)
    expected = sklearn.cluster.KMeans(7, init=start, **options).fit(X)
    assert actual.n_iter_ == expected.n_iter_
    assert_array_equal(actual.labels_, expected.labels_, strict=True)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, atol=1e-12)
    assert_allclose([actual.inertia_, actual.score(X + 1)], [expected.inertia_, expected.score(X + 1)])
    assert_allclose(actual.transform(X), expected.transform(X))


def test_same_relocation_of_an_empty_cluster(kernels):
    start = np.vstack([X[:3], np.full(4, 1e3)])
    actual, expected = (
        KMeans(4, init=start, kernels=kernels).fit(X),
        sklearn.cluster.KMeans(4, init=start).fit(X),
    )
    assert actual.n_iter_ == expected.n_iter_
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_)


def test_a_callable_init_gets_the_rows_k_and_a_random_state():
    def init(rows, n_clusters, random_state):
        return rows[random_state.permutation(len(rows))[:n_clusters]]

    actual = KMeans(4, init=init, n_init=1, random_state=3, refine=False).fit(X)
    expected = sklearn.cluster.KMeans(4, init=init, n_init=1, random_state=3).fit(X)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_)


def test_a_random_state_object_is_advanced():
    model = KMeans(9, random_state=np.random.RandomState(0), max_iter=1)
    first, second = model.fit(X).inertia_, model.fit(X).inertia_
    assert first != second
    assert first == model.set_params(random_state=np.random.RandomState(0)).fit(X).inertia_


def test_pipelines_and_searches():
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=0))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [2, 5]}, cv=2, error_score="raise").fit(X)
    assert search.best_params_ == {"kmeans__n_clusters": 5}
    assert_array_equal(search.predict(X), search.best_estimator_[-1].labels_)


def test_feature_names_and_set_output():
    frame = pd.DataFrame(X, columns=list("abcd"), index=range(100, 500))
    model = KMeans(2, random_state=0).set_output(transform="pandas")
    distances = model.fit_transform(frame)
    assert list(model.feature_names_in_) == list("abcd")
    assert list(distances.columns) == ["kmeans0", "kmeans1"]
    assert distances.index.equals(frame.index)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[list("bacd")])
    assert not hasattr(model.fit(X), "feature_names_in_")


def test_clone_drops_the_fit_and_pickle_keeps_it(backend):
    model = KMeans(3, random_state=0, **backend.options).fit(backend.asarray(X))
    with pytest.raises(NotFittedError):
        clone(model).predict(X)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), backend.numpy(model.labels_))


def test_several_starts_from_one_array_warn():
    with pytest.warns(RuntimeWarning, match="n_init"):
        KMeans(2, init=X[:2], n_init=5).fit(X)


def test_numpy_integers_serve_as_parameters():
    X = np.random.default_rng(0).normal(size=(50, 2))
    plain = KMeans(3, random_state=1).fit(X)
    for n_jobs in np.array([2, -1]):
        model = KMeans(np.int64(3), random_state=np.int64(1), n_jobs=n_jobs).fit(X)
        assert_array_equal(model.cluster_centers_, plain.cluster_centers_)


@pytest.mark.parametrize("seed", [0, 2**32 - 1])
def test_a_callable_init_gets_the_stream_of_its_seed(seed):
    X = np.random.default_rng(0).normal(size=(50, 2))
    options = {
        "init": lambda X, k, random_state: random_state.normal(size=(k, 2)),
        "n_init": 1,
        "max_iter": 1,
    }
    seeded, given = (KMeans(2, random_state=s, **options).fit(X) for s in (seed, np.random.RandomState(seed)))
    assert_array_equal(seeded.cluster_centers_, given.cluster_centers_)


def test_centers_in_a_frame_keep_their_column_names():
    centers = pd.DataFrame({"a": [0, 1], "b": [1, 0]})
    model = KMeans.from_centers(centers)
    assert model.predict(centers).tolist() == [0, 1]
    with pytest.raises(ValueError, match="same order"):
        model.predict(centers[["b", "a"]])


@pytest.mark.parametrize(("value", "weight"), [(1, 1e-320), (1e-100, 1e-200)])
def test_weights_that_would_underflow_are_rejected(value, weight):
    with pytest.raises(ValueError, match="sample_weight .* rescale"):
        KMeans(2).fit(np.eye(3) * value, sample_weight=weight)
