# mypy: ignore-errors
"""The tensor-core filter, which labels most rows and lists the candidate centers of the others.

A tile's columns are viewed as (class, lane, parity), where a lane is what one thread holds. Each lane keeps
the minimum of each class over all tiles, and its three smallest group minima, a group being one (tile,
parity). A center under a threshold is in a class and a group that are under it, so no score needs an index,
and no thread talks to another inside the loop.
"""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets
from gpukmeans.kernels.cuda.programs.quantization import (
    ROUND_UP,
    bound_distance_above,
    bound_distance_below,
    compute_threshold,
    estimate_tile,
    load_error_model,
    load_first_codes,
)

MAX_KEY = tl.constexpr(2**31 - 1)
MAX_SHORT_COUNT = tl.constexpr(4)  # candidates of a row on the short list

# Cells of the int32 state. The first two are the maxima of `pack_rows`. The recheck reads the last two, and
# clears the others.
MOVED_COUNT, RESCAN_COUNT, SHIFT_THRESHOLD, IS_PARTIAL = (tl.constexpr(index) for index in (2, 3, 4, 5))
SHORT_COUNT, LONG_COUNT, STATE_SIZE = (tl.constexpr(index) for index in (6, 7, 8))

# A lane's candidates are an int64: a mask of classes, its population count, a group count, and two groups.
CLASS_COUNT_BIT, GROUP_COUNT_BIT, GROUP_BIT, GROUP_WIDTH = (tl.constexpr(bit) for bit in (16, 21, 23, 20))
CLASS_MASK, GROUP_MASK, ALL_GROUPS = tl.constexpr(2**16 - 1), tl.constexpr(2**20 - 1), tl.constexpr(3)


