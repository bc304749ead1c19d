"""One layer of the dynamic program of 1-D k-means, on the CPU."""

import math

import numpy as np

from gpukmeans.kernels.cpu.simd.jit import helper, kernel
from gpukmeans.kernels.cpu.simd.memory import Pointer, load, pointer
from gpukmeans.kernels.cpu.simd.vector import lane_max, lane_min, maximum, splat, where
from gpukmeans.kernels.portable import kmeans_1d as portable

BLOCK = 4096  # segment ends, a power of two: all smaller strides run while a block is in the cache
LANE_INDICES = np.arange(4.0)


class KMeans1DKernels(portable.KMeans1DKernels):
    def extend_segments(
        self, gains: np.ndarray, sums: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        count = len(gains)
        best, starts = np.empty(count), np.empty(count, np.intp)
        arrays = gains, sums, weights, best, starts
        for power in reversed(range(BLOCK.bit_length() - 1, count.bit_length())):
            step = 1 << power
            self.backend.map_spans(_fill_layer, -(-count // (2 * step)), 3 * step, step, step, *arrays)
        self.backend.map_spans(_fill_layer, -(-count // BLOCK), 60 * BLOCK, BLOCK // 2, 1, *arrays)
        return best, starts


@helper
def _find_best_start(
    low: int, high: int, end: int, gains: Pointer, sums: Pointer, weights: Pointer
) -> tuple[float, int]:
    total, weight = sums[end + 1], weights[end + 1]
    best_gain, start = -math.inf, low
    if high - low >= 8:
        candidates = load(LANE_INDICES, 0, 4) + low
        best_gains, starts = splat(best_gain, np.float64, 4), candidates
        while low + 3 <= high:
            segment_sums = total - load(sums, low, 4)
            values = load(gains, low, 4) + segment_sums * segment_sums / (weight - load(weights, low, 4))
            starts, best_gains = where(values > best_gains, candidates, starts), maximum(values, best_gains)
            candidates += 4
            low += 4
        best_gain = lane_max(best_gains)
        start = int(lane_min(where(best_gains == best_gain, starts, math.inf)))
    for t in range(low, high + 1):
        segment_sum = total - sums[t]
        value = gains[t] + segment_sum * segment_sum / (weight - weights[t])
        start = t if value > best_gain else start
        best_gain = value if value > best_gain else best_gain
    return best_gain, start


@kernel
def _fill_layer(
    first: int,
    last: int,
    step: int,
    min_step: int,
    gains: np.ndarray,
    sums: np.ndarray,
    weights: np.ndarray,
    best: np.ndarray,
    starts: np.ndarray,
) -> None:
    """Solve the ends at strides from `step` down to `min_step`, in blocks first:last of 2 * `step` ends."""
    count, size, start_of, out = len(gains), 2 * step, pointer(starts, 0), pointer(best, 0)
    for block in range(first, last):
        stride = step
        while stride >= min_step:
            for end in range(block * size + stride - 1, min(block * size + size, count), 2 * stride):
                low = start_of[end - stride] if end >= stride else 0
                high = min(start_of[end + stride], end) if end + stride < count else end
                out[end], start_of[end] = _find_best_start(
                    low, high, end, pointer(gains, 0), pointer(sums, 0), pointer(weights, 0)
                )
            stride //= 2
