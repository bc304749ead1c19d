"""Lloyd's algorithm for many small problems on the CPU: each one converges while it is in the cache.

A float32 filter works on rows that are shifted by the problem's first row and scaled to below 2. If no row is
farther than R from that origin, a float32 distance d is within 2uR + (n_features / 2 + 3)ud of the true one,
where u = 2**-24. Rows whose two nearest centers differ by less than that are rechecked exactly.
"""

import math
from typing import NamedTuple

import numpy as np

from gpukmeans.kernels.cpu.simd.exact import EXACT_LANES, compute_exact_distance, compute_exact_distances
from gpukmeans.kernels.cpu.simd.fixed_point import accumulate_row, combine_limbs
from gpukmeans.kernels.cpu.simd.jit import LANES, as_readonly, empty_aligned, helper, kernel, round_up
from gpukmeans.kernels.cpu.simd.memory import (
    Pointer,
    gather,
    load,
    load_partial,
    pointer,
    stack_alloc,
    store,
    trailing_zeros,
)
from gpukmeans.kernels.cpu.simd.tile import add_squared_difference, make_tile
from gpukmeans.kernels.cpu.simd.vector import (
    absolute,
    convert,
    fma,
    lane_max,
    lane_sum,
    mask_bits,
    maximum,
    minimum,
    splat,
    sqrt,
    where,
)
from gpukmeans.kernels.fixed_point import FINEST_EXPONENT, MagnitudeRange
from gpukmeans.kernels.portable import batch as portable
from gpukmeans.kernels.portable.batch import MIN_RELATIVE_SHIFT

PANEL, TILE_POINTS = 2 * LANES, 4  # the rows and centers of a tile
ROUNDOFF = 2.0**-24
UNDERFLOW = 2.0**-60  # above the error of a distance from float32 underflow
MIN_EXPONENT = -400  # smaller values are not scaled up further, or the exact recheck could underflow first
TYPICAL_STEPS = 20

_distance_tile = make_tile(add_squared_difference, PANEL, TILE_POINTS)


class BatchScratch(NamedTuple):
    """For one problem at a time. Rows are padded to whole panels with row 0, and points with infinity."""

    offsets: np.ndarray  # the index of each row's first element
    panels: np.ndarray  # (rows, n_features) float32 rows, transposed within each panel
    points: np.ndarray  # (k, n_features) float32 centers
    labels: np.ndarray  # (rows,)
    units: np.ndarray  # (limb_count,) the problem's fixed-point format
    sums: np.ndarray  # (k, limb_count, n_features)
    sizes: np.ndarray  # (k,)
    changed: np.ndarray  # (k,) whether a cluster's rows have changed since its center was updated
    means: np.ndarray  # (k, n_features) in the dtype of the centers


