"""Assignment and seeding for sparse rows on the CPU."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpukmeans.arrays import slice_rows
from gpukmeans.kernels.cpu.distance_matrix import ChunkedSamplingMixin
from gpukmeans.kernels.cpu.simd.jit import as_readonly, empty_aligned, kernel
from gpukmeans.kernels.cpu.sparse_filter import CANCELED, PANEL, SparseDistanceFilter
from gpukmeans.kernels.cpu.sums import NO_WEIGHTS
from gpukmeans.kernels.csr import SparseRows, items_per_row
from gpukmeans.kernels.portable import sparse as portable
from gpukmeans.kernels.portable.sparse import CANCELLATION

MIN_DENSE_ENTRIES = 4  # per column: with fewer entries, skipping the unused columns is faster


class SparseAssignment(NamedTuple):
    """The result of the last `assign`. It references the inputs, which callers replace and never modify."""

    X: SparseRows
    centers: np.ndarray
    labels: np.ndarray
    costs: np.ndarray

    def is_valid_for(self, X: SparseRows, centers: np.ndarray) -> bool:
        return self.X is X and self.centers is centers


class SparseKernels(portable.SparseKernels):
    _panels = np.empty(0)  # reused, because page faults would cost more than filling it
    _last: SparseAssignment | None = None

    def make_filter(self, points: np.ndarray, rows: SparseRows | None = None) -> SparseDistanceFilter:
        """A filter for `rows`, or for any rows if None. The next call overwrites its panels."""
        shape = -(-len(points) // PANEL), 1 + points.shape[1], PANEL
        if (self._panels.shape, self._panels.dtype) != (shape, points.dtype):
            self._panels = empty_aligned(shape, points.dtype)
        column_mask = np.ones(points.shape[1], np.uint8)
        if rows is not None and len(rows.values) < MIN_DENSE_ENTRIES * rows.n_features:
            column_mask[:] = 0
            _mark_columns(as_readonly(rows.columns), column_mask)
        return SparseDistanceFilter(points, self.backend, self._panels, column_mask)

    def iterate_costs(self, X: SparseRows, points: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        distance_filter = self.make_filter(points, X)
        chunks = slice_rows(X.shape[0], len(points))
        return ((chunk, _compute_table(X[chunk, ...], distance_filter)) for chunk in chunks)

    def assign(self, X: SparseRows, centers: np.ndarray, cache_bytes_per_row: int = 0) -> np.ndarray:
        distance_filter = self.make_filter(centers, X)
        labels, flags, costs, _, _ = distance_filter.compute_estimates(X, with_table=False)
        ambiguous = np.flatnonzero(flags > 0)
        tied, canceled = ambiguous[flags[ambiguous] != CANCELED], ambiguous[flags[ambiguous] == CANCELED]
        if len(canceled):
            costs[canceled] = distance_filter.refine_distances(X, canceled, labels[canceled].astype(np.intp))
        for chunk in slice_rows(len(tied), max(len(centers), items_per_row(X))):
            indices, rows = tied[chunk], X.take(tied[chunk])
            labels[indices] = self._find_nearest(rows, distance_filter)
            costs[indices] = _compute_table(rows, distance_filter)[np.arange(len(indices)), labels[indices]]
        self._last = SparseAssignment(X, centers, labels, costs)
        return labels

    def compute_distances(self, X: SparseRows, centers: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
        last = self._last
        if labels is None or last is None or not last.is_valid_for(X, centers):
            return super().compute_distances(X, centers, labels)
        if labels is last.labels:
            return last.costs
        costs = last.costs.copy()
        if len(rows := np.flatnonzero(labels != last.labels)):
            costs[rows] = super().compute_distances(X.take(rows), centers, labels[rows])
        return costs


def _compute_table(X: SparseRows, distance_filter: SparseDistanceFilter) -> np.ndarray:
    _, flags, _, norms, table = distance_filter.compute_estimates(X, with_table=True)
    if len(rows := np.flatnonzero(flags > 0)):
        is_canceled = table.take(rows, axis=0) <= CANCELLATION * norms[rows, None]
        row, point = np.divmod(np.flatnonzero(is_canceled), table.shape[1])
        table[rows[row], point] = distance_filter.refine_distances(X, rows[row], point)
    return table


class SparseSeedKernels(ChunkedSamplingMixin, portable.SparseSeedKernels):
    def _sum_reductions(self, chunk: slice, costs: np.ndarray) -> np.ndarray:
        gains = np.zeros(costs.shape[1])
        weights = NO_WEIGHTS if self.weights is None else as_readonly(self.weights[chunk])
        _add_gains(costs, self.min_distances[chunk], weights, gains)
        return gains


@kernel
def _mark_columns(columns: np.ndarray, column_mask: np.ndarray) -> None:
    for column in columns:
        column_mask[column] = 1


@kernel
def _add_gains(costs: np.ndarray, closest: np.ndarray, weights: np.ndarray, gains: np.ndarray) -> None:
    for i in range(len(costs)):
        weight = weights[i] if len(weights) else 1.0
        for j in range(len(gains)):
            gains[j] += max(closest[i] - costs[i, j], 0.0) * weight
