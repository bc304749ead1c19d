"""Hard k-means."""

import os
from collections.abc import Iterator
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from gpukmeans.arrays import to_numpy
from gpukmeans.core.assigner import as_versioned
from gpukmeans.core.kmeans_1d import find_optimal_centers
from gpukmeans.core.lloyd import Lloyd
from gpukmeans.core.loop import IterationResult
from gpukmeans.core.metrics import METRICS
from gpukmeans.core.refinement import refine_centers
from gpukmeans.core.sample import sample_rows
from gpukmeans.core.validation import validate_rows
from gpukmeans.data.source import Block
from gpukmeans.estimators.centroids import CentroidEstimator
from gpukmeans.estimators.inputs import ValidatedInput
from gpukmeans.estimators.sklearn_private import Interval, StrOptions


class KMeans(CentroidEstimator):
    """K-means clustering with exact labels: a drop-in for scikit-learn's.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of centers.
    init : "k-means++", "random", array of shape (n_clusters, n_features) or callable, default="k-means++"
        The initial centers. A callable is called as `init(X, n_clusters, random_state=...)`.
    n_init : "auto" or int, default="auto"
        The number of runs; the best is kept. "auto" is 10 for "random" and a callable, and otherwise 1.
    max_iter : int, default=300
        The maximum number of iterations in one run.
    tol : float, default=1e-4
        Stop once the centers' squared shifts add up to at most `tol` times the mean column variance.
    verbose : int, default=0
        If positive, show a progress bar.
    random_state : int, RandomState or None, default=None
        The same int gives the same result at any thread count.
    copy_x, algorithm
        Accepted as in scikit-learn. They have no effect, and `X` is never modified.
    metric : "euclidean", "cosine" or "manhattan", default="euclidean"
        "cosine" is spherical k-means, and "manhattan" is k-medians.
    refine : "auto" or bool, default="auto"
        Search for a lower inertia after Lloyd's algorithm converges; on one column, find the optimum.
        False gives plain Lloyd, as does "auto" with an `init` array or callable. Sparse rows, rows that
        are not in memory and "manhattan" are never refined.
    max_samples : int or None, default=None
        Train on a seeded sample of at most this many rows, then label every row.
    checkpoint : str, path-like or None, default=None
        Save progress to this file, and resume from it if it exists.
    device : "auto", "cpu", "cuda" or "cuda:N", default="auto"
        Where to compute. Results are returned on the device of the input.
    kernels : "auto", "portable" or "tuned", default="auto"
        "portable" runs array-API code, and "tuned" runs compiled kernels.
    n_jobs : int or None, default=None
        The number of CPU threads; by default as many as the process may use.

    Attributes
    ----------
    cluster_centers_ : array of shape (n_clusters, n_features)
    labels_ : int32 array of shape (n_samples,)
    inertia_ : float
        The weighted sum of the rows' costs: squared Euclidean, cosine or Manhattan distances.
    total_inertia_ : float or None
        The inertia of a single cluster (R's totss), or None if the fit did not compute it.
    cluster_sizes_ : array of shape (n_clusters,)
        The number of rows in each cluster, or their total weight if weights were given.
    cluster_inertia_ : array of shape (n_clusters,)
        Each cluster's part of `inertia_`.
    n_iter_ : int
        The number of iterations of the best run, before refinement.
    history_ : list of dict
        The `iteration`, `inertia` and squared center `shift` of each of those iterations.
    backend_ : str
        The device and kernels that ran.

    Examples
    --------
    >>> from gpukmeans import KMeans
    >>> model = KMeans(2, random_state=0).fit([[0, 0], [0, 1], [9, 0], [9, 1]])
    >>> sorted(model.cluster_centers_.tolist()), model.inertia_
    ([[0.0, 0.5], [9.0, 0.5]], 1.0)
    """

    _parameter_constraints = {
        **CentroidEstimator._parameter_constraints,
        "copy_x": ["boolean"],
        "algorithm": [StrOptions({"lloyd", "elkan"})],
        "metric": [StrOptions(set(METRICS))],
        "refine": [StrOptions({"auto"}), "boolean"],
        "max_samples": [None, Interval(Integral, 1, None, closed="left")],
    }

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        metric: str = "euclidean",
        refine: bool | str = "auto",
        max_samples: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        device: str = "auto",
        kernels: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.metric = metric
        self.refine = refine
        self.max_samples = max_samples
        self.checkpoint = checkpoint
        self.device = device
        self.kernels = kernels
        self.n_jobs = n_jobs

    def _fit(self, rows: ValidatedInput) -> Iterator[IterationResult]:
        context, n_init = self._make_context(rows), self._resolve_n_init(10)
        training = self._sample_input(rows, context.rng)
        source, metric, block = training.source, training.metric, self._get_refinable_block(training)
        model = Lloyd(source, metric, training.input_range, self.tol)
        initialize = partial(self._initialize_centers, training, context.rng)
        if block and source.n_features == 1 and metric is METRICS["euclidean"] and isinstance(self.init, str):
            initialize = partial(find_optimal_centers, block, self.n_clusters, source.dtype)
            n_init, block = 1, None
        best = yield from context.find_best_run(model, initialize, n_init, self.max_iter)
        centers = unrefined = as_versioned(best.parameters)  # a checkpoint restores a plain array
        if block and best.converged:
            centers = refine_centers(block, model, best, self.max_iter, context.rng)
        summary = self._set_fitted_attributes(rows, centers)
        self.n_iter_, self.history_ = len(best.history), best.history
        self.total_inertia_ = model.accumulator.compute_total_inertia() if training is rows else None
        if n_init > 1 or centers.version != unrefined.version or training is not rows:
            # The last step was not the result.
            sizes = to_numpy(summary.sizes)
            yield IterationResult(centers, centers.array, sizes, summary.inertia, {}, True, self.n_iter_)

    @property
    def _in_memory_feature(self) -> str | None:
        if self.max_samples is None and self.metric == "manhattan":
            return "metric='manhattan' without max_samples"
        return "refine=True without max_samples" if self.max_samples is None and self.refine is True else None

    def _sample_input(self, rows: ValidatedInput, rng: np.random.RandomState) -> ValidatedInput:
        if self.max_samples is None or self.max_samples >= rows.source.n_rows:
            return rows
        if self.max_samples < self.n_clusters:
            raise ValueError(f"max_samples={self.max_samples} should be >= n_clusters={self.n_clusters}.")
        source = sample_rows(rows.source, self.max_samples, rng)
        return rows._replace(source=source, input_range=validate_rows(source))

    def _get_refinable_block(self, rows: ValidatedInput) -> Block | None:
        """The rows, if they are to be refined: they must be dense and in memory, with means as centers."""
        is_requested = isinstance(self.init, str) if self.refine == "auto" else self.refine
        has_means = rows.metric in (METRICS["euclidean"], METRICS["cosine"])
        return rows.source.in_memory_block if is_requested and has_means else None
