"""Lloyd's algorithm for many small problems at once. `X` is (n_problems, n_rows, n_features)."""

import numpy as np

from gpukmeans.arrays import Array, as_float64, concat, get_numpy_dtype, slice_rows, to_numpy
from gpukmeans.kernels.base import Kernels
from gpukmeans.kernels.fixed_point import ClusterSums, FixedPointFormat, MagnitudeRange, SumFormats
from gpukmeans.kernels.portable.assignment import AssignmentKernels
from gpukmeans.kernels.portable.sums import SumKernels

MIN_RELATIVE_SHIFT = 2.0**-50  # of the largest value; a smaller center shift may be rounding error


class BatchKernels(Kernels):
    def iterate_until_converged(
        self, X: Array, centers: Array, n_iter_left: np.ndarray, tol: float, value_range: MagnitudeRange
    ) -> tuple[Array, Array, Array]:
        """The centers, labels and inertia after Lloyd iterations. `value_range` covers all the values.

        `n_iter_left` is decremented in place for each problem, and set to 0 once the sum of its
        squared center shifts is at most `tol` times its mean feature variance. A problem stops with a
        positive count before an update that has an empty cluster or shifts centers only by rounding error.
        """
        # Labels are unique across the batch, so that one set of sums and one update serve all problems.
        backend, xp, k, (n_problems, n_rows, n_features) = self.backend, self.xp, centers.shape[1], X.shape
        kernels = backend.get(SumKernels)
        rows, origin = xp.reshape(X, (-1, n_features)), backend.zeros((1, n_features))
        max_abs = np.abs([to_numpy(as_float64(end(X, axis=(1, 2)))) for end in (xp.min, xp.max)]).max(axis=0)
        value_format = self._get_format(X, centers, value_range)
        formats, weights = self._get_common_formats(value_format, value_range, max_abs, n_rows)
        sums = kernels.allocate_sums(n_problems * k, n_features, formats)
        labels = backend.zeros((n_problems, n_rows), np.int32)
        self._assign(X, centers, np.ones(n_problems, bool), labels)
        old_labels = kernels.move_rows(sums, rows, weights, None, xp.reshape(labels, (-1,)))
        shift_tolerances = tol * self._compute_total_squares(X, sums) / (n_rows * n_features)
        is_active = n_iter_left > 0
        while is_active.any():
            update = kernels.update(sums, xp.reshape(centers, (-1, n_features)), origin)
            # One transfer from the device per iteration.
            sizes, shifts = to_numpy(xp.stack([update.weights, update.shifts])).reshape(2, n_problems, k)
            shift = shifts.sum(axis=1)
            is_significant = shift > k * n_features * (MIN_RELATIVE_SHIFT * max_abs) ** 2
            is_active &= sizes.all(axis=1) & ((shift == 0) | is_significant)
            new_centers = xp.reshape(update.centers, centers.shape)
            centers = xp.where(backend.asarray(is_active)[:, None, None], new_centers, centers)
            n_iter_left[is_active] = np.where(shift <= shift_tolerances, 0, n_iter_left - 1)[is_active]
            if is_active.any():
                self._assign(X, centers, is_active, labels)
                old_labels = kernels.move_rows(sums, rows, weights, old_labels, xp.reshape(labels, (-1,)))
            is_active &= n_iter_left > 0
        return xp.asarray(centers, copy=True), labels % k, self._compute_inertia(X, centers, labels)

    def _assign(self, X: Array, centers: Array, mask: np.ndarray, labels: Array) -> None:
        """Update the int32 (n_problems, n_rows) `labels` of the problems where `mask` is set.

        Labels are unique across the batch: problem p has p * k to p * k + k - 1.
        """
        xp, (_, n_rows, _), k = self.xp, X.shape, centers.shape[1]
        problems, label_chunks = self.backend.asarray(np.flatnonzero(mask)), []
        for chunk in slice_rows(problems.shape[0], n_rows * k):
            indices = problems[chunk]
            rows, points = xp.take(X, indices, axis=0), xp.take(centers, indices, axis=0)
            chunks = [
                xp.argmin(compute_batch_distances(rows[:, row_slice, :], points), axis=1)
                for row_slice in slice_rows(n_rows, k)
            ]
            label_chunks.append(xp.astype(xp.concat(chunks, axis=1) + indices[:, None] * k, xp.int32))
        labels[self.backend.asarray(mask)] = concat(label_chunks)

    def _get_format(self, X: Array, centers: Array, value_range: MagnitudeRange) -> FixedPointFormat:
        """The format of the problem with the largest value. The others' differ by a power of two."""
        return FixedPointFormat.from_range(
            value_range, np.finfo(get_numpy_dtype(centers)).nmant + 1, X.shape[1]
        )

    def _get_common_formats(
        self, value_format: FixedPointFormat, value_range: MagnitudeRange, max_abs: np.ndarray, n_rows: int
    ) -> tuple[SumFormats, Array | None]:
        """Formats for the batch, and weights that make each problem's sums round as in its own format.

        A problem's weight is the power of two that scales its largest value to the common exponent.
        """
        exponents = np.frexp(np.where(max_abs > 0, max_abs, value_range.largest))[1]
        scales = np.ldexp(1.0, np.minimum(np.frexp(value_range.largest)[1] - exponents, 900))
        if scales.max() == 1:
            return SumFormats(value_format), None
        weights = self.xp.repeat(self.backend.asarray(scales), n_rows)
        weight_format = FixedPointFormat.from_range(MagnitudeRange(float(scales.max()), 1.0), 1, n_rows)
        return SumFormats(value_format, weight_format), weights

    def _compute_total_squares(self, X: Array, sums: ClusterSums) -> np.ndarray:
        """Each problem's sum of squares about its mean."""
        backend, xp, (n_problems, n_rows, n_features) = self.backend, self.xp, X.shape
        merged = [
            xp.sum(xp.reshape(limbs, (n_problems, -1, *limbs.shape[1:])), axis=1)
            for limbs in (sums.values, sums.weights)
        ]
        zeros = backend.zeros((n_problems, n_features))
        merged_sums = ClusterSums(sums.formats, *merged)
        means = backend.get(SumKernels).update(merged_sums, zeros, zeros[:1, :]).centers
        problems = xp.repeat(xp.arange(n_problems, dtype=xp.int32, device=backend.device), n_rows)
        return to_numpy(self._compute_inertia(X, means, problems))

    def _compute_inertia(self, X: Array, centers: Array, labels: Array) -> Array:
        xp, (n_problems, n_rows, n_features) = self.xp, X.shape
        rows, centers = xp.reshape(X, (-1, n_features)), xp.reshape(centers, (-1, n_features))
        costs = self.backend.get(AssignmentKernels).compute_distances(
            rows, centers, xp.reshape(labels, (-1,))
        )
        return xp.sum(xp.reshape(costs, (n_problems, n_rows)), axis=1)


def compute_batch_distances(X: Array, points: Array) -> Array:
    """(n_problems, n_points, n_rows) exact squared distances, by column to keep temporaries small."""
    distances = 0.0
    for column in range(X.shape[2]):
        differences = as_float64(X[:, None, :, column]) - as_float64(points[:, :, None, column])
        differences *= differences
        differences += distances
        distances = differences
    return distances
