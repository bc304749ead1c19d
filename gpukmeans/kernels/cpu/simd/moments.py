"""Accumulate the moments of a chunk of rows, weighted by their responsibilities.

A group of components takes the dense path, across the lanes of transposed panels, if many of its
responsibilities are nonzero. Otherwise it takes the sparse path, row by row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from gpukmeans.kernels.cpu.simd.jit import LANES, REGISTERS, helper
from gpukmeans.kernels.cpu.simd.memory import (
    Pointer,
    add_to,
    load,
    load_partial,
    pointer,
    store,
    trailing_zeros,
)
from gpukmeans.kernels.cpu.simd.tile import add_product, make_tile
from gpukmeans.kernels.cpu.simd.vector import convert, fma, lane_sum, mask_bits, splat, sqrt, where

GROUP = 4  # components, or columns of a triangular matrix, in a tile
TILE_ROWS = 8 if LANES == 16 else 4  # rows of a second-moment matrix in a tile


class MixtureScratch(NamedTuple):
    columns: np.ndarray  # (panels, padded n_features, panel rows) transposed rows
    responsibilities: np.ndarray  # (panels, padded k, panel rows), until multiplied by `factors`
    factors: np.ndarray  # (panels, panel rows) each row's weight over its sum of responsibilities
    differences: np.ndarray  # (chunk rows * padded n_features,)
    nonzero_offsets: np.ndarray  # int64 (chunk rows,) into X, for the sparse path
    nonzero_responsibilities: np.ndarray  # (chunk rows,)


class MomentAccumulator(NamedTuple):
    """`Moments` padded to whole groups and vectors. `squares` holds only the upper triangle."""

    origins: np.ndarray  # (k, padded n_features)
    max_sparse_fraction: float  # the fraction of nonzero responsibilities up to which the sparse path wins
    sizes: np.ndarray  # float64 (k,)
    sums: np.ndarray  # float64 (k, padded n_features)
    squares: np.ndarray  # float64 (k, padded n_features or 1, padded n_features)


def get_register_lanes(itemsize: int) -> int:
    return 4 * LANES // itemsize


def get_vector_lanes(itemsize: int) -> int:
    """The lanes of a vector along a row. A tile of such vectors fills at least eight registers."""
    return min(16, 2 * get_register_lanes(itemsize))


def get_panel_rows(itemsize: int) -> int:
    return REGISTERS // 8 * get_register_lanes(itemsize)


def _as_constant(get_count: Callable[[int], int]) -> Any:
    """An intrinsic that gives `get_count(itemsize)` of an array or pointer as a compile-time constant."""

    @intrinsic
    def constant(_: Any, source: Any) -> Any:
        value = get_count(source.dtype.bitwidth // 8)
        return types.literal(value)(source), lambda context, *_: context.get_constant(types.intp, value)

    return constant


_register_size = _as_constant(get_register_lanes)
vector_size, panel_size = _as_constant(get_vector_lanes), _as_constant(get_panel_rows)
_product_tile = make_tile(add_product, get_vector_lanes, TILE_ROWS, two_panels=True)


@helper
def add_moments(
    X: np.ndarray, first: int, row_count: int, j: int, scratch: MixtureScratch, moments: MomentAccumulator
) -> None:
    """Add the moments of components j : j + GROUP, over rows first : first + row_count."""
    columns, column_stride = pointer(scratch.columns, 0), scratch.columns.shape[1]
    padded_k = scratch.responsibilities.shape[1]
    size, n_features = panel_size(columns), X.shape[1]
    _, square_rows, stride = moments.squares.shape
    nonzero_count = splat(0, columns, size)
    for r in range(GROUP):
        weights = pointer(scratch.responsibilities, (j + r) * size)
        total_weight = splat(0, columns, size)
        for offset in range(0, row_count, size):
            weight = load(weights, offset * padded_k, size) * load(scratch.factors, offset, size)
            store(weights, offset * padded_k, weight)
            total_weight = total_weight + weight
            nonzero_count = where(weight > 0, nonzero_count + 1, nonzero_count)
        pointer(moments.sizes, j)[r] += lane_sum(total_weight)
    if lane_sum(nonzero_count) <= moments.max_sparse_fraction * GROUP * row_count:
        for r in range(GROUP):
            _add_sparse_moments(X, first, row_count, j + r, scratch, moments)
        return
    weights = pointer(scratch.responsibilities, j * size)
    origins = pointer(moments.origins, j * stride)
    sums = pointer(moments.sums, j * stride)
    squares = pointer(moments.squares, j * square_rows * stride)
    for t in range(n_features):
        group = _sum_panels(columns, column_stride, row_count, weights, padded_k, origins, stride, t, t)
        for r in range(GROUP):
            sums[r * stride + t] += lane_sum(group[r][0])
            squares[(r * square_rows + t * (square_rows > 1)) * stride + t] += lane_sum(group[r][1])
        for u in range(t + 1, min(n_features, square_rows)):
            group = _sum_panels(columns, column_stride, row_count, weights, padded_k, origins, stride, t, u)
            for r in range(GROUP):
                squares[(r * square_rows + t) * stride + u] += lane_sum(group[r][1])


@helper
def _sum_panels(
    columns: Pointer,
    column_stride: int,
    row_count: int,
    weights: Pointer,
    padded_k: int,
    origins: Pointer,
    stride: int,
    t: int,
    u: int,
) -> Any:
    """For each component of a group, partial sums of the first moment t and the second moment (t, u)."""
    size, lanes = panel_size(columns), _register_size(columns)
    a = b = c = d = splat(0, columns, lanes), splat(0, columns, lanes)
    for offset in range(0, row_count, size):
        for i in range(0, size, lanes):
            x = load(columns, offset * column_stride + t * size + i, lanes)
            y = load(columns, offset * column_stride + u * size + i, lanes)
            w = pointer(weights, offset * padded_k + i)
            a = _add_terms(a, load(w, 0, lanes), x - origins[t], y - origins[u])
            b = _add_terms(b, load(w, size, lanes), x - origins[stride + t], y - origins[stride + u])
            c = _add_terms(
                c, load(w, 2 * size, lanes), x - origins[2 * stride + t], y - origins[2 * stride + u]
            )
            d = _add_terms(
                d, load(w, 3 * size, lanes), x - origins[3 * stride + t], y - origins[3 * stride + u]
            )
    return a, b, c, d


@helper
def _add_terms(moments: tuple[Any, Any], weight: Any, x: Any, y: Any) -> tuple[Any, Any]:
    term = x * weight
    return moments[0] + term, fma(term, y, moments[1])


@helper
def _add_sparse_moments(
    X: np.ndarray, first: int, row_count: int, j: int, scratch: MixtureScratch, moments: MomentAccumulator
) -> None:
    """Add the moments of component j, from only the rows with a nonzero responsibility."""
    row_offsets, nonzero = pointer(scratch.nonzero_offsets, 0), pointer(scratch.nonzero_responsibilities, 0)
    count = 0
    size, lanes = panel_size(nonzero), vector_size(nonzero)
    _, square_rows, stride = moments.squares.shape
    for offset in range(0, row_count, size):
        weights = pointer(scratch.responsibilities, offset * scratch.responsibilities.shape[1] + j * size)
        bits = mask_bits(load(weights, 0, size) > 0)
        while bits:
            i = trailing_zeros(bits)
            bits &= bits - 1
            row_offsets[count], nonzero[count] = (first + offset + i) * X.shape[1], weights[i]
            count += 1
    if count == 0:
        return
    origin = pointer(moments.origins, j * stride)
    sums = pointer(moments.sums, j * stride)
    squares = pointer(moments.squares, j * square_rows * stride)
    if square_rows > 1:
        panels = pointer(scratch.differences, 0)
        _add_cross_moments(X, row_offsets, nonzero, count, origin, panels, sums, squares, stride)
        return
    long_vector_end = stride - stride % size
    for t in range(0, long_vector_end, size):
        _add_diagonal_moments(X, row_offsets, nonzero, count, origin, sums, squares, t, size)
    for t in range(long_vector_end, stride, lanes):
        _add_diagonal_moments(X, row_offsets, nonzero, count, origin, sums, squares, t, lanes)


@helper
def _load_differences(X: np.ndarray, offset: int, origin: Any, lanes: int) -> Any:
    """`lanes` elements of X from `offset` on, minus `origin`. Lanes past the row's end go to padding."""
    remaining = X.size - offset
    values = load(X, offset, lanes) if lanes <= remaining else load_partial(X, offset, remaining, lanes)
    return convert(values, origin) - load(origin, 0, lanes)


