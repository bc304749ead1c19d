"""A weighted mini-batch update."""

import numpy as np

from gpukmeans.kernels.cuda.means import MeanKernels
from gpukmeans.kernels.cuda.sums import SumKernels
from gpukmeans.kernels.fixed_point import FixedPointFormat


def launch_kernels(backend):
    X, weights = backend.store(np.ones((64, 100), np.float32)), backend.store(np.ones(64))
    kernels = MeanKernels(backend)
    kernels._sum_kernels = SumKernels(backend)  # without the self-test, which needs launches that run
    kernels.update_from_batch(X, weights, backend.zeros(64, np.int32), X[:8], FixedPointFormat(), np.zeros(8))
