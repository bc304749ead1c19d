"""L2 normalization of rows on the CPU."""

from dataclasses import replace

import numpy as np

from gpukmeans.arrays import Array
from gpukmeans.kernels.cpu.simd.exact import EXACT_LANES, compute_exact_distances
from gpukmeans.kernels.cpu.simd.jit import as_contiguous, as_readonly, helper, kernel
from gpukmeans.kernels.cpu.simd.memory import Pointer, load_partial, pointer, stack_alloc, store
from gpukmeans.kernels.cpu.simd.vector import mask_bits
from gpukmeans.kernels.csr import SparseRows
from gpukmeans.kernels.portable import normalize as portable
from gpukmeans.kernels.portable.normalize import MIN_SQUARED_NORM, PRESCALE_FACTOR, get_unit_tolerance


class NormalizeKernels(portable.NormalizeKernels):
    def normalize(self, X: Array, dtype: np.dtype) -> Array:
        """Dense rows are not copied if all of them have unit norm already."""
        (n_rows, n_features), tolerance = X.shape, get_unit_tolerance(dtype)
        if isinstance(X, SparseRows):
            values = np.empty(len(X.values), dtype)
            arrays = as_readonly(X.values), as_readonly(X.starts), tolerance, values
            self.backend.map_spans(_normalize_sparse, n_rows, 30 + 5 * len(values) / n_rows, *arrays)
            return replace(X, values=values)
        X = np.ascontiguousarray(X)
        arguments = n_rows, 10 + 2 * n_features, as_readonly(X), np.zeros(n_features), tolerance
        if X.dtype == dtype and not any(
            self.backend.map_spans(_normalize_dense, *arguments, True, np.empty(0, dtype))
        ):
            return X
        normalized = np.empty(X.size, dtype)
        self.backend.map_spans(_normalize_dense, *arguments, False, normalized)
        return normalized.reshape(X.shape)

    def find_zero_rows(self, X: Array) -> np.ndarray:
        if isinstance(X, SparseRows):
            return super().find_zero_rows(X)
        is_zero = np.empty(len(X), bool)
        self.backend.map_spans(_find_zero_rows, len(X), 10, as_contiguous(X), is_zero)
        return is_zero


@helper
def _sum_squares(row: Pointer, count: int, prescale: float) -> float:
    total = 0.0
    for t in range(count):
        value = row[t] * prescale
        total += value * value
    return total


@helper
def _get_scaling(row: Pointer, count: int, squares: float, tolerance: float) -> tuple[float, float]:
    """The factor that keeps a row's squares from underflowing, and the norm to divide by after it."""
    prescale = 1.0
    if squares < MIN_SQUARED_NORM:
        squares = _sum_squares(row, count, PRESCALE_FACTOR)
        prescale = PRESCALE_FACTOR if squares > 0 else 1.0
    return prescale, np.sqrt(squares) if 0 < squares < np.inf and abs(squares - 1) > tolerance else 1.0


@kernel
def _normalize_dense(
    start: int,
    stop: int,
    X: np.ndarray,
    origin: np.ndarray,
    tolerance: float,
    check_only: bool,
    normalized: np.ndarray,
) -> bool:
    """Write the normalized rows. With `check_only`, return whether any row's norm differs from 1 instead."""
    n_features, row_offsets = X.shape[1], stack_alloc(np.int64, EXACT_LANES)
    zeros = stack_alloc(np.int64, EXACT_LANES)
    squares = stack_alloc(np.float64, EXACT_LANES)
    for first in range(start, stop, EXACT_LANES):
        for r in range(EXACT_LANES):
            row_offsets[r], zeros[r] = min(first + r, stop - 1) * n_features, 0
        distances = compute_exact_distances(pointer(X, 0), row_offsets, pointer(origin, 0), zeros, n_features)
        store(squares, 0, distances)
        for r in range(min(EXACT_LANES, stop - first)):
            row, out = pointer(X, row_offsets[r]), pointer(normalized, row_offsets[r])
            prescale, norm = _get_scaling(row, n_features, squares[r], tolerance)
            if not check_only:
                for t in range(n_features):
                    out[t] = row[t] * prescale / norm
            elif not abs(squares[r] - 1) <= tolerance:
                return True
    return False


@kernel
def _normalize_sparse(
    start: int, stop: int, values: np.ndarray, starts: np.ndarray, tolerance: float, normalized: np.ndarray
) -> None:
    for i in range(start, stop):
        row, out = pointer(values, starts[i]), pointer(normalized, starts[i])
        count = starts[i + 1] - starts[i]
        prescale, norm = _get_scaling(row, count, _sum_squares(row, count, 1.0), tolerance)
        for t in range(count):
            out[t] = row[t] * prescale / norm


@kernel
def _find_zero_rows(start: int, stop: int, X: np.ndarray, is_zero: np.ndarray) -> None:
    n_features = X.shape[1]
    for i in range(start, stop):
        t = 0
        while t < n_features and not mask_bits(load_partial(X, i * n_features + t, n_features - t, 4) != 0):
            t += 4
        is_zero[i] = t >= n_features
