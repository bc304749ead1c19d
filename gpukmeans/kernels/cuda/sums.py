"""Exact sums by cluster through integer atomics, the centers they give, and the test that halts a fit."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.kernels.cuda.backend import CudaBackend
from gpukmeans.kernels.cuda.launch import Launcher, ceil_div, launch, next_power_of_two
from gpukmeans.kernels.cuda.programs.sums import (
    extent_kernel,
    fold_kernel,
    log_update_kernel,
    move_kernel,
    update_kernel,
)
from gpukmeans.kernels.cuda.self_test import count_copies
from gpukmeans.kernels.fixed_point import ClusterSums, FixedPointFormat, MagnitudeRange, SumFormats
from gpukmeans.kernels.portable import sums as portable
from gpukmeans.kernels.portable.sums import HaltRule, Update, UpdateSummary

MOVE_TILE_SIZE = 512  # values that a program handles at once
EXTENT_BLOCK, MAX_EXTENT_PROGRAMS = 2048, 1024
# Atomics on one address are serialized, so many rows add into several copies of a small sum.
COPY_COUNT, MAX_COPIED_CELLS = 32, 1 << 14
FOLD_BLOCK, UPDATE_TILE_SIZE, LOG_BLOCK = 32, 256, 1024


class SumKernels(portable.SumKernels):
    backend: CudaBackend
    obeys_halt_flag = True
    min_copied_rows = 1 << 16

    def __init__(self, backend: CudaBackend) -> None:
        super().__init__(backend)
        self._units: dict[FixedPointFormat, Array] = {}
        self._mover: tuple[ClusterSums | None, int, Any] = None, 0, None
        self._updaters: dict[tuple[SumFormats, int], Launcher] = {}

    def compute_range(self, X: Array) -> MagnitudeRange:
        count = math.prod(X.shape)
        program_count = max(1, min(MAX_EXTENT_PROGRAMS, ceil_div(count, EXTENT_BLOCK)))
        bits = self.xp.empty((program_count, 2), dtype=self.xp.int64)
        launch(extent_kernel, program_count, X, bits, count, BLOCK=EXTENT_BLOCK, num_warps=8)
        largest, smallest = to_numpy(bits).T
        return MagnitudeRange(float(largest.max().view(np.float64)), float(smallest.min().view(np.float64)))

    def move_rows(
        self, sums: ClusterSums, X: Array, weights: Array | None, old: Array | None, new: Array
    ) -> Array:
        counted = self.xp.full(X.shape[0], -1, dtype=self.xp.int32) if old is None else old
        if self._mover[0] is not sums or self._mover[1] != X.shape[0]:
            self._mover = sums, X.shape[0], self._make_mover(sums, *X.shape)
        self._mover[2](X, weights, counted, new)
        return counted

    def update(self, sums: ClusterSums, centers: Array, origin: Array) -> Update:
        xp, (k, n_features) = self.xp, centers.shape
        new, statistics = xp.empty((k, n_features), dtype=centers.dtype), xp.empty((3, k), dtype=xp.float64)
        columns = next_power_of_two(n_features, 2, UPDATE_TILE_SIZE)
        block_m = UPDATE_TILE_SIZE // columns
        if (updater := self._updaters.get((sums.formats, n_features))) is None:
            updater = self._updaters[sums.formats, n_features] = Launcher(
                update_kernel,
                N_FEATURES=n_features,
                BLOCK_M=block_m,
                BLOCK_D=columns,
                **self._describe(sums.formats),
            )
        updater(ceil_div(k, block_m), sums.values, sums.weights, centers, origin, new, statistics, k)
        return Update(new, statistics[0], statistics[1], statistics[2])

    def compute_mean(self, sums: ClusterSums) -> tuple[Array, Array]:
        merged = ClusterSums(
            sums.formats, *(limbs.sum(axis=0, keepdims=True) for limbs in (sums.values, sums.weights))
        )
        zeros = self.backend.zeros((1, sums.values.shape[2]))
        return self.update(merged, zeros, zeros)[:2]

    def count_labels(self, labels: Array, k: int) -> np.ndarray:
        return to_numpy(self.xp.bincount(labels, minlength=k))

    def open_log(self, k: int, capacity: int, rule: HaltRule) -> portable.UpdateLog:
        return UpdateLog(self.backend, k, capacity, rule)

    @staticmethod
    def run_self_test(kernels: portable.SumKernels, X: Array, centers: Array) -> dict[str, Array]:
        """On the device the rows are repeated, so that many programs race for each sum."""
        backend, (k, n_features), value_range, n_rows = (
            kernels.backend,
            centers.shape,
            kernels.compute_range(X),
            X.shape[0],
        )
        copy_count = count_copies(X) if isinstance(kernels, SumKernels) else 1
        sums = kernels.allocate_sums(
            k, n_features, SumFormats(FixedPointFormat.from_range(value_range, 53, 1 << 20))
        )
        rows, counted = backend.xp.tile(X, (copy_count, 1)), None
        for run_length in 1, 2:
            labels = backend.asarray(np.tile(np.arange(n_rows) // run_length % k, copy_count), np.int32)
            vars(kernels).update(min_copied_rows=0 if run_length == 1 else math.inf, _mover=(None, 0, None))
            counted = kernels.move_rows(sums, rows, None, counted, labels)
        limbs = [np.divmod(to_numpy(limbs), copy_count) for limbs in (sums.values, sums.weights)]
        sums = ClusterSums(sums.formats, *(backend.asarray(quotient) for quotient, _ in limbs))
        means = kernels.update(sums, centers, backend.zeros((1, n_features))).centers
        return {
            "extents": np.array(value_range),
            "sums": np.array(limbs[0]),
            "sizes": np.array(limbs[1]),
            "means": means,
        }

    def _make_mover(self, sums: ClusterSums, n_rows: int, n_features: int) -> Callable[..., None]:
        value_count, size = sums.values.size, sums.values.size + sums.weights.size
        is_copied = size <= MAX_COPIED_CELLS and n_rows >= self.min_copied_rows
        copies = self.backend.zeros(COPY_COUNT * size, np.int64) if is_copied else None
        block_m = next_power_of_two(32 * MOVE_TILE_SIZE // n_features, 32, 1024)
        columns = next_power_of_two(n_features, 1, 128)
        move = Launcher(
            move_kernel,
            halt_ptr=self.backend.halt_flag,
            moved_ptr=self.xp.empty(n_rows, dtype=self.xp.int16),
            value_sums_ptr=sums.values if copies is None else copies,
            weight_sums_ptr=sums.weights if copies is None else copies[value_count:],
            n_rows=n_rows,
            copy_count=COPY_COUNT if is_copied else 1,
            copy_stride=size,
            N_FEATURES=n_features,
            BLOCK_M=block_m,
            BATCH=min(MOVE_TILE_SIZE // columns, 128),
            BLOCK_D=columns,
            max_registers=128,  # left to itself, ptxas spills to stay within 72
            **self._describe(sums.formats),
        )
        fold = is_copied and Launcher(
            fold_kernel,
            copies_ptr=copies,
            value_sums_ptr=sums.values,
            weight_sums_ptr=sums.weights,
            value_count=value_count,
            size=size,
            COPIES=COPY_COUNT,
            BLOCK=FOLD_BLOCK,
        )

        def move_and_fold(*arrays: Array) -> None:
            move(ceil_div(n_rows, block_m), *arrays)
            if fold:
                fold(ceil_div(size, FOLD_BLOCK))

        return move_and_fold

    def _describe(self, formats: SumFormats) -> dict[str, Any]:
        """The kernel arguments for `formats`. On the device, each unit is followed by its inverse."""
        for grid in formats:
            if grid not in self._units:
                self._units[grid] = self.backend.asarray(np.array([(unit, 1 / unit) for unit in grid.units]))
        return {
            "value_units_ptr": self._units[formats.values],
            "weight_units_ptr": self._units[formats.weights],
            "value_limbs": len(formats.values.units),
            "weight_limbs": len(formats.weights.units),
        }


class UpdateLog(portable.UpdateLog):
    """Stays on the device until it is read. An update that meets `rule` halts the kernels queued after it."""

    backend: CudaBackend

    def __init__(self, backend: CudaBackend, k: int, capacity: int, rule: HaltRule) -> None:
        super().__init__(backend)
        self._k, self._length = k, 0
        self._entries = backend.xp.empty(1 + capacity * (k + 2), dtype=backend.xp.float64)
        self._append = Launcher(
            log_update_kernel,
            log_ptr=self._entries,
            halt_ptr=backend.halt_flag,
            n_centers=k,
            BLOCK=LOG_BLOCK,
            min_shift=float(rule.min_shift),
            max_between_sum_of_squares=float(rule.max_between_sum_of_squares),
            min_first_weight=float(rule.min_first_weight),
        )

    def append(self, update: Update) -> None:
        self._append(1, update.weights, update.shifts, update.between_sum_of_squares, self._length)
        self._length += 1

    def read(self, while_waiting: Callable[[], object]) -> list[UpdateSummary]:
        try:
            (entries,) = self.backend.read([self._entries], while_waiting)
        finally:
            self.backend.halt_flag.fill(0)
        length, self.halted = int(entries[0]) // 2, bool(entries[0] % 2)
        entries = entries[1:].reshape(-1, self._k + 2)[:length]
        return [UpdateSummary(entry[2:], float(entry[0]), float(entry[1])) for entry in entries]
