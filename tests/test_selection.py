import tracemalloc
from pathlib import Path

import naive
import numpy as np
import pytest
from scipy import sparse
from sklearn import metrics

from gpukmeans import KMeans, choose_k, silhouette_score
from gpukmeans.core import silhouette


def make_blobs(n, n_features=2, groups=4, seed=0, spread=0.1):
    rng = np.random.default_rng(seed)
    labels = rng.integers(groups, size=n)
    return rng.normal(size=(groups, n_features))[labels] * 3 + rng.normal(
        size=(n, n_features)
    ) * spread, labels


def compute_reference_silhouette(X, labels):
    matrix, scores = np.sqrt(naive.squared_distances(X, X)), []
    for row, label in zip(matrix, labels, strict=True):
        own = row[labels == label]
        a = own.sum() / max(1, len(own) - 1)
        b = min(row[labels == other].mean() for other in set(labels) - {label})
        scores.append((b - a) / max(a, b) if len(own) > 1 and max(a, b) > 0 else 0)
    return np.mean(scores)


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(silhouette, "GROUP_ROWS", {"cpu": 37, "cuda": 37})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n_features", "groups"), [(1, 2), (3, 9), (70, 100)])
def test_silhouette_equals_scikit_learns(backend, small_groups, dtype, n_features, groups):
    X, labels = make_blobs(149, n_features, groups, spread=2)
    X = X.astype(dtype)
    score = silhouette_score(backend.asarray(X), backend.asarray(labels), **backend.options)
    assert score == pytest.approx(
        metrics.silhouette_score(X, labels), abs=1e-6 if dtype == np.float32 else 1e-9
    )


def test_clusters_may_end_anywhere_in_a_group(kernels, small_groups):
    labels = np.repeat(np.arange(7), [37, 1, 36, 80, 31, 1, 1])
    X, _ = make_blobs(len(labels))
    assert silhouette_score(X, labels, kernels=kernels) == pytest.approx(
        compute_reference_silhouette(X, labels), abs=1e-12
    )


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e5), (1e30, 0), (1e-30, 0)])
def test_silhouette_of_float32_at_extremes(kernels, scale, offset):
    X, labels = make_blobs(90, 5, spread=1)
    X = (X * scale + offset).astype(np.float32)
    assert silhouette_score(X, labels, kernels=kernels) == pytest.approx(
        compute_reference_silhouette(X, labels), abs=1e-6
    )


def test_a_distant_cluster_costs_the_others_no_precision(kernels):
    X, labels = make_blobs(90, 40)
    X[labels == 0] += 1e15
    assert silhouette_score(X, labels, kernels=kernels) == pytest.approx(
        compute_reference_silhouette(X, labels), abs=1e-9
    )


@pytest.mark.parametrize(
    ("metric", "storage"),
    [("cosine", np.asarray), ("l1", np.asarray), ("cosine", sparse.csr_array), ("l2", sparse.csc_array)],
)
def test_other_metrics_and_sparse_rows(kernels, small_groups, monkeypatch, metric, storage):
    monkeypatch.setattr(silhouette, "MAX_GROUP_ITEMS", 100)
    X, labels = make_blobs(107, 6, spread=2)
    X[X < 0] = X[5] = 0
    score = silhouette_score(storage(X), labels, metric=metric, kernels=kernels)
    assert score == pytest.approx(metrics.silhouette_score(X, labels, metric=metric), abs=1e-9)


def test_rows_in_chunks():
    X, _ = make_blobs(200, 3)
    choice = choose_k(pytest.importorskip("dask.array").from_array(X, (70, 3)), [3, 4], sample_size=50)
    assert choice.best_k == 4
    assert choice.silhouette[1] == pytest.approx(choose_k(X, [4], sample_size=50).silhouette[0])


def test_equal_rows_score_zero(kernels):
    assert silhouette_score(np.ones((6, 2)), [0, 0, 0, 1, 1, 1], kernels=kernels) == 0


