"""Seeded synthetic data. Rows are generated on the CPU, so every array library gets the same values."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


def gaussian_mixture(
    means: ArrayLike,
    covariances: Any,
    sizes: ArrayLike,
    *,
    random_state: Any = None,
    shuffle: bool = False,
    dtype: DTypeLike = np.float64,
    xp: Any = np,
    device: Any = None,
) -> tuple[Any, Any]:
    """Generate rows from a mixture of Gaussians.

    Parameters
    ----------
    means : array-like of shape (k, n_features), or (k,) for one feature
        The mean of each component.
    covariances : float, or a sequence of length k
        One variance for all components, or for each a variance, a variance per feature or a full matrix.
    sizes : int, or array-like of shape (k,)
        The number of rows in each component.
    random_state : int, numpy.random.Generator or None, default=None
        The seed or generator.
    shuffle : bool, default=False
        Whether to shuffle the rows. Otherwise they are ordered by component.
    dtype : NumPy floating dtype, default=numpy.float64
        The dtype of `X`.
    xp : module, default=numpy
        The array library of the results, such as `cupy` or `torch`.
    device : device of `xp` or None, default=None
        The device of the results.

    Returns
    -------
    X : array of shape (n_samples, n_features)
        The rows of all components.
    labels : array of shape (n_samples,)
        The component index of each row.

    Examples
    --------
    >>> from gpukmeans import datasets
    >>> X, labels = datasets.gaussian_mixture([[0, 0], [5, 5]], [1.0, 0.25], [2, 3], random_state=0)
    >>> X.shape, labels.tolist()
    ((5, 2), [0, 0, 1, 1, 1])
    """
    centers = np.asarray(means, dtype=np.float64)
    centers = centers[:, None] if centers.ndim == 1 else centers
    if centers.ndim != 2 or not centers.size or not np.isfinite(centers).all():
        raise ValueError("means must be finite numbers of shape (k, n_features).")
    k, n_features = centers.shape
    counts = np.asarray(sizes)
    if counts.shape not in [(), (k,)] or counts.dtype.kind not in "iu" or (counts < 0).any():
        raise ValueError(f"sizes must be a nonnegative integer, or {k} of them; got {sizes!r}.")
    covariances = list(covariances) if np.iterable(covariances) else [covariances] * k
    if len(covariances) != k:
        raise ValueError(f"There are {k} means but {len(covariances)} covariances.")
    if np.dtype(dtype).kind != "f":
        raise ValueError(f"dtype must be a floating type; got {np.dtype(dtype)}.")

    rng = np.random.default_rng(random_state)
    counts = np.broadcast_to(counts.astype(np.intp), k)
    labels = np.repeat(np.arange(k), counts)
    X = np.empty((len(labels), n_features), dtype)
    for component, rows in enumerate(np.split(X, np.cumsum(counts)[:-1])):
        root = _compute_square_root(covariances[component], n_features, component)
        noise = rng.standard_normal(rows.shape)
        rows[:] = centers[component] + (noise @ root if root.ndim == 2 else noise * root)
    if shuffle:
        order = rng.permutation(len(X))
        X, labels = X[order], labels[order]
    device_options = {} if device is None else {"device": device}
    return xp.asarray(X, **device_options), xp.asarray(labels, **device_options)


def blobs(
    n_rows: int, width: int, k: int, *, spread: float = 1.0, random_state: Any = None, **options: Any
) -> tuple[Any, Any]:
    """Generate k spherical Gaussian clusters of equal size, with means uniform in [-10, 10).

    Parameters
    ----------
    n_rows : int
        The total number of rows. Cluster sizes differ by at most 1.
    width : int
        The number of features.
    k : int
        The number of clusters.
    spread : float, default=1.0
        The standard deviation of each cluster.
    random_state : int, numpy.random.Generator or None, default=None
        The seed or generator.
    **options
        `shuffle` (True by default), `dtype`, `xp` and `device`, as in `gaussian_mixture`.

    Returns
    -------
    X : array of shape (n_rows, width)
        The rows.
    labels : array of shape (n_rows,)
        The cluster index of each row.

    Examples
    --------
    >>> import numpy as np
    >>> from gpukmeans import datasets
    >>> X, labels = datasets.blobs(100, 2, 3, random_state=0)
    >>> X.shape, np.bincount(labels).tolist()
    ((100, 2), [34, 33, 33])
    """
    rng = np.random.default_rng(random_state)
    means, sizes = rng.uniform(-10, 10, (k, width)), (n_rows + np.arange(k)[::-1]) // k
    return gaussian_mixture(means, spread**2, sizes, random_state=rng, **{"shuffle": True, **options})


def _compute_square_root(covariance: ArrayLike, n_features: int, component: int) -> np.ndarray:
    """Return the symmetric square root, which is unique across LAPACKs and exists for singular matrices."""
    values = np.asarray(covariance, dtype=np.float64)
    shapes = [(), (n_features,), (n_features, n_features)]
    if values.shape not in shapes or not np.isfinite(values).all():
        raise ValueError(f"Covariance {component} must be finite, with a shape in {shapes}.")
    if values.ndim < 2 and (values >= 0).all():
        return np.sqrt(values)
    if values.ndim == 2:
        tolerance = 1e-8 * np.abs(values).max()
        eigenvalues, eigenvectors = np.linalg.eigh(values)
        if np.allclose(values, values.T, atol=tolerance) and eigenvalues.min() >= -tolerance:
            return eigenvectors * np.sqrt(eigenvalues.clip(0)) @ eigenvectors.T
    raise ValueError(f"Covariance {component} is not symmetric positive semi-definite.")
