"""Breathing k-means (Fritzke, 2020).

A breath splits the clusters of highest error, runs a local search, removes the centers of lowest utility, and
runs another local search.
"""

import math
from typing import NamedTuple

import numpy as np

from gpukmeans.kernels.portable.hartigan import (
    MAX_SWEEPS,
    ROW_MULTIPLE,
    ClusterStatistics,
    HartiganKernels,
    estimate_row_cycles,
)

SPLIT_OFFSET = 0.1  # the largest distance of a new center from the center it splits, in cluster radii
RANKING_NOISE = 0.4  # the largest relative noise in rankings, so that a failed breath is not repeated
MIN_SWEEPS = 6  # a local search with extra centers takes this many, and any other up to MAX_SWEEPS
CONVERGENCE_TOLERANCE = 0.05  # the smallest gain of two sweeps, relative to the mean cluster cost
MAX_PARTS, PART_WORK = 16, 4e6
MIN_RELATIVE_GAIN = 1e-3  # a breath that gains less makes the next one shallower


class LocalOptimum(NamedTuple):
    centers: np.ndarray
    costs: list[int]  # one for each sweep; the first is undefined
    clusters: ClusterStatistics

    @property
    def cost(self) -> int:
        return self.costs[-1]


def get_max_depth(k: int) -> int:
    """The most centers that one breath adds and removes."""
    return min(k - 1, 3 + k // 16)


def run_local_search(kernels: HartiganKernels, centers: np.ndarray, max_sweeps: int) -> LocalOptimum:
    """Run from 2 to `max_sweeps` Hartigan sweeps from `centers`, which are overwritten."""
    n_rows, tolerance = kernels.n_rows, CONVERGENCE_TOLERANCE / len(centers)
    # A long sweep runs in parts, so that later rows see the moves of earlier ones.
    part_count = min(MAX_PARTS, 1 + int(n_rows * estimate_row_cycles(*centers.shape) / PART_WORK))
    part_size = -(-n_rows // (part_count * ROW_MULTIPLE)) * ROW_MULTIPLE
    parts = [(start, min(start + part_size, n_rows)) for start in range(0, n_rows, part_size)]
    kernels.run_sweep(centers, 0, [(0, n_rows)])
    for index in range(1, min(max_sweeps, MAX_SWEEPS)):
        kernels.run_sweep(centers, index, parts)
        # The cost can rise temporarily, when many rows move to a tiny cluster.
        if index > 2 and abs((costs := kernels.get_costs())[-3] - costs[-1]) <= tolerance * costs[-1]:
            break
    return LocalOptimum(
        kernels.get_centers(centers), kernels.get_costs(), kernels.get_cluster_statistics(len(centers))
    )


def breathe(
    kernels: HartiganKernels,
    best: LocalOptimum,
    max_sweeps: int,
    rng: np.random.RandomState,
    should_restart: bool,
) -> LocalOptimum:
    """The best local optimum found from `best` in at most `max_sweeps` sweeps.

    Each failed breath reduces the depth. At depth 0 the search ends or, if `should_restart`, restarts.
    """
    depth = max_depth = get_max_depth(len(best.centers))
    while depth and max_sweeps >= 2 * MIN_SWEEPS:
        enlarged = run_local_search(kernels, _split_centers(best, depth, rng), MIN_SWEEPS)
        candidate = run_local_search(
            kernels, _remove_centers(enlarged, depth, rng), max_sweeps - len(enlarged.costs)
        )
        max_sweeps -= len(enlarged.costs) + len(candidate.costs)
        if candidate.cost >= best.cost * (1 - MIN_RELATIVE_GAIN):
            depth = depth * 2 // 3 or max_depth * should_restart
        if candidate.cost < best.cost:
            best = candidate
    return best


def _argsort_with_noise(values: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    return (values * rng.uniform(1 - RANKING_NOISE, 1, len(values))).argsort(kind="stable")


def _split_centers(optimum: LocalOptimum, count: int, rng: np.random.RandomState) -> np.ndarray:
    clusters, n_features = optimum.clusters, optimum.centers.shape[1]
    highest_error = _argsort_with_noise(clusters.costs, rng)[-count:]
    radii = np.sqrt(clusters.costs[highest_error] / np.maximum(clusters.weights[highest_error], 1))
    max_offset = SPLIT_OFFSET / math.sqrt(n_features)
    offsets = np.rint(rng.uniform(-max_offset, max_offset, (count, n_features)) * radii[:, None])
    return np.concatenate([optimum.centers, optimum.centers[highest_error] + offsets])


def _remove_centers(optimum: LocalOptimum, count: int, rng: np.random.RandomState) -> np.ndarray:
    """A center has low utility when a neighbor can replace it, so neighbors of removed centers go last."""
    removed: list[int] = []
    deferred: list[int] = []
    protected, neighbors = set(), optimum.clusters.neighbors.tolist()
    for cluster in _argsort_with_noise(optimum.clusters.removal_costs, rng).tolist():
        if cluster in protected:
            deferred.append(cluster)
        else:
            removed.append(cluster)
            protected.add(neighbors[cluster])
        if len(removed) == count:
            break
    # The last centers fill the gaps, so that most rows keep their labels.
    order = list(range(len(optimum.centers)))
    for cluster in sorted((removed + deferred)[:count], reverse=True):
        order[cluster] = order[-1]
        order.pop()
    return optimum.centers.take(order, axis=0)
