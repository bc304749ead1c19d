# mypy: ignore-errors
"""Moments of the rows that `compact_responsibilities_kernel` listed, added in a fixed order.

Each span of a chunk has its own float64 partial sums: all sizes, then all sums, then all squares.
"""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets
from gpukmeans.kernels.cuda.programs.mixture_costs import GRANULE, convert_values, get_capacity, split_tf32


@triton.jit
def load_differences(row_ptrs, row_mask, origin_ptr, features, N_FEATURES: tl.constexpr):
    mask = (features < N_FEATURES)[None, :]
    origin = tl.load(origin_ptr + features[None, :], mask=mask, other=0)
    x = tl.load(row_ptrs[:, None] + features[None, :], mask=row_mask[:, None] & mask, other=0)
    return convert_values(x, origin.dtype) - origin


@triton.jit
def add_product(total, left, right):
    if total.dtype.is_fp32():
        left_high, left_low = split_tf32(left)
        right_high, right_low = split_tf32(right)
        product = tl.dot(left_low, right_high, input_precision="tf32")
        product = tl.dot(left_high, right_low, product, input_precision="tf32")
        # Tensor cores truncate, which would bias a long sum, so `total` is not their accumulator.
        total += tl.dot(left_high, right_high, product, input_precision="tf32")
    else:
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=tl.float64)
    return total


@triton.jit
def add_in_place(pointers, values, mask):
    tl.store(pointers, tl.load(pointers, mask=mask) + values, mask=mask)


@triton.jit
def accumulate_moments_kernel(
    x_ptr,
    origins_ptr,
    responsibilities_ptr,
    indices_ptr,
    counts_ptr,
    partials_ptr,
    n_components,
    granule_count,
    span_granules,
    N_FEATURES: tl.constexpr,
    CROSS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """One program for each span, component and tile of the squares. Only the upper triangle is computed."""
    dtype: tl.constexpr = origins_ptr.dtype.element_ty
    SIDE: tl.constexpr = (N_FEATURES + BLOCK_D - 1) // BLOCK_D
    TILES: tl.constexpr = SIDE * SIDE if CROSS else SIDE
    SQUARES: tl.constexpr = N_FEATURES * N_FEATURES if CROSS else N_FEATURES
    list_index, tile_index = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    span, component = list_index // n_components, list_index % n_components
    tile_row, tile_column = tile_index // SIDE, tile_index % SIDE
    count = tl.load(counts_ptr + list_index)
    if (count == 0) | (tile_row > tile_column):
        return
    first_row = span * span_granules * GRANULE
    offset = component * get_capacity(granule_count) + first_row
    origin_ptr = origins_ptr + component * N_FEATURES
    features = tile_column * BLOCK_D + tl.arange(0, BLOCK_D)
    left_features = tile_row * BLOCK_D + tl.arange(0, BLOCK_D)
    sizes = tl.zeros((BLOCK_M, 1), dtype)
    sums = tl.zeros((BLOCK_M, BLOCK_D), dtype)
    squares = tl.zeros((BLOCK_D if CROSS else BLOCK_M, BLOCK_D), dtype)
    for start in range(0, count, BLOCK_M):
        entries = start + tl.arange(0, BLOCK_M)
        mask = entries < count
        indices = tl.load(indices_ptr + offset + entries, mask=mask, other=0).to(tl.int64)
        row_ptrs = x_ptr + first_row * N_FEATURES + indices * N_FEATURES
        weights = tl.load(responsibilities_ptr + offset + entries[:, None], mask=mask[:, None], other=0)
        differences = load_differences(row_ptrs, mask, origin_ptr, features, N_FEATURES)
        weighted = differences * weights
        sizes += weights
        sums += weighted
        if CROSS:
            if SIDE > 1:
                differences = load_differences(row_ptrs, mask, origin_ptr, left_features, N_FEATURES)
            squares = add_product(squares, tl.trans(differences), weighted)
        else:
            squares = tl.fma(weighted, differences, squares)
    sizes_ptr = partials_ptr + span * n_components * (1 + N_FEATURES + SQUARES)
    sums_ptr = sizes_ptr + n_components + component * N_FEATURES
    squares_ptr = sizes_ptr + n_components.to(tl.int64) * (1 + N_FEATURES) + component * SQUARES
    feature_mask = features < N_FEATURES
    if tile_index == 0:
        add_in_place(sizes_ptr + component, tl.sum(sizes.to(tl.float64)), None)
    if tile_row == 0:
        add_in_place(sums_ptr + features, tl.sum(sums.to(tl.float64), axis=0), feature_mask)
    if CROSS:
        square_ptrs = squares_ptr + left_features[:, None] * N_FEATURES + features[None, :]
        square_mask = (left_features < N_FEATURES)[:, None] & feature_mask[None, :]
        add_in_place(square_ptrs, squares.to(tl.float64), square_mask)
    else:
        add_in_place(squares_ptr + features, tl.sum(squares.to(tl.float64), axis=0), feature_mask)


@triton.jit
def reduce_moments_kernel(
    partials_ptr,
    energy_sums_ptr,
    totals_ptr,
    span_count,
    item_count,
    energy_count,
    n_components,
    N_FEATURES: tl.constexpr,
    CROSS: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_I: tl.constexpr,
):
    """Add the spans' partial sums, and mirror the upper triangles. The total energy follows the moments."""
    items = get_tile_offsets(tl.program_id(0), BLOCK_I)
    sources = items
    if CROSS:
        square = items - n_components.to(tl.int64) * (1 + N_FEATURES)
        row, column = square // N_FEATURES % N_FEATURES, square % N_FEATURES
        sources += tl.where((square >= 0) & (row > column), (column - row) * (N_FEATURES - 1), 0)
    totals = tl.zeros((BLOCK_S, BLOCK_I), tl.float64)
    for start in range(0, span_count, BLOCK_S):
        spans = (start + tl.arange(0, BLOCK_S)[:, None]).to(tl.int64)
        mask = (spans < span_count) & (items < item_count)[None, :]
        totals += tl.load(partials_ptr + spans * item_count + sources[None, :], mask=mask, other=0)
    tl.store(totals_ptr + items, tl.sum(totals, axis=0), mask=items < item_count)
    if tl.program_id(0) == 0:
        free_energies = tl.zeros((BLOCK_S * BLOCK_I,), tl.float64)
        for start in range(0, energy_count, BLOCK_S * BLOCK_I):
            entries = start + tl.arange(0, BLOCK_S * BLOCK_I)
            free_energies += tl.load(energy_sums_ptr + entries, mask=entries < energy_count, other=0)
        tl.store(totals_ptr + item_count, tl.sum(free_energies))
