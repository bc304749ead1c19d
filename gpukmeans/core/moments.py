"""The E-step of soft k-means and mixtures: from Gaussians to each one's size, mean and covariance."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gpukmeans.arrays import Array, get_namespace, to_numpy
from gpukmeans.core.validation import InputRange
from gpukmeans.data.source import Block, Source
from gpukmeans.kernels.portable.mixture import Gaussians, MixtureKernels, Moments, OutputKind

FLOAT32_RANGE = 1e9  # magnitudes from 1/this to this can be multiplied and squared in float32
# A variance is a difference of two terms. It is recomputed if they exceed it by this factor.
MAX_CANCELLATION = {"float32": 1e2, "float64": 1e4}
MAX_PASSES = 4
# With fewer second moments than this, NumPy updates the parameters faster than CuPy can queue the update.
MIN_DEVICE_MOMENTS = 1 << 13


class ClusterMoments(NamedTuple):
    """Float64 host or device arrays. A cluster of size 0 has its origin as the mean, and zero covariance."""

    sizes: Array  # (k,)
    means: Array  # (k, n_features)
    covariances: Array  # (k, n_features) variances, or (k, n_features, n_features) covariances
    free_energy: Array  # a float on the host


def get_diagonals(matrices: Array) -> Array:
    """A writable view of the diagonals. Device matrices must be C-ordered; 2-D input is returned as it is."""
    if matrices.ndim < 3:
        return matrices
    if isinstance(matrices, np.ndarray):
        return np.einsum("kii->ki", matrices)
    return matrices.reshape(len(matrices), -1)[:, :: matrices.shape[1] + 1]


def choose_parameter_transfer(source: Source, moment_count: int) -> Callable[[Array], Array]:
    """A function that moves a parameter array to where it is updated: the rows' GPU, or the host."""
    is_on_gpu = source.in_memory_block is not None and source.backend.name != "cpu"
    return source.backend.asarray if is_on_gpu and moment_count >= MIN_DEVICE_MOMENTS else to_numpy


def read_scalars(*scalars: Array) -> list[float]:
    """The values of host scalars, or with one synchronization those of 0-D device arrays."""
    if isinstance(scalars[0], np.generic):
        return list(map(float, scalars))
    return to_numpy(get_namespace(scalars[0]).stack(scalars)).tolist()


def choose_compute_dtype(input_range: InputRange, dtype: np.dtype, *scales: float) -> str:
    """The name of `dtype`, or "float64" if the rows, their weights or `scales` exceed `FLOAT32_RANGE`."""
    scales = (input_range.values.largest, *(input_range.weights or ()), *scales)
    return dtype.name if all(1 / FLOAT32_RANGE < scale < FLOAT32_RANGE for scale in scales) else "float64"


def make_isotropic_gaussians(
    centers: Array, beta: float, input_range: InputRange, dtype: np.dtype, max_magnitude: float | None = None
) -> Gaussians:
    """Equal Gaussians of variance 1/beta. An infinite beta assigns each row to its nearest center.

    The centers are copied to the host unless their `max_magnitude` is given.
    """
    means = centers
    if max_magnitude is None:
        means = to_numpy(centers)
        max_magnitude = float(np.abs(means).max())
    scales = [max(1.0, max_magnitude), math.sqrt(beta) if beta < math.inf else 1.0]
    dtype = np.promote_types(dtype, means.dtype)
    compute_dtype = choose_compute_dtype(input_range, dtype, *scales)
    return Gaussians(means, np.ones((len(means), 1)), np.zeros(len(means)), beta / 2, compute_dtype)


def _compute_block_moments(block: Block, gaussians: Gaussians, origins: Array, cross_terms: bool) -> Moments:
    return block.kernels(MixtureKernels).compute_moments(
        block.X, block.weights, gaussians, origins, cross_terms
    )


def evaluate_block(
    block: Block, gaussians: Gaussians, output: OutputKind, dtype: np.dtype, factor: float = 1
) -> Array:
    """`factor` times the requested per-row `output`, as `dtype`."""
    values = block.kernels(MixtureKernels).evaluate(block.X, gaussians, output)
    with np.errstate(over="ignore"):
        return block.backend.asarray(values if factor == 1 else values * factor, dtype)


def sum_free_energy(block: Block, gaussians: Gaussians) -> tuple[float, float]:
    """The rows' weighted free energy, and their total weight."""
    xp = block.backend.xp
    free_energy = xp.sum(
        block.weighted(evaluate_block(block, gaussians, "free_energies", np.dtype(np.float64)))
    )
    return float(free_energy), float(block.X.shape[0] if block.weights is None else xp.sum(block.weights))


def compute_cluster_moments(
    source: Source, gaussians: Gaussians, cross_terms: bool, min_variance: float
) -> ClusterMoments:
    """Moments under the responsibilities of `gaussians`. Variances far below `min_variance` are inexact."""
    for clusters, is_accurate in iterate_passes(source, gaussians, cross_terms, min_variance):  # noqa: B007
        if is_accurate:
            break
    return clusters


def iterate_passes(
    source: Source, gaussians: Gaussians, cross_terms: bool, min_variance: float
) -> Iterator[tuple[ClusterMoments, Array]]:
    """The moments of each pass and an `is_accurate` flag on which to stop, on the device of the means.

    Moments are taken about the old means, which avoids cancellation far from the origin. If a mean moves by
    many standard deviations, the next pass takes them about the new mean.
    """
    means = gaussians.means
    for _ in range(MAX_PASSES):
        origins = means.astype(gaussians.dtype, copy=False)
        clusters = normalize_moments(
            source.sum(_compute_block_moments, gaussians, origins, cross_terms), origins
        )
        means = clusters.means
        squared_shifts = (means - origins) ** 2 / MAX_CANCELLATION[gaussians.dtype]
        yield clusters, (squared_shifts <= get_diagonals(clusters.covariances) + min_variance).all()


def normalize_moments(moments: Moments, origins: Array) -> ClusterMoments:
    divisors = get_namespace(moments.sizes).where(moments.sizes > 0, moments.sizes, 1.0)[:, None]
    shifts = moments.sums / divisors
    if moments.squares.ndim == 3:
        covariances = moments.squares / divisors[:, :, None]
        covariances -= shifts[:, :, None] * shifts[:, None, :]
    else:
        covariances = moments.squares / divisors - shifts**2
    return ClusterMoments(moments.sizes, origins + shifts, covariances, moments.free_energy)


def estimate_relative_cost(n_features: int, k: int, cross_terms: bool) -> float:
    """The portable kernels' time for a pass, as a multiple of their time for a pass of hard k-means."""
    return 1 + k * (10 + 3 * n_features + cross_terms * n_features**2 / 10) / (
        k * (8 + n_features / 10) + 10 * n_features + 50
    )


def compute_global_moments(source: Source, input_range: InputRange) -> ClusterMoments:
    """The total weight, mean and column variances of all rows."""
    first_row = source.take(np.zeros(1, np.intp))
    return compute_cluster_moments(
        source, make_isotropic_gaussians(first_row, math.inf, input_range, source.dtype), False, 0.0
    )
