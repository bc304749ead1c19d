"""Sums over segments of adjacent rows or columns of a matrix, on the CPU."""

import numpy as np

from gpukmeans.kernels.cpu.simd.jit import kernel
from gpukmeans.kernels.cpu.simd.memory import add_to, load, pointer
from gpukmeans.kernels.cpu.simd.vector import convert, lane_sum, splat
from gpukmeans.kernels.portable import segmented_sum as portable

MAX_ROWS = 192  # segments are split at fixed rows, so that the sums do not depend on the thread count
VECTOR_SIZE = 16


class SegmentedSumKernels(portable.SegmentedSumKernels):
    def sum_segments(
        self, table: np.ndarray, row_offsets: np.ndarray, column_offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        table, (n_rows, n_features) = np.ascontiguousarray(table), table.shape
        splits = np.union1d(row_offsets, np.arange(0, n_rows, MAX_ROWS))
        row_totals = np.empty((n_rows, len(column_offsets) - 1))
        column_totals = np.zeros((len(splits) - 1, n_features))
        arrays = table, splits, column_offsets, row_totals, column_totals
        self.backend.map_spans(_sum_segments, len(column_totals), table.size / len(column_totals), *arrays)
        return row_totals.T, np.add.reduceat(column_totals, np.searchsorted(splits, row_offsets[:-1]))


@kernel
def _sum_segments(
    start: int,
    stop: int,
    table: np.ndarray,
    row_offsets: np.ndarray,
    column_offsets: np.ndarray,
    row_totals: np.ndarray,
    column_totals: np.ndarray,
) -> None:
    n_features, bounds = table.shape[1], pointer(column_offsets, 0)
    for segment in range(start, stop):
        column_sums = pointer(column_totals, segment * n_features)
        for i in range(row_offsets[segment], row_offsets[segment + 1]):
            row, row_sums = pointer(table, i * n_features), pointer(row_totals, i * row_totals.shape[1])
            for j in range(row_totals.shape[1]):
                sums = splat(0, np.float64, VECTOR_SIZE)
                tail_start = bounds[j + 1] - (bounds[j + 1] - bounds[j]) % VECTOR_SIZE
                for t in range(bounds[j], tail_start, VECTOR_SIZE):
                    values = convert(load(row, t, VECTOR_SIZE), np.float64)
                    sums += values
                    add_to(column_sums, t, values)
                total = lane_sum(sums)
                for t in range(tail_start, bounds[j + 1]):
                    total += row[t]
                    column_sums[t] += row[t]
                row_sums[j] = total
