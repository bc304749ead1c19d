"""Greedy k-means++ for many small problems on the CPU, one at a time, with one row in each lane."""

import numpy as np

from gpukmeans.kernels.cpu.simd.jit import LANES, as_readonly, empty_aligned, helper, kernel, round_up
from gpukmeans.kernels.cpu.simd.memory import Pointer, add_to, gather, load, pointer, stack_alloc, store
from gpukmeans.kernels.cpu.simd.tile import add_squared_difference, make_tile
from gpukmeans.kernels.cpu.simd.vector import convert, lane_sum, minimum, splat
from gpukmeans.kernels.portable import batch_seeding as portable

TILE_POINTS = 4  # candidates in a tile
MAX_TRIALS = 32
TRIAL_BUFFER_SIZE = MAX_TRIALS * LANES

_distance_tile = make_tile(add_squared_difference, LANES, TILE_POINTS)
_single_distance_tile = make_tile(add_squared_difference, LANES, 1)


class BatchSeedKernels(portable.BatchSeedKernels):
    def select_batch_seeds(self, X: np.ndarray, uniforms: np.ndarray, tie: float) -> np.ndarray:
        (count, k, trials), (_, n_rows, n_features) = uniforms.shape, X.shape
        seeds, padded = np.empty((count, k), np.int64), round_up(n_rows, LANES)
        offsets = np.arange(padded) % n_rows * n_features
        arguments = as_readonly(X), offsets, uniforms, tie, seeds

        def seed_problems(start: int, stop: int) -> None:
            panels = empty_aligned((padded, n_features), np.float64)
            points = np.zeros((round_up(trials, TILE_POINTS), n_features))
            closest, cumulative = empty_aligned((padded,), np.float64), np.empty(padded // LANES)
            _select_seeds(start, stop, *arguments, panels, points, closest, cumulative)

        self.backend.map_spans(seed_problems, count, n_rows * k * (trials + 2) * (n_features + 2) / 8)
        return seeds


@helper
def _copy_row(source: Pointer, target: Pointer, count: int) -> None:
    for t in range(count):
        target[t] = source[t]


@helper
def _draw_row(closest: Pointer, cumulative: np.ndarray, uniform: float) -> int:
    """Sample a row in proportion to `closest`. `cumulative` is its prefix sum at the end of each panel."""
    target, low, high = min(uniform * cumulative[-1], cumulative[-1] * (1 - 2.0**-53)), 0, len(cumulative) - 1
    while low < high and cumulative[-1] > 0:
        middle = (low + high) // 2
        low, high = (low, middle) if cumulative[middle] > target else (middle + 1, high)
    total, row = cumulative[low - 1] if low else 0.0, 0
    for i in range(low * LANES, (low + 1) * LANES):
        row = i if (closest[i] > 0) & (total <= target) else row
        total += closest[i]
    return row


@kernel
def _select_seeds(
    start: int,
    stop: int,
    X: np.ndarray,
    offsets: np.ndarray,
    uniforms: np.ndarray,
    tie: float,
    seeds: np.ndarray,
    panels: np.ndarray,
    points: np.ndarray,
    closest: np.ndarray,
    cumulative: np.ndarray,
) -> None:
    (_, n_rows, n_features), (_, k, trials) = X.shape, uniforms.shape
    candidates, costs = stack_alloc(np.int64, MAX_TRIALS), stack_alloc(np.float64, MAX_TRIALS)
    sums = stack_alloc(np.float64, TRIAL_BUFFER_SIZE)
    for p in range(start, stop):
        rows = pointer(X, p * n_rows * n_features)
        for i in range(0, n_rows, LANES):
            for t in range(n_features):
                column = gather(pointer(rows, t), pointer(offsets, i), LANES, 1)
                store(panels, i * n_features + t * LANES, convert(column, np.float64))
        for i in range(len(closest)):
            closest[i] = np.inf if i < n_rows else 0.0
        seeds[p, 0] = int(uniforms[p, 0, 0] * n_rows)
        for step in range(1, k):
            _copy_row(pointer(rows, seeds[p, step - 1] * n_features), pointer(points, 0), n_features)
            total = 0.0
            for i in range(0, n_rows, LANES):
                distances = _single_distance_tile(pointer(panels, i * n_features), points, 0, n_features)[0]
                updated = minimum(distances, load(closest, i, LANES))
                store(closest, i, updated)
                total += lane_sum(updated)
                cumulative[i // LANES] = total
            for trial in range(trials):
                candidates[trial] = _draw_row(pointer(closest, 0), cumulative, uniforms[p, step, trial])
                candidate = pointer(rows, candidates[trial] * n_features)
                _copy_row(candidate, pointer(points, trial * n_features), n_features)
            for trial in range(len(points)):
                store(sums, trial * LANES, splat(0, np.float64, LANES))
            for i in range(0, n_rows, LANES):
                for j in range(0, trials, TILE_POINTS):
                    tile = _distance_tile(pointer(panels, i * n_features), points, j, n_features)
                    for r in range(TILE_POINTS):
                        add_to(sums, (j + r) * LANES, minimum(tile[r], load(closest, i, LANES)))
            smallest, best = np.inf, 0
            for trial in range(trials):
                costs[trial] = lane_sum(load(sums, trial * LANES, LANES))
                smallest = min(smallest, costs[trial])
            while costs[best] > smallest * (1 + tie):
                best += 1
            seeds[p, step] = candidates[best]
