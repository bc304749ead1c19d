"""Uploads and downloads through the pinned staging buffers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans import KMeans

pytestmark = pytest.mark.gpu

X = np.random.default_rng(0).normal(size=(301, 20)) * 50


@pytest.fixture
def cuda_backend(monkeypatch):
    """Stages every array of 256 bytes or more, through buffers of 512 bytes."""
    from gpukmeans.kernels.cuda import backend, transfers

    monkeypatch.setattr(backend, "MIN_STAGED_BYTES", 256)
    monkeypatch.setattr(transfers, "BUFFER_BYTES", 512)
    transfers._get_buffer_pool.cache_clear()
    yield backend.CudaBackend.open(None, None, "portable", None, 4)
    transfers._get_buffer_pool.cache_clear()


@pytest.mark.parametrize(
    "source",
    [
        *(X.astype(dtype) for dtype in ["f2", "f4", "f8", ">f4", "g", "i1", "?"]),
        *(np.asfortranarray(X), X[::-2, 1::3], np.broadcast_to(X[0], X.shape)),
        *(X.reshape(-1), X.reshape(2, -1), X.reshape(7, 43, 20), X[:1, :2].astype(">f8"), X[:0]),
    ],
    ids=lambda source: f"{source.dtype.str}-{source.shape}-{source.strides}",
)
def test_a_round_trip_keeps_the_values(cuda_backend, source):
    stored = cuda_backend.store(source)
    assert stored.flags.c_contiguous and stored.dtype.isnative
    assert stored.dtype.itemsize == min(source.itemsize, 8)
    assert_array_equal(stored.get(), source)
    assert_array_equal(cuda_backend.download(stored), source)
    assert_array_equal(cuda_backend.download(stored.T), source.T)


def test_bfloat16_is_uploaded_as_it_is(cuda_backend):
    source = X.astype(pytest.importorskip("ml_dtypes").bfloat16)
    stored = cuda_backend.store(source)
    assert stored.dtype == source.dtype
    assert_array_equal(cuda_backend.download(stored), source.astype(np.float32))


def test_asarray_converts_the_dtype(cuda_backend):
    assert_array_equal(cuda_backend.asarray(X, np.int32).get(), X.astype(np.int32), strict=True)


def test_concurrent_uploads_share_a_bounded_set_of_buffers(cuda_backend, monkeypatch):
    import cupy

    from gpukmeans.kernels.cuda.transfers import BUFFER_COUNT

    sizes, allocate = [], cupy.cuda.alloc_pinned_memory
    monkeypatch.setattr(cupy.cuda, "alloc_pinned_memory", lambda size: sizes.append(size) or allocate(size))
    with ThreadPoolExecutor(6) as executor:
        results = list(executor.map(cuda_backend.store, [X + offset for offset in range(12)]))
    for offset, stored in enumerate(results):
        assert_array_equal(stored.get(), X + offset)
    assert set(sizes) == {512} and len(sizes) <= BUFFER_COUNT


def test_a_failed_upload_returns_its_buffers(cuda_backend):
    from gpukmeans.kernels.cuda import transfers

    with pytest.raises(ValueError, match="could not convert"):
        cuda_backend.asarray(np.full(1000, "text"), np.float32)
    assert transfers._get_buffer_pool(cuda_backend.device.id).qsize() == transfers.BUFFER_COUNT


def test_transfers_are_ordered_after_queued_work():
    """On a device, the kernels are still running when each transfer starts."""
    import cupy

    from gpukmeans.kernels.cuda.backend import CudaBackend

    backend, source = CudaBackend.open(None, None, "portable", None, None), np.arange(3 << 20, dtype="f4")
    with cupy.cuda.Stream(non_blocking=True):
        scratch = backend.store(source)
        for _ in range(100):
            scratch += 1
        del scratch  # the next upload reuses its memory
        stored = backend.store(source)
        for _ in range(100):
            stored += 2
        assert_array_equal(backend.download(stored), source + 200)


def test_the_next_block_is_uploaded_while_the_current_one_is_in_use(cuda_backend, monkeypatch):
    from gpukmeans.core.metrics import METRICS
    from gpukmeans.data.source import Loader
    from gpukmeans.data.streamed import StreamedSource
    from gpukmeans.kernels.base import ProblemSize
    from gpukmeans.kernels.cuda.transfers import StagedTransfer

    completed, upload = threading.Semaphore(0), StagedTransfer.upload

    def upload_and_signal(transfer, source):
        result = upload(transfer, source)
        completed.release()
        return result

    monkeypatch.setattr(StagedTransfer, "upload", upload_and_signal)
    monkeypatch.setattr("gpukmeans.data.streamed.MAX_BLOCK_ROWS", 100)
    cuda_backend.job = ProblemSize(*X.shape, 2, "d")
    blocks = StreamedSource(
        X, None, cuda_backend, Loader(METRICS["euclidean"].prepare, X.dtype), True
    ).blocks()
    first = next(blocks)
    assert completed.acquire(timeout=30) and completed.acquire(timeout=30)
    assert_array_equal(np.concatenate([block.X.get() for block in [first, *blocks]]), X)


def test_a_streamed_fit_of_strided_rows_gives_the_cpu_result(cuda_backend, monkeypatch):
    monkeypatch.setattr(type(cuda_backend), "can_hold", lambda self, rows: False)
    monkeypatch.setattr("gpukmeans.data.streamed.MAX_BLOCK_ROWS", 100)
    rows = np.asfortranarray(X.astype(">f4"))
    actual, expected = (
        KMeans(3, init=X[:3], max_iter=3, device=device, kernels="portable").fit(rows)
        for device in ("cuda", "cpu")
    )
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)
    assert_array_equal(actual.labels_, expected.labels_)
