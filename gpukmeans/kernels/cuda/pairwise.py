"""Distances from every row to every center on a CUDA device."""

import numpy as np

from gpukmeans.arrays import Array, slice_rows
from gpukmeans.kernels.cuda.launch import ceil_div, launch, next_power_of_two
from gpukmeans.kernels.cuda.programs.pairwise import direct_table_kernel, find_zero_rows_kernel
from gpukmeans.kernels.cuda.quantizer import MAX_FEATURES
from gpukmeans.kernels.cuda.register_tile import count_row_blocks, pack_panels
from gpukmeans.kernels.cuda.split_product import ROW_MULTIPLE, SplitProduct
from gpukmeans.kernels.portable import pairwise as portable

MIN_PRODUCT_FEATURES, MIN_PRODUCT_CENTERS = 64, 128  # with fewer, splitting costs more than it saves
CHUNK_ITEMS = 1 << 26  # of rows that are split at once: each takes 4 bytes of scratch


class PairwiseKernels(portable.PairwiseKernels):
    self_test_tolerance = 1e-5
    min_product_terms = 1 << 31  # rows x centers x features: below this, the extra launches dominate

    def compute_distance_matrix(self, X: Array, centers: Array) -> Array:
        return self._compute_table(X, centers, None, None)

    def compute_cosine_matrix(self, X: Array, centers: Array) -> Array:
        return self._compute_table(X, centers, self._find_zero_rows(X), self._find_zero_rows(centers))

    def _compute_table(
        self, X: Array, centers: Array, zero_rows: Array | None, zero_centers: Array | None
    ) -> Array:
        table = self.xp.empty((len(X), len(centers)), dtype=centers.dtype)
        panels, product, chunk_rows = pack_panels(centers, centers.dtype), None, len(X)
        if self._is_product_faster(X, centers):
            product = SplitProduct(self.backend, X, centers, zero_centers)
            chunk_rows = ROW_MULTIPLE * ceil_div(CHUNK_ITEMS // product.depth, ROW_MULTIPLE)
        for part in slice_rows(len(X), 1, chunk_rows):
            rows, outputs = X[part], (table[part], None if zero_rows is None else zero_rows[part])
            inexact_counts = None if product is None else product.fill_table(rows, *outputs)
            launch(
                direct_table_kernel, count_row_blocks(len(rows)) * len(panels.values),
                rows, centers, panels.values, *outputs, zero_centers, inexact_counts, len(rows), len(centers),
                **panels.options,
            )  # fmt: skip
        return table

    def _is_product_faster(self, X: Array, centers: Array) -> bool:
        n_centers, n_features = centers.shape
        return (
            centers.dtype == np.float32
            and MIN_PRODUCT_FEATURES <= n_features <= MAX_FEATURES
            and min(n_centers, len(X)) >= MIN_PRODUCT_CENTERS
            and len(X) * centers.size >= self.min_product_terms
        )

    def _find_zero_rows(self, X: Array) -> Array:
        (n_rows, n_features), is_zero = X.shape, self.xp.empty(len(X), dtype=self.xp.int8)
        block_k = next_power_of_two(n_features, 1, 64)
        block_m = 1024 // block_k
        launch(
            find_zero_rows_kernel, ceil_div(n_rows, block_m), X, is_zero, n_rows,
            N_FEATURES=n_features, BLOCK_M=block_m, BLOCK_K=block_k,
        )  # fmt: skip
        return is_zero

    @staticmethod
    def run_self_test(kernels: portable.PairwiseKernels, X: Array, centers: Array) -> dict[str, Array]:
        if kernels.backend.job.k >= MIN_PRODUCT_CENTERS:  # take the path of large tables
            vars(kernels)["min_product_terms"] = 0
            centers = kernels.xp.concat([centers, kernels.backend.asarray(X, centers.dtype)])
        return {"distances": kernels.compute_distance_matrix(X, centers)}
