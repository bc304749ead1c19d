"""Metrics. Each supplies its kernels, its assigner and its center rule."""

from typing import Any

import numpy as np
from scipy.sparse import issparse

from gpukmeans.arrays import Array, get_namespace
from gpukmeans.core.assigner import Assigner
from gpukmeans.core.center_rules import CenterRule, MeanRule, MedianRule, NormalizedMeanRule
from gpukmeans.core.validation import InputRange
from gpukmeans.data.source import Block, Source
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.dispatch import choose_backend
from gpukmeans.kernels.portable.assignment import AssignmentKernels
from gpukmeans.kernels.portable.cosine import (
    ORTHOGONAL_DISTANCE,
    CosineAssignmentKernels,
    SparseCosineAssignmentKernels,
)
from gpukmeans.kernels.portable.csr_canonicalize import CsrCanonicalizeKernels
from gpukmeans.kernels.portable.manhattan import ManhattanKernels, ManhattanSeedKernels
from gpukmeans.kernels.portable.neighbors import (
    ManhattanNeighborKernels,
    NeighborKernels,
    SparseNeighborKernels,
)
from gpukmeans.kernels.portable.normalize import NormalizeKernels
from gpukmeans.kernels.portable.pairwise import PairwiseKernels
from gpukmeans.kernels.portable.seeding import SeedKernels
from gpukmeans.kernels.portable.sparse import SparseKernels, SparseSeedKernels


class Metric:
    """Euclidean distance: a row's cost is its squared distance, and a center is the mean."""

    assigner: type[Assigner] = Assigner
    center_rule: CenterRule = MeanRule()
    uses_running_sums = True  # needs a `MeanRule`. If False, centers are recomputed from rows in memory.
    assignment: type[AssignmentKernels] = AssignmentKernels
    seeding: type[SeedKernels] = SeedKernels
    pairwise: type[PairwiseKernels] = PairwiseKernels
    neighbors: type[NeighborKernels] = NeighborKernels

    def get_assigner(self, block: Block) -> Assigner:
        """The assigner in the block's cache, created on first use."""
        if (assigner := block.state.get(self.assigner)) is None:
            assigner = block.state[self.assigner] = self.assigner(block.kernels(self.assignment))
        return assigner

    def estimate_relative_time(self, X: Array) -> float:
        """The portable kernels' time on `X`, as a multiple of their time on dense Euclidean rows."""
        return 1.0

    def prepare(self, X: Array, backend: Backend, dtype: np.dtype) -> Array:
        """The user's rows in the form that the kernels read. `dtype` is that of the centers."""
        return backend.store(X)

    def prepare_centers(self, centers: np.ndarray) -> np.ndarray:
        """The user's centers in the form that the kernels read."""
        return centers

    def validate_training_rows(self, source: Source, input_range: InputRange) -> None:
        """Raise ValueError if no row can be a center."""

    def get_seed_weights(self, block: Block) -> Array | None:
        """The weights with which rows are drawn as centers."""
        return block.weights

    def compute_zero_row_weight(self, source: Source) -> float:
        """The weight of the rows that always get label 0, and so cannot make cluster 0 nonempty."""
        return 0.0

    def to_cost(self, kernel_distances: Array) -> Array:
        """The terms of the inertia, given the distances that the assignment kernels return."""
        return kernel_distances

    def to_distance(self, costs: Array) -> Array:
        """The distances that users see, given the costs."""
        return get_namespace(costs).sqrt(costs)

    def compute_distance_matrix(self, kernels: PairwiseKernels, X: Array, centers: Array) -> Array:
        """The distance from every row to every center."""
        return kernels.compute_distance_matrix(X, centers)

    def find_neighbors(self, block: Block, centers: Array, n: int) -> tuple[Array, Array]:
        """The indices and kernel distances of each row's `n` nearest centers."""
        return block.kernels(self.neighbors).find_nearest(block.X, centers, n)


