"""The base class of the estimators that assign each row to one center."""

import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_scalar

from gpukmeans.arrays import Array, get_numpy_dtype, to_numpy
from gpukmeans.core.assigner import Centers, as_versioned
from gpukmeans.core.assignment import (
    ClusterSummary,
    assign_labels,
    compute_distance_matrix,
    compute_inertia,
    compute_row_distances,
    summarize_clusters,
)
from gpukmeans.core.metrics import SPARSE_METRICS
from gpukmeans.core.neighbors import Neighbors, find_nearest_centers
from gpukmeans.core.seeding import select_initial_centers
from gpukmeans.estimators.base import INTERNAL_FILES, Estimator
from gpukmeans.estimators.inputs import ValidatedInput, as_centers
from gpukmeans.estimators.sklearn_private import Interval, StrOptions


class CentroidEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):
    _parameter_constraints = {
        **Estimator._parameter_constraints,
        "n_clusters": [Interval(Integral, 1, None, closed="left")],
        "init": [StrOptions({"k-means++", "random"}), callable, "array-like"],
        "n_init": [StrOptions({"auto"}), Interval(Integral, 1, None, closed="left")],
    }

    n_clusters: int
    init: Any
    n_init: int | str
    cluster_centers_: Array

    @classmethod
    def from_centers(cls, centers: Any, **parameters: Any) -> Self:
        """Build a model that predicts with the given centers, and starts from them if it is fitted.

        Parameters
        ----------
        centers : array of shape (n_clusters, n_features)
            A data frame's column names are kept.
        **parameters
            Passed to the constructor.

        Returns
        -------
        model : an instance of this class

        Examples
        --------
        >>> from gpukmeans import KMeans
        >>> KMeans.from_centers([[0], [10]]).predict([[9]]).tolist()
        [1]
        """
        user_centers, centers = centers, as_centers(centers, "centers")
        model = cls(**{"n_clusters": len(centers), "init": centers.copy(), **parameters})
        model._validate_params()
        model.cluster_centers_ = model._get_metric(centers).prepare_centers(centers)
        model._check_features(
            user_centers if hasattr(user_centers, "columns") else centers, centers, reset=True
        )
        return model

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit, and return `labels_`.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        labels : int32 array of shape (n_samples,)

        Examples
        --------
        >>> from gpukmeans import KMeans
        >>> KMeans(2, init=[[0], [9]]).fit_predict([[0], [1], [9]]).tolist()
        [0, 0, 1]
        """
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit, and return `transform(X)`.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        distances : array of shape (n_samples, n_clusters)

        Examples
        --------
        >>> from gpukmeans import KMeans
        >>> KMeans(2, init=[[0], [9]]).fit_transform([[0], [9]]).tolist()
        [[0.0, 9.0], [9.0, 0.0]]
        """
        return self.fit(X, sample_weight=sample_weight)._map_rows(compute_distance_matrix, X)

    def predict(self, X: Any) -> Array:
        """Find the index of each row's nearest center. The lowest index wins a tie.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)

        Returns
        -------
        labels : int32 array of shape (n_samples,)

        Examples
        --------
        >>> from gpukmeans import KMeans
        >>> KMeans.from_centers([[0], [10]]).predict([[1], [5], [9]]).tolist()
        [0, 0, 1]
        """
        return self._map_rows(assign_labels, X)

    def transform(self, X: Any) -> Array:
        """Compute the distance from each row to each center.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)

        Returns
        -------
        distances : array of shape (n_samples, n_clusters)

        Examples
        --------
        >>> from gpukmeans import KMeans
        >>> KMeans.from_centers([[0], [10]]).transform([[3]]).tolist()
        [[3.0, 7.0]]
        """
        return self._map_rows(compute_distance_matrix, X)

    def distances(self, X: Any) -> Array:
        """Compute the distance from each row to its nearest center.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)

        Returns
        -------
        distances : array of shape (n_samples,)

        Examples
        --------
        >>> from gpukmeans import KMeans
        >>> KMeans.from_centers([[0], [10]]).distances([[3], [9]]).tolist()
        [3.0, 1.0]
        """
        return self._map_rows(compute_row_distances, X)

    def nearest_centers(self, X: Any, n: int) -> Neighbors:
        """Find each row's `n` nearest centers exactly, without a full distance matrix.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)
        n : int
            From 1 to `n_clusters`.

        Returns
        -------
        indices : int32 array of shape (n_samples, n)
            Nearest first. The lowest index wins a tie.
        distances : float64 array of shape (n_samples, n)

        Examples
        --------
        >>> from gpukmeans import KMeans
        >>> KMeans.from_centers([[0], [10]]).nearest_centers([[9]], 2).indices.tolist()
        [[1, 0]]
        """
        # The result is two arrays and, for streamed rows, their concatenation.
        rows = self._prepare_inference_input(X, output_columns=4 * int(n) if isinstance(n, Integral) else 0)
        check_scalar(n, "n", Integral, min_val=1, max_val=self._n_features_out)
        with rows.source.backend.activated():
            centers = Centers(self._get_centers(rows))
            neighbors = find_nearest_centers(rows.source, rows.metric, centers, int(n))
            return Neighbors(*map(rows.export, neighbors))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute minus the inertia of `X` at the nearest centers.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        score : float
            Higher is better.

        Examples
        --------
        >>> from gpukmeans import KMeans
        >>> KMeans.from_centers([[0], [10]]).score([[3], [9]])
        -10.0
        """
        rows = self._prepare_inference_input(X, sample_weight)
        with rows.source.backend.activated():
            return -rows.source.sum(compute_inertia, rows.metric, Centers(self._get_centers(rows)))

    def _map_rows(self, function: Callable[..., Array], X: Any) -> Array:
        output_columns = self._k if function is compute_distance_matrix else 0
        rows = self._prepare_inference_input(X, output_columns=output_columns)
        with rows.source.backend.activated():
            return rows.export(rows.source.collect(function, rows.metric, Centers(self._get_centers(rows))))

    def _get_centers(self, rows: ValidatedInput) -> Array:
        """The fitted centers on the rows' device, in the wider of the two dtypes."""
        backend = rows.source.backend
        centers = backend.store(self.cluster_centers_)
        return backend.asarray(centers, np.promote_types(get_numpy_dtype(centers), rows.source.dtype))

    @property
    def _accepts_sparse(self) -> bool:
        return getattr(self, "metric", "euclidean") in SPARSE_METRICS

    @property
    def _has_init_array(self) -> bool:
        return not isinstance(self.init, str) and not callable(self.init)

    def _resolve_n_init(self, random_n_init: int) -> int:
        if self.n_init == "auto":
            is_random = callable(self.init) or (not self._has_init_array and self.init == "random")
            return random_n_init if is_random else 1
        if self._has_init_array and self.n_init != 1:
            message = (
                f"Explicit initial center position passed: performing one init, not n_init={self.n_init}."
            )
            warnings.warn(message, RuntimeWarning, skip_file_prefixes=INTERNAL_FILES)
            return 1
        return int(self.n_init)

    def _initialize_centers(self, rows: ValidatedInput, rng: np.random.RandomState) -> Array:
        source, k = rows.source, self.n_clusters
        source.clear_cache()
        if isinstance(self.init, str):
            return select_initial_centers(source, rows.metric, self.init, k, rng)
        user_centers = (
            self.init(rows.original_input, k, random_state=rng) if callable(self.init) else self.init
        )
        centers = as_centers(user_centers, "init", source.dtype)
        for size, expected, dimension in zip(
            centers.shape, (k, source.n_features), ("clusters", "features of the data"), strict=True
        ):
            if size != expected:
                raise ValueError(
                    f"The shape of the initial centers {centers.shape} does not match "
                    f"the number of {dimension} {expected}."
                )
        return source.backend.asarray(rows.metric.prepare_centers(centers))

    def _set_fitted_attributes(
        self, rows: ValidatedInput, centers: Centers | Array, warn: bool = True
    ) -> ClusterSummary:
        """Set the fitted attributes that describe `centers`."""
        centers = as_versioned(centers)
        summary, labels = rows.source.sum_and_collect(summarize_clusters, assign_labels, rows.metric, centers)
        summary = summary._replace(sizes=to_numpy(summary.sizes))
        if warn and (nonempty_count := np.count_nonzero(summary.sizes)) < (k := centers.array.shape[0]):
            warnings.warn(
                f"Number of distinct clusters ({nonempty_count}) found smaller than n_clusters ({k}). "
                "Possibly due to duplicate points in X.",
                ConvergenceWarning,
                skip_file_prefixes=INTERNAL_FILES,
            )
        self.labels_ = rows.export(labels)
        self.cluster_centers_ = rows.export(centers.array)
        self.cluster_sizes_ = self._export_sizes(rows, summary.sizes)
        self.cluster_inertia_ = rows.export(summary.costs)
        self.inertia_ = summary.inertia
        return summary

    def _export_sizes(self, rows: ValidatedInput, sizes: Array) -> Array:
        return rows.export(sizes if rows.source.weighted else to_numpy(sizes).astype(np.int64))

    @property
    def _n_features_out(self) -> int:
        return self.cluster_centers_.shape[0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self._accepts_sparse
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
