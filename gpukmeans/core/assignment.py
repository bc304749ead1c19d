"""Block functions that assign rows to centers and measure the result."""

from typing import NamedTuple

import numpy as np

from gpukmeans.arrays import Array, as_float64, to_numpy
from gpukmeans.core.assigner import Centers
from gpukmeans.core.metrics import Metric
from gpukmeans.data.source import Block
from gpukmeans.kernels.portable.sums import SumKernels


class ClusterSummary(NamedTuple):
    sizes: Array  # (k,) float64 total weight
    costs: Array  # (k,) float64
    inertia: float


def assign_labels(block: Block, metric: Metric, centers: Centers) -> Array:
    return metric.get_assigner(block).assign(block, centers)


def compute_row_costs(block: Block, metric: Metric, centers: Centers) -> Array:
    """Each row's unweighted float64 cost at its center."""
    labels = metric.get_assigner(block).assign(block, centers) if centers.array.shape[0] > 1 else None
    kernels = block.kernels(metric.assignment)
    return metric.to_cost(kernels.compute_distances(block.X, block.backend.asarray(centers.array), labels))


def compute_row_distances(block: Block, metric: Metric, centers: Centers) -> Array:
    return metric.to_distance(compute_row_costs(block, metric, centers))


def compute_distance_matrix(block: Block, metric: Metric, centers: Centers) -> Array:
    return metric.compute_distance_matrix(
        block.kernels(metric.pairwise), block.X, block.backend.asarray(centers.array)
    )


def compute_inertia(block: Block, metric: Metric, centers: Centers) -> float:
    return float(block.backend.xp.sum(block.weighted(compute_row_costs(block, metric, centers))))


def compute_cluster_sizes(block: Block, metric: Metric, centers: Centers) -> np.ndarray:
    """The total weight of each cluster, on the host."""
    kernels, labels = block.kernels(SumKernels), assign_labels(block, metric, centers)
    k = centers.array.shape[0]
    if block.weights is None:
        return kernels.count_labels(labels, k).astype(np.float64)
    return to_numpy(kernels.sum_by_label(block.weights, labels, k)[0])


def summarize_clusters(block: Block, metric: Metric, centers: Centers) -> ClusterSummary:
    kernels, xp, k = block.kernels(SumKernels), block.backend.xp, centers.array.shape[0]
    labels = assign_labels(block, metric, centers)
    costs = block.weighted(compute_row_costs(block, metric, centers))
    cluster_costs, sizes = kernels.sum_by_label(costs, labels, k)
    if block.weights is not None:
        sizes, _ = kernels.sum_by_label(block.weights, labels, k)
    return ClusterSummary(as_float64(sizes), cluster_costs, float(xp.sum(costs)))
