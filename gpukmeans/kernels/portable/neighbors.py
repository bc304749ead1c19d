"""Each row's n nearest centers."""

import math
from collections.abc import Iterator

from gpukmeans.arrays import Array, slice_rows
from gpukmeans.kernels.base import Kernels
from gpukmeans.kernels.portable.distances import DistanceFilter
from gpukmeans.kernels.portable.manhattan import ManhattanKernels
from gpukmeans.kernels.portable.sparse import SparseKernels

FEW_ROWS = 16  # up to this many, quantizing the centers costs more than it saves


class NeighborKernels(Kernels):
    def find_nearest(self, X: Array, centers: Array, n: int) -> tuple[Array, Array]:
        """(n_rows, n) int32 indices and exact squared distances, sorted by distance, then by index."""
        xp, shape = self.xp, (X.shape[0], n)
        indices, distances = self.backend.zeros(shape, "int32"), self.backend.zeros(shape)
        for row_slice, matrix in self._iterate_matrices(X, centers, n):
            order = xp.argsort(matrix, axis=1, stable=True)[:, :n]
            indices[row_slice, ...] = xp.astype(order, xp.int32)
            distances[row_slice, ...] = xp.take_along_axis(matrix, order, axis=1)
        return indices, distances

    def _iterate_matrices(self, X: Array, centers: Array, n: int) -> Iterator[tuple[slice, Array]]:
        """Slices of the rows with their distances, which may be infinite past the n nearest centers."""
        xp, distance_filter = self.xp, self._make_filter(centers)
        for row_slice in slice_rows(X.shape[0], max(centers.shape)):
            estimates, norms = distance_filter.estimate(X[row_slice, ...])
            nth_estimates = xp.sort(estimates, axis=1, stable=False)[:, n - 1]
            candidates = (
                estimates <= distance_filter.compute_candidate_threshold(nth_estimates, norms)[:, None]
            )
            matrix = xp.full_like(estimates, math.inf)
            matrix[candidates] = distance_filter.compute_exact(X[row_slice, ...], candidates)
            yield row_slice, matrix

    def _make_filter(self, centers: Array) -> DistanceFilter:
        return DistanceFilter(centers)


class SparseNeighborKernels(NeighborKernels):
    def _make_filter(self, centers: Array) -> DistanceFilter:
        return self.backend.get(SparseKernels).make_filter(centers)


class ManhattanNeighborKernels(NeighborKernels):
    def _iterate_matrices(self, X: Array, centers: Array, n: int) -> Iterator[tuple[slice, Array]]:
        return self.backend.get(ManhattanKernels).iterate_costs(X, centers)
