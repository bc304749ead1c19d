"""The centers, laid out for the kernels that sum direct differences."""

from typing import NamedTuple

import cupy
import numpy as np

from gpukmeans.arrays import Array
from gpukmeans.kernels.cuda.launch import ceil_div, launch, next_power_of_two
from gpukmeans.kernels.cuda.programs.register_tile import GRID_M, GRID_N, pack_panels_kernel

THREAD_ROWS = 8
MAX_THREAD_COLUMNS = {4: 8, 8: 4}  # by itemsize: the sums fill 64 registers
UNROLL = 4
MAX_REGISTERS = 255  # left to itself, ptxas spills to fit a third program
PACK_FEATURES = 8


class Panels(NamedTuple):
    values: Array  # (panels, n_features, centers per panel)
    options: dict[str, int]  # the constants and launch options of a kernel that reads them


def pack_panels(centers: Array, dtype: np.dtype) -> Panels:
    """`dtype` is that of the sums."""
    n_centers, n_features = centers.shape
    thread_columns = next_power_of_two(
        ceil_div(n_centers, GRID_N.value), 1, MAX_THREAD_COLUMNS[dtype.itemsize]
    )
    panel_size = thread_columns * GRID_N.value
    values = cupy.empty((ceil_div(n_centers, panel_size), n_features, panel_size), dtype)
    program_count = len(values) * ceil_div(n_features, PACK_FEATURES)
    launch(
        pack_panels_kernel, program_count, centers, values, n_centers,
        N_FEATURES=n_features, BLOCK_N=panel_size, BLOCK_K=PACK_FEATURES,
    )  # fmt: skip
    tiling = {"THREAD_M": THREAD_ROWS, "THREAD_N": thread_columns, "UNROLL": UNROLL}
    return Panels(values, {"N_FEATURES": n_features, "max_registers": MAX_REGISTERS, **tiling})


def count_row_blocks(n_rows: int) -> int:
    return ceil_div(n_rows, THREAD_ROWS * GRID_M.value)
