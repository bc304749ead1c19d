"""Rows that the workers of a Dask cluster hold for a whole fit. Only parameters and statistics are sent.

A pass is one ordinary task for each group of chunks, so Dask itself recomputes what a lost worker held.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from distributed import Client, Future, futures_of, wait

from gpukmeans.data.dask_local import FAN_IN, LARGE_MESSAGE_BYTES, DaskSource, with_known_chunk_sizes
from gpukmeans.data.dask_worker import (
    BlockConfig,
    TaskResult,
    WorkerBlockCache,
    create_block_cache,
    serialize,
)
from gpukmeans.data.source import get_in_memory_cache_bytes, get_streamed_cache_bytes
from gpukmeans.kernels.backend import Backend

# Fractions of a worker's memory limit.
TASK_MEMORY_FRACTION = 1 / 4  # for the chunks of one task, which cannot be spilled while it runs
TOTAL_MEMORY_FRACTION = 1 / 2  # for all its chunks and what the kernels keep about them

RELEASE_INTERVAL_SECONDS = 0.25  # the futures of fast passes are released together, at this interval


class _ChunkGroup(NamedTuple):
    """A group of chunks, as the client tracks it."""

    chunk_indices: list[int]  # among all chunks
    cache: Future  # a `WorkerBlockCache`
    chunks: list[Future]
    weights: list[Future | None]


def persist_chunks(client: Client, X: da.Array) -> tuple[da.Array, list[Future]]:
    """`X` with known chunk sizes, and its chunks on the workers. The array does not keep them there."""
    persisted_array = with_known_chunk_sizes(client.persist(X))
    chunks = sorted(futures_of(persisted_array), key=lambda future: future.key[1])
    return da.Array(X.dask, X.name, persisted_array.chunks, meta=X._meta), chunks


class DistributedSource(DaskSource):
    """`X` and `chunks` are what `persist_chunks` returns."""

    def __init__(
        self, client: Client, X: da.Array, chunks: list[Future], backend: Backend, config: BlockConfig
    ) -> None:
        super().__init__(X, backend, config)
        self._client, self._chunks, self._epoch = client, chunks, 0
        self._finished: list[Future] = []
        self._release_at = 0.0

    def map[T](self, function: Callable[..., T], *args: Any) -> list[T]:
        results = super().map(function, *args)
        return [results[i] for i in np.argsort([i for group in self._groups for i in group.chunk_indices])]

    def clear_cache(self) -> None:
        self._epoch += 1

    def _get_chunks(self, X: da.Array) -> list[Future]:
        return persist_chunks(self._client, X)[1]

    def _submit_pass(self, mode: str, function: Callable[..., Any], args: tuple[Any, ...]) -> list[Future]:
        call: Any = serialize((mode, self._epoch, function, args))
        caches, chunks, weights = ([group[i] for group in self._groups] for i in (1, 2, 3))
        # The graph is large only because it holds the centers.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
            if len(call) > LARGE_MESSAGE_BYTES and len(caches) > FAN_IN:
                call = self._submit(bytes, call)  # unlike scattered data, it survives a worker's death
            return self._client.map(
                WorkerBlockCache.run, caches, [call] * len(caches), chunks, weights, pure=False
            )

    def _submit(self, function: Callable[..., Any], *inputs: Any) -> Future:
        return self._client.submit(function, *inputs, pure=False)

    def _gather(self, tasks: list[Future]) -> list[TaskResult]:
        # Releasing futures sends a message, after which Dask holds the next one back for some milliseconds.
        if time.monotonic() > self._release_at:
            self._finished, self._release_at = [], time.monotonic() + RELEASE_INTERVAL_SECONDS
        self._finished += tasks
        return self._client.gather(tasks)

    @functools.cached_property
    def _groups(self) -> list[_ChunkGroup]:
        groups, starts = [], self._get_chunk_starts()
        for chunk_indices, config in self._plan_groups():
            setup = serialize((config, [starts[i] for i in chunk_indices]))
            inputs = [self._chunks[i] for i in chunk_indices], [self._weights[i] for i in chunk_indices]
            cache = self._submit(create_block_cache, setup, *inputs)
            groups.append(_ChunkGroup(chunk_indices, cache, *inputs))
        return groups

    def _plan_groups(self) -> Iterator[tuple[list[int], BlockConfig]]:
        """The indices of the chunks of each task, grouped by worker, and that task's resources."""
        wait(self._chunks)
        owners, workers = self._client.who_has(self._chunks), self._client.scheduler_info(-1)["workers"]
        sizes, by_worker = np.array(self._X.chunks[0]), defaultdict(list)
        for chunk_index in np.flatnonzero(sizes):
            by_worker[min(owners.get(self._chunks[chunk_index].key, ()), default=None)].append(chunk_index)
        row_bytes = self.n_features * self.dtype.itemsize
        cache_range = get_streamed_cache_bytes(self.n_features), get_in_memory_cache_bytes(self.n_features)
        for address, chunk_indices in by_worker.items():
            worker = workers.get(address, {})  # it may just have died
            capacity = (worker.get("memory_limit") or np.inf) / sizes[chunk_indices].sum()  # bytes per row
            task_count = min(len(chunk_indices), 1 + int(row_bytes / (TASK_MEMORY_FRACTION * capacity)))
            cache_bytes = int(np.clip(TOTAL_MEMORY_FRACTION * capacity - row_bytes, *cache_range))
            threads = -(-worker.get("nthreads", 1) // task_count)
            config = self._config._replace(threads=threads, cache_bytes_per_row=cache_bytes)
            for group in np.array_split(chunk_indices, task_count):
                yield group.tolist(), config
