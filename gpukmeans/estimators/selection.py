"""Scoring a clustering, and choosing the number of clusters."""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_random_state, check_scalar

from gpukmeans.arrays import to_numpy
from gpukmeans.core.metrics import METRICS, get_metric
from gpukmeans.core.silhouette import compute_mean_silhouette
from gpukmeans.data.source import Block
from gpukmeans.estimators.inputs import Placement, ValidatedInput, as_matrix, prepare_input
from gpukmeans.estimators.kmeans import KMeans

METRIC_ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan"}


class KChoice(NamedTuple):
    """What `choose_k` found. The three arrays have one entry for each k, in ascending order of k."""

    ks: np.ndarray
    inertia: np.ndarray  # of all the rows
    silhouette: np.ndarray  # NaN where it is undefined, as for k = 1
    best_k: int
    sample_size: int | None  # the number of rows scored, or None for all


def silhouette_score(
    X: Any,
    labels: Any,
    *,
    metric: str = "euclidean",
    sample_size: int | None = None,
    random_state: Any = None,
    device: str = "auto",
    kernels: str = "auto",
    n_jobs: int | None = None,
) -> float:
    """Compute the mean silhouette of the rows: a drop-in for scikit-learn's.

    Time is quadratic in the number of rows, and memory is linear.

    Parameters
    ----------
    X : array of shape (n_samples, n_features)
    labels : array of shape (n_samples,)
        Numbers or strings, with from 2 to n_samples - 1 distinct values.
    sample_size : int or None, default=None
        Score only this many rows, drawn by `random_state`.
    metric, random_state, device, kernels, n_jobs
        As in `KMeans`.

    Returns
    -------
    score : float
        From -1 (rows are nearer to other clusters) to 1 (clusters are well separated).

    Examples
    --------
    >>> from gpukmeans import silhouette_score
    >>> round(silhouette_score([[0], [1], [9], [10]], [0, 0, 1, 1]), 2)
    0.89
    """
    rows = _prepare_input(X, metric, sample_size, Placement(device, kernels, n_jobs))
    n_rows, labels = rows.source.n_rows, to_numpy(labels)
    if labels.shape not in [(n_rows,), (n_rows, 1)]:
        raise ValueError(f"labels.shape == {labels.shape}, expected {(n_rows,)}: one label for each row.")
    if (is_nan := labels != labels).any():
        raise ValueError(f"labels contains NaN at row {is_nan.argmax()}.")
    indices = _draw_sample(n_rows, sample_size, random_state)
    labels = labels.reshape(-1)[indices]
    score = _score_labels(rows, *_gather_rows(rows, indices), labels)
    if math.isnan(score):
        raise ValueError(
            f"Number of labels is {len(np.unique(labels))}. Valid values are 2 to n_samples - 1 (inclusive)."
        )
    return score


def choose_k(
    X: Any,
    ks: Iterable[int] = range(2, 11),
    *,
    sample_size: int | None = 10_000,
    random_state: Any = 0,
    **parameters: Any,
) -> KChoice:
    """Fit `KMeans` on all rows for each k, and choose the k with the highest silhouette.

    Parameters
    ----------
    X : array of shape (n_samples, n_features)
    ks : iterable of int, default=range(2, 11)
        The numbers of clusters to try.
    sample_size : int or None, default=10_000
        With more rows than this, every silhouette is computed on one sample. None scores every row.
    random_state : int, RandomState or None, default=0
        Seeds the sample and the fits.
    **parameters
        Passed to `KMeans`.

    Returns
    -------
    choice : named tuple
        The arrays `ks` (ascending), `inertia` and `silhouette` (NaN where undefined); `best_k`, where the
        smallest wins a tie; and `sample_size`, which is None if every row was scored.

    Examples
    --------
    >>> from gpukmeans import choose_k
    >>> choose_k([[0], [1], [9], [10], [20], [21]], range(2, 5)).best_k
    3
    """
    if not isinstance(ks, Iterable):
        raise TypeError(f"ks must list the numbers of clusters to try, such as range(2, 11), not {ks!r}.")
    if "n_clusters" in parameters:
        raise TypeError("choose_k sets n_clusters itself: list the values to try in ks.")
    ks = sorted({int(check_scalar(k, "k", Integral, min_val=1)) for k in ks})
    model = KMeans(random_state=random_state, **parameters)
    model._validate_params()
    rows = _prepare_input(X, model.metric, sample_size, Placement(model.device, model.kernels, model.n_jobs))
    n_rows = rows.source.n_rows
    if not any(2 <= k < n_rows for k in ks) or ks[-1] > n_rows:
        raise ValueError(f"ks must include a k from 2 to n_samples - 1, and none above n_samples={n_rows}.")
    indices = _draw_sample(n_rows, sample_size, random_state)
    block, block_indices = _gather_rows(rows, indices)
    inertia, silhouette = np.empty((2, len(ks)))
    for i, k in enumerate(ks):
        inertia[i] = model.set_params(n_clusters=k).fit(rows.original_input).inertia_
        silhouette[i] = _score_labels(rows, block, block_indices, to_numpy(model.labels_)[indices])
    if np.isnan(silhouette).all():
        raise ValueError("No k has a silhouette: the scored rows all share one cluster, or each has its own.")
    sampled_count = len(indices) if len(indices) < n_rows else None
    return KChoice(np.array(ks), inertia, silhouette, ks[int(np.nanargmax(silhouette))], sampled_count)


def _prepare_input(X: Any, metric: str, sample_size: int | None, placement: Placement) -> ValidatedInput:
    metric = METRIC_ALIASES.get(metric, metric)
    if metric not in METRICS:
        raise ValueError(f"metric must be one of {sorted(METRICS)}, not {metric!r}.")
    if sample_size is not None:
        check_scalar(sample_size, "sample_size", Integral, min_val=3)
    matrix = as_matrix(X, sparse=True)
    n_rows = matrix.shape[0] if matrix.shape[0] > 0 else 1  # Dask may not know it yet
    scored_count = min(n_rows, sample_size or n_rows)
    feature = None if sample_size else "A silhouette without sample_size"
    passes = scored_count / n_rows / 2  # each pair is measured once
    return prepare_input(
        matrix, None, get_metric(metric, matrix), placement, scored_count, passes, in_memory_feature=feature
    )


def _draw_sample(n_rows: int, sample_size: int | None, random_state: Any) -> np.ndarray:
    """The rows that scikit-learn draws from the same seed, in ascending order."""
    if sample_size is None or sample_size >= n_rows:
        return np.arange(n_rows)
    return np.sort(check_random_state(random_state).permutation(n_rows)[:sample_size])


def _gather_rows(rows: ValidatedInput, indices: np.ndarray) -> tuple[Block, np.ndarray]:
    """A block that holds the rows at `indices`, and their indices in that block."""
    source = rows.source
    if source.in_memory_block is not None:
        return source.in_memory_block, indices
    with source.backend.activated():
        block = Block(source.take(indices), None, 0, source.backend, cache_bytes_per_row=0)
    return block, np.arange(len(indices))


def _score_labels(rows: ValidatedInput, block: Block, block_indices: np.ndarray, labels: np.ndarray) -> float:
    unique_labels, labels = np.unique(labels, return_inverse=True)
    if not 2 <= len(unique_labels) < len(labels):
        return math.nan
    with block.backend.activated():
        return compute_mean_silhouette(block, rows.metric, rows.source.dtype, block_indices, labels)
