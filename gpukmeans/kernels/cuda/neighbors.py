"""Each row's n nearest centers on a CUDA device, bit-equal to those of the portable kernels."""

import numpy as np

from gpukmeans.arrays import Array, slice_rows
from gpukmeans.kernels.cuda.launch import Launcher, ceil_div, launch, next_power_of_two
from gpukmeans.kernels.cuda.programs.neighbors import (
    TILE_CENTERS,
    filter_candidates_kernel,
    measure_candidates_kernel,
    select_nearest_kernel,
    write_estimates_kernel,
)
from gpukmeans.kernels.cuda.quantizer import MAX_FEATURES, Quantizer
from gpukmeans.kernels.portable import neighbors as portable

MAX_NEIGHBORS = 512  # selection takes n passes over the candidates, so for more a sort is faster
CHUNK_PAIRS = 1 << 25  # each takes 16 bytes of scratch
ESTIMATE_ROWS, ESTIMATE_WARPS = 128, 8
FILTER_ITEMS, MEASURE_PAIRS, SELECT_ROWS = 512, 128, 4  # per program


class NeighborKernels(portable.NeighborKernels):
    def find_nearest(self, X: Array, centers: Array, n: int) -> tuple[Array, Array]:
        xp, (n_rows, n_features) = self.xp, X.shape
        if n > MAX_NEIGHBORS or n_features > MAX_FEATURES:
            return super().find_nearest(X, centers, n)
        quantizer, maxima = Quantizer(self.backend, X, centers), xp.zeros(2, dtype=np.int32)
        packed_centers = quantizer.pack(centers, maxima)
        tile_count = ceil_div(len(centers), TILE_CENTERS.value)
        stride = tile_count * TILE_CENTERS.value
        chunk_rows = min(n_rows, CHUNK_PAIRS // max(stride, quantizer.depth) or 1)
        chunk_rows = ESTIMATE_ROWS * ceil_div(chunk_rows, ESTIMATE_ROWS)
        estimates, candidates, table = (xp.empty((chunk_rows, stride), dtype=code) for code in "fid")
        counts = xp.empty(chunk_rows, dtype=np.int32)
        class_count = next_power_of_two(4 * n, TILE_CENTERS.value, 2 * MAX_NEIGHBORS)
        filter_rows, slot_count = ceil_div(FILTER_ITEMS, class_count), next_power_of_two(n + 1, 8, 32)
        measure_rows = MEASURE_PAIRS // slot_count
        write_estimates = Launcher(
            write_estimates_kernel, center_codes_ptr=packed_centers.codes,
            center_half_norms_ptr=packed_centers.half_norms, estimates_ptr=estimates, tile_count=tile_count,
            num_warps=ESTIMATE_WARPS, num_stages=3, BLOCK_M=ESTIMATE_ROWS, **quantizer.tiling,
        )  # fmt: skip
        filter_candidates = Launcher(
            filter_candidates_kernel, maxima_ptr=maxima, estimates_ptr=estimates, candidates_ptr=candidates,
            counts_ptr=counts, tile_count=tile_count, n=n,
            num_warps=1, DEPTH=quantizer.depth, BLOCK_M=filter_rows, BLOCK_N=class_count,
        )  # fmt: skip
        measure_candidates = Launcher(
            measure_candidates_kernel, centers_ptr=centers, candidates_ptr=candidates, counts_ptr=counts,
            distances_ptr=table, stride=stride,
            N_FEATURES=n_features, BLOCK_M=measure_rows, BLOCK_N=slot_count,
        )  # fmt: skip
        indices, distances = (xp.empty((n_rows, n), dtype=code) for code in "id")
        for part in slice_rows(n_rows, 1, chunk_rows):
            rows = X[part]
            packed = quantizer.pack(rows)
            write_estimates(ceil_div(len(rows), ESTIMATE_ROWS) * tile_count, packed.codes, packed.half_norms)
            filter_candidates(ceil_div(len(rows), filter_rows), packed.half_norms, packed.errors)
            measure_candidates(ceil_div(len(rows), measure_rows), rows, len(rows))
            _select_nearest(table, candidates, counts, indices[part], distances[part])
        return indices, distances

    @staticmethod
    def run_self_test(kernels: portable.NeighborKernels, X: Array, centers: Array) -> dict[str, Array]:
        indices, distances = kernels.find_nearest(X, centers, 3)
        return {"indices": indices, "distances": distances}


class ManhattanNeighborKernels(portable.ManhattanNeighborKernels):
    def find_nearest(self, X: Array, centers: Array, n: int) -> tuple[Array, Array]:
        if n > MAX_NEIGHBORS:
            return super().find_nearest(X, centers, n)
        indices, distances = (self.xp.empty((len(X), n), dtype=code) for code in "id")
        for part, table in self._iterate_matrices(X, centers, n):
            _select_nearest(table, None, None, indices[part], distances[part])
        return indices, distances

    run_self_test = staticmethod(NeighborKernels.run_self_test)


def _select_nearest(
    table: Array, candidates: Array | None, counts: Array | None, indices: Array, distances: Array
) -> None:
    (n_rows, n), stride = indices.shape, table.shape[1]
    launch(
        select_nearest_kernel, ceil_div(n_rows, SELECT_ROWS), table, candidates, counts, indices, distances,
        n_rows, stride, n,
        num_warps=1, BLOCK_M=SELECT_ROWS, BLOCK_N=32 if counts is None else next_power_of_two(n, 8, 32),
    )  # fmt: skip
