"""Estimates for sparse rows in one launch, where the portable code makes one per column and per entry."""

import numpy as np
from scipy.sparse import csr_array

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.kernels.csr import SparseRows
from gpukmeans.kernels.cuda.launch import ceil_div, launch, next_power_of_two
from gpukmeans.kernels.cuda.programs.sparse import sparse_estimates_kernel, sum_squares_kernel
from gpukmeans.kernels.portable import sparse as portable

NORM_POINTS, TILE_ITEMS = 32, 128  # per program
SELF_TEST_FEATURES = 40


class SparseDistanceFilter(portable.SparseDistanceFilter):
    def _prepare_points(self) -> Array:
        self._transposed = self.xp.ascontiguousarray(self.points.T)
        norms = self.xp.empty(len(self.points), dtype=np.float64)
        launch(
            sum_squares_kernel, ceil_div(len(norms), NORM_POINTS), self.points, norms, *self.points.shape,
            num_warps=1, BLOCK_M=NORM_POINTS,
        )  # fmt: skip
        return norms

    def estimate(self, rows: SparseRows) -> tuple[Array, Array]:
        n_rows, n_points = rows.shape[0], len(self.points)
        estimates, norms = (self.xp.empty(shape, dtype=np.float64) for shape in ((n_rows, n_points), n_rows))
        block_n = next_power_of_two(n_points, 16, TILE_ITEMS)
        block_m = TILE_ITEMS // block_n
        launch(
            sparse_estimates_kernel, ceil_div(n_rows, block_m) * ceil_div(n_points, block_n),
            rows.values, rows.columns, rows.starts, self._transposed, self.norms, estimates, norms,
            n_rows, n_points, BLOCK_M=block_m, BLOCK_N=block_n,
        )  # fmt: skip
        return estimates, norms


class SparseKernels(portable.SparseKernels):
    def make_filter(self, points: Array) -> SparseDistanceFilter:
        return SparseDistanceFilter(points)

    @staticmethod
    def run_self_test(kernels: portable.SparseKernels, X: Array, centers: Array) -> dict[str, Array]:
        upload, points = kernels.backend.asarray, centers[:, :SELF_TEST_FEATURES]
        host = csr_array(to_numpy(X)[:, :SELF_TEST_FEATURES].astype(centers.dtype))
        arrays = upload(host.data), upload(host.indices), upload(host.indptr, np.int64)
        estimates, norms = kernels.make_filter(points).estimate(SparseRows(*arrays, host.shape[1]))
        return {"estimates": estimates, "norms": norms}
