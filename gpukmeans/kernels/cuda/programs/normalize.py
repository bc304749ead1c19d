# mypy: ignore-errors
"""Rows scaled to unit length, with the portable kernel's roundings."""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import add_squares, get_tile_offsets, load_columns


@triton.jit
def _compute_squared_norms(row_ptrs, mask, factors, N_FEATURES: tl.constexpr):
    total = tl.zeros(mask.shape, tl.float64)
    for first in range(0, N_FEATURES, 4):
        values = load_columns(row_ptrs, mask, first + tl.arange(0, 4), N_FEATURES)
        total = add_squares(total, values * factors[:, None])
    return total


@triton.jit
def normalize_kernel(
    x_ptr, out_ptr, n_rows, UNDERFLOW_LIMIT: tl.constexpr, UNDERFLOW_SCALE: tl.constexpr,
    TOLERANCE: tl.constexpr, N_FEATURES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """The three float constants go through `tl.full`, because a bare constant would be float32."""
    rows = get_tile_offsets(tl.program_id(0), BLOCK_M)
    row_ptrs, mask, factors = x_ptr + rows * N_FEATURES, rows < n_rows, tl.full((BLOCK_M,), 1.0, tl.float64)
    squares = _compute_squared_norms(row_ptrs, mask, factors, N_FEATURES)
    underflows = mask & (squares < tl.full((), UNDERFLOW_LIMIT, tl.float64))
    if tl.max(underflows.to(tl.int32), axis=0) != 0:
        factors = tl.where(underflows, tl.full((), UNDERFLOW_SCALE, tl.float64), factors)
        squares = _compute_squared_norms(row_ptrs, mask, factors, N_FEATURES)
    needs_scaling = tl.abs(squares - 1.0) > tl.full((), TOLERANCE, tl.float64)
    norms = tl.where(needs_scaling & (squares > 0) & (squares < float("inf")), tl.sqrt(squares), 1.0)
    for first in range(0, N_FEATURES, BLOCK_D):
        columns = first + tl.arange(0, BLOCK_D)
        values = load_columns(row_ptrs, mask, columns, N_FEATURES) * factors[:, None] / norms[:, None]
        cell_ptrs = out_ptr + rows[:, None] * N_FEATURES + columns[None, :]
        cell_mask = mask[:, None] & (columns < N_FEATURES)[None, :]
        tl.store(cell_ptrs, values.to(out_ptr.dtype.element_ty), mask=cell_mask)
