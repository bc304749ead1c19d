"""Sort the entries of CSR rows by column on the CPU. Text vectorizers leave them unsorted."""

from dataclasses import replace

import numpy as np

from gpukmeans.kernels.cpu.simd.jit import LANES, kernel
from gpukmeans.kernels.cpu.simd.memory import load_partial, pointer, stack_alloc, store
from gpukmeans.kernels.cpu.simd.vector import splat, where
from gpukmeans.kernels.cpu.sparse_filter import get_csr_arrays
from gpukmeans.kernels.csr import SparseRows, items_per_row
from gpukmeans.kernels.portable import csr_canonicalize as portable

BLOCK_ENTRIES = 2 * LANES  # entries ranked at once
MAX_ROW_LENGTH = 128 * LANES  # ranking takes quadratic time, so longer rows are left to NumPy


class CsrCanonicalizeKernels(portable.CsrCanonicalizeKernels):
    def _canonicalize(self, rows: SparseRows) -> SparseRows:
        canonical = replace(rows, values=np.empty_like(rows.values), columns=np.empty_like(rows.columns))
        arrays = *get_csr_arrays(rows), canonical.values, canonical.columns
        duplicates = self.backend.map_spans(_sort_entries, rows.shape[0], 10 * items_per_row(rows), *arrays)
        for i in np.flatnonzero(rows.lengths > MAX_ROW_LENGTH):
            entries = slice(*rows.starts[i : i + 2])
            order = np.argsort(rows.columns[entries])
            if np.all(np.diff(columns := rows.columns[entries][order])):
                canonical.columns[entries], canonical.values[entries] = columns, rows.values[entries][order]
            else:
                duplicates.append(True)
        return super()._canonicalize(rows) if any(duplicates) or not rows.values.all() else canonical


@kernel
def _sort_entries(
    start: int,
    stop: int,
    values: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    new_values: np.ndarray,
    new_columns: np.ndarray,
) -> bool:
    """Rank each entry by counting the smaller columns. Stops and returns True at a duplicate column."""
    ranks = stack_alloc(np.int32, BLOCK_ENTRIES)
    for i in range(start, stop):
        first, count, rank_sum = starts[i], starts[i + 1] - starts[i], 0
        if count > MAX_ROW_LENGTH:
            continue
        row_columns, row_values = pointer(columns, first), pointer(values, first)
        out_columns, out_values = pointer(new_columns, first), pointer(new_values, first)
        for block in range(0, count, BLOCK_ENTRIES):
            block_columns = load_partial(row_columns, block, count - block, BLOCK_ENTRIES)
            block_ranks = splat(0, np.int32, BLOCK_ENTRIES)
            for t in range(count):
                block_ranks = where(block_columns > row_columns[t], block_ranks + 1, block_ranks)
            store(ranks, 0, block_ranks)
            for t in range(min(BLOCK_ENTRIES, count - block)):
                out_columns[ranks[t]], out_values[ranks[t]] = row_columns[block + t], row_values[block + t]
                rank_sum += ranks[t]
        if rank_sum != count * (count - 1) // 2:
            return True
    return False
