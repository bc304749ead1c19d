# mypy: ignore-errors
"""`SeedKernels.select_seeds` as a state machine on the device. A kernel out of phase returns at once.

A batch draws its candidates and tabulates their estimates. Each step then bounds the gains of its trials from
that table, measures them exactly if the bounds overlap, and adds the winner. Only the last program of a
launch to finish changes the state. Floats are added in an order that the shapes alone decide.
"""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets, load_columns
from gpukmeans.kernels.cuda.programs.quantization import (
    bound_estimate_error,
    estimate_tile,
    load_error_model,
    load_first_codes,
)

# Cells of the int32 state. CURSOR counts the random numbers used; UNDECIDED_TRIALS is a mask of trials.
PHASE, SEED_COUNT, CURSOR, LIVE_COUNT, WINNER, UNDECIDED_TRIALS, FINISHED_COUNT, STATE_SIZE = (
    tl.constexpr(index) for index in range(8)
)
DRAW, TABULATE, BOUND, MEASURE, ADD, DONE = (tl.constexpr(phase) for phase in range(6))
MAX_CANDIDATES = tl.constexpr(256)
BOUND_SLACK = tl.constexpr(1e-4)  # covers the float32 sum over a chunk
SCAN_BLOCK = tl.constexpr(1024)


@triton.jit
def _is_last_program(state_ptr):
    """Whether all other programs have finished, with their stores visible to `_load_shared`."""
    tl.debug_barrier()
    return tl.atomic_add(state_ptr + FINISHED_COUNT, 1, sem="acq_rel") == tl.num_programs(0) - 1


@triton.jit
def _load_shared(ptrs, mask):
    return tl.load(ptrs, mask=mask, other=0, cache_modifier=".cg")


@triton.jit
def _set_phase(state_ptr, phase):
    tl.store(state_ptr + PHASE, phase)
    tl.store(state_ptr + FINISHED_COUNT, 0)


@triton.jit
def _load_weighted_costs(values_ptr, weights_ptr, offsets, stop):
    weighted_costs = tl.load(values_ptr + offsets, mask=offsets < stop, other=0)
    if weights_ptr is not None:
        weighted_costs *= tl.load(weights_ptr + offsets, mask=offsets < stop, other=0)
    return weighted_costs