@triton.jit
def get_bit_index(bit):
    return ((bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127


@triton.jit
def get_center_index(group, class_index, lane, BLOCK_N: tl.constexpr, LANES: tl.constexpr):
    return (group >> 1) * BLOCK_N + (class_index * LANES + lane) * 2 + (group & 1)


@triton.jit
def reserve_slots(counter_ptr, mask):
    """Consecutive positions in a shared list for the entries where `mask` is set."""
    flags = mask.to(tl.int32)
    return tl.atomic_add(counter_ptr, tl.sum(flags, axis=0), sem="relaxed") + tl.cumsum(flags, axis=0) - 1


@triton.jit
def _insert_group(keys, group, group_mask, first, second, third):
    """Keep the three smallest group minima, with each one's index in place of its lowest bits."""
    key = (tl.min(keys, axis=1) & ~group_mask) | group
    third = tl.minimum(third, tl.maximum(second, key))
    return tl.minimum(first, key), tl.minimum(second, tl.maximum(first, key)), third


@triton.jit
def _scan_centers(
    codes_ptr, rows, half_norms, center_codes_ptr, center_half_norms_ptr, n_centers, group_mask,
    DEPTH: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Keys are the bits of estimates. They order alike, except negative ones, which pass every threshold."""
    BLOCK_M: tl.constexpr = rows.shape[0]
    CLASSES: tl.constexpr = BLOCK_N // (2 * LANES)
    first_codes, offsets = load_first_codes(codes_ptr, rows, DEPTH, BLOCK_D), tl.arange(0, BLOCK_N)
    class_keys = tl.full((BLOCK_M, CLASSES, LANES), MAX_KEY, tl.int32)
    first = tl.full((BLOCK_M, LANES), MAX_KEY, tl.int32)
    second, third = first, first
    for index in range(tl.cdiv(n_centers, BLOCK_N)):
        start = tl.cast(index, tl.int64) * BLOCK_N
        estimates = estimate_tile(
            codes_ptr, rows, first_codes, half_norms, center_codes_ptr + start * DEPTH, offsets,
            tl.load(center_half_norms_ptr + start + offsets), DEPTH, BLOCK_D,
        )  # fmt: skip
        even, odd = tl.split(tl.reshape(estimates.to(tl.int32, bitcast=True), (BLOCK_M, CLASSES, LANES, 2)))
        class_keys = tl.minimum(class_keys, tl.minimum(even, odd))
        first, second, third = _insert_group(even, 2 * index, group_mask, first, second, third)
        first, second, third = _insert_group(odd, 2 * index + 1, group_mask, first, second, third)
    return class_keys, first, second, third


@triton.jit
def filter_kernel(
    labels_ptr, n_rows, is_rescan, problem_halt_ptr, codes_ptr, half_norms_ptr, errors_ptr,
    center_codes_ptr, center_half_norms_ptr, n_centers, padded_count, group_mask,
    state_ptr, ambiguous_ptr, candidates_ptr, max_rows,
    upper_bounds_ptr, lower_bounds_ptr, shifts_ptr, moved_ptr, rescan_ptr, evaluated_ptr,
    DEPTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    """Label BLOCK_M rows, and append the ambiguous ones to the short list or, from the far end, the long one.

    Each problem of a batch has `n_rows`, `n_centers` and a halt flag; labels count through all their centers.

    Without bounds, `upper_bounds_ptr` and what follows it are None. With them a partial pass evaluates only
    the moved centers, packed after the first `padded_count`, and lists the rows that its bounds do not
    decide. A launch with `is_rescan` then evaluates all centers for those rows.
    """
    tile_count = tl.cdiv(n_rows, BLOCK_M)
    problem, start, row_count = (
        tl.program_id(0) // tile_count,
        tl.program_id(0) % tile_count * BLOCK_M,
        n_rows,
    )
    if upper_bounds_ptr is not None:
        row_count = tl.where(is_rescan != 0, tl.load(state_ptr + RESCAN_COUNT), n_rows)
    if (start >= row_count) | (tl.load(problem_halt_ptr + problem) != 0):
        return
    rows = get_tile_offsets(tl.program_id(0) % tile_count, BLOCK_M)
    mask = rows < row_count
    rows = tl.where(mask, rows, 0) + problem.to(tl.int64) * n_rows
    scanned_count, center_offset = n_centers, problem.to(tl.int64) * padded_count
    if upper_bounds_ptr is not None:
        rows = tl.where(
            is_rescan != 0, tl.load(rescan_ptr + rows, mask=mask & (is_rescan != 0), other=0), rows
        )
        is_partial = (is_rescan == 0) & (tl.load(state_ptr + IS_PARTIAL) != 0)
        scanned_count = tl.where(is_partial, tl.maximum(tl.load(state_ptr + MOVED_COUNT), 1), n_centers)
        center_offset = tl.where(is_partial, padded_count, center_offset)
        evaluated_count = tl.minimum(tl.cdiv(scanned_count, BLOCK_N) * BLOCK_N, n_centers).to(tl.int64)
        tl.atomic_add(evaluated_ptr, evaluated_count * tl.minimum(row_count - start, BLOCK_M), sem="relaxed")

    half_norms, center_offset = tl.load(half_norms_ptr + rows), center_offset // BLOCK_N * BLOCK_N
    class_keys, first, second, third = _scan_centers(
        codes_ptr, rows, half_norms, center_codes_ptr + center_offset * DEPTH,
        center_half_norms_ptr + center_offset, scanned_count, group_mask, DEPTH, BLOCK_N, BLOCK_D, LANES,
    )  # fmt: skip
    first_group, second_group = first & group_mask, second & group_mask
    first, second, third = first - first_group, second - second_group, third & ~group_mask  # lower bounds

    model = load_error_model(half_norms, tl.load(errors_ptr + rows), state_ptr, DEPTH)
    best = tl.min(tl.min(class_keys, axis=1), axis=1).to(tl.float32, bitcast=True)
    threshold = compute_threshold(best, model).to(tl.int32, bitcast=True)[:, None]
    is_candidate = class_keys <= threshold[:, :, None]
    class_bits = (1 << tl.arange(0, class_keys.shape[1])) + CLASS_MASK + 1
    classes = tl.sum(tl.where(is_candidate, class_bits[None, :, None], 0), axis=1)
    group_counts = (first <= threshold).to(tl.int32) + (second <= threshold) + (third <= threshold)
    lane_counts = tl.where(group_counts == ALL_GROUPS, MAX_SHORT_COUNT + 1, group_counts)
    counts = tl.sum(lane_counts * (classes >> CLASS_COUNT_BIT), axis=1)
    class_index = get_bit_index(classes & CLASS_MASK)
    centers = get_center_index(first_group, class_index, tl.arange(0, LANES)[None, :], BLOCK_N, LANES)
    labels = tl.sum(tl.where(classes != 0, centers, 0), axis=1)
    is_decided, is_ambiguous = mask & (counts == 1), mask & (counts > 1)

    if upper_bounds_ptr is not None:
        others = tl.min(tl.where(is_candidate, MAX_KEY, class_keys), axis=1)
        others = tl.min(tl.minimum(others, tl.where(first <= threshold, second, first)), axis=1)
        upper = bound_distance_above(best, model)
        lower = tl.where(is_decided, bound_distance_below(others.to(tl.float32, bitcast=True), model), 0.0)
        if is_partial:
            shift_threshold = tl.load(state_ptr + SHIFT_THRESHOLD).to(tl.float32, bitcast=True)
            old_labels = tl.load(labels_ptr + rows, mask=mask, other=0)
            own_shifts = tl.load(shifts_ptr + old_labels)
            was_evaluated = own_shifts > shift_threshold
            old_upper = (tl.load(upper_bounds_ptr + rows, mask=mask, other=0) + own_shifts) * ROUND_UP
            skipped_lower = (
                tl.load(lower_bounds_ptr + rows, mask=mask, other=0) - shift_threshold
            ) / ROUND_UP
            upper = tl.where(was_evaluated, upper, old_upper)
            lower = tl.minimum(
                tl.where(was_evaluated, lower, bound_distance_below(best, model)), skipped_lower
            )
            # An unambiguous winner among the moved centers needs only to beat the skipped ones.
            is_decided = mask & tl.where(was_evaluated, is_decided & (upper < skipped_lower), upper < lower)
            new_labels = tl.load(moved_ptr + labels, mask=is_decided & was_evaluated, other=0)
            labels = tl.where(was_evaluated, new_labels, old_labels)
            is_ambiguous = tl.zeros((BLOCK_M,), tl.int1)
            slots = reserve_slots(state_ptr + RESCAN_COUNT, mask & ~is_decided)
            tl.store(rescan_ptr + slots, rows.to(tl.int32), mask=mask & ~is_decided)
        tl.debug_barrier()  # a row's old values may be read by more threads than write the new ones
        tl.store(upper_bounds_ptr + rows, upper, mask=mask)
        tl.store(lower_bounds_ptr + rows, lower, mask=mask)
    tl.store(labels_ptr + rows, labels + problem * n_centers, mask=is_decided)

    if tl.max(is_ambiguous.to(tl.int32), axis=0) != 0:
        is_short, is_long = (
            is_ambiguous & (counts <= MAX_SHORT_COUNT),
            is_ambiguous & (counts > MAX_SHORT_COUNT),
        )
        slots = reserve_slots(state_ptr + SHORT_COUNT, is_short)
        if tl.max(is_long.to(tl.int32), axis=0) != 0:
            slots = tl.where(is_long, max_rows - 1 - reserve_slots(state_ptr + LONG_COUNT, is_long), slots)
        groups = first_group.to(tl.int64) | (second_group.to(tl.int64) << GROUP_WIDTH)
        candidates = (classes | (group_counts << GROUP_COUNT_BIT)).to(tl.int64) | (groups << GROUP_BIT)
        tl.store(ambiguous_ptr + slots, rows.to(tl.int32), mask=is_ambiguous)
        candidate_ptrs = candidates_ptr + slots.to(tl.int64)[:, None] * LANES + tl.arange(0, LANES)[None, :]
        tl.store(candidate_ptrs, candidates, mask=is_ambiguous[:, None])
