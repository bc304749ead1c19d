"""Sums of distances by cluster, over segments of the rows or columns of a matrix, for silhouettes."""

import math

import numpy as np

from gpukmeans.arrays import Array, as_float64
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.base import Kernels
from gpukmeans.kernels.portable.pairwise import PairwiseKernels


class RowGroup:
    """Rows that are adjacent in cluster order, and accumulators for their distances."""

    def __init__(
        self, backend: Backend, rows: np.ndarray, labels: np.ndarray, sizes: np.ndarray, is_continued: bool
    ) -> None:
        self.xp, self.rows, self.labels = backend.xp, backend.asarray(rows), backend.asarray(labels)
        clusters, starts = np.unique(labels, return_index=True)
        self.segment_offsets = np.append(starts, len(rows))
        self.device_offsets = backend.asarray(self.segment_offsets)
        self.clusters = backend.asarray(clusters)[:, None]
        self.sizes = backend.asarray(sizes[clusters], np.float64)[:, None]
        self.other_member_counts = backend.asarray(sizes[labels] - 1, np.float64)
        self.complete_count = len(clusters) - is_continued  # the last cluster may continue in the next group
        self.own_sums = backend.zeros(len(rows))  # sum of distances to the row's own cluster
        self.partial_sums = backend.zeros(len(rows))  # and to the cluster that continues
        self.nearest_means = self.own_sums + math.inf  # minimum mean distance to another cluster

    def accumulate(self, other: "RowGroup", sums: Array) -> None:
        """Add the distance `sums`, of shape (clusters of `other`, n_rows), which are overwritten."""
        xp, complete_count = self.xp, other.complete_count
        sums[0, :] += self.partial_sums
        self.partial_sums = (
            xp.asarray(sums[-1, :], copy=True)
            if complete_count < sums.shape[0]
            else xp.zeros_like(self.partial_sums)
        )
        if complete_count:
            sums, is_own = sums[:complete_count, :], other.clusters[:complete_count, :] == self.labels
            self.own_sums = self.own_sums + xp.sum(xp.where(is_own, sums, 0.0), axis=0)
            means = xp.where(is_own, math.inf, sums / other.sizes[:complete_count, :])
            self.nearest_means = xp.minimum(self.nearest_means, xp.min(means, axis=0))

    def compute_silhouettes(self) -> Array:
        """0 for a row that is alone in its cluster, or at distance 0 from two clusters."""
        xp = self.xp
        mean_within = self.own_sums / xp.maximum(self.other_member_counts, 1.0)
        larger = xp.maximum(mean_within, self.nearest_means)
        return (self.nearest_means - mean_within) / xp.where(
            (self.other_member_counts > 0) & (larger > 0), larger, math.inf
        )


class SegmentedSumKernels(Kernels):
    is_bit_exact = False
    threshold_divisor = PairwiseKernels.threshold_divisor

    def accumulate_matrix(self, matrix: Array, row_group: RowGroup, column_group: RowGroup) -> None:
        """Update both groups with the distances between them. They may be the same group."""
        row_sums, column_sums = self.sum_segments(
            matrix, row_group.segment_offsets, column_group.segment_offsets
        )
        row_group.accumulate(column_group, row_sums)
        if row_group is not column_group:
            column_group.accumulate(row_group, column_sums)

    def sum_segments(
        self, matrix: Array, row_offsets: np.ndarray, column_offsets: np.ndarray
    ) -> tuple[Array, Array]:
        """Each row's float64 sum over each segment of columns, and each column's over each of rows.

        The offsets are the segment starts, then the end. Both results have one row for each segment.
        """
        matrix = as_float64(matrix)
        return self._make_indicator(column_offsets) @ matrix.T, self._make_indicator(row_offsets) @ matrix

    def _make_indicator(self, offsets: np.ndarray) -> Array:
        xp, bounds = self.xp, self.backend.asarray(offsets)[:, None]
        indices = xp.arange(int(offsets[-1]), device=self.backend.device)
        return as_float64((bounds[:-1, :] <= indices) & (indices < bounds[1:, :]))
