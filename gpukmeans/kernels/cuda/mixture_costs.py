"""The costs of rows in a set of Gaussians, one bounded chunk of rows at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import cupy
import numpy as np

from gpukmeans.arrays import Array, slice_rows
from gpukmeans.kernels.cuda.launch import ceil_div, launch, next_power_of_two
from gpukmeans.kernels.cuda.programs import mixture_costs as programs
from gpukmeans.kernels.portable.mixture import Gaussians, whiten_tied_means

GRANULE: int = programs.GRANULE.value
MAX_CHUNK_BYTES = 1 << 28  # of a chunk's costs and converted rows


class DiagonalTile(NamedTuple):
    components: int
    items: int  # components times rows
    warps: int


class MatrixTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# By the item size of the arithmetic.
DIAGONAL_TILES = {4: DiagonalTile(16, 8192, 4), 8: DiagonalTile(16, 4096, 4)}
MATRIX_TILES = {4: MatrixTile(128, 64, 32, 8, 2), 8: MatrixTile(128, 32, 16, 4, 2)}
COMPONENTS_PER_PROGRAM = 8  # for full covariances


def get_max_chunk_rows(n_components: int, n_features: int, dtype: np.dtype) -> int:
    return max(1, MAX_CHUNK_BYTES // ((n_components + n_features) * dtype.itemsize * GRANULE)) * GRANULE


class CostTable:
    """`values[j, i]` is the cost of row i of the current chunk in component j."""

    def __init__(self, gaussians: Gaussians, chunk_rows: int) -> None:
        self.n_components, self.n_features = gaussians.means.shape
        self.dtype, self.granule_count = np.dtype(gaussians.dtype), ceil_div(chunk_rows, GRANULE)
        self.capacity = self.granule_count * GRANULE
        means, scales, self._origin, self._packed = gaussians.means, gaussians.precisions_cholesky, None, None
        self._is_diagonal = scales.ndim == 2
        if not self._is_diagonal:
            is_tied = len(scales) < self.n_components
            self._pack_factors(self.convert(scales), is_tied)
            if is_tied and (whitened := whiten_tied_means(gaussians)):
                self._origin, means = self.convert(whitened[0]), whitened[1]
                self._is_diagonal, scales = True, np.ones((self.n_components, 1))
        self._means, self._offsets = self.convert(means), self.convert(gaussians.offsets)
        if self._is_diagonal:
            self._scales = self.convert(scales)
            self._columns = cupy.empty((self.n_features, self.capacity), self.dtype)
        self.values = cupy.empty((self.n_components, self.capacity), self.dtype)

    def convert(self, values: Array) -> Array:
        """Host or device `values` on the device, C-ordered, in the type of the arithmetic."""
        return cupy.asarray(values, dtype=self.dtype, order="C")

    def iterate_chunks(self, X: Array, convert_rows: bool = False) -> Iterator[tuple[slice, Array]]:
        """Fill `values` for each chunk, and yield its slice and its rows.

        Tensor cores need rows in the type of the arithmetic, which `convert_rows` guarantees.
        """
        needs_conversion = X.dtype != self.dtype and (convert_rows or self._packed is not None)
        for part in slice_rows(len(X), 1, self.capacity):
            rows = self.convert(X[part]) if needs_conversion else X[part]
            if self._is_diagonal:
                self._fill_columns(rows)
                self._compute_diagonal_costs(len(rows))
            else:
                self._compute_full_costs(rows)
            yield part, rows

    def count_row_blocks(self, row_count: int, block_size: int) -> int:
        """Whole granules are computed, so that later kernels read no uninitialized costs."""
        return ceil_div(row_count, GRANULE) * GRANULE // block_size

    def _pack_factors(self, factors: Array, is_tied: bool) -> None:
        tile = MATRIX_TILES[self.dtype.itemsize]
        columns = next_power_of_two(self.n_features, 16, tile.columns)
        padded, matrix_count = ceil_div(self.n_features, columns) * columns, 8 // self.dtype.itemsize
        self._packed = packed = cupy.empty((len(factors), matrix_count, padded, padded), self.dtype)
        self._factor_stride = 0 if is_tied else matrix_count
        shape = {"N_FEATURES": self.n_features, "PADDED": padded}
        launch(
            programs.pack_factors_kernel, len(factors) * padded**2 // 256, factors, packed, **shape, BLOCK=256
        )
        self._matrix_options = shape | {
            "BLOCK_M": tile.rows,
            "BLOCK_N": columns,
            "BLOCK_D": min(columns, tile.depth),
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            "max_registers": 255,  # ptxas would spill to reach a higher occupancy
        }

    def _fill_columns(self, rows: Array) -> None:
        output = self._columns, len(rows), self.granule_count
        if self._origin is None:
            block_d = next_power_of_two(self.n_features, 4, 32)
            block_m = 2048 // block_d
            launch(
                programs.transpose_rows_kernel,
                self.count_row_blocks(len(rows), block_m),
                *(rows, *output),
                N_FEATURES=self.n_features,
                BLOCK_M=block_m,
                BLOCK_D=block_d,
            )
        else:
            launch(
                programs.whiten_rows_kernel,
                self.count_row_blocks(len(rows), self._matrix_options["BLOCK_M"]),
                *(rows, self._origin, self._packed, *output),
                **self._matrix_options,
            )

    def _compute_diagonal_costs(self, row_count: int) -> None:
        tile = DIAGONAL_TILES[self.dtype.itemsize]
        block_k = min(tile.components, 1 << self.n_components.bit_length() - 1)
        block_m = min(tile.items // block_k, GRANULE)
        launch(
            programs.compute_diagonal_costs_kernel,
            self.count_row_blocks(row_count, block_m) * ceil_div(self.n_components, block_k),
            *(self._columns, self._means, self._scales, self._offsets, self.values),
            *(self.n_components, self.granule_count),
            N_FEATURES=self.n_features,
            SPHERICAL=self._scales.shape[1] == 1,
            BLOCK_K=block_k,
            BLOCK_M=block_m,
            num_warps=tile.warps,
        )

    def _compute_full_costs(self, rows: Array) -> None:
        row_blocks = self.count_row_blocks(len(rows), self._matrix_options["BLOCK_M"])
        launch(
            programs.compute_full_costs_kernel,
            row_blocks * ceil_div(self.n_components, COMPONENTS_PER_PROGRAM),
            *(rows, self._means, self._packed, self._offsets, self.values),
            *(len(rows), self.n_components, self.granule_count, self._factor_stride),
            BLOCK_K=COMPONENTS_PER_PROGRAM,
            **self._matrix_options,
        )
