# mypy: ignore-errors
"""float32 distances from float16 tensor-core products, by Ozaki splitting.

Each shifted row is scaled by a power of two to a norm just under 2**12, and split into float16 integers and
float16 fractions. Sums of products of the integers stay below 2**24, so tensor cores add them exactly, and
only the terms with a fraction, about 2**-11 of the total, are rounded. Packed arrays are padded.
"""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets, load_columns

TILE_CENTERS = tl.constexpr(64)
NORM_BITS = tl.constexpr(12)
NORM_HEADROOM = tl.constexpr(1.125)  # of the squared norm, which rounding to integers can raise
MAX_NORM_EXPONENT = tl.constexpr(40)  # beyond 2**±40 a row's terms could leave float32's range
CANCELLATION = tl.constexpr(2.0**-7)  # a smaller squared distance over the squared norms has too few digits


@triton.jit
def _load_shifted(row_ptrs, origin_ptr, mask, columns, N_FEATURES: tl.constexpr):
    origin = tl.load(origin_ptr + columns, mask=columns < N_FEATURES, other=0)
    return tl.where(mask[:, None], load_columns(row_ptrs, mask, columns, N_FEATURES) - origin[None, :], 0.0)


@triton.jit
def split_rows_kernel(
    x_ptr, is_excluded_ptr, origin_ptr, parts_ptr, metadata_ptr, n_rows,
    N_FEATURES: tl.constexpr, DEPTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A row's `parts` are DEPTH integers, then DEPTH fractions. Its `metadata` are its scale, and half its
    squared norm as a sum of two float32 values, the first NaN for an excluded or out-of-range row."""
    rows = get_tile_offsets(tl.program_id(0), BLOCK_M)
    row_ptrs, mask = x_ptr + rows * N_FEATURES, rows < n_rows
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float64)
    for first in range(0, DEPTH, BLOCK_K):
        shifted = _load_shifted(row_ptrs, origin_ptr, mask, first + tl.arange(0, BLOCK_K), N_FEATURES)
        squares = tl.fma(shifted, shifted, squares)
    squared_norms = tl.sum(squares, axis=1)
    exponents = (((squared_norms * NORM_HEADROOM).to(tl.int64, bitcast=True) >> 52) - 1021) >> 1
    is_in_range = tl.abs(exponents) <= MAX_NORM_EXPONENT
    exponents = tl.where(is_in_range, exponents - NORM_BITS, 0)
    scales = ((1023 + exponents) << 52).to(tl.float64, bitcast=True)
    factors = tl.where(is_in_range, ((1023 - exponents) << 52).to(tl.float64, bitcast=True), 0.0)
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float64)
    for first in range(0, DEPTH, BLOCK_K):
        columns = first + tl.arange(0, BLOCK_K)
        scaled = _load_shifted(row_ptrs, origin_ptr, mask, columns, N_FEATURES) * factors[:, None]
        integers = tl.floor(scaled.to(tl.float32) + 0.5).to(tl.float16)
        wide_integers = integers.to(tl.float32).to(tl.float64)
        fractions = (scaled - wide_integers).to(tl.float32).to(tl.float16)
        part_ptrs = parts_ptr + rows[:, None] * (2 * DEPTH) + columns[None, :]
        tl.store(part_ptrs, integers)
        tl.store(part_ptrs + DEPTH, fractions)
        rounded = wide_integers + fractions.to(tl.float32).to(tl.float64)
        squares = tl.fma(rounded, rounded, squares)
    half_norms = tl.sum(squares, axis=1) * (0.5 * scales * scales)
    high = half_norms.to(tl.float32)
    is_usable = is_in_range | (squared_norms == 0)
    if is_excluded_ptr is not None:
        is_usable &= tl.load(is_excluded_ptr + rows, mask=mask, other=0) == 0
    tl.store(metadata_ptr + 3 * rows, scales.to(tl.float32))
    tl.store(metadata_ptr + 3 * rows + 1, tl.where(is_usable, high, float("nan")))
    tl.store(metadata_ptr + 3 * rows + 2, (half_norms - high.to(tl.float64)).to(tl.float32))


@triton.jit
def _load_metadata(metadata_ptr, rows):
    pointers = metadata_ptr + 3 * rows
    return tl.load(pointers), tl.load(pointers + 1), tl.load(pointers + 2)


@triton.jit
def product_table_kernel(
    row_parts_ptr, row_metadata_ptr, center_parts_ptr, center_metadata_ptr,
    table_ptr, inexact_counts_ptr, n_rows, n_centers, step_count,
    COSINE: tl.constexpr, CENTER_MULTIPLE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Distances as `direct_table_kernel` defines them, or -1 where they would be inexact.

    `inexact_counts_ptr` receives the (tiles of TILE_CENTERS centers, rows) counts of the latter.
    """
    depth = step_count * BLOCK_K  # not a constant, or ptxas unrolls the whole loop and spills
    n_centers = n_centers // CENTER_MULTIPLE * CENTER_MULTIPLE  # unchanged, but now it allows vector stores
    tile_count = tl.cdiv(n_centers, TILE_CENTERS)
    column_tile = tl.program_id(0) % tile_count
    rows, columns = (
        get_tile_offsets(tl.program_id(0) // tile_count, BLOCK_M),
        get_tile_offsets(column_tile, TILE_CENTERS),
    )
    row_ptrs = row_parts_ptr + rows[:, None] * (2 * depth) + tl.arange(0, BLOCK_K)[None, :]
    center_ptrs = center_parts_ptr + columns[None, :] * (2 * depth) + tl.arange(0, BLOCK_K)[:, None]
    coarse, fine = (
        tl.zeros((BLOCK_M, TILE_CENTERS), tl.float32),
        tl.zeros((BLOCK_M, TILE_CENTERS), tl.float32),
    )
    for first in range(0, depth, BLOCK_K):
        row_integers, row_fractions = tl.load(row_ptrs + first), tl.load(row_ptrs + depth + first)
        center_integers, center_fractions = tl.load(center_ptrs + first), tl.load(center_ptrs + depth + first)
        coarse = tl.dot(row_integers, center_integers, coarse)
        fine = tl.dot(row_integers, center_fractions, fine)
        fine = tl.dot(row_fractions, center_integers, fine)
        fine = tl.dot(row_fractions, center_fractions, fine)
    row_scales, row_high, row_low = _load_metadata(row_metadata_ptr, rows[:, None])
    center_scales, center_high, center_low = _load_metadata(center_metadata_ptr, columns[None, :])
    high = row_high + center_high
    low = tl.minimum(row_high, center_high) - (high - tl.maximum(row_high, center_high))  # Fast2Sum
    scales = -row_scales * center_scales
    half_squares = tl.fma(scales, coarse, high) + tl.fma(scales, fine, low + row_low + center_low)
    distances = half_squares if COSINE else tl.sqrt(2.0 * half_squares)
    is_accurate = half_squares >= CANCELLATION * high  # false for NaN
    distances = tl.where(is_accurate, distances, -1.0)
    counts = tl.sum(((distances < 0) & (columns < n_centers)[None, :]).to(tl.int32), axis=1)
    tl.store(inexact_counts_ptr + column_tile.to(tl.int64) * n_rows + rows, counts, mask=rows < n_rows)
    mask = (rows < n_rows)[:, None] & (columns < n_centers)[None, :]
    tl.store(table_ptr + rows[:, None] * n_centers + columns[None, :], distances, mask=mask)
