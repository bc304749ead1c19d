"""Sculley's mini-batch k-means, with scikit-learn's rules for reassigning centers and for stopping."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.core.assigner import Centers
from gpukmeans.core.assignment import compute_cluster_sizes, compute_inertia
from gpukmeans.core.center_rules import compute_squared_shifts
from gpukmeans.core.empty_clusters import deduplicate_rows, find_zero_cost_centers, relocate_empty_clusters
from gpukmeans.core.loop import IterationResult
from gpukmeans.core.metrics import Metric
from gpukmeans.data.source import Block, Source
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.csr import as_dense, take_rows
from gpukmeans.kernels.fixed_point import FixedPointFormat
from gpukmeans.kernels.portable.means import MeanKernels

REASSIGNMENT_INTERVAL = 10  # rows for each center between two checks for low-count centers
CHECKPOINT_ATTRIBUTES = {  # by their keys in a checkpoint
    "steps": "step_count",
    "smoothed": "smoothed_cost",
    "least": "min_smoothed_cost",
    "stalled": "no_improvement_count",
}


@dataclass
class OnlineMeans:
    """Keeps each center at the mean of all the rows that were ever assigned to it."""

    backend: Backend
    metric: Metric
    sum_format: FixedPointFormat
    rng: np.random.RandomState
    reassignment_ratio: float  # a center below this fraction of the largest count moves to a random row
    counts: np.ndarray  # the total weight assigned to each center
    rows_since_reassignment: int = 0

    def __post_init__(self) -> None:
        self.assignment, self.means = self.backend.get(self.metric.assignment), self.backend.get(MeanKernels)

    def update(
        self, X: Array, weights: Array | None, centers: Array, previous: Array | None = None
    ) -> tuple[np.ndarray, float, float]:
        """Update `centers` in place from one batch.

        Returns the batch's sizes and inertia before the update, and the centers' total squared distance from
        `previous`, which is infinite if `previous` is None.
        """
        labels = self.assignment.assign(X, centers)
        costs = self.assignment.compute_distances(X, centers, labels)
        costs = costs if weights is None else costs * weights
        sizes = self.means.update_from_batch(X, weights, labels, centers, self.sum_format, self.counts)
        shifts = [] if previous is None else [compute_squared_shifts(self.backend, centers, previous)]
        vectors = [costs, *shifts]
        sizes, totals = self.means.read_statistics(sizes, vectors)
        shift = math.inf if previous is None else totals[1]
        self.rows_since_reassignment += X.shape[0]
        interval = REASSIGNMENT_INTERVAL * len(self.counts)
        is_due = self.rows_since_reassignment >= interval or not self.counts.all()
        self.counts = self.counts + sizes
        if is_due:
            self.rows_since_reassignment = 0
            if self._reassign_centers(X, costs, centers) and previous is not None:
                shift = float(self.backend.xp.sum(compute_squared_shifts(self.backend, centers, previous)))
        return sizes, totals[0], shift

    def _reassign_centers(self, X: Array, costs: Array, centers: Array) -> bool:
        """Move the low-count centers to random rows of the batch. Returns whether any moved."""
        counts = self.counts
        clusters = np.flatnonzero(counts < min(self.reassignment_ratio, 1) * counts.max())
        if not len(clusters):
            return False
        row_indices = self._draw_distinct_rows(costs, min(len(clusters), X.shape[0] // 2))
        if not len(row_indices):
            return False
        clusters = np.sort(clusters[np.argsort(counts[clusters], kind="stable")[: len(row_indices)]])
        is_moved = np.isin(np.arange(len(counts)), clusters)
        rows = as_dense(take_rows(X, self.backend.asarray(row_indices)))
        centers[self.backend.asarray(is_moved)] = self.backend.xp.astype(rows, centers.dtype, copy=False)
        counts[is_moved] = counts[~is_moved].min()  # with 0 they would be reassigned again at once
        return True

    def _draw_distinct_rows(self, costs: Array, count: int) -> np.ndarray:
        """The first `count` rows, in a random order, that equal no center and no earlier row."""
        order, prefix_length = self.rng.permutation(costs.shape[0]), 2 * count
        while True:
            prefix = order[:prefix_length]
            prefix_costs = to_numpy(self.backend.xp.take(costs, self.backend.asarray(prefix)))
            values, first_indices = np.unique(prefix_costs, return_index=True)  # equal rows cost the same
            indices = prefix[np.sort(first_indices[values > 0])]
            if len(indices) >= count or len(prefix) == len(order):
                return indices[:count]
            prefix_length *= 8


class StoppingRule(NamedTuple):
    min_shift: float  # stop when the total squared center shift is at most this; 0 disables the test
    max_no_improvement: int | None  # or after this many batches without a new minimum of the smoothed cost


class MiniBatch:
    """The `Model` whose step updates the centers from rows drawn in proportion to their weights.

    A step may overwrite its centers: for high-dimensional sparse rows, a copy would be most of its work.
    """

    def __init__(self, block: Block, means: OnlineMeans, batch_size: int, stopping: StoppingRule) -> None:
        self.block, self.means, self.batch_size, self.stopping = block, means, batch_size, stopping
        n_rows = block.X.shape[0]
        cumulative = None if block.weights is None else np.cumsum(to_numpy(block.weights))
        self.cumulative_weights = None if cumulative is None else block.backend.asarray(cumulative)
        self.total_weight = n_rows if cumulative is None else float(cumulative[-1])
        self.smoothing_factor = min(1.0, 2 * batch_size / (n_rows + 1))
        self.step_count = self.no_improvement_count = 0
        self.smoothed_cost, self.min_smoothed_cost = 0.0, math.inf

    def step(self, centers: Array) -> IterationResult:
        previous, min_shift = None, self.stopping.min_shift
        if min_shift:
            previous, centers = centers, self.block.backend.xp.asarray(centers, copy=True)
        batch = take_rows(self.block.X, self._draw_batch())
        sizes, inertia, shift = self.means.update(batch, None, centers, previous)
        self.step_count += 1
        factor = 1 if self.step_count <= 2 else self.smoothing_factor  # batch 1 measures the initial centers
        self.smoothed_cost = self.smoothed_cost * (1 - factor) + inertia / self.batch_size * factor
        converged = self.step_count > 1 and (self._check_no_improvement() or bool(shift <= min_shift))
        metrics = {"estimate": self.smoothed_cost * self.total_weight}
        return IterationResult(centers, centers, sizes, inertia, metrics, converged)

    def cost(self, centers: Array) -> float:
        return compute_inertia(self.block, self.means.metric, Centers(centers))

    @property
    def memory(self) -> dict[str, Any]:
        """What a checkpoint stores besides the centers."""
        return {
            "own": {key: getattr(self, name) for key, name in CHECKPOINT_ATTRIBUTES.items()},
            "learner": {"counts": self.means.counts, "waited": self.means.rows_since_reassignment},
        }

    @memory.setter
    def memory(self, saved: dict[str, Any]) -> None:
        for key, name in CHECKPOINT_ATTRIBUTES.items():
            setattr(self, name, saved["own"][key])
        self.means.counts = saved["learner"]["counts"]
        self.means.rows_since_reassignment = saved["learner"]["waited"]

    def _draw_batch(self) -> Array:
        backend, rng = self.block.backend, self.means.rng
        targets = rng.random_sample(self.batch_size) * self.total_weight
        if self.cumulative_weights is None:
            return backend.asarray(targets.astype(np.intp))
        return backend.xp.searchsorted(self.cumulative_weights, backend.asarray(targets), side="right")

    def _check_no_improvement(self) -> bool:
        """Count this step if it did not improve, and return whether the count has reached its limit."""
        has_improved, limit = self.smoothed_cost < self.min_smoothed_cost, self.stopping.max_no_improvement
        self.no_improvement_count = 0 if has_improved else self.no_improvement_count + 1
        self.min_smoothed_cost = min(self.min_smoothed_cost, self.smoothed_cost)
        return limit is not None and self.no_improvement_count >= limit


def has_duplicate_rows(centers: Array) -> bool:
    return len(deduplicate_rows(to_numpy(centers))) < centers.shape[0]


def fill_empty_clusters(source: Source, metric: Metric, centers: Centers) -> Centers:
    """Relocate clusters until none is empty, because batches miss rare rows."""
    backend, k = source.backend, centers.array.shape[0]
    for _ in range(k):
        if not len(empty := np.flatnonzero(source.sum(compute_cluster_sizes, metric, centers) == 0)):
            break
        if (array := find_zero_cost_centers(source, metric, k)) is not None:
            return Centers(backend.asarray(array, source.dtype))
        array, _ = relocate_empty_clusters(
            source,
            metric,
            centers,
            empty,
            lambda old, *_: backend.xp.asarray(old.array, copy=True),
            deduplicate=True,
        )
        centers = Centers(array)
    return centers
