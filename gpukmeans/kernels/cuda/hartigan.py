"""Refinement's sweeps on the device. The host reads back only costs, centers and cluster statistics."""

from typing import Any

import numpy as np

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.kernels.cuda.launch import Launcher, bind, ceil_div, next_power_of_two
from gpukmeans.kernels.cuda.programs import hartigan as programs
from gpukmeans.kernels.cuda.programs.hartigan import NO_KEY
from gpukmeans.kernels.portable import hartigan as portable
from gpukmeans.kernels.portable.hartigan import LABEL_BITS, MAX_SWEEPS, ClusterStatistics

TILE_SIZE, MEASURE_BLOCK_M, ROW_BLOCK_M = 1024, 64, 256


class HartiganKernels(portable.HartiganKernels):
    def initialize(
        self, X: Array, origin: np.ndarray, scale: float, weights: np.ndarray, max_centers: int
    ) -> None:
        backend, xp = self.backend, self.xp
        n_rows, n_features = self.n_rows, self.n_features = X.shape
        columns = next_power_of_two(n_features, 16, 64)
        depth = columns * ceil_div(n_features, columns)
        self._costs = xp.empty(MAX_SWEEPS, dtype=xp.int64)
        self._block_n = 16 if backend.job.k <= 12 else 32  # four accumulators must fit the registers
        arguments: dict[str, Any] = {
            "x_ptr": X,
            "origin_ptr": backend.asarray(origin),
            "scale": float(scale),
            "typical": float(weights.sum()) / n_rows,
            "n_rows": n_rows,
            "bytes_ptr": xp.empty((n_rows, 2 * depth), dtype=xp.float16),
            "weights_ptr": backend.asarray(weights),
            "labels_ptr": xp.full(n_rows, max_centers, dtype=xp.int32),
            "keys_ptr": xp.full(n_rows, NO_KEY.value, dtype=xp.int64),
            **{name: xp.empty(n_rows, dtype=xp.int32) for name in ("norms_ptr", "targets_ptr", "others_ptr")},
            **{name: xp.empty(n_rows, dtype=xp.float32) for name in ("own_ptr", "other_scores_ptr")},
            "sums_ptr": backend.zeros((max_centers + 1, n_features + 1), np.int64),
            "center_bytes_ptr": xp.empty((max_centers, 2 * depth), dtype=xp.float16),
            "center_norms_ptr": xp.empty(max_centers, dtype=xp.int32),
            **{name: xp.empty(max_centers, dtype=xp.float32) for name in ("joining_ptr", "leaving_ptr")},
            "costs_ptr": self._costs,
            "N_FEATURES": n_features,
            "DEPTH": depth,
            "BLOCK_M": ROW_BLOCK_M,
            "BLOCK_N": self._block_n,
            "BLOCK_D": columns,
        }

        def bind_tile(program: Any, block_d: int) -> tuple[Launcher, int]:
            block_m = min(TILE_SIZE // block_d, 128)
            return bind(program, arguments, BLOCK_M=block_m, BLOCK_D=block_d), block_m

        round_rows, block_m = bind_tile(programs.round_rows_kernel, columns)
        round_rows(ceil_div(n_rows, block_m))
        self._move_rows, self._move_block_m = bind_tile(
            programs.apply_moves_kernel, next_power_of_two(n_features + 1, 2, 128)
        )
        self._round_centers = bind(
            programs.round_centers_kernel, arguments, BLOCK_D=next_power_of_two(depth, 32, 1024)
        )
        self._measure_rows = bind(
            programs.measure_rows_kernel,
            arguments,
            BLOCK_M=MEASURE_BLOCK_M,
            num_stages=2,
        )
        self._choose_targets = bind(programs.choose_targets_kernel, arguments)
        self._summarize = bind(programs.summarize_clusters_kernel, arguments)

    def run_sweep(self, centers: np.ndarray, hartigan: int, parts: list[tuple[int, int]]) -> None:
        if not hartigan:
            self._centers = self.backend.asarray(centers, np.int16)
            self._costs.fill(0)
        k, self._sweep_count = len(centers), hartigan + 1
        for start, stop in parts:
            if hartigan:
                first, last = self._pending
                self._move_rows(ceil_div(last - first, self._move_block_m), first, last)
            self._round_centers(k, self._centers, hartigan)
            tile_count = ceil_div(stop - start, MEASURE_BLOCK_M) * ceil_div(k, self._block_n)
            self._measure_rows(tile_count, start, stop, k)
            self._choose_targets(ceil_div(stop - start, ROW_BLOCK_M), start, stop, k, hartigan)
            self._pending: tuple[int, int] = start, stop

    def get_costs(self) -> list[int]:
        return to_numpy(self._costs)[: self._sweep_count].tolist()

    def get_centers(self, centers: np.ndarray) -> np.ndarray:
        return to_numpy(self._centers).astype(np.float64)

    def get_cluster_statistics(self, k: int) -> ClusterStatistics:
        statistics = self.backend.zeros((4, k), np.int64)
        self._summarize(ceil_div(self.n_rows, ROW_BLOCK_M), statistics, k)
        total_weights, costs, margins, keys = to_numpy(statistics)
        return ClusterStatistics(
            total_weights, costs, margins, np.where(keys > 0, NO_KEY.value - keys, 0) % (1 << LABEL_BITS)
        )

    @staticmethod
    def run_self_test(kernels: portable.HartiganKernels, X: Array, centers: Array) -> dict[str, Array]:
        n_rows, n_features = X.shape
        scale, start = (
            150 / n_features**0.5,
            to_numpy(centers).astype(np.float64),
        )  # values are within 0 to 100
        start, weights = np.rint(start * scale), np.arange(1, n_rows + 1)
        kernels.initialize(X, np.zeros(n_features), scale, weights, len(start))
        for hartigan in range(3):
            kernels.run_sweep(start, hartigan, [(0, 96), (96, n_rows)] if hartigan else [(0, n_rows)])
        costs, clusters = np.array(kernels.get_costs()), np.array(kernels.get_cluster_statistics(len(start)))
        return {"costs": costs, "clusters": clusters, "centers": kernels.get_centers(start)}