@helper
def _add_diagonal_moments(
    X: np.ndarray,
    row_offsets: Pointer,
    weights: Pointer,
    count: int,
    origin: Pointer,
    sums: Pointer,
    squares: Pointer,
    t: int,
    lanes: int,
) -> None:
    """Add the moments of columns t : t + lanes."""
    moments = splat(0, origin, lanes), splat(0, origin, lanes)
    for i in range(count):
        differences = _load_differences(X, row_offsets[i] + t, pointer(origin, t), lanes)
        moments = _add_terms(moments, weights[i], differences, differences)
    add_to(sums, t, convert(moments[0], np.float64))
    add_to(squares, t, convert(moments[1], np.float64))


@helper
def _add_cross_moments(
    X: np.ndarray,
    row_offsets: Pointer,
    weights: Pointer,
    count: int,
    origin: Pointer,
    panels: Pointer,
    sums: Pointer,
    squares: Pointer,
    stride: int,
) -> None:
    """Rows are scaled by the square root of their responsibility, so that `squares` is a Gram matrix."""
    lanes, n_features = vector_size(origin), X.shape[1]
    for i in range(0, count, lanes):
        store(weights, i, sqrt(load(weights, i, lanes)))
    for t in range(0, n_features, lanes):
        total, panel = splat(0, origin, lanes), pointer(panels, t * count)
        for i in range(count):
            scaled = _load_differences(X, row_offsets[i] + t, pointer(origin, t), lanes) * weights[i]
            store(panel, i * lanes, scaled)
            total += scaled * weights[i]
        add_to(sums, t, convert(total, np.float64))
        for u in range(0, min(t + lanes, n_features), TILE_ROWS):
            tile = _product_tile(panel, pointer(panels, (u - u % lanes) * count), u % lanes, count)
            for r in range(TILE_ROWS):
                add_to(squares, (u + r) * stride + t, convert(tile[r], np.float64))
