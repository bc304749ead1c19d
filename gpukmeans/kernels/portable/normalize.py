"""Rows scaled to unit length."""

from dataclasses import replace

import numpy as np

from gpukmeans.arrays import Array, as_float64, concat, slice_rows
from gpukmeans.kernels.base import Kernels
from gpukmeans.kernels.csr import SparseRows
from gpukmeans.kernels.portable.distances import ordered_sum

# A squared norm below the first has lost precision to underflow, so its row is scaled by the second.
MIN_SQUARED_NORM, PRESCALE_FACTOR = 2.0**-900, 2.0**600


def get_unit_tolerance(dtype: np.dtype) -> float:
    """The rounding error of a unit row's squared norm. A row within it is not scaled again."""
    return float(np.finfo(dtype).eps) + 2.0**-48


class NormalizeKernels(Kernels):
    def normalize(self, X: Array, dtype: np.dtype) -> Array:
        """Each row divided by its norm in float64, then rounded to `dtype`.

        Zero rows stay zero, and rows with no finite norm are unchanged, so that validation can report them.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            if isinstance(X, SparseRows):
                return self._normalize_sparse(X, dtype)
            unit_rows = self.backend.zeros(X.shape, dtype)
            for row_slice in slice_rows(*X.shape):
                rows = as_float64(X[row_slice, ...])
                squared_norms = ordered_sum(rows * rows)
                if self.xp.any(squared_norms < MIN_SQUARED_NORM):
                    rows = rows * self._get_prescale_factors(squared_norms)[:, None]
                    squared_norms = ordered_sum(rows * rows)
                unit_rows[row_slice, ...] = self.backend.asarray(
                    rows / self._get_divisors(squared_norms, dtype)[:, None], dtype
                )
            return unit_rows

    def find_zero_rows(self, X: Array) -> Array:
        """A mask of the rows that are all zero."""
        if isinstance(X, SparseRows):
            return X.lengths == 0
        return concat([self.xp.all(X[row_slice, ...] == 0, axis=1) for row_slice in slice_rows(*X.shape)])

    def _normalize_sparse(self, X: SparseRows, dtype: np.dtype) -> SparseRows:
        factors = self._get_prescale_factors(X.compute_squared_norms())
        X = replace(X, values=as_float64(X.values) * X.repeat_for_entries(factors))
        divisors = X.repeat_for_entries(self._get_divisors(X.compute_squared_norms(), dtype))
        return replace(X, values=self.backend.asarray(X.values / divisors, dtype))

    def _get_prescale_factors(self, squared_norms: Array) -> Array:
        return self.xp.where(
            squared_norms < MIN_SQUARED_NORM, PRESCALE_FACTOR, self.xp.ones_like(squared_norms)
        )

    def _get_divisors(self, squared_norms: Array, dtype: np.dtype) -> Array:
        xp = self.xp
        is_unit = xp.abs(squared_norms - 1) <= get_unit_tolerance(dtype)
        needs_scaling = xp.isfinite(squared_norms) & (squared_norms > 0) & ~is_unit
        return xp.where(needs_scaling, xp.sqrt(squared_norms), 1.0)
