"""Inputs of the kinds that have broken other k-means libraries."""

import naive
import numpy as np
import pytest
from checks import STRATEGIES, assert_consistent, assert_matches_reference, fit, force_quantized_search
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from gpukmeans import KMeans
from gpukmeans.datasets import blobs


@pytest.fixture(params=[(3, "int16"), (50, "int8")], ids=lambda pair: pair[1])
def n_features(request):
    """A feature count for each strategy of the tuned assignment, which would use none for so few rows."""
    n_features, strategy = request.param
    with force_quantized_search(strategy):
        yield n_features


def make_rows(n_features=3, n=300):
    return blobs(n, n_features, 5, spread=4, random_state=0)[0]


@pytest.mark.parametrize(("offset", "dtype"), [(1e5, "f4"), (1.7e12, "f8")])
def test_tight_blobs_far_from_the_origin(backend, n_features, offset, dtype):
    X = (make_rows(n_features) / 4 + offset).astype(dtype)
    assert_consistent(backend, fit(backend, X, X[:5]), X)
    if dtype == "f4":
        assert_matches_reference(backend, X, X[:5])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_huge_outlier_leaves_no_rounding_error_in_its_first_cluster(backend, n_features, dtype):
    X = make_rows(n_features).astype(dtype)
    X[100] = 1e15
    model = assert_matches_reference(backend, X, X[:5], tol=0)
    assert 1 in backend.numpy(model.cluster_sizes_)


@pytest.mark.parametrize(
    ("power", "dtype"), [(100, "f4"), (-100, "f4"), (122, "f4"), (400, "f8"), (-400, "f8")]
)
def test_extreme_magnitudes_give_the_rescaled_labels(backend, n_features, power, dtype):
    X = make_rows(n_features).astype(dtype)
    scaled = np.ldexp(X, power)
    model = assert_matches_reference(backend, scaled, scaled[:5])
    assert_array_equal(backend.numpy(model.labels_), naive.lloyd(X, X[:5]).labels)
    distances = np.sqrt(naive.squared_distances(scaled, backend.numpy(model.cluster_centers_)))
    if distances.max() < np.finfo(dtype).max:
        assert_allclose(backend.numpy(model.transform(backend.asarray(scaled))), distances, rtol=1e-4)


@pytest.mark.parametrize("power", [100, -100])
def test_extreme_magnitudes_give_the_rescaled_seeding(kernels, power):
    X, model = make_rows().astype("f4"), KMeans(7, random_state=0, kernels=kernels)
    assert_array_equal(model.fit_predict(np.ldexp(X, power)), model.fit_predict(X))


def test_float16_whose_squares_overflow(backend, n_features):
    X = (make_rows(n_features) + 300).astype("f2")
    assert_matches_reference(backend, X, X[:5])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_columns_of_very_different_scale_or_constant(backend, n_features, dtype):
    X = (make_rows(n_features) * np.logspace(-9, 9, n_features)).astype(dtype)
    X[:, 1] = 0.1
    assert_matches_reference(backend, X, X[:5])


