"""Rows that are read again on every pass: memory maps, Zarr, HDF5, or host rows that exceed GPU memory."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from mmap import ACCESS_READ, PAGESIZE, mmap
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.data.source import (
    Block,
    Loader,
    Source,
    add_results,
    get_streamed_cache_bytes,
    make_in_memory_source,
)
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.cuda.backend import CudaBackend

BLOCK_BYTES = 16 << 20  # the allocator reuses arrays of this size, where larger ones take fresh pages
VIEW_BLOCK_BYTES = 256 << 20  # a block that is not copied on the host costs no memory there
MAX_BLOCK_ROWS = 1 << 20  # block functions allocate a few float64 values for each row
MIN_ROWS_PER_CENTER = 8  # each block pays once for preparing the centers
MAX_BLOCKS_PER_CHUNK = 4  # a stored chunk larger than this many blocks is read in pieces


def is_on_disk(X: Any) -> bool:
    """Whether `X` is a memory map, or has `chunks` and reads rows when sliced, as in Zarr and HDF5."""
    if isinstance(X, np.ndarray):
        return isinstance(X, np.memmap) and X.filename is not None
    return hasattr(X, "chunks") and isinstance(getattr(X, "dtype", None), np.dtype) and not is_dask_array(X)


def _memory_map_hdf5(X: Array) -> Array:
    """An HDF5 dataset that is stored contiguously, as a memory map, which saves a copy at every pass."""
    if not type(X).__module__.startswith("h5py") or (X.file.driver, X.file.mode) != ("sec2", "r"):
        return X
    from h5py import h5t

    offset = X.id.get_offset() if X.id.get_storage_size() == X.nbytes else None  # None if it has chunks
    if offset is None or offset % X.dtype.itemsize or X.external or X.id.get_type() != h5t.py_create(X.dtype):
        return X
    with open(X.file.id.get_vfd_handle(), "rb", closefd=False) as file:  # the file may have been renamed
        buffer = mmap(file.fileno(), 0, access=ACCESS_READ)
        return np.frombuffer(buffer, X.dtype, X.size, offset).reshape(X.shape)


class Transformed:
    """An array on disk, seen through a function of its rows."""

    ndim = 2

    def __init__(self, array: Array, function: Callable[[np.ndarray], np.ndarray]) -> None:
        self.array, self.function = array, function
        self.shape, self.chunks, self.dtype = array.shape, getattr(array, "chunks", None), self[:1].dtype

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.function(np.asarray(self.array[rows]))


class StreamedSource(Source):
    """Holds a few blocks at a time. Between passes it keeps only their state: tens of bytes a row."""

    def __init__(
        self, X: Array, weights: Array | None, backend: Backend, loader: Loader, keeps_state: bool
    ) -> None:
        self.in_memory_block, self.backend, self.dtype = None, backend, loader.dtype
        self.n_rows, self.n_features = X.shape
        self.weighted = weights is not None
        self._on_disk = is_on_disk(X)
        self._X = _memory_map_hdf5(X) if self._on_disk else to_numpy(X)
        self._weights = None if weights is None else to_numpy(weights)
        self._loader, self._running_total = loader, None
        self._cache_bytes_per_row = get_streamed_cache_bytes(self.n_features) if keeps_state else 0
        block_bytes = BLOCK_BYTES if self._is_copied_on_host() else VIEW_BLOCK_BYTES
        block_rows = min(block_bytes // (self.n_features * self.dtype.itemsize), MAX_BLOCK_ROWS)
        block_rows = max(block_rows, MIN_ROWS_PER_CENTER * backend.job.k)
        if backend.name != "cpu" and backend.job.output_columns:  # a block's result must fit the device too
            block_rows = min(block_rows, max(1, VIEW_BLOCK_BYTES // (8 * backend.job.output_columns)))
        edges = _find_block_edges(X, block_rows)
        self._parts = [slice(*ends) for ends in pairwise(edges)]
        self._states: list[dict[Any, Any]] = [{} for _ in self._parts]

    def blocks(self) -> Iterator[Block]:
        for part, state, rows in zip(self._parts, self._states, self._read_ahead(), strict=True):
            weights = None if self._weights is None else self._weights[part]
            block = self._loader.load_block(
                rows, weights, part.start, self.backend, self._cache_bytes_per_row
            )
            if self._cache_bytes_per_row:
                block.state = state
            yield block

    def get_single_block(self) -> Block | None:
        if self._on_disk:
            return None
        host = self.backend.on_host()
        X, weights = self._loader.load_arrays(self._X, self._weights, host)
        return make_in_memory_source(X, weights, host, self.dtype).in_memory_block

    def collect(self, function: Callable[..., Array], *args: Any) -> Array:
        """The result is on the host."""
        results = np.empty(0)
        for block in self.blocks():
            result = self.backend.download(function(block, *args))
            if block.start == 0:
                results = np.empty((self.n_rows, *result.shape[1:]), result.dtype)
            results[block.start : block.start + len(result)] = result
        return results

    def sum_and_collect[T](
        self, sum_function: Callable[..., T], collect_function: Callable[..., Array], *args: Any
    ) -> tuple[T, Array]:
        total: Any = None

        def run_both(block: Block) -> Array:
            nonlocal total
            result = sum_function(block, *args)
            total = add_results(total, result) if block.start else result
            return collect_function(block, *args)

        results = self.collect(run_both)
        return total, results

    def take(self, indices: np.ndarray) -> Array:
        sorted_indices, inverse = np.unique(indices, return_inverse=True)  # all that HDF5 accepts
        rows = self._read(sorted_indices if len(indices) else slice(1))
        rows = self._loader.prepare(rows, self.backend, self.dtype)
        return self.backend.asarray(to_numpy(rows)[inverse], self.dtype)

    def clear_cache(self) -> None:
        self._running_total = None
        for state in self._states:
            state.clear()

    def _read(self, rows: slice | np.ndarray) -> np.ndarray:
        return np.asarray(self._X[rows])

    def _fetch(self, part: slice) -> np.ndarray:
        rows = self._read(part)
        if self._on_disk:
            # Touch mapped pages in order: the assignment kernel would fault them in at random.
            page_strides = (max(1, PAGESIZE // max(1, abs(stride))) for stride in rows.strides)
            rows[tuple(slice(None, None, stride) for stride in page_strides)].max()
        return rows

    def _read_ahead(self) -> Iterator[Array]:
        """Each block's rows. A thread reads the next, and uploads it to a GPU, while the caller works."""
        with ThreadPoolExecutor(1) as reader:
            future = self._submit_fetch(reader, self._parts[0])
            for part in self._parts[1:]:
                rows, future = future.result(), self._submit_fetch(reader, part)
                yield rows
            yield future.result()

    def _submit_fetch(self, reader: ThreadPoolExecutor, part: slice) -> Future[Array]:
        if not isinstance(self.backend, CudaBackend):
            return reader.submit(self._fetch, part)
        # Prepared before the work on the previous block is queued, so that the copy does not wait for it.
        upload = self.backend.prepare_upload((part.stop - part.start, self.n_features), self._X.dtype)
        return reader.submit(lambda: upload(self._fetch(part)))

    def _is_copied_on_host(self) -> bool:
        if not isinstance(self._X, np.ndarray):
            return True
        rows = self._read(slice(2))
        return self.backend.xp is np and self._loader.prepare(rows, self.backend, self.dtype) is not rows


def _find_block_edges(X: Array, block_rows: int) -> list[int]:
    """The boundaries of blocks of about `block_rows` rows, such that no stored chunk is decoded twice."""
    n_rows, chunks = X.shape[0], getattr(X, "chunks", None)
    sizes: Any = chunks[0] if chunks else block_rows
    if np.ndim(sizes) == 0:
        sizes *= max(1, block_rows // sizes)
        sizes = [sizes] * (n_rows // sizes) + [n_rows % sizes]
    edges, offset = [0], 0
    for size in filter(None, map(int, sizes)):
        if offset > edges[-1] and offset + size - edges[-1] > block_rows:
            edges.append(offset)
        if size > MAX_BLOCKS_PER_CHUNK * block_rows:
            edges += range(offset + block_rows, offset + size, block_rows)
        offset += size
    return [*edges, n_rows]
