"""Hartigan sweeps over int16 rows on the CPU. A panel has one row in each lane, two columns to a word."""

import math
from typing import NamedTuple

import numpy as np

from gpukmeans.kernels.cpu.simd.jit import LANES, as_readonly, empty_aligned, helper, kernel, round_up
from gpukmeans.kernels.cpu.simd.memory import (
    Pointer,
    gather,
    load,
    pointer,
    pointer_as,
    store,
    trailing_zeros,
)
from gpukmeans.kernels.cpu.simd.tile import add_int16_products, make_tile
from gpukmeans.kernels.cpu.simd.vector import convert, lane_sum, mask_bits, splat, where
from gpukmeans.kernels.portable import hartigan as portable
from gpukmeans.kernels.portable.hartigan import LABEL_BITS, NO_CENTER, ClusterStatistics, estimate_row_cycles

PANEL, TILE_POINTS = 2 * LANES, 4  # the rows and centers of a tile
MIN_PARALLEL_CYCLES = 1_000_000
# A panel's record has one int32 vector for each field; these are their offsets. TARGETS are pending labels,
# and SECOND_LABELS and SECOND_COSTS describe each row's best other cluster.
NORMS, WEIGHTS, LABELS, TARGETS, SECOND_LABELS, COSTS, SECOND_COSTS, RECORD_SIZE = range(0, 8 * PANEL, PANEL)

_product_tile = make_tile(add_int16_products, PANEL, TILE_POINTS)


class SweepState(NamedTuple):
    """Passed unpacked, because Numba dispatches faster on arrays than on a named tuple."""

    mean_weight: float  # of a row
    sums: np.ndarray  # int64 (max k + 1, n_features + 1); the last column is the weight
    panels: np.ndarray  # int32 (panel_count, word_count, PANEL)
    records: np.ndarray  # int32 (panel_count, RECORD_SIZE)
    center_codes: np.ndarray  # int32 (padded k, word_count) the centers times -2, packed as in a panel
    factors: np.ndarray  # float32 (3, padded k) cost factors to join and to leave; int32 squared norms


