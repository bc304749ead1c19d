"""The buffers and launches of the tensor-core filter and its recheck, for one shape of centers."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpukmeans.arrays import Array
from gpukmeans.kernels.cuda.backend import CudaBackend
from gpukmeans.kernels.cuda.launch import bind, ceil_div
from gpukmeans.kernels.cuda.programs.bounds import pack_centers_kernel, select_moved_kernel
from gpukmeans.kernels.cuda.programs.filtering import STATE_SIZE, filter_kernel
from gpukmeans.kernels.cuda.programs.recheck import recheck_kernel
from gpukmeans.kernels.cuda.quantizer import Packed, Quantizer

MAX_RECHECK_PROGRAMS = 1024  # for each list: the host does not know their lengths
CENTER_TILE_SIZE = 512  # values that a program packs at once; small, because centers are few
SELECT_BLOCK_M = 64
BOUND_ARGUMENTS = (
    "upper_bounds_ptr",
    "lower_bounds_ptr",
    "rescan_ptr",
    "previous_ptr",
    "shifts_ptr",
    "moved_ptr",
)

type AssignFunction = Callable[[Array, Array, Array], None]  # rows, centers, and the labels to write


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    lanes: int  # 4 for each warp along a tile's columns
    num_warps: int
    num_stages: int
    max_registers: int | None = None


class Filter:
    def __init__(
        self,
        backend: CudaBackend,
        quantizer: Quantizer,
        max_rows: int,
        centers: Array,
        tiling: Tiling,
        keeps_bounds: bool = False,
        halt_flags: Array | None = None,
    ) -> None:
        """With `halt_flags`, the rows and `centers` hold one problem of equal size for each, end to end."""
        xp, self.tiling = backend.xp, tiling
        self._problem_count = 1 if halt_flags is None else len(halt_flags)
        k, multiple = (
            centers.shape[0] // self._problem_count,
            max(tiling.block_n, keeps_bounds * SELECT_BLOCK_M),
        )
        padded_count = multiple * ceil_div(k, multiple)
        packed = quantizer.allocate(padded_count * (self._problem_count + keeps_bounds))
        self.state = backend.zeros(STATE_SIZE.value, np.int32)
        self.evaluated_count = backend.zeros(1, np.int64) if keeps_bounds else None  # pairs, in all passes
        bounds = dict.fromkeys(BOUND_ARGUMENTS)
        if keeps_bounds:
            packed.codes.fill(0)  # a partial pass reads whole tiles
            bounds = {
                "upper_bounds_ptr": backend.zeros(max_rows, np.float32),  # to the row's own center, scaled
                "lower_bounds_ptr": backend.zeros(max_rows, np.float32),  # to every other center
                "rescan_ptr": xp.empty(max_rows, dtype=xp.int32),
                "previous_ptr": xp.zeros_like(centers),
                "shifts_ptr": xp.empty(padded_count, dtype=xp.float32),
                "moved_ptr": backend.zeros(padded_count, np.int32),
            }
        columns = min(quantizer.depth & -quantizer.depth, 256)
        center_block_m = min(max(4, CENTER_TILE_SIZE // columns), multiple)
        self._arguments = arguments = {
            "halt_ptr": backend.halt_flag,
            "problem_halt_ptr": backend.halt_flag if halt_flags is None else halt_flags,
            "center_codes_ptr": packed.codes,
            "center_half_norms_ptr": packed.half_norms,
            "center_errors_ptr": packed.errors,
            "n_centers": k,
            "padded_count": padded_count,
            "group_mask": 2 ** (2 * padded_count // tiling.block_n - 1).bit_length() - 1,
            "transform_ptr": quantizer.transform,
            "state_ptr": self.state,
            "ambiguous_ptr": xp.empty(max_rows, dtype=xp.int32),
            "candidates_ptr": xp.empty((max_rows, tiling.lanes), dtype=xp.int64),
            "max_rows": max_rows,
            "evaluated_ptr": self.evaluated_count,
            **bounds,
            **quantizer.tiling,
            "N_FEATURES": quantizer.n_features,
            "BLOCK_N": tiling.block_n,
            "LANES": tiling.lanes,
        }
        self._pack_centers = functools.partial(
            bind(pack_centers_kernel, arguments, BLOCK_M=center_block_m, BLOCK_D=columns),
            self._problem_count * padded_count // center_block_m,
        )
        self._select_moved = keeps_bounds and functools.partial(
            bind(select_moved_kernel, arguments, BLOCK_M=SELECT_BLOCK_M, num_warps=8),
            padded_count // SELECT_BLOCK_M,
        )
        self._recheck = bind(recheck_kernel, arguments, max_registers=128)

    def bind_rows(self, packed: Packed) -> AssignFunction:
        """With bounds, each call gets the labels of the last one, or zeros at first."""
        tiling = self.tiling
        run_filter = bind(
            filter_kernel,
            self._arguments,
            codes_ptr=packed.codes,
            half_norms_ptr=packed.half_norms,
            errors_ptr=packed.errors,
            BLOCK_M=tiling.block_m,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            max_registers=tiling.max_registers,
        )

        def assign(X: Array, centers: Array, labels: Array) -> None:
            n_rows = X.shape[0] // self._problem_count
            program_count = self._problem_count * ceil_div(n_rows, tiling.block_m)
            self._pack_centers(centers)
            if self._select_moved:
                self._select_moved()
            run_filter(program_count, labels, n_rows, 0)
            if self._select_moved:
                run_filter(program_count, labels, n_rows, 1)
            self._recheck(2 * min(MAX_RECHECK_PROGRAMS, ceil_div(X.shape[0], 32)), X, centers, labels, n_rows)

        return assign
