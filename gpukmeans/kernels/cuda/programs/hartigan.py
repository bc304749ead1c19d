# mypy: ignore-errors
"""Hartigan sweeps over 16-bit rows, with the portable kernel's bits.

A value is split into two signed bytes, held as float16, whose products the tensor cores add exactly. A row's
cells hold its high bytes and then its low bytes.
"""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets, load_columns
from gpukmeans.kernels.cuda.programs.sums import ROUNDER
from gpukmeans.kernels.portable import hartigan as portable

NO_CENTER = tl.constexpr(portable.NO_CENTER)
EXACT_COLUMNS = tl.constexpr(256)  # so many products of bytes stay under 2**23, where float32 is exact
NO_KEY = tl.constexpr(2**63 - 1)


@triton.jit
def _round_to_whole(values):
    return (values + ROUNDER) - ROUNDER


@triton.jit
def _store_bytes(cell_ptrs, values, mask, DEPTH: tl.constexpr):
    low = ((values + 128) & 255) - 128
    tl.store(cell_ptrs, ((values - low) >> 8).to(tl.float16), mask=mask)
    tl.store(cell_ptrs + DEPTH, low.to(tl.float16), mask=mask)


@triton.jit
def round_rows_kernel(
    x_ptr, origin_ptr, scale, bytes_ptr, norms_ptr, n_rows,
    N_FEATURES: tl.constexpr, DEPTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    rows = get_tile_offsets(tl.program_id(0), BLOCK_M)
    mask, norms = rows < n_rows, tl.zeros((BLOCK_M,), tl.int32)
    for first in range(0, DEPTH, BLOCK_D):
        columns = first + tl.arange(0, BLOCK_D)
        origin = tl.load(origin_ptr + columns, mask=columns < N_FEATURES, other=0)[None, :]
        shifted = load_columns(x_ptr + rows * N_FEATURES, mask, columns, N_FEATURES) - origin
        values = _round_to_whole(tl.where(mask[:, None], shifted, 0.0) * scale).to(tl.int32)
        _store_bytes(bytes_ptr + rows[:, None] * 2 * DEPTH + columns[None, :], values, mask[:, None], DEPTH)
        norms += tl.sum(values * values, axis=1)
    tl.store(norms_ptr + rows, norms, mask=mask)


@triton.jit
def apply_moves_kernel(
    start, stop, bytes_ptr, weights_ptr, labels_ptr, targets_ptr, sums_ptr,
    N_FEATURES: tl.constexpr, DEPTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    rows = start + get_tile_offsets(tl.program_id(0), BLOCK_M)
    old = tl.load(labels_ptr + rows, mask=rows < stop, other=0)
    new = tl.load(targets_ptr + rows, mask=rows < stop, other=0)
    is_moving = old != new
    if tl.max(is_moving.to(tl.int32), axis=0) != 0:
        weights = tl.load(weights_ptr + rows, mask=is_moving, other=0)[:, None]
        for first in range(0, N_FEATURES + 1, BLOCK_D):  # the last column is the weight
            columns = (first + tl.arange(0, BLOCK_D))[None, :]
            cell_ptrs, mask = (
                bytes_ptr + rows[:, None] * 2 * DEPTH + columns,
                is_moving[:, None] & (columns < N_FEATURES),
            )
            values = tl.load(cell_ptrs, mask=mask, other=0).to(tl.int32) * 256 + tl.load(
                cell_ptrs + DEPTH, mask=mask, other=0
            ).to(tl.int32)
            terms = tl.where(columns == N_FEATURES, 1, values) * weights
            tl.atomic_add(
                sums_ptr + new.to(tl.int64)[:, None] * (N_FEATURES + 1) + columns,
                terms,
                mask=terms != 0,
                sem="relaxed",
            )
            tl.atomic_add(
                sums_ptr + old.to(tl.int64)[:, None] * (N_FEATURES + 1) + columns,
                -terms,
                mask=terms != 0,
                sem="relaxed",
            )
        tl.debug_barrier()
        tl.store(labels_ptr + rows, new, mask=is_moving)


@triton.jit
def round_centers_kernel(
    centers_ptr, hartigan, sums_ptr, center_bytes_ptr, center_norms_ptr, joining_ptr, leaving_ptr, typical,
    N_FEATURES: tl.constexpr, DEPTH: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One program a center."""
    center = tl.program_id(0).to(tl.int64)
    total = tl.load(sums_ptr + center * (N_FEATURES + 1) + N_FEATURES).to(tl.float64)
    is_mean, squares = (hartigan != 0) & (total != 0), tl.zeros((BLOCK_D,), tl.int32)
    for first in range(0, DEPTH, BLOCK_D):
        columns = first + tl.arange(0, BLOCK_D)
        cell_ptrs, mask = centers_ptr + center * N_FEATURES + columns, columns < N_FEATURES
        if is_mean:
            sums = tl.load(sums_ptr + center * (N_FEATURES + 1) + columns, mask=mask, other=0)
            values = _round_to_whole(sums.to(tl.float64) * (1 / total)).to(tl.int32)
            tl.store(cell_ptrs, values.to(tl.int16), mask=mask)
        else:
            values = tl.load(cell_ptrs, mask=mask, other=0).to(tl.int32)
        _store_bytes(center_bytes_ptr + center * 2 * DEPTH + columns, values, columns < DEPTH, DEPTH)
        squares += values * values
    tl.store(center_norms_ptr + center, tl.sum(squares, axis=0))
    weight, step = tl.maximum(total, typical), tl.where(is_mean, typical, 0.0)
    tl.store(joining_ptr + center, (weight / (weight + step)).to(tl.float32))
    tl.store(leaving_ptr + center, (weight / tl.maximum(weight - step, weight * 0.5)).to(tl.float32))


@triton.jit
def measure_rows_kernel(
    start, stop, n_centers, bytes_ptr, norms_ptr, labels_ptr, own_ptr, keys_ptr,
    center_bytes_ptr, center_norms_ptr, joining_ptr,
    DEPTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One program a tile. A row's key becomes the bits of its best other score, then that cluster."""
    tile_count = tl.cdiv(n_centers, BLOCK_N)
    offsets = start + get_tile_offsets(tl.program_id(0) // tile_count, BLOCK_M)
    centers = tl.program_id(0) % tile_count * BLOCK_N + tl.arange(0, BLOCK_N)
    rows, points = tl.minimum(offsets, stop - 1), tl.minimum(centers, n_centers - 1).to(tl.int64)
    left_ptrs = bytes_ptr + rows[:, None] * 2 * DEPTH + tl.arange(0, BLOCK_D)[None, :]
    right_ptrs = center_bytes_ptr + points[None, :] * 2 * DEPTH + tl.arange(0, BLOCK_D)[:, None]
    squares = tl.load(norms_ptr + rows)[:, None] + tl.load(center_norms_ptr + points)[None, :]
    for start_column in range(0, DEPTH, EXACT_COLUMNS):
        high = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        middle, low = high, high
        for first in range(start_column, tl.minimum(start_column + EXACT_COLUMNS, DEPTH), BLOCK_D):
            left_high, left_low = tl.load(left_ptrs + first), tl.load(left_ptrs + first + DEPTH)
            right_high, right_low = tl.load(right_ptrs + first), tl.load(right_ptrs + first + DEPTH)
            high = tl.dot(left_high, right_high, high)
            middle = tl.dot(left_low, right_high, tl.dot(left_high, right_low, middle))
            low = tl.dot(left_low, right_low, low)
        squares -= (high.to(tl.int32) << 17) + (middle.to(tl.int32) << 9) + (low.to(tl.int32) << 1)
    distances = squares.to(tl.float32)
    is_own = tl.load(labels_ptr + rows)[:, None] == centers[None, :]
    own = tl.max(tl.where(is_own, distances, -1.0), axis=1)
    tl.store(own_ptr + rows, own, mask=(offsets < stop) & (own >= 0))
    scores = distances * tl.load(joining_ptr + points)[None, :]
    scores = tl.where(is_own | (centers >= n_centers)[None, :], float("inf"), scores)
    least = tl.min(scores, axis=1)
    others = tl.min(tl.where(scores == least[:, None], centers[None, :], n_centers), axis=1)
    keys = (least.to(tl.int32, bitcast=True).to(tl.int64) << 32) | others
    tl.atomic_min(keys_ptr + rows, keys, mask=offsets < stop, sem="relaxed")


@triton.jit
def choose_targets_kernel(
    start, stop, n_centers, hartigan, weights_ptr, labels_ptr, targets_ptr, own_ptr, keys_ptr, others_ptr,
    other_scores_ptr, joining_ptr, leaving_ptr, costs_ptr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """Also adds the rows' cost to that of sweep number `hartigan`, and resets their keys."""
    rows = start + get_tile_offsets(tl.program_id(0), BLOCK_M)
    mask = rows < stop
    keys, labels = (
        tl.load(keys_ptr + rows, mask=mask, other=0),
        tl.load(labels_ptr + rows, mask=mask, other=0),
    )
    others, other_scores = keys.to(tl.int32), (keys >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    own = tl.where(labels < n_centers, tl.load(own_ptr + rows, mask=mask, other=0), NO_CENTER)
    leaving = tl.load(leaving_ptr + labels, mask=labels < n_centers, other=1)
    factors = tl.where((others > labels).to(tl.int32) == hartigan % 2, leaving, tl.load(joining_ptr + others))
    costs = own.to(tl.int64) * tl.load(weights_ptr + rows, mask=mask, other=0)
    tl.atomic_add(costs_ptr + hartigan, tl.sum(costs, axis=0), sem="relaxed")
    tl.store(targets_ptr + rows, tl.where(other_scores < own * factors, others, labels), mask=mask)
    tl.store(others_ptr + rows, others, mask=mask)
    tl.store(other_scores_ptr + rows, other_scores, mask=mask)
    tl.debug_barrier()
    tl.store(keys_ptr + rows, NO_KEY, mask=mask)


@triton.jit
def summarize_clusters_kernel(
    statistics_ptr,
    n_centers,
    n_rows,
    weights_ptr,
    labels_ptr,
    own_ptr,
    others_ptr,
    other_scores_ptr,
    BLOCK_M: tl.constexpr,
):
    """Accumulate the (4, n_centers) `ClusterStatistics` from zeros; the last as NO_KEY minus its key."""
    rows = get_tile_offsets(tl.program_id(0), BLOCK_M)
    mask = rows < n_rows
    cell_ptrs = statistics_ptr + tl.load(labels_ptr + rows, mask=mask, other=0)
    weights = tl.load(weights_ptr + rows, mask=mask, other=0)
    own = tl.load(own_ptr + rows, mask=mask, other=0).to(tl.int64)
    other_scores = tl.load(other_scores_ptr + rows, mask=mask, other=0).to(tl.int64)
    keys = (other_scores << 32) | tl.load(others_ptr + rows, mask=mask, other=0)
    tl.atomic_add(cell_ptrs, weights, mask=mask, sem="relaxed")
    tl.atomic_add(cell_ptrs + n_centers, own * weights, mask=mask, sem="relaxed")
    tl.atomic_add(cell_ptrs + 2 * n_centers, (other_scores - own) * weights, mask=mask, sem="relaxed")
    tl.atomic_max(cell_ptrs + 3 * n_centers, keys ^ NO_KEY, mask=mask, sem="relaxed")
