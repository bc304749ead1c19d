"""One launch of each kernel behind transform, silhouettes, nearest_centers and the Manhattan metric."""

import numpy as np

from gpukmeans.kernels.cuda.manhattan import ManhattanKernels, ManhattanSeedKernels
from gpukmeans.kernels.cuda.medians import MedianKernels
from gpukmeans.kernels.cuda.neighbors import NeighborKernels
from gpukmeans.kernels.cuda.pairwise import PairwiseKernels
from gpukmeans.kernels.cuda.segmented_sum import SegmentedSumKernels
from gpukmeans.kernels.cuda.sparse import SparseKernels


def launch_kernels(backend):
    X = backend.store(np.ones((256, 128), np.float32))
    weights, labels = backend.store(np.ones(len(X))), backend.zeros(len(X), np.int32)
    pairwise = PairwiseKernels(backend)
    pairwise.min_product_terms = 0
    pairwise.compute_cosine_matrix(X, X)
    NeighborKernels(backend).find_nearest(X, X, 10)
    SegmentedSumKernels.run_self_test(SegmentedSumKernels(backend), X, X)
    SparseKernels.run_self_test(SparseKernels(backend), X, X)
    ManhattanKernels.run_self_test(ManhattanKernels(backend), X, X)
    seeding = ManhattanSeedKernels(backend)
    seeding.weights = seeding.min_distances = weights
    seeding._sum_reductions(slice(None), backend.zeros((len(X), 8)))
    MedianKernels(backend).update(X, None, labels, X[:1], np.ones(1))
