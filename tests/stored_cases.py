"""The fits behind tests/models/bf3e4bf, whose files were written by that commit.

To record another release, run `PYTHONPATH=ITS_CHECKOUT python tests/stored_cases.py OUTPUT_DIRECTORY`.
"""

import hashlib
import itertools
import math
import sys
from pathlib import Path

import numpy as np
from sklearn.base import clone

from gpukmeans import GaussianMixture, KMeans, MiniBatchKMeans, SoftKMeans

OPTIONS = {"random_state": 0, "kernels": "portable"}
# Each model, and the iteration count at which its checkpoint was written.
CASES = {
    "kmeans": (KMeans(6, **OPTIONS), 2),
    "restarts": (KMeans(6, init="random", n_init=3, max_iter=4, **OPTIONS), 6),
    "cosine": (KMeans(6, metric="cosine", **OPTIONS), 2),
    "manhattan": (KMeans(6, metric="manhattan", **OPTIONS), 2),
    "subsample": (KMeans(6, max_samples=150, **OPTIONS), 2),
    "minibatch": (MiniBatchKMeans(6, batch_size=32, max_iter=4, reassignment_ratio=0.5, **OPTIONS), 9),
    "soft": (SoftKMeans(6, n_init=2, max_iter=4, **OPTIONS), 6),
    "gmm": (GaussianMixture(3, init_params="k-means++", n_init=2, tol=0.01, **OPTIONS), 8),
}
X = np.random.RandomState(0).random_sample((300, 3))


def get_centers(model):
    return model.means_ if hasattr(model, "means_") else model.cluster_centers_


def hash_platform_arithmetic():
    """A digest of BLAS, LAPACK and libm results, whose last bits depend on the CPU and the NumPy build."""
    results = [X @ X.T, np.linalg.cholesky(X.T @ X), np.exp(-X), np.log(X), np.einsum("ij,ij->i", X, X)]
    return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()


def write_fixtures(output_directory):
    from gpukmeans.estimators import checkpoint

    checkpoint.SAVING_SHARE = checkpoint.MAX_SAVE_TIME_FRACTION = math.inf  # save after every iteration
    (output_directory / "arithmetic.txt").write_text(hash_platform_arithmetic() + "\n")
    for name, (model, iteration_count) in CASES.items():
        clone(model).fit(X).save(output_directory / f"{name}.model")
        states = clone(model).set_params(checkpoint=output_directory / f"{name}.checkpoint").iter_fit(X)
        assert len(list(itertools.islice(states, iteration_count))) == iteration_count
    streamed = clone(CASES["minibatch"][0]).partial_fit(X[:100])
    streamed.save(output_directory / "partial-fit-1.model")
    streamed.partial_fit(X[100:]).save(output_directory / "partial-fit-2.model")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
