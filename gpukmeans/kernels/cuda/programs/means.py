# mypy: ignore-errors
"""Means from fixed-point cluster sums, with the portable kernels' order of operations."""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets


@triton.jit
def sum_weights_kernel(
    labels_ptr, weights_ptr, totals_ptr, row_count, k, BLOCK_K: tl.constexpr, UNROLL: tl.constexpr
):
    """Each cluster's weight, added in row order as `numpy.bincount` does. A thread owns one cluster."""
    clusters = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)
    totals = tl.zeros((BLOCK_K,), tl.float64)
    for row in tl.range(0, row_count, loop_unroll_factor=UNROLL):
        totals += tl.where(tl.load(labels_ptr + row) == clusters, tl.load(weights_ptr + row), 0.0)
    tl.store(totals_ptr + clusters, totals, mask=clusters < k)


@triton.jit
def update_means_kernel(
    centers_ptr, sums_ptr, units_ptr, weights_ptr, prior_weights_ptr, k, limb_count,
    N_FEATURES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Merge the (k, limb_count, N_FEATURES) sums into the centers in place. A weight of 0 keeps a center."""
    offsets = get_tile_offsets(tl.program_id(0), BLOCK)
    clusters, features = offsets // N_FEATURES, offsets % N_FEATURES
    weights = tl.load(weights_ptr + clusters, mask=clusters < k, other=0)
    mask = weights > 0
    prior_weights = tl.load(prior_weights_ptr + clusters, mask=mask, other=0)
    sums = tl.zeros((BLOCK,), tl.float64)
    for step in range(limb_count):
        limb = limb_count - 1 - step  # finest first
        limbs = tl.load(sums_ptr + (clusters * limb_count + limb) * N_FEATURES + features, mask=mask, other=0)
        sums += limbs.to(tl.float64) * tl.load(units_ptr + limb)
    old = tl.load(centers_ptr + offsets, mask=prior_weights > 0, other=0).to(tl.float64)
    means = old + (sums - old * weights) / tl.where(mask, weights + prior_weights, 1.0)
    tl.store(centers_ptr + offsets, means.to(centers_ptr.dtype.element_ty), mask=mask)
