"""Sums of distances by cluster on a CUDA device: one launch per group and table, and no synchronization."""

import numpy as np

from gpukmeans.arrays import Array
from gpukmeans.kernels.cuda.launch import ceil_div, launch
from gpukmeans.kernels.cuda.programs.segmented_sum import accumulate_runs_kernel
from gpukmeans.kernels.portable import segmented_sum as portable
from gpukmeans.kernels.portable.segmented_sum import RowGroup

TILES = {False: (4, 128, 1), True: (16, 128, 4)}  # BLOCK_M, BLOCK_N and num_warps, by TRANSPOSED


class SegmentedSumKernels(portable.SegmentedSumKernels):
    self_test_tolerance = 1e-12

    def accumulate_matrix(self, table: Array, row_group: RowGroup, column_group: RowGroup) -> None:
        _accumulate_runs(table, row_group, column_group, transposed=False)
        if row_group is not column_group:
            _accumulate_runs(table, column_group, row_group, transposed=True)

    @staticmethod
    def run_self_test(kernels: portable.SegmentedSumKernels, X: Array, centers: Array) -> dict[str, Array]:
        backend, labels = kernels.backend, np.repeat(np.arange(4), [3, 140, 40, 17])
        table = backend.asarray(np.random.default_rng(0).random((200, 200)), centers.dtype)
        head, tail, sizes = slice(0, 160), slice(160, 200), np.bincount(labels)
        first = RowGroup(backend, np.arange(160), labels[head], sizes, is_continued=True)
        second = RowGroup(backend, np.arange(40), labels[tail], sizes, is_continued=False)
        kernels.accumulate_matrix(table[head, head], first, first)
        kernels.accumulate_matrix(table[tail, head], second, first)
        kernels.accumulate_matrix(table[tail, tail], second, second)
        return {"silhouettes": kernels.xp.concat([first.compute_silhouettes(), second.compute_silhouettes()])}


def _accumulate_runs(table: Array, group: RowGroup, other: RowGroup, transposed: bool) -> None:
    (block_m, block_n, warp_count), n_rows = TILES[transposed], len(group.rows)
    launch(
        accumulate_runs_kernel, ceil_div(n_rows, block_m), table, table.shape[1],
        group.labels, group.own_sums, group.partial_sums, group.nearest_means, n_rows,
        other.device_offsets, other.clusters, other.sizes, len(other.clusters), other.complete_count,
        num_warps=warp_count, max_registers=128, TRANSPOSED=transposed, BLOCK_M=block_m, BLOCK_N=block_n,
    )  # fmt: skip
