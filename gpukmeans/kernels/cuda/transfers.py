"""Large copies between the host and a device, staged through pinned buffers by several threads.

One thread cannot copy pageable memory as fast as PCIe carries it. CuPy would also stage an upload in one
pinned buffer of its full size, and keep that buffer.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from queue import LifoQueue

import cupy
import numpy as np

from gpukmeans.arrays import Array, slice_rows
from gpukmeans.kernels import threads

BUFFER_BYTES, BUFFER_COUNT = 4 << 20, 8  # pinned memory for each device; a thread uses one buffer at a time


class StagingBuffer:
    """Pinned memory and a stream, both allocated on first use."""

    @functools.cached_property
    def memory(self) -> np.ndarray:
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(BUFFER_BYTES), np.uint8, BUFFER_BYTES)

    @functools.cached_property
    def stream(self) -> cupy.cuda.Stream:
        return cupy.cuda.Stream(non_blocking=True)


@functools.cache
def _get_buffer_pool(device_id: int) -> LifoQueue[StagingBuffer]:
    pool: LifoQueue[StagingBuffer] = LifoQueue()
    for _ in range(BUFFER_COUNT):
        pool.put(StagingBuffer())
    return pool


class StagedTransfer:
    """Copies to or from the C-ordered device `array`, after the work that is already queued for its device.

    The copies use their own streams, so they overlap with work that is queued after this object is created.
    Any thread may call the methods, which return when the copy is complete.
    """

    def __init__(self, array: Array, get_thread_count: int) -> None:
        self._array, self._thread_count = array, min(get_thread_count, BUFFER_COUNT)
        with cupy.cuda.Device(array.device.id):
            # Also needed for a new array: queued kernels may still use the memory that the pool gave it.
            self._ready = cupy.cuda.get_current_stream().record()

    def upload(self, source: np.ndarray) -> Array:
        """Fill the array from `source`, which may have any dtype and strides, and return it."""

        def upload_chunk(host: np.ndarray, device: Array) -> None:
            with self._acquire_buffer(device) as (staging, stream):
                np.copyto(staging, host, casting="unsafe")
                device.set(staging, stream)

        self._map_chunks(upload_chunk, source)
        return self._array

    def download(self, destination: np.ndarray) -> None:
        def download_chunk(host: np.ndarray, device: Array) -> None:
            with self._acquire_buffer(device) as (staging, stream):
                device.get(stream=stream, out=staging)
                np.copyto(host, staging)

        self._map_chunks(download_chunk, destination)

    def _map_chunks(self, function: Callable[[np.ndarray, Array], None], host: np.ndarray) -> None:
        chunks = list(_split_chunks(host, self._array))
        threads.run_tasks(lambda chunk: function(*chunk), chunks, self._thread_count)

    @contextlib.contextmanager
    def _acquire_buffer(self, chunk: Array) -> Iterator[tuple[np.ndarray, cupy.cuda.Stream]]:
        """A pinned array with the shape and dtype of `chunk`, and the stream to copy it on."""
        pool = _get_buffer_pool(chunk.device.id)
        buffer = pool.get()
        try:
            with cupy.cuda.Device(chunk.device.id):
                buffer.stream.wait_event(self._ready)
                try:
                    yield buffer.memory[: chunk.nbytes].view(chunk.dtype).reshape(chunk.shape), buffer.stream
                finally:
                    buffer.stream.synchronize()
        finally:
            pool.put(buffer)


def _split_chunks(host: np.ndarray, device: Array) -> Iterator[tuple[np.ndarray, Array]]:
    """Matching views of `host` and `device` that fit in a staging buffer."""
    row_bytes = math.prod(device.shape[1:]) * device.itemsize
    if row_bytes <= BUFFER_BYTES:
        yield from ((host[part], device[part]) for part in slice_rows(len(host), row_bytes, BUFFER_BYTES))
    else:
        for index in range(len(host)):
            yield from _split_chunks(host[index], device[index])
