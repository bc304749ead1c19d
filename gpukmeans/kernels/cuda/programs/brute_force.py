# mypy: ignore-errors
"""Each row's nearest center by direct differences, for rows of few columns."""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets, to_float64


@triton.jit
def _find_two_nearest(row_ptrs, centers_ptr, n_centers, N_FEATURES: tl.constexpr, EXACT: tl.constexpr):
    """The label and the two least squared distances: the exact ones if EXACT, else in float32."""
    dtype: tl.constexpr = tl.float64 if EXACT else tl.float32
    columns = ()
    for column in tl.static_range(N_FEATURES):
        values = tl.load(row_ptrs + column)
        columns = columns + (to_float64(values) if EXACT else values.to(tl.float32),)
    labels = tl.zeros(row_ptrs.shape, tl.int32)
    best = tl.full(row_ptrs.shape, float("inf"), dtype)
    second = best
    for index in range(n_centers):
        total = tl.zeros(row_ptrs.shape, dtype)
        for column in tl.static_range(N_FEATURES):
            difference = columns[column] - tl.load(centers_ptr + column).to(dtype)
            total = total + difference * difference if EXACT else tl.fma(difference, difference, total)
        centers_ptr += N_FEATURES
        second = tl.minimum(second, tl.maximum(best, total))
        labels = tl.where(total < best, index, labels)
        best = tl.minimum(best, total)
    return labels, best, second


@triton.jit
def brute_force_kernel(
    x_ptr, centers_ptr, labels_ptr, halt_ptr, n_rows, n_centers,
    N_FEATURES: tl.constexpr, BLOCK_M: tl.constexpr, FITS_FLOAT32: tl.constexpr,
):  # fmt: skip
    """Each problem has `n_rows`, `n_centers` and a halt flag; labels count through all problems' centers.

    FITS_FLOAT32 says that float32 holds rows and centers exactly, so that it can decide most tiles.
    """
    tile_count = tl.cdiv(n_rows, BLOCK_M)
    problem, rows = (
        (tl.program_id(0) // tile_count).to(tl.int64),
        get_tile_offsets(tl.program_id(0) % tile_count, BLOCK_M),
    )
    if tl.load(halt_ptr + problem) != 0:
        return
    row_ptrs = x_ptr + (problem * n_rows + tl.minimum(rows, n_rows - 1)) * N_FEATURES
    centers_ptr += problem * n_centers * N_FEATURES
    if FITS_FLOAT32:
        labels, best, second = _find_two_nearest(row_ptrs, centers_ptr, n_centers, N_FEATURES, False)
        is_decided = second > best * (1 + (N_FEATURES + 4) * 2.0**-22) + 2.0**-120  # the last term: underflow
        if tl.min((is_decided & (best < 2.0**126)).to(tl.int32), axis=0) == 0:
            labels = _find_two_nearest(row_ptrs, centers_ptr, n_centers, N_FEATURES, True)[0]
    else:
        labels = _find_two_nearest(row_ptrs, centers_ptr, n_centers, N_FEATURES, True)[0]
    tl.store(
        labels_ptr + problem * n_rows + rows, labels + problem.to(tl.int32) * n_centers, mask=rows < n_rows
    )