class Cosine(Metric):
    """Rows and centers have unit length, and a row's cost is 1 - cos. A zero row always has cosine 0."""

    center_rule = NormalizedMeanRule()
    assignment: type[CosineAssignmentKernels] = CosineAssignmentKernels

    def prepare(self, X: Array, backend: Backend, dtype: np.dtype) -> Array:
        rows = super().prepare(X, backend, dtype)
        return backend.get(NormalizeKernels).normalize(rows, dtype)

    def prepare_centers(self, centers: np.ndarray) -> np.ndarray:
        if not (is_nonzero := centers.any(axis=1)).all():
            raise ValueError(f"Center {is_nonzero.argmin()} is all zero, so its cosine is undefined.")
        size = ProblemSize(len(centers), centers.shape[1], 1, centers.dtype.char)
        host = choose_backend(centers, size, "cpu", "portable", None)
        return NormalizeKernels(host).normalize(centers, centers.dtype)

    def validate_training_rows(self, source: Source, input_range: InputRange) -> None:
        if input_range.values.largest == 0 or (source.weighted and not source.sum(_weigh_zero_rows, self)[1]):
            raise ValueError("Every row of positive weight is all zero, so no cosine is defined.")

    def get_seed_weights(self, block: Block) -> Array | None:
        is_zero = block.kernels(self.assignment).find_zero_rows(block.X)
        if is_zero is None:
            return block.weights
        return block.weighted(block.backend.asarray(~is_zero, np.float64))

    def compute_zero_row_weight(self, source: Source) -> float:
        return source.sum(_weigh_zero_rows, self)[0]

    def to_cost(self, kernel_distances: Array) -> Array:
        return kernel_distances / 2

    def to_distance(self, costs: Array) -> Array:
        return costs

    def compute_distance_matrix(self, kernels: PairwiseKernels, X: Array, centers: Array) -> Array:
        return kernels.compute_cosine_matrix(X, centers)

    def find_neighbors(self, block: Block, centers: Array, n: int) -> tuple[Array, Array]:
        indices, distances = super().find_neighbors(block, centers, n)
        if (is_zero := block.kernels(self.assignment).find_zero_rows(block.X)) is not None:
            indices[is_zero], distances[is_zero] = (
                block.backend.asarray(np.arange(n), np.int32),
                ORTHOGONAL_DISTANCE,
            )
        return indices, distances


class Manhattan(Metric):
    """A row's cost is the sum of its absolute differences, and a center is the median of each feature."""

    center_rule = MedianRule()
    uses_running_sums = False
    assignment = pairwise = ManhattanKernels
    seeding = ManhattanSeedKernels
    neighbors = ManhattanNeighborKernels

    def estimate_relative_time(self, X: Array) -> float:
        return 2 + min(X.shape[1], 32) / 4

    def to_distance(self, costs: Array) -> Array:
        return costs


class SparseEuclidean(Metric):
    uses_running_sums = False  # k * n_features multi-limb sums would exceed the memory bound
    assignment: type[AssignmentKernels] = SparseKernels
    pairwise = SparseKernels
    seeding = SparseSeedKernels
    neighbors = SparseNeighborKernels

    def estimate_relative_time(self, X: Any) -> float:
        return 20 * (X.nnz / X.shape[1] + 10) / X.shape[0]  # a center takes as long as 10 dense rows

    def prepare(self, X: Any, backend: Backend, dtype: np.dtype) -> Array:
        return backend.get(CsrCanonicalizeKernels).store(X, dtype)


class SparseCosine(Cosine, SparseEuclidean):
    assignment = SparseCosineAssignmentKernels


METRICS = {"euclidean": Metric(), "cosine": Cosine(), "manhattan": Manhattan()}
SPARSE_METRICS = {"euclidean": SparseEuclidean(), "cosine": SparseCosine()}


def get_metric(name: str, X: object) -> Metric:
    """The metric called `name`, with the kernels for dense or sparse `X`."""
    if not issparse(X):
        return METRICS[name]
    if name not in SPARSE_METRICS:
        raise TypeError(f"metric={name!r} needs dense rows, but X is sparse: pass X.toarray().")
    return SPARSE_METRICS[name]


def _weigh_zero_rows(block: Block, metric: Metric) -> tuple[float, bool]:
    """The total weight of the zero rows, and whether any other row has positive weight."""
    xp, seed_weights = block.backend.xp, metric.get_seed_weights(block)
    if seed_weights is None:
        return 0.0, True
    zero_row_weights = (1 if block.weights is None else block.weights) - seed_weights
    return float(xp.sum(zero_row_weights)), bool(xp.any(seed_weights > 0))
