"""Distances from every row to every center on the CPU, with one center in each lane.

The kernel sums squared differences, or for high-dimensional float64 rows products, which take half the
operations. A sum that overflowed, underflowed or canceled is recomputed from float64 differences.
"""

import functools
from typing import Any

import numpy as np

from gpukmeans.kernels.cpu.simd.exact import compute_fast_distance
from gpukmeans.kernels.cpu.simd.jit import LANES, REGISTERS, as_contiguous, empty_aligned, kernel, round_up
from gpukmeans.kernels.cpu.simd.memory import load, pointer, stack_alloc, store, trailing_zeros
from gpukmeans.kernels.cpu.simd.tile import add_product, add_squared_difference, make_tile
from gpukmeans.kernels.cpu.simd.vector import mask_bits, sqrt
from gpukmeans.kernels.cpu.small_query import compute_squared_distances
from gpukmeans.kernels.portable import pairwise as portable
from gpukmeans.kernels.portable.pairwise import CANCELLATION

TILE_ROWS = 6 if REGISTERS == 16 else 12  # a tile is two registers wide
MIN_PRODUCT_FEATURES = 24
CACHE_BYTES = 1 << 17  # if the centers are larger, rows are processed in batches of this size
MAX_TILES = 16
SMALL_QUERY_ROWS = 8  # up to this many rows would leave most of a tile empty
TILE_SIZE = 2 * TILE_ROWS * LANES

_float32_tile = make_tile(add_squared_difference, 2 * LANES, TILE_ROWS)
_float64_tile = make_tile(add_squared_difference, LANES, TILE_ROWS)
_product_tile = make_tile(add_product, LANES, TILE_ROWS)


class PairwiseKernels(portable.PairwiseKernels):
    def compute_distance_matrix(self, X: np.ndarray, centers: np.ndarray) -> np.ndarray:
        if len(X) > SMALL_QUERY_ROWS:
            return super().compute_distance_matrix(X, centers)
        return np.sqrt(compute_squared_distances(X, centers, self.backend)).astype(centers.dtype, copy=False)

    def _compute_matrix(self, X: np.ndarray, centers: np.ndarray) -> np.ndarray:
        (k, n_features), dtype = centers.shape, centers.dtype
        use_products = dtype == np.float64 and n_features >= MIN_PRODUCT_FEATURES
        lanes, fill_table = _make_table_kernel(dtype == np.float32)
        origin = centers.mean(axis=0) if use_products else np.zeros(n_features, dtype)
        panels = empty_aligned((round_up(k, lanes), n_features), dtype)
        norms = np.zeros(round_up(k, lanes), dtype)
        centers = as_contiguous(centers)
        packing = centers, origin, -2 if use_products else 1, lanes, panels, norms
        self.backend.map_spans(_pack_centers, len(panels), 4 * n_features, *packing, multiple=lanes)
        tiles = 1 if panels.nbytes <= CACHE_BYTES else CACHE_BYTES // (TILE_ROWS * panels[0].nbytes)
        batch, table = TILE_ROWS * min(max(tiles, 1), MAX_TILES), empty_aligned((len(X), k), dtype)
        arrays = as_contiguous(X), centers, use_products, origin, panels, norms, table

        def fill_rows(start: int, stop: int) -> None:
            fill_table(start, stop, *arrays, np.zeros((batch, n_features), dtype), np.zeros(batch, dtype))

        work = 10 + len(panels) * (n_features + 16) / lanes
        self.backend.map_spans(fill_rows, len(X), work, multiple=batch)
        return table


@kernel
def _pack_centers(
    start: int,
    stop: int,
    centers: np.ndarray,
    origin: np.ndarray,
    factor: int,
    lanes: int,
    panels: np.ndarray,
    norms: np.ndarray,
) -> None:
    """Transpose `(centers - origin) * factor` into panels of `lanes`, padded with the last center."""
    (k, n_features), origin_of = centers.shape, pointer(origin, 0)
    for j in range(start, stop):
        center = pointer(centers, min(j, k - 1) * n_features)
        target = pointer(panels, j // lanes * lanes * n_features + j % lanes)
        norms[j] = compute_fast_distance(center, origin_of, n_features)
        for t in range(n_features):
            target[t * lanes] = (center[t] - origin_of[t]) * factor


@functools.cache
def _make_table_kernel(is_float32: bool) -> tuple[int, Any]:
    dtype: Any = np.float32 if is_float32 else np.float64
    lanes = 2 * LANES if is_float32 else LANES
    info = np.finfo(dtype)
    min_safe, max_safe = float(info.tiny / info.eps), float(info.max)

    @kernel
    def fill_table(
        start: int,
        stop: int,
        X: np.ndarray,
        centers: np.ndarray,
        use_products: bool,
        origin: np.ndarray,
        panels: np.ndarray,
        norms: np.ndarray,
        table: np.ndarray,
        row_buffer: np.ndarray,
        row_norms: np.ndarray,
    ) -> None:
        (k, n_features), origin_of, norm_of = centers.shape, pointer(origin, 0), pointer(row_norms, 0)
        sums = stack_alloc(dtype, TILE_SIZE)
        for first in range(start, stop, len(row_buffer)):
            count = min(len(row_buffer), stop - first)
            for i in range(count):
                row, copy = pointer(X, (first + i) * n_features), pointer(row_buffer, i * n_features)
                for t in range(n_features):
                    copy[t] = dtype(row[t]) - origin_of[t]
                if use_products:
                    norm_of[i] = compute_fast_distance(row, origin_of, n_features)
            for j in range(0, k, lanes):
                panel, lane_count = pointer(panels, j * n_features), min(lanes, k - j)
                for tile_start in range(0, count, TILE_ROWS):
                    if is_float32:
                        tile = _float32_tile(panel, row_buffer, tile_start, n_features)
                    elif use_products:
                        tile = _product_tile(panel, row_buffer, tile_start, n_features)
                    else:
                        tile = _float64_tile(panel, row_buffer, tile_start, n_features)
                    for r in range(TILE_ROWS):
                        store(sums, r * lanes, tile[r])
                    for i in range(tile_start, min(tile_start + TILE_ROWS, count)):
                        squares, threshold = load(sums, (i - tile_start) * lanes, lanes), min_safe
                        if use_products:
                            squares += load(norms, j, lanes) + norm_of[i]
                            threshold += CANCELLATION * norm_of[i]
                        out = pointer(table, (first + i) * k + j)
                        store(out if lane_count == lanes else sums, 0, sqrt(squares))
                        if lane_count < lanes:
                            for lane in range(lane_count):
                                out[lane] = sums[lane]
                        is_safe = (squares >= threshold) & (squares <= max_safe)
                        ambiguous = ~mask_bits(is_safe) & ((1 << lane_count) - 1)
                        while ambiguous:
                            lane = trailing_zeros(ambiguous)
                            ambiguous &= ambiguous - 1
                            row = pointer(X, (first + i) * n_features)
                            center = pointer(centers, (j + lane) * n_features)
                            out[lane] = np.sqrt(compute_fast_distance(row, center, n_features))

    return lanes, fill_table
