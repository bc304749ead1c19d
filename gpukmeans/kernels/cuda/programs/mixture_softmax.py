# mypy: ignore-errors
"""From a chunk's table of costs to labels, energies and responsibilities.

A responsibility is proportional to 2 ** ((minimum - cost) * rate), where `minimum` is the row's lowest cost.
"""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets
from gpukmeans.kernels.cuda.programs.mixture_costs import GRANULE, get_capacity


@triton.jit
def get_largest(dtype: tl.constexpr):
    return tl.full((), 3.4028234663852886e38 if dtype.is_fp32() else 1.7976931348623157e308, dtype)


@triton.jit
def clamp_costs(costs):
    """A cost that is infinite or NaN becomes the largest finite number."""
    largest = get_largest(costs.dtype)
    return tl.where(costs < largest, costs, largest)


@triton.jit
def load_costs(cost_ptrs, mask):
    return clamp_costs(tl.load(cost_ptrs, mask=mask, other=float("inf")))


@triton.jit
def compute_softmax_kernel(
    costs_ptr,
    n_rows,
    n_components,
    granule_count,
    rate,
    inverse_temperature,
    labels_ptr,
    energies_ptr,
    responsibilities_ptr,
    weights_ptr,
    minima_ptr,
    normalizers_ptr,
    energy_sums_ptr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    """Write each output that is not None. A normalizer is a row's weight divided by its sum of powers."""
    dtype: tl.constexpr = costs_ptr.dtype.element_ty
    rows, capacity = get_tile_offsets(tl.program_id(0), BLOCK_M), get_capacity(granule_count)
    row_mask, components = rows < n_rows, tl.arange(0, BLOCK_K)[:, None]
    cost_ptrs = costs_ptr + components * capacity + rows[None, :]
    lowest = tl.zeros((BLOCK_K, BLOCK_M), dtype) + get_largest(dtype)
    indices = tl.zeros((BLOCK_K, BLOCK_M), tl.int32)
    for start in range(0, n_components, BLOCK_K):
        costs = load_costs(cost_ptrs + start * capacity, start + components < n_components)
        indices = tl.where(costs < lowest, start + components, indices)
        lowest = tl.where(costs < lowest, costs, lowest)
    minima = tl.min(lowest, axis=0)
    if labels_ptr is not None:
        labels = tl.min(tl.where(lowest == minima[None, :], indices, n_components), axis=0)
        tl.store(labels_ptr + rows, labels, mask=row_mask)
    else:
        powers = tl.zeros((BLOCK_K, BLOCK_M), dtype)
        for start in range(0, n_components, BLOCK_K):
            mask = start + components < n_components
            exponents = (minima[None, :] - load_costs(cost_ptrs + start * capacity, mask)) * rate.to(dtype)
            powers += tl.where(mask, tl.exp2(exponents), 0)
        totals = tl.sum(powers, axis=0)
        free_energies = minima.to(tl.float64) - tl.log(totals).to(tl.float64) / inverse_temperature
        if energies_ptr is not None:
            tl.store(energies_ptr + rows, free_energies.to(dtype), mask=row_mask)
        if responsibilities_ptr is not None:
            reciprocals = (1 / totals.to(tl.float64)).to(dtype)[None, :]
            for start in range(0, n_components, BLOCK_K):
                mask = start + components < n_components
                costs = load_costs(cost_ptrs + start * capacity, mask)
                tl.store(
                    responsibilities_ptr + rows[None, :] * n_components + start + components,
                    tl.exp2((minima[None, :] - costs) * rate.to(dtype)) * reciprocals,
                    mask=mask & row_mask[None, :],
                )
        if minima_ptr is not None:
            weights = tl.full((BLOCK_M,), 1, tl.float64)
            if weights_ptr is not None:
                weights = tl.load(weights_ptr + rows, mask=row_mask, other=0)
            tl.store(minima_ptr + rows, minima)
            tl.store(normalizers_ptr + rows, (weights / totals.to(tl.float64)).to(dtype))
            energy_ptr = energy_sums_ptr + tl.program_id(0)
            tl.store(energy_ptr, tl.load(energy_ptr) + tl.sum(tl.where(row_mask, free_energies * weights, 0)))


@triton.jit
def compact_responsibilities_kernel(
    costs_ptr,
    minima_ptr,
    normalizers_ptr,
    indices_ptr,
    counts_ptr,
    n_rows,
    n_components,
    granule_count,
    span_granules,
    rate,
    MIN_EXPONENT: tl.constexpr,
):
    """List the rows of one span that one component is responsible for.

    Their weighted responsibilities overwrite the start of the span's costs, and their indices within the span
    go to the same offsets of `indices_ptr`.
    """
    span_size = span_granules * GRANULE
    first_row = tl.program_id(0) // n_components * span_size
    offset = tl.program_id(0) % n_components * get_capacity(granule_count) + first_row
    count = 0
    for start in range(0, tl.minimum(span_size, n_rows - first_row), GRANULE):
        indices = start + tl.arange(0, GRANULE)
        costs = clamp_costs(tl.load(costs_ptr + offset + indices))
        exponents = (tl.load(minima_ptr + first_row + indices) - costs) * rate.to(costs.dtype)
        normalizers = tl.load(normalizers_ptr + first_row + indices)
        mask = (first_row + indices < n_rows) & (exponents >= MIN_EXPONENT) & (normalizers > 0)
        targets = offset + count + tl.cumsum(mask.to(tl.int32), axis=0) - 1
        count += tl.sum(mask.to(tl.int32))
        tl.debug_barrier()  # every warp has read its costs
        tl.store(costs_ptr + targets, tl.exp2(exponents) * normalizers, mask=mask)
        tl.store(indices_ptr + targets, indices, mask=mask)
    tl.store(counts_ptr + tl.program_id(0), count)
