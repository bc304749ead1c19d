"""Assignment, seeding and pairwise distances for metrics that define only a cost matrix."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from gpukmeans.arrays import Array, concat, get_numpy_dtype, to_numpy
from gpukmeans.kernels.csr import as_dense, take_rows
from gpukmeans.kernels.portable.assignment import AssignmentKernels
from gpukmeans.kernels.portable.pairwise import PairwiseKernels
from gpukmeans.kernels.portable.seeding import SeedKernels


class DistanceMatrixKernels(AssignmentKernels, PairwiseKernels):
    is_bit_exact = True
    threshold_divisor = 1

    def iterate_costs(self, X: Array, points: Array) -> Iterator[tuple[slice, Array]]:
        """Consecutive slices of the rows, each with its (n_rows, n_points) float64 costs."""
        raise NotImplementedError

    def compute_distance_matrix(self, X: Array, centers: Array) -> Array:
        matrix = self.backend.zeros((X.shape[0], centers.shape[0]), get_numpy_dtype(centers))
        for row_slice, costs in self.iterate_costs(X, centers):
            matrix[row_slice, ...] = self.xp.astype(self._to_distances(costs), centers.dtype, copy=False)
        return matrix

    def _to_distances(self, costs: Array) -> Array:
        return costs


class DistanceMatrixSeedKernels(SeedKernels):
    """Caches the last candidates' costs, so that adding one of them takes no further pass."""

    matrix_interface: ClassVar[type[DistanceMatrixKernels]]

    def initialize(self, X: Array, weights: Array | None, closest: Array) -> None:
        super().initialize(X, weights, closest)
        self.kernels = self.backend.get(self.matrix_interface)

    def compute_gains(self, positions: np.ndarray) -> np.ndarray:
        gains = self.backend.zeros(len(positions))
        points = as_dense(take_rows(self.X, self.backend.asarray(self.candidates[positions])))
        self.positions, self.costs = positions.tolist(), []
        for row_slice, costs in self.kernels.iterate_costs(self.X, points):
            gains += self._sum_reductions(row_slice, costs)
            self.costs.append(costs)
        return to_numpy(gains)

    def add(self, position: int) -> None:
        column = self.positions.index(position)
        self.min_distances = self.xp.minimum(
            self.min_distances, concat([costs[:, column] for costs in self.costs])
        )

    def _sum_reductions(self, row_slice: slice, costs: Array) -> Array:
        xp, min_distances = self.xp, self.min_distances[row_slice][:, None]
        reductions = min_distances - xp.minimum(costs, min_distances)
        return xp.sum(
            reductions if self.weights is None else reductions * self.weights[row_slice][:, None], axis=0
        )
