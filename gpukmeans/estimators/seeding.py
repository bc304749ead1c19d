"""k-means++ on its own."""

from numbers import Integral
from typing import Any

from sklearn.utils import check_random_state, check_scalar

from gpukmeans.arrays import Array
from gpukmeans.core.kmeans_plusplus import select_greedy_seeds
from gpukmeans.core.metrics import get_metric
from gpukmeans.estimators.inputs import Placement, as_matrix, prepare_input

PASS_COUNT = 10  # each row is compared with a few candidates for each center


def kmeans_plusplus(
    X: Any,
    n_clusters: int,
    *,
    sample_weight: Any = None,
    x_squared_norms: Any = None,
    random_state: Any = None,
    n_local_trials: int | None = None,
    device: str = "auto",
    kernels: str = "auto",
    n_jobs: int | None = None,
) -> tuple[Array, Array]:
    """Choose initial centers by greedy k-means++: a drop-in for scikit-learn's.

    Parameters
    ----------
    X : array of shape (n_samples, n_features)
    n_clusters : int
    sample_weight : array of shape (n_samples,), optional
    x_squared_norms : ignored
    n_local_trials : int or None, default=None
        The number of candidates for each center; by default 2 + ln(n_clusters).
    random_state, device, kernels, n_jobs
        As in `KMeans`.

    Returns
    -------
    centers : array of shape (n_clusters, n_features)
    indices : array of shape (n_clusters,)
        The row of `X` that each center is.

    Examples
    --------
    >>> from gpukmeans import kmeans_plusplus
    >>> centers, indices = kmeans_plusplus([[0], [0], [9]], 2, random_state=0)
    >>> sorted(centers.tolist())
    [[0.0], [9.0]]
    """
    check_scalar(n_clusters, "n_clusters", Integral, min_val=1)
    if n_local_trials is not None:
        check_scalar(n_local_trials, "n_local_trials", Integral, min_val=1)
    matrix, placement = as_matrix(X, sparse=True), Placement(device, kernels, n_jobs)
    rows = prepare_input(
        matrix,
        sample_weight,
        get_metric("euclidean", matrix),
        placement,
        n_clusters,
        PASS_COUNT,
        in_memory_feature="kmeans_plusplus",
    )
    source, rng = rows.source, check_random_state(random_state)
    if source.n_rows < n_clusters:
        raise ValueError(f"n_samples={source.n_rows} should be >= n_clusters={n_clusters}.")
    assert source.in_memory_block is not None
    with source.backend.activated():
        indices = select_greedy_seeds(source.in_memory_block, rows.metric, n_clusters, rng, n_local_trials)
        return rows.export(source.take(indices)), rows.export(indices)
