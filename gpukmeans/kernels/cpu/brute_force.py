"""Nearest centers for small inputs: exact distances only, with one row in each lane and no setup."""

from typing import Any

import numpy as np

from gpukmeans.kernels.cpu.simd.jit import LANES, kernel
from gpukmeans.kernels.cpu.simd.memory import gather, pointer, stack_alloc, store
from gpukmeans.kernels.cpu.simd.tile import make_tile
from gpukmeans.kernels.cpu.simd.vector import convert, minimum, splat, where

TILE_POINTS = 4  # centers in a tile
MAX_FEATURES = 128
PANEL_SIZE = MAX_FEATURES * LANES
MAX_CYCLES = 200_000  # about the setup cost of the quantized search


def _add_unfused_square(builder: Any, total: Any, a: Any, b: Any) -> Any:
    difference = builder.fsub(a, b)
    return builder.fadd(total, builder.fmul(difference, difference))


_distance_tile = make_tile(_add_unfused_square, LANES, TILE_POINTS)


def is_suitable(n_rows: int, n_features: int, k: int) -> bool:
    cycles = n_rows * (n_features + (k + 2) * (n_features + 2) * 1.5 / LANES)
    return n_rows >= LANES // 2 and n_features <= MAX_FEATURES and cycles <= MAX_CYCLES


@kernel
def assign_rows(X: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> None:
    """`centers` is float64, and `labels` has `len(X) + LANES` elements."""
    (n_rows, n_features), k, panel = X.shape, len(centers), stack_alloc(np.float64, PANEL_SIZE)
    offsets, tile_centers = stack_alloc(np.int64, LANES), stack_alloc(np.int32, TILE_POINTS)
    for first in range(0, n_rows, LANES):
        for lane in range(LANES):
            offsets[lane] = min(first + lane, n_rows - 1) * n_features
        for t in range(n_features):
            store(panel, t * LANES, convert(gather(pointer(X, t), offsets, LANES, 1), np.float64))
        smallest, best = splat(np.inf, np.float64, LANES), splat(0, np.int64, LANES)
        for j in range(0, k, TILE_POINTS):
            for r in range(TILE_POINTS):
                tile_centers[r] = min(j + r, k - 1)  # a repeat of the last center never wins
            tile = _distance_tile(panel, centers, tile_centers, n_features)
            for r in range(TILE_POINTS):
                best, smallest = where(tile[r] < smallest, j + r, best), minimum(tile[r], smallest)
        store(labels, first, convert(best, np.int32))
