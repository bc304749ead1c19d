"""Sparse rows as three arrays of any array library."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import array_api_compat as compat
import numpy as np
from scipy.sparse import csr_array

from gpukmeans.arrays import SCRATCH_ITEMS, Array, as_float64, concat, convert_like, get_namespace, to_numpy
from gpukmeans.kernels.portable.distances import ordered_sum


@dataclass(eq=False)
class SparseRows:
    """A canonical CSR matrix: column indices ascend strictly in each row, and no stored value is zero."""

    values: Array
    columns: Array
    starts: Array  # (rows + 1,) int64, from 0
    n_features: int

    def to_scipy(self) -> Any:
        values, columns, starts = map(to_numpy, (self.values, self.columns, self.starts))
        if len(values) < 2**31:
            starts = starts.astype(columns.dtype)  # or SciPy would upcast the column indices
        return csr_array((values, columns, starts), self.shape)

    @classmethod
    def from_scipy(cls, X: Any, index_type: np.dtype) -> "SparseRows":
        return cls(X.data, X.indices.astype(index_type, copy=False), X.indptr.astype(np.int64), X.shape[1])

    @functools.cached_property
    def _host_matrix(self) -> Any:
        return self.to_scipy()

    @property
    def shape(self) -> tuple[int, int]:
        return self.starts.shape[0] - 1, self.n_features

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def lengths(self) -> Array:
        return self.starts[1:] - self.starts[:-1]

    def __getitem__(self, key: Any) -> "SparseRows":
        """`rows[mask]`, or `rows[start:stop, ...]`, which copies no entries."""
        if not isinstance(key, tuple):
            return self.take(get_namespace(key).nonzero(key)[0])
        starts = self.starts[key[0].start : key[0].stop + 1]
        entries = slice(int(starts[0]), int(starts[-1]))
        return SparseRows(self.values[entries], self.columns[entries], starts - starts[0], self.n_features)

    def take(self, indices: Array) -> "SparseRows":
        if (xp := get_namespace(self.values)) is np:
            return self.from_scipy(self._host_matrix[indices], self.columns.dtype)
        first_entries = xp.take(self.starts, indices)
        lengths = xp.take(self.starts, indices + 1) - first_entries
        starts = xp.cumulative_sum(lengths, include_initial=True)
        entries = _repeat(first_entries - starts[:-1], starts) + _arange_like(int(starts[-1]), starts)
        return SparseRows(
            xp.take(self.values, entries), xp.take(self.columns, entries), starts, self.n_features
        )

    def repeat_for_entries(self, per_row: Array) -> Array:
        """Repeat each value of `per_row` once for each stored entry of its row."""
        return _repeat(per_row, self.starts)

    def sum_rows(self, terms: Callable[[Array, Array], Array], sum_count: int = 1) -> Array:
        """(n_rows, sum_count) float64 sums, in column order, of `terms(values, columns)`.

        `terms` maps zero-padded (n_rows, max_length) arrays to (sum_count, n_rows, max_length).
        """
        xp, lengths = get_namespace(self.values), to_numpy(self.lengths)
        order = np.argsort(-lengths, kind="stable")  # rows of similar length need little padding
        chunks, done_count, nonempty_count = [], 0, np.count_nonzero(lengths)
        while done_count < nonempty_count:
            max_length = int(lengths[order[done_count]])
            rows = convert_like(
                order[
                    done_count : min(
                        nonempty_count, done_count + 1 + SCRATCH_ITEMS // (max_length * sum_count)
                    )
                ],
                self.starts,
            )
            entries = xp.take(self.starts, rows)[:, None] + _arange_like(max_length, rows)
            is_stored = entries < xp.take(self.starts, rows + 1)[:, None]
            entries = xp.where(is_stored, entries, 0)
            values = xp.where(is_stored, as_float64(self.values[entries]), 0.0)
            chunks.append(ordered_sum(terms(values, self.columns[entries])).T)
            done_count += rows.shape[0]
        chunks.append(convert_like(np.zeros((len(order) - nonempty_count, sum_count)), self.starts))
        return xp.take(concat(chunks), convert_like(np.argsort(order), self.starts), axis=0)

    def compute_squared_norms(self) -> Array:
        return self.sum_rows(lambda values, _: (values * values)[None, ...])[:, 0]


def take_rows(X: Array | SparseRows, indices: Array) -> Array | SparseRows:
    """The rows at `indices`, in the format of `X`."""
    return X.take(indices) if isinstance(X, SparseRows) else get_namespace(X).take(X, indices, axis=0)


def as_dense(X: Array | SparseRows) -> Array:
    return convert_like(X.to_scipy().toarray(), X.values) if isinstance(X, SparseRows) else X


def get_stored_values(X: Array | SparseRows) -> Array:
    return X.values if isinstance(X, SparseRows) else X


def items_per_row(X: Array | SparseRows) -> int:
    return 1 + X.values.shape[0] // X.shape[0] if isinstance(X, SparseRows) else X.shape[1]


def _arange_like(stop: int, reference: Array) -> Array:
    return get_namespace(reference).arange(stop, device=compat.device(reference))


def _repeat(per_row: Array, starts: Array) -> Array:
    if isinstance(starts, np.ndarray):
        return np.repeat(per_row, np.diff(starts))
    xp = get_namespace(starts)  # CuPy cannot repeat by a device array
    return xp.take(per_row, xp.searchsorted(starts, _arange_like(int(starts[-1]), starts), side="right") - 1)
