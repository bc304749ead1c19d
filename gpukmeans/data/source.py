"""Blocks of rows, and the sources that map a function over them.

A block function is a module-level `function(block, *args)` whose result depends only on the block's rows and
its arguments, which may be pickled. `block.state` is a cache: a source may lose it at any time.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.arrays import Array, concat
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.base import Kernels
from gpukmeans.kernels.csr import as_dense, items_per_row, take_rows


@dataclass(eq=False)
class Block:
    """At least one row, on the backend's device."""

    X: Array  # (n_rows, n_features)
    weights: Array | None  # (n_rows,) float64
    start: int  # the index of its first row in the source
    backend: Backend
    cache_bytes_per_row: int  # that kernels may keep between passes
    state: dict[type, Any] = field(default_factory=dict)  # objects that own data about these rows, by class

    def kernels[T: Kernels](self, interface: type[T]) -> T:
        """This block's instance of `interface`."""
        if interface not in self.state:
            self.state[interface] = self.backend.get(interface)
        return self.state[interface]

    def get_state[T](self, state_class: type[T]) -> T:
        """This block's instance of `state_class`, created on first use."""
        if state_class not in self.state:
            self.state[state_class] = state_class()
        return self.state[state_class]

    def weighted(self, values: Array) -> Array:
        return values if self.weights is None else values * self.weights

    def take(self, indices: np.ndarray) -> Array:
        return as_dense(take_rows(self.X, self.backend.asarray(indices)))


class Source:
    """Rows held in memory as one block. Other sources override the methods."""

    def __init__(self, block: Block, dtype: np.dtype) -> None:
        self.in_memory_block: Block | None = block  # None in the other sources
        self.backend = block.backend  # holds the parameters and the summed results
        self.n_rows, self.n_features = block.X.shape
        self.weighted = block.weights is not None
        self.dtype = dtype  # of the centers: float32 or float64
        self._blocks = [block]
        self._running_total: Any = None

    def blocks(self) -> Iterable[Block]:
        return self._blocks

    def get_single_block(self) -> Block | None:
        """All rows as one block, if they are in memory. It is on the host if they exceed device memory."""
        return self.in_memory_block

    def describe_backend(self) -> str:
        """The device and kernels that have run."""
        return str(self.backend)

    def map[T](self, function: Callable[..., T], *args: Any) -> list[T]:
        """The function's result for each block, in order. The results must be small."""
        return [function(block, *args) for block in self.blocks()]

    def sum[T](self, function: Callable[..., T], *args: Any) -> T:
        """The function's results added in block order; tuples add item by item."""
        return functools.reduce(add_results, (function(block, *args) for block in self.blocks()))

    def merge[T](self, function: Callable[..., T], *args: Any) -> T:
        """Like `sum`, for results that may be added in any order, and so on the workers."""
        return self.sum(function, *args)

    def running_sum[T](self, function: Callable[..., T], *args: Any) -> T:
        """Like `sum`, for a function that updates an earlier total: `total = function(block, total, *args)`.

        `total` is None at first, and may be shared by many blocks. The next call overwrites the result.
        """
        for block in self.blocks():
            self._running_total = function(block, self._running_total, *args)
        return self._running_total

    def collect(self, function: Callable[..., Array], *args: Any) -> Array:
        """The concatenation of the function's results, which have one entry for each row."""
        return concat(self.map(function, *args))

    def sum_and_collect[T](
        self, sum_function: Callable[..., T], collect_function: Callable[..., Array], *args: Any
    ) -> tuple[T, Array]:
        """`sum` of one function and `collect` of another. Rows on disk are read only once."""
        return self.sum(sum_function, *args), self.collect(collect_function, *args)

    def take(self, indices: np.ndarray) -> Array:
        """The rows at `indices`, in the dtype of the centers."""
        return self.backend.asarray(self._blocks[0].take(indices), self.dtype)

    def clear_cache(self) -> None:
        """Drop the blocks' state and the running total, as before a run from unrelated parameters."""
        self._running_total = None
        for block in self._blocks:
            block.state.clear()


class Loader(NamedTuple):
    """Converts stored rows to a block."""

    prepare: Callable[[Array, Backend, np.dtype], Array]
    dtype: np.dtype  # of the centers
    validate: Callable[[Source], Any] | None = None  # for rows that are validated as they are read

    def load_arrays(self, rows: Array, weights: Array | None, backend: Backend) -> tuple[Array, Array | None]:
        weights = None if weights is None else backend.store(backend.asarray(weights, np.float64))
        return self.prepare(rows, backend, self.dtype), weights

    def load_block(
        self, rows: Array, weights: Array | None, start: int, backend: Backend, cache_bytes_per_row: int
    ) -> Block:
        block = Block(*self.load_arrays(rows, weights, backend), start, backend, cache_bytes_per_row)
        if self.validate:
            self.validate(Source(block, self.dtype))
        return block


def add_results(first: Any, second: Any) -> Any:
    if not isinstance(first, tuple):
        return first + second
    items = map(add_results, first, second)
    return first._make(items) if hasattr(first, "_make") else tuple(items)


def get_in_memory_cache_bytes(n_features: int) -> int:
    """Enough for a row's bounds, a float32 copy and an int8 copy."""
    return 5 * n_features + 48


def get_streamed_cache_bytes(n_features: int) -> int:
    """Enough for a row's bounds only."""
    return min(max(n_features // 2, 32), 80)


def make_in_memory_source(X: Array, weights: Array | None, backend: Backend, dtype: np.dtype) -> Source:
    """A source over rows that `backend.store` returned."""
    return Source(Block(X, weights, 0, backend, get_in_memory_cache_bytes(items_per_row(X))), dtype)
