"""Distances from every row to every center."""

import numpy as np

from gpukmeans.arrays import Array, get_numpy_dtype, slice_rows
from gpukmeans.kernels.base import Kernels
from gpukmeans.kernels.portable.distances import DistanceFilter
from gpukmeans.kernels.portable.normalize import NormalizeKernels

CANCELLATION = 1e-3  # an estimate below this fraction of the row's squared norm is recomputed exactly
CACHED_ITEMS = 1 << 15


class PairwiseKernels(Kernels):
    is_bit_exact = False
    threshold_divisor = 200  # above about a millisecond, this code is no faster than scikit-learn's

    def compute_distance_matrix(self, X: Array, centers: Array) -> Array:
        """(n_rows, k) distances, not squared, in the dtype of `centers`. A row on a center gets exactly 0."""
        xp = self.xp
        if X.shape[0] >= min(centers.shape):
            return self._compute_matrix(X, centers)
        # Transposing the result is cheaper than preparing the centers.
        matrix = self._compute_matrix(centers, xp.astype(X, centers.dtype)).T
        return xp.reshape(xp.reshape(matrix, (-1,)), matrix.shape)  # in C order

    def compute_cosine_matrix(self, X: Array, centers: Array) -> Array:
        """(n_rows, k) values of 1 - cos for unit rows and centers. A zero row or center gives 1."""
        matrix = self.compute_distance_matrix(X, centers)
        matrix *= matrix
        matrix /= 2
        find_zero_rows = self.backend.get(NormalizeKernels).find_zero_rows
        matrix[find_zero_rows(X)] = 1.0
        if self.xp.any(is_zero := find_zero_rows(centers)):  # as when rows are compared with rows
            matrix[self.xp.broadcast_to(is_zero, matrix.shape)] = 1.0
        return matrix

    def _compute_matrix(self, X: Array, centers: Array) -> Array:
        xp, distance_filter = self.xp, DistanceFilter(centers)
        matrix = self.backend.zeros((X.shape[0], centers.shape[0]), get_numpy_dtype(centers))
        for row_slice in slice_rows(X.shape[0], max(centers.shape), CACHED_ITEMS if xp is np else None):
            estimates, norms = distance_filter.estimate(X[row_slice, ...])
            is_inaccurate = estimates <= CANCELLATION * norms[:, None]
            if xp.any(is_inaccurate):
                estimates[is_inaccurate] = distance_filter.compute_exact(X[row_slice, ...], is_inaccurate)
            matrix[row_slice, ...] = xp.astype(xp.sqrt(estimates), centers.dtype, copy=False)
        return matrix
