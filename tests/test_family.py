"""The promises and hard inputs that cosine, Manhattan, mini-batches and sparse rows have in common."""

import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

from gpukmeans import KMeans, MiniBatchKMeans
from gpukmeans.datasets import blobs


@dataclass
class Variant:
    metric: str
    is_minibatch: bool = False
    sparse: bool = False

    def make_model(self, k, **options):
        options = {"random_state": 0, "max_iter": 6, "device": "cpu", **options}
        if self.is_minibatch:
            return MiniBatchKMeans(k, **options)
        return KMeans(k, metric=self.metric, refine=False, **options)

    def convert_rows(self, X):
        return sparse.csr_array(X) if self.sparse else X

    def compute_costs(self, X, centers):
        name = {"euclidean": "sqeuclidean", "manhattan": "cityblock"}.get(self.metric, self.metric)
        return cdist(np.asarray(X, np.float64), centers.astype(np.float64), name)


VARIANTS = {
    "cosine": Variant("cosine"),
    "manhattan": Variant("manhattan"),
    "batches": Variant("euclidean", is_minibatch=True),
    "sparse": Variant("euclidean", sparse=True),
    "sparse cosine": Variant("cosine", sparse=True),
    "sparse batches": Variant("euclidean", is_minibatch=True, sparse=True),
}


@pytest.fixture(params=VARIANTS)
def variant(request):
    return VARIANTS[request.param]


def make_blobs(n_samples=300, n_features=5, dtype=np.float64):
    return blobs(n_samples, n_features, 4, spread=3, random_state=0, dtype=dtype)[0]


def assert_consistent(variant, model, X, weights=None):
    """Labels, sizes and inertia are those of the returned centers."""
    costs, k = variant.compute_costs(X, model.cluster_centers_), model.n_clusters
    min_costs = costs.min(axis=1) * (1 if weights is None else weights)
    assert_array_equal(model.labels_, costs.argmin(axis=1))
    assert_array_equal(model.predict(variant.convert_rows(X)), model.labels_)
    assert_allclose(model.cluster_sizes_, np.bincount(model.labels_, weights, k))
    assert_allclose(model.cluster_inertia_, np.bincount(model.labels_, min_costs, k), rtol=1e-6, atol=1e-12)
    assert model.inertia_ == -model.score(variant.convert_rows(X), sample_weight=weights)


@pytest.mark.parametrize(
    ("n_samples", "n_features", "k"), [(33, 3, 1), (17, 17, 17), (65, 769, 3), (513, 2, 257)]
)
def test_edge_case_shapes(variant, kernels, n_samples, n_features, k):
    X, weights = make_blobs(n_samples, n_features), np.random.default_rng(0).exponential(size=n_samples)
    model = variant.make_model(k, kernels=kernels).fit(variant.convert_rows(X), sample_weight=weights)
    assert_consistent(variant, model, X, weights)


def test_tight_blobs_far_from_the_origin(variant, kernels):
    X = make_blobs() + 1e5
    X = X if variant.metric == "cosine" else X.astype(np.float32)  # float32 cannot hold angles this small
    assert_consistent(variant, variant.make_model(4, kernels=kernels).fit(variant.convert_rows(X)), X)


@pytest.mark.parametrize("power", [-100, 100])
def test_extreme_magnitudes_give_the_rescaled_labels(variant, kernels, power):
    X = make_blobs(dtype=np.float32)
    plain, scaled = (
        variant.make_model(4, kernels=kernels).fit(variant.convert_rows(rows))
        for rows in (X, np.ldexp(X, power))
    )
    assert_array_equal(scaled.labels_, plain.labels_)


def test_the_lowest_index_wins_a_tie(variant, kernels):
    centers = np.tile(np.eye(20), (2, 1))
    model = variant.make_model(40).from_centers(
        centers, **variant.make_model(40, kernels=kernels, init=centers).get_params()
    )
    assert_array_equal(model.predict(variant.convert_rows(np.eye(20)[:-1] + np.eye(20)[1:])), np.arange(19))


@pytest.mark.parametrize("name", ["cosine", "manhattan", "batches"])
def test_layouts_give_the_contiguous_result_and_are_not_written_to(name, kernels):
    X = make_blobs(dtype=np.float32)
    expected = VARIANTS[name].make_model(4, kernels=kernels).fit(X).cluster_centers_
    for rows in (np.asfortranarray(X), X[::-1].copy()[::-1], X.repeat(2, axis=1)[:, ::2], X.copy()):
        rows.setflags(write=False)
        assert_array_equal(VARIANTS[name].make_model(4, kernels=kernels).fit(rows).cluster_centers_, expected)
        assert_array_equal(rows, X)


