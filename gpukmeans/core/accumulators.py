"""Accumulators own the cluster statistics of Lloyd's algorithm, and compute the new centers from them."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpukmeans.arrays import Array, as_float64, to_numpy
from gpukmeans.core.assigner import Centers
from gpukmeans.core.assignment import assign_labels, compute_cluster_sizes, compute_inertia
from gpukmeans.core.center_rules import MeanRule, compute_squared_shifts
from gpukmeans.core.empty_clusters import FarthestRows
from gpukmeans.core.metrics import METRICS, Metric
from gpukmeans.data.source import Block, Source
from gpukmeans.kernels.fixed_point import ClusterSums, SumFormats
from gpukmeans.kernels.portable.sums import HaltRule, SumKernels, Update, UpdateLog

MIN_RELATIVE_INERTIA = 1e-6  # below this fraction of its terms, an inertia from sums has lost too many digits
HALT_MARGIN = 1 + 1e-3  # so that the device halts whenever the host, which rounds differently, would


class UpdateStatistics(NamedTuple):
    sizes: np.ndarray  # each cluster's total weight
    inertia: float | None  # at the old centers; None if it must be measured row by row
    shift: float  # the total squared distance from the old centers to the new


class Accumulator(ABC):
    """The driver calls `begin`, then `update` once for each queued iteration, then `read`."""

    min_shift: float  # `tol` times the mean feature variance; set by the first `update` at the latest
    halted = False  # whether the last update read made the device skip the work queued after it

    def __init__(self, source: Source, metric: Metric) -> None:
        self.source, self.metric, self.backend = source, metric, source.backend

    @property
    def obeys_halt_flag(self) -> bool:
        """Whether a GPU can queue updates, and skip those after one that needs the driver."""
        return False

    def begin(self, queue_length: int, can_halt: bool) -> None:  # noqa: B027
        """Prepare for `queue_length` updates, which is 1 unless `can_halt`."""

    @abstractmethod
    def update(self, labels: Array | None, centers: Centers) -> Centers:
        """The new centers. `labels` are those under `centers`, or None if the rows are not in memory."""

    @abstractmethod
    def read(self, prefetch: Callable[[], object]) -> list[UpdateStatistics]:
        """Statistics of the updates up to the first that halts. A GPU calls `prefetch` before it waits."""

    @abstractmethod
    def compute_centers_without(self, centers: Centers, farthest: FarthestRows, rows: Array) -> Array:
        """The last update, from `centers`, with the weights of `farthest` removed from their clusters."""

    @abstractmethod
    def compute_shift(self, new_centers: Array, old_centers: Array) -> float:
        """The total squared distance between the centers."""

    def compute_total_inertia(self) -> float | None:
        """The inertia of a single cluster, if the updates have measured it."""
        return None

    @functools.cached_property
    def zero_row_weight(self) -> float:
        return self.metric.compute_zero_row_weight(self.source)

    def find_empty_clusters(self, sizes: np.ndarray) -> np.ndarray:
        is_empty = sizes == 0
        if self.zero_row_weight:
            is_empty[0] = sizes[0] <= self.zero_row_weight * (1 + 1e-12)
        return is_empty.nonzero()[0]


class TotalSumOfSquares(NamedTuple):
    mean: Array  # (1, n_features) float64
    weight: float
    total: float  # weighted sum of squares about the mean
    min_accurate: float  # the smallest sum of squares that can be derived from `total` accurately


class RunningSumAccumulator(Accumulator):
    """Keeps exact sums of each cluster's rows, and moves only the rows whose label changed."""

    def __init__(self, source: Source, metric: Metric, formats: SumFormats, tol: float) -> None:
        super().__init__(source, metric)
        assert isinstance(metric.center_rule, MeanRule)
        self.rule, self.formats, self.tol = metric.center_rule, formats, tol
        self.kernels = self.backend.get(SumKernels)
        self._squares: TotalSumOfSquares | None = None

    @property
    def obeys_halt_flag(self) -> bool:
        block = self.source.in_memory_block
        return (
            block is not None and self.kernels.obeys_halt_flag and block.kernels(SumKernels).obeys_halt_flag
        )

    def begin(self, queue_length: int, can_halt: bool) -> None:
        self._queue_length = queue_length
        self._log = None if can_halt else UpdateLog(self.backend)

    def update(self, labels: Array | None, centers: Centers) -> Centers:
        if (block := self.source.in_memory_block) is None:
            self._sums = self.source.running_sum(_assign_and_add, self.metric, centers, self.formats)
        else:
            state = block.get_state(_BlockSums)
            self._sums = state.update(block, state.sums, labels, centers, self.formats)
        squares = self._squares = self._squares or self._measure_squares()
        update = self._compute_update(self._sums, centers, squares)
        if self._log is None:  # the halt rule needs `squares`, which needs the first sums
            max_between = squares.total - squares.min_accurate * HALT_MARGIN
            rule = HaltRule(self.min_shift * HALT_MARGIN, max_between, self.zero_row_weight * HALT_MARGIN)
            self._log = self.kernels.open_log(centers.array.shape[0], self._queue_length, rule)
        self._log.append(update)
        return Centers(update.centers)

    def read(self, prefetch: Callable[[], object]) -> list[UpdateStatistics]:
        assert self._log is not None and self._squares is not None
        statistics = []
        for sizes, shift, between_sum_of_squares in self._log.read(prefetch):
            within, inertia = self._squares.total - between_sum_of_squares, None
            if within > self._squares.min_accurate:
                inertia = self.rule.to_inertia(within, self.zero_row_weight)
            statistics.append(UpdateStatistics(sizes, inertia, shift))
        self.halted = self._log.halted
        return statistics

    def compute_centers_without(self, centers: Centers, farthest: FarthestRows, rows: Array) -> Array:
        assert self._squares is not None
        xp, sums, upload = self.backend.xp, self._sums, self.backend.asarray
        values, weights = (xp.asarray(limbs, copy=True) for limbs in (sums.values, sums.weights))
        sums = replace(sums, values=values, weights=weights)
        self.kernels.move_rows(sums, rows, upload(-farthest.weights), None, upload(farthest.labels))
        return self._compute_update(sums, centers, self._squares).centers

    def compute_shift(self, new_centers: Array, old_centers: Array) -> float:
        return float(self.backend.xp.sum((as_float64(new_centers) - as_float64(old_centers)) ** 2))

    def compute_total_inertia(self) -> float | None:
        if (squares := self._squares) is None:
            return None
        total = squares.total + squares.weight * self.rule.compute_projection_cost(squares.mean)
        return self.rule.to_inertia(total, self.zero_row_weight)

    def _compute_update(self, sums: ClusterSums, centers: Centers, squares: TotalSumOfSquares) -> Update:
        update = self.kernels.update(sums, centers.array, squares.mean)
        return self.rule.project_update(self.backend, update, centers.array)

    def _measure_squares(self) -> TotalSumOfSquares:
        """Also sets `min_shift`."""
        mean, weights = self.kernels.compute_mean(self._sums)
        total = self.source.sum(compute_inertia, METRICS["euclidean"], Centers(mean))
        host = to_numpy(self.backend.xp.concat([weights, mean[0, :]]))
        weight, squared_norm = float(host[0]), float(np.sum(host[1:] * host[1:]))
        magnitude = total + math.sqrt(total) * math.sqrt(weight * squared_norm)
        self.min_shift = self.tol * total / (weight * self.source.n_features)
        return TotalSumOfSquares(mean, weight, total, MIN_RELATIVE_INERTIA * magnitude)


