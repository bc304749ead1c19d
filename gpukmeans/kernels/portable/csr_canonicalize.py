"""Conversion of SciPy's CSR matrices to `SparseRows`."""

from typing import Any

import numpy as np

from gpukmeans.kernels.base import Kernels
from gpukmeans.kernels.csr import SparseRows


class CsrCanonicalizeKernels(Kernels):
    def store(self, X: Any, dtype: np.dtype) -> SparseRows:
        """A CSR matrix on the backend's device. It is copied only if it is not canonical already."""
        columns = X.indices[: X.nnz]
        if np.any(np.diff(X.indptr) < 0) or (X.nnz and not 0 <= columns.min() <= columns.max() < X.shape[1]):
            raise ValueError("Input X is a damaged sparse matrix: its indices do not fit its shape.")
        columns = np.ascontiguousarray(columns, np.int32 if X.shape[1] < 2**31 else np.int64)
        values = np.ascontiguousarray(X.data[: X.nnz], dtype)
        host = SparseRows(values, columns, X.indptr.astype(np.int64), X.shape[1])
        if not (X.has_canonical_format and values.all()):
            host = self._canonicalize(host)
        values, columns, starts = map(self.backend.asarray, (host.values, host.columns, host.starts))
        return SparseRows(values, columns, starts, host.n_features)

    def _canonicalize(self, rows: SparseRows) -> SparseRows:
        """A copy with sorted column indices, duplicates summed, and explicit zeros removed."""
        X = rows.to_scipy().copy()
        X.sum_duplicates()
        X.eliminate_zeros()
        return SparseRows.from_scipy(X, rows.columns.dtype)
