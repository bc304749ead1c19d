"""Soft k-means, as in chapter 20 of MacKay's Information Theory, Inference, and Learning Algorithms."""

import math

import numpy as np

from gpukmeans.arrays import Array, as_float64, to_numpy
from gpukmeans.core.assigner import Centers
from gpukmeans.core.empty_clusters import find_zero_cost_centers, relocate_empty_clusters
from gpukmeans.core.loop import IterationResult
from gpukmeans.core.metrics import Metric
from gpukmeans.core.moments import (
    choose_parameter_transfer,
    compute_cluster_moments,
    compute_global_moments,
    iterate_passes,
    make_isotropic_gaussians,
    read_scalars,
)
from gpukmeans.core.validation import InputRange
from gpukmeans.data.source import Source
from gpukmeans.kernels.portable.mixture import Gaussians


def compute_default_beta(variances: np.ndarray, k: int) -> float:
    """Four times the precision of one of k equal cells of the data, near which neighbors would merge."""
    log_variances = np.log(np.sort(variances[variances > 0])[::-1])
    if not len(log_variances):
        return 1.0
    # Cells split only the m features of highest variance, for the m that gives the largest cell variance.
    log_variance = np.max((np.cumsum(log_variances) - 2 * math.log(k)) / np.arange(1, len(log_variances) + 1))
    return 4 * math.exp(min(-log_variance, 700))


class SoftLloyd:
    """The `Model` whose parameters are the centers. It stops by the rule of hard k-means."""

    def __init__(
        self, source: Source, metric: Metric, input_range: InputRange, k: int, beta: float | None, tol: float
    ) -> None:
        self.source, self.metric, self.input_range = source, metric, input_range
        variances = compute_global_moments(source, input_range).covariances[0]
        self.beta = float(beta or compute_default_beta(variances, k))
        self.min_shift = tol * float(variances.mean())
        self.zero_cost_centers = find_zero_cost_centers(source, metric, k)
        self._transfer = choose_parameter_transfer(source, k * source.n_features)
        self._next_gaussians: Gaussians | None = None  # of the centers that the last step returned

    def separate_duplicates(self, centers: Array) -> Array:
        """`centers` with duplicates relocated, because equal centers would never separate."""
        host = np.array(to_numpy(centers))
        is_duplicate = np.ones(len(host), bool)
        is_duplicate[np.unique(host, axis=0, return_index=True)[1]] = False
        return self._relocate(host, centers, np.flatnonzero(is_duplicate)) if is_duplicate.any() else host

    def step(self, centers: Array) -> IterationResult:
        gaussians = self._next_gaussians
        if gaussians is None or gaussians.means is not centers:
            gaussians = self._make_gaussians(centers)._replace(means=self._transfer(centers))
        old = gaussians.means
        for clusters, flag in iterate_passes(self.source, gaussians, False, 1 / self.beta):
            sizes, new = clusters.sizes, clusters.means.astype(old.dtype)
            is_accurate, inertia, free_energy, shift, min_size, max_magnitude = read_scalars(
                flag,
                (sizes[:, None] * (clusters.covariances + (clusters.means - old) ** 2)).sum(),
                clusters.free_energy,
                _compute_shift(old, new),
                sizes.min(),
                abs(new).max(),
            )
            if is_accurate:
                break
        if self.zero_cost_centers is not None:
            new = self.zero_cost_centers.astype(old.dtype)
            shift = float(_compute_shift(to_numpy(old), new))
        elif min_size == 0:
            new = self._relocate(new, old, np.flatnonzero(to_numpy(sizes) == 0))
            shift = float(_compute_shift(to_numpy(old), new))
        else:
            self._next_gaussians = self._make_gaussians(new, max_magnitude)
        converged = self.zero_cost_centers is not None or (shift <= self.min_shift and min_size > 0)
        return IterationResult(
            new, new, sizes, inertia, {"shift": shift, "free_energy": free_energy}, converged
        )

    def cost(self, centers: Array) -> float:
        return compute_cluster_moments(
            self.source, self._make_gaussians(centers), False, 1 / self.beta
        ).free_energy

    def _make_gaussians(self, centers: Array, max_magnitude: float | None = None) -> Gaussians:
        return make_isotropic_gaussians(
            centers, self.beta, self.input_range, self.source.dtype, max_magnitude
        )

    def _relocate(self, new: Array, old: Array, clusters: np.ndarray) -> np.ndarray:
        """`new` on the host, with `clusters` on the rows that are farthest from the centers `old`."""
        upload = self.source.backend.asarray
        relocated, _ = relocate_empty_clusters(
            self.source, self.metric, Centers(upload(old)), clusters, lambda *_: upload(new)
        )
        return to_numpy(relocated)


def _compute_shift(old: Array, new: Array) -> Array:
    return ((as_float64(new) - old) ** 2).sum()
