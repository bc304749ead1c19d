"""Exact fixed-point sums of each cluster on the CPU."""

import math
from typing import Any

import numpy as np

from gpukmeans.kernels import threads
from gpukmeans.kernels.cpu.simd.compress_store import compress_store
from gpukmeans.kernels.cpu.simd.fixed_point import accumulate_limbs, accumulate_row, combine_limbs
from gpukmeans.kernels.cpu.simd.jit import CACHE_LINE, as_contiguous, as_readonly, kernel
from gpukmeans.kernels.cpu.simd.memory import load, load_partial, pointer, prefetch_span, stack_alloc
from gpukmeans.kernels.cpu.simd.vector import iota, splat
from gpukmeans.kernels.fixed_point import ClusterSums, MagnitudeRange
from gpukmeans.kernels.portable import sums as portable

NO_WEIGHTS = as_readonly(np.empty(0))
LABEL_LANES = 32  # labels compared at once
BATCH_ROWS = 1024  # changed rows are queued before any is moved, so that they can be prefetched
QUEUE_CAPACITY = BATCH_ROWS + 2 * LABEL_LANES
PREFETCH_DISTANCE = 512  # elements of X
MAX_PRIVATE_SIZE = 1 << 16  # each task has a copy of sums up to this size; larger sums are split by cluster


class SumKernels(portable.SumKernels):
    _moved_fraction = 1.0  # of the rows, that changed cluster in the last call

    def compute_range(self, X: np.ndarray) -> MagnitudeRange:
        # Without the sign bit, the bits of floats sort as their magnitudes do, with NaN last.
        bits = as_readonly(X).reshape(-1).view(f"u{X.itemsize}")
        unsigned = bits.dtype.type
        mask = unsigned((1 << 8 * X.itemsize - (X.dtype.kind == "f")) - 1)
        results = self.backend.map_spans(
            _find_bit_range, len(bits), X.itemsize / 8, bits, mask, multiple=CACHE_LINE
        )
        max_bits, min_bits_minus_one = max(pair[0] for pair in results), min(pair[1] for pair in results)
        if max_bits == 0:
            return MagnitudeRange(0.0, math.inf)
        return MagnitudeRange(
            *map(float, np.array([max_bits, min_bits_minus_one + 1], unsigned).view(X.dtype))
        )

    def move_rows(
        self,
        sums: ClusterSums,
        X: np.ndarray,
        weights: np.ndarray | None,
        old_labels: np.ndarray | None,
        new_labels: np.ndarray,
    ) -> np.ndarray:
        n_rows, (k, limb_count, n_features) = len(X), sums.values.shape
        moved_fraction = 1.0 if old_labels is None else self._moved_fraction
        old_labels = np.full(n_rows, -1, np.int32) if old_labels is None else old_labels
        weights = NO_WEIGHTS if weights is None else as_readonly(weights)
        units = np.array(sums.formats.values.units + sums.formats.weights.units)
        rows = as_readonly(X), weights, old_labels, as_contiguous(new_labels, np.int32), units
        work = n_rows * (0.5 + moved_fraction * (60 + n_features * limb_count))

        def move_rows(start: int, stop: int) -> tuple[int, ClusterSums]:
            task_sums = sums if start == 0 else self.allocate_sums(k, n_features, sums.formats)
            return _move_rows(start, stop, 0, k, *rows, task_sums.values, task_sums.weights), task_sums

        if sums.values.size <= MAX_PRIVATE_SIZE:
            results = self.backend.map_spans(move_rows, n_rows, work / n_rows)
            for _, task_sums in results[1:]:
                sums.values += task_sums.values
                sums.weights += task_sums.weights
            moved = sum(count for count, _ in results)
        else:
            max_clusters, thread_count = MAX_PRIVATE_SIZE // (limb_count * n_features), self.backend.threads
            tasks = threads.split_range(k, work / k, thread_count, max_length=max_clusters)
            arrays = *rows, sums.values, sums.weights
            moved = sum(
                threads.run_tasks(lambda span: _move_rows(0, n_rows, *span, *arrays), tasks, thread_count)
            )
            old_labels[:] = new_labels
        self._moved_fraction = min(moved / n_rows, 0.25)
        return old_labels

    def update(self, sums: ClusterSums, centers: np.ndarray, origin: np.ndarray) -> portable.Update:
        (k, n_features), formats = centers.shape, sums.formats
        new_centers, statistics = np.empty((k, n_features), centers.dtype), np.empty((3, k))
        units = np.array(formats.values.units + formats.weights.units)
        arrays = sums.values, sums.weights, units, as_readonly(centers), origin, new_centers, statistics
        self.backend.map_spans(_compute_centers, k, 8 * n_features, *arrays)
        return portable.Update(new_centers, statistics[0], statistics[1], statistics[2])