def test_labels_may_be_names_and_rows_integers(kernels):
    X, labels = make_blobs(60, spread=1)
    X, names = (X * 10 + 128).astype(np.uint8), np.array(["b", "a", "z", "-1"])[labels]
    assert silhouette_score(X, list(names), kernels=kernels) == pytest.approx(
        compute_reference_silhouette(X, labels)
    )


def test_sample_is_scikit_learns():
    X, labels = make_blobs(500, spread=2)
    options = {"sample_size": 80, "random_state": 3}
    assert silhouette_score(X, labels, **options) == pytest.approx(
        metrics.silhouette_score(X, labels, **options)
    )


def test_thread_count_changes_no_bit():
    X, labels = make_blobs(2000, 9, spread=2)
    assert len({silhouette_score(X, labels, kernels="tuned", n_jobs=n) for n in (1, 2, 5)}) == 1


def test_memory_is_not_rows_by_rows_nor_rows_by_clusters(monkeypatch):
    monkeypatch.setattr(silhouette, "GROUP_ROWS", {"cpu": 128})
    X, labels = make_blobs(2000, groups=1000)
    tracemalloc.start()
    silhouette_score(X, labels, kernels="portable")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 0, 0, 0], {}, "Number of labels is 1"),
        ([0, 1, 2, 3], {}, "Number of labels is 4"),
        ([0, 1, 1], {}, "one label for each row"),
        ([0, 1, np.nan, 1], {}, "NaN at row 2"),
        ([0, 0, 1, 1], {"metric": "precomputed"}, "metric must be one of"),
        ([0, 0, 1, 1], {"sample_size": 0}, "sample_size"),
    ],
)
def test_silhouette_rejects_invalid_input(labels, options, message):
    with pytest.raises(ValueError, match=message):
        silhouette_score(np.eye(4), labels, **options)


def test_choose_k_reports_each_fit(backend):
    X, _ = make_blobs(120, 3)
    choice = choose_k(backend.asarray(X), [5, 1, 4, 3, 4], **backend.options)
    assert (choice.ks.tolist(), choice.best_k, choice.sample_size) == ([1, 3, 4, 5], 4, None)
    assert np.isnan(choice.silhouette[0])
    for k, inertia, score in list(zip(*choice[:3], strict=True))[1:]:
        model = KMeans(k, random_state=0).fit(X)
        assert inertia == pytest.approx(model.inertia_)
        assert score == pytest.approx(metrics.silhouette_score(X, model.labels_))


def test_old_faithful_has_two_kinds_of_eruption():
    X = np.loadtxt(Path(__file__).parent.parent / "examples" / "faithful.csv", delimiter=",", skiprows=1)
    assert choose_k((X - X.mean(axis=0)) / X.std(axis=0)).best_k == 2


def test_choose_k_reports_its_sample_size():
    X, _ = make_blobs(600, 3)
    choice = choose_k(X, range(3, 6), sample_size=100, random_state=5)
    model = KMeans(4, random_state=5).fit(X)
    assert (choice.best_k, choice.sample_size, choice.inertia[1]) == (4, 100, model.inertia_)
    expected = metrics.silhouette_score(X, model.labels_, sample_size=100, random_state=5)
    assert choice.silhouette[1] == pytest.approx(expected)


@pytest.mark.parametrize("ks", [[], [1], [2, 9], [0, 2]])
def test_choose_k_rejects_invalid_ks(ks):
    with pytest.raises(ValueError, match="k"):
        choose_k(np.eye(5), ks)


@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
def test_choose_k_rejects_equal_rows():
    with pytest.raises(ValueError, match="No k has a silhouette"):
        choose_k(np.ones((9, 2)), [2, 3])


def test_n_clusters_is_not_silently_ignored():
    with pytest.raises(TypeError, match="in ks"):
        choose_k(np.eye(20), n_clusters=3)
