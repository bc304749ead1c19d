"""Exact weighted medians of all clusters and columns at once, on a CUDA device."""

import numpy as np

from gpukmeans.arrays import Array, slice_rows
from gpukmeans.kernels.cuda.launch import Launcher, ceil_div, launch, next_power_of_two
from gpukmeans.kernels.cuda.programs.medians import (
    DIGIT_BITS,
    RADIX,
    count_digits_kernel,
    select_digits_kernel,
    store_medians_kernel,
)
from gpukmeans.kernels.portable import medians as portable

MAX_MEDIANS = 1 << 19  # selected at once: each takes up to 288 bytes
TILE_ITEMS, WEIGHTED_TILE_ITEMS, MAX_TILE_COLUMNS, TILES_PER_PROGRAM = 512, 256, 32, 16
SELECTIONS_PER_PROGRAM = 128


class MedianKernels(portable.MedianKernels):
    def update(
        self, X: Array, weights: Array | None, labels: Array, centers: Array, total_weights: np.ndarray
    ) -> Array:
        xp, (n_rows, n_features), n_clusters = self.xp, X.shape, len(total_weights)
        order = xp.argsort(labels)
        sorted_labels = xp.take(labels, order)
        starts = xp.searchsorted(sorted_labels, xp.arange(n_clusters + 1, dtype=labels.dtype))
        is_selected = self.backend.asarray((total_weights > 0).astype(np.int8))
        integer_weights = (
            None if weights is None else portable.to_fixed_point_weights(weights, labels, total_weights)
        )
        count_dtype = np.int32 if weights is None and n_rows < 2**31 else np.int64
        key_dtype, shifts = _get_key_format(X.dtype)
        block_n = next_power_of_two(n_features, 1, MAX_TILE_COLUMNS)
        block_m = (TILE_ITEMS if weights is None else WEIGHTED_TILE_ITEMS) // block_n
        rows_per_program = TILES_PER_PROGRAM * block_m
        medians = centers.copy()
        for columns in slice_rows(n_features, n_clusters, MAX_MEDIANS):
            n_columns = columns.stop - columns.start
            selection_count = 2 * n_clusters * n_columns
            bases = xp.full(selection_count, -RADIX.value // 2, dtype=key_dtype)  # the first digit is signed
            counts = xp.zeros((RADIX.value, selection_count), dtype=count_dtype)
            count_digits = Launcher(
                count_digits_kernel, x_ptr=X, weights_ptr=integer_weights, order_ptr=order,
                sorted_labels_ptr=sorted_labels, starts_ptr=starts, is_selected_ptr=is_selected,
                bases_ptr=bases, counts_ptr=counts, n_rows=n_rows, n_clusters=n_clusters,
                first_column=columns.start, n_columns=n_columns,
                N_FEATURES=n_features, ROWS_PER_PROGRAM=rows_per_program, BLOCK_M=block_m, BLOCK_N=block_n,
            )  # fmt: skip
            select_digits = Launcher(
                select_digits_kernel, counts_ptr=counts, bases_ptr=bases,
                ranks_ptr=xp.empty(selection_count, dtype=np.int64), selection_count=selection_count,
                BLOCK=SELECTIONS_PER_PROGRAM,
            )  # fmt: skip
            for shift in shifts:
                count_digits(2 * ceil_div(n_rows, rows_per_program) * ceil_div(n_columns, block_n), shift)
                is_first, is_last = int(shift == shifts[0]), int(shift == shifts[-1])
                select_digits(ceil_div(selection_count, SELECTIONS_PER_PROGRAM), is_first, is_last)
            launch(
                store_medians_kernel, ceil_div(selection_count // 2, SELECTIONS_PER_PROGRAM),
                bases, starts, is_selected, medians, shifts[-1], n_clusters, columns.start, n_columns,
                N_FEATURES=n_features, BLOCK=SELECTIONS_PER_PROGRAM,
            )  # fmt: skip
        return medians

    @staticmethod
    def run_self_test(kernels: portable.MedianKernels, X: Array, centers: Array) -> dict[str, Array]:
        labels = np.arange(len(X), dtype=np.int32) % 3
        total_weights = np.bincount(labels, minlength=4).astype(np.float64)
        return {
            "medians": kernels.update(X, None, kernels.backend.asarray(labels), centers[:4], total_weights)
        }


def _get_key_format(dtype: np.dtype) -> tuple[type, range]:
    """The integer dtype of the sort keys, and the shifts of the digits that can be nonzero."""
    if dtype.itemsize > (4 if dtype.kind == "f" else 2):
        return np.int64, range(64 - DIGIT_BITS.value, -1, -DIGIT_BITS.value)
    zero_bits = 16 if dtype.itemsize == 1 or dtype.name == "bfloat16" else 12 if dtype == np.float16 else 0
    return np.int32, range(32 - DIGIT_BITS.value, zero_bits - 1, -DIGIT_BITS.value)
