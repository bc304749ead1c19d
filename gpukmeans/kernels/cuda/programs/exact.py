# mypy: ignore-errors
"""The exact distance: float64 direct differences, squared and added in column order."""

import triton
import triton.language as tl


@triton.jit
def get_tile_offsets(index, SIZE: tl.constexpr):
    """The int64 offsets in tile number `index`."""
    return index.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def to_float64(values):
    if values.dtype.is_bf16():
        values = values.to(tl.float32)
    return values.to(tl.float64)


@triton.jit
def load_columns(row_ptrs, mask, columns, N_FEATURES: tl.constexpr):
    """Some columns of the rows that `row_ptrs` point to, as float64; 0 outside the array."""
    mask = mask[:, None] & (columns < N_FEATURES)[None, :]
    return to_float64(tl.load(row_ptrs[:, None] + columns[None, :], mask=mask, other=0))


@triton.jit
def add_squares(total, values):
    """Add the squares of four columns, in order."""
    even, odd = tl.split(tl.reshape(values * values, (values.shape[0], 2, 2)))
    square0, square2 = tl.split(even)
    square1, square3 = tl.split(odd)
    return total + square0 + square1 + square2 + square3


@triton.jit
def squared_distances(row_ptrs, other_ptrs, mask, N_FEATURES: tl.constexpr):
    """Between the rows that two vectors of pointers point to; 0 outside `mask`."""
    total = tl.zeros(mask.shape, tl.float64)
    unrolled: tl.constexpr = 4 if other_ptrs.dtype.element_ty.is_fp64() else 8  # a cache line is in flight
    for first in tl.range(0, N_FEATURES, 4, loop_unroll_factor=unrolled):  # four columns make one vector load
        columns = first + tl.arange(0, 4)
        differences = load_columns(row_ptrs, mask, columns, N_FEATURES)
        differences -= load_columns(other_ptrs, mask, columns, N_FEATURES)
        total = add_squares(total, differences)
    return total


@triton.jit
def own_distances_kernel(
    x_ptr, centers_ptr, labels_ptr, distances_ptr, n_rows, N_FEATURES: tl.constexpr, BLOCK_M: tl.constexpr
):
    rows = get_tile_offsets(tl.program_id(0), BLOCK_M)
    mask = rows < n_rows
    labels = tl.zeros((BLOCK_M,), tl.int64)
    if labels_ptr is not None:
        labels = tl.load(labels_ptr + rows, mask=mask, other=0).to(tl.int64)
    distances = squared_distances(
        x_ptr + rows * N_FEATURES, centers_ptr + labels * N_FEATURES, mask, N_FEATURES
    )
    tl.store(distances_ptr + rows, distances, mask=mask)
