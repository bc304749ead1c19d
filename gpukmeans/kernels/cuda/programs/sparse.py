# mypy: ignore-errors
"""Estimates of squared distances from CSR rows to dense points: float64 sums in column order."""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import add_squares, get_tile_offsets, load_columns


@triton.jit
def sum_squares_kernel(points_ptr, norms_ptr, n_points, n_features, BLOCK_M: tl.constexpr):
    points = get_tile_offsets(tl.program_id(0), BLOCK_M)
    mask, norms = points < n_points, tl.zeros((BLOCK_M,), tl.float64)
    for first in tl.range(0, n_features, 4, loop_unroll_factor=8):
        values = load_columns(points_ptr + points * n_features, mask, first + tl.arange(0, 4), n_features)
        norms = add_squares(norms, values)
    tl.store(norms_ptr + points, norms, mask=mask)


@triton.jit
def sparse_estimates_kernel(
    values_ptr, columns_ptr, starts_ptr, transposed_ptr, point_norms_ptr, estimates_ptr, norms_ptr,
    n_rows, n_points, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """(|x|² + |c|²) - 2 x·c and |x|². `transposed_ptr` has the points as (features, n_points)."""
    tile_count = tl.cdiv(n_points, BLOCK_N)
    rows = get_tile_offsets(tl.program_id(0) // tile_count, BLOCK_M)[:, None]
    points = get_tile_offsets(tl.program_id(0) % tile_count, BLOCK_N)[None, :]
    row_mask, point_mask = rows < n_rows, points < n_points
    starts = tl.load(starts_ptr + rows, mask=row_mask, other=0)
    lengths = tl.load(starts_ptr + rows + 1, mask=row_mask, other=0) - starts
    norms, products = tl.zeros((BLOCK_M, 1), tl.float64), tl.zeros((BLOCK_M, BLOCK_N), tl.float64)
    for entry in tl.range(0, tl.max(lengths), loop_unroll_factor=4):
        is_stored = entry < lengths
        values = tl.load(values_ptr + starts + entry, mask=is_stored, other=0).to(tl.float64)
        columns = tl.load(columns_ptr + starts + entry, mask=is_stored, other=0).to(tl.int64)
        factors = tl.load(transposed_ptr + columns * n_points + points, mask=is_stored & point_mask, other=0)
        norms += values * values
        products += factors.to(tl.float64) * values
    estimates = (norms + tl.load(point_norms_ptr + points, mask=point_mask, other=0)) - 2.0 * products
    tl.store(estimates_ptr + rows * n_points + points, estimates, mask=row_mask & point_mask)
    tl.store(norms_ptr + rows, norms, mask=row_mask & (tl.program_id(0) % tile_count == 0))
