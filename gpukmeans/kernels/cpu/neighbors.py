"""Each row's n nearest centers on the CPU, one panel of rows at a time.

The int16 filter bounds each distance from both sides. The centers are distributed round-robin into a few
times n groups. At least n centers are within the n-th smallest of the groups' minimum upper bounds, so only
the centers whose lower bound is within it too are rechecked exactly, and sorted.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.kernels.cpu import small_query
from gpukmeans.kernels.cpu.quantizer import Quantizer
from gpukmeans.kernels.cpu.simd.compress_store import compress_store
from gpukmeans.kernels.cpu.simd.jit import as_contiguous, as_readonly, empty_aligned, helper, kernel
from gpukmeans.kernels.cpu.simd.memory import Pointer, load, pointer, pointer_as, stack_alloc, store
from gpukmeans.kernels.cpu.simd.quantization import (
    BLOCK_COLUMNS,
    BLOCK_SIZE,
    MAX_FEATURES,
    METADATA_COUNT,
    OFFSET_COUNT,
    PANEL,
    ROUNDING_ERROR,
    TILE,
    compute_estimates,
    compute_thresholds,
    compute_upper_bounds,
    encode_panel,
    get_error_bounds,
    int16_tile,
    load_columns,
    load_metadata,
)
from gpukmeans.kernels.cpu.simd.vector import (
    convert,
    iota,
    lane_max,
    maximum,
    minimum,
    reinterpret,
    splat,
    where,
)
from gpukmeans.kernels.portable import neighbors as portable

IGNORED_BITS = 12  # low bits of a float32 bound that `_select_nth` rounds up
INFINITY_BITS = 0x7F800000


class NeighborCenters(NamedTuple):
    values: np.ndarray  # (k, n_features)
    packed_codes: np.ndarray  # int32 (padded k, word_count)
    metadata: np.ndarray  # float32 (padded k, METADATA_COUNT)
    scale: float  # of the `Quantizer`
    shift: np.ndarray  # (n_features,) of the `Quantizer`
    relative_error: np.float32
    error_per_scale: np.float32


class NeighborScratch(NamedTuple):
    columns: np.ndarray  # float64 (n_features + 3, PANEL) for `encode_panel`, then the transposed rows
    panel: np.ndarray  # int32 (1, METADATA_COUNT + word_count, PANEL)
    estimates: np.ndarray  # float32 (k + TILE, PANEL), then the int32 candidate pairs
    group_bounds: np.ndarray  # float32 (group_count, PANEL)
    indices: np.ndarray  # int32 (k, PANEL) each lane's candidates
    distances: np.ndarray  # float64 (k, PANEL) their exact distances


class NeighborKernels(portable.NeighborKernels):
    max_features = MAX_FEATURES

    def find_nearest(self, X: np.ndarray, centers: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
        (k, n_features), centers = centers.shape, as_contiguous(centers)
        if len(X) <= portable.FEW_ROWS:
            return small_query.find_nearest(X, centers, n, self.backend)
        quantizer = Quantizer(centers, self.backend)
        packed_codes, metadata, _ = quantizer.encode(centers, np.arange(k), use_int8=False)
        errors = get_error_bounds(n_features, use_int8=False)
        encoded = NeighborCenters(centers, packed_codes, metadata, quantizer.scale, quantizer.shift, *errors)
        indices, distances = np.empty((len(X), n), np.int32), np.empty((len(X), n))
        group_count = min(k, n * (3 + n_features // 32))  # more groups leave fewer centers to recheck

        def search_span(start: int, stop: int) -> None:
            scratch = NeighborScratch(
                columns=empty_aligned((n_features + 3, PANEL), np.float64),
                panel=quantizer.allocate_panels(1, use_int8=False),
                estimates=empty_aligned((k + TILE, PANEL), np.float32),
                group_bounds=empty_aligned((group_count, PANEL), np.float32),
                indices=empty_aligned((k, PANEL), np.int32),
                distances=empty_aligned((k, PANEL), np.float64),
            )
            _find_nearest(start, stop, as_readonly(X), encoded, scratch, indices, distances)

        work = k * (n_features + 32) / 64 + n * (n_features + 20)
        self.backend.map_spans(search_span, len(X), work, multiple=PANEL)
        return indices, distances


@helper
def _select_nth(values: Pointer, count: int, n: int) -> Any:
    """In each lane, a tight upper bound on the n-th smallest of `count` nonnegative vectors."""
    keys, prefix = pointer_as(values, 0, np.int32), splat(0, np.int32, PANEL)
    for bit in range(30, IGNORED_BITS - 1, -1):
        pivot, rank = prefix | 1 << bit, splat(0, np.int32, PANEL)
        for i in range(count):
            rank = where(load(keys, i * PANEL, PANEL) < pivot, rank + 1, rank)
        prefix = where(rank < n, pivot, prefix)
    return reinterpret(minimum(prefix + (1 << IGNORED_BITS), INFINITY_BITS), np.float32)


@helper
def _sort_lanes(indices: Pointer, distances: Pointer, count: int) -> None:
    """Sort each lane by distance, then index: Batcher's branch-free merge exchange, in Knuth's notation."""
    top_bit = 1
    while 2 * top_bit < count:
        top_bit *= 2
    p = top_bit
    while p:
        q, r, d = top_bit, 0, p
        while d:
            for first in range(r, count - d, 2 * p):
                for low in range(first * PANEL, min(first + p, count - d) * PANEL, PANEL):
                    high = low + d * PANEL
                    a, b = load(distances, low, PANEL), load(distances, high, PANEL)
                    i, j = load(indices, low, PANEL), load(indices, high, PANEL)
                    swap = (a > b) | (a == b) & (i > j)
                    store(distances, low, minimum(a, b))
                    store(distances, high, maximum(a, b))
                    store(indices, low, where(swap, j, i))
                    store(indices, high, where(swap, i, j))
            q, r, d = q >> 1, p, q - p
        p >>= 1


@helper
def _split_pairs_by_lane(pairs: Pointer, count: int, indices: Pointer) -> Any:
    """List each lane's centers in `indices`, from `pairs` of `center * PANEL + lane`. Returns the lengths."""
    lengths = stack_alloc(np.int32, PANEL)
    store(lengths, 0, splat(0, np.int32, PANEL))
    for i in range(count):
        lane = pairs[i] % PANEL
        indices[lengths[lane] * PANEL + lane] = pairs[i] // PANEL
        lengths[lane] += 1
    return load(lengths, 0, PANEL)


