# mypy: ignore-errors
"""The float64 recheck of the candidates that the filter listed: one thread for each row and candidate."""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import squared_distances
from gpukmeans.kernels.cuda.programs.filtering import (
    ALL_GROUPS,
    CLASS_COUNT_BIT,
    CLASS_MASK,
    GROUP_BIT,
    GROUP_COUNT_BIT,
    GROUP_MASK,
    GROUP_WIDTH,
    LONG_COUNT,
    MAX_KEY,
    MAX_SHORT_COUNT,
    SHORT_COUNT,
    STATE_SIZE,
    get_bit_index,
    get_center_index,
)

THREAD_COUNT = tl.constexpr(128)
LONG_STEP = tl.constexpr(32)  # candidates of a row on the long list that are measured at once


@triton.jit
def _decode_candidate(candidate_ptrs, mask, positions, n_centers, BLOCK_N: tl.constexpr, LANES: tl.constexpr):
    """The center at each position in a row's candidates, or MAX_KEY; and whether the position exists."""
    word, lane = tl.zeros(positions.shape, tl.int64), tl.zeros(positions.shape, tl.int32)
    offsets = lane
    for index in tl.static_range(LANES):
        lane_word = tl.load(candidate_ptrs + index, mask=mask, other=0)
        group_count = (lane_word.to(tl.int32) >> GROUP_COUNT_BIT) & 3
        group_count = tl.where(group_count == ALL_GROUPS, 2 * tl.cdiv(n_centers, BLOCK_N), group_count)
        is_here = positions >= 0
        word, lane = tl.where(is_here, lane_word, word), tl.where(is_here, index, lane)
        offsets = tl.where(is_here, positions, offsets)
        positions -= group_count * ((lane_word.to(tl.int32) >> CLASS_COUNT_BIT) & 31)
    fields = word.to(tl.int32)
    class_count = tl.maximum((fields >> CLASS_COUNT_BIT) & 31, 1)
    group, classes = offsets // class_count, fields & CLASS_MASK
    for index in tl.static_range(BLOCK_N // (2 * LANES) - 1):
        classes = tl.where(index < offsets % class_count, classes & (classes - 1), classes)
    listed_group = (
        tl.where(group == 0, word >> GROUP_BIT, word >> GROUP_BIT >> GROUP_WIDTH).to(tl.int32) & GROUP_MASK
    )
    group = tl.where(((fields >> GROUP_COUNT_BIT) & 3) == ALL_GROUPS, group, listed_group)
    center = get_center_index(group, get_bit_index(classes & -classes), lane, BLOCK_N, LANES)
    return tl.where((positions < 0) & (center < n_centers), center, MAX_KEY), positions < 0


@triton.jit
def _recheck_list(
    x_ptr, centers_ptr, labels_ptr, ambiguous_ptr, candidates_ptr, n_rows, n_centers, first_slot, slot_count,
    program, STEP: tl.constexpr, N_FEATURES: tl.constexpr, BLOCK_N: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    BLOCK_M: tl.constexpr = THREAD_COUNT // STEP
    threads = tl.arange(0, THREAD_COUNT)
    for start in range(program * BLOCK_M, slot_count, tl.num_programs(0) // 2 * BLOCK_M):
        mask = start + threads // STEP < slot_count
        slots = (first_slot + start + threads // STEP).to(tl.int64)
        rows = tl.load(ambiguous_ptr + slots, mask=mask, other=0)
        first_centers, rows = rows // n_rows * n_centers, rows.to(tl.int64)
        best, labels = (
            tl.full((THREAD_COUNT,), float("inf"), tl.float64),
            tl.full((THREAD_COUNT,), MAX_KEY, tl.int32),
        )
        position = 0
        while position >= 0:
            centers, exists = _decode_candidate(
                candidates_ptr + slots * LANES, mask, position + threads % STEP, n_centers, BLOCK_N, LANES
            )
            center_ptrs = centers_ptr + (first_centers.to(tl.int64) + centers) * N_FEATURES
            distances = squared_distances(
                x_ptr + rows * N_FEATURES, center_ptrs, centers != MAX_KEY, N_FEATURES
            )
            is_better = (centers != MAX_KEY) & (
                (distances < best) | ((distances == best) & (centers < labels))
            )
            best, labels = tl.where(is_better, distances, best), tl.where(is_better, centers, labels)
            has_more = exists & (threads % STEP == STEP - 1) & (STEP > MAX_SHORT_COUNT)
            position = tl.where(tl.max(has_more.to(tl.int32), axis=0) != 0, position + STEP, -1)
        table = tl.reshape(best, (BLOCK_M, STEP))
        is_nearest = table == tl.min(table, axis=1)[:, None]
        winners = tl.min(tl.where(is_nearest, tl.reshape(labels, (BLOCK_M, STEP)), MAX_KEY), axis=1)
        entries = start + tl.arange(0, BLOCK_M)
        listed_rows = tl.load(ambiguous_ptr + first_slot + entries, mask=entries < slot_count, other=0)
        tl.store(
            labels_ptr + listed_rows, winners + listed_rows // n_rows * n_centers, mask=entries < slot_count
        )


@triton.jit
def recheck_kernel(
    x_ptr, centers_ptr, labels_ptr, n_rows, halt_ptr, n_centers, state_ptr, ambiguous_ptr, candidates_ptr,
    max_rows, N_FEATURES: tl.constexpr, BLOCK_N: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Even programs take the long list and odd ones the short list. Clears the state for the next pass."""
    if tl.load(halt_ptr) != 0:
        return
    program = tl.program_id(0)
    if program % 2 == 0:
        count = tl.load(state_ptr + LONG_COUNT)
        _recheck_list(
            x_ptr, centers_ptr, labels_ptr, ambiguous_ptr, candidates_ptr, n_rows, n_centers,
            max_rows - count, count, program // 2, LONG_STEP, N_FEATURES, BLOCK_N, LANES,
        )  # fmt: skip
    else:
        count = tl.load(state_ptr + SHORT_COUNT)
        _recheck_list(
            x_ptr, centers_ptr, labels_ptr, ambiguous_ptr, candidates_ptr, n_rows, n_centers, 0, count,
            program // 2, MAX_SHORT_COUNT, N_FEATURES, BLOCK_N, LANES,
        )  # fmt: skip
    cells = tl.arange(0, STATE_SIZE)
    tl.store(state_ptr + cells, 0, mask=(cells < SHORT_COUNT) & (program == 0))
