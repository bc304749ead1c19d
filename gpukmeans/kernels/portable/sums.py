"""Exact sums by cluster, and the centers they give."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpukmeans.arrays import Array, as_float64, slice_rows, to_numpy
from gpukmeans.kernels.base import Kernels
from gpukmeans.kernels.fixed_point import ClusterSums, FixedPointFormat, MagnitudeRange, SumFormats
from gpukmeans.kernels.portable.distances import squared_distances

if TYPE_CHECKING:
    from gpukmeans.kernels.backend import Backend


class Update(NamedTuple):
    """New centers, and float64 statistics of each cluster. An empty cluster keeps its center."""

    centers: Array
    weights: Array
    shifts: Array  # squared distance from the old center to the new
    between_sum_of_squares: Array  # how much less its rows cost about the old center than about the origin


class UpdateSummary(NamedTuple):
    """What the host needs of an `Update`."""

    weights: np.ndarray
    shift: float
    between_sum_of_squares: float


class HaltRule(NamedTuple):
    """An update that reaches one of these limits, or empties a cluster, needs the host's decision."""

    min_shift: float
    max_between_sum_of_squares: float
    min_first_weight: float


class UpdateLog:
    """Transfers updates to the host. This one holds a single update; a GPU's holds many, and can halt."""

    halted = False  # whether the last update read halted the work queued after it

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend

    def append(self, update: Update) -> None:
        self._update = update

    def read(self, while_waiting: Callable[[], object]) -> list[UpdateSummary]:
        """The updates up to the first that halts. `while_waiting` is that of `Backend.read`."""
        weights, shifts, between_sum_of_squares = self.backend.read(self._update[1:], while_waiting)
        return [UpdateSummary(weights, float(shifts.sum()), float(between_sum_of_squares.sum()))]


class SumKernels(Kernels):
    def compute_range(self, X: Array) -> MagnitudeRange:
        xp, value_range = self.xp, MagnitudeRange(0.0, math.inf)
        for row_slice in slice_rows(X.shape[0], math.prod(X.shape[1:])):
            magnitudes = xp.abs(as_float64(X[row_slice, ...]))
            smallest = xp.min(xp.where(magnitudes > 0, magnitudes, math.inf))
            value_range = value_range.union(MagnitudeRange(float(xp.max(magnitudes)), float(smallest)))
        return value_range

    def allocate_sums(self, k: int, n_features: int, formats: SumFormats) -> ClusterSums:
        values = self.backend.zeros((k, len(formats.values.units), n_features), np.int64)
        return ClusterSums(formats, values, self.backend.zeros((k, len(formats.weights.units)), np.int64))

    def move_rows(
        self, sums: ClusterSums, X: Array, weights: Array | None, old: Array | None, new: Array
    ) -> Array:
        """Move each row from its `old` cluster, if any, to its `new` one, in `sums`.

        Returns a copy of `new` to pass as the next `old`, for which it may reuse this `old`.
        """
        xp, k = self.xp, sums.weights.shape[0]
        moved = (
            xp.arange(X.shape[0], device=self.backend.device) if old is None else xp.nonzero(old != new)[0]
        )
        for row_slice in slice_rows(moved.shape[0], math.prod(sums.values.shape[1:])):
            indices = moved[row_slice]
            rows = as_float64(xp.take(X, indices, axis=0))
            row_weights = xp.ones_like(rows[:, 0]) if weights is None else xp.take(weights, indices)
            labels = xp.take(new, indices)
            if old is not None:  # a row is removed by adding it with the negated weight
                rows, row_weights = xp.concat([rows, rows]), xp.concat([row_weights, -row_weights])
                labels = xp.concat([labels, xp.take(old, indices)])
            order = xp.argsort(labels, stable=True)
            all_labels = xp.arange(k + 1, dtype=labels.dtype, device=self.backend.device)
            starts = xp.searchsorted(xp.take(labels, order), all_labels)
            row_weights = xp.take(row_weights, order)
            values = xp.take(rows, order, axis=0) * row_weights[:, None]
            sums.values += self._sum_segments(self._split_into_limbs(values, sums.formats.values), starts)
            sums.weights += self._sum_segments(
                self._split_into_limbs(row_weights, sums.formats.weights), starts
            )
        return xp.asarray(new, copy=True)

    def update(self, sums: ClusterSums, centers: Array, origin: Array) -> Update:
        """The weighted means, rounded to the dtype of `centers`. `origin` is one float64 row."""
        xp = self.xp
        weights = self.limbs_to_float64(sums.weights, sums.formats.weights)
        is_nonempty = weights > 0
        means = (
            self.limbs_to_float64(sums.values, sums.formats.values)
            / xp.where(is_nonempty, weights, 1.0)[:, None]
        )
        means = xp.where(is_nonempty[:, None], means, as_float64(centers))
        new = xp.astype(means, centers.dtype)
        between_sum_of_squares = weights * (
            squared_distances(means, origin) - squared_distances(means, centers)
        )
        return Update(new, weights, squared_distances(new, centers), between_sum_of_squares)

    def compute_mean(self, sums: ClusterSums) -> tuple[Array, Array]:
        """The (1, n_features) float64 mean of all clusters together, and its (1,) weight."""
        weight = self.limbs_to_float64(self.xp.sum(sums.weights, axis=0, keepdims=True), sums.formats.weights)
        total = self.limbs_to_float64(self.xp.sum(sums.values, axis=0, keepdims=True), sums.formats.values)
        return total / weight, weight

    def open_log(self, k: int, capacity: int, rule: HaltRule) -> UpdateLog:
        """A log for `capacity` updates of k centers. More than one needs `obeys_halt_flag`."""
        return UpdateLog(self.backend)

    def limbs_to_float64(self, limbs: Array, value_format: FixedPointFormat) -> Array:
        """Convert (k, n_limbs, ...) limbs to float64, adding the finest first."""
        total = as_float64(limbs[:, -1, ...]) * value_format.units[-1]
        for limb in reversed(range(len(value_format.units) - 1)):
            total = total + as_float64(limbs[:, limb, ...]) * value_format.units[limb]
        return total

    def count_labels(self, labels: Array, k: int) -> np.ndarray:
        return np.bincount(to_numpy(labels), minlength=k)

    def sum_by_label(self, values: Array, labels: Array, k: int) -> tuple[Array, Array]:
        """The sum and the count of the float64 `values` for each of k labels, the same on every device."""
        value_format = FixedPointFormat.from_range(self.compute_range(values), 53, values.shape[0])
        sums = self.allocate_sums(k, 1, SumFormats(value_format))
        self.move_rows(sums, values[:, None], None, None, labels)
        return self.limbs_to_float64(sums.values, value_format)[:, 0], sums.weights[:, 0]

    def _split_into_limbs(self, values: Array, value_format: FixedPointFormat) -> Array:
        xp, limbs = self.xp, []
        for unit in value_format.units:
            multiples = xp.round(values * (1 / unit))
            values = values - multiples * unit
            limbs.append(xp.astype(multiples, xp.int64))
        return xp.stack(limbs, axis=1)

    def _sum_segments(self, limbs: Array, starts: Array) -> Array:
        cumulative = self.xp.cumulative_sum(limbs, axis=0, include_initial=True)
        at_starts = self.xp.take(cumulative, starts, axis=0)
        return at_starts[1:, ...] - at_starts[:-1, ...]