@helper
def _compute_lane_distances(columns: Pointer, centers: Pointer, indices: Any, n_features: int) -> Any:
    """The exact distance in each lane from the row in `columns` to the center in `indices`."""
    offsets, block = stack_alloc(np.int64, PANEL), stack_alloc(np.float64, BLOCK_SIZE)
    store(offsets, 0, convert(indices, np.int64) * n_features)
    total = splat(0, np.float64, PANEL)
    for first in range(0, n_features, BLOCK_COLUMNS):
        load_columns(pointer(centers, first), offsets, min(BLOCK_COLUMNS, n_features - first), block)
        for t in range(min(BLOCK_COLUMNS, n_features - first)):
            differences = load(columns, (first + t) * PANEL, PANEL) - load(block, t * PANEL, PANEL)
            total += differences * differences
    return total


@kernel
def _find_nearest(
    start: int,
    stop: int,
    X: np.ndarray,
    centers: NeighborCenters,
    scratch: NeighborScratch,
    out_indices: np.ndarray,
    out_distances: np.ndarray,
) -> None:
    (k, n_features), n, relative_error = centers.values.shape, out_indices.shape[1], centers.relative_error
    codes, metadata, estimates = centers.packed_codes, centers.metadata, scratch.estimates
    bounds = scratch.group_bounds
    columns, panel, shift = pointer(scratch.columns, 0), pointer(scratch.panel, 0), pointer(centers.shift, 0)
    transformed, pairs = pointer_as(columns, 0, np.float32), pointer_as(estimates, 0, np.int32)
    indices, distances = pointer(scratch.indices, 0), pointer(scratch.distances, 0)
    offsets = stack_alloc(np.int64, OFFSET_COUNT)
    for first in range(start, stop, PANEL):
        rows, size = pointer(X, first * n_features), min(PANEL, stop - first)
        store(offsets, 0, convert(minimum(iota(OFFSET_COUNT), size - 1), np.int64) * n_features)
        encode_panel(rows, offsets, n_features, centers.scale, shift, np.bool_(False), transformed, panel)
        scales, norm_bounds, rounding_errors, quantization_errors = load_metadata(
            panel, centers.error_per_scale
        )
        for j in range(0, k, TILE):
            products = int16_tile(pointer(panel, METADATA_COUNT * PANEL), codes, j, codes.shape[1])
            for r in range(TILE):
                lower = compute_estimates(products[r], scales, pointer(metadata, (j + r) * METADATA_COUNT))
                store(estimates, (j + r) * PANEL, lower + norm_bounds)
        for group in range(len(bounds)):
            smallest = splat(np.inf, np.float32, PANEL)
            for j in range(group, k, len(bounds)):
                error = pointer(metadata, j * METADATA_COUNT)[ROUNDING_ERROR]
                smallest = minimum(maximum(load(estimates, j * PANEL, PANEL), 0) + error, smallest)
            store(bounds, group * PANEL, smallest)
        squares = _select_nth(bounds, len(bounds), n) + rounding_errors
        radii = compute_upper_bounds(squares, quantization_errors, relative_error)
        thresholds = compute_thresholds(radii, quantization_errors, relative_error)
        thresholds, count = where(iota(PANEL) < size, thresholds, -np.inf), 0
        for j in range(0, k * PANEL, PANEL):
            count = compress_store(pairs, count, load(estimates, j, PANEL) <= thresholds, iota(PANEL) + j)
        lengths = _split_pairs_by_lane(pairs, count, indices)
        load_columns(rows, offsets, n_features, columns)
        for i in range(lane_max(lengths)):
            candidates = where(lengths > i, load(indices, i * PANEL, PANEL), 0)
            exact = _compute_lane_distances(columns, pointer(centers.values, 0), candidates, n_features)
            store(distances, i * PANEL, where(lengths > i, exact, np.inf))
        _sort_lanes(indices, distances, lane_max(lengths))
        for lane in range(size):
            index_of = pointer(out_indices, (first + lane) * n)
            distance_of = pointer(out_distances, (first + lane) * n)
            for i in range(n):
                index_of[i], distance_of[i] = indices[i * PANEL + lane], distances[i * PANEL + lane]
