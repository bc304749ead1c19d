# mypy: ignore-errors
"""Each row's n nearest centers: a float16 filter, exact distances to the candidates, then selection."""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets, squared_distances
from gpukmeans.kernels.cuda.programs.manhattan import MAX_INT32, find_minimum
from gpukmeans.kernels.cuda.programs.quantization import (
    PADDING_NORM,
    compute_threshold,
    estimate_tile,
    load_error_model,
    load_first_codes,
)

TILE_CENTERS = tl.constexpr(128)  # the rows of every scratch table are `tile_count` times this long
SKIPPED_BITS = tl.constexpr(10)  # of float32 estimates, rounded up in the bound on the n-th smallest


@triton.jit
def write_estimates_kernel(
    codes_ptr, half_norms_ptr, center_codes_ptr, center_half_norms_ptr, estimates_ptr, tile_count,
    DEPTH: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    rows = get_tile_offsets(tl.program_id(0) // tile_count, BLOCK_M)
    centers = get_tile_offsets(tl.program_id(0) % tile_count, TILE_CENTERS)
    estimates = estimate_tile(
        codes_ptr, rows, load_first_codes(codes_ptr, rows, DEPTH, BLOCK_D), tl.load(half_norms_ptr + rows),
        center_codes_ptr, centers, tl.load(center_half_norms_ptr + centers), DEPTH, BLOCK_D,
    )  # fmt: skip
    tl.store(estimates_ptr + rows[:, None] * (tile_count * TILE_CENTERS) + centers[None, :], estimates)


@triton.jit
def _bound_nth_smallest(values, n):
    """For each row, a number that is not negative and that at least `n` values do not exceed."""
    keys = values.to(tl.int32, bitcast=True) >> SKIPPED_BITS
    bounds = tl.zeros((values.shape[0],), tl.int32)
    for step in range(31 - SKIPPED_BITS):
        trials = bounds + ((tl.full((), 1 << 30, tl.int32) >> SKIPPED_BITS) >> step)
        # In float32, because LLVM turns an integer sum into a population count through local memory.
        counts = tl.sum(tl.where(keys < trials[:, None], 1.0, 0.0), axis=1)
        bounds = tl.where(counts < n, trials, bounds)
    return ((bounds + 1) << SKIPPED_BITS).to(tl.float32, bitcast=True)


@triton.jit
def filter_candidates_kernel(
    half_norms_ptr, errors_ptr, maxima_ptr, estimates_ptr, candidates_ptr, counts_ptr, tile_count, n,
    DEPTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """List, in ascending order, the centers that may be among a row's `n` nearest. BLOCK_N is at least `n`.

    The minima of the BLOCK_N residue classes of centers are estimates of distinct centers, so the n-th
    smallest of them is at least the n-th smallest estimate.
    """
    rows, stride = get_tile_offsets(tl.program_id(0), BLOCK_M), tile_count * TILE_CENTERS
    row_offsets = rows[:, None] * stride
    minima = tl.full((BLOCK_M, BLOCK_N), PADDING_NORM, tl.float32)
    for first in range(0, stride, BLOCK_N):
        centers = first + tl.arange(0, BLOCK_N)[None, :]
        estimates = tl.load(estimates_ptr + row_offsets + centers, mask=centers < stride, other=PADDING_NORM)
        minima = tl.minimum(minima, estimates)
    model = load_error_model(tl.load(half_norms_ptr + rows), tl.load(errors_ptr + rows), maxima_ptr, DEPTH)
    thresholds = compute_threshold(_bound_nth_smallest(minima, n), model)
    counts = tl.zeros((BLOCK_M,), tl.int32)
    for first in range(0, stride, BLOCK_N):
        centers = first + tl.arange(0, BLOCK_N)[None, :]
        estimates = tl.load(estimates_ptr + row_offsets + centers, mask=centers < stride, other=PADDING_NORM)
        is_candidate = estimates <= thresholds[:, None]
        positions = counts[:, None] + tl.cumsum(is_candidate.to(tl.int32), axis=1) - 1
        tl.store(candidates_ptr + row_offsets + positions, centers, mask=is_candidate)
        counts += tl.sum(is_candidate.to(tl.int32), axis=1)
    tl.store(counts_ptr + rows, counts)


@triton.jit
def measure_candidates_kernel(
    x_ptr, n_rows, centers_ptr, candidates_ptr, counts_ptr, distances_ptr, stride,
    N_FEATURES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Exact squared distances to the candidates, one pair per thread."""
    pairs = get_tile_offsets(tl.program_id(0), BLOCK_M * BLOCK_N)
    rows = pairs // BLOCK_N
    counts = tl.load(counts_ptr + rows, mask=rows < n_rows, other=0)
    for first in range(0, tl.max(counts, axis=0), BLOCK_N):
        positions = first + pairs % BLOCK_N
        mask, offsets = positions < counts, rows * stride + positions
        centers = tl.load(candidates_ptr + offsets, mask=mask, other=0).to(tl.int64)
        row_ptrs, center_ptrs = x_ptr + rows * N_FEATURES, centers_ptr + centers * N_FEATURES
        tl.store(
            distances_ptr + offsets, squared_distances(row_ptrs, center_ptrs, mask, N_FEATURES), mask=mask
        )


@triton.jit
def select_nearest_kernel(
    table_ptr, candidates_ptr, counts_ptr, indices_ptr, distances_ptr, n_rows, stride, n,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The `n` least (distance, position) pairs of each row, in order.

    With no `candidates_ptr` and `counts_ptr`, a row has `stride` distances and positions are indices.
    """
    rows = get_tile_offsets(tl.program_id(0), BLOCK_M)
    mask = rows < n_rows
    counts = tl.where(mask, stride, 0) if counts_ptr is None else tl.load(counts_ptr + rows, mask, 0)
    max_count = tl.max(counts, axis=0)
    previous, previous_positions = tl.full((BLOCK_M,), -1.0, tl.float64), tl.zeros((BLOCK_M,), tl.int32)
    for rank in range(n):
        minima = tl.full((BLOCK_M, BLOCK_N), float("inf"), tl.float64)
        argmins = tl.full((BLOCK_M, BLOCK_N), MAX_INT32, tl.int32)
        for first in range(0, max_count, BLOCK_N):
            positions = first + tl.arange(0, BLOCK_N)[None, :]
            values = tl.load(
                table_ptr + rows[:, None] * stride + positions, positions < counts[:, None], -1.0
            )
            is_later_tie = (values == previous[:, None]) & (positions > previous_positions[:, None])
            is_unselected = (values >= 0) & ((values > previous[:, None]) | is_later_tie)
            is_less = is_unselected & ((values < minima) | (argmins == MAX_INT32))
            minima, argmins = tl.where(is_less, values, minima), tl.where(is_less, positions, argmins)
        previous, previous_positions = find_minimum(minima, argmins, 1)
        indices = previous_positions
        if candidates_ptr is not None:
            indices = tl.load(candidates_ptr + rows * stride + indices, mask=indices < counts, other=0)
        tl.store(indices_ptr + rows * n + rank, indices, mask=mask)
        tl.store(distances_ptr + rows * n + rank, previous, mask=mask)
