# mypy: ignore-errors
"""Manhattan distances: float64 absolute differences, added in column order."""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets, load_columns
from gpukmeans.kernels.cuda.programs.register_tile import (
    GRID_M,
    GRID_N,
    THREADS,
    add_offsets,
    get_panel_columns,
    get_tile_rows,
    sum_differences,
)

MAX_INT32 = tl.constexpr(2**31 - 1)


@triton.jit
def manhattan_table_kernel(
    x_ptr, panels_ptr, table_ptr, n_rows, n_centers,
    N_FEATURES: tl.constexpr, THREAD_M: tl.constexpr, THREAD_N: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    panel_count = tl.cdiv(n_centers, THREAD_N * GRID_N)
    rows, panel = get_tile_rows(tl.program_id(0) // panel_count, THREAD_M), tl.program_id(0) % panel_count
    columns = panel * (THREAD_N * GRID_N) + get_panel_columns(THREAD_N)
    sums = sum_differences(x_ptr, panels_ptr, rows, n_rows, panel, False, N_FEATURES, THREAD_N, UNROLL)
    mask = (rows < n_rows) & (columns < n_centers)
    tl.store(
        add_offsets(table_ptr, rows * n_centers + columns), sums.to(table_ptr.dtype.element_ty), mask=mask
    )


@triton.jit
def manhattan_assign_kernel(
    x_ptr, panels_ptr, labels_ptr, n_rows, panel_count,
    N_FEATURES: tl.constexpr, THREAD_M: tl.constexpr, THREAD_N: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """The padding of the last panel repeats the last center, so it loses every tie."""
    rows = get_tile_rows(tl.program_id(0), THREAD_M)
    minima = tl.full((THREADS, THREAD_M), float("inf"), tl.float64)
    labels = tl.zeros((THREADS, THREAD_M), tl.int32)
    for panel in range(panel_count):
        sums = sum_differences(x_ptr, panels_ptr, rows, n_rows, panel, False, N_FEATURES, THREAD_N, UNROLL)
        panel_minima, columns = find_minimum(sums, get_panel_columns(THREAD_N), 2)
        labels = tl.where(panel_minima < minima, panel * (THREAD_N * GRID_N) + columns, labels)
        minima = tl.where(panel_minima < minima, panel_minima, minima)
    shape: tl.constexpr = (GRID_M, GRID_N, THREAD_M)
    _, row_labels = find_minimum(tl.reshape(minima, shape), tl.reshape(labels, shape), 1)
    label_rows = tl.min(tl.reshape(rows, shape), axis=1)
    tl.store(labels_ptr + label_rows, row_labels, mask=label_rows < n_rows)


@triton.jit
def find_minimum(values, indices, AXIS: tl.constexpr):
    """The minima along AXIS, and the lowest of the `indices` at which each occurs."""
    minima = tl.min(values, axis=AXIS)
    return minima, tl.min(tl.where(values == tl.expand_dims(minima, AXIS), indices, MAX_INT32), axis=AXIS)


@triton.jit
def manhattan_distances_kernel(
    x_ptr, centers_ptr, labels_ptr, distances_ptr, n_rows, N_FEATURES: tl.constexpr, BLOCK_M: tl.constexpr
):
    rows = get_tile_offsets(tl.program_id(0), BLOCK_M)
    mask, labels = rows < n_rows, tl.zeros((BLOCK_M,), tl.int64)
    if labels_ptr is not None:
        labels = tl.load(labels_ptr + rows, mask=mask, other=0).to(tl.int64)
    sums = tl.zeros((BLOCK_M,), tl.float64)
    for first in tl.range(0, N_FEATURES, 4, loop_unroll_factor=2):
        features = first + tl.arange(0, 4)
        differences = load_columns(x_ptr + rows * N_FEATURES, mask, features, N_FEATURES)
        differences -= load_columns(centers_ptr + labels * N_FEATURES, mask, features, N_FEATURES)
        even, odd = tl.split(tl.reshape(tl.abs(differences), (BLOCK_M, 2, 2)))
        term0, term2 = tl.split(even)
        term1, term3 = tl.split(odd)
        sums = sums + term0 + term1 + term2 + term3
    tl.store(distances_ptr + rows, sums, mask=mask)


@triton.jit
def sum_gains_kernel(
    costs_ptr, closest_ptr, weights_ptr, partial_sums_ptr, n_rows, n_points,
    ROWS_PER_PROGRAM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Each program's sum, for each point, of the weighted amounts by which `costs` is below `closest`."""
    points, sums = tl.arange(0, BLOCK_N), tl.zeros((BLOCK_M, BLOCK_N), tl.float64)
    for first in range(0, ROWS_PER_PROGRAM, BLOCK_M):
        rows = (tl.program_id(0).to(tl.int64) * ROWS_PER_PROGRAM + first + tl.arange(0, BLOCK_M))[:, None]
        mask = (rows < n_rows) & (points < n_points)[None, :]
        costs = tl.load(costs_ptr + rows * n_points + points[None, :], mask=mask, other=0)
        gains = tl.maximum(tl.load(closest_ptr + rows, mask=rows < n_rows, other=0) - costs, 0.0)
        if weights_ptr is not None:
            gains *= tl.load(weights_ptr + rows, mask=rows < n_rows, other=0)
        sums += gains
    offsets = tl.program_id(0).to(tl.int64) * n_points + points
    tl.store(partial_sums_ptr + offsets, tl.sum(sums, axis=0), mask=points < n_points)
