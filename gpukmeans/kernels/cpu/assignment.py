"""Each row's nearest center on the CPU, and its exact distance."""

import numpy as np

from gpukmeans.kernels.cpu import brute_force
from gpukmeans.kernels.cpu.bounds import BoundedSearch
from gpukmeans.kernels.cpu.quantizer import Quantizer
from gpukmeans.kernels.cpu.simd.exact import EXACT_LANES, compute_exact_distances, update_argmin
from gpukmeans.kernels.cpu.simd.jit import LANES, as_contiguous, as_readonly, kernel
from gpukmeans.kernels.cpu.simd.memory import pointer, stack_alloc, store
from gpukmeans.kernels.cpu.simd.quantization import MAX_FEATURES
from gpukmeans.kernels.portable import assignment as portable

NO_LABELS = as_readonly(np.empty(0, np.int32))


def _is_tiny(n_rows: int, n_features: int, k: int) -> bool:
    """Whether computing every distance is faster than quantizing the centers."""
    return n_rows < 4 or n_rows * k * (n_features + 64) < 500_000 or n_features > MAX_FEATURES


class AssignmentKernels(portable.AssignmentKernels):
    _search: BoundedSearch | None = None
    _center_layout: tuple[object, ...] = ()  # the k and dtype that `_search` is valid for

    def assign(self, X: np.ndarray, centers: np.ndarray, cache_bytes_per_row: int = 0) -> np.ndarray:
        if brute_force.is_suitable(len(X), X.shape[1], len(centers)):
            labels = np.empty(len(X) + LANES, np.int32)
            brute_force.assign_rows(as_readonly(X), as_contiguous(centers, np.float64), labels)
            return labels[: len(X)]
        dtype = np.float32 if X.dtype == centers.dtype == np.float32 else np.float64
        centers, (k, n_features) = np.ascontiguousarray(centers, dtype), centers.shape
        if _is_tiny(len(X), n_features, k):
            labels = np.empty(len(X), np.int32)
            work = k * (10 + n_features / 6)
            self.backend.map_spans(
                _assign_exactly, len(X), work, as_readonly(X), as_readonly(centers), labels
            )
            return labels
        search = self._search if cache_bytes_per_row and self._center_layout == (k, dtype) else None
        self._search = None  # an interrupted search leaves no usable bounds
        search = search or BoundedSearch(len(X), k, Quantizer(X, self.backend), cache_bytes_per_row)
        labels = search.assign(X, centers)
        if cache_bytes_per_row:
            self._search, self._center_layout = search, (k, dtype)
        return labels

    def compute_distances(self, X: np.ndarray, centers: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
        labels = NO_LABELS if labels is None else as_contiguous(labels, np.int32)
        centers, out = as_contiguous(centers, np.float64), np.empty(len(X) + EXACT_LANES)
        arguments = as_readonly(X), centers, labels, out
        self.backend.map_spans(_compute_distances, len(X), 4 + X.shape[1], *arguments, multiple=EXACT_LANES)
        return out[: len(X)]


@kernel
def _assign_exactly(start: int, stop: int, X: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> None:
    k, n_features = centers.shape
    for i in range(start, stop):
        row = pointer(X, i * n_features)
        label, best_distance = np.intp(0), np.inf
        for j in range(k):
            label, best_distance = update_argmin(
                row, pointer(centers, 0), n_features, label, best_distance, j
            )
        labels[i] = label


@kernel
def _compute_distances(
    start: int, stop: int, X: np.ndarray, centers: np.ndarray, labels: np.ndarray, out: np.ndarray
) -> None:
    n_features, label_of, rows, points = X.shape[1], pointer(labels, 0), pointer(X, 0), pointer(centers, 0)
    row_offsets, center_offsets = stack_alloc(np.int64, EXACT_LANES), stack_alloc(np.int64, EXACT_LANES)
    for first in range(start, stop, EXACT_LANES):
        for lane in range(EXACT_LANES):
            i = min(first + lane, stop - 1)
            row_offsets[lane] = i * n_features
            center_offsets[lane] = label_of[i] * n_features if len(labels) else 0
        distances = compute_exact_distances(rows, row_offsets, points, center_offsets, n_features)
        store(out, first, distances)
