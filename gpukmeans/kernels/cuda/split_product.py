"""Most entries of a float32 distance table, from tensor-core products."""

import cupy
import numpy as np

from gpukmeans.arrays import Array
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.cuda.launch import ceil_div, launch
from gpukmeans.kernels.cuda.programs.split_product import (
    TILE_CENTERS,
    product_table_kernel,
    split_rows_kernel,
)
from gpukmeans.kernels.cuda.quantizer import Quantizer

BLOCK_M, BLOCK_K, WARP_COUNT, STAGE_COUNT = 128, 32, 8, 3
ROW_MULTIPLE = 128  # of packed arrays: a multiple of every tile
DITHER_RANGE = 2.0**-3  # in the quantizer's scale, where a typical row is about 2**7 long
GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples are spread evenly modulo 1
SPLIT_ROWS, SPLIT_FEATURES = 8, 64  # per program and iteration


class SplitProduct:
    """The centers, split about an origin near `X`. Given masks of zero rows, distances are cosine."""

    def __init__(self, backend: Backend, X: Array, centers: Array, zero_centers: Array | None) -> None:
        # Without dither, a row of equal values has equal rounding errors, which add up instead of averaging.
        transform, dither = Quantizer(backend, X, centers).transform, np.arange(X.shape[1]) * GOLDEN_RATIO % 1
        self.origin = transform[:-1] + backend.asarray(DITHER_RANGE * (dither - 0.5)) / transform[-1:]
        self.depth = SPLIT_FEATURES * ceil_div(X.shape[1], SPLIT_FEATURES)
        self.split_centers = self._split_rows(centers, zero_centers)

    def fill_table(self, X: Array, table: Array, zero_rows: Array | None) -> Array:
        """Write the distances, or -1 where they would be inexact. Returns (tiles, rows) counts of -1."""
        inexact_counts = cupy.empty((ceil_div(table.shape[1], TILE_CENTERS.value), len(X)), cupy.int32)
        is_aligned = table.shape[1] % 4 == 0
        # With 128 registers two programs fit a multiprocessor, but every other variant would spill.
        is_compact = is_aligned and zero_rows is None and cupy.cuda.Device().compute_capability == "90"
        launch(
            product_table_kernel, ceil_div(len(X), BLOCK_M) * len(inexact_counts),
            *self._split_rows(X, zero_rows), *self.split_centers, table, inexact_counts,
            *table.shape, self.depth // BLOCK_K,
            num_warps=WARP_COUNT, num_stages=STAGE_COUNT, max_registers=128 if is_compact else 255,
            COSINE=zero_rows is not None, CENTER_MULTIPLE=4 if is_aligned else 1,
            BLOCK_M=BLOCK_M, BLOCK_K=BLOCK_K,
        )  # fmt: skip
        return inexact_counts

    def _split_rows(self, X: Array, is_zero: Array | None) -> tuple[Array, Array]:
        padded_count = ROW_MULTIPLE * ceil_div(len(X), ROW_MULTIPLE)
        parts = cupy.empty((padded_count, 2, self.depth), cupy.float16)
        metadata = cupy.empty((padded_count, 3), cupy.float32)
        launch(
            split_rows_kernel, padded_count // SPLIT_ROWS, X, is_zero, self.origin, parts, metadata, len(X),
            num_warps=2, N_FEATURES=X.shape[1], DEPTH=self.depth, BLOCK_M=SPLIT_ROWS, BLOCK_K=SPLIT_FEATURES,
        )  # fmt: skip
        return parts, metadata
