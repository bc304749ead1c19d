"""Centers as exact weighted medians of each column."""

import numpy as np

from gpukmeans.arrays import Array, as_float64, concat, convert_like, get_namespace, slice_rows, to_numpy
from gpukmeans.kernels.base import Kernels


def to_fixed_point_weights(weights: Array, labels: Array, cluster_weights: np.ndarray) -> Array:
    """Weights as integers, about 2**60 for each cluster, so that sums of them are exact."""
    xp = get_namespace(weights)  # NumPy or CuPy
    exponents = convert_like(60 - np.frexp(cluster_weights)[1], weights)
    return xp.rint(xp.ldexp(weights, exponents[labels])).astype(np.int64)


class MedianKernels(Kernels):
    def update(
        self, X: Array, weights: Array | None, labels: Array, centers: Array, cluster_weights: np.ndarray
    ) -> Array:
        """New centers. Where `cluster_weights` is 0, the center is unchanged.

        Where exactly half of the weight lies on each side of a gap, the median is the middle of the gap.
        """
        host_labels = to_numpy(labels)
        rows, starts = self._group_rows(host_labels, cluster_weights > 0)
        int_weights = None
        if weights is not None:
            int_weights = to_fixed_point_weights(to_numpy(weights)[rows], host_labels[rows], cluster_weights)
        if int_weights is not None and not int_weights.all():  # a row with no weight must not split a gap
            nonzero = np.flatnonzero(int_weights)
            rows, int_weights, starts = rows[nonzero], int_weights[nonzero], np.searchsorted(nonzero, starts)
        return self._compute_medians(X, rows, starts, int_weights, centers)

    def _group_rows(self, labels: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row indices of the clusters in `mask`, sorted by label, and the k + 1 segment offsets."""
        rows, k = np.flatnonzero(mask[labels]), len(mask)
        small_labels = labels[rows].astype(np.min_scalar_type(k))  # NumPy radix-sorts up to 16 bits
        starts = np.cumulative_sum(np.bincount(small_labels, minlength=k), include_initial=True)
        return rows[np.argsort(small_labels, kind="stable")], starts

    def _compute_medians(
        self, X: Array, rows: np.ndarray, starts: np.ndarray, int_weights: np.ndarray | None, centers: Array
    ) -> Array:
        xp, to_device, new_centers = self.xp, self.backend.asarray, self.xp.asarray(centers, copy=True)
        for cluster in np.flatnonzero(np.diff(starts)).tolist():
            segment = slice(starts[cluster], starts[cluster + 1])
            members = to_device(rows[segment])
            member_weights = None if int_weights is None else to_device(int_weights[segment])
            columns = slice_rows(X.shape[1], members.shape[0])
            medians = [
                self._reduce_columns(X[members[:, None], to_device(np.r_[chunk])], member_weights)
                for chunk in columns
            ]
            new_centers[cluster, ...] = xp.astype(concat(medians) + 0.0, centers.dtype)  # + 0.0 removes -0.0
        return new_centers

    def _reduce_columns(self, values: Array, int_weights: Array | None) -> Array:
        xp, count, values = self.xp, values.shape[0], as_float64(values)
        if int_weights is None:
            values = xp.sort(values, axis=0, stable=False)
            return (values[(count - 1) // 2, ...] + values[count // 2, ...]) / 2
        order = xp.argsort(values, axis=0, stable=False)
        doubled_sums, total = 2 * xp.cumulative_sum(int_weights[order], axis=0), xp.sum(int_weights)
        ranks = xp.stack(
            [xp.count_nonzero(doubled_sums < total, axis=0), xp.count_nonzero(doubled_sums <= total, axis=0)]
        )
        middle = xp.take_along_axis(values, xp.take_along_axis(order, ranks, axis=0), axis=0)
        return (middle[0, ...] + middle[1, ...]) / 2
