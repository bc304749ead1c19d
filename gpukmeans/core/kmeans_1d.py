"""The best k-means clustering of one column, by dynamic programming over its sorted values."""

import math
from itertools import pairwise

import numpy as np

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.data.source import Block
from gpukmeans.kernels.portable.kmeans_1d import KMeans1DKernels

MAX_TABLE_COUNT = 8  # back-pointer tables; the splits between stored layers are solved recursively
MIN_WEIGHT_FRACTION = 2.0**-50  # of the total weight: a smaller weight would be lost in a prefix sum
MAX_CANCELLATION = 1e4  # total sum of squares / inertia; above it, gaps are compressed


def find_optimal_centers(block: Block, k: int, dtype: np.dtype) -> Array:
    """The k centers of minimum inertia for one column, in ascending order.

    With fewer than k distinct values of positive weight, the highest is repeated.
    """
    values, weights = _merge_duplicates(to_numpy(block.X)[:, 0], block.weights)
    if len(values) <= k:
        centers = np.pad(values, (0, k - len(values)), mode="edge")
    else:
        kernels = block.backend.on_host().get(KMeans1DKernels)
        centers = _compute_means(values, weights, _find_starts(kernels, values, weights, k))
    return block.backend.asarray(centers[:, None], dtype)


def _merge_duplicates(column: np.ndarray, weights: Array | None) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct values of positive weight, and their weights, scaled to at most 1."""
    totals: np.ndarray
    if weights is None:
        values, totals = np.unique(column, return_counts=True)
    else:
        values, inverse = np.unique(column, return_inverse=True)
        totals = np.bincount(inverse, to_numpy(weights))
        values, totals = values[totals > 0], totals[totals > 0]
    return values.astype(np.float64, copy=False), totals * _compute_unit_scale(float(totals.max()))


def _compute_unit_scale(max_magnitude: float) -> float:
    """The power of two that brings `max_magnitude` just under 1. Scaling by it is exact."""
    return 2.0 ** -max(math.frexp(max_magnitude)[1], -1000)


def _compute_means(values: np.ndarray, weights: np.ndarray, starts: np.ndarray) -> np.ndarray:
    offsets = _subtract_per_segment(values, values[starts], starts)
    offsets *= weights
    return values[starts] + np.add.reduceat(offsets, starts) / np.add.reduceat(weights, starts)


def _compute_inertia(values: np.ndarray, weights: np.ndarray, starts: np.ndarray) -> float:
    errors = _subtract_per_segment(values, _compute_means(values, weights, starts), starts)
    return float(np.einsum("i,i,i", errors, errors, weights))


def _subtract_per_segment(values: np.ndarray, offsets: np.ndarray, starts: np.ndarray) -> np.ndarray:
    repeated = np.repeat(offsets, np.diff(starts, append=len(values)))
    return np.subtract(values, repeated, out=repeated)


def _find_starts(kernels: KMeans1DKernels, values: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    """The start index of each of the k optimal segments.

    Prefix sums lose precision when groups lie very far apart. No optimal segment spans a gap whose endpoints
    alone cost more than a known clustering, so such gaps are compressed and the problem is solved again.
    """
    one_segment = np.zeros(1, np.intp)
    while True:
        values = values * _compute_unit_scale(max(-values[0], values[-1]))
        starts = np.array(_solve_starts(kernels, values, weights, k))
        inertia = _compute_inertia(values, weights, starts)
        if (values[-1] - values[0]) ** 2 / 4 * weights.sum() <= MAX_CANCELLATION * inertia:
            return starts  # this upper bound on the total sum of squares is small enough
        total_inertia = _compute_inertia(values, weights, one_segment)
        with np.errstate(over="ignore"):
            max_gaps = 2 * np.sqrt(inertia / weights[:-1] + inertia / weights[1:])
        values = np.cumulative_sum(np.minimum(np.diff(values), max_gaps), include_initial=True)
        if not 0 < _compute_inertia(values, weights, one_segment) < total_inertia / 16:
            return starts


def _solve_starts(kernels: KMeans1DKernels, values: np.ndarray, weights: np.ndarray, k: int) -> list[int]:
    if k == 1:
        return [0]
    splits = _find_splits(kernels, values, weights, k)
    return [
        low + start
        for (low, first_segment), (high, end_segment) in pairwise(splits)
        for start in _solve_starts(kernels, values[low:high], weights[low:high], end_segment - first_segment)
    ]


def _find_splits(
    kernels: KMeans1DKernels, values: np.ndarray, weights: np.ndarray, k: int
) -> list[tuple[int, int]]:
    """Both ends and evenly spaced splits of the optimum, each as (value index, segment index)."""
    weights = np.maximum(weights, MIN_WEIGHT_FRACTION * weights.sum())
    weight_sums = np.cumulative_sum(weights, include_initial=True)
    median = values[np.searchsorted(weight_sums, weight_sums[-1] / 2) - 1]
    sums = np.cumulative_sum((values - median) * weights, include_initial=True)
    # With r segments, entry i covers the first r + i values, so that no segment is empty.
    entry_count, stride = len(values) - k + 1, -(-k // MAX_TABLE_COUNT)
    gains = sums[1 : entry_count + 1] ** 2 / weight_sums[1 : entry_count + 1]
    tables: dict[int, np.ndarray] = {}  # from an entry in a later layer, back to its entry in this one
    for segment_count in range(1, k - 1):
        gains, pointers = kernels.extend_segments(gains, sums[segment_count:], weight_sums[segment_count:])
        if segment_count >= stride:
            layer = segment_count - segment_count % stride
            tables[layer] = pointers if segment_count == layer else tables[layer][pointers]
    last_gains = (sums[-1] - sums[k - 1 : -1]) ** 2 / (weight_sums[-1] - weight_sums[k - 1 : -1])
    entry = int(np.argmax(gains + last_gains))
    splits = [(len(values), k), (k - 1 + entry, k - 1)]
    for segment_count, table in reversed(tables.items()):
        entry = int(table[entry])
        splits.append((segment_count + entry, segment_count))
    return [(0, 0), *reversed(splits)]