@pytest.mark.parametrize(
    ("n", "n_features", "k"),
    [
        (65, 1, 3),
        (33, 3, 1),
        (1, 1, 1),
        (17, 17, 17),
        (129, 769, 3),
        (513, 3, 257),
        (257, 65, 257),
        (4097, 17, 5),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_shapes_that_are_not_tile_multiples(backend, n, n_features, k, dtype):
    # Rows near the origin and a start far from it would both favor a center that is only zero padding.
    X = np.random.default_rng(0).normal(size=(n, n_features)).astype(dtype)
    model = KMeans.from_centers(X[:k] + 50).set_params(**backend.options)
    for strategy in STRATEGIES if backend.kernels == "tuned" else STRATEGIES[:1]:
        with force_quantized_search(strategy):
            assert_matches_reference(backend, X, X[:k], max_iter=3)
            labels = backend.numpy(model.predict(backend.asarray(X)))
        assert_array_equal(labels, naive.assign(X, X[:k] + 50)[0])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_lowest_index_wins_a_tie(backend, n_features, dtype):
    rng = np.random.default_rng(0)
    centers = (2 * rng.integers(-2, 3, (40, n_features)) + 1000).astype(dtype)
    centers[[7, 39]] = centers[2]
    X = (centers[rng.integers(40, size=500)] + centers[rng.integers(40, size=500)]) / 2
    model = KMeans.from_centers(centers).set_params(**backend.options)
    assert_array_equal(backend.numpy(model.predict(backend.asarray(X))), naive.assign(X, centers)[0])
    assert_matches_reference(backend, X, centers, max_iter=1)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_rows_within_rounding_of_a_boundary(backend, n_features, dtype):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(2, n_features)).astype(dtype)
    normal, tangent = centers[1] - centers[0].astype("f8"), rng.normal(size=(500, n_features))
    X = (centers.mean(0, "f8") + tangent - np.outer(tangent @ normal, normal) / (normal @ normal)).astype(
        dtype
    )
    model = KMeans.from_centers(centers).set_params(**backend.options)
    assert_array_equal(backend.numpy(model.predict(backend.asarray(X))), naive.assign(X, centers)[0])
    assert_matches_reference(backend, X, centers, max_iter=1)


@pytest.mark.parametrize("distinct", [1, 3])
@pytest.mark.parametrize("init", ["k-means++", "random", "array"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_fewer_distinct_rows_than_clusters(backend, distinct, init, dtype):
    X = np.tile(make_rows()[:distinct], (49, 1)).astype(dtype)
    model = KMeans(5, init=X[:5] + 1 if init == "array" else init, random_state=0, **backend.options)
    with pytest.warns(ConvergenceWarning, match="distinct") as warned:
        model.fit(backend.asarray(X))
    assert len(warned) == 1
    assert model.n_iter_ <= 5
    assert model.inertia_ == 0
    assert np.isfinite(backend.numpy(model.cluster_centers_)).all()
    assert_consistent(backend, model, X)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (None, [1 / 3, -5, 5]),
        ([1, 1, 1, 0, 1], [0, 5, 1]),
        ([1, 1, 1, 1.5, 0.5], [3.5 / 3.5, -5, -5]),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_empty_clusters_are_relocated_to_the_farthest_rows(backend, weights, expected):
    model = fit(backend, [[0.0], [0], [1], [-5], [5]], [[0], [100], [200]], weights, max_iter=1)
    assert_allclose(backend.numpy(model.cluster_centers_).ravel(), expected)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_start_with_duplicate_and_distant_centers(backend, n_features, weighted):
    X = make_rows(n_features)
    weights = np.random.default_rng(0).choice([0, 0.25, 1, 2.5], len(X)) if weighted else None
    assert_matches_reference(backend, X, np.vstack([X[[0, 0, 1, 0]], X[:2] + 1e3]), weights)


def test_a_cluster_emptied_by_relocation_keeps_its_center(backend):
    assert_matches_reference(backend, np.array([[0.0], [1], [20]]), [[0], [12], [100]])


@pytest.mark.parametrize("max_iter", [1, 2])
def test_an_early_stop_describes_the_returned_centers(backend, max_iter):
    assert (
        assert_matches_reference(backend, make_rows(), make_rows()[:9], max_iter=max_iter).n_iter_ == max_iter
    )


@pytest.mark.parametrize("tol", [0, 1e-4, 1e-2])
@pytest.mark.parametrize("empties", [0, 2])
def test_integer_weights_repeat_and_drop_rows(backend, tol, empties):
    X, weights = make_rows(), np.random.default_rng(0).integers(0, 4, 300)
    X[weights == 0] *= 100  # would loosen a tolerance that ignored the weights
    start = np.vstack([X[weights > 0][:6], np.full((empties, 3), 1e6)])
    weighted = fit(backend, X, start, weights, tol=tol)
    repeated = fit(backend, np.repeat(X, weights, axis=0), start, tol=tol)
    assert weighted.n_iter_ == repeated.n_iter_
    for name in ["cluster_centers_", "cluster_sizes_", "cluster_inertia_"]:
        assert_allclose(backend.numpy(getattr(weighted, name)), backend.numpy(getattr(repeated, name)), 1e-12)


@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_extreme_weights(backend, factor):
    X, weights = make_rows().astype("f4"), factor * np.random.default_rng(0).lognormal(0, 4, 300)
    assert_matches_reference(backend, X, X[:5], weights)


@pytest.mark.parametrize(("dtype", "rtol"), [("f4", 1e-5), ("f8", 1e-10)])
def test_transform_gives_distances_and_exact_zeros(backend, n_features, dtype, rtol):
    X = (make_rows(n_features) + 1e4).astype(dtype)
    model = KMeans.from_centers(X[:6]).set_params(**backend.options)
    distances = backend.numpy(model.transform(backend.asarray(X)))
    assert distances.dtype == dtype
    assert_allclose(distances, np.sqrt(naive.squared_distances(X, X[:6])), rtol=rtol, atol=0)


@pytest.mark.parametrize("n", [500_000, pytest.param(20_000_000, marks=pytest.mark.slow)])
def test_long_sums_do_not_drift(backend, n):
    X = 1000 + np.random.default_rng(0).standard_normal((n, 1), "f4")
    assert backend.numpy(fit(backend, X, X[:1]).cluster_centers_) == np.float32(X.mean(dtype="f8"))


@pytest.mark.slow
@pytest.mark.parametrize(("n", "n_features", "k"), [(2**24 + 9, 128, 2), (2**20 + 9, 2, 2048)])
def test_indices_past_two_to_the_31(kernels, n, n_features, k):
    start = np.zeros((k, n_features), "u1")
    start[:, 1], start[:, 0] = np.divmod(np.arange(k), 256)
    labels = np.arange(n) % k
    X = start[labels]
    X[-1] = 255
    labels[-1] = k - 1
    model = KMeans(k, init=start, max_iter=1, kernels=kernels).fit(X)
    assert_array_equal(model.cluster_centers_[:-1], start[:-1])
    assert_allclose(model.cluster_centers_[-1], X[labels == k - 1].mean(axis=0), rtol=1e-12)
    assert_array_equal(model.labels_[-5000:], naive.assign(X[-5000:], model.cluster_centers_)[0])
    assert model.cluster_sizes_.sum() == n
