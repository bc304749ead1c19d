"""Edge cases, repeatability and memory bounds of SoftKMeans and GaussianMixture."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_info, threadpool_limits

from gpukmeans import GaussianMixture, SoftKMeans
from gpukmeans.data import streamed
from gpukmeans.datasets import blobs, gaussian_mixture

pytestmark = pytest.mark.filterwarnings("ignore:Best performing initialization", "error::RuntimeWarning")

X, LABELS = blobs(600, 5, 3, random_state=0)


@pytest.fixture(params=["soft", "full", "tied", "diag"])
def make_model(request):
    if request.param == "soft":
        return partial(SoftKMeans, random_state=0)
    return partial(GaussianMixture, covariance_type=request.param, random_state=0)


def get_centers(model):
    return model.means_ if isinstance(model, GaussianMixture) else model.cluster_centers_


def set_fixed_start(model, rows):
    """The model with no randomness left: it starts on the first rows."""
    if isinstance(model, SoftKMeans):
        return model.set_params(init=rows[: model.n_clusters])
    k, n_features = model.n_components, rows.shape[1]
    identity = {
        "full": [np.eye(n_features)] * k,
        "tied": np.eye(n_features),
        "diag": np.ones((k, n_features)),
    }[model.covariance_type]
    return model.set_params(weights_init=np.full(k, 1 / k), means_init=rows[:k], precisions_init=identity)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_a_tight_float32_component_far_from_the_origin(backend, covariance_type):
    rows, labels = gaussian_mixture([[0, 0], [1e4, -1e4]], [1, 1e-4], 2000, random_state=0, dtype=np.float32)
    model = GaussianMixture(
        2, covariance_type=covariance_type, reg_covar=0, random_state=0, **backend.options
    )
    model.fit(backend.asarray(rows))
    actual = backend.numpy(model.covariances_)[np.argsort(backend.numpy(model.means_)[:, 0])]
    expected = [rows[labels == j].var(axis=0, dtype=np.float64) for j in range(2)]
    assert_allclose(
        np.diagonal(actual, axis1=1, axis2=2) if covariance_type == "full" else actual, expected, 1e-4
    )


def test_nearly_dependent_float32_columns_keep_their_likelihood(kernels):
    rows = np.column_stack([X[:, :2], X[:, 0] + X[:, 1]]).astype(np.float32) * 100
    single, double = (
        GaussianMixture(3, random_state=0, kernels=kernels).fit(rows.astype(t)) for t in (np.float32, float)
    )
    assert single.score(rows) == pytest.approx(double.score(rows), abs=0.01)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_collapsing_component_is_regularized_by_reg_covar(backend, dtype):
    rows = backend.asarray(np.vstack([X, np.full((50, 5), 1000.1)]).astype(dtype))
    model = GaussianMixture(4, random_state=0, **backend.options).fit(rows)
    collapsed = backend.numpy(model.covariances_)[backend.numpy(model.means_)[:, 0].argmax()]
    assert_allclose(collapsed, 1e-6 * np.eye(5), atol=1e-12)
    assert np.isfinite(model.score(rows))
    with pytest.raises(ValueError, match="Increase reg_covar"):
        model.set_params(reg_covar=0).fit(rows)


@pytest.mark.parametrize(("dtype", "far"), [(np.float32, 1e8), (np.float32, 3e38), (np.float64, 1e150)])
def test_a_far_row_still_has_responsibilities(make_model, backend, dtype, far):
    model = make_model(3, **backend.options).fit(backend.asarray((X / 1e6).astype(dtype)))
    responsibilities = backend.numpy(
        model.predict_proba(backend.asarray(np.array([[far] * 5, [-far] * 5], dtype)))
    )
    assert_allclose(responsibilities.sum(axis=1), 1, 1e-6)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize("covariance_type", ["full", "spherical"])
def test_extreme_float32_values_give_the_rescaled_fit(kernels, covariance_type, scale):
    model = GaussianMixture(3, covariance_type=covariance_type, reg_covar=0, random_state=0, kernels=kernels)
    expected, rows = model.fit(X).covariances_, (X * scale).astype(np.float32)
    assert_allclose(model.fit(rows).covariances_ / scale**2, expected, atol=1e-5)
    assert len(set(zip(model.predict(rows), LABELS, strict=True))) == 3


def test_float32_rows_around_a_large_offset(make_model, kernels):
    rows = (X + 1e5).astype(np.float32)
    actual, expected = (
        get_centers(make_model(3, kernels=kernels).fit(r)) for r in (rows, rows.astype(float) - 1e5)
    )
    assert_allclose(actual.astype(float) - 1e5, expected, atol=np.spacing(np.float32(1e5)))


def test_one_huge_row_leaves_the_other_centers_accurate(kernels):
    rows = np.vstack([X, np.full(5, 1e15)])
    model = GaussianMixture(4, covariance_type="diag", random_state=0, kernels=kernels).fit(rows)
    expected = [X[j == LABELS, 0].mean() for j in range(3)]
    assert_allclose(np.sort(model.means_[:, 0]), np.sort([*expected, 1e15]), 1e-12)


def test_float32_sums_do_not_drift(kernels):
    rows = np.random.default_rng(0).standard_normal((2_000_000, 1), np.float32) + 1000
    model = set_fixed_start(GaussianMixture(max_iter=1, kernels=kernels), rows).fit(rows)
    assert model.means_[0, 0] == np.float32(rows.mean(dtype=np.float64))
    assert model.covariances_[0, 0, 0] == pytest.approx(rows.var(dtype=np.float64), 1e-5)


@pytest.mark.parametrize("distinct", [1, 2])
def test_too_few_distinct_rows_end_at_once_with_one_warning(make_model, backend, distinct):
    with pytest.warns(ConvergenceWarning, match="distinct") as caught:
        model = make_model(3, **backend.options).fit(backend.asarray(np.tile(X[:distinct], (20, 1))))
    assert len(caught) == 1 and model.n_iter_ <= 2
    assert_allclose(np.unique(backend.numpy(get_centers(model)), axis=0), np.unique(X[:distinct], axis=0))


def test_as_many_rows_as_centers_and_a_constant_column(make_model, kernels):
    rows = np.column_stack([X[:3], np.full(3, 0.1)])
    assert sorted(make_model(3, kernels=kernels).fit_predict(rows)) == [0, 1, 2]


def test_a_component_with_no_responsibility_stays_finite(kernels):
    model = set_fixed_start(GaussianMixture(2, kernels=kernels), np.array([X[0], X[0] + 1e4])).fit(X)
    assert model.weights_[1] < 1e-15
    assert model.score(X) == pytest.approx(GaussianMixture(1).fit(X).score(X))


@pytest.mark.parametrize(
    "store",
    [np.asfortranarray, lambda rows: rows[::-1].copy()[::-1], np.uint8, np.int64],
    ids=["fortran", "reversed", "uint8", "int64"],
)
def test_how_rows_are_stored_changes_nothing(make_model, kernels, store):
    rows = np.round(X * 5 + 100)
    stored = store(rows)
    stored.setflags(write=False)
    actual, expected = (make_model(3, kernels=kernels).fit(given) for given in (stored, rows))
    assert_array_equal(get_centers(actual), get_centers(expected), strict=True)
    assert_array_equal(actual.predict_proba(stored), expected.predict_proba(rows))


@pytest.mark.parametrize("types", [(np.float32, np.float64), (np.float64, np.float32)])
def test_predicting_in_the_other_precision(make_model, kernels, types):
    model = make_model(3, kernels=kernels).fit(X.astype(types[0]))
    assert_allclose(
        model.predict_proba(X.astype(types[1])), model.predict_proba(X.astype(types[0])), atol=1e-5
    )


def test_bad_rows_are_named(make_model):
    rows = X.copy()
    rows[7, 2] = np.nan
    for call in [make_model(3).fit, make_model(3).fit(X).predict_proba]:
        with pytest.raises(ValueError, match="NaN at row 7"):
            call(rows)


@pytest.mark.parametrize(("n_rows", "n_features"), [(30_000, 3), (1500, 150)])
def test_the_same_bits_at_any_thread_count(make_model, kernels, n_rows, n_features):
    rows, _ = blobs(n_rows, n_features, 3, spread=10 * n_features**0.5, random_state=0)
    actual = []
    for thread_count in (1, 2, 5):
        with threadpool_limits(min(thread_count, 2)):
            model = set_fixed_start(
                make_model(3, max_iter=2, kernels=kernels, n_jobs=thread_count), rows / 10
            ).fit(rows)
            actual.append((get_centers(model).tobytes(), model.predict_proba(rows).tobytes(), model.history_))
    assert actual[0] == actual[1] == actual[2]


def test_fits_from_several_threads_agree_and_leave_blas_as_it_was(make_model, kernels):
    expected = get_centers(make_model(3, kernels=kernels).fit(X))
    with threadpool_limits(3, "blas"), ThreadPoolExecutor(4) as pool:
        before = threadpool_info()
        for model in pool.map(
            lambda n: make_model(3, kernels=kernels, n_jobs=n).fit(X), [None, 1, 2, None] * 3
        ):
            assert_array_equal(get_centers(model), expected)
        assert threadpool_info() == before


def test_memory_does_not_grow_with_rows_times_centers(make_model, kernels):
    rows, k = np.random.default_rng(0).standard_normal((40_000, 2)), 200
    model = set_fixed_start(make_model(k, max_iter=1, kernels=kernels), rows)
    model.fit(rows[:300])  # compiles
    tracemalloc.start()
    model.fit(rows).score(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(rows) * k * 2


@pytest.mark.parametrize("storage", ["disk", "dask"])
def test_rows_in_blocks_give_the_same_fit(make_model, storage, tmp_path, monkeypatch):
    monkeypatch.setattr(streamed, "MAX_BLOCK_ROWS", 250)
    np.save(tmp_path / "rows.npy", X)
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r") if storage == "disk" else da.from_array(X, (250, 5))
    weights = np.arange(len(X)) % 3
    actual, expected = (
        set_fixed_start(make_model(3), X).fit(given, sample_weight=weights) for given in (rows, X)
    )
    assert_allclose(get_centers(actual), get_centers(expected), 1e-10)
    assert_allclose(np.asarray(actual.predict_proba(rows)), expected.predict_proba(X), atol=1e-10)
    assert actual.score(rows) == pytest.approx(expected.score(X))
    assert len(set(zip(np.asarray(make_model(3).fit_predict(rows)), LABELS, strict=True))) == 3


def test_a_checkpoint_resumes_to_the_same_bits(make_model, tmp_path):
    options = {"n_init": 2, "tol": 0, "max_iter": 4}
    states = make_model(5, **options, checkpoint=tmp_path / "fit").iter_fit(X)
    assert [next(states).iteration for _ in range(6)] == [1, 2, 3, 4, 1, 2]
    del states
    model = make_model(5, **options, checkpoint=tmp_path / "fit")
    assert len(list(model.iter_fit(X))) < 9  # two starts of four steps, and the best run's result
    assert_array_equal(get_centers(model), get_centers(make_model(5, **options).fit(X)))


@pytest.mark.parametrize(
    ("dtype", "gap", "offset", "tolerance"),
    [("f4", 12, 0, 1e-4), ("f4", 1e5, 0, 1e-4), ("f8", 12, 1e10, 1e-9), ("f8", 1e8, 0, 1e-9)],
)
def test_a_tied_covariance_of_clusters_far_apart(kernels, dtype, gap, offset, tolerance):
    means = offset + gap * np.array([[0, 0, 0], [1, -1, 1]])
    rows, labels = gaussian_mixture(means, [1, 1], 2000, random_state=0, dtype=dtype)
    exact = rows.astype(np.float64) - offset
    expected = sum(np.mean(labels == j) * np.cov(exact[labels == j].T, bias=True) for j in (0, 1))
    model = GaussianMixture(2, covariance_type="tied", reg_covar=0, random_state=0, kernels=kernels).fit(rows)
    assert_allclose(model.covariances_, expected, atol=tolerance, rtol=0)
    nearest = model.means_[model.predict(rows)].astype(np.float64)
    densities = multivariate_normal(cov=expected).logpdf(rows - nearest)
    assert_allclose(
        model.score_samples(rows), densities + np.log(model.weights_[model.predict(rows)]), 10 * tolerance
    )


def test_a_tied_fit_keeps_no_matrix_for_each_component(kernels):
    k, n_features = 200, 100
    rows, _ = blobs(400, n_features, k, spread=1, random_state=0)
    options = {"init_params": "k-means++", "reg_covar": 1, "max_iter": 1, "random_state": 0}
    model = GaussianMixture(k, covariance_type="tied", kernels=kernels, **options).fit(rows)
    tracemalloc.start()
    model.set_params(n_jobs=1).fit(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * k * n_features**2
