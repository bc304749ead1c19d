"""Gaussian mixtures by expectation-maximization.

The update runs on NumPy or CuPy arrays. On a GPU it is queued behind the pass over the rows, and the host
synchronizes once, to read the scalars that control the loop.
"""

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpukmeans.arrays import Array, as_float64, get_namespace
from gpukmeans.core.loop import IterationResult
from gpukmeans.core.moments import (
    FLOAT32_RANGE,
    ClusterMoments,
    choose_compute_dtype,
    choose_parameter_transfer,
    compute_cluster_moments,
    compute_global_moments,
    get_diagonals,
    iterate_passes,
    make_isotropic_gaussians,
    read_scalars,
)
from gpukmeans.core.validation import InputRange
from gpukmeans.data.source import Source
from gpukmeans.kernels.portable.mixture import Gaussians, MixtureKernels, invert_cholesky_on_host
from gpukmeans.kernels.threads import limit_blas_threads

MIN_SIZE = 10 * 2.0**-52  # in rows, as in scikit-learn: no component's weight reaches 0
MAX_INFLATION = 2.0**14  # the largest variance inflation factor that float32 resolves
MAX_POOLING_ERROR = {"float32": 3e2, "float64": 1e5}  # error amplification in `_estimate_pooled`
ILL_DEFINED_COVARIANCE = (
    "Fitting the mixture model failed because some components have ill-defined empirical covariance: their "
    "rows repeat or lie in a plane. Increase reg_covar, use fewer components, or standardize the columns."
)


class Mixture(NamedTuple):
    """Host or device arrays of scikit-learn's shapes. The last two are float32 only while that suffices."""

    weights: Array
    means: Array
    covariances: Array
    precisions_cholesky: Array
    lower_bound: float = -math.inf  # the mean log-likelihood of the previous iteration's mixture


def get_covariance_shape(covariance_type: str, k: int, n_features: int) -> tuple[int, ...]:
    matrix = (n_features, n_features)
    return {"full": (k, *matrix), "tied": matrix, "diag": (k, n_features), "spherical": (k,)}[covariance_type]


def count_parameters(covariance_type: str, k: int, n_features: int) -> int:
    triangle = n_features * (n_features + 1) // 2
    counts = {"full": k * triangle, "tied": triangle, "diag": k * n_features, "spherical": k}
    return counts[covariance_type] + k * n_features + k - 1


def has_cross_terms(covariance_type: str) -> bool:
    return covariance_type in ("full", "tied")


def invert_cholesky(matrices: Array, covariance_type: str) -> Array:
    """Upper triangles U whose U @ U.T invert the matrices; NaN if one is not positive definite."""
    if has_cross_terms(covariance_type):
        return invert_cholesky_on_host(matrices)
    xp = get_namespace(matrices)
    return 1 / xp.sqrt(xp.where(matrices > 0, matrices, math.nan))


@limit_blas_threads(1)
def expand_cholesky(factors: Array, covariance_type: str) -> Array:
    return factors @ factors.swapaxes(-1, -2) if has_cross_terms(covariance_type) else factors**2


def as_gaussians(
    mixture: Mixture, covariance_type: str, input_range: InputRange, dtype: np.dtype
) -> Gaussians:
    """Gaussians whose free energy is -2 times the mixture's log density, for rows of type `dtype`."""
    gaussians, *extremes = _convert_mixture(mixture, covariance_type)
    return _set_compute_dtype(gaussians, input_range, dtype, *read_scalars(*extremes))


@np.errstate(divide="ignore", invalid="ignore")
def _convert_mixture(mixture: Mixture, covariance_type: str) -> tuple[Gaussians, Array, Array]:
    """Float64 Gaussians, with the largest magnitude of their means and of their factors' diagonals."""
    xp, means, factors = get_namespace(mixture.means), mixture.means, mixture.precisions_cholesky
    if covariance_type == "spherical":
        factors = factors[:, None]
    elif covariance_type == "tied":
        factors = factors[None]
    scales = xp.broadcast_to(get_diagonals(factors).astype(np.float64), means.shape)
    log_peaks = xp.log(as_float64(mixture.weights)) + xp.log(scales).sum(axis=1)
    offsets = means.shape[1] * math.log(2 * math.pi) - 2 * log_peaks
    return Gaussians(means, factors, offsets, 0.5, "float64"), abs(means).max(), scales.max()


def _set_compute_dtype(
    gaussians: Gaussians, input_range: InputRange, dtype: np.dtype, max_mean: float, max_scale: float
) -> Gaussians:
    max_whitened = max(input_range.values.largest, max_mean) * max_scale  # in standard deviations
    dtype = np.result_type(dtype, gaussians.means.dtype, gaussians.precisions_cholesky.dtype)
    scale = max(1.0, 10 * math.sqrt(max_whitened))
    return gaussians._replace(dtype=choose_compute_dtype(input_range, dtype, scale))


