"""The kernel of the quantized search, which labels one panel of rows at a time (docs/exactness.md).

Each row has an upper bound on its distance to its nearest center. For each group of centers, a panel stores a
bound gap: the minimum, over its rows, of the lower bound to the group minus that upper bound. A group with a
positive gap is pruned. A center's *position* is its index in `SearchCenters.order`; groups are consecutive
positions. A *pair* is `center * PANEL + lane`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.kernels.cpu.simd.compress_store import compress_store
from gpukmeans.kernels.cpu.simd.exact import EXACT_LANES, compute_exact_distances
from gpukmeans.kernels.cpu.simd.jit import LANES, helper, kernel
from gpukmeans.kernels.cpu.simd.memory import (
    Pointer,
    load,
    pointer,
    prefetch_span,
    stack_alloc,
    store,
    trailing_zeros,
)
from gpukmeans.kernels.cpu.simd.quantization import (
    METADATA_COUNT,
    OFFSET_COUNT,
    PANEL,
    ROUNDING_ERROR,
    TILE,
    UNDERFLOW_ERROR,
    compute_estimates,
    compute_thresholds,
    compute_upper_bounds,
    encode_panel,
    int8_tile,
    int16_tile,
    load_metadata,
)
from gpukmeans.kernels.cpu.simd.vector import (
    absolute,
    approximate_sqrt,
    convert,
    fma,
    iota,
    lane_max,
    lane_mins,
    mask_bits,
    maximum,
    minimum,
    splat,
    where,
)

ROUNDOFF = 2.0**-22  # above the relative error of a float32 subtraction
PREFETCH_DISTANCE = 512  # 4-byte elements

# Search modes. All but PRUNE evaluate every center.
LABEL_ONLY = 0  # rows are in the order of X
INIT_UPPER_BOUNDS = 1  # likewise, and `upper_bounds` is written
INIT_GAPS = 2  # rows are in `row_order`, and all of `SearchState` is written
PRUNE = 3  # likewise, and `SearchState` is read to skip groups

# Panel modes.
ENCODE_TRANSIENT = 0  # each panel is encoded into panels[0]
ENCODE_AND_CACHE = 1  # panel p is encoded into panels[p]
READ_CACHED = 2  # panels[p] is already encoded


class SearchRows(NamedTuple):
    X: np.ndarray  # (n_rows, n_features)
    row_order: np.ndarray  # int32 (padded rows + PANEL,) the row in each lane; from INIT_GAPS on
    panels: np.ndarray  # int32 (panel_count or 1, METADATA_COUNT + word_count, PANEL)
    scale: float  # of the `Quantizer`
    shift: np.ndarray  # (n_features,) of the `Quantizer`
    use_int8: bool
    relative_error: np.float32
    error_per_scale: np.float32


class SearchCenters(NamedTuple):
    values: np.ndarray  # (k, n_features) in the original order
    order: np.ndarray  # int32 (padded k,) the center at each position
    packed_codes: np.ndarray  # int32 (padded k, word_count) by position
    metadata: np.ndarray  # float32 (padded k, METADATA_COUNT) by position
    biases: np.ndarray  # int32 (padded k,) by position
    group_size: int
    group_shifts: np.ndarray  # float32 (padded groups,) upper bounds since the last search; for PRUNE


class SearchState(NamedTuple):
    """Updated in place. An array that the search mode does not use may be empty."""

    labels: np.ndarray  # int32 (padded rows,) in the order of X
    lane_labels: np.ndarray  # int32 (padded rows,) by lane
    upper_bounds: np.ndarray  # float32 (padded rows,) by lane
    bound_gaps: np.ndarray  # float32 (panel_count, padded groups)


class SearchScratch(NamedTuple):
    transformed: np.ndarray  # float32 (n_features + 3, PANEL) for `encode_panel`
    groups: np.ndarray  # int32 (padded k,) the groups that are selected for a panel
    positions: np.ndarray  # int32 (padded k,) their centers; the same array as `groups` if group_size is 1
    estimates: np.ndarray  # float32 (padded k, PANEL) for each of `positions`
    pairs: np.ndarray  # int32 (padded k * PANEL,) to recheck


@kernel
def search_panels(start: int, stop: int, mode: int, panel_mode: int, fields: tuple) -> tuple[int, int]:
    """Label panels start:stop. Returns the counts of evaluated (panel, center) and of rechecked pairs.

    A panel's recheck is deferred until the next panel has been evaluated, which hides the latency of
    loading its rows from X. So the loop has one extra iteration, for the last recheck.

    `fields` holds the four records above as plain tuples, on which Numba dispatches three times as fast.
    """
    rows, centers = SearchRows(*fields[0]), SearchCenters(*fields[1])
    state, scratch = SearchState(*fields[2]), SearchScratch(*fields[3])
    X, row_order, estimates, relative_error = rows.X, rows.row_order, scratch.estimates, rows.relative_error
    is_sorted, prunes, must_encode = mode >= INIT_GAPS, mode == PRUNE, panel_mode != READ_CACHED
    (n_rows, n_features), word_count, group_size = X.shape, centers.packed_codes.shape[1], centers.group_size
    group_count, gap_count = -(-len(centers.values) // group_size), state.bound_gaps.shape[1]
    panel_size, shifts = (METADATA_COUNT + word_count) * PANEL, centers.group_shifts
    panel_stride = 0 if panel_mode == ENCODE_TRANSIENT else panel_size
    row_offsets, pending_offsets = stack_alloc(np.int64, OFFSET_COUNT), stack_alloc(np.int64, PANEL)
    positions, groups = pointer(scratch.positions, 0), pointer(scratch.groups, 0)
    order = pointer(centers.order, 0)
    for position in range(0 if prunes else len(scratch.positions)):
        positions[position] = groups[position] = position
    # Not the literal 0, for which Numba would compile the helpers a second time.
    evaluated_count = rechecked_count = pair_count = pending_count = pending_first = start - start
    for p in range(start, stop + 1):
        first, panel = p * PANEL, pointer(rows.panels, p * panel_stride)
        gaps = pointer(state.bound_gaps, p * gap_count)

        # Phase 1: select the groups to evaluate.
        selected_count = 0 if p == stop else _apply_shifts(gaps, shifts, groups) if prunes else group_count

        # Phase 2: encode the rows.
        if selected_count and must_encode:
            if is_sorted:
                indices = convert(load(row_order, first, OFFSET_COUNT), np.int64)
            else:
                indices = minimum(convert(iota(OFFSET_COUNT), np.int64) + first, n_rows - 1)
            store(row_offsets, 0, indices * n_features)
            shift, transformed = pointer(rows.shift, 0), pointer(scratch.transformed, 0)
            encode_panel(
                pointer(X, 0), row_offsets, n_features, rows.scale, shift, rows.use_int8, transformed, panel
            )

        # Phase 3: evaluate the selected centers; then those that the new upper bounds no longer prune.
        smallest = upper_bounds = norm_bounds = quantization_errors = splat(np.inf, np.float32, PANEL)
        count, prefetched = 0, panel_size if must_encode else 0
        while count < selected_count * group_size:
            done, count = count, selected_count * group_size
            if prunes:
                _expand_groups(groups, done // group_size, selected_count, group_size, positions)
            scales, norm_bounds, rounding_errors, quantization_errors = load_metadata(
                panel, rows.error_per_scale
            )
            for n in range(done, count, TILE):
                if prefetched < panel_size:  # a later panel, a piece for each tile
                    piece = min(panel_size - prefetched, (word_count + 64) * (PANEL // 4))
                    prefetch_span(panel, max(panel_size, PREFETCH_DISTANCE) + prefetched, piece)
                    prefetched += piece
                if pending_count:  # an ambiguous row of the previous panel
                    pending_count -= 1
                    prefetch_span(X, pending_offsets[pending_count], n_features)
                tile, codes = pointer(positions, n), pointer(panel, METADATA_COUNT * PANEL)
                if rows.use_int8:
                    products = _multiply_int8(codes, centers.packed_codes, centers.biases, tile, word_count)
                else:
                    products = int16_tile(codes, centers.packed_codes, tile, word_count)
                for r in range(TILE):
                    metadata = pointer(centers.metadata, tile[r] * METADATA_COUNT)
                    estimate = compute_estimates(products[r], scales, metadata)
                    store(estimates, (n + r) * PANEL, estimate)
                    smallest = minimum(estimate + metadata[ROUNDING_ERROR], smallest)
            squares = smallest + norm_bounds + rounding_errors
            upper_bounds = compute_upper_bounds(squares, quantization_errors, relative_error)
            if prunes and not done:
                increases = upper_bounds - load(state.upper_bounds, first, PANEL)
                selected_count = _apply_increases(gaps, gap_count, increases, groups, selected_count)

        # Phase 4: recheck the previous panel's ambiguous rows.
        if pair_count:
            _recheck_pairs(
                X, row_order, is_sorted, centers.values, scratch.pairs, pair_count, pending_first, state
            )
            rechecked_count, pair_count, pending_count = rechecked_count + pair_count, 0, 0
        if not selected_count:
            continue
        evaluated_count += count

        # Phase 5: label the rows. A row with several candidates is ambiguous, and is queued for phase 4.
        thresholds = compute_thresholds(upper_bounds, quantization_errors, relative_error) - norm_bounds
        labels, labeled, ambiguous = splat(0, np.int32, PANEL), 0, 0
        for n in range(count):
            is_candidate = load(estimates, n * PANEL, PANEL) <= thresholds
            labels, lanes = where(is_candidate, order[positions[n]], labels), mask_bits(is_candidate)
            labeled, ambiguous = labeled | lanes, ambiguous | labeled & lanes
        if ambiguous:
            pending_first, pairs = first, pointer(scratch.pairs, 0)
            pair_count = _list_pairs(estimates, thresholds, ambiguous, order, positions, count, pairs)
            while ambiguous:
                row = _get_row(row_order, is_sorted, first + trailing_zeros(ambiguous), n_rows)
                pending_offsets[pending_count] = row * n_features
                pending_count, ambiguous = pending_count + 1, ambiguous & ambiguous - 1

        # Phase 6: store the labels and the bounds.
        if mode != LABEL_ONLY:
            store(state.upper_bounds, first, upper_bounds)
        if not is_sorted:
            store(state.labels, first, labels)
            continue
        prefetch_span(state.upper_bounds, first + PREFETCH_DISTANCE, PANEL)
        prefetch_span(state.lane_labels, first + PREFETCH_DISTANCE, PANEL)
        prefetch_span(row_order, first + PREFETCH_DISTANCE, PANEL)
        prefetch_span(gaps, max(gap_count, PREFETCH_DISTANCE), gap_count)
        changed = mask_bits(labels != load(state.lane_labels, first, PANEL))
        store(state.lane_labels, first, labels)
        radii = upper_bounds + quantization_errors
        _set_gaps(gaps, groups, selected_count, group_size, estimates, norm_bounds, radii, relative_error)
        for group in range(group_count, 0 if prunes else gap_count):
            gaps[group] = np.inf  # padding is never selected
        while changed:
            lane, changed = first + trailing_zeros(changed), changed & changed - 1
            pointer(state.labels, 0)[pointer(row_order, 0)[lane]] = pointer(state.lane_labels, 0)[lane]
    return evaluated_count, rechecked_count


@helper
def _get_row(row_order: np.ndarray, is_sorted: bool, lane: int, n_rows: int) -> int:
    return pointer(row_order, 0)[lane] if is_sorted else min(lane, n_rows - 1)


@helper
def _apply_shifts(gaps: Pointer, group_shifts: np.ndarray, groups: Pointer) -> int:
    """Lower `gaps` by the shifts, and list the `groups` with gap <= 0. Returns 0 if none of those moved."""
    count = moved = 0
    for group in range(0, len(group_shifts), LANES):
        shift = load(group_shifts, group, LANES)
        gap = load(gaps, group, LANES) * (1 - ROUNDOFF) - shift
        store(gaps, group, gap)
        count = compress_store(groups, count, gap <= 0, iota(LANES) + group)
        moved |= mask_bits((gap <= 0) & (shift > 0))
    return count if moved else 0


@helper
def _apply_increases(gaps: Pointer, gap_count: int, increases: Any, groups: Pointer, count: int) -> int:
    """Lower `gaps` by the largest increase of an upper bound, and append the `groups` whose gap closes."""
    increase = lane_max(fma(absolute(increases), ROUNDOFF, increases))
    for group in range(0, gap_count, LANES):
        old_gap = load(gaps, group, LANES)
        gap = old_gap * (1 - ROUNDOFF) - increase
        store(gaps, group, gap)
        count = compress_store(groups, count, (old_gap > 0) & (gap <= 0), iota(LANES) + group)
    return count


@helper
def _expand_groups(groups: Pointer, start: int, stop: int, group_size: int, positions: Pointer) -> None:
    """List the `positions` in groups[start:stop], and repeat the last to fill a tile."""
    for n in range(start, stop if group_size > 1 else 0):
        for member in range(0, group_size, LANES):
            store(positions, n * group_size + member, iota(LANES) + (groups[n] * group_size + member))
    store(positions, stop * group_size, splat(positions[stop * group_size - 1], np.int32, TILE))


@helper
def _multiply_int8(codes: Pointer, others: np.ndarray, biases: np.ndarray, tile: Pointer, length: int) -> Any:
    (a, b, c, d), bias_of = int8_tile(codes, others, tile, length), pointer(biases, 0)
    return a - bias_of[tile[0]], b - bias_of[tile[1]], c - bias_of[tile[2]], d - bias_of[tile[3]]


@helper
def _list_pairs(
    estimates: np.ndarray,
    thresholds: Any,
    lanes: int,
    order: Pointer,
    positions: Pointer,
    count: int,
    pairs: Pointer,
) -> int:
    """Write a pair for each candidate of each lane in the bit mask `lanes`, and return the pair count."""
    mask = (splat(1, np.int32, PANEL) << iota(PANEL) & lanes) != 0
    thresholds, pair_count = where(mask, thresholds, -np.inf), 0
    for n in range(count):
        is_candidate = load(estimates, n * PANEL, PANEL) <= thresholds
        if mask_bits(is_candidate):
            new_pairs = iota(PANEL) + order[positions[n]] * PANEL
            pair_count = compress_store(pairs, pair_count, is_candidate, new_pairs)
    return pair_count


@helper
def _recheck_pairs(
    X: np.ndarray,
    row_order: np.ndarray,
    is_sorted: bool,
    centers: np.ndarray,
    pairs: np.ndarray,
    count: int,
    first: int,
    state: SearchState,
) -> None:
    """Label each lane of the panel that starts at `first` with the exactly nearest center of its `pairs`."""
    (n_rows, n_features), pair_of, label_of = X.shape, pointer(pairs, 0), pointer(state.labels, 0)
    row_offsets, center_offsets = stack_alloc(np.int64, EXACT_LANES), stack_alloc(np.int64, EXACT_LANES)
    distances, smallest = stack_alloc(np.float64, EXACT_LANES), stack_alloc(np.float64, PANEL)
    store(smallest, 0, splat(np.inf, np.float64, PANEL))
    for n in range(0, count, EXACT_LANES):
        for r in range(EXACT_LANES):
            pair = pair_of[min(n + r, count - 1)]
            row_offsets[r] = _get_row(row_order, is_sorted, first + pair % PANEL, n_rows) * n_features
            center_offsets[r] = pair // PANEL * n_features
        exact = compute_exact_distances(
            pointer(X, 0), row_offsets, pointer(centers, 0), center_offsets, n_features
        )
        store(distances, 0, exact)
        for r in range(min(EXACT_LANES, count - n)):
            center, lane, distance = pair_of[n + r] // PANEL, pair_of[n + r] % PANEL, distances[r]
            i = _get_row(row_order, is_sorted, first + lane, n_rows)
            is_nearer = (distance < smallest[lane]) | (distance == smallest[lane]) & (center < label_of[i])
            if first + lane < n_rows:
                label_of[i] = center if is_nearer else label_of[i]
                smallest[lane] = min(distance, smallest[lane])
            if is_sorted:
                state.lane_labels[first + lane] = label_of[i]


@helper
def _set_gaps(
    gaps: Pointer,
    groups: Pointer,
    count: int,
    group_size: int,
    estimates: np.ndarray,
    norm_bounds: Any,
    radii: Any,
    relative_error: float,
) -> None:
    """Set the gaps of groups[:count] to their minimum of lower bound minus radius. Overwrites `estimates`."""
    for n in range(count if group_size > 1 else 0):
        smallest = load(estimates, n * group_size * PANEL, PANEL)
        for member in range(n * group_size + 1, (n + 1) * group_size):
            smallest = minimum(load(estimates, member * PANEL, PANEL), smallest)
        store(estimates, n * PANEL, smallest)
    factor = np.float32(math.sqrt(1 - relative_error) * (1 - 2.0**-12))  # covers `approximate_sqrt`
    offsets, new_gaps = radii * (-1 / factor), stack_alloc(np.float32, 4)
    for n in range(0, count, 4):
        a = _clamped_sqrt(load(estimates, n * PANEL, PANEL) + norm_bounds) + offsets
        b = _clamped_sqrt(load(estimates, (n + 1) * PANEL, PANEL) + norm_bounds) + offsets
        c = _clamped_sqrt(load(estimates, (n + 2) * PANEL, PANEL) + norm_bounds) + offsets
        d = _clamped_sqrt(load(estimates, (n + 3) * PANEL, PANEL) + norm_bounds) + offsets
        store(new_gaps, 0, lane_mins(a, b, c, d) * factor)
        for r in range(3, -1, -1):  # descending, so that the last group's own gap is written last
            gaps[groups[min(n + r, count - 1)]] = new_gaps[r]


@helper
def _clamped_sqrt(squares: Any) -> Any:
    return approximate_sqrt(maximum(squares, UNDERFLOW_ERROR * 2.0**-20))
