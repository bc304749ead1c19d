"""Standardize columns to mean 0 and standard deviation 1, and map centers back."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace, device

from gpukmeans.arrays import to_numpy


@dataclass(frozen=True, eq=False)
class Standardization:
    """Each column's mean and standard deviation, for scaling columns that have different units.

    A model saved by `gpukmeans fit --standardize` has one as `standardization_`, and applies it to its input.

    Parameters
    ----------
    mean : float64 ndarray of shape (n_features,)
        The column means.
    scale : float64 ndarray of shape (n_features,)
        The sample standard deviations (divisor n - 1, as in R's `scale`). A constant column has scale 1,
        so it standardizes to exactly 0.

    Examples
    --------
    >>> import numpy as np
    >>> from gpukmeans.standardize import Standardization
    >>> X = np.array([[1.0, 10.0], [2.0, 20.0], [3.0, 30.0]])
    >>> standardization = Standardization.from_array(X)
    >>> standardization.apply(X).round(6).tolist()
    [[-1.0, -1.0], [0.0, 0.0], [1.0, 1.0]]
    >>> standardization.invert(np.zeros((1, 2))).tolist()
    [[2.0, 20.0]]
    """

    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def from_array(cls, X: Any) -> Self:
        """Compute the column statistics of an array.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)
            Finite values, in any array library.

        Returns
        -------
        Standardization
        """
        return cls.from_blocks([X])

    @classmethod
    def from_blocks(cls, blocks: Iterable[Any]) -> Self:
        """Compute the column statistics of several arrays, holding one in memory at a time.

        Parameters
        ----------
        blocks : iterable of arrays of shape (n_rows, n_features)
            Finite values; `n_rows` may vary.

        Returns
        -------
        Standardization
        """
        row_count, mean, std = 0, np.zeros(()), np.zeros(())
        for block in blocks:
            if 0 not in block.shape:
                block_rows, block_mean, block_std = _compute_moments(block)
                row_count += block_rows
                fraction, delta = block_rows / row_count, block_mean - mean
                mean = mean + fraction * delta
                # Chan's update, on standard deviations so that no square can overflow.
                within_std = np.hypot((1 - fraction) ** 0.5 * std, fraction**0.5 * block_std)
                std = np.hypot(within_std, (fraction * (1 - fraction)) ** 0.5 * delta)
        if not row_count:
            raise ValueError("Cannot standardize an array that holds no values.")
        return cls(mean, np.where(std > 0, std * (row_count / max(row_count - 1, 1)) ** 0.5, 1))

    def apply(self, X: Any) -> Any:
        """Compute `(X - mean) / scale`.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)
            Rows in the original units.

        Returns
        -------
        array of shape (n_samples, n_features)
            In the library of `X`: float32 for floats of up to 32 bits, otherwise float64.
        """
        xp = array_namespace(X)
        is_float32 = xp.isdtype(X.dtype, "real floating") and X.dtype != xp.float64
        mean, scale = self._get_parameters_like(X)
        rows = xp.astype(X, xp.float64, copy=False) - mean
        rows /= scale
        return xp.astype(rows, xp.float32) if is_float32 else rows

    def invert(self, centers: Any) -> Any:
        """Compute `centers * scale + mean`.

        Parameters
        ----------
        centers : array of shape (n_clusters, n_features)
            Centers in standardized units.

        Returns
        -------
        float64 array of shape (n_clusters, n_features)
            The centers in the original units.
        """
        xp = array_namespace(centers)
        mean, scale = self._get_parameters_like(centers)
        return xp.astype(centers, xp.float64) * scale + mean

    def _get_parameters_like(self, X: Any) -> tuple[Any, Any]:
        if X.shape[-1] != len(self.mean):
            raise ValueError(f"The standardization has {len(self.mean)} columns, but X has {X.shape[-1]}.")
        xp = array_namespace(X)
        return xp.asarray(self.mean, device=device(X)), xp.asarray(self.scale, device=device(X))


def _compute_moments(X: Any) -> tuple[int, np.ndarray, np.ndarray]:
    """Return the row count, and each column's mean and population standard deviation."""
    xp = array_namespace(X)
    X = xp.astype(X, xp.float64, copy=False)
    low, high = to_numpy(xp.stack([xp.min(X, axis=0), xp.max(X, axis=0)]))
    if not (finite := np.isfinite(low) & np.isfinite(high)).all():
        raise ValueError(f"Cannot standardize column {np.argmin(finite)}: it holds NaN or infinity.")
    # On [0, 1] the squares neither overflow nor underflow, and a constant column is exactly 0.
    span = np.where(high > low, high - low, 1)
    scaled = Standardization(low, span).apply(X)
    mean, std = to_numpy(xp.stack([xp.mean(scaled, axis=0), xp.std(scaled, axis=0, correction=0)]))
    if np.isnan(X.shape[0]):  # a Dask array with unknown chunk sizes
        X = X.compute_chunk_sizes()
    return X.shape[0], low + span * mean, span * std
