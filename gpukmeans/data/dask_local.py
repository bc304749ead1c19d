"""Dask arrays and frames as rows that the current scheduler recomputes for each pass."""

import functools
import itertools
import uuid
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np
from array_api_compat import is_cupy_array

from gpukmeans.arrays import Array, convert_like, to_numpy
from gpukmeans.data.dask_worker import (
    BlockConfig,
    TaskResult,
    WorkerBlockCache,
    activate_device,
    deserialize,
    merge_task_results,
    serialize,
)
from gpukmeans.data.source import Block, Source, add_results
from gpukmeans.kernels.backend import Backend

FAN_IN = 4
LARGE_MESSAGE_BYTES = 1 << 20  # larger sums are added in a tree of tasks


def as_dask_matrix(X: Any) -> da.Array:
    """A Dask array or frame as an array whose chunks hold whole rows."""
    if hasattr(X, "columns") and X.ndim == 2:
        X = _convert_frame(X)
    elif not isinstance(X, da.Array):
        raise TypeError(f"Expected a Dask array or DataFrame, got a Dask {type(X).__name__}.")
    if type(X._meta) is not np.ndarray and not is_cupy_array(X._meta):
        raise TypeError(f"Dask chunks must be NumPy or CuPy arrays, not {type(X._meta).__name__}.")
    if X.ndim != 2:
        return X
    if np.isnan(X.shape[1]):
        X = with_known_chunk_sizes(X)
    return X.rechunk({1: -1}) if X.numblocks[1] > 1 else X


def as_dask_vector(values: Any) -> da.Array:
    """A Dask array or series as an array of known length."""
    return with_known_chunk_sizes(values if isinstance(values, da.Array) else values.to_dask_array())


def with_known_chunk_sizes(X: da.Array) -> da.Array:
    """`X` with known chunk sizes. Dask's own method would change the caller's array."""
    return X.copy().compute_chunk_sizes() if np.isnan(X.shape).any() else X


def get_active_client() -> Any:
    """The `Client` that `X.compute()` would use, or None."""
    return getattr(dask.base.get_scheduler(), "__self__", None)


