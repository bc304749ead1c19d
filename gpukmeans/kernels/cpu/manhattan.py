"""Manhattan distances on the CPU, with one center in each lane.

A float64 tile adds in column order, so it is exact. A float32 filter decides most labels in half the time.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.arrays import slice_rows
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.cpu.distance_matrix import ChunkedSamplingMixin
from gpukmeans.kernels.cpu.simd.jit import (
    LANES,
    as_contiguous,
    as_readonly,
    empty_aligned,
    helper,
    kernel,
    round_up,
)
from gpukmeans.kernels.cpu.simd.memory import Pointer, gather, load, pointer, prefetch, stack_alloc, store
from gpukmeans.kernels.cpu.simd.tile import add_absolute_difference, make_tile
from gpukmeans.kernels.cpu.simd.top2 import find_top2
from gpukmeans.kernels.cpu.simd.vector import absolute, convert, mask_bits, maximum, splat, transpose
from gpukmeans.kernels.cpu.sums import NO_WEIGHTS
from gpukmeans.kernels.portable import manhattan as portable

TILE_ROWS = 8  # rows in a tile
FLOAT64_LANES = LANES // 2
PREFETCH_DISTANCE = 512  # elements; the hardware prefetcher does not follow four interleaved rows
BOUND_BYTES = 20  # per row, for its label, cost and lower bound
GAIN_ROWS = 4096  # gains are summed in fixed chunks, so that they do not depend on the thread count
ALL_ROWS = np.empty(0, np.int64)
NO_LABELS = as_readonly(np.empty(0, np.int32))

_float32_tile = make_tile(add_absolute_difference, LANES, TILE_ROWS)
_float64_tile = make_tile(add_absolute_difference, FLOAT64_LANES, TILE_ROWS)


class HamerlyBounds(NamedTuple):
    """The state after the last `assign`. It references `centers`, which callers replace and never modify."""

    centers: np.ndarray
    labels: np.ndarray
    costs: np.ndarray
    lower_bounds: np.ndarray  # on each row's distance to every other center

    def is_valid_for(self, centers: np.ndarray, labels: np.ndarray | None) -> bool:
        return self.centers is centers and self.labels is labels


class ManhattanKernels(portable.ManhattanKernels):
    _bounds: HamerlyBounds | None = None

    def iterate_costs(self, X: np.ndarray, points: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        panels = _pack_points(points, np.float64, FLOAT64_LANES)
        columns = len(panels) * FLOAT64_LANES
        for chunk in slice_rows(len(X), columns):
            rows = as_contiguous(X[chunk])
            table = np.empty((round_up(chunk.stop - chunk.start, TILE_ROWS), columns))
            _map_rows(self.backend, _compute_costs, len(rows), panels, rows, table)
            yield chunk, table[: len(rows), : len(points)]

    def assign(self, X: np.ndarray, centers: np.ndarray, cache_bytes_per_row: int = 0) -> np.ndarray:
        """Rows whose label Hamerly's bound confirms are not searched."""
        bounds, self._bounds, X = self._bounds, None, as_contiguous(X)
        if cache_bytes_per_row < BOUND_BYTES or bounds is None or bounds.centers.shape != centers.shape:
            labels, lower_bounds = np.empty(len(X), np.int32), np.empty(len(X))
            self._search_rows(X, centers, ALL_ROWS, labels, lower_bounds)
            if cache_bytes_per_row >= BOUND_BYTES:
                costs = self.compute_distances(X, centers, labels)
                self._bounds = HamerlyBounds(centers, labels, costs, lower_bounds)
            return labels
        labels, lower_bounds = bounds.labels, bounds.lower_bounds
        relative_error = _get_relative_error(centers, np.float64)
        max_shift = np.abs(np.subtract(centers, bounds.centers, dtype=np.float64)).sum(axis=1).max()
        lower_bounds -= max_shift * (1 + relative_error)
        lower_bounds *= 1 - relative_error
        costs = self.compute_distances(X, centers, labels)
        if len(rows := np.flatnonzero(costs >= lower_bounds)):
            old_labels = labels[rows]
            self._search_rows(X, centers, rows, labels, lower_bounds)
            if len(moved := rows[labels[rows] != old_labels]):
                self.update_distances(X, centers, labels, moved, costs)
        self._bounds = HamerlyBounds(centers, labels, costs, lower_bounds)
        return labels

    def compute_distances(self, X: np.ndarray, centers: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
        if self._bounds and self._bounds.is_valid_for(centers, labels):
            return self._bounds.costs
        return self.update_distances(X, centers, labels, ALL_ROWS, np.empty(len(X)))

    def update_distances(
        self,
        X: np.ndarray,
        centers: np.ndarray,
        labels: np.ndarray | None,
        rows: np.ndarray,
        costs: np.ndarray,
    ) -> np.ndarray:
        """Write the distances from `rows` to their centers into `costs`. Without `labels`, use center 0."""
        labels = NO_LABELS if labels is None else as_contiguous(labels, np.int32)
        arrays = as_contiguous(X), rows, as_contiguous(centers, np.float64), labels, costs
        self.backend.map_spans(_compute_distances, len(rows) or len(X), 5 + X.shape[1], *arrays)
        return costs

    def _search_rows(
        self,
        X: np.ndarray,
        centers: np.ndarray,
        rows: np.ndarray,
        labels: np.ndarray,
        lower_bounds: np.ndarray,
    ) -> None:
        with np.errstate(over="ignore"):
            use_filter = X.dtype != np.float64 and np.array_equal(centers.astype(np.float32), centers)
        for dtype in (np.float32, np.float64) if use_filter else (np.float64,):
            panels = _pack_points(centers, dtype, LANES)
            error_bounds = _get_relative_error(centers, dtype), float(np.finfo(dtype).max)
            is_certain = np.empty(len(rows) or len(X), bool)
            arrays = X, rows, *error_bounds, labels, lower_bounds, is_certain
            _map_rows(self.backend, _make_search_kernel(dtype), len(is_certain), panels, *arrays)
            if is_certain.all():
                return
            rows = rows[~is_certain] if len(rows) else np.flatnonzero(~is_certain)


class ManhattanSeedKernels(ChunkedSamplingMixin, portable.ManhattanSeedKernels):
    """`gains` records the rows that each candidate is closer to, and `add` updates only those."""

    def compute_gains(self, positions: np.ndarray) -> np.ndarray:
        X, self.positions = as_contiguous(self.X), positions.tolist()
        panels = _pack_points(X[self.candidates[positions]], np.float64, FLOAT64_LANES)
        gains = np.zeros((-(-len(X) // GAIN_ROWS), len(panels) * FLOAT64_LANES))
        self.improved_bits = np.empty((len(panels), len(X)), np.uint8)
        weights = NO_WEIGHTS if self.weights is None else as_readonly(self.weights)
        arrays = X, weights, self.min_distances, gains, self.improved_bits
        _map_rows(self.backend, _compute_gains, len(X), panels, *arrays, multiple=GAIN_ROWS)
        return gains.sum(axis=0)[: len(positions)]

    def add(self, position: int) -> None:
        panel, lane = divmod(self.positions.index(position), FLOAT64_LANES)
        if len(rows := np.flatnonzero((self.improved_bits[panel] & 1 << lane) > 0)):
            point = self.X[self.candidates[position]][None]
            ManhattanKernels(self.backend).update_distances(self.X, point, None, rows, self.min_distances)


def _get_relative_error(centers: np.ndarray, dtype: Any) -> float:
    """An upper bound on the relative error of a distance that is summed in `dtype`."""
    return min(1.0, 2 * (centers.shape[1] + 4) * float(np.finfo(dtype).eps))


def _pack_points(points: np.ndarray, dtype: Any, multiple: int) -> np.ndarray:
    """(panel_count, n_features, lanes), padded with points at infinity to a multiple of `multiple`."""
    (k, n_features), lanes = points.shape, LANES if dtype is np.float32 else FLOAT64_LANES
    padded = np.full((round_up(k, multiple), n_features), np.inf, dtype)
    padded[:k] = points
    panels = empty_aligned((len(padded) // lanes, n_features, lanes), dtype)
    panels[...] = padded.reshape(-1, lanes, n_features).transpose(0, 2, 1)
    return panels


def _map_rows(
    backend: Backend, function: Any, count: int, panels: np.ndarray, *args: Any, multiple: int = TILE_ROWS
) -> None:
    """Run a kernel whose last arguments are `panels`, and scratch for a tile's rows and for their costs."""
    panel_count, n_features, lanes = panels.shape

    def run_span(start: int, stop: int) -> None:
        row_buffer = np.zeros((TILE_ROWS, n_features), panels.dtype)
        table = empty_aligned((TILE_ROWS, panel_count * lanes), panels.dtype)
        function(start, stop, *args, panels, row_buffer, table)

    backend.map_spans(run_span, count, 30 + panel_count * (n_features + 3), multiple=multiple)


@helper
def _get_row(rows: np.ndarray, position: int) -> int:
    return pointer(rows, 0)[position] if len(rows) else position


@helper
def _copy_row(X: np.ndarray, row: int, row_buffer: np.ndarray, index: int) -> None:
    n_features = X.shape[1]
    values, copy = pointer(X, row * n_features), pointer(row_buffer, index * n_features)
    for t in range(n_features):
        copy[t] = values[t]


@helper
def _store_tile(tile: Any, table: Pointer, columns: int) -> None:
    for r in range(TILE_ROWS):
        store(table, r * columns, tile[r])


@functools.cache
def _make_search_kernel(dtype: Any) -> Any:
    is_float32 = dtype is np.float32

    @kernel
    def find_nearest(
        start: int,
        stop: int,
        X: np.ndarray,
        rows: np.ndarray,
        relative_error: float,
        max_value: float,
        labels: np.ndarray,
        lower_bounds: np.ndarray,
        is_certain: np.ndarray,
        panels: np.ndarray,
        row_buffer: np.ndarray,
        table: np.ndarray,
    ) -> None:
        (_, n_features, lanes), columns = panels.shape, table.shape[1]
        for first in range(start, stop, TILE_ROWS):
            count = min(TILE_ROWS, stop - first)
            for r in range(count):
                prefetch(X, _get_row(rows, min(first + r + 2 * TILE_ROWS, stop - 1)) * n_features)
                _copy_row(X, _get_row(rows, first + r), row_buffer, r)
            for j in range(0, columns, lanes):
                if is_float32:
                    tile = _float32_tile(pointer(panels, j * n_features), row_buffer, 0, n_features)
                else:
                    tile = _float64_tile(pointer(panels, j * n_features), row_buffer, 0, n_features)
                _store_tile(tile, pointer(table, j), columns)
            for r in range(count):
                label, best, second = find_top2(pointer(table, r * columns), columns)
                i, lower_bound = _get_row(rows, first + r), min(second, max_value) * (1 - relative_error)
                labels[i], lower_bounds[i] = label, lower_bound
                is_certain[first + r] = best * (1 + relative_error) < lower_bound

    return find_nearest


@kernel
def _compute_costs(
    start: int,
    stop: int,
    X: np.ndarray,
    table: np.ndarray,
    panels: np.ndarray,
    row_buffer: np.ndarray,
    _: np.ndarray,
) -> None:
    n_features, columns = X.shape[1], table.shape[1]
    for first in range(start, stop, TILE_ROWS):
        for r in range(min(TILE_ROWS, stop - first)):
            _copy_row(X, first + r, row_buffer, r)
        for j in range(0, columns, FLOAT64_LANES):
            tile = _float64_tile(pointer(panels, j * n_features), row_buffer, 0, n_features)
            _store_tile(tile, pointer(table, first * columns + j), columns)


@kernel
def _compute_gains(
    start: int,
    stop: int,
    X: np.ndarray,
    weights: np.ndarray,
    closest: np.ndarray,
    gains: np.ndarray,
    improved_bits: np.ndarray,
    panels: np.ndarray,
    row_buffer: np.ndarray,
    table: np.ndarray,
) -> None:
    (n_rows, n_features), columns, weight_of = X.shape, gains.shape[1], pointer(weights, 0)
    for first in range(start, stop, TILE_ROWS):
        count, row_closest = min(TILE_ROWS, stop - first), pointer(closest, first)
        for r in range(count):
            _copy_row(X, first + r, row_buffer, r)
        for j in range(0, columns, FLOAT64_LANES):
            tile = _float64_tile(pointer(panels, j * n_features), row_buffer, 0, n_features)
            _store_tile(tile, pointer(table, 0), FLOAT64_LANES)
            sums = pointer(gains, first // GAIN_ROWS * columns + j)
            row_bits = pointer(improved_bits, j // FLOAT64_LANES * n_rows + first)
            total = load(sums, 0, FLOAT64_LANES)
            for r in range(count):
                reductions = maximum(row_closest[r] - load(table, r * FLOAT64_LANES, FLOAT64_LANES), 0)
                total += reductions * (weight_of[first + r] if len(weights) else 1.0)
                row_bits[r] = mask_bits(reductions > 0)
            store(sums, 0, total)


@helper
def _load_abs_differences(X: np.ndarray, row: int, centers: np.ndarray, center: int) -> Any:
    return absolute(convert(load(X, row, 4), np.float64) - load(centers, center, 4))


@kernel
def _compute_distances(
    start: int,
    stop: int,
    X: np.ndarray,
    rows: np.ndarray,
    centers: np.ndarray,
    labels: np.ndarray,
    costs: np.ndarray,
) -> None:
    """Four rows at a time, one in each lane."""
    n_features, sums, label_of = X.shape[1], stack_alloc(np.float64, 4), pointer(labels, 0)
    out = pointer(costs, 0)
    row_offsets, center_offsets = stack_alloc(np.int64, 4), stack_alloc(np.int64, 4)
    for first in range(start, stop, 4):
        for r in range(4):
            i = _get_row(rows, min(first + r, stop - 1))
            row_offsets[r], center_offsets[r] = i * n_features, label_of[i] * n_features if len(labels) else 0
        total = splat(0, np.float64, 4)
        for t in range(0, n_features - 3, 4):
            prefetch(X, row_offsets[0] + 4 * (n_features + t) + PREFETCH_DISTANCE)
            a, b, c, d = transpose(
                _load_abs_differences(X, row_offsets[0] + t, centers, center_offsets[0] + t),
                _load_abs_differences(X, row_offsets[1] + t, centers, center_offsets[1] + t),
                _load_abs_differences(X, row_offsets[2] + t, centers, center_offsets[2] + t),
                _load_abs_differences(X, row_offsets[3] + t, centers, center_offsets[3] + t),
            )
            total = total + a + b + c + d
        for t in range(n_features & ~3, n_features):
            values = convert(gather(pointer(X, t), row_offsets, 4, 1), np.float64)
            total += absolute(values - gather(pointer(centers, t), center_offsets, 4, 1))
        store(sums, 0, total)
        for r in range(min(4, stop - first)):
            out[_get_row(rows, first + r)] = sums[r]
