# mypy: ignore-errors
"""Euclidean and cosine distances from every row to every center, by direct differences."""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets, load_columns, squared_distances
from gpukmeans.kernels.cuda.programs.register_tile import (
    GRID_M,
    GRID_N,
    THREADS,
    add_offsets,
    get_panel_columns,
    get_thread_indices,
    get_tile_rows,
    sum_differences,
)
from gpukmeans.kernels.cuda.programs.split_product import TILE_CENTERS

MIN_FLOAT32_SUM = tl.constexpr(2.0**-103)  # tiny / eps: a smaller sum may have lost digits to underflow
MAX_REPAIRED_PAIRS = tl.constexpr(32)  # in a tile: with more, recomputing the whole tile is faster


@triton.jit
def find_zero_rows_kernel(
    x_ptr, is_zero_ptr, n_rows, N_FEATURES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr
):
    rows = get_tile_offsets(tl.program_id(0), BLOCK_M)
    mask, is_nonzero = rows < n_rows, tl.zeros((BLOCK_M, BLOCK_K), tl.int32)
    for first in range(0, N_FEATURES, BLOCK_K):
        values = load_columns(x_ptr + rows * N_FEATURES, mask, first + tl.arange(0, BLOCK_K), N_FEATURES)
        is_nonzero |= (values != 0).to(tl.int32)
    tl.store(is_zero_ptr + rows, (tl.max(is_nonzero, axis=1) == 0).to(tl.int8), mask=mask)


@triton.jit
def _store_distances(
    table_ptr, zero_rows_ptr, zero_centers_ptr, n_rows, n_centers, squares, rows, columns, mask
):  # fmt: skip
    if zero_rows_ptr is None:
        distances = tl.sqrt(squares)
    else:
        is_zero = tl.load(add_offsets(zero_rows_ptr, tl.minimum(rows, n_rows - 1)))
        is_zero |= tl.load(add_offsets(zero_centers_ptr, tl.minimum(columns, n_centers - 1)))
        distances = tl.where(is_zero != 0, 1.0, squares * 0.5)
    pointers = add_offsets(table_ptr, rows * n_centers + columns)
    tl.store(pointers, distances.to(table_ptr.dtype.element_ty), mask=mask)


@triton.jit
def _pack_bits(flags):
    """An int64 for each thread, with bit `m * THREAD_N + n` set where `flags[thread, m, n]` is."""
    rows, columns = tl.arange(0, flags.shape[1]), tl.arange(0, flags.shape[2])
    bits = tl.full((), 1, tl.int64) << (rows[None, :, None] * flags.shape[2] + columns[None, None, :])
    return tl.sum(tl.sum(tl.where(flags, bits, 0), axis=2), axis=1)


@triton.jit
def _find_lowest_bit(bits):
    """The index of the lowest set bit, from the exponent of its float32 value; 0 if no bit is set."""
    exponent = ((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255
    return tl.maximum(exponent - 127, 0)


@triton.jit
def direct_table_kernel(
    x_ptr, centers_ptr, panels_ptr, table_ptr, zero_rows_ptr, zero_centers_ptr, inexact_counts_ptr,
    n_rows, n_centers,
    N_FEATURES: tl.constexpr, THREAD_M: tl.constexpr, THREAD_N: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Euclidean distances, or cosine distances if the masks of zero rows and zero centers are given.

    With `inexact_counts_ptr`, only the entries that `product_table_kernel` marked need to be computed.
    """
    panel_count = tl.cdiv(n_centers, THREAD_N * GRID_N)
    block, panel = tl.program_id(0) // panel_count, tl.program_id(0) % panel_count
    rows, first_column = get_tile_rows(block, THREAD_M), panel * (THREAD_N * GRID_N)
    columns = first_column + get_panel_columns(THREAD_N)
    inexact_count = MAX_REPAIRED_PAIRS + 1
    if inexact_counts_ptr is not None:
        block_rows = get_tile_offsets(block, THREAD_M * GRID_M)[None, :]
        tiles = get_tile_offsets(panel, THREAD_N * GRID_N // TILE_CENTERS)[:, None]
        count_mask = (block_rows < n_rows) & (tiles * TILE_CENTERS < n_centers)
        inexact_count = tl.sum(tl.load(inexact_counts_ptr + tiles * n_rows + block_rows, count_mask, 0))
    pending = tl.zeros((THREADS,), tl.int64)
    if inexact_count > MAX_REPAIRED_PAIRS:
        squares = sum_differences(x_ptr, panels_ptr, rows, n_rows, panel, True, N_FEATURES, THREAD_N, UNROLL)
        mask = (rows < n_rows) & (columns < n_centers)
        _store_distances(
            table_ptr, zero_rows_ptr, zero_centers_ptr, n_rows, n_centers, squares, rows, columns, mask
        )
        if squares.dtype.is_fp32():
            pending = _pack_bits(mask & ((squares < MIN_FLOAT32_SUM) | (squares == float("inf"))))
    elif inexact_count > 0:
        # Clamped, not masked: registers that both branches share would stay live during the sums above.
        offsets = tl.minimum(rows, n_rows - 1) * n_centers + tl.minimum(columns, n_centers - 1)
        is_inexact = tl.load(add_offsets(table_ptr, offsets)) < 0
        pending = _pack_bits(tl.where(rows < n_rows, is_inexact, False) & (columns < n_centers))
    if table_ptr.dtype.element_ty.is_fp32():
        thread_m, thread_n = get_thread_indices()
        while tl.max((pending != 0).to(tl.int32), axis=0) != 0:  # each thread recomputes one pair in float64
            tl.debug_barrier()  # orders the store below after the accesses above
            bit, is_pending = _find_lowest_bit(pending), pending != 0
            row = block.to(tl.int64) * (THREAD_M * GRID_M) + thread_m + bit // THREAD_N * GRID_M
            center = first_column.to(tl.int64) + thread_n + bit % THREAD_N * GRID_N
            row_ptrs, center_ptrs = x_ptr + row * N_FEATURES, centers_ptr + center * N_FEATURES
            exact = squared_distances(row_ptrs, center_ptrs, is_pending, N_FEATURES)
            _store_distances(
                table_ptr, zero_rows_ptr, zero_centers_ptr, n_rows, n_centers,
                exact[:, None, None], row[:, None, None], center[:, None, None], is_pending[:, None, None],
            )  # fmt: skip
            pending &= pending - 1
