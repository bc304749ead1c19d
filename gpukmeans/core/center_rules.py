"""How a cluster's center follows from its rows: the mean, the normalized mean or the median."""

from abc import ABC, abstractmethod

import numpy as np

from gpukmeans.arrays import Array, concat, get_numpy_dtype, slice_rows, to_numpy
from gpukmeans.data.source import Block
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.csr import SparseRows
from gpukmeans.kernels.fixed_point import FixedPointFormat
from gpukmeans.kernels.portable.assignment import AssignmentKernels
from gpukmeans.kernels.portable.manhattan import ManhattanKernels
from gpukmeans.kernels.portable.means import MeanKernels
from gpukmeans.kernels.portable.medians import MedianKernels
from gpukmeans.kernels.portable.normalize import NormalizeKernels
from gpukmeans.kernels.portable.sparse import SparseKernels
from gpukmeans.kernels.portable.sums import Update


class CenterRule(ABC):
    @abstractmethod
    def compute_centers(
        self, block: Block, labels: Array, centers: Array, sizes: np.ndarray, sum_format: FixedPointFormat
    ) -> Array:
        """New centers. `sizes` holds each cluster's total weight; a cluster of size 0 keeps its center."""

    @abstractmethod
    def compute_variance(self, block: Block, sum_format: FixedPointFormat) -> float:
        """The variance of a typical feature, which `tol` is relative to."""


class MeanRule(CenterRule):
    """The weighted mean. The last three methods serve `RunningSumAccumulator`."""

    def compute_centers(
        self, block: Block, labels: Array, centers: Array, sizes: np.ndarray, sum_format: FixedPointFormat
    ) -> Array:
        return block.kernels(MeanKernels).update(block.X, block.weights, labels, centers, sizes, sum_format)

    def compute_variance(self, block: Block, sum_format: FixedPointFormat) -> float:
        labels, origin, sizes = _make_single_cluster(block, block.X.shape[1])
        mean = MeanRule.compute_centers(self, block, labels, origin, sizes, sum_format)
        kernels = block.kernels(SparseKernels if isinstance(block.X, SparseRows) else AssignmentKernels)
        total = float(block.backend.xp.sum(block.weighted(kernels.compute_distances(block.X, mean, None))))
        return total / (sizes[0] * block.X.shape[1])

    def project_update(self, backend: Backend, update: Update, centers: Array) -> Update:
        """`update`, which moves `centers` to the means, with the means replaced by valid centers."""
        return update

    def compute_projection_cost(self, mean: Array) -> float:
        """The squared distance from `mean` to the center that replaces it."""
        return 0.0

    def to_inertia(self, sum_of_squares: float, zero_row_weight: float) -> float:
        """The inertia, given the rows' weighted squared Euclidean distances to their centers."""
        return sum_of_squares


class NormalizedMeanRule(MeanRule):
    """Spherical k-means: the mean of unit rows, scaled to unit length."""

    def compute_centers(
        self, block: Block, labels: Array, centers: Array, sizes: np.ndarray, sum_format: FixedPointFormat
    ) -> Array:
        means = super().compute_centers(block, labels, centers, sizes, sum_format)
        return _normalize_means(block.backend, means, centers)

    def project_update(self, backend: Backend, update: Update, centers: Array) -> Update:
        new_centers = _normalize_means(backend, update.centers, centers)
        shifts = compute_squared_shifts(backend, new_centers, centers)
        return update._replace(centers=new_centers, shifts=shifts)

    def compute_projection_cost(self, mean: Array) -> float:
        return (1 - float(np.linalg.norm(to_numpy(mean)))) ** 2

    def to_inertia(self, sum_of_squares: float, zero_row_weight: float) -> float:
        return (sum_of_squares + zero_row_weight) / 2  # a zero row has squared distance 1 and cost 1


class MedianRule(CenterRule):
    """The weighted median of each feature."""

    def compute_centers(
        self, block: Block, labels: Array, centers: Array, sizes: np.ndarray, sum_format: FixedPointFormat
    ) -> Array:
        return block.kernels(MedianKernels).update(block.X, block.weights, labels, centers, sizes)

    def compute_variance(self, block: Block, sum_format: FixedPointFormat) -> float:
        """Estimated from the median distance to the median, which one outlier cannot inflate."""
        kernels, n_features = block.kernels(MedianKernels), block.X.shape[1]
        median = kernels.update(block.X, block.weights, *_make_single_cluster(block, n_features))
        distances = block.kernels(ManhattanKernels).compute_distances(block.X, median, None)[:, None]
        median_distance = kernels.update(distances, block.weights, *_make_single_cluster(block, 1))
        return (float(median_distance[0, 0]) / n_features) ** 2


def compute_squared_shifts(backend: Backend, new_centers: Array, old_centers: Array) -> Array:
    """The squared distance that each center moved."""
    kernels = backend.get(AssignmentKernels)
    indices = backend.asarray(np.arange(new_centers.shape[0]), np.int32)
    return concat(
        [
            kernels.compute_distances(
                new_centers[part, ...], old_centers[part, ...], indices[: part.stop - part.start]
            )
            for part in slice_rows(*new_centers.shape)  # the kernels copy their centers to float64
        ]
    )


def _make_single_cluster(block: Block, n_features: int) -> tuple[Array, Array, np.ndarray]:
    """The labels, centers and sizes that put every row in one cluster."""
    n_rows = block.X.shape[0]
    sizes = np.array([n_rows if block.weights is None else to_numpy(block.weights).sum()], np.float64)
    return block.backend.zeros(n_rows, np.int32), block.backend.zeros((1, n_features)), sizes


def _normalize_means(backend: Backend, means: Array, centers: Array) -> Array:
    """`means` at unit length. A cluster whose mean is zero keeps its center."""
    kernels = backend.get(NormalizeKernels)
    new_centers = kernels.normalize(means, get_numpy_dtype(centers))
    is_zero = kernels.find_zero_rows(new_centers)
    if backend.name != "cpu":  # a branch on `is_zero` would wait for the device
        return kernels.xp.where(is_zero[:, None], centers, new_centers)
    if kernels.xp.any(is_zero):
        new_centers[is_zero] = centers[is_zero]
    return new_centers
