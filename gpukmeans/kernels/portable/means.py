"""Centers as means, summed for a few clusters at a time so that no (k, n_features) sums are stored."""

import functools

import numpy as np

from gpukmeans.arrays import Array, as_float64, get_numpy_dtype, slice_rows, to_numpy
from gpukmeans.kernels.base import Kernels
from gpukmeans.kernels.csr import SparseRows, take_rows
from gpukmeans.kernels.fixed_point import FixedPointFormat, SumFormats
from gpukmeans.kernels.portable.sums import SumKernels


class MeanKernels(Kernels):
    @functools.cached_property
    def _sum_kernels(self) -> SumKernels:
        return SumKernels(self.backend)

    def update(
        self,
        X: Array,
        weights: Array | None,
        labels: Array,
        centers: Array,
        cluster_weights: np.ndarray,
        value_format: FixedPointFormat,
        prior_weights: np.ndarray | None = None,
    ) -> Array:
        """New centers from dense or sparse rows. Where `cluster_weights` is 0, the center is unchanged.

        Given `prior_weights`, each old center counts in its mean with that weight, and is overwritten.
        """
        xp, to_device, dtype = self.xp, self.backend.asarray, get_numpy_dtype(centers)
        new_centers = xp.asarray(centers, copy=True) if prior_weights is None else centers
        host_labels = to_numpy(labels)
        is_weighted = (cluster_weights > 0)[host_labels]
        prior_weights = np.zeros_like(cluster_weights) if prior_weights is None else prior_weights
        for chunk in slice_rows(*centers.shape):
            is_member = (host_labels >= chunk.start) & (host_labels < chunk.stop) & is_weighted
            if not is_member.any():
                continue
            rows, old_centers = to_device(np.flatnonzero(is_member)), as_float64(centers[chunk, ...])
            row_weights = None if weights is None else xp.take(weights, rows)
            row_labels = xp.take(labels, rows) - chunk.start
            sums = self._compute_sums(take_rows(X, rows), row_weights, row_labels, old_centers, value_format)
            weight = to_device(cluster_weights[chunk, None])
            prior_weight = to_device(prior_weights[chunk, None])
            is_updated, total = weight > 0, xp.where(weight > 0, weight + prior_weight, 1.0)
            # An increment, so that rows which equal their center leave it unchanged.
            old_centers = xp.where(prior_weight > 0, old_centers, 0.0)
            means = old_centers + (sums - old_centers * weight) / total
            new_centers[chunk, ...] = xp.where(is_updated, to_device(means, dtype), centers[chunk, ...])
        return new_centers

    def update_from_batch(
        self,
        X: Array,
        weights: Array | None,
        labels: Array,
        centers: Array,
        value_format: FixedPointFormat,
        counts: np.ndarray,
    ) -> Array:
        """Add a batch to `centers`, which are means of weight `counts`, in place.

        Returns each cluster's float64 weight in the batch, added in row order, for `read_statistics`.
        """
        host_weights = None if weights is None else to_numpy(weights)
        sizes = np.bincount(to_numpy(labels), host_weights, len(counts)).astype(np.float64)
        self.update(X, weights, labels, centers, sizes, value_format, counts)
        return sizes

    def read_statistics(self, sizes: Array, vectors: list[Array]) -> tuple[np.ndarray, list[float]]:
        """`sizes` on the host, and the sum of each of the float64 `vectors`."""
        return sizes, [float(to_numpy(vector).sum()) for vector in vectors]

    def _compute_sums(
        self, X: Array, weights: Array | None, labels: Array, centers: Array, value_format: FixedPointFormat
    ) -> Array:
        kernels, (k, n_features) = self._sum_kernels, centers.shape
        if isinstance(X, SparseRows):  # each entry is a row, and each (cluster, column) pair a cluster
            weights = None if weights is None else X.repeat_for_entries(weights)
            X, labels = X.values[:, None], X.repeat_for_entries(labels) * n_features + X.columns
            k, n_features = k * n_features, 1
        sums = kernels.allocate_sums(k, n_features, SumFormats(value_format))
        with np.errstate(invalid="ignore"):  # the sums of weights are not used, and may overflow
            kernels.move_rows(sums, X, weights, None, labels)
        return self.xp.reshape(kernels.limbs_to_float64(sums.values, value_format), centers.shape)
