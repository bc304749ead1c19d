"""One launch measures the candidate seeds of all the problems in a batch."""

import numpy as np

from gpukmeans.arrays import Array
from gpukmeans.kernels.cuda.launch import ceil_div, launch
from gpukmeans.kernels.cuda.programs.batch import batch_distances_kernel
from gpukmeans.kernels.portable import batch_seeding

BLOCK_M, BLOCK_N = 128, 8


class BatchSeedKernels(batch_seeding.BatchSeedKernels):
    def _compute_distances(self, X: Array, chosen: Array) -> Array:
        (count, n_rows, n_features), trials = X.shape, chosen.shape[1]
        table = self.xp.empty((count, trials, n_rows), dtype=self.xp.float64)
        tiling = {"N_FEATURES": n_features, "BLOCK_M": BLOCK_M, "BLOCK_N": BLOCK_N}
        launch(
            batch_distances_kernel,
            count * ceil_div(n_rows, BLOCK_M),
            X,
            chosen,
            table,
            n_rows,
            trials,
            **tiling,
        )
        return table

    @staticmethod
    def run_self_test(kernels: batch_seeding.BatchSeedKernels, X: Array, centers: Array) -> dict[str, Array]:
        uniforms = np.random.default_rng(0).random((2, 3, 3))
        return {"seeds": kernels.select_batch_seeds(kernels.xp.stack([X, X[::-1]]), uniforms, 1e-9)}
