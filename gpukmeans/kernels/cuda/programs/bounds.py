# mypy: ignore-errors
"""The centers' side of a filter pass: packing them, and choosing those that a partial pass must evaluate."""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets, load_columns
from gpukmeans.kernels.cuda.programs.filtering import (
    IS_PARTIAL,
    MOVED_COUNT,
    SHIFT_THRESHOLD,
    SHORT_COUNT,
    reserve_slots,
)
from gpukmeans.kernels.cuda.programs.quantization import PADDING_NORM, ROUND_UP, pack_rows

SAMPLE_SIZE = tl.constexpr(512)  # of rows and of centers, from which a pass's cost is predicted
THRESHOLD_COUNT = tl.constexpr(32)
MAX_PARTIAL_COST = tl.constexpr(0.8)  # as a fraction of a full pass, which also renews every bound


@triton.jit
def pack_centers_kernel(
    centers_ptr, halt_ptr, center_codes_ptr, center_half_norms_ptr, center_errors_ptr, n_centers,
    padded_count, transform_ptr, state_ptr, previous_ptr, shifts_ptr,
    N_FEATURES: tl.constexpr, DEPTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Also empties the ambiguous lists and, given `previous_ptr`, measures each center's scaled shift."""
    if tl.load(halt_ptr) != 0:
        return
    start = tl.program_id(0) * BLOCK_M
    offsets = start % padded_count + tl.arange(0, BLOCK_M)
    rows, mask = (start // padded_count).to(tl.int64) * n_centers + offsets, offsets < n_centers
    pack_rows(
        centers_ptr, transform_ptr, center_codes_ptr, center_half_norms_ptr, center_errors_ptr, state_ptr,
        rows, mask, get_tile_offsets(tl.program_id(0), BLOCK_M), N_FEATURES, DEPTH, BLOCK_D,
    )  # fmt: skip
    tl.store(state_ptr + SHORT_COUNT + tl.arange(0, 2), 0, mask=tl.program_id(0) == 0)
    if previous_ptr is not None:
        squares = tl.zeros((BLOCK_M, BLOCK_D), tl.float64)
        for first in range(0, N_FEATURES, BLOCK_D):
            columns = first + tl.arange(0, BLOCK_D)
            new = load_columns(centers_ptr + rows * N_FEATURES, mask, columns, N_FEATURES)
            steps = new - load_columns(previous_ptr + rows * N_FEATURES, mask, columns, N_FEATURES)
            squares += steps * steps
            tl.debug_barrier()  # the load and the store may give a cell to different threads
            cell_ptrs = previous_ptr + rows[:, None] * N_FEATURES + columns[None, :]
            tl.store(cell_ptrs, new, mask=mask[:, None] & (columns < N_FEATURES)[None, :])
        shifts = tl.sqrt(tl.sum(squares, axis=1)) * tl.load(transform_ptr + N_FEATURES)
        tl.store(shifts_ptr + rows, shifts.to(tl.float32) * ROUND_UP)
        tl.store(center_half_norms_ptr + padded_count + rows, PADDING_NORM)


@triton.jit
def select_moved_kernel(
    halt_ptr, center_codes_ptr, center_half_norms_ptr, n_centers, state_ptr, shifts_ptr, moved_ptr,
    upper_bounds_ptr, lower_bounds_ptr, max_rows, padded_count,
    DEPTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Choose the shift threshold of least predicted cost, and pack the centers beyond it after the others.

    A partial pass evaluates the centers that moved farther, and rescans about those rows whose bounds are
    closer together. Every program computes the same choice.
    """
    if tl.load(halt_ptr) != 0:
        return
    steps = tl.arange(0, SAMPLE_SIZE).to(tl.int64)
    shifts = tl.load(shifts_ptr + steps * n_centers // SAMPLE_SIZE)
    sample = steps * max_rows // SAMPLE_SIZE
    gaps = tl.load(lower_bounds_ptr + sample) - tl.load(upper_bounds_ptr + sample)
    index = tl.arange(0, THRESHOLD_COUNT)
    largest = tl.minimum(tl.max(shifts, axis=0), PADDING_NORM)
    thresholds = tl.where(index > 0, largest * tl.exp2(-0.5 * (index - 1)), 0.0)[:, None]
    costs = tl.sum((shifts[None, :] > thresholds).to(tl.int32) + (gaps[None, :] <= thresholds), axis=1)
    least = tl.min(costs, axis=0)
    if least < MAX_PARTIAL_COST * SAMPLE_SIZE:
        threshold = tl.min(tl.where(costs[:, None] == least, thresholds, PADDING_NORM))
        tl.store(state_ptr + SHIFT_THRESHOLD, threshold.to(tl.int32, bitcast=True))
        tl.store(state_ptr + IS_PARTIAL, 1)
        centers = get_tile_offsets(tl.program_id(0), BLOCK_M)
        mask = tl.load(shifts_ptr + centers) > threshold
        slots = reserve_slots(state_ptr + MOVED_COUNT, mask)
        tl.store(moved_ptr + slots, centers.to(tl.int32), mask=mask)
        targets = slots.to(tl.int64) + padded_count
        tl.store(center_half_norms_ptr + targets, tl.load(center_half_norms_ptr + centers), mask=mask)
        for first in range(0, DEPTH, BLOCK_D):
            columns = (first + tl.arange(0, BLOCK_D))[None, :]
            codes = tl.load(center_codes_ptr + centers[:, None] * DEPTH + columns)
            tl.store(center_codes_ptr + targets[:, None] * DEPTH + columns, codes, mask=mask[:, None])
