# mypy: ignore-errors
"""Sums of direct differences between a tile of rows and a panel of centers, kept in registers.

A tile has the shape (THREADS, THREAD_M, THREAD_N). With threads on the first axis, each thread
accumulates THREAD_M x THREAD_N sums from THREAD_M + THREAD_N loads per feature.
"""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets, to_float64

THREADS, GRID_M, GRID_N = tl.constexpr(128), tl.constexpr(8), tl.constexpr(16)  # four warps, as a grid


@triton.jit
def pack_panels_kernel(
    centers_ptr, panels_ptr, n_centers,
    N_FEATURES: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Transpose the centers to (panels, N_FEATURES, BLOCK_N). The last center fills the padding."""
    feature_blocks: tl.constexpr = (N_FEATURES + BLOCK_K - 1) // BLOCK_K
    panel = tl.program_id(0) // feature_blocks
    features = get_tile_offsets(tl.program_id(0) % feature_blocks, BLOCK_K)[:, None]
    centers, mask = (
        tl.minimum(get_tile_offsets(panel, BLOCK_N), n_centers - 1)[None, :],
        features < N_FEATURES,
    )
    values = to_float64(tl.load(centers_ptr + centers * N_FEATURES + features, mask=mask, other=0))
    offsets = (panel.to(tl.int64) * N_FEATURES + features) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    tl.store(panels_ptr + offsets, values.to(panels_ptr.dtype.element_ty), mask=mask)


@triton.jit
def add_offsets(pointers, offsets):
    """The sum, with a hint that makes Triton assign threads to the first axis, as the most contiguous one.

    The hint cannot cause a vector access, because each thread holds one element of that axis.
    """
    return tl.max_contiguous(tl.multiple_of(pointers + offsets, (1, 1, 1)), (2, 1, 1))


@triton.jit
def get_thread_indices():
    """Each thread's coordinates in the GRID_M x GRID_N grid."""
    threads = tl.arange(0, THREADS)
    return threads // GRID_N, threads % GRID_N


@triton.jit
def get_tile_rows(block, THREAD_M: tl.constexpr):
    """(THREADS, THREAD_M, 1) int64 row indices."""
    offsets = get_thread_indices()[0][:, None, None] + tl.arange(0, THREAD_M)[None, :, None] * GRID_M
    return block.to(tl.int64) * (THREAD_M * GRID_M) + offsets


@triton.jit
def get_panel_columns(THREAD_N: tl.constexpr):
    """(THREADS, 1, THREAD_N) indices of centers in a panel."""
    return get_thread_indices()[1][:, None, None] + tl.arange(0, THREAD_N)[None, None, :] * GRID_N


@triton.jit
def sum_differences(
    x_ptr, panels_ptr, rows, n_rows, panel,
    SQUARED: tl.constexpr, N_FEATURES: tl.constexpr, THREAD_N: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Sums of squared or absolute differences, in feature order and in the dtype of the panels."""
    dtype: tl.constexpr = panels_ptr.dtype.element_ty
    x_ptrs = x_ptr + tl.minimum(rows, n_rows - 1) * N_FEATURES
    center_ptrs = panels_ptr + tl.cast(panel, tl.int64) * (N_FEATURES * THREAD_N * GRID_N)
    center_ptrs += get_panel_columns(THREAD_N)
    sums = tl.zeros((THREADS, rows.shape[1], THREAD_N), dtype)
    for feature in tl.range(N_FEATURES, loop_unroll_factor=UNROLL):
        values = tl.load(add_offsets(x_ptrs, feature))
        if values.dtype.is_bf16():
            values = values.to(tl.float32)
        differences = values.to(dtype) - tl.load(add_offsets(center_ptrs, feature * (THREAD_N * GRID_N)))
        sums = tl.fma(differences, differences, sums) if SQUARED else sums + tl.abs(differences)
    return sums
