"""Dask input, on a cluster of worker processes and with no cluster."""

import gc
import os
import pickle
import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scale_cases import MODELS, START, WEIGHTS, K, X, assert_same_fit
from sklearn.base import clone

from gpukmeans import (
    GaussianMixture,
    KMeans,
    MiniBatchKMeans,
    SoftKMeans,
    choose_k,
    kmeans_plusplus,
    silhouette_score,
)
from gpukmeans.core.metrics import Metric
from gpukmeans.data.dask_worker import BlockConfig, WorkerBlockCache
from gpukmeans.data.source import Loader
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.standardize import Standardization

distributed = pytest.importorskip("distributed")
import dask  # noqa: E402
import dask.array as da  # noqa: E402
import dask.dataframe as dd  # noqa: E402
import pandas as pd  # noqa: E402

from gpukmeans.data import dask_distributed, dask_local  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Best performing initialization")

UNEVEN_CHUNKS = ((700, 0, 1, 899, 400, 0, 650, 350), (2, 3))


@pytest.fixture(scope="module")
def local_cluster():
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as started:
        yield started


@pytest.fixture
def client(local_cluster):
    with distributed.Client(local_cluster) as connected:
        yield connected


@pytest.fixture(params=["cluster", "threads"])
def scheduler(request):
    if request.param == "cluster":
        request.getfixturevalue("client")


def make_uneven_array(rows=X):
    return da.from_array(rows, UNEVEN_CHUNKS)


def make_unsized_array(rows=X):
    """Chunks whose sizes Dask does not know, of which one is empty."""
    padded = da.from_array(np.concatenate([rows, np.full((800, 5), 1e9, rows.dtype)]), (750, 5))
    return padded[padded[:, 0] != 1e9]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("chunked", "weights"), [(make_uneven_array, None), (make_unsized_array, WEIGHTS)])
def test_the_same_start_gives_the_in_memory_fit(scheduler, name, chunked, weights):
    rows, expected = chunked(), MODELS[name](max_iter=4).fit(X, sample_weight=weights)
    model = MODELS[name](max_iter=4).fit(rows, sample_weight=weights)
    assert_same_fit(model, expected)
    assert_array_equal(model.predict(rows).compute(), model.predict(X), strict=True)
    assert_allclose(model.score(rows, sample_weight=weights), model.score(X, sample_weight=weights), 1e-5)
    assert str(rows.chunks) == str(chunked().chunks)


def test_workers_run_the_tuned_kernels(client):
    model = KMeans(K, init=make_uneven_array()[:K], kernels="tuned").fit(make_uneven_array())
    assert model.backend_ == "cpu (numpy), tuned kernels, on Dask"
    assert model.inertia_ == -model.score(make_uneven_array())
    assert_same_fit(model, KMeans(K, init=START).fit(X))


def test_frames_keep_their_column_names(scheduler):
    frame = pd.DataFrame(X, columns=list("abcde")).assign(e=pd.array(X[:, 4].round(), "Int64"), w=WEIGHTS)
    parts = dd.from_pandas(frame, npartitions=5).query("w > 0")
    kept = frame.query("w > 0")
    model = KMeans(K, init=START, max_iter=4).fit(parts[list("abcde")], sample_weight=parts.w)
    assert_same_fit(model, KMeans(K, init=START, max_iter=4).fit(kept[list("abcde")], sample_weight=kept.w))
    assert list(model.feature_names_in_) == list("abcde")
    assert_array_equal(model.predict(parts[list("abcde")]).compute(), model.labels_.compute())
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(parts[list("edcba")])
    with pytest.raises(ValueError, match="Column 'name' holds"):
        model.fit(parts.assign(name="text"))
    with pytest.raises(TypeError, match="got a Dask Series"):
        model.fit(parts.a)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_seeds_do_not_depend_on_chunks_or_workers(client, init):
    options = {"init": init, "n_init": 2, "max_iter": 3, "random_state": 0}
    model = KMeans(K, **options).fit(make_uneven_array())
    with dask.config.set(scheduler="synchronous"):
        assert_same_fit(model, KMeans(K, **options).fit(da.from_array(X, (1100, 5))))


@pytest.mark.parametrize("model", [SoftKMeans(4), GaussianMixture(4)], ids=["soft", "gaussian"])
def test_soft_models_seed_themselves_and_give_lazy_responsibilities(client, model):
    model, expected = (
        clone(model).set_params(random_state=0).fit(rows) for rows in (make_unsized_array(), X)
    )
    assert_allclose(model.score(X), expected.score(X), 1e-3)
    assert_allclose(
        model.predict_proba(make_unsized_array()).compute(), model.predict_proba(X), atol=1e-4, strict=True
    )


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_a_sample_is_gathered_when_asked_for(scheduler, metric):
    model = KMeans(K, metric=metric, max_samples=500, refine=False, random_state=0)
    assert_same_fit(clone(model).fit(make_unsized_array()), model.fit(X))


def test_choosing_k_scores_a_sample(client):
    actual, expected = (choose_k(rows, [2, 4], sample_size=300) for rows in (make_unsized_array(), X))
    assert_allclose(actual.silhouette[1], expected.silhouette[1])


def test_an_empty_cluster_is_relocated_as_in_memory(scheduler):
    model = KMeans(K, init=np.concatenate([START[:-2], START[:2] + 1e3]), max_iter=3)
    assert_same_fit(KMeans(**model.get_params()).fit(make_uneven_array()), model.fit(X))


def test_large_sums_are_added_on_the_workers(scheduler, monkeypatch):
    monkeypatch.setattr(dask_distributed, "TASK_MEMORY_FRACTION", 1e-9)  # a task for each chunk
    for module in (dask_distributed, dask_local):
        monkeypatch.setattr(module, "LARGE_MESSAGE_BYTES", 0)
    assert_same_fit(MODELS["hard"](max_iter=3).fit(make_uneven_array()), MODELS["hard"](max_iter=3).fit(X))


