"""The two smallest of an array of costs."""

from typing import Any

import numpy as np

from gpukmeans.kernels.cpu.simd.jit import LANES, helper
from gpukmeans.kernels.cpu.simd.memory import Pointer, load, trailing_zeros
from gpukmeans.kernels.cpu.simd.vector import lane_min, mask_bits, maximum, minimum, splat, where


@helper
def find_top2(costs: Pointer, count: int) -> tuple[int, Any, Any]:
    """The first index of the smallest cost, that cost, and the second smallest. LANES divides `count`."""
    best, starts = load(costs, 0, LANES), splat(0, np.int32, LANES)
    second = maximum(best, np.inf)
    for start in range(LANES, count, LANES):
        values = load(costs, start, LANES)
        second = minimum(second, maximum(values, best))
        starts = where(values < best, start, starts)
        best = minimum(values, best)
    smallest = lane_min(best)
    tied = best == smallest
    first = lane_min(where(tied, starts, count))
    index, tied_bits = first + trailing_zeros(mask_bits(tied & (starts == first))), mask_bits(tied)
    return index, smallest, smallest if tied_bits & (tied_bits - 1) else lane_min(where(tied, second, best))
