# mypy: ignore-errors
"""The cost of each row of a chunk in each Gaussian, as a (components, capacity) table.

A chunk's capacity is `granule_count * GRANULE` rows. It is passed in that form so that the compiler knows the
alignment of the table's rows.
"""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets

GRANULE = tl.constexpr(512)  # a multiple of every BLOCK_M


@triton.jit
def get_capacity(granule_count):
    return granule_count.to(tl.int64) * GRANULE


@triton.jit
def convert_values(values, dtype: tl.constexpr):
    if values.dtype.is_bf16():
        values = values.to(tl.float32)
    return values.to(dtype)


@triton.jit
def split_tf32(values):
    """float32 `values` as the nearest TF32 number and the exact remainder."""
    high = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, values - high


@triton.jit
def transpose_rows_kernel(
    x_ptr,
    columns_ptr,
    n_rows,
    granule_count,
    N_FEATURES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    rows = get_tile_offsets(tl.program_id(0), BLOCK_M)
    for start in range(0, N_FEATURES, BLOCK_D):
        features = start + tl.arange(0, BLOCK_D)[None, :]
        mask = (rows < n_rows)[:, None] & (features < N_FEATURES)
        x = tl.load(x_ptr + rows[:, None] * N_FEATURES + features, mask=mask, other=0)
        tl.store(
            columns_ptr + features * get_capacity(granule_count) + rows[:, None],
            convert_values(x, columns_ptr.dtype.element_ty),
            mask=features < N_FEATURES,
        )


@triton.jit
def compute_diagonal_costs_kernel(
    columns_ptr,
    means_ptr,
    scales_ptr,
    offsets_ptr,
    costs_ptr,
    n_components,
    granule_count,
    N_FEATURES: tl.constexpr,
    SPHERICAL: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    """Direct differences, which lose no digits far from the origin. Requires BLOCK_K <= n_components."""
    capacity, block_count = get_capacity(granule_count), tl.cdiv(n_components, BLOCK_K)
    rows = get_tile_offsets(tl.program_id(0) // block_count, BLOCK_M)[None, :]
    # The last block overlaps its predecessor, so the loop needs no mask.
    first = tl.minimum(tl.program_id(0) % block_count * BLOCK_K, n_components - BLOCK_K).to(tl.int64)
    components = tl.arange(0, BLOCK_K)[:, None]
    means_ptr += first * N_FEATURES
    scales_ptr += first * (1 if SPHERICAL else N_FEATURES)
    costs = tl.zeros((BLOCK_K, BLOCK_M), costs_ptr.dtype.element_ty)
    for feature in tl.range(N_FEATURES, loop_unroll_factor=2):
        x = tl.load(columns_ptr + feature * capacity + rows)
        differences = x - tl.load(means_ptr + feature + components * N_FEATURES)
        if not SPHERICAL:
            differences *= tl.load(scales_ptr + feature + components * N_FEATURES)
        costs = tl.fma(differences, differences, costs)
    if SPHERICAL:
        scales = tl.load(scales_ptr + components)
        costs = costs * scales * scales
    costs += tl.load(offsets_ptr + first + components)
    tl.store(costs_ptr + (first + components) * capacity + rows, costs)


@triton.jit
def pack_factors_kernel(
    factors_ptr, packed_ptr, N_FEATURES: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr
):
    """Transpose each factor and pad it with zeros. In float32 it becomes two matrices: see `split_tf32`."""
    items = get_tile_offsets(tl.program_id(0), BLOCK)
    factor, item = items // (PADDED * PADDED), items % (PADDED * PADDED)
    column, row = item // PADDED, item % PADDED
    mask = (row <= column) & (column < N_FEATURES)
    values = tl.load(factors_ptr + (factor * N_FEATURES + row) * N_FEATURES + column, mask=mask, other=0)
    if values.dtype.is_fp32():
        high, low = split_tf32(values)
        tl.store(packed_ptr + 2 * factor * PADDED * PADDED + item, high)
        tl.store(packed_ptr + (2 * factor + 1) * PADDED * PADDED + item, low)
    else:
        tl.store(packed_ptr + items, values)


@triton.jit
def whiten_tile(
    row_ptrs,
    mean_ptr,
    factor_ptr,
    first_column,
    N_FEATURES: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """BLOCK_N columns of (rows - mean) @ factor. Tiles below the factor's diagonal are skipped."""
    dtype: tl.constexpr = factor_ptr.dtype.element_ty
    columns = first_column + tl.arange(0, BLOCK_N)
    whitened = tl.zeros((row_ptrs.shape[0], BLOCK_N), dtype)
    for start in range(0, first_column + BLOCK_N, BLOCK_D):
        features = start + tl.arange(0, BLOCK_D)
        mask = features < N_FEATURES
        differences = tl.load(row_ptrs[:, None] + features[None, :], mask=mask[None, :], other=0)
        differences -= tl.load(mean_ptr + features, mask=mask, other=0)[None, :]
        factor_ptrs = factor_ptr + columns[None, :] * PADDED + features[:, None]
        factor = tl.load(factor_ptrs)
        if dtype.is_fp32():
            factor_low = tl.load(factor_ptrs + PADDED * PADDED)
            high, low = split_tf32(differences)
            whitened = tl.dot(low, factor, whitened, input_precision="tf32")
            whitened = tl.dot(high, factor_low, whitened, input_precision="tf32")
            whitened = tl.dot(high, factor, whitened, input_precision="tf32")
        else:
            whitened = tl.dot(differences, factor, whitened, input_precision="ieee", out_dtype=dtype)
    return whitened


@triton.jit
def whiten_rows_kernel(
    x_ptr,
    origin_ptr,
    packed_ptr,
    columns_ptr,
    n_rows,
    granule_count,
    N_FEATURES: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """The transpose of (rows - origin) @ factor, for a factor that all components have in common."""
    rows = get_tile_offsets(tl.program_id(0), BLOCK_M)
    row_ptrs = x_ptr + tl.minimum(rows, n_rows - 1) * N_FEATURES
    for first in range(0, PADDED, BLOCK_N):
        whitened = whiten_tile(row_ptrs, origin_ptr, packed_ptr, first, N_FEATURES, PADDED, BLOCK_N, BLOCK_D)
        columns = first + tl.arange(0, BLOCK_N)[None, :]
        offsets = columns * get_capacity(granule_count) + rows[:, None]
        tl.store(columns_ptr + offsets, whitened, mask=columns < N_FEATURES)


@triton.jit
def compute_full_costs_kernel(
    x_ptr,
    means_ptr,
    packed_ptr,
    offsets_ptr,
    costs_ptr,
    n_rows,
    n_components,
    granule_count,
    factor_stride,
    N_FEATURES: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """`factor_stride` counts the packed matrices of one component: it is 0 if the factor is tied."""
    block_count = tl.cdiv(n_components, BLOCK_K)
    rows = get_tile_offsets(tl.program_id(0) // block_count, BLOCK_M)
    row_ptrs = x_ptr + tl.minimum(rows, n_rows - 1) * N_FEATURES
    start = (tl.program_id(0) % block_count).to(tl.int64) * BLOCK_K
    for component in range(start, tl.minimum(start + BLOCK_K, n_components)):
        mean_ptr = means_ptr + component * N_FEATURES
        factor_ptr = packed_ptr + component * factor_stride * (PADDED * PADDED)
        costs = tl.zeros((BLOCK_M,), costs_ptr.dtype.element_ty)
        for first in range(0, PADDED, BLOCK_N):
            whitened = whiten_tile(
                row_ptrs, mean_ptr, factor_ptr, first, N_FEATURES, PADDED, BLOCK_N, BLOCK_D
            )
            costs += tl.sum(whitened * whitened, axis=1)
        costs += tl.load(offsets_ptr + component)
        tl.store(costs_ptr + component * get_capacity(granule_count) + rows, costs)
