"""Fixed-point sums in int64 limbs. `units` holds each limb's resolution, as in `FixedPointFormat`."""

from typing import Any

import numpy as np

from gpukmeans.kernels.cpu.simd.jit import helper
from gpukmeans.kernels.cpu.simd.memory import Pointer, add_to, load, pointer
from gpukmeans.kernels.cpu.simd.vector import convert, reinterpret

ROUNDER = 1.5 * 2.0**52  # adding this many units rounds to an integer count of units, in the low bits


@helper
def accumulate_limbs(
    vector: Any, weight: float, units: Pointer, limb_count: int, stride: int, target: Pointer
) -> None:
    """Split `weight * vector` into limbs, and add limb i to target[i * stride]."""
    value = convert(vector, np.float64) * weight
    for limb in range(limb_count):
        rounder = np.float64(ROUNDER * units[limb])
        rounded = value + rounder
        value -= rounded - rounder
        add_to(target, limb * stride, reinterpret(rounded, np.int64) - rounder.view(np.int64))


@helper
def accumulate_row(
    row: Pointer, weight: float, units: Pointer, limb_count: int, n_features: int, sums: Pointer
) -> None:
    """Add `weight * row` to `sums`, of shape (limb_count, n_features)."""
    for t in range(0, n_features - 15, 16):
        accumulate_limbs(load(row, t, 16), weight, units, limb_count, n_features, pointer(sums, t))
    for t in range(n_features & ~15, n_features - 3, 4):
        accumulate_limbs(load(row, t, 4), weight, units, limb_count, n_features, pointer(sums, t))
    for t in range(n_features & ~3, n_features):
        accumulate_limbs(load(row, t, 1), weight, units, limb_count, n_features, pointer(sums, t))


@helper
def combine_limbs(limbs: Pointer, stride: int, units: Pointer, limb_count: int) -> float:
    """The float64 value of the limbs, added from the least significant."""
    total = limbs[(limb_count - 1) * stride] * units[limb_count - 1]
    for limb in range(limb_count - 2, -1, -1):
        total += limbs[limb * stride] * units[limb]
    return total
