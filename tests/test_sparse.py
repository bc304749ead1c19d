"""SciPy sparse input gives the results of the same rows in a dense array."""

import tracemalloc

import naive
import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from gpukmeans import KMeans, MiniBatchKMeans


def make_documents(n=300, n_features=200, words=8, dtype=np.float64, seed=0):
    """Unit rows on four topics. Most pairs share no column, so distances to a seed nearly tie."""
    rng = np.random.default_rng(seed)
    columns = rng.integers(n_features // 4, size=(n, words)) + n_features // 4 * rng.integers(4, size=(n, 1))
    values = rng.uniform(size=(n, words))
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    values[::50] = 0
    starts = np.arange(n + 1) * words
    return sparse.csr_array((values.ravel().astype(dtype), columns.ravel(), starts), (n, n_features))


def assert_same_fit(model, reference, exactly=True):
    np.testing.assert_array_equal(model.labels_, reference.labels_)
    np.testing.assert_allclose(
        model.cluster_centers_, reference.cluster_centers_, rtol=0 if exactly else 1e-6
    )
    assert model.cluster_centers_.dtype == reference.cluster_centers_.dtype
    assert model.inertia_ == pytest.approx(reference.inertia_, rel=1e-10)
    assert model.n_iter_ == reference.n_iter_


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_matches_dense_rows(kernels, metric, dtype, weighted):
    X = make_documents(dtype=dtype)
    weights = np.random.default_rng(0).integers(0, 4, X.shape[0]) if weighted else None
    options = {"metric": metric, "random_state": 0, "refine": False}
    dense = KMeans(19, kernels="portable", **options).fit(X.toarray(), sample_weight=weights)
    model = KMeans(19, kernels=kernels, **options).fit(X, sample_weight=weights)
    assert_same_fit(model, dense)
    assert model.inertia_ == -model.set_params(kernels="portable").score(X, sample_weight=weights)
    np.testing.assert_array_equal(model.set_params(kernels=kernels).predict(X), model.labels_)
    np.testing.assert_allclose(model.transform(X), dense.transform(X.toarray()), atol=1e-5)


@pytest.mark.parametrize("weighted", [False, True])
def test_mini_batches_match_dense_rows(kernels, weighted):
    X = make_documents(dtype=np.float32)
    weights = np.random.default_rng(0).integers(0, 4, X.shape[0]) if weighted else None
    model, dense = (
        MiniBatchKMeans(5, batch_size=32, tol=1e-9, random_state=0, kernels=kernels)
        .fit(rows, sample_weight=weights)
        .partial_fit(rows, sample_weight=weights)
        for rows in (X, X.toarray())
    )
    assert_same_fit(model, dense)


@pytest.mark.parametrize(("k", "n_features"), [(1, 200), (3, 5000), (33, 200), (33, 400)])
@pytest.mark.parametrize("case", ["ties", "offset", "outlier", "tiny"])
def test_labels_are_exact(kernels, case, k, n_features):
    X = make_documents(n_features=n_features, seed=k).toarray()
    X[:, 3] += 1e7 * (case == "offset")
    X[1] *= 1e15 if case == "outlier" else 1
    X *= 1e-160 if case == "tiny" else 1
    model = KMeans.from_centers(X[1 : k + 1], kernels=kernels)
    labels, squares = naive.assign(X, X[1 : k + 1])
    np.testing.assert_array_equal(model.predict(sparse.csr_array(X)), labels)
    np.testing.assert_allclose(model.distances(sparse.csr_array(X)) ** 2, squares, rtol=1e-9, atol=1e-310)
    assert not model.transform(sparse.csr_array(X))[1 : k + 1].diagonal().any()


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array, sparse.lil_matrix])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
def test_any_format_and_type(layout, dtype):
    X = (make_documents(60).toarray() * 200).astype(dtype)
    model, dense = (KMeans(3, init=X[1:4]).fit(rows) for rows in (layout(X), X))
    assert_same_fit(model, dense)


def test_unsorted_repeated_and_zero_entries_are_left_untouched():
    X = make_documents()
    before = [array.copy() for array in (X.data, X.indices, X.indptr)]
    KMeans(3, metric="cosine").fit(X)
    np.testing.assert_equal([X.data, X.indices, X.indptr], before)