class DaskSource(Source):
    """Caches nothing between passes. Results with one entry for each row are lazy."""

    def __init__(self, X: da.Array, backend: Backend, config: BlockConfig) -> None:
        self.in_memory_block, self.backend, self.dtype = None, backend, config.loader.dtype
        self.n_features, self.weighted = X.shape[1], False
        self._X, self._config = X, config
        self._weights: list[Any] = [None] * X.numblocks[0]
        self._backend_names: set[str] = set()

    @functools.cached_property
    def n_rows(self) -> int:
        """Counted only on demand, since that computes chunks of unknown size."""
        self._X = with_known_chunk_sizes(self._X)
        return self._X.shape[0]

    def set_weights(self, weights: Array) -> None:
        """Set the rows' weights, before the first pass."""
        sizes = self._X.chunks[:1]
        weights = (
            weights.rechunk(sizes) if isinstance(weights, da.Array) else da.from_array(weights, sizes, False)
        )
        self.weighted, self._weights = True, self._get_chunks(weights)

    def describe_backend(self) -> str:
        return f"{'; '.join(sorted(self._backend_names))}, on Dask"

    def map[T](self, function: Callable[..., T], *args: Any) -> list[T]:
        return self._gather_results(self._submit_pass("map", function, args))

    def sum[T](self, function: Callable[..., T], *args: Any) -> T:
        return functools.reduce(add_results, self.map(function, *args))

    def merge[T](self, function: Callable[..., T], *args: Any) -> T:
        return self._reduce(self._submit_pass("merge", function, args))

    def running_sum[T](self, function: Callable[..., T], *args: Any) -> T:
        return self._reduce(self._submit_pass("running", function, args))

    def collect(self, function: Callable[..., Array], *args: Any) -> da.Array:
        call, host = serialize((function, args)), self._config._replace(device="cpu", kernels="portable")
        sample = _compute_row_results(np.ones((1, self.n_features), self.dtype), host, call, [0], None, (0,))
        meta = np.empty_like(self._X._meta, sample.dtype, shape=(0, *sample.shape[1:]))
        return self._X.map_blocks(
            _compute_row_results,
            *map(_make_graph_node, (self._config, call, self._get_chunk_starts(), meta)),
            name=f"{function.__name__}-{uuid.uuid4().hex}",
            chunks=(self._X.chunks[0], *((size,) for size in sample.shape[1:])),
            drop_axis=[1] if sample.ndim == 1 else None,
            meta=meta,
        )

    def take(self, indices: np.ndarray) -> Array:
        sorted_indices, inverse = np.unique(indices, return_inverse=True)
        rows = np.concatenate(self.map(_take_from_block, sorted_indices))
        return self.backend.asarray(rows[inverse], self.dtype)

    def clear_cache(self) -> None:
        pass

    def _get_chunk_starts(self) -> list[int | None]:
        """The index of each chunk's first row, where it is known."""
        return [None if np.isnan(start) else int(start) for start in np.cumsum([0, *self._X.chunks[0][:-1]])]

    def _get_chunks(self, X: da.Array) -> list[Any]:
        return list(X.to_delayed().ravel())

    def _submit_pass(self, mode: str, function: Callable[..., Any], args: tuple[Any, ...]) -> list[Any]:
        config, call = _make_graph_node(self._config), _make_graph_node(serialize((mode, 0, function, args)))
        chunks = zip(self._get_chunks(self._X), self._weights, self._get_chunk_starts(), strict=True)
        return [self._submit(_run_on_chunk, config, call, *chunk) for chunk in chunks]

    def _submit(self, function: Callable[..., TaskResult], *inputs: Any) -> Any:
        return dask.delayed(function)(*inputs)

    def _gather(self, tasks: list[Any]) -> list[TaskResult]:
        return list(dask.compute(*tasks, optimize_graph=False))

    def _reduce(self, tasks: list[Any]) -> Any:
        job = self._config.job
        while len(tasks) > FAN_IN and 8 * job.k * job.n_features > LARGE_MESSAGE_BYTES:
            groups = itertools.batched(tasks, FAN_IN)
            tasks = [self._submit(merge_task_results, *group) for group in groups]
        return functools.reduce(add_results, self._gather_results(tasks))

    def _gather_results(self, tasks: list[Any]) -> list[Any]:
        results = []
        for partial_results, backends in self._gather(tasks):
            results += partial_results
            self._backend_names |= backends
        if not results:
            raise ValueError("Expected at least one row, but every Dask chunk is empty.")
        return results


def _convert_frame(frame: Any) -> da.Array:
    for name, dtype in frame.dtypes.items():
        if dtype.kind not in "fiub":
            raise ValueError(f"Column {name!r} holds {dtype}, not numbers.")
    dtype = np.result_type(*(getattr(dtype, "numpy_dtype", dtype) for dtype in frame.dtypes))
    if dtype.kind != "f" and not all(isinstance(dtype, np.dtype) for dtype in frame.dtypes):
        dtype = np.dtype(np.float64)  # a missing integer becomes NaN, which validation reports
    X = frame.astype(dtype).to_dask_array()
    return X.map_blocks(np.ascontiguousarray, meta=X._meta) if type(X._meta) is np.ndarray else X


def _make_graph_node(value: Any) -> Any:
    """One entry of the graph, which each worker fetches once however many of its tasks use it."""
    return dask.delayed(value, name=f"gpukmeans-{uuid.uuid4().hex}", traverse=False)


def _run_on_chunk(
    config: BlockConfig, call: bytes, chunk: Array, weights: Array | None, start: int | None
) -> TaskResult:
    if not len(chunk):
        return TaskResult([], set())
    return WorkerBlockCache(config, [start]).run(call, [chunk], [weights])


def _compute_row_results(
    chunk: Array,
    config: BlockConfig,
    call: bytes,
    starts: list[int | None],
    empty: Array,
    block_id: Any = None,
) -> Array:
    if not len(chunk):
        return empty
    (function, args), block = deserialize(call), config.make_block(chunk, None, starts[block_id[0]])
    with activate_device(block.backend):
        return convert_like(function(block, *args), chunk)


def _take_from_block(block: Block, sorted_indices: np.ndarray) -> np.ndarray:
    first, stop = np.searchsorted(sorted_indices, [block.start, block.start + block.X.shape[0]])
    return to_numpy(block.take(sorted_indices[first:stop] - block.start))
