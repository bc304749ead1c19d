"""Manhattan distances: float64 absolute differences, added in column order."""

from collections.abc import Iterator

from gpukmeans.arrays import Array, as_float64, concat, slice_rows
from gpukmeans.kernels.portable.distance_matrix import DistanceMatrixKernels, DistanceMatrixSeedKernels
from gpukmeans.kernels.portable.distances import ordered_sum


class ManhattanKernels(DistanceMatrixKernels):
    def iterate_costs(self, X: Array, points: Array) -> Iterator[tuple[slice, Array]]:
        xp, (n_rows, n_features), points = self.xp, X.shape, as_float64(points)
        for row_slice in slice_rows(n_rows, points.shape[0]):
            rows = X[row_slice, ...]
            costs = self.backend.zeros((points.shape[0], rows.shape[0]))
            for column in range(n_features):
                costs += xp.abs(as_float64(rows[:, column]) - points[:, column, None])
            yield row_slice, costs.T

    def assign(self, X: Array, centers: Array, cache_bytes_per_row: int = 0) -> Array:
        xp = self.xp
        return concat(
            [xp.astype(xp.argmin(costs, axis=1), xp.int32) for _, costs in self.iterate_costs(X, centers)]
        )

    def compute_distances(self, X: Array, centers: Array, labels: Array | None) -> Array:
        xp, centers, chunks = self.xp, as_float64(centers), []
        for row_slice in slice_rows(*X.shape):
            assigned_centers = centers if labels is None else xp.take(centers, labels[row_slice], axis=0)
            chunks.append(ordered_sum(xp.abs(as_float64(X[row_slice, ...]) - assigned_centers)))
        return concat(chunks)


class ManhattanSeedKernels(DistanceMatrixSeedKernels):
    matrix_interface = ManhattanKernels
