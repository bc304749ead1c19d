"""The kernels of a `KMeans` fit and of `kmeans_batched`."""

import ml_dtypes
import numpy as np

from gpukmeans.kernels.cuda.assignment import AssignmentKernels
from gpukmeans.kernels.cuda.batch_seeding import BatchSeedKernels
from gpukmeans.kernels.cuda.hartigan import HartiganKernels
from gpukmeans.kernels.cuda.normalize import NormalizeKernels
from gpukmeans.kernels.cuda.seeding import SeedKernels
from gpukmeans.kernels.cuda.sums import SumKernels
from gpukmeans.kernels.fixed_point import FixedPointFormat, SumFormats
from gpukmeans.kernels.portable.seeding import SeedingPlan
from gpukmeans.kernels.portable.sums import HaltRule

# Between them: both precisions of brute force, each range of k, one product and a loop of them.
SEARCHES = [
    (3, 64, np.float16),
    (8, 8, np.float64),
    (16, 10, ml_dtypes.bfloat16),
    (64, 64, np.uint8),
    (769, 256, np.float64),
]


def launch_search(backend, n_features, k, dtype):
    X = backend.store(np.ones((k, n_features), dtype))
    centers = backend.asarray(X, np.float64 if dtype in (np.float64, np.uint8) else np.float32)
    assignment = AssignmentKernels(backend)
    assignment.min_bounded_work = 0
    labels = assignment.assign(X, centers, 1 << 20)
    return X, centers, labels, assignment.compute_distances(X, centers, labels)


def launch_kernels(backend):
    for job in SEARCHES:
        launch_search(backend, *job)
    X, centers, labels, distances = launch_search(backend, 128, 1024, np.float32)
    weights, sums, seeding = backend.store(np.ones(len(X))), SumKernels(backend), SeedKernels(backend)
    NormalizeKernels(backend).normalize(X, centers.dtype)
    sums.compute_range(X)
    sums.min_copied_rows, totals = 0, sums.allocate_sums(2, 128, SumFormats(FixedPointFormat()))
    sums.move_rows(totals, X, weights, None, labels)
    sums.open_log(2, 1, HaltRule(0, 0, 0)).append(sums.update(totals, centers[:2], backend.zeros((1, 128))))
    seeding.initialize(X, weights, distances)
    state, seeds = backend.zeros(8, np.int32), backend.zeros(99, np.int64)
    seeding._prepare_round(SeedingPlan(99, 8, 64, 1e-9), 8, 1, state, backend.zeros(200), seeds)()
    kernels = HartiganKernels(backend)
    kernels.initialize(X, np.zeros(128), 1.0, np.ones(len(X), np.int64), 4)
    for hartigan in range(2):
        kernels.run_sweep(np.zeros((2, 128)), hartigan, [(0, len(X))])
    kernels.get_cluster_statistics(2)
    BatchSeedKernels(backend)._compute_distances(X[None], backend.zeros((1, 3), np.int64))
