"""A counting sort of rows by label."""

import numpy as np

from gpukmeans.kernels.cpu.simd.jit import as_contiguous, kernel
from gpukmeans.kernels.cpu.simd.memory import pointer


def group_rows_by_label(labels: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the clusters in `mask`, sorted by label, and the k + 1 offsets of the clusters in them."""
    rows, starts = np.empty(len(labels) + 1, np.int64), np.zeros(len(mask) + 2, np.int64)
    _sort_by_label(as_contiguous(labels, np.int32), mask.view(np.uint8), rows, starts)
    return rows[: starts[-1]], starts[:-1]


@kernel
def _sort_by_label(labels: np.ndarray, mask: np.ndarray, rows: np.ndarray, starts: np.ndarray) -> None:
    counts, cursors, selected = pointer(starts, 2), pointer(starts, 1), pointer(mask, 0)
    out = pointer(rows, 0)
    for label in labels:
        counts[label] += 1
    for j in range(len(mask)):
        counts[j] = counts[j] * selected[j] + cursors[j]
    for i, label in enumerate(labels):
        out[cursors[label] if selected[label] else len(labels)] = i  # the last element discards a row
        cursors[label] += selected[label]
