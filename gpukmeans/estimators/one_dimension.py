"""Optimal k-means in one dimension."""

from typing import Any

import array_api_compat as compat
import numpy as np

from gpukmeans.arrays import Array, get_namespace
from gpukmeans.estimators.inputs import as_matrix
from gpukmeans.estimators.kmeans import KMeans


def kmeans_1d(
    x: Any, k: int, sample_weight: Any = None, *, kernels: str = "auto", n_jobs: int | None = None
) -> tuple[Array, Array, float]:
    """Find the clustering of one column with the minimum inertia, by dynamic programming.

    Parameters
    ----------
    x : array of shape (n_samples,) or (n_samples, 1)
    k : int
        The number of clusters.
    sample_weight : array of shape (n_samples,), optional
    kernels, n_jobs
        As in `KMeans`.

    Returns
    -------
    centers : array of shape (k,)
        In ascending order.
    labels : int32 array of shape (n_samples,)
    inertia : float

    Examples
    --------
    >>> from gpukmeans import kmeans_1d
    >>> centers, labels, inertia = kmeans_1d([1, 2, 3, 10, 12, 50], 3)
    >>> centers.tolist(), labels.tolist(), inertia
    ([2.0, 11.0, 50.0], [0, 0, 0, 1, 1, 2], 4.0)
    """
    if not compat.is_array_api_obj(x):
        x = np.asarray(x)
    if x.ndim == 0 or tuple(x.shape[1:]) not in [(), (1,)]:
        raise ValueError(
            f"x must have shape (n,) or (n, 1), not {tuple(x.shape)}: use KMeans for several columns."
        )
    if compat.is_lazy_array(x):
        raise ValueError("kmeans_1d sorts its values, so they must be in memory: pass x.compute().")
    column = as_matrix(x[:, None] if x.ndim == 1 else x)
    model = KMeans(k, refine=True, kernels=kernels, n_jobs=n_jobs).fit(column, sample_weight=sample_weight)
    if model.inertia_ == 0:  # with fewer distinct values than k, the repeated centers are unsorted
        model.cluster_centers_ = get_namespace(column).sort(model.cluster_centers_, axis=0)
        model.labels_ = model.predict(column)
    return model.cluster_centers_[:, 0], model.labels_, model.inertia_