@limit_blas_threads(1)
def draw_rows(
    mixture: Mixture, covariance_type: str, row_count: int, rng: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Rows and their components, from the same random numbers as in scikit-learn."""
    (k, n_features), weights = mixture.means.shape, mixture.weights.astype(np.float64)
    sizes, samples = rng.multinomial(row_count, weights / weights.sum()), []
    for j, (mean, size) in enumerate(zip(mixture.means, sizes, strict=True)):
        covariance = mixture.covariances if covariance_type == "tied" else mixture.covariances[j]
        if has_cross_terms(covariance_type):
            samples.append(rng.multivariate_normal(mean, covariance, size, check_valid="ignore"))
        else:
            samples.append(mean + rng.standard_normal((size, n_features)) * np.sqrt(covariance))
    return np.concatenate(samples), np.repeat(np.arange(k), sizes)


class Update(NamedTuple):
    """A new mixture, with the statistics of the pass behind it."""

    mixture: Mixture
    gaussians: Gaussians  # of `mixture`
    sizes: Array
    total_size: float
    free_energy: float


class ExpectationMaximization:
    """The `Model` whose parameters are a `Mixture`. It stops by scikit-learn's rule."""

    def __init__(
        self,
        source: Source,
        input_range: InputRange,
        covariance_type: str,
        k: int,
        reg_covar: float,
        tol: float,
    ) -> None:
        self.source, self.input_range, self.covariance_type = source, input_range, covariance_type
        self.reg_covar, self.tol = reg_covar, tol
        self._global_moments: dict[str, ClusterMoments] = {}
        # A tied covariance is a single matrix, whose factorization would occupy one of a GPU's cores.
        moment_count = k * source.n_features ** (2 if covariance_type == "full" else 1)
        self._transfer = choose_parameter_transfer(source, 0 if covariance_type == "tied" else moment_count)
        self._last_update: Update | None = None

    def step(self, old: Mixture) -> IterationResult:
        last = self._last_update
        if last is not None and all(map(operator.is_, old[:4], last.mixture)):
            gaussians = last.gaussians
        else:
            mixture = Mixture._make([*map(self._transfer, old[:4]), old.lower_bound])
            gaussians = as_gaussians(mixture, self.covariance_type, self.input_range, self.source.dtype)
        update = self.update(gaussians)
        inertia = update.free_energy / 2  # minus the log-likelihood
        new = update.mixture._replace(lower_bound=-inertia / update.total_size)
        converged = abs(new.lower_bound - old.lower_bound) < self.tol
        metrics = {"lower_bound": new.lower_bound}
        return IterationResult(new, new.means, update.sizes, inertia, metrics, converged)

    def cost(self, mixture: Mixture) -> float:
        return -mixture.lower_bound

    def update(self, gaussians: Gaussians) -> Update:
        """The maximum-likelihood mixture under the responsibilities of `gaussians`."""
        for estimate, clusters, accuracy_flag in self._iterate_estimates(gaussians):
            mixture = self._cast_parameters(estimate, gaussians.dtype)
            next_gaussians, *extremes = _convert_mixture(mixture, self.covariance_type)
            is_accurate, is_valid, total_size, free_energy, max_mean, max_scale = read_scalars(
                accuracy_flag,
                self._fits_float32(estimate) if gaussians.dtype == "float32" else _is_finite(estimate),
                clusters.sizes.sum(),
                clusters.free_energy,
                *extremes,
            )
            if is_accurate:
                break
        if not is_valid:
            if gaussians.dtype == "float32":
                return self.update(gaussians._replace(dtype="float64"))
            raise ValueError(ILL_DEFINED_COVARIANCE)
        next_gaussians = _set_compute_dtype(
            next_gaussians, self.input_range, self.source.dtype, max_mean, max_scale
        )
        self._last_update = Update(mixture, next_gaussians, clusters.sizes, total_size, free_energy)
        return self._last_update

    def from_clusters(self, clusters: ClusterMoments) -> Mixture:
        """The maximum-likelihood mixture for moments that were computed in float64."""
        return self._round_start(self._estimate_mixture(clusters))

    def with_precisions(self, weights: Array, means: Array, precisions: np.ndarray) -> Mixture:
        covariances = expand_cholesky(invert_cholesky(precisions, self.covariance_type), self.covariance_type)
        factors = invert_cholesky(covariances, self.covariance_type)
        return self._round_start(Mixture(weights, means, covariances, factors))

    def _iterate_estimates(self, gaussians: Gaussians) -> Iterator[tuple[Mixture, ClusterMoments, Array]]:
        """As `iterate_passes`, with a float64 mixture for each."""
        if self.covariance_type == "tied" and (pooled := self._estimate_pooled(gaussians)):
            yield *pooled, np.True_
            return
        gaussians = gaussians._replace(means=self._transfer(gaussians.means))
        cross_terms = has_cross_terms(self.covariance_type)
        for clusters, is_accurate in iterate_passes(self.source, gaussians, cross_terms, self.reg_covar):
            yield self._estimate_mixture(clusters), clusters, is_accurate

    def _estimate_pooled(self, gaussians: Gaussians) -> tuple[Mixture, ClusterMoments] | None:
        """The total minus the between-cluster covariance, or None if too many digits cancel.

        This avoids a matrix of second moments for each component.
        """
        total = self._get_global_moments(gaussians.dtype)
        deviations = np.sqrt(np.abs(get_diagonals(total.covariances)[0]))
        errors = deviations * (deviations + np.abs(total.means[0]))

        def is_accurate(factor: np.ndarray) -> bool:
            precisions = np.einsum("ij,ij->i", factor, factor, dtype=np.float64)
            return bool((errors * precisions).max() < MAX_POOLING_ERROR[gaussians.dtype])

        if gaussians.precisions_cholesky.ndim == 3 and not is_accurate(gaussians.precisions_cholesky[0]):
            return None
        clusters = compute_cluster_moments(self.source, gaussians, False, self.reg_covar)
        weights = self._compute_weights(clusters)
        shifts = (clusters.means - total.means).T * np.sqrt(clusters.sizes / clusters.sizes.sum())
        covariance = (
            total.covariances[0] - expand_cholesky(shifts, "tied") + self.reg_covar * np.eye(len(shifts))
        )
        factor = invert_cholesky(covariance, "tied")
        mixture = Mixture(weights, clusters.means, covariance, factor)
        return (mixture, clusters) if is_accurate(factor) else None

    def _get_global_moments(self, dtype: str) -> ClusterMoments:
        """All rows as one cluster, with cross terms, computed in `dtype`."""
        if dtype not in self._global_moments:
            mean = compute_global_moments(self.source, self.input_range).means
            centered = make_isotropic_gaussians(mean, math.inf, self.input_range, self.source.dtype)
            centered = centered._replace(dtype=dtype)
            self._global_moments[dtype] = compute_cluster_moments(self.source, centered, True, self.reg_covar)
        return self._global_moments[dtype]

    def _compute_weights(self, clusters: ClusterMoments) -> Array:
        return clusters.sizes / clusters.sizes.sum() + MIN_SIZE / self.source.n_rows

    def _estimate_mixture(self, clusters: ClusterMoments) -> Mixture:
        """In float64, with NaN for the factors of a covariance that is not positive definite."""
        weights, covariances = self._compute_weights(clusters), clusters.covariances
        variances = get_diagonals(covariances)
        variances += self.reg_covar
        if self.covariance_type == "tied":
            covariances = np.einsum("k,kij->ij", weights, covariances)
        elif self.covariance_type == "spherical":
            covariances = covariances.mean(axis=1)
        if self.covariance_type == "full" and not isinstance(covariances, np.ndarray):
            assert self.source.in_memory_block is not None
            factors = self.source.in_memory_block.kernels(MixtureKernels).invert_cholesky(covariances)
        else:
            factors = invert_cholesky(covariances, self.covariance_type)
        return Mixture(weights, clusters.means, covariances, factors)

    @np.errstate(over="ignore", invalid="ignore")
    def _fits_float32(self, mixture: Mixture) -> Array:
        """False also if a covariance is not positive definite."""
        variances, factors = mixture.covariances, mixture.precisions_cholesky
        if has_cross_terms(self.covariance_type):
            variances = variances.diagonal(axis1=-2, axis2=-1)
        is_in_range = (variances > FLOAT32_RANGE**-2) & (variances < FLOAT32_RANGE**2)
        if has_cross_terms(self.covariance_type):
            is_in_range &= variances * (factors * factors).sum(axis=-1) < MAX_INFLATION
        return is_in_range.all()

    def _round_start(self, mixture: Mixture) -> Mixture:
        if not _is_finite(mixture):
            raise ValueError(ILL_DEFINED_COVARIANCE)
        dtype = self.source.dtype.name if self._fits_float32(mixture) else "float64"
        return self._cast_parameters(mixture, dtype)

    @np.errstate(over="ignore")
    def _cast_parameters(self, mixture: Mixture, dtype: str) -> Mixture:
        covariances, factors = (values.astype(dtype, copy=False) for values in mixture[2:4])
        weights, means = (values.astype(self.source.dtype) for values in mixture[:2])
        return Mixture(weights, means, covariances, factors)


def _is_finite(mixture: Mixture) -> Array:
    return get_namespace(mixture.precisions_cholesky).isfinite(mixture.precisions_cholesky).all()
