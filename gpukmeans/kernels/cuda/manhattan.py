"""Manhattan distances on a CUDA device, bit-equal to those of the portable kernels."""

from collections.abc import Iterator

import numpy as np

from gpukmeans.arrays import Array, slice_rows
from gpukmeans.kernels.cuda.launch import ceil_div, launch, next_power_of_two
from gpukmeans.kernels.cuda.programs.manhattan import (
    manhattan_assign_kernel,
    manhattan_distances_kernel,
    manhattan_table_kernel,
    sum_gains_kernel,
)
from gpukmeans.kernels.cuda.register_tile import Panels, count_row_blocks, pack_panels
from gpukmeans.kernels.portable import manhattan as portable

FLOAT64 = np.dtype(np.float64)
DISTANCE_ROWS = 128  # per program
GAIN_ROWS, MAX_GAIN_POINTS = 2048, 64  # per program


class ManhattanKernels(portable.ManhattanKernels):
    def iterate_costs(self, X: Array, points: Array) -> Iterator[tuple[slice, Array]]:
        panels = pack_panels(points, FLOAT64)
        for part in slice_rows(len(X), len(points)):
            yield part, self._compute_table(X[part], panels, len(points), FLOAT64)

    def compute_distance_matrix(self, X: Array, centers: Array) -> Array:
        return self._compute_table(X, pack_panels(centers, FLOAT64), len(centers), centers.dtype)

    def assign(self, X: Array, centers: Array, cache_bytes_per_row: int = 0) -> Array:
        panels, labels = pack_panels(centers, FLOAT64), self.xp.empty(len(X), dtype=np.int32)
        arguments = X, panels.values, labels, len(X), len(panels.values)
        launch(manhattan_assign_kernel, count_row_blocks(len(X)), *arguments, **panels.options)
        return labels

    def compute_distances(self, X: Array, centers: Array, labels: Array | None) -> Array:
        (n_rows, n_features), distances = X.shape, self.xp.empty(len(X), dtype=FLOAT64)
        launch(
            manhattan_distances_kernel, ceil_div(n_rows, DISTANCE_ROWS), X, centers, labels, distances,
            n_rows, N_FEATURES=n_features, BLOCK_M=DISTANCE_ROWS,
        )  # fmt: skip
        return distances

    def _compute_table(self, X: Array, panels: Panels, n_centers: int, dtype: np.dtype) -> Array:
        table = self.xp.empty((len(X), n_centers), dtype=dtype)
        program_count = count_row_blocks(len(X)) * len(panels.values)
        launch(manhattan_table_kernel, program_count, X, panels.values, table, *table.shape, **panels.options)
        return table

    @staticmethod
    def run_self_test(kernels: portable.ManhattanKernels, X: Array, centers: Array) -> dict[str, Array]:
        known_labels = kernels.backend.asarray(np.arange(len(X)) % len(centers), np.int32)
        return {
            "labels": kernels.assign(X, centers),
            "distances": kernels.compute_distances(X, centers, known_labels),
            "table": kernels.compute_distance_matrix(X, centers),
        }


class ManhattanSeedKernels(portable.ManhattanSeedKernels):
    self_test_tolerance = 1e-12  # gains are added in another order

    def _sum_reductions(self, part: slice, costs: Array) -> Array:
        (n_rows, n_points), xp = costs.shape, self.xp
        if n_points > MAX_GAIN_POINTS:
            return super()._sum_reductions(part, costs)
        partial_sums = xp.empty((ceil_div(n_rows, GAIN_ROWS), n_points), dtype=FLOAT64)
        weights = None if self.weights is None else self.weights[part]
        block_n = next_power_of_two(n_points, 16, MAX_GAIN_POINTS)
        launch(
            sum_gains_kernel, len(partial_sums), costs, self.min_distances[part], weights, partial_sums,
            n_rows, n_points, ROWS_PER_PROGRAM=GAIN_ROWS, BLOCK_M=1024 // block_n, BLOCK_N=block_n,
        )  # fmt: skip
        return xp.sum(partial_sums, axis=0)

    @staticmethod
    def run_self_test(kernels: portable.ManhattanSeedKernels, X: Array, centers: Array) -> dict[str, Array]:
        kernels.initialize(
            X, None, kernels.backend.get(kernels.matrix_interface).compute_distances(X, centers[:1], None)
        )
        kernels.set_candidates(np.array([3, 70, 150]))
        return {"gains": kernels.compute_gains(np.arange(3))}