def test_long_rows_in_any_order(kernels):
    rng = np.random.default_rng(0)
    lengths = [0, 1, 31, 32, 33, 700, 3000]
    columns = np.concatenate([rng.permutation(4000)[:length] for length in lengths])
    X = sparse.csr_array((rng.normal(size=len(columns)), columns, np.cumsum([0, *lengths])), (7, 4000))
    model = KMeans(7, init=X.toarray(), kernels=kernels)
    assert not model.fit_transform(X).diagonal().any()
    X.indices[-1] = X.indices[-2]
    assert_same_fit(model.fit(X), KMeans(7, init=model.init).fit(X.toarray()))


def test_a_large_column_beside_text(kernels):
    years = np.random.default_rng(0).integers(2000, 2003, (300, 1))
    X = sparse.hstack([make_documents(n_features=400), years], "csr")
    start = X[1:9].toarray()
    assert_same_fit(KMeans(8, init=start, kernels=kernels).fit(X), KMeans(8, init=start).fit(X.toarray()))


def test_indices_outside_the_shape_are_refused():
    X = make_documents()
    X.indices[5] = 200
    with pytest.raises(ValueError, match="damaged sparse matrix"):
        KMeans(2).fit(X)


def test_empty_clusters_are_relocated_as_for_dense_rows(kernels):
    X = make_documents(dtype=np.float32)
    model, dense = (KMeans(4, init=np.ones((4, 200)), kernels=kernels).fit(rows) for rows in (X, X.toarray()))
    assert_same_fit(model, dense)


@pytest.mark.parametrize("rows", [np.zeros((6, 4)), np.tile(np.eye(2, 4) / 3, (3, 1))])
def test_fewer_distinct_rows_than_clusters(kernels, rows):
    with pytest.warns(ConvergenceWarning, match="distinct"):
        assert KMeans(3, kernels=kernels).fit(sparse.csr_array(rows)).inertia_ == 0


@pytest.mark.parametrize("model", [KMeans(4), KMeans(4, metric="cosine"), MiniBatchKMeans(4, max_iter=2)])
def test_100_000_columns_take_a_few_copies_of_the_centers(kernels, model):
    X = make_documents(2000, 100_000, 20)
    model.set_params(kernels=kernels, random_state=0).fit(X[:50])  # compiles
    tracemalloc.start()
    try:
        model.fit(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 80e6  # dense rows would take 1,600 MB
    np.testing.assert_array_equal(model.predict(X[:20].toarray()), model.labels_[:20])


@pytest.mark.gpu
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_on_a_gpu(metric):
    X = make_documents(dtype=np.float32)
    gpu, cpu = (KMeans(5, metric=metric, random_state=0, device=device).fit(X) for device in ("cuda", "cpu"))
    assert_same_fit(gpu, cpu, exactly=False)


@pytest.mark.parametrize("name", ["euclidean", "cosine"])
def test_kernels_use_only_the_array_api(name):
    from gpukmeans.core.lloyd import Lloyd
    from gpukmeans.core.metrics import get_metric
    from gpukmeans.core.seeding import select_initial_centers
    from gpukmeans.core.validation import validate_rows
    from gpukmeans.data.source import make_in_memory_source
    from gpukmeans.kernels.backend import Backend
    from gpukmeans.kernels.base import ProblemSize

    def compute_first_update(xp, device):
        backend = Backend(xp, device, "cpu", "portable", ProblemSize(*X.shape, 4, "d"))
        source = make_in_memory_source(metric.prepare(X, backend, X.dtype), None, backend, X.dtype)
        start = select_initial_centers(source, metric, "k-means++", 4, np.random.RandomState(0))
        centers = Lloyd(source, metric, validate_rows(source), 1e-4).step(start).centers
        return np.from_dlpack(centers, device="cpu")

    strict, X = pytest.importorskip("array_api_strict"), make_documents(80)
    metric = get_metric(name, X)
    np.testing.assert_array_equal(
        compute_first_update(strict, strict.Device("device1")), compute_first_update(np, "cpu")
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_bad_value_is_named(metric):
    X = sparse.csr_array(([1, 2, np.inf], ([0, 3, 3], [1, 5, 70_000])), (5, 100_000))
    with pytest.raises(ValueError, match="infinity at row 3, column 70000"):
        KMeans(2, metric=metric).fit(X)


def test_manhattan_rejects_sparse_rows():
    with pytest.raises(TypeError, match="(?i)sparse"):
        KMeans(2, metric="manhattan").fit(make_documents())
