"""What runs on a Dask worker. Arguments and results are serialized with host arrays only."""

import functools
import io
import pickle
import threading
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_cupy_array

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.data.source import Block, Loader, add_results
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.dispatch import choose_backend


class _HostPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return to_numpy(value).__reduce__() if is_cupy_array(value) else NotImplemented


def serialize(value: Any) -> bytes:
    """Bytes, so that Dask does not search the value for tasks, and the receiver needs no GPU."""
    buffer = io.BytesIO()
    _HostPickler(buffer, protocol=4).dump(value)  # 5 would keep arrays read-only, a new Numba signature
    return buffer.getvalue()


deserialize = pickle.loads


def activate_device(backend: Backend) -> AbstractContextManager[None]:
    """Make the device current. BLAS is left alone: its limit is shared with the worker's other tasks."""
    return replace(backend, n_jobs=None).activated()


class BlockConfig(NamedTuple):
    """How to make a block from a chunk, on any worker."""

    loader: Loader
    job: ProblemSize
    device: str
    kernels: str
    n_jobs: int | None  # as the user passed it
    threads: int = 1  # available to one task
    cache_bytes_per_row: int = 0

    def make_block(self, chunk: Array, weights: Array | None, start: int | None) -> Block:
        job = self.job._replace(n_rows=max(self.job.n_rows, len(chunk)))
        backend = choose_backend(chunk, job, self.device, self.kernels, self.n_jobs or self.threads)
        try:
            with activate_device(backend):
                return self.loader.load_block(chunk, weights, start or 0, backend, self.cache_bytes_per_row)
        except ValueError as error:
            if start is None:
                raise ValueError(f"Counting from the start of one Dask chunk: {error}") from None
            raise


class TaskResult(NamedTuple):
    results: list[Any]  # one for each block, or their sum
    backends: set[str]


class WorkerBlockCache:
    """The blocks of some chunks on one worker. The cache is empty after it is pickled."""

    def __init__(self, config: BlockConfig, starts: list[int | None]) -> None:
        self.config, self.starts = config, starts
        self.blocks: list[Block] = []  # `X` is None where it is the chunk itself, so that Dask can spill that
        self.running_total, self.epoch = None, 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerBlockCache, (self.config, self.starts)

    def __sizeof__(self) -> int:
        """Dask counts this against the worker's memory."""
        return sum(block.X.nbytes for block in self.blocks if block.X is not None)

    def load_blocks(self, chunks: list[Array], weights: list[Array | None]) -> "WorkerBlockCache":
        if not self.blocks:
            blocks = zip(map(self.config.make_block, chunks, weights, self.starts), chunks, strict=True)
            self.blocks = [replace(block, X=None) if block.X is chunk else block for block, chunk in blocks]
        return self

    def run(self, call: bytes, chunks: list[Array], weights: list[Array | None]) -> TaskResult:
        """After a worker dies, Dask may run an old call again, before, beside or after the current one."""
        with self._lock:
            return self._run(call, chunks, weights)

    def _run(self, call: bytes, chunks: list[Array], weights: list[Array | None]) -> TaskResult:
        mode, epoch, function, args = deserialize(call)
        if epoch != self.epoch:
            self.running_total, self.epoch = None, epoch
            for block in self.blocks:
                block.state.clear()
        results: list[Any] = []
        for cached, chunk in zip(self.load_blocks(chunks, weights).blocks, chunks, strict=True):
            block = replace(cached, X=chunk) if cached.X is None else cached
            with activate_device(block.backend):
                if mode == "running":
                    self.running_total = function(block, self.running_total, *args)
                    results = [self.running_total]
                else:
                    results.append(function(block, *args))
                if mode == "merge":
                    results = [functools.reduce(add_results, results)]
        if mode == "running" or block.backend.xp is not np:  # a host copy, which no later call overwrites
            results = deserialize(serialize(results))
        return TaskResult(results, {str(block.backend) for block in self.blocks})


def create_block_cache(setup: bytes, chunks: list[Array], weights: list[Array | None]) -> WorkerBlockCache:
    return WorkerBlockCache(*deserialize(setup)).load_blocks(chunks, weights)


def merge_task_results(*task_results: TaskResult) -> TaskResult:
    totals = [total for task_result in task_results for total in task_result.results]
    backends = set().union(*(task_result.backends for task_result in task_results))
    return TaskResult(totals and [functools.reduce(add_results, totals)], backends)
