"""Rows scaled to unit length in one launch, where the portable code makes one for each column."""

from typing import Any

import numpy as np

from gpukmeans.arrays import Array
from gpukmeans.kernels.csr import SparseRows
from gpukmeans.kernels.cuda.launch import ceil_div, launch
from gpukmeans.kernels.cuda.programs.normalize import normalize_kernel
from gpukmeans.kernels.portable import normalize as portable

BLOCK_M, BLOCK_D = 64, 8


class NormalizeKernels(portable.NormalizeKernels):
    def normalize(self, X: Array, dtype: np.dtype) -> Array:
        if isinstance(X, SparseRows):
            return super().normalize(X, dtype)
        (n_rows, n_features), unit = X.shape, self.xp.empty(X.shape, dtype=dtype)
        constants: dict[str, Any] = {
            "UNDERFLOW_LIMIT": portable.MIN_SQUARED_NORM,
            "UNDERFLOW_SCALE": portable.PRESCALE_FACTOR,
            "TOLERANCE": portable.get_unit_tolerance(dtype),
        }
        tiling = {"N_FEATURES": n_features, "BLOCK_M": BLOCK_M, "BLOCK_D": BLOCK_D}
        launch(
            normalize_kernel, ceil_div(n_rows, BLOCK_M), X, unit, n_rows, num_warps=2, **constants, **tiling
        )
        return unit

    @staticmethod
    def run_self_test(kernels: portable.NormalizeKernels, X: Array, centers: Array) -> dict[str, Array]:
        return {"unit rows": kernels.normalize(X, centers.dtype)}
