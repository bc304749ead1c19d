"""Greedy k-means++: draw a few rows in proportion to their cost, and keep the one with the largest gain."""

import math
from dataclasses import replace

import numpy as np

from gpukmeans.arrays import to_numpy
from gpukmeans.core.metrics import Metric
from gpukmeans.data.source import Block
from gpukmeans.kernels.csr import SparseRows
from gpukmeans.kernels.portable.batch_seeding import BatchSeedKernels
from gpukmeans.kernels.portable.seeding import SeedingPlan, SeedKernels

TIE_TOLERANCE = 1e-9  # gains this close are equal, whatever order a device added them in
BATCH_FROM_ITEMS = 1 << 20  # smaller input fits the cache, so reading it less often gains nothing
MAX_CANDIDATES = 192
SMALL_ITEMS, SMALL_FEATURES, SMALL_TRIALS = 50_000, 32, 16  # up to here, call overhead dominates


def select_greedy_seeds(
    block: Block, metric: Metric, k: int, rng: np.random.RandomState, n_trials: int | None = None
) -> np.ndarray:
    """The indices of k seeds among the rows of `block`."""
    block = replace(block, weights=metric.get_seed_weights(block))
    backend, (n_rows, n_features) = block.backend, block.X.shape
    n_trials = n_trials or 2 + int(math.log(k))
    is_small = (
        n_rows * n_features <= SMALL_ITEMS and n_features <= SMALL_FEATURES and n_trials <= SMALL_TRIALS
    )
    if is_small and block.weights is None and metric.seeding is SeedKernels:
        # The same random numbers as below, where the first step takes only one.
        uniforms = np.concatenate(
            [rng.uniform(size=1).repeat(n_trials), rng.uniform(size=(k - 1) * n_trials)]
        )
        return backend.get(BatchSeedKernels).select_batch_seeds(
            block.X[None, ...], uniforms.reshape(1, k, n_trials), TIE_TOLERANCE
        )[0]
    # Sparse rows are read for every step anyway, and a mini-batch model's sample is too small to gain.
    item_count = 0 if isinstance(block.X, SparseRows) else n_rows * min(n_features, 256)
    max_candidates = min(n_features // 2, MAX_CANDIDATES) if item_count >= BATCH_FROM_ITEMS else 0
    seeds = _draw_by_weight(block, rng.uniform(size=1)).tolist()
    if k > 1:
        kernels = backend.get(metric.seeding)
        first_costs = block.kernels(metric.assignment).compute_distances(
            block.X, block.take(np.array(seeds)), None
        )
        kernels.initialize(block.X, block.weights, first_costs)
        seeds += kernels.select_seeds(SeedingPlan(k, n_trials, max_candidates, TIE_TOLERANCE), rng)
    if len(seeds) < k:  # fewer distinct rows than k
        seeds += _draw_by_weight(block, rng.uniform(size=k - len(seeds))).tolist()
    return np.array(seeds)


def _draw_by_weight(block: Block, uniforms: np.ndarray) -> np.ndarray:
    if block.weights is None:
        return (uniforms * block.X.shape[0]).astype(np.intp)
    cumulative_weights = np.cumsum(to_numpy(block.weights))
    return np.searchsorted(cumulative_weights / cumulative_weights[-1], uniforms, side="right")