@pytest.mark.parametrize("name", ["cosine", "manhattan", "batches"])
@pytest.mark.parametrize(
    ("input_dtype", "compute_dtype"), [("u1", "f8"), ("?", "f8"), ("i8", "f8"), ("f2", "f4")]
)
def test_number_types_are_computed_as_floats(name, kernels, input_dtype, compute_dtype):
    X = np.clip(40 * make_blobs(n_features=12) + 100, 0, 255).astype(input_dtype)
    model, expected = (
        VARIANTS[name].make_model(4, kernels=kernels).fit(rows) for rows in (X, X.astype(compute_dtype))
    )
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_, strict=True)


@pytest.mark.parametrize(("fit_dtype", "predict_dtype"), [("f4", "f8"), ("f8", "f4")])
def test_predict_on_another_type(variant, kernels, fit_dtype, predict_dtype):
    X = make_blobs(dtype=np.float32)
    model = variant.make_model(4, kernels=kernels).fit(variant.convert_rows(X.astype(fit_dtype)))
    assert_array_equal(model.predict(variant.convert_rows(X.astype(predict_dtype))), model.labels_)


def test_transform_is_zero_for_a_row_that_is_a_center(variant, kernels):
    X = make_blobs(6, dtype=np.float32)
    model = variant.make_model(6, init=X, kernels=kernels).fit(variant.convert_rows(X))
    assert not model.transform(variant.convert_rows(X)).diagonal().any()


@pytest.mark.parametrize("name", ["cosine", "manhattan", "sparse", "sparse cosine"])
@pytest.mark.parametrize("tol", [0, 0.01])
def test_integer_weights_repeat_and_drop_rows(name, kernels, tol):
    variant, X, repeats = VARIANTS[name], make_blobs(), np.random.default_rng(0).integers(0, 4, 300)
    options = {"init": X[[0, 1, 2, 2, 3]], "tol": tol, "max_iter": 50, "kernels": kernels}
    weighted = variant.make_model(5, **options).fit(variant.convert_rows(X), sample_weight=repeats)
    repeated = variant.make_model(5, **options).fit(variant.convert_rows(X.repeat(repeats, axis=0)))
    assert weighted.n_iter_ == repeated.n_iter_
    assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_, rtol=1e-12)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_a_row_without_weight_is_never_a_center(variant, kernels, init):
    X, weights = np.vstack([np.eye(3), -1e3 * np.ones((200, 3))]), np.repeat([1, 0], [3, 200])
    model = variant.make_model(3, init=init, n_init=1, kernels=kernels).fit(
        variant.convert_rows(X), sample_weight=weights
    )
    assert sorted(model.cluster_centers_.tolist()) == sorted(np.eye(3).tolist())


def test_every_kernel_set_and_thread_count_gives_the_same_bits(variant):
    X, weights = make_blobs(6000, 40, np.float32), np.random.default_rng(0).exponential(size=6000)
    rows = variant.convert_rows(X * (np.abs(X) > 2))
    first, *others = (
        variant.make_model(19, kernels=kernels, n_jobs=n_jobs).fit(rows, sample_weight=weights)
        for kernels, n_jobs in [("portable", 1), ("tuned", 1), ("tuned", 3)]
    )
    for other in others:
        assert_array_equal(other.cluster_centers_, first.cluster_centers_)
        assert (other.inertia_, other.history_) == (first.inertia_, first.history_)


@pytest.mark.parametrize("name", ["cosine", "manhattan", "batches"])
@pytest.mark.parametrize(("n_samples", "n_features", "k"), [(100_000, 64, 300), (10_000, 2, 3000)])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_memory_is_bounded(name, n_samples, n_features, k):
    X = np.random.default_rng(0).random((n_samples, n_features), np.float32)
    model = (
        VARIANTS[name].make_model(k, init=X[:k], max_iter=2, kernels="tuned", n_jobs=2).fit(X[:9000])
    )  # compiles
    tracemalloc.start()
    try:
        model.fit(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * X.size + 100 * n_samples + 2**24
