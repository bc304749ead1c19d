"""Distances from a few rows to every center on the CPU, without packing the centers."""

import functools
from typing import Any

import numpy as np

from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.cpu.simd.exact import compute_exact_distance, compute_fast_distance
from gpukmeans.kernels.cpu.simd.jit import LANES, as_contiguous, helper, kernel
from gpukmeans.kernels.cpu.simd.memory import load, load_partial, pointer
from gpukmeans.kernels.cpu.simd.vector import fma, lane_sum, splat

TILE_POINTS = 4  # centers that share each load of a row


def compute_squared_distances(X: np.ndarray, centers: np.ndarray, backend: Backend) -> np.ndarray:
    """(rows, k) float64 sums of squared differences, added in any order in the dtype of `centers`."""
    (k, n_features), table = centers.shape, np.empty((len(X), len(centers)))
    arrays = as_contiguous(X, centers.dtype), as_contiguous(centers), table
    cycles = len(X) * (4 + n_features * centers.itemsize / 64)
    fill_table = _make_table_kernel(centers.dtype == np.float32)
    backend.map_spans(fill_table, k, cycles, *arrays, multiple=TILE_POINTS)
    return table


def find_nearest(
    X: np.ndarray, centers: np.ndarray, n: int, backend: Backend
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's n nearest centers and their exact squared distances. The lowest index wins a tie."""
    X, table = as_contiguous(X, centers.dtype), compute_squared_distances(X, centers, backend)
    relative_error = 4 * (X.shape[1] + 4) * float(np.finfo(centers.dtype).eps)
    thresholds = np.partition(table, n - 1)[:, n - 1 : n] * (1 + relative_error) + np.finfo(np.float64).tiny
    rows, candidates = np.divmod(np.flatnonzero(table <= thresholds), len(centers))
    exact = np.empty(len(rows))
    _recheck_pairs(X, centers, rows, candidates, exact)
    order = np.lexsort((exact, rows))
    selected = order[rows.searchsorted(np.arange(len(X)))[:, None] + np.arange(n)]
    return candidates[selected].astype(np.int32), exact[selected]


@kernel
def _recheck_pairs(
    X: np.ndarray, centers: np.ndarray, rows: np.ndarray, candidates: np.ndarray, exact: np.ndarray
) -> None:
    n_features = X.shape[1]
    for i in range(len(rows)):
        row, center = pointer(X, rows[i] * n_features), pointer(centers, candidates[i] * n_features)
        exact[i] = compute_exact_distance(row, center, n_features)


@helper
def _add_square(total: Any, a: Any, b: Any) -> Any:
    difference = a - b
    return fma(difference, difference, total)


@functools.cache
def _make_table_kernel(is_float32: bool) -> Any:
    dtype: Any = np.float32 if is_float32 else np.float64
    lanes, info = LANES if is_float32 else LANES // 2, np.finfo(dtype)
    min_safe, max_safe = float(info.tiny / info.eps), float(info.max)

    @kernel
    def fill_table(start: int, stop: int, X: np.ndarray, centers: np.ndarray, table: np.ndarray) -> None:
        (k, n_features), last = centers.shape, stop - 1
        tail_start, tail_count = n_features - n_features % lanes, n_features % lanes
        for j in range(start, stop, TILE_POINTS):
            p, q = pointer(centers, j * n_features), pointer(centers, min(j + 1, last) * n_features)
            r = pointer(centers, min(j + 2, last) * n_features)
            s = pointer(centers, min(j + 3, last) * n_features)
            for i in range(len(X)):
                row, out = pointer(X, i * n_features), pointer(table, i * k)
                a = b = c = d = splat(0, dtype, lanes)
                for t in range(0, tail_start, lanes):
                    x = load(row, t, lanes)
                    a, b = _add_square(a, x, load(p, t, lanes)), _add_square(b, x, load(q, t, lanes))
                    c, d = _add_square(c, x, load(r, t, lanes)), _add_square(d, x, load(s, t, lanes))
                if tail_count:
                    x = load_partial(row, tail_start, tail_count, lanes)
                    a = _add_square(a, x, load_partial(p, tail_start, tail_count, lanes))
                    b = _add_square(b, x, load_partial(q, tail_start, tail_count, lanes))
                    c = _add_square(c, x, load_partial(r, tail_start, tail_count, lanes))
                    d = _add_square(d, x, load_partial(s, tail_start, tail_count, lanes))
                out[j], out[min(j + 1, last)] = lane_sum(a), lane_sum(b)
                out[min(j + 2, last)], out[min(j + 3, last)] = lane_sum(c), lane_sum(d)
        for i in range(len(X)):
            row, out = pointer(X, i * n_features), pointer(table, i * k)
            for j in range(start, stop):
                if not min_safe <= out[j] <= max_safe:  # overflow or underflow
                    out[j] = compute_fast_distance(row, pointer(centers, j * n_features), n_features)

    return fill_table
