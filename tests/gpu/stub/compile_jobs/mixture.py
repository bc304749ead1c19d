"""Launch each mixture kernel in both precisions."""

import numpy as np

from gpukmeans.kernels.cuda.mixture import MixtureKernels
from gpukmeans.kernels.portable.mixture import Gaussians


def launch_kernels(backend):
    kernels, k, n_features = MixtureKernels(backend), 16, 128
    means, identity = np.ones((k, n_features)), np.eye(n_features)[None]
    for dtype in ("float32", "float64"):
        X = backend.store(means.astype(dtype))
        diagonal = Gaussians(means, means, np.zeros(k), 0.5, dtype)
        kernels.compute_moments(X, backend.store(np.ones(k)), diagonal, means, False)
        kernels.compute_moments(
            X, None, diagonal._replace(precisions_cholesky=identity.repeat(k, axis=0)), means, True
        )
        kernels.evaluate(X, diagonal._replace(precisions_cholesky=identity), "responsibilities")
    kernels.invert_cholesky(backend.asarray(identity))
