"""The compiled pass that computes the rows' responsibilities and accumulates their moments.

Rows are transposed into panels, with one row in each lane. The responsibilities of a chunk of panels stay in
the cache until every component has added its moments.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.kernels.cpu.simd.exp_log import exp2, log
from gpukmeans.kernels.cpu.simd.jit import CACHE_LINE, helper, kernel
from gpukmeans.kernels.cpu.simd.memory import (
    Pointer,
    gather,
    load,
    load_partial,
    pointer,
    prefetch,
    stack_alloc,
    store,
)
from gpukmeans.kernels.cpu.simd.moments import (
    GROUP,
    MixtureScratch,
    MomentAccumulator,
    add_moments,
    get_panel_rows,
    panel_size,
    vector_size,
)
from gpukmeans.kernels.cpu.simd.tile import add_product, add_squared_difference, make_tile
from gpukmeans.kernels.cpu.simd.vector import (
    convert,
    fma,
    lane_sum,
    maximum,
    minimum,
    splat,
    transpose,
    where,
)

SPHERICAL, DIAGONAL, FULL, TIED = range(4)
# The modes of `process_rows`: the fields of `RowOutputs`, in order, and then the moments.
LABELS, RESPONSIBILITIES, FREE_ENERGIES, MOMENTS = range(4)
MAX_PANEL_ROWS = 64


class Components(NamedTuple):
    """`Gaussians` in the dtype of the arithmetic, padded to whole groups."""

    k: int
    covariance_type: int
    means: np.ndarray  # (k, n_features); if TIED, whitened about `origin`
    origin: np.ndarray
    precisions_cholesky: np.ndarray  # a triangle is packed by groups of columns, padded to equal length
    offsets: np.ndarray
    inverse_temperature: float
    exponent_scale: float  # inverse_temperature * log2(e)
    min_exponent: float  # a responsibility below 2**this of its row's largest becomes 0
    max_cost: float


class RowOutputs(NamedTuple):
    """Per-row results. Only the one that the mode selects has rows."""

    labels: np.ndarray  # int32 (rows,)
    responsibilities: np.ndarray  # (rows, k)
    free_energies: np.ndarray  # (rows,)


_whitening_tile = make_tile(add_product, get_panel_rows, GROUP)
_distance_tile = make_tile(add_squared_difference, get_panel_rows, GROUP)


@kernel
def process_rows(
    start: int,
    stop: int,
    mode: int,
    X: np.ndarray,
    weights: np.ndarray,
    is_weighted: bool,
    model: Components,
    scratch: MixtureScratch,
    outputs: RowOutputs,
    moments: MomentAccumulator,
) -> float:
    """Write the result that `mode` selects for rows start:stop. Returns their weighted free energy.

    Unless `is_weighted`, `weights` is a panel of ones.
    """
    buffer, n_features = pointer(scratch.columns, 0), X.shape[1]
    size, chunk_rows, free_energy = panel_size(buffer), scratch.factors.size, 0.0
    keeps_columns = moments.max_sparse_fraction < 1  # only the dense path of `add_moments` reads them
    for first in range(start, stop, chunk_rows):
        row_count = min(chunk_rows, stop - first)
        for offset in range(0, row_count, size):
            row, count = first + offset, min(size, row_count - offset)
            columns = pointer(buffer, offset * scratch.columns.shape[1] if keeps_columns else 0)
            costs = pointer(scratch.responsibilities, offset * scratch.responsibilities.shape[1])
            _transpose_rows(X, row, count, columns)
            if model.covariance_type == SPHERICAL:
                _compute_spherical_costs(columns, n_features, model, costs)
            elif model.covariance_type == DIAGONAL:
                next_rows = pointer(X, (row + count) * n_features)
                _compute_diagonal_costs(columns, n_features, model, next_rows, costs)
            elif model.covariance_type == TIED:
                _compute_tied_costs(columns, n_features, model, pointer(scratch.differences, 0), costs)
            else:
                _compute_full_costs(columns, n_features, model, pointer(scratch.differences, 0), costs)
            smallest, labels = _find_min_costs(costs, model.k, model.max_cost)
            if mode == LABELS:
                _store_partial(convert(labels, np.int32), pointer(outputs.labels, row), count)
                continue
            total = _exponentiate_costs(costs, model.k, smallest, model.exponent_scale, model.min_exponent)
            # `costs` now holds responsibilities.
            log_total = convert(log(total), np.float64)
            free_energies = convert(smallest, np.float64) - log_total / model.inverse_temperature
            row_weights = load_partial(weights, row * is_weighted, count, size)
            free_energy += lane_sum(free_energies * row_weights)
            store(scratch.factors, offset, convert(row_weights, buffer) / total)
            if mode == FREE_ENERGIES:
                _store_partial(convert(free_energies, buffer), pointer(outputs.free_energies, row), count)
            if mode == RESPONSIBILITIES:
                factors = pointer(scratch.factors, offset)
                out = pointer(outputs.responsibilities, row * model.k)
                for i in range(count):
                    for j in range(model.k):
                        out[i * model.k + j] = costs[j * size + i] * factors[i]
        for j in range(0, len(moments.sizes) if mode == MOMENTS else 0, GROUP):
            add_moments(X, first, row_count, j, scratch, moments)
    return free_energy


@helper
def _store_partial(vector: Any, out: Pointer, count: int) -> None:
    values = stack_alloc(out, MAX_PANEL_ROWS)
    store(values, 0, vector)
    for i in range(count):
        out[i] = values[i]


@helper
def _transpose_rows(X: np.ndarray, row: int, count: int, columns: Pointer) -> None:
    """Lanes past `count` repeat the last row."""
    size, lanes, n_features = panel_size(columns), vector_size(columns), X.shape[1]
    row_offsets = stack_alloc(np.int64, MAX_PANEL_ROWS)
    for i in range(size):
        row_offsets[i] = (row + min(i, count - 1)) * n_features
    for i in range(0, size, lanes):
        for t in range(0, n_features - 3, 4):
            for ahead in range(0, 4 * lanes, CACHE_LINE // X.itemsize):
                prefetch(X, row_offsets[i] + (n_features + t) * lanes + ahead)
            block = transpose(
                gather(pointer(X, t), pointer(row_offsets, i), lanes, 4),
                gather(pointer(X, t), pointer(row_offsets, i + 1), lanes, 4),
                gather(pointer(X, t), pointer(row_offsets, i + 2), lanes, 4),
                gather(pointer(X, t), pointer(row_offsets, i + 3), lanes, 4),
            )
            for r in range(4):
                store(columns, (t + r) * size + i, convert(block[r], columns))
        for t in range(n_features & ~3, n_features):
            column = gather(pointer(X, t), pointer(row_offsets, i), lanes, 1)
            store(columns, t * size + i, convert(column, columns))


@helper
def _compute_spherical_costs(columns: Pointer, n_features: int, model: Components, costs: Pointer) -> None:
    size, scales = panel_size(columns), pointer(model.precisions_cholesky, 0)
    offsets = pointer(model.offsets, 0)
    for j in range(0, model.k, GROUP):
        group = _distance_tile(columns, model.means, j, n_features)
        for r in range(GROUP):
            store(costs, (j + r) * size, fma(group[r] * scales[j + r], scales[j + r], offsets[j + r]))


@helper
def _compute_diagonal_costs(
    columns: Pointer, n_features: int, model: Components, next_rows: Pointer, costs: Pointer
) -> None:
    """Two components at a time, so that eight sums are in flight. Prefetches `next_rows` meanwhile."""
    size, offsets = panel_size(columns), pointer(model.offsets, 0)
    prefetch_stride = min(size // 4, 2 * size // model.k + 1)
    for j in range(0, model.k, 2):
        means = pointer(model.means, j * n_features)
        scales = pointer(model.precisions_cholesky, j * n_features)
        first = second = splat(0, columns, size)
        for t in range(n_features):
            prefetch(next_rows, (j // 2 * n_features + t) * prefetch_stride)
            x = load(columns, t * size, size)
            a, b = (x - means[t]) * scales[t], (x - means[n_features + t]) * scales[n_features + t]
            first, second = fma(a, a, first), fma(b, b, second)
        store(costs, j * size, first + offsets[j])
        store(costs, (j + 1) * size, second + offsets[j + 1])


@helper
def _compute_full_costs(
    columns: Pointer, n_features: int, model: Components, differences: Pointer, costs: Pointer
) -> None:
    size, offsets = panel_size(columns), pointer(model.offsets, 0)
    stride = model.precisions_cholesky.shape[1] if len(model.precisions_cholesky) > 1 else 0
    for j in range(model.k):
        mean, factor = pointer(model.means, j * n_features), pointer(model.precisions_cholesky, j * stride)
        for t in range(n_features):
            store(differences, t * size, load(columns, t * size, size) - mean[t])
        cost = splat(0, columns, size)
        for t in range(0, n_features, GROUP):
            length = min(t + GROUP, n_features)
            a, b, c, d = _whitening_tile(differences, factor, 0, length)
            cost += fma(a, a, fma(b, b, fma(c, c, d * d)))
            factor = pointer(factor, GROUP * length)
        store(costs, j * size, cost + offsets[j])


@helper
def _compute_tied_costs(
    columns: Pointer, n_features: int, model: Components, whitened: Pointer, costs: Pointer
) -> None:
    """All components share one factor, so rows are whitened once: in place, last columns first."""
    size, origin, offsets = panel_size(columns), pointer(model.origin, 0), pointer(model.offsets, 0)
    for t in range(n_features):
        store(whitened, t * size, load(columns, t * size, size) - origin[t])
    for t in range((n_features - 1) // GROUP * GROUP, -1, -GROUP):
        factor = pointer(model.precisions_cholesky, t * (t + GROUP) // 2)
        group = _whitening_tile(whitened, factor, 0, min(t + GROUP, n_features))
        for r in range(GROUP):
            store(whitened, (t + r) * size, group[r])
    for j in range(0, model.k, GROUP):
        group = _distance_tile(whitened, model.means, j, n_features)
        for r in range(GROUP):
            store(costs, (j + r) * size, group[r] + offsets[j + r])


@helper
def _find_min_costs(costs: Pointer, k: int, max_cost: float) -> tuple[Any, Any]:
    """Each row's minimum cost and its index. A cost that overflowed becomes `max_cost`."""
    size = panel_size(costs)
    smallest, labels = splat(max_cost, costs, size), splat(0, costs, size)
    for j in range(k):
        cost = minimum(load(costs, j * size, size), max_cost)
        store(costs, j * size, cost)
        labels, smallest = where(cost < smallest, j, labels), minimum(cost, smallest)
    return smallest, labels


@helper
def _exponentiate_costs(
    costs: Pointer, k: int, smallest: Any, exponent_scale: float, min_exponent: float
) -> Any:
    """Replace costs by responsibilities that are scaled to a row maximum of 1, and return their sums."""
    size = panel_size(costs)
    total = splat(0, costs, size)
    for j in range(k):
        exponent = (smallest - load(costs, j * size, size)) * exponent_scale
        responsibility = where(exponent < min_exponent, 0, exp2(maximum(exponent, min_exponent)))
        store(costs, j * size, responsibility)
        total += responsibility
    for j in range(k, k + -k % GROUP):
        store(costs, j * size, splat(0, costs, size))
    return total
