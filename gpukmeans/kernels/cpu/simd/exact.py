"""The exact squared distance: float64 direct differences, squared and added in column order."""

from typing import Any

import numpy as np

from gpukmeans.kernels.cpu.simd.jit import helper
from gpukmeans.kernels.cpu.simd.memory import Pointer, gather, load, load_partial, pointer
from gpukmeans.kernels.cpu.simd.vector import convert, fma, lane_sum, splat, transpose
from gpukmeans.kernels.portable.distances import EPSILON, UNDERFLOW

EXACT_LANES = 4


@helper
def compute_exact_distance(row: Pointer, center: Pointer, n_features: int) -> float:
    total = 0.0
    for t in range(n_features):
        difference = np.float64(row[t]) - center[t]
        total += difference * difference
    return total


@helper
def _subtract_as_float64(a: Any, b: Any) -> Any:
    return convert(a, np.float64) - convert(b, np.float64)


@helper
def compute_exact_distances(
    X: Pointer, row_offsets: Pointer, centers: Pointer, center_offsets: Pointer, n_features: int
) -> Any:
    """The exact distances of four pairs, which start at X[row_offsets[i]] and centers[center_offsets[i]]."""
    total = splat(0, np.float64, 4)
    for t in range(0, n_features - 3, 4):
        a, b, c, d = transpose(
            _subtract_as_float64(load(X, row_offsets[0] + t, 4), load(centers, center_offsets[0] + t, 4)),
            _subtract_as_float64(load(X, row_offsets[1] + t, 4), load(centers, center_offsets[1] + t, 4)),
            _subtract_as_float64(load(X, row_offsets[2] + t, 4), load(centers, center_offsets[2] + t, 4)),
            _subtract_as_float64(load(X, row_offsets[3] + t, 4), load(centers, center_offsets[3] + t, 4)),
        )
        total = total + a * a + b * b + c * c + d * d
    for t in range(n_features & ~3, n_features):
        values = gather(pointer(X, t), row_offsets, 4, 1)
        a = _subtract_as_float64(values, gather(pointer(centers, t), center_offsets, 4, 1))
        total += a * a
    return total


@helper
def compute_fast_distance(row: Pointer, center: Pointer, n_features: int) -> float:
    """The squared distance, added in any order: relative error under `2 * (n_features + 2) * EPSILON`."""
    total = splat(0, np.float64, 16)
    for t in range(0, n_features - 15, 16):
        difference = convert(load(row, t, 16), np.float64) - convert(load(center, t, 16), np.float64)
        total = fma(difference, difference, total)
    t = n_features & ~15
    if t < n_features:
        difference = convert(load_partial(row, t, n_features - t, 16), np.float64)
        difference -= convert(load_partial(center, t, n_features - t, 16), np.float64)
        total = fma(difference, difference, total)
    return lane_sum(total)


@helper
def update_argmin(
    row: Pointer, centers: Pointer, n_features: int, best: int, best_distance: float, candidate: int
) -> tuple[int, float]:
    """The nearer of the centers `best` and `candidate`, with its fast distance. Near ties are rechecked."""
    center = pointer(centers, candidate * n_features)
    distance = compute_fast_distance(row, center, n_features)
    is_nearer = distance < best_distance
    if abs(distance - best_distance) <= 8 * (n_features + 2) * EPSILON * distance + UNDERFLOW:
        gap = compute_exact_distance(row, center, n_features)
        gap -= compute_exact_distance(row, pointer(centers, best * n_features), n_features)
        is_nearer = gap < 0 or (gap == 0 and candidate < best)
    return (candidate, distance) if is_nearer else (best, best_distance)
