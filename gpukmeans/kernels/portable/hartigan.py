"""Hartigan's method on rows quantized to int16, so that every sum is exact in any order."""

from typing import NamedTuple

import numpy as np

from gpukmeans.arrays import slice_rows
from gpukmeans.kernels.base import Kernels

MAX_NORM = 2**14 - 1  # of rows and centers: twice a value fits 16 bits, and a squared distance 31 bits
NO_CENTER = 1.5 * 2**30  # the squared distance to a removed center
LABEL_BITS = 32
ROW_MULTIPLE = 32
MAX_SWEEPS = 12  # from one set of centers


def estimate_row_cycles(k: int, n_features: int) -> float:
    """The estimated CPU cycles of a sweep for each row, with the tuned kernels."""
    return 2 + k * (n_features + 10) / 64


class ClusterStatistics(NamedTuple):
    """int64 arrays of shape (k,)."""

    weights: np.ndarray
    costs: np.ndarray
    removal_costs: np.ndarray  # how much more its rows would cost in other clusters
    neighbors: np.ndarray  # the other cluster that is nearest to any of its rows


class HartiganKernels(Kernels):
    """This code runs on the host, in NumPy. Centers are integers, stored as float64."""

    def initialize(
        self, X: np.ndarray, origin: np.ndarray, scale: float, weights: np.ndarray, max_centers: int
    ) -> None:
        """Quantize `(X - origin) * scale`. The int64 `weights` must sum to less than 2**31."""
        self.n_rows, self.n_features = X.shape
        self.mean_weight = float(weights.sum()) / self.n_rows
        self.sums = np.zeros((max_centers + 1, self.n_features + 1), np.int64)  # the weight comes last
        self._store_rows(X, origin, scale, weights, max_centers)

    def run_sweep(self, centers: np.ndarray, sweep_index: int, row_ranges: list[tuple[int, int]]) -> None:
        """`sweep` each range of rows. `sweep_index` restarts from 0 with each new set of `centers`."""
        if not sweep_index:
            self._sweep_costs: list[int] = []
        self._sweep_costs.append(sum([self.sweep(centers, sweep_index, *bounds) for bounds in row_ranges]))

    def get_costs(self) -> list[int]:
        """The cost of each sweep since `sweep_index` was 0."""
        return self._sweep_costs

    def get_centers(self, centers: np.ndarray) -> np.ndarray:
        """The centers after those sweeps. The CUDA kernels do not update `centers` in place."""
        return centers

    def sweep(self, centers: np.ndarray, sweep_index: int, start: int, stop: int) -> int:
        """Choose a target cluster for rows start:stop, and return their cost in their current clusters.

        If `sweep_index` is 0, the target is the nearest center. Otherwise the pending moves are applied
        first, and the rounded means written into `centers`. Costs then include the shift of the means: a row
        adds d² n / (n + 1) to another cluster of n rows, and d² n / (n - 1) to its own. All rows move
        simultaneously, so two could swap forever: a move to a center that is not nearer must raise the label
        if `sweep_index` is odd, and lower it if it is even. `start` is a multiple of `ROW_MULTIPLE`.
        """
        if sweep_index:
            self._apply_moves(centers)
        # An empty cluster gets no discount: with its costs halved, it could attract every row.
        row_weights = np.where(self.sums[:, -1] > 0, self.mean_weight if sweep_index else 0.0, 0.0)
        sizes = np.maximum(self.sums[:, -1], self.mean_weight)
        join_factors = (sizes / (sizes + row_weights)).astype(np.float32)
        leave_factors = (sizes / np.maximum(sizes - row_weights, sizes / 2)).astype(np.float32)
        for row_slice in slice_rows(stop - start, max(centers.shape)):
            self._compute_costs(slice(start + row_slice.start, start + row_slice.stop), centers, join_factors)
        rows = slice(start, stop)
        own_costs, labels, alternatives = self.own_costs[rows], self.labels[rows], self.alternatives[rows]
        is_allowed = (alternatives > labels) == sweep_index % 2
        thresholds = own_costs * np.where(is_allowed, leave_factors[labels], join_factors[alternatives])
        self.targets[rows] = np.where(self.alternative_costs[rows] < thresholds, alternatives, labels)
        return int(own_costs.astype(np.int64) @ self.weights[rows])

    def get_cluster_statistics(self, k: int) -> ClusterStatistics:
        """The statistics of the last sweep, with Hartigan's costs."""
        own_costs = self.own_costs.astype(np.int64)
        alternative_costs = self.alternative_costs.astype(np.int64)
        (costs, margins), packed_neighbors = np.zeros((2, k), np.int64), np.full(k, 1 << 62)
        np.add.at(costs, self.labels, own_costs * self.weights)
        np.add.at(margins, self.labels, (alternative_costs - own_costs) * self.weights)
        np.minimum.at(packed_neighbors, self.labels, alternative_costs << LABEL_BITS | self.alternatives)
        return ClusterStatistics(
            self.sums[:k, -1].copy(), costs, margins, packed_neighbors % (1 << LABEL_BITS)
        )

    def _store_rows(
        self, X: np.ndarray, origin: np.ndarray, scale: float, weights: np.ndarray, label: int
    ) -> None:
        self.rows, self.weights = np.empty(X.shape, np.int16), weights
        for row_slice in slice_rows(*X.shape):
            self.rows[row_slice] = np.rint((X[row_slice] - origin) * scale)
        self.labels, self.targets, self.alternatives = np.full((3, self.n_rows), label)
        self.own_costs, self.alternative_costs = np.empty((2, self.n_rows), np.float32)

    def _compute_costs(self, row_slice: slice, centers: np.ndarray, join_factors: np.ndarray) -> None:
        """Store each row's cost in its own cluster, its best alternative cluster, and its cost there."""
        rows, labels = self.rows[row_slice].astype(np.float64), self.labels[row_slice]
        exact = rows @ (-2 * centers.T)
        exact += np.vecdot(centers, centers)
        exact += np.vecdot(rows, rows)[:, None]
        costs, assigned = exact.astype(np.float32), np.flatnonzero(labels < len(centers))
        self.own_costs[row_slice] = NO_CENTER
        self.own_costs[row_slice][assigned] = costs[assigned, labels[assigned]]
        costs *= join_factors[: len(centers)]
        costs[assigned, labels[assigned]] = np.inf
        self.alternatives[row_slice] = costs.argmin(axis=1)
        self.alternative_costs[row_slice] = costs[np.arange(len(rows)), self.alternatives[row_slice]]

    def _apply_moves(self, centers: np.ndarray) -> None:
        moved_rows = np.flatnonzero(self.targets != self.labels)
        for row_slice in slice_rows(len(moved_rows), self.n_features):
            indices = moved_rows[row_slice]
            weights = self.weights[indices, None]
            terms = np.hstack([self.rows[indices] * weights, weights])
            np.subtract.at(self.sums, self.labels[indices], terms)
            np.add.at(self.sums, self.targets[indices], terms)
        self.labels[:] = self.targets
        nonempty = np.flatnonzero(self.sums[: len(centers), -1])
        centers[nonempty] = np.rint(self.sums[nonempty, :-1] * (1 / self.sums[nonempty, -1:]))
