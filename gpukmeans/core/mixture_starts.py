"""An initial mixture, by each of scikit-learn's `init_params`."""

import math
from typing import NamedTuple

import numpy as np

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.core.lloyd import Lloyd
from gpukmeans.core.loop import iterate_until_converged
from gpukmeans.core.metrics import Metric
from gpukmeans.core.mixture import ExpectationMaximization, Mixture, has_cross_terms
from gpukmeans.core.moments import (
    ClusterMoments,
    compute_global_moments,
    make_isotropic_gaussians,
    normalize_moments,
)
from gpukmeans.core.seeding import select_initial_centers
from gpukmeans.data.source import Block
from gpukmeans.kernels.portable.mixture import MixtureKernels, Moments

KMEANS_TOL, KMEANS_MAX_ITER = 1e-4, 300


class InitialParameters(NamedTuple):
    """The initial parameters that the user passed."""

    weights: np.ndarray | None
    means: np.ndarray | None
    precisions: np.ndarray | None


def initialize_mixture(
    model: ExpectationMaximization,
    metric: Metric,
    initial: InitialParameters,
    method: str,
    k: int,
    rng: np.random.RandomState,
) -> Mixture:
    if initial.weights is not None and initial.means is not None and initial.precisions is not None:
        return model.with_precisions(initial.weights, initial.means, initial.precisions)
    drawn = _draw_mixture(model, metric, method, k, rng)
    weights = drawn.weights if initial.weights is None else initial.weights.astype(drawn.weights.dtype)
    means = drawn.means if initial.means is None else initial.means
    if initial.precisions is None:
        return drawn._replace(weights=weights, means=means)
    return model.with_precisions(weights, means, initial.precisions)


def _draw_mixture(
    model: ExpectationMaximization, metric: Metric, method: str, k: int, rng: np.random.RandomState
) -> Mixture:
    source, cross_terms = model.source, has_cross_terms(model.covariance_type)
    source.clear_cache()
    if method == "random":
        origins = np.repeat(compute_global_moments(source, model.input_range).means, k, axis=0)
        # Rows in memory use the same random numbers as scikit-learn.
        rng_or_seed = rng if source.in_memory_block is not None else int(rng.randint(2**31))
        return model.from_clusters(
            normalize_moments(source.sum(_compute_random_moments, rng_or_seed, origins, cross_terms), origins)
        )
    if method != "random_from_data":
        centers = select_initial_centers(source, metric, "k-means++", k, rng)
    elif source.in_memory_block is None or source.weighted:
        centers = select_initial_centers(source, metric, "random", k, rng)
    else:
        centers = source.take(rng.choice(source.n_rows, size=k, replace=False))
    if method != "kmeans":
        count = 1 if model.covariance_type == "tied" else k
        shape = (count, source.n_features)
        covariances = np.zeros((*shape, source.n_features) if cross_terms else shape)
        return model.from_clusters(ClusterMoments(np.ones(k), to_numpy(centers), covariances, 0.0))
    kmeans = Lloyd(source, metric, model.input_range, KMEANS_TOL)
    centers = iterate_until_converged(kmeans, centers, KMEANS_MAX_ITER).parameters.array
    source.clear_cache()
    return model.update(make_isotropic_gaussians(centers, math.inf, model.input_range, source.dtype)).mixture


def _compute_random_moments(
    block: Block, rng_or_seed: np.random.RandomState | int, origins: np.ndarray, cross_terms: bool
) -> Moments:
    rng = np.random.default_rng([rng_or_seed, block.start]) if isinstance(rng_or_seed, int) else rng_or_seed

    def draw_responsibilities(part: slice) -> Array:
        responsibilities = rng.uniform(size=(part.stop - part.start, len(origins)))
        return block.backend.asarray(np.ascontiguousarray(responsibilities.T / responsibilities.sum(axis=1)))

    return block.kernels(MixtureKernels).compute_weighted_moments(
        block.X, block.weights, draw_responsibilities, origins, cross_terms
    )