@triton.jit
def _refresh_chunk(
    rows, closest_ptr, weights_ptr, n_rows, chunk_costs_ptr, limits_ptr, max_errors_ptr, half_norms_ptr,
    errors_ptr, maxima_ptr, scale_ptr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The chunk's weighted cost, each row's limit (half its scaled squared distance) and its error bound."""
    mask, scale = rows < n_rows, tl.load(scale_ptr)
    tl.store(
        chunk_costs_ptr + tl.program_id(0),
        tl.sum(_load_weighted_costs(closest_ptr, weights_ptr, rows, n_rows), axis=0),
    )
    limits = (tl.load(closest_ptr + rows, mask=mask, other=0) * scale * scale * 0.5).to(tl.float32)
    half_norms = tl.load(half_norms_ptr + rows, mask=mask, other=0)
    model = load_error_model(half_norms, tl.load(errors_ptr + rows, mask=mask, other=0), maxima_ptr, DEPTH)
    tl.store(limits_ptr + rows, limits, mask=mask)
    tl.store(max_errors_ptr + rows, bound_estimate_error(tl.sqrt(2.0 * limits), model), mask=mask)


@triton.jit
def start_kernel(
    closest_ptr, weights_ptr, n_rows, chunk_costs_ptr, limits_ptr, max_errors_ptr, half_norms_ptr, errors_ptr,
    maxima_ptr, scale_ptr, DEPTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    _refresh_chunk(
        get_tile_offsets(tl.program_id(0), CHUNK), closest_ptr, weights_ptr, n_rows, chunk_costs_ptr,
        limits_ptr, max_errors_ptr, half_norms_ptr, errors_ptr, maxima_ptr, scale_ptr, DEPTH,
    )  # fmt: skip


@triton.jit
def _search_cumulative(values_ptr, weights_ptr, start, stop, target):
    """The last index of positive cost with at most `target` before it (or -1), and the cost before it."""
    index, below, passed = tl.full((), -1, tl.int64), tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    for first in range(start, stop, SCAN_BLOCK):
        offsets = tl.arange(0, SCAN_BLOCK).to(tl.int64) + first
        weighted_costs = _load_weighted_costs(values_ptr, weights_ptr, offsets, stop)
        previous = _load_weighted_costs(
            values_ptr, weights_ptr, tl.where(offsets > first, offsets - 1, stop), stop
        )
        before = passed + tl.cumsum(previous, axis=0)
        index = tl.maximum(
            index, tl.max(tl.where((weighted_costs > 0) & (before <= target), offsets, -1), axis=0)
        )
        below = tl.where(index >= first, tl.sum(tl.where(offsets == index, before, 0.0), axis=0), below)
        passed += tl.sum(weighted_costs, axis=0)
    return index, below


@triton.jit
def draw_kernel(
    state_ptr, closest_ptr, weights_ptr, n_rows, chunk_costs_ptr, uniforms_ptr, candidates_ptr, slots_ptr,
    thresholds_ptr, n_centers, trials, max_steps, CHUNK: tl.constexpr,
):  # fmt: skip
    """One program for each candidate. The first LIVE_COUNT are kept from the last batch."""
    if tl.load(state_ptr + PHASE) != DRAW:
        return
    seed_count, cursor = tl.load(state_ptr + SEED_COUNT), tl.load(state_ptr + CURSOR)
    step_count = tl.maximum(1, tl.minimum(tl.minimum(max_steps, seed_count // 4), n_centers - seed_count))
    count = tl.where(step_count == 1, trials, step_count * trials + trials // 2)
    kept_count, slot, chunk_count = tl.load(state_ptr + LIVE_COUNT), tl.program_id(0), tl.cdiv(n_rows, CHUNK)
    cursor += count - kept_count
    weighted_costs = tl.zeros((SCAN_BLOCK,), tl.float64)
    for first in range(0, chunk_count, SCAN_BLOCK):
        weighted_costs += _load_weighted_costs(
            chunk_costs_ptr, None, first + tl.arange(0, SCAN_BLOCK), chunk_count
        )
    total = tl.sum(weighted_costs, axis=0)
    if (slot < count) & (total > 0):
        if slot < kept_count:
            row = tl.load(candidates_ptr + slot)
        else:
            target = tl.load(uniforms_ptr + cursor - count + slot) * total
            chunk, below = _search_cumulative(chunk_costs_ptr, None, 0, chunk_count, target)
            stop = tl.minimum((chunk + 1) * CHUNK, n_rows)
            row, _ = _search_cumulative(
                closest_ptr, weights_ptr, chunk * CHUNK, stop, tl.maximum(target - below, 0.0)
            )
            tl.store(candidates_ptr + slot, row)
        tl.store(slots_ptr + slot, slot)
        tl.store(thresholds_ptr + slot, tl.load(closest_ptr + row) * tl.load(uniforms_ptr + cursor + slot))
    if _is_last_program(state_ptr):
        tl.store(state_ptr + CURSOR, cursor + tl.where((step_count > 1) & (total > 0), count, 0))
        tl.store(state_ptr + LIVE_COUNT, count)
        _set_phase(state_ptr, tl.where(total > 0, TABULATE, DONE))


@triton.jit
def tabulate_kernel(
    state_ptr, codes_ptr, half_norms_ptr, candidates_ptr, table_ptr,
    DEPTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Fill the (candidates, padded rows) table of estimates. Both sides have one sign, so all is negated."""
    if tl.load(state_ptr + PHASE) != TABULATE:
        return
    rows, count = get_tile_offsets(tl.program_id(0), BLOCK_M), tl.load(state_ptr + LIVE_COUNT)
    first_codes, half_norms = (
        load_first_codes(codes_ptr, rows, DEPTH, BLOCK_D),
        tl.load(half_norms_ptr + rows),
    )
    for first in range(0, count, BLOCK_N):
        slots = first + tl.arange(0, BLOCK_N)
        points = tl.load(candidates_ptr + slots, mask=slots < count, other=0)
        negated = estimate_tile(
            codes_ptr, rows, first_codes, -half_norms, codes_ptr, points, -tl.load(half_norms_ptr + points),
            DEPTH, BLOCK_D,
        )  # fmt: skip
        offsets = slots.to(tl.int64)[None, :] * tl.num_programs(0) * BLOCK_M + rows[:, None]
        tl.store(table_ptr + offsets, -negated, mask=(slots < count)[None, :])


@triton.jit
def _measure_candidate(
    x_ptr, closest_ptr, weights_ptr, list_ptr, point, is_marked, UPDATES: tl.constexpr,
    N_FEATURES: tl.constexpr, BATCH: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """The exact gain of row `point` over the chunk's marked rows. With UPDATES it becomes their seed too."""
    start, flags = tl.program_id(0).to(tl.int64) * is_marked.shape[0], is_marked.to(tl.int32)
    count, gains = tl.sum(flags, axis=0), tl.zeros((BATCH,), tl.float64)
    if count > 0:
        tl.store(
            list_ptr + start + tl.cumsum(flags, axis=0) - 1, tl.arange(0, is_marked.shape[0]), mask=is_marked
        )
        tl.debug_barrier()
        point_ptrs = x_ptr + point * N_FEATURES + tl.zeros((1,), tl.int64)
        for first in range(0, count, BATCH):
            listed = first + tl.arange(0, BATCH)
            mask = listed < count
            rows = start + tl.load(list_ptr + start + listed, mask=mask, other=0)
            squares = tl.zeros((BATCH, BLOCK_D), tl.float64)
            for column in range(0, N_FEATURES, BLOCK_D):
                columns = column + tl.arange(0, BLOCK_D)
                differences = load_columns(x_ptr + rows * N_FEATURES, mask, columns, N_FEATURES)
                differences -= load_columns(point_ptrs, tl.full((1,), True, tl.int1), columns, N_FEATURES)
                squares += differences * differences
            before = tl.load(closest_ptr + rows, mask=mask, other=0)
            after = tl.minimum(tl.sum(squares, axis=1), before)
            if UPDATES:
                tl.store(closest_ptr + rows, after, mask=mask)
            elif weights_ptr is not None:
                gains += (before - after) * tl.load(weights_ptr + rows, mask=mask, other=0)
            else:
                gains += before - after
        tl.debug_barrier()
    return tl.sum(gains, axis=0)


@triton.jit
def choose_kernel(
    state_ptr, x_ptr, closest_ptr, weights_ptr, n_rows, limits_ptr, max_errors_ptr, table_ptr, padded_count,
    candidates_ptr, slots_ptr, list_ptr, partial_gains_ptr, trials, tie,
    N_FEATURES: tl.constexpr, CHUNK: tl.constexpr, TRIALS: tl.constexpr, BATCH: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Each chunk writes a lower and an upper bound on its part of each gain, or the exact value for both."""
    phase = tl.load(state_ptr + PHASE)
    if (phase < TABULATE) | (phase > MEASURE):
        return
    rows, index = get_tile_offsets(tl.program_id(0), CHUNK), tl.arange(0, TRIALS)
    mask, stride = rows < n_rows, tl.multiple_of(padded_count.to(tl.int64) // 16 * 16, 16)
    limits = tl.load(limits_ptr + rows, mask=mask, other=0)
    max_errors = tl.load(max_errors_ptr + rows, mask=mask, other=0)
    if phase == MEASURE:
        undecided_trials, upper = tl.load(state_ptr + UNDECIDED_TRIALS), tl.zeros((TRIALS,), tl.float64)
        for trial in range(trials):
            if (undecided_trials >> trial) & 1 != 0:
                column = tl.load(table_ptr + tl.load(slots_ptr + trial) * stride + rows, mask=mask, other=0)
                gain = _measure_candidate(
                    x_ptr, closest_ptr, weights_ptr, list_ptr, tl.load(candidates_ptr + trial),
                    mask & (column <= limits + max_errors), False, N_FEATURES, BATCH, BLOCK_D,
                )  # fmt: skip
                upper = tl.where(index == trial, gain, upper)
        lower = upper
    else:
        slots = tl.load(slots_ptr + index, mask=index < trials, other=0)
        is_inside = (index < trials)[:, None] & (rows // 16 * 16 < stride)[None, :]
        estimates = tl.load(table_ptr + slots[:, None] * stride + rows[None, :], mask=is_inside, other=0)
        savings = tl.where(mask[None, :], limits[None, :] - estimates, 0.0)
        least, greatest = savings - max_errors[None, :], savings + max_errors[None, :]
        least = tl.where(least > 0, least, 0.0)
        greatest = tl.minimum(
            tl.maximum(greatest, 0.0), limits[None, :] + 2.0**-100
        )  # the last term covers underflow
        if weights_ptr is not None:
            weights = tl.load(weights_ptr + rows, mask=mask, other=0)[None, :]
            least, greatest = least * weights, greatest * weights
        lower = tl.sum(least, axis=1).to(tl.float64) * (1 - BOUND_SLACK)
        upper = tl.sum(greatest, axis=1).to(tl.float64) * (1 + BOUND_SLACK)
    own_ptr = partial_gains_ptr + tl.program_id(0) * 2 * TRIALS
    tl.store(own_ptr + 2 * index, lower)
    tl.store(own_ptr + 2 * index + 1, upper)
    if _is_last_program(state_ptr):
        _choose_winner(state_ptr, partial_gains_ptr, phase, trials, tie, TRIALS)


@triton.jit
def _choose_winner(state_ptr, partial_gains_ptr, phase, trials, tie, TRIALS: tl.constexpr):
    STEP: tl.constexpr = 2048 // TRIALS
    totals, index = tl.zeros((STEP, 2 * TRIALS), tl.float64), tl.arange(0, TRIALS)
    for first in range(0, tl.num_programs(0), STEP):
        chunks = first + tl.arange(0, STEP)[:, None]
        cell_ptrs = partial_gains_ptr + chunks * 2 * TRIALS + tl.arange(0, 2 * TRIALS)[None, :]
        totals += _load_shared(cell_ptrs, chunks < tl.num_programs(0))
    lower, upper = tl.split(tl.reshape(tl.sum(totals, axis=0), (TRIALS, 2)))
    is_usable = (index < trials) & (lower < float("inf"))
    best = tl.max(tl.where(is_usable, lower, 0.0), axis=0)
    may_win = (index < trials) & ~(upper < best * (1 - tie))  # so that NaN rules nothing out
    tl.store(state_ptr + UNDECIDED_TRIALS, tl.sum(tl.where(may_win, 1 << index, 0), axis=0))
    tl.store(state_ptr + WINNER, tl.min(tl.where(may_win, index, TRIALS), axis=0))
    is_decided = (phase == MEASURE) | (tl.sum(may_win.to(tl.int32), axis=0) == 1)
    _set_phase(state_ptr, tl.where(is_decided, ADD, MEASURE))


@triton.jit
def add_seed_kernel(
    state_ptr, x_ptr, closest_ptr, weights_ptr, n_rows, chunk_costs_ptr, limits_ptr, max_errors_ptr,
    half_norms_ptr, errors_ptr, maxima_ptr, scale_ptr, table_ptr, padded_count, candidates_ptr, slots_ptr,
    thresholds_ptr, list_ptr, seeds_ptr, n_centers, trials,
    N_FEATURES: tl.constexpr, DEPTH: tl.constexpr, CHUNK: tl.constexpr, BATCH: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Make the winner a seed. Then drop its step's trials, and the candidates that it rejects."""
    if tl.load(state_ptr + PHASE) != ADD:
        return
    rows, winner = get_tile_offsets(tl.program_id(0), CHUNK), tl.load(state_ptr + WINNER)
    mask, point = rows < n_rows, tl.load(candidates_ptr + winner)
    column = tl.load(
        table_ptr + tl.load(slots_ptr + winner).to(tl.int64) * padded_count + rows, mask=mask, other=0
    )
    thresholds = tl.load(limits_ptr + rows, mask=mask, other=0) + tl.load(
        max_errors_ptr + rows, mask=mask, other=0
    )
    is_marked = mask & (column <= thresholds)
    if tl.max(is_marked.to(tl.int32), axis=0) != 0:
        _measure_candidate(
            x_ptr, closest_ptr, weights_ptr, list_ptr, point, is_marked, True, N_FEATURES, BATCH, BLOCK_D
        )
        _refresh_chunk(
            rows, closest_ptr, weights_ptr, n_rows, chunk_costs_ptr, limits_ptr, max_errors_ptr,
            half_norms_ptr, errors_ptr, maxima_ptr, scale_ptr, DEPTH,
        )  # fmt: skip
    if _is_last_program(state_ptr):
        index, seed_count = tl.arange(0, MAX_CANDIDATES), tl.load(state_ptr + SEED_COUNT)
        is_live = (index >= trials) & (index < tl.load(state_ptr + LIVE_COUNT))
        candidates, slots = tl.load(candidates_ptr + index), tl.load(slots_ptr + index)
        cost_thresholds = tl.load(thresholds_ptr + index)
        is_live &= _load_shared(closest_ptr + candidates, is_live) > cost_thresholds
        targets, live_count = (
            tl.cumsum(is_live.to(tl.int32), axis=0) - 1,
            tl.sum(is_live.to(tl.int32), axis=0),
        )
        tl.debug_barrier()
        tl.store(candidates_ptr + targets, candidates, mask=is_live)
        tl.store(slots_ptr + targets, slots, mask=is_live)
        tl.store(thresholds_ptr + targets, cost_thresholds, mask=is_live)
        tl.store(seeds_ptr + seed_count, point)
        tl.store(state_ptr + SEED_COUNT, seed_count + 1)
        tl.store(state_ptr + LIVE_COUNT, live_count)
        _set_phase(
            state_ptr, tl.where(seed_count + 1 == n_centers, DONE, tl.where(live_count < trials, DRAW, BOUND))
        )
