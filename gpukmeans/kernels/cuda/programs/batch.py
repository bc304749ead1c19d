# mypy: ignore-errors
"""Exact distances within each problem of a batch. A program takes one tile of one problem's rows."""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets, to_float64


@triton.jit
def batch_distances_kernel(
    x_ptr, points_ptr, out_ptr, n_rows, n_points,
    N_FEATURES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Fill the (problems, n_points, n_rows) output. `points_ptr` holds indices of each problem's rows."""
    tile_count = tl.cdiv(n_rows, BLOCK_M)
    problem = (tl.program_id(0) // tile_count).to(tl.int64)
    rows = get_tile_offsets(tl.program_id(0) % tile_count, BLOCK_M)
    x_ptr += problem * n_rows * N_FEATURES
    row_ptrs = x_ptr + tl.minimum(rows, n_rows - 1) * N_FEATURES
    for first in range(0, n_points, BLOCK_N):
        slots = first + tl.arange(0, BLOCK_N)
        points = tl.load(points_ptr + problem * n_points + slots, mask=slots < n_points, other=0)
        distances = tl.zeros((BLOCK_M, BLOCK_N), tl.float64)
        for column in range(N_FEATURES):
            point_values = to_float64(tl.load(x_ptr + points * N_FEATURES + column))
            differences = to_float64(tl.load(row_ptrs + column))[:, None] - point_values[None, :]
            distances += differences * differences
        mask = (rows < n_rows)[:, None] & (slots < n_points)[None, :]
        tl.store(
            out_ptr + (problem * n_points + slots)[None, :] * n_rows + rows[:, None], distances, mask=mask
        )
