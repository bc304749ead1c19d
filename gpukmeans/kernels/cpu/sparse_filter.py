"""Estimated and exact distances from sparse rows on the CPU.

The points are transposed into panels, so that one entry of a row is multiplied by PANEL points at once.
Panels are far larger than the cache, so columns that are zero throughout a panel are not written or read.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.cpu.simd.jit import as_contiguous, as_readonly, helper, kernel
from gpukmeans.kernels.cpu.simd.memory import load, pointer, prefetch, stack_alloc, store
from gpukmeans.kernels.cpu.simd.top2 import find_top2
from gpukmeans.kernels.cpu.simd.transpose import make_column_loader
from gpukmeans.kernels.cpu.simd.vector import convert, mask_bits, splat
from gpukmeans.kernels.csr import SparseRows, items_per_row
from gpukmeans.kernels.portable import sparse as portable
from gpukmeans.kernels.portable.distances import UNDERFLOW
from gpukmeans.kernels.portable.sparse import CANCELLATION

PREFETCH_DISTANCE = 48  # entries
PANEL = 16  # points in a panel
load_columns = make_column_loader(PANEL)
BLOCK_COLUMNS = 64  # columns transposed at once
BLOCK_SIZE = BLOCK_COLUMNS * PANEL
MAX_CACHED_FEATURES = 4096  # up to this, a panel stays in the cache
TIED, CANCELED = 1, 2


class Estimates(NamedTuple):
    """`with_table` fills `table`. Otherwise `labels`, `smallest` and the TIED flags are filled."""

    labels: np.ndarray
    flags: np.ndarray  # uint8 (rows,) the bits TIED and CANCELED, which request a recheck
    smallest: np.ndarray
    norms: np.ndarray  # (rows,) squared norms
    table: np.ndarray


class SparseDistanceFilter(portable.SparseDistanceFilter):
    def __init__(
        self, points: np.ndarray, backend: Backend, panels: np.ndarray, column_mask: np.ndarray
    ) -> None:
        """`panels` is (panel_count, 1 + n_features, PANEL) scratch, whose column 0 replaces zero columns.

        `column_mask` is 1 for each column that the rows may store, and otherwise 0.
        """
        self.backend, self.panels, self.column_mask = backend, panels, column_mask
        super().__init__(points)

    def _prepare_points(self) -> np.ndarray:
        (k, n_features), panel_count = self.points.shape, len(self.panels)
        norms = np.empty(panel_count * PANEL)
        self.packed = self.panels, np.empty((panel_count, n_features), np.uint8), norms
        points = as_contiguous(self.points)
        arrays = points, self.column_mask, *self.packed
        self.backend.map_spans(_pack_points, panel_count, n_features * PANEL, *arrays)
        norms[k:] = np.inf
        return norms[:k]

    def estimate(self, rows: SparseRows) -> tuple[np.ndarray, np.ndarray]:
        result = self.compute_estimates(rows, with_table=True)
        return result.table, result.norms

    def compute_estimates(self, rows: SparseRows, with_table: bool) -> Estimates:
        n_rows, panel_count = rows.shape[0], len(self.panels)
        table = np.empty((n_rows, len(self.points) * with_table))
        labels, flags = np.empty(n_rows, np.int32), np.empty(n_rows, np.uint8)
        statistics = np.empty((3, n_rows))
        arrays = (
            *get_csr_arrays(rows),
            *self.packed,
            self.tolerance,
            labels,
            flags,
            statistics,
            with_table,
            table,
        )
        work = panel_count * (30 + 8 * items_per_row(rows))
        self.backend.map_spans(_estimate_distances, n_rows, work, *arrays)
        return Estimates(labels, flags, statistics[0], statistics[2], table)

    def compute_pair_distances(self, rows: SparseRows, row: np.ndarray, point: np.ndarray) -> np.ndarray:
        indices, lengths = np.flatnonzero(np.bincount(point)), np.zeros(len(self.points), np.int64)
        values, columns = zip(*[self.get_nonzeros(index) for index in indices.tolist()], strict=True)
        lengths[indices] = list(map(len, values))
        starts = np.cumulative_sum(lengths, include_initial=True)
        others = np.concatenate(values), np.concatenate(columns), starts
        work = 10 * (items_per_row(rows) + lengths.sum() / len(indices))
        return self._map_pairs(_compute_merged_distances, work, rows, row, point, *others, self.norms)

    def refine_distances(self, rows: SparseRows, row: np.ndarray, point: np.ndarray) -> np.ndarray:
        points = as_contiguous(self.points)
        work = 10 * items_per_row(rows)
        return self._map_pairs(
            _compute_stable_distances, work, rows, row, point, points, self.get_splits(point)
        )

    def _fill_splits(self, indices: np.ndarray) -> None:
        points = as_contiguous(self.points)
        arrays = indices, points, self.norms, self._splits
        self.backend.map_spans(_split_norms, len(indices), 4 * points.shape[1], *arrays)

    def _map_pairs(
        self,
        function: Any,
        work: float,
        rows: SparseRows,
        row: np.ndarray,
        point: np.ndarray,
        *args: np.ndarray,
    ) -> np.ndarray:
        pairs, distances = map(np.ascontiguousarray, (row, point)), np.empty(len(row))
        self.backend.map_spans(function, len(row), work, *get_csr_arrays(rows), *pairs, *args, distances)
        return distances


def get_csr_arrays(rows: SparseRows) -> tuple[np.ndarray, ...]:
    return as_readonly(rows.values), as_readonly(rows.columns), as_readonly(rows.starts)


@kernel
def _pack_points(
    start: int,
    stop: int,
    points: np.ndarray,
    column_mask: np.ndarray,
    panels: np.ndarray,
    used: np.ndarray,
    norms: np.ndarray,
) -> None:
    """Transpose `points` into `panels`, padded with the last point, and compute their squared `norms`."""
    (k, n_features), point_offsets = points.shape, stack_alloc(np.int64, PANEL)
    block = stack_alloc(panels, BLOCK_SIZE)
    for p in range(start, stop):
        for lane in range(PANEL):
            point_offsets[lane] = min(p * PANEL + lane, k - 1) * n_features
        panel, is_used = pointer(panels, p * (n_features + 1) * PANEL), pointer(used, p * n_features)
        squares = splat(0, np.float64, PANEL)
        store(panel, 0, convert(squares, panels))
        for first in range(0, n_features, BLOCK_COLUMNS):
            count = min(BLOCK_COLUMNS, n_features - first)
            load_columns(pointer(points, first), point_offsets, count, block)
            for t in range(first, first + count):
                values = load(block, (t - first) * PANEL, PANEL)
                is_used[t] = (mask_bits(values != 0) != 0) & pointer(column_mask, 0)[t]
                store(panel, _get_column_offset(is_used, t), values)
                squares += convert(values, np.float64) * convert(values, np.float64)
        store(norms, p * PANEL, squares)


@helper
def _get_column_offset(is_used: Any, column: int) -> np.intp:
    return (column + 1) * PANEL * np.intp(is_used[column])


@kernel
def _estimate_distances(
    start: int,
    stop: int,
    values: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    panels: np.ndarray,
    used: np.ndarray,
    norms: np.ndarray,
    tolerance: float,
    labels: np.ndarray,
    flags: np.ndarray,
    statistics: np.ndarray,
    with_table: bool,
    table: np.ndarray,
) -> None:
    """The outer loop is over panels, so that a panel's frequent columns stay in the cache.

    The rows of `statistics` receive the smallest estimates, the second smallest, and the squared row norms.
    """
    (panel_count, n_features), value_of, column_of = used.shape, pointer(values, 0), pointer(columns, 0)
    costs, k, n_rows = stack_alloc(np.float64, PANEL), table.shape[1], len(labels)
    start_of, label_of, flags_of = pointer(starts, 0), pointer(labels, 0), pointer(flags, 0)
    smallest_of, second_of = pointer(statistics, 0), pointer(statistics, n_rows)
    norm_of = pointer(statistics, 2 * n_rows)
    for p in range(panel_count):
        panel, is_used = pointer(panels, p * (n_features + 1) * PANEL), pointer(used, p * n_features)
        for i in range(start, stop):
            products, row_norm = splat(0, np.float64, PANEL), 0.0
            for t in range(start_of[i], start_of[i + 1]):
                if n_features > MAX_CACHED_FEATURES:
                    next_column = column_of[min(t + PREFETCH_DISTANCE, len(columns) - 1)]
                    next_offset = _get_column_offset(is_used, next_column)
                    prefetch(panel, next_offset)
                    prefetch(panel, next_offset + PANEL - 1)  # the next cache line, in float64
                value = np.float64(value_of[t])
                column = load(panel, _get_column_offset(is_used, column_of[t]), PANEL)
                products += convert(column, np.float64) * value
                row_norm += value * value
            estimates = (row_norm + load(norms, p * PANEL, PANEL)) - 2 * products
            store(costs, 0, estimates)
            flag = CANCELED * (mask_bits(estimates <= CANCELLATION * row_norm) != 0)
            flags_of[i], norm_of[i] = flag | (flags_of[i] & CANCELED if p else 0), row_norm
            if with_table:
                out = pointer(table, i * k + p * PANEL)
                fits_vector = (stop - i) * k >= PANEL and panel_count == 1
                store(out if fits_vector else costs, 0, estimates)  # later rows overwrite the excess
                for j in range(0 if fits_vector else min(k - p * PANEL, PANEL)):
                    out[j] = costs[j]
                continue
            label, smallest, second = find_top2(costs, PANEL)
            if p:
                label = p * PANEL + label if smallest < smallest_of[i] else label_of[i]
                second = min(second, second_of[i], max(smallest, smallest_of[i]))
                smallest = min(smallest, smallest_of[i])
            label_of[i], smallest_of[i], second_of[i] = label, smallest, second
            # Above the filter's threshold, applied twice. An empty row's estimates are exact.
            threshold = smallest + 8 * tolerance * (row_norm + abs(smallest)) + 4 * UNDERFLOW
            flags_of[i] |= TIED * ((second <= threshold) & (start_of[i] < start_of[i + 1]))


@kernel
def _split_norms(
    start: int, stop: int, indices: np.ndarray, points: np.ndarray, norms: np.ndarray, splits: np.ndarray
) -> None:
    for j in indices[start:stop]:
        rounder, coarse, fine = 2 * norms[j], 0.0, 0.0
        for t in range(points.shape[1]):
            square = np.float64(points[j, t]) * np.float64(points[j, t])
            rounded = (square + rounder) - rounder
            coarse, fine = coarse + rounded, fine + (square - rounded)
        splits[j, 0], splits[j, 1], splits[j, 2] = rounder, coarse, fine


@kernel
def _compute_stable_distances(
    start: int,
    stop: int,
    values: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    row: np.ndarray,
    other: np.ndarray,
    points: np.ndarray,
    splits: np.ndarray,
    distances: np.ndarray,
) -> None:
    for pair in range(start, stop):
        j, stored_sum, coarse, fine = other[pair], 0.0, 0.0, 0.0
        point, rounder = pointer(points, j * points.shape[1]), splits[j, 0]
        for t in range(starts[row[pair]], starts[row[pair] + 1]):
            value = np.float64(point[columns[t]])
            rounded = (value * value + rounder) - rounder
            stored_sum += (values[t] - value) * (values[t] - value)
            coarse, fine = coarse + rounded, fine + (value * value - rounded)
        distances[pair] = stored_sum + max((splits[j, 1] - coarse) + (splits[j, 2] - fine), 0.0)


@kernel
def _compute_merged_distances(
    start: int,
    stop: int,
    values: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    row: np.ndarray,
    other: np.ndarray,
    other_values: np.ndarray,
    other_columns: np.ndarray,
    other_starts: np.ndarray,
    other_norms: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Exact distances between pairs of sparse rows, by merging their columns."""
    for pair in range(start, stop):
        a, a_end = starts[row[pair]], starts[row[pair] + 1]
        b, b_end = other_starts[other[pair]], other_starts[other[pair] + 1]
        total = 0.0
        if a == a_end:
            total, b = other_norms[other[pair]], b_end
        while a < a_end or b < b_end:
            in_row = a < a_end and (b == b_end or columns[a] <= other_columns[b])
            in_point = b < b_end and (a == a_end or other_columns[b] <= columns[a])
            difference = (np.float64(values[a]) if in_row else 0.0) - (other_values[b] if in_point else 0.0)
            total += difference * difference
            a, b = a + in_row, b + in_point
        distances[pair] = total
