"""Many independent k-means problems in one call."""

import warnings
from numbers import Integral
from typing import Any

import array_api_compat as compat
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state, check_scalar

from gpukmeans.arrays import Array, get_namespace, to_numpy
from gpukmeans.core.batched import EUCLIDEAN, Batch, Solutions, select_initial_centers, solve_batch
from gpukmeans.estimators.base import TYPICAL_PASS_COUNT
from gpukmeans.estimators.inputs import Placement, as_centers, as_matrix, prepare_input
from gpukmeans.estimators.kmeans import KMeans


def kmeans_batched(
    X: Any,
    k: int,
    init: Any = "k-means++",
    *,
    max_iter: int = 300,
    tol: float = 1e-4,
    random_state: Any = None,
    device: str = "auto",
    kernels: str = "auto",
    n_jobs: int | None = None,
) -> Solutions:
    """Solve many independent k-means problems of one shape.

    Each gives the result of `KMeans(k, init=its_initial_centers, max_iter=max_iter, tol=tol)`.

    Parameters
    ----------
    X : array of shape (n_problems, n_samples, n_features)
    k : int
        The number of clusters in each problem.
    init : "k-means++", "random" or array, default="k-means++"
        An array has shape (n_problems, k, n_features), or (k, n_features) to start all problems alike.
    max_iter, tol, random_state, device, kernels, n_jobs
        As in `KMeans`.

    Returns
    -------
    centers : array of shape (n_problems, k, n_features)
    labels : int32 array of shape (n_problems, n_samples)
    inertia : float64 array of shape (n_problems,)

    Examples
    --------
    >>> from gpukmeans import kmeans_batched
    >>> kmeans_batched([[[0], [1], [9]], [[0], [8], [9]]], 2, init=[[0], [9]]).labels.tolist()
    [[0, 0, 1], [0, 1, 1]]
    """
    check_scalar(k, "k", Integral, min_val=1)
    KMeans(max_iter=max_iter, tol=tol, device=device, kernels=kernels, n_jobs=n_jobs)._validate_params()
    X = X if compat.is_array_api_obj(X) else np.asarray(X)
    if X.ndim != 3 or 0 in X.shape:
        raise ValueError(f"X must have a non-empty shape (batch, rows, width), not {tuple(X.shape)}.")
    n_problems, n_rows, n_features = X.shape
    if n_rows < k:
        raise ValueError(f"Each problem has {n_rows} rows, which should be >= k={k}.")
    matrix = as_matrix(get_namespace(X).reshape(X, (-1, n_features)))
    placement, passes = Placement(device, kernels, n_jobs), min(max_iter + 10, TYPICAL_PASS_COUNT)
    rows = prepare_input(matrix, None, EUCLIDEAN, placement, k, passes, in_memory_feature="kmeans_batched")
    source, backend = rows.source, rows.source.backend
    assert source.in_memory_block is not None
    with backend.activated():
        stored = backend.xp.reshape(source.in_memory_block.X, (n_problems, n_rows, n_features))
        batch = Batch(stored, k, backend, source.dtype, rows.input_range.values)
        solutions = solve_batch(batch, _get_initial_centers(batch, init, random_state), max_iter, tol)
        _warn_of_empty_clusters(solutions.labels, k)
        return Solutions(*map(rows.export, solutions))


def _get_initial_centers(batch: Batch, init: Any, random_state: Any) -> Array:
    if isinstance(init, str):
        if init not in ("k-means++", "random"):
            raise ValueError(f"init must be 'k-means++', 'random' or an array, not {init!r}.")
        return select_initial_centers(batch, init, check_random_state(random_state))
    user_centers, shape = to_numpy(init), (batch.X.shape[0], batch.k, batch.X.shape[2])
    if user_centers.shape not in (shape, shape[1:]):
        raise ValueError(f"init has shape {user_centers.shape}, expected {shape} or {shape[1:]}.")
    centers = as_centers(np.broadcast_to(user_centers, shape).reshape(-1, shape[2]), "init", batch.dtype)
    return batch.backend.asarray(centers.reshape(shape))


def _warn_of_empty_clusters(labels: Array, k: int) -> None:
    incomplete = np.arange(labels.shape[0])
    # The first rows usually include every cluster, so most labels are not downloaded.
    for n_rows in min(16 * k, labels.shape[1]), labels.shape[1]:
        if not len(incomplete):
            return
        is_nonempty = np.zeros((len(incomplete), k), bool)
        offsets = np.arange(0, is_nonempty.size, k)[:, None]
        is_nonempty.reshape(-1)[to_numpy(labels[:, :n_rows])[incomplete] + offsets] = True
        incomplete = incomplete[~is_nonempty.all(axis=1)]
    if len(incomplete):
        warnings.warn(
            f"Number of distinct clusters found smaller than k={k} in {len(incomplete)} of the problems, "
            f"first in problem {incomplete[0]}. Possibly due to duplicate points in X.",
            ConvergenceWarning,
            stacklevel=3,
        )
