"""The kernels of k-means++. They work on fixed chunks of rows, so sums do not depend on the thread count.

A row is a *hit* of a candidate if the estimate between them is within the row's threshold, so that the
candidate may be closer than the row's closest seed. A hit is stored as an int32: the bits of the float32
estimate, with the row's index within its chunk in the low bits.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.kernels.cpu.simd.compress_store import compress_store
from gpukmeans.kernels.cpu.simd.exact import EXACT_LANES, compute_exact_distances
from gpukmeans.kernels.cpu.simd.jit import helper, kernel
from gpukmeans.kernels.cpu.simd.memory import (
    Pointer,
    add_to,
    gather,
    load,
    load_partial,
    pointer,
    prefetch_span,
    stack_alloc,
    store,
)
from gpukmeans.kernels.cpu.simd.quantization import (
    CLAMPED_ERROR,
    METADATA_COUNT,
    OFFSET_COUNT,
    PANEL,
    ROUNDING_ERROR,
    TILE,
    compute_estimates,
    compute_thresholds,
    encode_panel,
    int16_tile,
    load_metadata,
)
from gpukmeans.kernels.cpu.simd.vector import (
    convert,
    iota,
    lane_sum,
    maximum,
    minimum,
    reinterpret,
    splat,
    sqrt,
    where,
)

CHUNK = 2048  # rows
INDEX_MASK = CHUNK - 1
HIT_LANES = 16  # hits that are read at once
MAX_FUSED_CANDIDATES = 16  # for which `find_hits` can also bound the gains
FUSED_SIZE = MAX_FUSED_CANDIDATES * PANEL
SUM_ERROR = CHUNK * 2.0**-26  # the relative error of a chunk's float32 sum over at least 8 lanes
QUEUE_CAPACITY = CHUNK + 2 * HIT_LANES


class SeedingRows(NamedTuple):
    weights: np.ndarray  # float64 (n_rows,), or empty if unweighted
    min_distances: np.ndarray  # float64 (n_rows,) exact squared distances to the closest seed
    chunk_costs: np.ndarray  # float64 (chunk_count,) sums of weights * closest
    thresholds: np.ndarray  # float32 (padded rows,) the largest estimate of a hit
    quantization_errors: np.ndarray  # float32 (padded rows,)
    rounding_errors: np.ndarray  # float32 (padded rows,)
    scale: float  # of the `Quantizer`
    relative_error: np.float32
    error_per_scale: np.float32


@helper
def _apply_weight(value: float, weights: np.ndarray, row: int) -> float:
    return value * pointer(weights, 0)[row] if len(weights) else value


@helper
def _sum_chunk_cost(weights: np.ndarray, closest: np.ndarray, first: int) -> float:
    last = min(first + CHUNK, len(closest))
    tail_start, totals = last - (last - first) % 32, splat(0, np.float64, 32)
    for i in range(first, tail_start, 32):
        totals += load(closest, i, 32) * load(weights, i, 32) if len(weights) else load(closest, i, 32)
    total = lane_sum(totals)
    for i in range(tail_start, last):
        total += _apply_weight(closest[i], weights, i)
    return total


@helper
def _to_thresholds(closest: Any, quantization_errors: Any, scale: float, relative_error: float) -> Any:
    distances = sqrt(convert(closest * (scale * scale), np.float32))
    return compute_thresholds(distances, quantization_errors, relative_error)


@helper
def _to_lower_thresholds(
    thresholds: Any, quantization_errors: Any, rounding_errors: Any, relative_error: float
) -> Any:
    """A candidate is certainly closer if its estimate plus its rounding error is below these."""
    radii = sqrt(minimum(thresholds, CLAMPED_ERROR / CHUNK) * (1 - 2 * relative_error))
    radii = maximum(radii - quantization_errors * 2, 0)
    return radii * radii * (1 - relative_error) - rounding_errors


@helper
def _unpack_hits(hits: Pointer, n: int, count: int, indices: Pointer) -> Any:
    """The estimates of hits[n : n + HIT_LANES], infinite past `count`. Writes their rows to `indices`."""
    keys = where(iota(HIT_LANES) < count - n, load(hits, n, HIT_LANES), 0x7F800000)
    store(indices, 0, keys & INDEX_MASK)
    return reinterpret(keys & ~INDEX_MASK, np.float32)


@kernel
def encode_rows(
    start: int,
    stop: int,
    X: np.ndarray,
    shift: np.ndarray,
    scratch: np.ndarray,
    panels: np.ndarray,
    rows: SeedingRows,
) -> None:
    """Fill `panels` for chunks start:stop, and the arrays of `rows` from `chunk_costs` on."""
    (n_rows, n_features), offsets = X.shape, stack_alloc(np.int64, OFFSET_COUNT)
    shift_of, transformed, use_int8 = pointer(shift, 0), pointer(scratch, 0), np.bool_(False)
    for chunk in range(start, stop):
        for first in range(chunk * CHUNK, min((chunk + 1) * CHUNK, n_rows), PANEL):
            store(offsets, 0, minimum(convert(iota(OFFSET_COUNT), np.int64) + first, n_rows - 1) * n_features)
            panel = pointer(panels, first * panels.shape[1])
            encode_panel(
                pointer(X, 0), offsets, n_features, rows.scale, shift_of, use_int8, transformed, panel
            )
            _, _, rounding_errors, quantization_errors = load_metadata(panel, rows.error_per_scale)
            closest = load_partial(rows.min_distances, first, min(PANEL, n_rows - first), PANEL)
            thresholds = _to_thresholds(closest, quantization_errors, rows.scale, rows.relative_error)
            store(rows.thresholds, first, thresholds)
            store(rows.quantization_errors, first, quantization_errors)
            store(rows.rounding_errors, first, rounding_errors)
        rows.chunk_costs[chunk] = _sum_chunk_cost(rows.weights, rows.min_distances, chunk * CHUNK)


@kernel
def draw_rows(
    uniforms: np.ndarray, weights: np.ndarray, closest: np.ndarray, chunk_costs: np.ndarray, out: np.ndarray
) -> bool:
    """Sample a row for each of `uniforms`, in proportion to weights * closest. False if all are zero."""
    total = 0.0
    for chunk in range(len(chunk_costs)):
        total += chunk_costs[chunk]
    for n in range(len(uniforms)):
        # Rounding can leave `target` past the end; the last row with a positive cost is then taken.
        target, index = uniforms[n] * total, 0
        for chunk in range(len(chunk_costs)):
            index = chunk if chunk_costs[chunk] > 0 else index
            if target < chunk_costs[chunk]:
                break
            target -= chunk_costs[chunk]
        else:
            target = np.inf
        for i in range(index * CHUNK, min((index + 1) * CHUNK, len(closest))):
            cost = _apply_weight(pointer(closest, 0)[i], weights, i)
            index = i if cost > 0 else index
            if target < cost:
                break
            target -= cost
        out[n] = index
    return total > 0


@kernel
def find_hits(
    start: int,
    stop: int,
    panels: np.ndarray,
    packed_codes: np.ndarray,
    metadata: np.ndarray,
    rows: SeedingRows,
    hits: np.ndarray,
    hit_counts: np.ndarray,
    with_bounds: bool,
    bounds: np.ndarray,
) -> None:
    """Fill `hits` (chunks, candidates, capacity) and the zeroed `hit_counts` (chunks, candidates).

    `with_bounds`, which requires unweighted rows, also fills `bounds` as `bound_gains` does.
    """
    word_count, count, (_, max_candidates, capacity) = packed_codes.shape[1], hit_counts.shape[1], hits.shape
    lower_sums, upper_sums = stack_alloc(np.float32, FUSED_SIZE), stack_alloc(np.float32, FUSED_SIZE)
    panel_size, bounded_count, scale = panels.shape[1] * PANEL, count if with_bounds else 0, rows.scale
    piece, prefetch_distance = panel_size // -(-count // TILE), max(panel_size, 512)
    for chunk in range(start, stop):
        count_of = pointer(hit_counts, chunk * count)
        for j in range(bounded_count):
            store(lower_sums, j * PANEL, splat(0, np.float32, PANEL))
            store(upper_sums, j * PANEL, splat(0, np.float32, PANEL))
        for first in range(chunk * CHUNK, min((chunk + 1) * CHUNK, len(rows.thresholds)), PANEL):
            panel = pointer(panels, first * panels.shape[1])
            scales, norm_bounds, rounding_errors, quantization_errors = load_metadata(
                panel, rows.error_per_scale
            )
            lower = upper = load(rows.thresholds, first, PANEL)
            if with_bounds:
                lower = _to_lower_thresholds(upper, quantization_errors, rounding_errors, rows.relative_error)
            indices = iota(PANEL) + (first & INDEX_MASK)
            for j in range(0, count, TILE):
                prefetch_span(panel, prefetch_distance + j // TILE * piece, piece)
                products = int16_tile(pointer(panel, METADATA_COUNT * PANEL), packed_codes, j, word_count)
                for r in range(TILE):
                    point = pointer(metadata, (j + r) * METADATA_COUNT)
                    estimates = maximum(compute_estimates(products[r], scales, point) + norm_bounds, 0)
                    if j + r < count:
                        keys = reinterpret(estimates, np.int32) & ~INDEX_MASK | indices
                        out = pointer(hits, (chunk * max_candidates + j + r) * capacity)
                        count_of[j + r] = compress_store(out, count_of[j + r], estimates <= upper, keys)
                    if j + r < bounded_count:
                        min_gains = maximum(lower - point[ROUNDING_ERROR] - estimates, 0)
                        add_to(lower_sums, (j + r) * PANEL, min_gains)
                        add_to(upper_sums, (j + r) * PANEL, maximum(upper - estimates, 0))
        for j in range(bounded_count):
            bounds[0, j, chunk] = lane_sum(load(lower_sums, j * PANEL, PANEL)) * (1 - SUM_ERROR) / scale**2
            bounds[1, j, chunk] = lane_sum(load(upper_sums, j * PANEL, PANEL)) * (1 + SUM_ERROR) / scale**2


@kernel
def bound_gains(
    start: int,
    stop: int,
    positions: np.ndarray,
    metadata: np.ndarray,
    rows: SeedingRows,
    hits: np.ndarray,
    hit_counts: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Fill `bounds` (2, positions, chunks) with the lower and the upper bound on each candidate's gain."""
    indices = stack_alloc(np.int32, HIT_LANES)
    for chunk in range(start, stop):
        first = chunk * CHUNK
        for p in range(len(positions)):
            j = positions[p]
            own_hits, count = pointer(hits, (chunk * hits.shape[1] + j) * hits.shape[2]), hit_counts[chunk, j]
            lower_sum = upper_sum = splat(0, np.float64, HIT_LANES)
            for n in range(0, count, HIT_LANES):
                estimates = _unpack_hits(own_hits, n, count, indices)
                upper = gather(pointer(rows.thresholds, first), indices, HIT_LANES, 1)
                quantization_errors = gather(pointer(rows.quantization_errors, first), indices, HIT_LANES, 1)
                rounding_errors = gather(pointer(rows.rounding_errors, first), indices, HIT_LANES, 1)
                lower = _to_lower_thresholds(upper, quantization_errors, rounding_errors, rows.relative_error)
                min_gain = convert(maximum(lower - metadata[j, ROUNDING_ERROR] - estimates, 0), np.float64)
                max_gain = convert(maximum(upper - estimates, 0), np.float64)
                if len(rows.weights):
                    weight = gather(pointer(rows.weights, first), indices, HIT_LANES, 1)
                    min_gain, max_gain = min_gain * weight, max_gain * weight
                lower_sum, upper_sum = lower_sum + min_gain, upper_sum + max_gain
            bounds[0, p, chunk] = lane_sum(lower_sum) / rows.scale**2
            bounds[1, p, chunk] = lane_sum(upper_sum) / rows.scale**2


