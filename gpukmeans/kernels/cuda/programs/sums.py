# mypy: ignore-errors
"""Exact sums by cluster. Integer atomics commute, so the order in which programs run cannot change a bit."""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets, load_columns, to_float64

ROUNDER = tl.constexpr(1.5 * 2.0**52)  # adding it rounds to a whole number, which lands in the low bits
ROUNDER_BITS = tl.constexpr(0x4338000000000000)
INFINITY_BITS = tl.constexpr(0x7FF0000000000000)


@triton.jit
def extent_kernel(values_ptr, extents_ptr, count, BLOCK: tl.constexpr):
    """Each program's largest and least non-zero magnitude. As bits, NaN is above infinity."""
    largest, smallest = tl.zeros((BLOCK,), tl.int64), tl.full((BLOCK,), INFINITY_BITS, tl.int64)
    program = tl.program_id(0)
    for first in range(program.to(tl.int64) * BLOCK, count, tl.num_programs(0) * BLOCK):
        offsets = tl.arange(0, BLOCK).to(tl.int64) + first
        bits = to_float64(tl.load(values_ptr + offsets, mask=offsets < count, other=0)).to(
            tl.int64, bitcast=True
        )
        bits &= 2**63 - 1
        largest = tl.maximum(largest, bits)
        smallest = tl.minimum(smallest, tl.where(bits != 0, bits, smallest))
    tl.store(extents_ptr + 2 * program, tl.max(largest, axis=0))
    tl.store(extents_ptr + 2 * program + 1, tl.min(smallest, axis=0))


@triton.jit
def _transfer(values, target_ptrs, source_ptrs, has_source, units_ptr, limb_count, STRIDE: tl.constexpr):
    """Add the limbs of `values` at the target; subtract them at the source. A unit precedes its inverse."""
    for limb in range(limb_count):
        shifted = values * tl.load(units_ptr + 2 * limb + 1) + ROUNDER
        values -= (shifted - ROUNDER) * tl.load(units_ptr + 2 * limb)
        multiples = shifted.to(tl.int64, bitcast=True) - ROUNDER_BITS
        tl.atomic_add(target_ptrs + limb * STRIDE, multiples, mask=multiples != 0, sem="relaxed")
        tl.atomic_add(
            source_ptrs + limb * STRIDE, -multiples, mask=(multiples != 0) & has_source, sem="relaxed"
        )


