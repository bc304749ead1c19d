# mypy: ignore-errors
"""Segmented sums of a distance table, reduced to the three numbers that a silhouette keeps per row."""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets


@triton.jit
def accumulate_runs_kernel(
    table_ptr, table_stride, labels_ptr, own_ptr, open_ptr, nearest_ptr, n_rows,
    run_bounds_ptr, clusters_ptr, sizes_ptr, run_count, complete_run_count,
    TRANSPOSED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """`RowGroup.accumulate` for BLOCK_M rows, which are the columns of the table if TRANSPOSED."""
    rows = get_tile_offsets(tl.program_id(0), BLOCK_M)
    mask = rows < n_rows
    labels = tl.load(labels_ptr + rows, mask=mask, other=0)
    own = tl.load(own_ptr + rows, mask=mask, other=0)
    carry = tl.load(open_ptr + rows, mask=mask, other=0)
    nearest = tl.load(nearest_ptr + rows, mask=mask, other=0)
    row_ptrs = table_ptr + (rows if TRANSPOSED else rows * table_stride)
    for run in range(run_count):
        stop = tl.load(run_bounds_ptr + run + 1)
        sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float64)
        for first in range(tl.load(run_bounds_ptr + run), stop, BLOCK_N):
            columns = first + tl.arange(0, BLOCK_N).to(tl.int64)
            pointers = row_ptrs[:, None] + (columns * table_stride if TRANSPOSED else columns)[None, :]
            sums += tl.load(pointers, mask=mask[:, None] & (columns < stop)[None, :], other=0).to(tl.float64)
        carry += tl.sum(sums, axis=1)
        if run < complete_run_count:
            is_own = labels == tl.load(clusters_ptr + run)
            own = tl.where(is_own, carry, own)
            nearest = tl.where(is_own, nearest, tl.minimum(nearest, carry / tl.load(sizes_ptr + run)))
            carry = tl.zeros((BLOCK_M,), tl.float64)
    tl.debug_barrier()  # several threads load each value that is overwritten here
    tl.store(own_ptr + rows, own, mask=mask)
    tl.store(open_ptr + rows, carry, mask=mask)
    tl.store(nearest_ptr + rows, nearest, mask=mask)
