"""K-means from small batches of rows."""

import os
import warnings
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_random_state

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.core.assigner import Centers
from gpukmeans.core.assignment import compute_inertia, summarize_clusters
from gpukmeans.core.loop import IterationResult
from gpukmeans.core.minibatch import (
    MiniBatch,
    OnlineMeans,
    StoppingRule,
    fill_empty_clusters,
    has_duplicate_rows,
)
from gpukmeans.data.source import Block, make_in_memory_source
from gpukmeans.estimators.base import TYPICAL_PASS_COUNT
from gpukmeans.estimators.centroids import CentroidEstimator
from gpukmeans.estimators.inputs import ValidatedInput
from gpukmeans.estimators.sklearn_private import Interval
from gpukmeans.kernels.csr import take_rows

LABEL_ATTRIBUTES = ("labels_", "inertia_", "cluster_sizes_", "cluster_inertia_")


class MiniBatchKMeans(CentroidEstimator):
    """K-means from random batches, or from a stream by `partial_fit`: a drop-in for scikit-learn's.

    Parameters
    ----------
    n_clusters, init, verbose, random_state, checkpoint, device, kernels, n_jobs
        As in `KMeans`.
    max_iter : int, default=100
        The maximum number of epochs. An epoch draws as many rows as `X` has.
    batch_size : int, default=1024
        The number of rows in each batch of `fit`.
    compute_labels : bool, default=True
        Label every row at the end. If False, `inertia_` is an estimate from the last batches.
    tol : float, default=0.0
        Stop once a batch's squared center shifts add up to at most `tol` times the mean column variance.
    max_no_improvement : int or None, default=10
        Stop after this many consecutive batches without a new minimum of the smoothed inertia.
    init_size : int or None, default=None
        The number of rows drawn for seeding; by default three times `batch_size`.
    n_init : "auto" or int, default="auto"
        Seedings to compare; only the best is trained. "auto" is 3 for "random" and a callable, else 1.
    reassignment_ratio : float, default=0.01
        A center whose row count is below this fraction of the largest count moves to a random row.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, cluster_sizes_, cluster_inertia_, backend_
        As in `KMeans`. After `partial_fit` they describe its batch.
    n_iter_ : int
        The number of epochs, rounded up.
    n_steps_ : int
        The number of batches processed.
    history_ : list of dict
        For each batch of `fit`: its `iteration` and `inertia`, and a smoothed `estimate` for all rows.

    Examples
    --------
    >>> from gpukmeans import MiniBatchKMeans
    >>> MiniBatchKMeans(2, init=[[0], [9]], random_state=0).fit([[0], [1], [9], [10]]).labels_.tolist()
    [0, 0, 1, 1]
    """

    _parameter_constraints = {
        **CentroidEstimator._parameter_constraints,
        "batch_size": [Interval(Integral, 1, None, closed="left")],
        "compute_labels": ["boolean"],
        "max_no_improvement": [None, Interval(Integral, 0, None, closed="left")],
        "init_size": [None, Interval(Integral, 1, None, closed="left")],
        "reassignment_ratio": [Interval(Real, 0, None, closed="left")],
    }
    _stored_private_attributes = {"_counts": "_counts", "_waited": "_waited", "_rng": "_rng"}

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        max_iter: int = 100,
        batch_size: int = 1024,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: Any = None,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: int | str = "auto",
        reassignment_ratio: float = 0.01,
        checkpoint: str | os.PathLike[str] | None = None,
        device: str = "auto",
        kernels: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.verbose = verbose
        self.compute_labels = compute_labels
        self.random_state = random_state
        self.tol = tol
        self.max_no_improvement = max_no_improvement
        self.init_size = init_size
        self.n_init = n_init
        self.reassignment_ratio = reassignment_ratio
        self.checkpoint = checkpoint
        self.device = device
        self.kernels = kernels
        self.n_jobs = n_jobs

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Update the centers with `X` as one batch. The first call seeds, so it needs `n_clusters` rows.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        self

        Examples
        --------
        >>> from gpukmeans import MiniBatchKMeans
        >>> model = MiniBatchKMeans(2, init=[[0], [9]]).partial_fit([[0], [9]])
        >>> model.partial_fit([[1], [10]]).cluster_centers_.tolist()
        [[0.5], [9.5]]
        """
        is_fitted = self.__sklearn_is_fitted__()
        if is_fitted:  # choose kernels for the whole stream, not for one batch
            rows = self._prepare_inference_input(X, sample_weight, TYPICAL_PASS_COUNT)
            if (k := self.cluster_centers_.shape[0]) != self.n_clusters:
                raise ValueError(f"partial_fit cannot change from {k} clusters to {self.n_clusters}.")
        else:
            rows = self._prepare_training_input(X, sample_weight)
        block, backend = _get_block(rows), rows.source.backend
        rng = getattr(self, "_rng", None) or check_random_state(self.random_state)
        with backend.activated():
            if is_fitted:
                centers = backend.xp.asarray(self._get_centers(rows), copy=True)
            else:
                centers = self._seed_from_sample(rows, rng)
            counts = getattr(self, "_counts", np.zeros(centers.shape[0]))
            sum_format = rows.input_range.get_sum_formats(rows.source).values
            means = OnlineMeans(backend, rows.metric, sum_format, rng, self.reassignment_ratio, counts)
            means.rows_since_reassignment = getattr(self, "_waited", 0)
            means.update(block.X, block.weights, centers)
            self._store_state(rows, centers, means, getattr(self, "n_steps_", 0) + 1)
            if self.compute_labels:
                self._set_fitted_attributes(rows, centers, warn=False)
        if not is_fitted:
            self._check_features(X, rows.original_input, reset=True)
        self.backend_ = str(backend)
        return self

    def _fit(self, rows: ValidatedInput) -> Iterator[IterationResult]:
        source, block, context = rows.source, _get_block(rows), self._make_context(rows)
        rng, batch_size = context.rng, min(self.batch_size, source.n_rows)
        # Batches are drawn by weight, and so carry none.
        sum_format = rows.input_range._replace(weights=None).get_sum_formats(source).values
        counts = np.zeros(self.n_clusters)
        means = OnlineMeans(source.backend, rows.metric, sum_format, rng, self.reassignment_ratio, counts)
        weighted_format = rows.input_range.get_sum_formats(source).values
        min_shift = self.tol and self.tol * rows.metric.center_rule.compute_variance(block, weighted_format)
        model = MiniBatch(block, means, batch_size, StoppingRule(min_shift, self.max_no_improvement))
        run = yield from context.find_best_run(
            model, lambda: self._select_best_seeding(rows, rng), 1, self._get_max_steps(rows)
        )
        centers = trained = Centers(run.parameters)
        n_steps = len(run.history)
        if self.compute_labels or has_duplicate_rows(centers.array):
            centers = fill_empty_clusters(source, rows.metric, centers)
        if centers.version != trained.version:
            summary = source.sum(summarize_clusters, rows.metric, centers)
            sizes = to_numpy(summary.sizes)
            yield IterationResult(centers, centers.array, sizes, summary.inertia, {}, True, n_steps)
        self._store_state(rows, centers.array, means, n_steps)
        if self.compute_labels:
            self._set_fitted_attributes(rows, centers)
        else:
            self.inertia_ = run.history[-1]["estimate"]
        self.n_iter_, self.history_ = -(-n_steps * batch_size // source.n_rows), run.history

    @property
    def _in_memory_feature(self) -> str:
        return "MiniBatchKMeans"

    def _get_max_steps(self, rows: ValidatedInput) -> int:
        return self.max_iter * rows.source.n_rows // min(self.batch_size, rows.source.n_rows)

    def _store_state(self, rows: ValidatedInput, centers: Array, means: OnlineMeans, n_steps: int) -> None:
        """Store the state that `partial_fit` resumes from, and drop the attributes of earlier centers."""
        self.cluster_centers_, self.n_steps_ = rows.export(centers), n_steps
        self._counts, self._waited, self._rng = means.counts, means.rows_since_reassignment, means.rng
        for name in LABEL_ATTRIBUTES:
            self.__dict__.pop(name, None)

    def _select_best_seeding(self, rows: ValidatedInput, rng: np.random.RandomState) -> Array:
        n_init = self._resolve_n_init(3)
        validation_indices = _draw_row_indices(rows, self._get_init_size(rows), rng)
        if n_init == 1:
            return self._seed_from_sample(rows, rng)
        sample = _take_subset(rows, validation_indices).source
        seedings = (self._seed_from_sample(rows, rng) for _ in range(n_init))
        return min(seedings, key=lambda centers: sample.sum(compute_inertia, rows.metric, Centers(centers)))

    def _seed_from_sample(self, rows: ValidatedInput, rng: np.random.RandomState) -> Array:
        if self.init_size is not None and self.init_size < self.n_clusters:
            message = f"init_size={self.init_size} should be larger than n_clusters={self.n_clusters}."
            warnings.warn(
                f"{message} Setting it to min(3*n_clusters, n_samples)", RuntimeWarning, stacklevel=3
            )
        if (size := self._get_init_size(rows)) < rows.source.n_rows:
            indices = _draw_row_indices(rows, size, rng)
            rows = rows if self._has_init_array else _take_subset(rows, indices)
        return self._initialize_centers(rows, rng)

    def _get_init_size(self, rows: ValidatedInput) -> int:
        size = self.init_size or 3 * self.batch_size
        return min(size if size >= self.n_clusters else 3 * self.n_clusters, rows.source.n_rows)


def _get_block(rows: ValidatedInput) -> Block:
    if rows.source.in_memory_block is None:
        raise ValueError("MiniBatchKMeans needs rows in memory: pass batches to partial_fit, or use KMeans.")
    return rows.source.in_memory_block


def _draw_row_indices(rows: ValidatedInput, count: int, rng: np.random.RandomState) -> np.ndarray:
    """Indices drawn uniformly, with replacement, among the rows of positive weight."""
    weights = _get_block(rows).weights
    if weights is None:
        return rng.randint(0, rows.source.n_rows, count)
    candidates = np.flatnonzero(to_numpy(weights))
    return candidates[rng.randint(0, len(candidates), count)]


def _take_subset(rows: ValidatedInput, indices: np.ndarray) -> ValidatedInput:
    block, backend = _get_block(rows), rows.source.backend
    X = take_rows(block.X, backend.asarray(indices))
    weights = None if block.weights is None else take_rows(block.weights, backend.asarray(indices))
    original_input = rows.original_input[indices] if issparse(rows.original_input) else rows.export(X)
    source = make_in_memory_source(X, weights, backend, rows.source.dtype)
    return rows._replace(source=source, original_input=original_input)