@triton.jit
def move_kernel(
    x_ptr, weights_ptr, counted_ptr, labels_ptr, halt_ptr, moved_ptr, value_sums_ptr, weight_sums_ptr,
    value_units_ptr, weight_units_ptr, n_rows, value_limbs, weight_limbs, copy_count, copy_stride,
    N_FEATURES: tl.constexpr, BLOCK_M: tl.constexpr, BATCH: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Move the rows whose label is not the counted one (-1 for none), which is brought up to date.

    A program lists its moved rows in its own range of `moved_ptr`, and then reads only those.
    """
    start = tl.program_id(0).to(tl.int64) * BLOCK_M
    offsets = start + tl.arange(0, BLOCK_M)
    current = tl.load(labels_ptr + offsets, mask=offsets < n_rows, other=0)
    changes = (current != tl.load(counted_ptr + offsets, mask=offsets < n_rows, other=0)).to(tl.int32)
    count = tl.sum(changes, axis=0)
    if (count > 0) & (tl.load(halt_ptr) == 0):
        tl.store(moved_ptr + start + tl.cumsum(changes, axis=0) - 1, tl.arange(0, BLOCK_M), mask=changes != 0)
        tl.debug_barrier()
        copy = (tl.program_id(0) % copy_count) * copy_stride
        for first in range(0, count, BATCH):
            listed = first + tl.arange(0, BATCH)
            mask = listed < count
            rows = start + tl.load(moved_ptr + start + listed, mask=mask, other=0)
            old, new = tl.load(counted_ptr + rows).to(tl.int64), tl.load(labels_ptr + rows).to(tl.int64)
            weights = mask.to(tl.float64)
            if weights_ptr is not None:
                weights = tl.load(weights_ptr + rows, mask=mask, other=0).to(tl.float64)
            totals_ptr = weight_sums_ptr + copy
            _transfer(
                weights, totals_ptr + new * weight_limbs, totals_ptr + old * weight_limbs, old >= 0,
                weight_units_ptr, weight_limbs, 1,
            )  # fmt: skip
            for column in range(0, N_FEATURES, BLOCK_D):
                columns = column + tl.arange(0, BLOCK_D)
                values = load_columns(x_ptr + rows * N_FEATURES, mask, columns, N_FEATURES) * weights[:, None]
                cell_ptrs = value_sums_ptr + copy + columns[None, :]
                stride = value_limbs * N_FEATURES
                _transfer(
                    values, cell_ptrs + new[:, None] * stride, cell_ptrs + old[:, None] * stride,
                    (old >= 0)[:, None], value_units_ptr, value_limbs, N_FEATURES,
                )  # fmt: skip
        tl.debug_barrier()
        tl.store(counted_ptr + offsets, current, mask=changes != 0)


@triton.jit
def fold_kernel(
    copies_ptr, value_sums_ptr, weight_sums_ptr, value_count, size, COPIES: tl.constexpr, BLOCK: tl.constexpr
):
    """Add the (COPIES, size) copies, values first and then weights, to the sums, and clear them."""
    offsets = get_tile_offsets(tl.program_id(0), BLOCK)
    cell_ptrs = copies_ptr + tl.arange(0, COPIES)[:, None] * size + offsets[None, :]
    totals = tl.sum(tl.load(cell_ptrs, mask=(offsets < size)[None, :], other=0), axis=0)
    tl.debug_barrier()
    tl.store(cell_ptrs, 0, mask=(offsets < size)[None, :])
    tl.atomic_add(value_sums_ptr + offsets, totals, mask=offsets < value_count, sem="relaxed")
    is_weight = (offsets >= value_count) & (offsets < size)
    tl.atomic_add(weight_sums_ptr + offsets - value_count, totals, mask=is_weight, sem="relaxed")


@triton.jit
def _round_limbs(cell_ptrs, mask, units_ptr, limb_count, STRIDE: tl.constexpr):
    """Integer limbs as float64 values, finest limb first."""
    total = tl.zeros(mask.shape, tl.float64)
    for done in range(limb_count):
        limb = limb_count - 1 - done
        multiples = tl.load(cell_ptrs + limb * STRIDE, mask=mask, other=0)
        total += multiples.to(tl.float64) * tl.load(units_ptr + 2 * limb)
    return total


@triton.jit
def update_kernel(
    value_sums_ptr, weight_sums_ptr, centers_ptr, origin_ptr, new_centers_ptr, statistics_ptr, n_centers,
    value_units_ptr, weight_units_ptr, value_limbs, weight_limbs,
    N_FEATURES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """The means, and the (3, n_centers) `weights`, `shifts` and `between_sum_of_squares` of `Update`."""
    rows = get_tile_offsets(tl.program_id(0), BLOCK_M)
    row_mask = rows < n_centers
    weights = _round_limbs(weight_sums_ptr + rows * weight_limbs, row_mask, weight_units_ptr, weight_limbs, 1)
    shifts, between_sum_of_squares = (
        tl.zeros((BLOCK_M, BLOCK_D), tl.float64),
        tl.zeros((BLOCK_M, BLOCK_D), tl.float64),
    )
    for column in range(0, N_FEATURES, BLOCK_D):
        columns = column + tl.arange(0, BLOCK_D)
        mask = row_mask[:, None] & (columns < N_FEATURES)[None, :]
        cell_ptrs = value_sums_ptr + rows[:, None] * value_limbs * N_FEATURES + columns[None, :]
        old = load_columns(centers_ptr + rows * N_FEATURES, row_mask, columns, N_FEATURES)
        sums = _round_limbs(cell_ptrs, mask, value_units_ptr, value_limbs, N_FEATURES)
        means = tl.where((weights > 0)[:, None], sums / tl.where(weights > 0, weights, 1.0)[:, None], old)
        new = means.to(new_centers_ptr.dtype.element_ty)
        tl.store(new_centers_ptr + rows[:, None] * N_FEATURES + columns[None, :], new, mask=mask)
        step = new.to(tl.float64) - old
        outward = means - tl.load(origin_ptr + columns, mask=columns < N_FEATURES, other=0)[None, :]
        shifts += step * step
        between_sum_of_squares += outward * outward - (means - old) * (means - old)
    tl.store(statistics_ptr + rows, weights, mask=row_mask)
    tl.store(statistics_ptr + n_centers + rows, tl.sum(shifts, axis=1), mask=row_mask)
    tl.store(
        statistics_ptr + 2 * n_centers + rows, weights * tl.sum(between_sum_of_squares, axis=1), mask=row_mask
    )


@triton.jit
def log_update_kernel(
    weights_ptr, shifts_ptr, between_sum_of_squares_ptr, index, log_ptr, halt_ptr, n_centers,
    min_shift, max_between_sum_of_squares, min_first_weight, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write entry `index` of the log, and set the halt flag if the host must decide the next update.

    The log is twice its length plus the flag, then each entry's total shift, total explained, and weights.
    """
    if tl.load(halt_ptr) != 0:
        return
    entry_ptr = log_ptr + 1 + index.to(tl.int64) * (n_centers + 2)
    shifts, between_sum_of_squares = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    is_empty = tl.zeros((BLOCK,), tl.int1)
    for first in range(0, n_centers, BLOCK):
        centers = first + tl.arange(0, BLOCK)
        mask = centers < n_centers
        weights = tl.load(weights_ptr + centers, mask=mask, other=float("inf"))
        tl.store(entry_ptr + 2 + centers, weights, mask=mask)
        is_empty |= weights <= tl.where(centers == 0, min_first_weight, 0.0)
        shifts += tl.load(shifts_ptr + centers, mask=mask, other=0)
        between_sum_of_squares += tl.load(between_sum_of_squares_ptr + centers, mask=mask, other=0)
    shift, total_explained = tl.sum(shifts, axis=0), tl.sum(between_sum_of_squares, axis=0)
    tl.store(entry_ptr, shift)
    tl.store(entry_ptr + 1, total_explained)
    is_continued = (shift > min_shift) & (total_explained < max_between_sum_of_squares)
    halts = tl.max((is_empty | ~is_continued).to(tl.int32), axis=0)
    tl.store(halt_ptr, halts)
    tl.store(log_ptr, 2 * (index + 1) + halts)
