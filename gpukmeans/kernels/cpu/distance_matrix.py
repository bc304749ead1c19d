"""The candidate sampling that Manhattan and sparse k-means++ share on the CPU."""

import numpy as np

from gpukmeans.kernels.cpu.kmeans_plusplus import CHUNK, draw_rows
from gpukmeans.kernels.cpu.sums import NO_WEIGHTS
from gpukmeans.kernels.portable.distance_matrix import DistanceMatrixSeedKernels


class ChunkedSamplingMixin(DistanceMatrixSeedKernels):
    def sample_rows(self, uniforms: np.ndarray) -> np.ndarray | None:
        costs = self.min_distances if self.weights is None else self.min_distances * self.weights
        chunk_costs = np.add.reduceat(costs, np.arange(0, len(costs), CHUNK))
        rows = np.empty(len(uniforms), np.intp)
        return rows if draw_rows(uniforms, NO_WEIGHTS, costs, chunk_costs, rows) else None