@kernel
def _find_bit_range(start: int, stop: int, bits: np.ndarray, mask: Any) -> tuple[int, int]:
    """The largest masked value, and one less than the smallest that is not zero."""
    uint, values = bits.dtype.type, pointer(bits, 0)
    max_bits, min_bits_minus_one = uint(0), uint(mask)
    for i in range(start, stop):
        value = uint(values[i] & mask)
        decremented = uint(value - uint(1))  # zero wraps around to the maximum
        max_bits = value if value > max_bits else max_bits
        min_bits_minus_one = decremented if decremented < min_bits_minus_one else min_bits_minus_one
    return max_bits, min_bits_minus_one


@kernel
def _move_rows(
    start: int,
    stop: int,
    low: int,
    high: int,
    X: np.ndarray,
    weights: np.ndarray,
    old_labels: np.ndarray,
    new_labels: np.ndarray,
    units: np.ndarray,
    values: np.ndarray,
    weight_sums: np.ndarray,
) -> int:
    """Move rows start:stop into and out of clusters low:high. If that is all k, update `old_labels` too."""
    k, limb_count, n_features = values.shape
    weight_limb_count, weighted = weight_sums.shape[1], len(weights) > 0
    old_label_of, new_label_of = pointer(old_labels, 0), pointer(new_labels, 0)
    weight_of = pointer(weights, 0)
    rows, lookahead = stack_alloc(np.int32, QUEUE_CAPACITY), 2 + PREFETCH_DISTANCE // (n_features + 8)
    moved, scanned, one, weight_units = 0, start, splat(1, np.float64, 1), pointer(units, limb_count)
    while scanned < stop:
        first, count = scanned, 0
        while scanned < min(stop, first + 2**30) and count < BATCH_ROWS:
            if scanned + LABEL_LANES <= stop:
                sources = load(old_label_of, scanned, LABEL_LANES)
                targets = load(new_label_of, scanned, LABEL_LANES)
            else:
                sources = load_partial(old_label_of, scanned, stop - scanned, LABEL_LANES)
                targets = load_partial(new_label_of, scanned, stop - scanned, LABEL_LANES)
            in_range = (sources >= low) & (sources < high) | (targets >= low) & (targets < high)
            indices = iota(LABEL_LANES) + (scanned - first)
            count = compress_store(rows, count, (sources != targets) & in_range, indices)
            scanned += LABEL_LANES
        moved += count
        for n in range(-lookahead, count):
            if n + lookahead < count:
                prefetch_span(X, (first + rows[n + lookahead]) * n_features, n_features)
            if n < 0:
                continue
            i = first + rows[n]
            row = pointer(X, i * n_features)
            label, weight, source = new_label_of[i], weight_of[i] if weighted else 1.0, old_label_of[i]
            if high - low == k:
                old_label_of[i] = label
            for _ in range(1 + (source >= 0)):
                if low <= label < high:
                    sums = pointer(values, label * limb_count * n_features)
                    weight_sum = pointer(weight_sums, label * weight_limb_count)
                    accumulate_row(row, weight, pointer(units, 0), limb_count, n_features, sums)
                    accumulate_limbs(one, weight, weight_units, weight_limb_count, np.intp(1), weight_sum)
                label, weight = source, -weight  # removal is addition with the negated weight
    return moved


@kernel
def _compute_centers(
    start: int,
    stop: int,
    values: np.ndarray,
    weight_sums: np.ndarray,
    units: np.ndarray,
    centers: np.ndarray,
    origin: np.ndarray,
    new_centers: np.ndarray,
    statistics: np.ndarray,
) -> None:
    """The three rows of `statistics` receive the fields of `Update` that follow the centers."""
    k, limb_count, n_features = values.shape
    weight_limb_count, origin_of, out = weight_sums.shape[1], pointer(origin, 0), pointer(statistics, 0)
    for j in range(start, stop):
        weight_limbs = pointer(weight_sums, j * weight_limb_count)
        weight = combine_limbs(weight_limbs, np.intp(1), pointer(units, limb_count), weight_limb_count)
        before, after = pointer(centers, j * n_features), pointer(new_centers, j * n_features)
        shift = from_origin = from_center = 0.0
        for t in range(n_features):
            center = np.float64(before[t])
            limbs = pointer(values, j * limb_count * n_features + t)
            total = combine_limbs(limbs, n_features, pointer(units, 0), limb_count)
            mean = total / weight if weight > 0 else center
            after[t] = mean
            shift += (after[t] - center) * (after[t] - center)
            from_origin += (mean - origin_of[t]) * (mean - origin_of[t])
            from_center += (mean - center) * (mean - center)
        out[j], out[k + j], out[2 * k + j] = weight, shift, weight * (from_origin - from_center)