class BatchKernels(portable.BatchKernels):
    def iterate_until_converged(
        self, X: np.ndarray, centers: np.ndarray, steps: np.ndarray, tol: float, value_range: MagnitudeRange
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        (count, n_rows, n_features), k = X.shape, centers.shape[1]
        new_centers = np.array(centers, np.float64, order="C")
        labels, costs = np.empty((count, n_rows), np.int32), np.empty((count, n_rows))
        units, max_exponent = (
            np.array(self._get_format(X, centers, value_range).units),
            math.frexp(value_range.largest)[1],
        )
        offsets = np.pad(np.arange(n_rows) * n_features, (0, -n_rows % PANEL))
        arguments = as_readonly(X), new_centers, steps, float(tol), units, max_exponent, labels, costs

        def solve_problems(start: int, stop: int) -> None:
            scratch = BatchScratch(
                offsets,
                empty_aligned((len(offsets), n_features), np.float32),
                np.full((round_up(k, TILE_POINTS), n_features), np.inf, np.float32),
                empty_aligned(offsets.shape, np.int32),
                np.empty_like(units),
                empty_aligned((k, len(units), n_features), np.int64),
                np.empty(k, np.int64),
                np.empty(k, np.uint8),
                np.empty((k, n_features), centers.dtype),
            )
            _run_lloyd(start, stop, *arguments, scratch)

        passes = 4 + min(int(steps.max()), TYPICAL_STEPS)
        self.backend.map_spans(solve_problems, count, passes * n_rows * (k + 4) * (n_features + 3) / PANEL)
        return new_centers.astype(centers.dtype, copy=False), labels, costs.sum(axis=1)


@helper
def _find_max_abs(values: Pointer, count: int) -> float:
    max_abs = splat(0, np.float64, LANES)
    for i in range(0, count, LANES):
        max_abs = maximum(max_abs, absolute(convert(load_partial(values, i, count - i, LANES), np.float64)))
    return lane_max(max_abs)


@helper
def _pack_rows(
    rows: Pointer, n_rows: int, n_features: int, scale: float, scratch: BatchScratch
) -> tuple[float, float]:
    """Fill the panels. Returns the mean column variance, and an upper bound on the packed rows' norms."""
    centered_squares = squared_radius = 0.0
    for t in range(n_features):
        sums = squares = max_abs = splat(0, np.float64, LANES)
        for i in range(0, len(scratch.offsets), LANES):
            column = convert(gather(pointer(rows, t), pointer(scratch.offsets, i), LANES, 1), np.float64)
            column -= rows[t]
            sums, squares = sums + column, fma(column, column, squares)
            max_abs = maximum(max_abs, absolute(column))
            index = (i & -PANEL) * n_features + t * PANEL + (i & LANES)
            store(scratch.panels, index, convert(column * scale, np.float32))
        centered_squares += lane_sum(squares) - lane_sum(sums) * (lane_sum(sums) / n_rows)
        squared_radius += (lane_max(max_abs) * scale) * (lane_max(max_abs) * scale)
    return centered_squares / (n_rows * n_features), math.sqrt(squared_radius)


@helper
def _assign_rows(rows: Pointer, n_rows: int, centers: Pointer, min_gap: float, scratch: BatchScratch) -> None:
    """Update the labels, sums and sizes in `scratch`."""
    (k, limb_count, n_features), new_labels = scratch.sums.shape, stack_alloc(np.int32, PANEL)
    labels, sizes = pointer(scratch.labels, 0), pointer(scratch.sizes, 0)
    changed = pointer(scratch.changed, 0)
    for first in range(0, n_rows, PANEL):
        smallest = second = splat(np.inf, np.float32, PANEL)
        best, valid_lanes = splat(0, np.int32, PANEL), (1 << min(PANEL, n_rows - first)) - 1
        for j in range(0, k, TILE_POINTS):
            tile = _distance_tile(pointer(scratch.panels, first * n_features), scratch.points, j, n_features)
            for r in range(TILE_POINTS):
                second = minimum(maximum(tile[r], smallest), second)
                best = where(tile[r] < smallest, j + r, best)
                smallest = minimum(tile[r], smallest)
        store(new_labels, 0, best)
        gaps = sqrt(second) * (1 - (n_features + 16) * ROUNDOFF) - sqrt(smallest)
        ambiguous = valid_lanes & ~mask_bits(gaps > min_gap)
        pending = ambiguous | valid_lanes & mask_bits(best != load(labels, first, PANEL))
        while pending:
            lane = trailing_zeros(pending)
            pending &= pending - 1
            row, old, new = pointer(rows, (first + lane) * n_features), labels[first + lane], new_labels[lane]
            if ambiguous >> lane & 1:
                nearest = np.inf
                for j in range(k):
                    distance = compute_exact_distance(row, pointer(centers, j * n_features), n_features)
                    if distance < nearest:
                        nearest, new = distance, j
            labels[first + lane] = new
            for is_removal in range(0 if old == new else 1 + (old >= 0)):
                label, weight = (old, -1) if is_removal else (new, 1)
                sums = pointer(scratch.sums, label * limb_count * n_features)
                accumulate_row(
                    row, np.float64(weight), pointer(scratch.units, 0), limb_count, n_features, sums
                )
                sizes[label] += weight
                changed[label] = True


@helper
def _compute_means(centers: Pointer, scratch: BatchScratch) -> float:
    """Compute the changed clusters' means. Returns their total squared shift, or NaN if one is empty."""
    (k, limb_count, n_features), units, shift = scratch.sums.shape, pointer(scratch.units, 0), 0.0
    for j in range(k):
        size, mean = scratch.sizes[j], pointer(scratch.means, j * n_features)
        for t in range(n_features if scratch.changed[j] else 0):
            limbs = pointer(scratch.sums, j * limb_count * n_features + t)
            mean[t] = combine_limbs(limbs, n_features, units, limb_count) / size
            difference = np.float64(mean[t]) - centers[j * n_features + t]
            shift += difference * difference
        scratch.changed[j] = False
    return shift


@kernel
def _run_lloyd(
    start: int,
    stop: int,
    X: np.ndarray,
    all_centers: np.ndarray,
    steps: np.ndarray,
    tol: float,
    units: np.ndarray,
    max_exponent: int,
    labels: np.ndarray,
    costs: np.ndarray,
    scratch: BatchScratch,
) -> None:
    (_, n_rows, n_features), k = X.shape, all_centers.shape[1]
    center_offsets = stack_alloc(np.int64, EXACT_LANES)
    points, means = pointer(scratch.points, 0), pointer(scratch.means, 0)
    row_labels = pointer(scratch.labels, 0)
    for p in range(start, stop):
        rows, centers = pointer(X, p * n_rows * n_features), pointer(all_centers, p * k * n_features)
        largest = _find_max_abs(rows, n_rows * n_features)
        exponent = math.frexp(largest)[1]
        scale = math.ldexp(1.0, -max(exponent, MIN_EXPONENT))
        variance, radius = _pack_rows(rows, n_rows, n_features, scale, scratch)
        for limb in range(len(units)):
            scratch.units[limb] = max(math.ldexp(units[limb], exponent - max_exponent), 2.0**FINEST_EXPONENT)
        for i in range(n_rows):
            row_labels[i] = -1
        for i in range(scratch.sums.size):
            pointer(scratch.sums, 0)[i] = 0
        for j in range(k):
            scratch.sizes[j], scratch.changed[j] = 0, True
        while True:
            for j in range(0, k * n_features, n_features):
                for t in range(n_features):
                    points[j + t] = (np.float64(centers[j + t]) - rows[t]) * scale
            _assign_rows(rows, n_rows, centers, 5 * ROUNDOFF * radius + UNDERFLOW, scratch)
            if steps[p] == 0:
                break
            shift = _compute_means(centers, scratch)
            if not (
                shift == 0
                or shift > k * n_features * (MIN_RELATIVE_SHIFT * largest) * (MIN_RELATIVE_SHIFT * largest)
            ):
                break
            for i in range(k * n_features):
                centers[i] = means[i]
            steps[p] = 0 if shift <= tol * variance else steps[p] - 1
            if shift == 0:
                break
        for i in range(0, n_rows & -EXACT_LANES, EXACT_LANES):
            store(center_offsets, 0, convert(load(row_labels, i, EXACT_LANES), np.int64) * n_features)
            distances = compute_exact_distances(
                rows, pointer(scratch.offsets, i), centers, center_offsets, n_features
            )
            store(costs, p * n_rows + i, distances)
        for i in range(n_rows & -EXACT_LANES, n_rows):
            center = pointer(centers, row_labels[i] * n_features)
            costs[p, i] = compute_exact_distance(pointer(rows, i * n_features), center, n_features)
        for i in range(n_rows):
            pointer(labels, p * n_rows)[i] = row_labels[i]
