# mypy: ignore-errors
"""Inverse Cholesky factors of a stack of float64 matrices, one program for each matrix."""

import triton
import triton.language as tl


@triton.jit
def invert_cholesky_kernel(work_ptr, factors_ptr, N_FEATURES: tl.constexpr, BLOCK: tl.constexpr):
    """Upper triangles U for which U.T @ C @ U is the identity; a pivot that is not positive gives NaN.

    `work_ptr` holds the symmetric matrices C, and is overwritten. Eliminating column `pivot` from the later
    columns leaves their Schur complement below row `pivot`, and the unscaled U down to that row.
    """
    offset = tl.program_id(0).to(tl.int64) * N_FEATURES * N_FEATURES
    work_ptr += offset
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    for pivot in range(N_FEATURES - 1):
        reciprocal = 1 / tl.load(work_ptr + pivot * (N_FEATURES + 1))
        for first_column in range((pivot + 1) // BLOCK * BLOCK, N_FEATURES, BLOCK):
            j = first_column + columns
            column_mask = (j > pivot) & (j < N_FEATURES)
            multipliers = tl.load(work_ptr + j * N_FEATURES + pivot, mask=column_mask, other=0) * reciprocal
            for first_row in range(0, N_FEATURES, BLOCK):
                i = first_row + rows
                mask = (i < N_FEATURES) & column_mask
                pivot_column = tl.load(work_ptr + i * N_FEATURES + pivot, mask=i < N_FEATURES, other=0)
                values = tl.load(work_ptr + i * N_FEATURES + j, mask=mask, other=0)
                values = tl.where(i == pivot, -multipliers, values - pivot_column * multipliers)
                tl.store(work_ptr + i * N_FEATURES + j, values, mask=mask)
        tl.debug_barrier()  # the next step reads what other threads wrote
    for first_column in range(0, N_FEATURES, BLOCK):
        j = first_column + columns
        pivots = tl.load(work_ptr + j * (N_FEATURES + 1), mask=j < N_FEATURES, other=1)
        scales = 1 / tl.sqrt(tl.where(pivots > 0, pivots, -1))
        for first_row in range(0, N_FEATURES, BLOCK):
            i = first_row + rows
            mask = (i < N_FEATURES) & (j < N_FEATURES)
            values = tl.load(work_ptr + i * N_FEATURES + j, mask=mask, other=0)
            values = tl.where(i < j, values, (i == j).to(tl.float64))
            tl.store(factors_ptr + offset + i * N_FEATURES + j, values * scales, mask=mask)