def test_results_for_rows_are_lazy():
    def raise_error(chunk):
        raise OSError("computed")

    model, rows = KMeans.from_centers(START), make_unsized_array().map_blocks(raise_error, meta=X[:0, :0])
    for result in (model.predict(rows), model.transform(rows), model.distances(rows)):
        with pytest.raises(OSError, match="computed"):
            result.compute()
    assert model.transform(make_uneven_array()).chunks == (UNEVEN_CHUNKS[0], (K,))
    assert_array_equal(model.transform(make_unsized_array()).compute(), model.transform(X), strict=True)
    assert_array_equal(
        model.nearest_centers(make_unsized_array(), 2).indices.compute(), model.nearest_centers(X, 2).indices
    )
    model.standardization_ = Standardization.from_array(X)
    assert_array_equal(model.predict(make_uneven_array()).compute(), model.predict(X))


def test_rows_stay_on_the_workers_and_are_released(client, monkeypatch):
    rows, received = da.random.default_rng(0).random((800_000, 5), chunks=(100_000, 5)), []
    gather = client.gather
    monkeypatch.setattr(client, "gather", lambda *a, **k: received.append(gather(*a, **k)) or received[-1])
    model = KMeans(K, max_iter=5, refine=False, random_state=0).fit(rows)
    assert 0 < len(pickle.dumps(received)) < rows.nbytes / 100
    assert isinstance(model.labels_, da.Array)
    assert isinstance(model.cluster_centers_, np.ndarray)
    assert not hasattr(pickle.loads(pickle.dumps(model)), "labels_")
    gc.collect()
    client.submit(int).result()  # futures are released on the client's own thread
    assert not any(str(key).startswith(("('random", "create_block_cache")) for key in client.futures)


@pytest.mark.parametrize("name", MODELS)
def test_killing_a_worker_changes_nothing(client, name):
    client.wait_for_workers(2)
    rows = make_uneven_array().rechunk((300, 5))
    expected, model = MODELS[name](max_iter=6, tol=0).fit(rows), MODELS[name](max_iter=6, tol=0)
    for state in model.iter_fit(rows):
        if state.iteration == 2:
            busiest = max(client.has_what().items(), key=lambda item: len(item[1]))[0]
            os.kill(client.run(os.getpid)[busiest], signal.SIGKILL)
    assert busiest not in client.nthreads()
    assert model.history_ == expected.history_
    centers = "means_" if hasattr(model, "means_") else "cluster_centers_"
    assert_array_equal(getattr(model, centers), getattr(expected, centers))


def overwrite_total(block, total, value):
    total = np.zeros(1) if total is None else total
    total[:] = value
    return total


def test_a_retried_old_call_does_not_overwrite_the_current_result():
    config = BlockConfig(
        Loader(Metric().prepare, X.dtype), ProblemSize(*X.shape, K, "f"), "cpu", "portable", None
    )
    cache, (current, old) = (
        WorkerBlockCache(config, [0]),
        (pickle.dumps(("running", 0, overwrite_total, (i,))) for i in (2, 1)),
    )
    result = cache.run(current, [X], [None])
    cache.run(old, [X], [None])
    assert result.results == [2]


def test_bad_input_is_named(scheduler):
    rows = X.copy()
    rows[2345, 1] = np.inf
    with pytest.raises(ValueError, match="infinity at row 2345, column 1"):
        KMeans(K).fit(make_unsized_array(rows))
    with pytest.raises(ValueError, match="infinity at row 2345, column 1"):
        KMeans.from_centers(START).predict(make_uneven_array(rows)).compute()
    with pytest.raises(ValueError, match="one Dask chunk: .* infinity at row 95, column 1"):
        KMeans.from_centers(START).predict(make_unsized_array(rows)).compute()
    with pytest.raises(ValueError, match="at least one row"):
        KMeans(K).fit(make_unsized_array(X[:0]))
    with pytest.raises(ValueError, match="one weight for each row"):
        KMeans(K).fit(make_unsized_array(), sample_weight=da.ones(10))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("manhattan", KMeans(K, metric="manhattan").fit),
        ("MiniBatchKMeans", MiniBatchKMeans(K).fit),
        ("MiniBatchKMeans", MiniBatchKMeans(K).partial_fit),
        ("refine=True", KMeans(K, refine=True).fit),
        ("silhouette", lambda rows: silhouette_score(rows, np.arange(len(X)) % 2)),
        ("kmeans_plusplus", lambda rows: kmeans_plusplus(rows, K)),
    ],
)
def test_in_memory_features_reject_dask_input(name, call):
    with pytest.raises(ValueError, match=f"{name}.* cannot take Dask input"):
        call(make_uneven_array())


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_cupy_chunks_run_on_their_workers_gpu(client, name):
    import cupy

    def download(labels):  # Dask itself moves CuPy arrays only with the help of RMM or numba.cuda
        return labels.map_blocks(cupy.asnumpy, meta=np.empty(0, labels.dtype)).compute()

    rows = make_uneven_array().rechunk({1: -1}).map_blocks(cupy.asarray, meta=cupy.empty((0, 0), X.dtype))
    model, expected = MODELS[name](max_iter=4).fit(rows), MODELS[name](max_iter=4, device="cpu").fit(X)
    assert model.backend_.startswith("cuda:")
    assert_array_equal(download(model.predict(rows)), model.predict(X))
    if hasattr(model, "labels_"):
        model.labels_ = download(model.labels_)
    assert_same_fit(model, expected)
