"""Centers as means on the CPU. A thread sums one cluster at a time, unless all sums are cached."""

from typing import NamedTuple

import numpy as np

from gpukmeans.arrays import Array
from gpukmeans.kernels.cpu.group_by_label import group_rows_by_label
from gpukmeans.kernels.cpu.simd.fixed_point import accumulate_limbs, accumulate_row
from gpukmeans.kernels.cpu.simd.jit import as_readonly, helper, kernel
from gpukmeans.kernels.cpu.simd.memory import Pointer, load, pointer, prefetch, stack_alloc
from gpukmeans.kernels.cpu.sums import NO_WEIGHTS
from gpukmeans.kernels.csr import SparseRows, items_per_row
from gpukmeans.kernels.fixed_point import FixedPointFormat
from gpukmeans.kernels.portable import means as portable

NO_CSR_INDICES = np.empty(0, np.int32), np.empty(0, np.int64)  # the `columns` and `starts` of dense rows
MAX_CACHED_SUMS_PER_ENTRY = 2  # above this, reading cached sums is slower than recomputing them
PREFETCH_DISTANCE = 4  # rows
BLOCK_COLUMNS = 512  # columns converted to float64 at once


class CachedSums(NamedTuple):
    """The sums of sparse rows under `labels`. It references the inputs, which callers never modify."""

    X: SparseRows
    weights: np.ndarray | None
    format: FixedPointFormat
    labels: np.ndarray  # int32 (n_rows,); -1 for a row that is not in the sums yet
    sums: np.ndarray  # int64 (k, limb_count, n_features)

    def is_valid_for(self, X: SparseRows, weights: Array, k: int, sum_format: FixedPointFormat) -> bool:
        return self.X is X and self.weights is weights and (len(self.sums), self.format) == (k, sum_format)


class MeanKernels(portable.MeanKernels):
    _cache: CachedSums | None = None

    def update(
        self,
        X: Array,
        weights: np.ndarray | None,
        labels: np.ndarray,
        centers: np.ndarray,
        total_weights: np.ndarray,
        sum_format: FixedPointFormat,
        prior_weights: np.ndarray | None = None,
    ) -> np.ndarray:
        k, n_features = centers.shape
        new_centers = np.empty(centers.shape, centers.dtype) if prior_weights is None else centers
        is_sparse, units = isinstance(X, SparseRows), np.array(sum_format.units)
        csr = (X.values, X.columns, X.starts) if is_sparse else (X.reshape(-1), *NO_CSR_INDICES)
        row_arrays = tuple(map(as_readonly, csr))
        row_arrays += (NO_WEIGHTS if weights is None else as_readonly(weights),)
        cached_sums = None
        is_small = is_sparse and centers.size * len(units) <= MAX_CACHED_SUMS_PER_ENTRY * len(X.values)
        if is_small and prior_weights is None:
            if self._cache is None or not self._cache.is_valid_for(X, weights, k, sum_format):
                zeros = np.zeros((k, len(units), n_features), np.int64)
                self._cache = CachedSums(X, weights, sum_format, np.full(X.shape[0], -1, np.int32), zeros)
            cached_labels, cached_sums = self._cache.labels, self._cache.sums
            moved = np.flatnonzero(cached_labels != labels)
            moves = *row_arrays, moved, cached_labels, as_readonly(labels), units, cached_sums
            self.backend.map_spans(_move_rows, k, len(moved) / k * 8 * items_per_row(X) * len(units), *moves)
            cached_labels[:] = labels
        grouped = group_rows_by_label(labels if cached_sums is None else labels[:0], total_weights > 0)
        prior_weights = np.zeros(k) if prior_weights is None else prior_weights
        arrays = *row_arrays, *grouped, *map(as_readonly, (centers, total_weights, prior_weights)), units

        def update_clusters(start: int, stop: int) -> None:
            sums = np.zeros((1, len(units), n_features), np.int64) if cached_sums is None else cached_sums
            _compute_means(start, stop, *arrays, new_centers, sums, cached_sums is not None)

        work = len(grouped[0]) / k * items_per_row(X) * (4 if is_sparse else 0.5) + n_features
        self.backend.map_spans(update_clusters, k, work * len(units))
        return new_centers


@helper
def _accumulate_entries(
    values: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    i: int,
    weight: float,
    units: np.ndarray,
    n_features: int,
    sums: Pointer,
) -> None:
    for entry in range(starts[i], starts[i + 1]):
        target = pointer(sums, pointer(columns, 0)[entry])
        accumulate_limbs(load(values, entry, 1), weight, pointer(units, 0), len(units), n_features, target)


@kernel
def _move_rows(
    start: int,
    stop: int,
    values: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    moved: np.ndarray,
    old_labels: np.ndarray,
    new_labels: np.ndarray,
    units: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Move the sparse rows `moved` from `old_labels` to `new_labels`, in the sums of clusters start:stop."""
    _, limb_count, n_features = sums.shape
    for i in moved:
        weight = weights[i] if len(weights) else 1.0
        for j, signed_weight in ((old_labels[i], -weight), (new_labels[i], weight)):
            if start <= j < stop:
                target = pointer(sums, j * limb_count * n_features)
                _accumulate_entries(values, columns, starts, i, signed_weight, units, n_features, target)


@kernel
def _compute_means(
    start: int,
    stop: int,
    values: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    cluster_offsets: np.ndarray,
    centers: np.ndarray,
    total_weights: np.ndarray,
    prior_weights: np.ndarray,
    units: np.ndarray,
    new_centers: np.ndarray,
    sums: np.ndarray,
    is_cached: bool,
) -> None:
    """If `is_cached`, `sums` holds every cluster's. Otherwise it is zeroed scratch for one cluster."""
    (_, limb_count, n_features), total = sums.shape, stack_alloc(np.float64, BLOCK_COLUMNS)
    for j in range(start, stop):
        old_center, out = pointer(centers, j * n_features), pointer(new_centers, j * n_features)
        total_weight, prior_weight = total_weights[j], prior_weights[j]
        if total_weight == 0:
            for t in range(n_features):
                out[t] = old_center[t]
            continue
        for n in range(cluster_offsets[j], cluster_offsets[j + 1]):
            i = rows[n]
            weight = weights[i] if len(weights) else 1.0
            if len(starts):
                prefetch(starts, rows[min(n + 2 * PREFETCH_DISTANCE, len(rows) - 1)])
                next_entry = starts[rows[min(n + PREFETCH_DISTANCE, len(rows) - 1)]]
                prefetch(values, next_entry)
                prefetch(columns, next_entry)
                _accumulate_entries(values, columns, starts, i, weight, units, n_features, pointer(sums, 0))
            else:
                row = pointer(values, i * n_features)
                accumulate_row(row, weight, pointer(units, 0), limb_count, n_features, pointer(sums, 0))
        for first in range(0, n_features, BLOCK_COLUMNS):
            count = min(BLOCK_COLUMNS, n_features - first)
            for t in range(count):
                total[t] = 0
            for limb in range(limb_count - 1, -1, -1):
                limbs = pointer(sums, (j * is_cached * limb_count + limb) * n_features + first)
                unit = units[limb]
                for t in range(count):
                    total[t] += limbs[t] * unit
                for t in range(0 if is_cached else count):
                    limbs[t] = 0
            for t in range(count):
                center = np.float64(old_center[first + t]) if prior_weight > 0 else 0.0
                total[t] = center + (total[t] - center * total_weight) / (total_weight + prior_weight)
            for t in range(count):  # a separate loop, because possible aliasing prevents vectorization
                out[first + t] = total[t]