class _BlockSums:
    """The labels under which one block's rows are counted in a running sum, which blocks may share."""

    sums: ClusterSums | None = None
    counted_labels: Array | None = None

    def update(
        self, block: Block, sums: ClusterSums | None, labels: Array, centers: Centers, formats: SumFormats
    ) -> ClusterSums:
        kernels, (k, n_features) = block.kernels(SumKernels), centers.array.shape
        if sums is None or sums.weights.shape[0] != k:
            sums = kernels.allocate_sums(k, n_features, formats)
        old_labels = self.counted_labels if self.sums is sums else None
        self.sums, self.counted_labels = (
            sums,
            kernels.move_rows(sums, block.X, block.weights, old_labels, labels),
        )
        return sums


def _assign_and_add(
    block: Block, sums: ClusterSums | None, metric: Metric, centers: Centers, formats: SumFormats
) -> ClusterSums:
    """Both halves of an iteration, so that rows that are not in memory are read once."""
    labels = assign_labels(block, metric, centers)
    return block.get_state(_BlockSums).update(block, sums, labels, centers, formats)


class RecomputingAccumulator(Accumulator):
    """Recomputes the centers of the clusters whose rows changed. The rows must be in memory."""

    def __init__(self, source: Source, metric: Metric, formats: SumFormats, tol: float) -> None:
        super().__init__(source, metric)
        assert source.in_memory_block is not None
        self.block, self.rule, self.sum_format = source.in_memory_block, metric.center_rule, formats.values
        self.min_shift = tol and tol * self.rule.compute_variance(self.block, self.sum_format)
        self._version: int | None = None  # of the centers that were computed from `_labels`
        self._labels: Array = None

    def update(self, labels: Array | None, centers: Centers) -> Centers:
        sizes = compute_cluster_sizes(self.block, self.metric, centers)
        inertia, new_centers, shift = compute_inertia(self.block, self.metric, centers), centers, 0.0
        if inertia and not len(self.find_empty_clusters(sizes)):  # otherwise the driver discards the update
            labels = self.backend.xp.asarray(labels, copy=True)
            if (is_stale := self._find_stale_clusters(labels, centers)).any():
                new_centers = Centers(
                    self.rule.compute_centers(
                        self.block, labels, centers.array, sizes * is_stale, self.sum_format
                    )
                )
                shift = self.compute_shift(new_centers.array, centers.array)
            self._version, self._labels = new_centers.version, labels
        self._statistics = UpdateStatistics(sizes, inertia, shift)
        return new_centers

    def read(self, prefetch: Callable[[], object]) -> list[UpdateStatistics]:
        return [self._statistics]

    def compute_centers_without(self, centers: Centers, farthest: FarthestRows, rows: Array) -> Array:
        block, labels = self.block, assign_labels(self.block, self.metric, centers)
        weights = np.ones(block.X.shape[0]) if block.weights is None else to_numpy(block.weights).copy()
        np.subtract.at(weights, farthest.indices, farthest.weights)
        sizes = np.bincount(to_numpy(labels), weights, centers.array.shape[0])
        block = replace(block, weights=self.backend.asarray(weights))
        return self.rule.compute_centers(block, labels, centers.array, sizes, self.sum_format)

    def compute_shift(self, new_centers: Array, old_centers: Array) -> float:
        return float(to_numpy(compute_squared_shifts(self.backend, new_centers, old_centers)).sum())

    def _find_stale_clusters(self, labels: Array, centers: Centers) -> np.ndarray:
        """A mask of the clusters whose rows differ from those that `centers` were computed from."""
        xp, is_stale = self.backend.xp, np.full(centers.array.shape[0], centers.version != self._version)
        if centers.version == self._version:
            moved = xp.nonzero(labels != self._labels)[0]
            is_stale[to_numpy(xp.concat([xp.take(labels, moved), xp.take(self._labels, moved)]))] = True
        return is_stale
