"""Exact weighted medians on the CPU: selection by counting, with one column of a cluster in each lane."""

from typing import Any

import numpy as np

from gpukmeans.kernels.cpu.group_by_label import group_rows_by_label
from gpukmeans.kernels.cpu.simd.jit import LANES, as_contiguous, empty_aligned, helper, kernel
from gpukmeans.kernels.cpu.simd.memory import (
    Pointer,
    load,
    load_partial,
    pointer,
    prefetch,
    stack_alloc,
    store,
)
from gpukmeans.kernels.cpu.simd.vector import convert, mask_bits, maximum, minimum, splat, where
from gpukmeans.kernels.portable import medians as portable

UNIT_WEIGHTS = np.ones(1, np.int32)
PREFETCH_DISTANCE = 16
ALL_LANES = (1 << LANES) - 1
TWO_VECTORS = 2 * LANES


class MedianKernels(portable.MedianKernels):
    def _group_rows(self, labels: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return group_rows_by_label(labels, mask)

    def _compute_medians(
        self, X: np.ndarray, rows: np.ndarray, starts: np.ndarray, weights: Any, centers: np.ndarray
    ) -> np.ndarray:
        (k, n_features), new_centers, sizes = centers.shape, centers.copy(), np.diff(starts)
        # Unweighted low-dimensional rows are packed several to a vector.
        block_columns = min(LANES, 1 << (n_features - 1).bit_length()) if weights is None else LANES
        if weights is None:
            weights = UNIT_WEIGHTS if len(rows) < 2**31 else np.ones(1, np.int64)
        block_count = -(-n_features // block_columns)
        arrays = as_contiguous(X), rows, starts, weights, block_columns, new_centers

        def find_medians(start: int, stop: int) -> None:
            max_rows = int(sizes[start // block_count : -(-stop // block_count)].max())
            block = empty_aligned((max_rows * block_columns + 2 * LANES,), np.promote_types(X.dtype, "f4"))
            _compute_medians(start, stop, *arrays, block)

        self.backend.map_spans(find_medians, k * block_count, 500 + len(rows) / k * (10 + block_columns))
        return new_centers


@kernel
def _compute_medians(
    start: int,
    stop: int,
    X: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    block_columns: int,
    centers: np.ndarray,
    block: np.ndarray,
) -> None:
    """Each task replaces `block_columns` columns of one row of `centers` by their medians."""
    n_features, lane_values = X.shape[1], stack_alloc(np.float64, LANES)
    block_count, weighted = -(-n_features // block_columns), len(weights) > 1
    for task in range(start, stop):
        j, first = task // block_count, task % block_count * block_columns
        cluster_rows, count = pointer(rows, starts[j]), starts[j + 1] - starts[j]
        column_count = min(block_columns, n_features - first)
        if count == 0:
            continue
        for i in range(count):
            next_offset = cluster_rows[min(i + PREFETCH_DISTANCE, count - 1)] * n_features + first
            prefetch(X, next_offset + column_count - 1)
            prefetch(X, next_offset)
            values = load_partial(X, cluster_rows[i] * n_features + first, column_count, LANES)
            store(block, i * block_columns, convert(values, block))
        store(block, count * block_columns, convert(splat(np.nan, np.float64, LANES), block))  # never counted
        center = pointer(centers, j * n_features + first)
        for lane in range(LANES):
            lane_values[lane] = center[min(lane & (block_columns - 1), column_count - 1)]
        cluster_weights = pointer(weights, starts[j] * weighted)
        pivot, size = convert(load(lane_values, 0, LANES), block), count * block_columns
        low, high = _find_middle_values(block, size, block_columns, cluster_weights, weighted, pivot)
        store(lane_values, 0, (convert(low, np.float64) + convert(high, np.float64)) / 2 + 0.0)
        for t in range(column_count):
            center[t] = lane_values[t]


@helper
def _find_middle_values(
    block: Any, size: int, block_columns: int, weights: Pointer, weighted: bool, pivot: Any
) -> tuple[Any, Any]:
    """The two middle values of each column. The bounds `low` and `high` are always values of that column.

    The first pivot is the previous median, which is usually a few ranks away. Later pivots are interpolated
    from the counts, and every third step bisects the interval instead.
    """
    infinity = convert(splat(np.inf, np.float64, LANES), block)
    total, high, _ = _partition(block, size, block_columns, weights, weighted, infinity)
    weight_below, _, low = _partition(block, size, block_columns, weights, weighted, 0 - infinity)
    weight_through, half, step = total, convert(total, np.float64) / 2, 0  # below `low`; up to `high`
    while True:
        pivot = where((pivot >= low) & (pivot < high), pivot, low)
        count, below, above = _partition(block, size, block_columns, weights, weighted, pivot)
        raise_low, lower_high = count < total - count, count > total - count
        is_balanced = count == total - count
        low = where(raise_low, above, where(is_balanced, below, low))
        high = where(lower_high, below, where(is_balanced, above, high))
        if mask_bits((low == high) | is_balanced) == ALL_LANES:
            return low, high
        weight_below = where(raise_low, count, weight_below)
        weight_through, step = where(lower_high, count, weight_through), step + 1
        interval_weight = convert(weight_through - weight_below, np.float64)
        fraction = convert((half - convert(weight_below, np.float64)) / interval_weight, block)
        if step % 3 == 0:
            fraction = convert(splat(0.5, np.float64, LANES), block)
        pivot = low * (1 - fraction) + high * fraction


@helper
def _partition(
    block: Any, size: int, block_columns: int, weights: Pointer, weighted: bool, pivot: Any
) -> tuple[Any, ...]:
    """For each column: the weight of the values <= `pivot`, their maximum, and the minimum of the others."""
    count, above = convert(splat(0, np.int64, LANES), weights), maximum(pivot, np.inf)
    below = 0 - above
    for i in range(-(-size // LANES)):
        values = load(block, i * LANES, LANES)
        count = where(values <= pivot, count + weights[i * weighted], count)
        below = maximum(where(values <= pivot, values, -np.inf), below)
        above = minimum(where(values <= pivot, np.inf, values), above)
    while block_columns < LANES:  # reduce the lanes that hold the same column
        count = count + _rotate_lanes(count, block_columns, weights)
        below = maximum(below, _rotate_lanes(below, block_columns, block))
        above = minimum(above, _rotate_lanes(above, block_columns, block))
        block_columns *= 2
    return count, below, above


@helper
def _rotate_lanes(vector: Any, shift: int, dtype: Any) -> Any:
    doubled = stack_alloc(dtype, TWO_VECTORS)
    store(doubled, 0, vector)
    store(doubled, LANES, vector)
    return load(doubled, shift, LANES)
