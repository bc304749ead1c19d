"""Means of dense rows, with no transfer to the host. For sparse rows, only the sums are tuned."""

import functools

import numpy as np

from gpukmeans.arrays import Array, as_float64, to_numpy
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.csr import SparseRows
from gpukmeans.kernels.cuda.launch import ceil_div, launch
from gpukmeans.kernels.cuda.programs.means import sum_weights_kernel, update_means_kernel
from gpukmeans.kernels.fixed_point import ClusterSums, FixedPointFormat, MagnitudeRange, SumFormats
from gpukmeans.kernels.portable import means as portable
from gpukmeans.kernels.portable.sums import SumKernels

UPDATE_BLOCK = 256  # values of the centers for each program
WEIGHT_BLOCK, WEIGHT_UNROLL = 32, 16  # clusters for each program; rows whose loads are in flight together


class MeanKernels(portable.MeanKernels):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._upload_units = functools.cache(
            lambda number_format: backend.asarray(np.array(number_format.units))
        )

    @functools.cached_property
    def _sum_kernels(self) -> SumKernels:
        return self.backend.get(SumKernels)

    def update(
        self,
        X: Array,
        weights: Array | None,
        labels: Array,
        centers: Array,
        total_weights: np.ndarray,
        number_format: FixedPointFormat,
        earlier: np.ndarray | None = None,
    ) -> Array:
        if isinstance(X, SparseRows):
            return super().update(X, weights, labels, centers, total_weights, number_format, earlier)
        if earlier is None:
            centers, earlier = centers.copy(), np.zeros_like(total_weights)
        sums = self._sum_rows(X, weights, labels, len(total_weights), number_format)
        self._merge_sums(centers, sums, self.backend.asarray(total_weights, np.float64), earlier)
        return centers

    def update_from_batch(
        self,
        X: Array,
        weights: Array | None,
        labels: Array,
        centers: Array,
        number_format: FixedPointFormat,
        counts: np.ndarray,
    ) -> Array:
        if isinstance(X, SparseRows):
            return super().update_from_batch(X, weights, labels, centers, number_format, counts)
        k = len(counts)
        sums = self._sum_rows(X, weights, labels, k, number_format)
        if weights is None:
            sizes = as_float64(sums.weights[:, 0])
        else:
            sizes = self.xp.empty(k, dtype=self.xp.float64)
            launch(
                sum_weights_kernel,
                ceil_div(k, WEIGHT_BLOCK),
                *(labels, weights, sizes, X.shape[0], k),
                BLOCK_K=WEIGHT_BLOCK,
                UNROLL=WEIGHT_UNROLL,
                num_warps=1,
            )
        self._merge_sums(centers, sums, sizes, counts)
        return sizes

    def read_statistics(self, sizes: Array, vectors: list[Array]) -> tuple[np.ndarray, list[float]]:
        totals = [vector.sum(keepdims=True) for vector in vectors]
        statistics = to_numpy(self.xp.concat([self.backend.asarray(sizes), *totals]))  # one transfer
        return statistics[: len(sizes)], statistics[len(sizes) :].tolist()

    def _sum_rows(
        self, X: Array, weights: Array | None, labels: Array, k: int, number_format: FixedPointFormat
    ) -> ClusterSums:
        """The `weights` of the result are row counts, and are valid only if `weights` is None."""
        sums = self._sum_kernels.allocate_sums(k, X.shape[1], SumFormats(number_format))
        self._sum_kernels.move_rows(sums, X, weights, None, labels)
        return sums

    def _merge_sums(self, centers: Array, sums: ClusterSums, sizes: Array, counts: np.ndarray) -> None:
        k, limb_count, feature_count = sums.values.shape
        target = centers if centers.flags.c_contiguous else centers.copy()
        launch(
            update_means_kernel,
            ceil_div(centers.size, UPDATE_BLOCK),
            *(target, sums.values, self._upload_units(sums.formats.values)),
            *(sizes, self.backend.asarray(counts, np.float64), k, limb_count),
            N_FEATURES=feature_count,
            BLOCK=UPDATE_BLOCK,
        )
        if target is not centers:
            centers[...] = target

    @staticmethod
    def run_self_test(kernels: portable.MeanKernels, X: Array, centers: Array) -> dict[str, Array]:
        backend, row_count, k = kernels.backend, X.shape[0], centers.shape[0]
        labels = backend.asarray(np.arange(row_count) % (k - 1), np.int32)
        number_format, counts = (
            FixedPointFormat.from_range(MagnitudeRange(128.0, 2.0**-10), 53, row_count),
            np.arange(k) % 3 * 1.5,
        )
        centers = kernels.xp.asarray(centers, copy=True)
        sizes = kernels.update_from_batch(X, None, labels, centers, number_format, counts)
        return {"batch sizes": sizes, "batch means": centers}