class HartiganKernels(portable.HartiganKernels):
    def sweep(self, centers: np.ndarray, sweep_index: int, start: int, stop: int) -> int:
        first, last, work = start // PANEL, -(-stop // PANEL), PANEL * estimate_row_cycles(*centers.shape)
        if (last - first) * work < MIN_PARALLEL_CYCLES:
            return _sweep_panels(first, last, True, centers, sweep_index, *self.state)

        def sweep_span(low: int, high: int) -> int:
            return _sweep_panels(first + low, first + high, False, centers, sweep_index, *self.state)

        _sweep_panels(0, 0, True, centers, sweep_index, *self.state)
        return sum(self.backend.map_spans(sweep_span, last - first, work))

    def get_cluster_statistics(self, k: int) -> ClusterStatistics:
        statistics = np.zeros((4, k), np.int64)
        _sum_statistics(self.n_rows, self.state.records, statistics)
        return ClusterStatistics(statistics[0], statistics[1], statistics[2], statistics[3])

    def _store_rows(
        self, X: np.ndarray, origin: np.ndarray, scale: float, weights: np.ndarray, label: int
    ) -> None:
        count, word_count = -(-self.n_rows // PANEL), -(-self.n_features // 2)
        padded_k = round_up(label + 1, TILE_POINTS)
        self.state = state = SweepState(
            mean_weight=self.mean_weight,
            sums=self.sums,
            panels=empty_aligned((count, word_count, PANEL), np.int32),
            records=empty_aligned((count, RECORD_SIZE), np.int32),
            center_codes=np.zeros((padded_k, word_count), np.int32),
            factors=np.ones((3, padded_k), np.float32),
        )
        arguments = as_readonly(X), origin, scale, weights, label, state.panels, state.records
        self.backend.map_spans(_pack_rows, count, 3 * PANEL * self.n_features, *arguments)


@kernel
def _pack_rows(
    start: int,
    stop: int,
    X: np.ndarray,
    origin: np.ndarray,
    scale: float,
    weights: np.ndarray,
    label: int,
    panels: np.ndarray,
    records: np.ndarray,
) -> None:
    """Lanes past the last row repeat it, with weight 0."""
    (n_rows, n_features), word_count, origin_of = X.shape, panels.shape[1], pointer(origin, 0)
    for i in range(start * PANEL, stop * PANEL):
        row = pointer(X, min(i, n_rows - 1) * n_features)
        record = pointer(records, i // PANEL * RECORD_SIZE + i % PANEL)
        target, norm = pointer_as(panels, i // PANEL * word_count * PANEL + i % PANEL, np.int16), 0
        target[(word_count - 1) * 2 * PANEL + 1] = 0
        for t in range(n_features):
            value = int(np.rint((row[t] - origin_of[t]) * scale))
            target[(t >> 1) * 2 * PANEL + (t & 1)] = value
            norm += value * value
        record[NORMS], record[LABELS] = norm, label
        record[WEIGHTS] = pointer(weights, i)[0] if i < n_rows else 0


@helper
def _apply_moves(panel: Pointer, record: Pointer, sums: Pointer, n_features: int) -> None:
    moving = mask_bits(load(record, LABELS, PANEL) != load(record, TARGETS, PANEL))
    while moving:
        lane = trailing_zeros(moving)
        moving &= moving - 1
        row, weight = pointer_as(panel, lane, np.int16), np.int64(record[WEIGHTS + lane])
        old = pointer(sums, record[LABELS + lane] * (n_features + 1))
        new = pointer(sums, record[TARGETS + lane] * (n_features + 1))
        for t in range(n_features):
            term = row[(t >> 1) * 2 * PANEL + (t & 1)] * weight
            old[t] -= term
            new[t] += term
        old[n_features] -= weight
        new[n_features] += weight
    store(record, LABELS, load(record, TARGETS, PANEL))


@kernel
def _sweep_panels(
    start: int,
    stop: int,
    prepare: bool,
    centers: np.ndarray,
    sweep_index: int,
    mean_weight: float,
    sums: np.ndarray,
    panels: np.ndarray,
    records: np.ndarray,
    center_codes: np.ndarray,
    factors: np.ndarray,
) -> int:
    """If `prepare`, apply all pending moves and pack the centers. Then choose targets in panels start:stop.

    The arguments from `mean_weight` on are the fields of `SweepState`.
    """
    (k, n_features), (padded_k, word_count) = centers.shape, center_codes.shape
    factor_of, norms = pointer(factors, 0), pointer_as(factors, 2 * padded_k, np.int32)
    for p in range(len(panels) if prepare and sweep_index else 0):
        panel, record = pointer(panels, p * word_count * PANEL), pointer(records, p * RECORD_SIZE)
        _apply_moves(panel, record, pointer(sums, 0), n_features)
    for j in range(k if prepare else 0):
        center, total = pointer(centers, j * n_features), pointer(sums, j * (n_features + 1))
        target, norm, inverse = pointer_as(center_codes, j * word_count, np.int16), 0, 1 / total[n_features]
        for t in range(n_features):
            center[t] = np.rint(total[t] * inverse) if sweep_index and inverse < math.inf else center[t]
            target[t] = -2 * int(center[t])
            norm += int(center[t]) * int(center[t])
        weight = max(total[n_features], mean_weight)
        step = mean_weight if sweep_index and total[n_features] else 0.0
        factor_of[j], norms[j] = weight / (weight + step), norm
        factor_of[padded_k + j] = weight / max(weight - step, weight / 2)
    for j in range(k if prepare else padded_k, padded_k):
        factor_of[j], factor_of[padded_k + j] = math.inf, 1.0  # no row joins a padding center

    total_cost = splat(0, np.int64, PANEL)
    for p in range(start, stop):
        panel, record = pointer(panels, p * word_count * PANEL), pointer(records, p * RECORD_SIZE)
        row_norms, labels = load(record, NORMS, PANEL), load(record, LABELS, PANEL)
        costs, second_costs = splat(NO_CENTER, np.float32, PANEL), splat(math.inf, np.float32, PANEL)
        own_labels = second_labels = where(labels < k, labels, -1)
        for j in range(0, k, TILE_POINTS):
            tile = _product_tile(panel, center_codes, j, word_count)
            for r in range(TILE_POINTS):
                distances = convert(tile[r] + row_norms + norms[j + r], np.float32)
                scores = distances * factor_of[j + r]
                is_better = (own_labels != j + r) & (scores < second_costs)
                costs = where(own_labels == j + r, distances, costs)
                second_costs = where(is_better, scores, second_costs)
                second_labels = where(is_better, j + r, second_labels)
        may_move = (second_labels - labels) * (sweep_index % 2 * 2 - 1) > 0
        store(record, TARGETS, where(may_move, labels + padded_k, second_labels))  # indices for `gather`
        thresholds = costs * gather(factor_of, pointer(record, TARGETS), PANEL, 1)
        store(record, TARGETS, where(second_costs < thresholds, second_labels, labels))
        store(record, SECOND_LABELS, second_labels)
        store(record, COSTS, convert(costs, np.int32))
        store(record, SECOND_COSTS, convert(second_costs, np.int32))
        weights = convert(load(record, WEIGHTS, PANEL), np.int64)
        total_cost += convert(load(record, COSTS, PANEL), np.int64) * weights
    return lane_sum(total_cost)


@kernel
def _sum_statistics(n_rows: int, records: np.ndarray, statistics: np.ndarray) -> None:
    """The rows of `statistics` receive the fields of `ClusterStatistics`."""
    k = statistics.shape[1]
    neighbors = pointer(statistics, 3 * k)
    for j in range(k):
        neighbors[j] = 1 << 62
    for i in range(n_rows):
        record = pointer(records, i // PANEL * RECORD_SIZE + i % PANEL)
        statistic, weight = pointer(statistics, record[LABELS]), np.int64(record[WEIGHTS])
        second_cost = np.int64(record[SECOND_COSTS])
        statistic[0] += weight
        statistic[k] += record[COSTS] * weight
        statistic[2 * k] += (second_cost - record[COSTS]) * weight
        statistic[3 * k] = min(statistic[3 * k], second_cost << LABEL_BITS | record[SECOND_LABELS])
    for j in range(k):
        neighbors[j] &= (1 << LABEL_BITS) - 1
