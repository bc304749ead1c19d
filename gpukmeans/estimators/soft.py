"""Soft k-means."""

import os
from collections.abc import Iterator
from numbers import Real
from typing import Any, Self

from gpukmeans.arrays import Array
from gpukmeans.core.loop import IterationResult
from gpukmeans.core.moments import make_isotropic_gaussians
from gpukmeans.core.soft import SoftLloyd
from gpukmeans.estimators.centroids import CentroidEstimator
from gpukmeans.estimators.inputs import ValidatedInput
from gpukmeans.estimators.sklearn_private import Interval
from gpukmeans.estimators.soft_assignment import SoftAssignmentEstimator
from gpukmeans.kernels.portable.mixture import Gaussians


class SoftKMeans(SoftAssignmentEstimator, CentroidEstimator):
    """MacKay's soft k-means: a row x belongs to center m in proportion to exp(-beta * |x - m|² / 2).

    Parameters
    ----------
    n_clusters : int, default=8
    beta : float or None, default=None
        The inverse temperature, in units of 1 / variance. A large value gives hard k-means, and a small one
        merges the centers. None derives it from the column variances and `n_clusters`.
    init, n_init, max_iter, tol, verbose, random_state, checkpoint, device, kernels, n_jobs
        As in `KMeans`. Runs are compared by free energy.

    Attributes
    ----------
    cluster_centers_ : array of shape (n_clusters, n_features)
    beta_ : float
        The value of `beta` that was used.
    labels_, inertia_, cluster_sizes_, cluster_inertia_
        As in `KMeans`, with each row assigned only to its nearest center.
    n_iter_ : int
    history_ : list of dict
        The `iteration`, responsibility-weighted `inertia`, squared center `shift` and `free_energy` of each
        iteration of the best run. The algorithm minimizes the free energy.
    backend_ : str
        The device and kernels that ran.

    Examples
    --------
    >>> from gpukmeans import SoftKMeans
    >>> model = SoftKMeans(2, beta=1, init=[[0], [9]]).fit([[0], [1], [9], [10]])
    >>> model.predict_proba([[0], [5]]).round(2).tolist()
    [[1.0, 0.0], [0.5, 0.5]]
    """

    _parameter_constraints = {
        **CentroidEstimator._parameter_constraints,
        "beta": [None, Interval(Real, 0, None, closed="neither")],
    }

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        beta: float | None = None,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        device: str = "auto",
        kernels: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.beta = beta
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.checkpoint = checkpoint
        self.device = device
        self.kernels = kernels
        self.n_jobs = n_jobs

    @classmethod
    def from_centers(cls, centers: Any, **parameters: Any) -> Self:
        """Build a model that predicts with the given centers, without a fit.

        Parameters
        ----------
        centers : array of shape (n_clusters, n_features)
        **parameters
            Passed to the constructor. `beta` is required.

        Returns
        -------
        model : SoftKMeans

        Examples
        --------
        >>> from gpukmeans import SoftKMeans
        >>> SoftKMeans.from_centers([[0], [10]], beta=2).beta_
        2.0
        """
        model = super().from_centers(centers, **parameters)
        if model.beta is None:
            raise ValueError("SoftKMeans.from_centers needs beta: its default depends on the training rows.")
        model.beta_ = float(model.beta)
        return model

    def _fit(self, rows: ValidatedInput) -> Iterator[IterationResult]:
        run, n_init = self._make_context(rows), self._resolve_n_init(10)
        model = SoftLloyd(rows.source, rows.metric, rows.input_range, self.n_clusters, self.beta, self.tol)
        best = yield from run.find_best_run(
            model,
            lambda: model.separate_duplicates(self._initialize_centers(rows, run.rng)),
            n_init,
            self.max_iter,
        )
        centers = rows.source.backend.asarray(best.parameters)
        # A soft center need not be any row's nearest, so an empty cluster alone does not warn.
        self._set_fitted_attributes(rows, centers, warn=model.zero_cost_centers is not None)
        self.beta_, self.n_iter_, self.history_ = model.beta, len(best.history), best.history
        if n_init > 1:  # the best run need not be the last
            yield model.step(centers)._replace(parameters=centers, centers=centers, iteration=self.n_iter_)

    def _make_gaussians(self, rows: ValidatedInput) -> Gaussians:
        return make_isotropic_gaussians(
            self.cluster_centers_, self.beta_, rows.input_range, rows.source.dtype
        )

    def _export_sizes(self, rows: ValidatedInput, sizes: Array) -> Array:
        return rows.export(sizes)

    @property
    def _accepts_sparse(self) -> bool:
        return False