@kernel
def compute_gains(
    start: int,
    stop: int,
    X: np.ndarray,
    point: np.ndarray,
    position: int,
    commit: bool,
    rows: SeedingRows,
    hits: np.ndarray,
    hit_counts: np.ndarray,
    gains: np.ndarray,
) -> None:
    """The exact gain in each chunk of `point`, the candidate at `position`. `commit` makes it a seed."""
    n_features, weights, point_of = X.shape[1], rows.weights, pointer(point, 0)
    indices, queue = stack_alloc(np.int32, HIT_LANES), stack_alloc(np.int32, QUEUE_CAPACITY)
    offsets, zeros = stack_alloc(np.int64, EXACT_LANES), stack_alloc(np.int64, EXACT_LANES)
    new_closest, new_thresholds = stack_alloc(np.float64, EXACT_LANES), stack_alloc(np.float32, EXACT_LANES)
    store(zeros, 0, splat(0, np.int64, EXACT_LANES))
    for chunk in range(start, stop):
        first, count, prefetched, gain = chunk * CHUNK, 0, 0, splat(0, np.float64, EXACT_LANES)
        chunk_rows, hit_count = pointer(X, first * n_features), hit_counts[chunk, position]
        closest_of, threshold_of = pointer(rows.min_distances, first), pointer(rows.thresholds, first)
        own_hits = pointer(hits, (chunk * hits.shape[1] + position) * hits.shape[2])
        for n in range(0, hit_count, HIT_LANES):  # seeds added since `find_hits` have lowered thresholds
            estimates = _unpack_hits(own_hits, n, hit_count, indices)
            is_hit = estimates <= minimum(gather(threshold_of, indices, HIT_LANES, 1), 3e38)
            count = compress_store(queue, count, is_hit, load(indices, 0, HIT_LANES))
        store(queue, count, splat(queue[max(count - 1, 0)], np.int32, EXACT_LANES))
        for n in range(0, count, EXACT_LANES):
            while prefetched < min(count, n + 2 * EXACT_LANES + 512 // (n_features + 8)):
                prefetch_span(chunk_rows, queue[prefetched] * n_features, n_features)
                prefetched += 1
            batch = pointer(queue, n)
            store(offsets, 0, convert(load(batch, 0, EXACT_LANES), np.int64) * n_features)
            before = gather(closest_of, batch, EXACT_LANES, 1)
            after = minimum(compute_exact_distances(chunk_rows, offsets, point_of, zeros, n_features), before)
            delta = where(iota(EXACT_LANES) < count - n, before - after, 0)
            gain += delta * gather(pointer(weights, first), batch, EXACT_LANES, 1) if len(weights) else delta
            if commit:
                errors = gather(pointer(rows.quantization_errors, first), batch, EXACT_LANES, 1)
                store(new_closest, 0, after)
                store(new_thresholds, 0, _to_thresholds(after, errors, rows.scale, rows.relative_error))
                for lane in range(EXACT_LANES):
                    closest_of[batch[lane]] = new_closest[lane]
                    threshold_of[batch[lane]] = new_thresholds[lane]
        gains[chunk] = lane_sum(gain)
        if commit and count:
            rows.chunk_costs[chunk] = _sum_chunk_cost(weights, rows.min_distances, first)
