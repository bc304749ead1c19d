"""Permutations that make nearby centers, and nearby rows, adjacent."""

import numpy as np

from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.cpu.simd.jit import kernel, round_up
from gpukmeans.kernels.cpu.simd.memory import pointer
from gpukmeans.kernels.cpu.simd.quantization import PANEL

ROWS_PER_CENTER = 256  # segments are sorted separately, so that a row stays near its original address
MIN_SEGMENT_ROWS = 16384
BUCKETS, BUCKET_SHIFT = 16, 21  # of a float32 distance's bits: four buckets for each power of two, modulo 16


def order_centers(points: np.ndarray, group_size: int) -> np.ndarray:
    """Bisect `points` recursively along an estimate of the principal axis, down to `group_size`."""
    order, spans = np.arange(len(points)), [(0, len(points))]
    while spans:
        start, stop = spans.pop()
        if stop - start > group_size:
            subset = points[order[start:stop]]
            sample = subset[:: max(1, len(subset) // 64)]
            sample = sample - sample.sum(axis=0) / len(sample)
            # einsum, because BLAS would leave its threads spinning and competing with the pool's.
            farthest = sample[np.einsum("ij,ij->i", sample, sample).argmax()]
            direction = np.einsum("ij,i->j", sample, np.sign(np.einsum("ij,j->i", sample, farthest)))
            order[start:stop] = order[start:stop][np.einsum("ij,j->i", subset, direction).argsort()]
            middle = start + -((start - stop) // group_size) // 2 * group_size
            spans += [(start, middle), (middle, stop)]
    return order


def order_rows(
    labels: np.ndarray, upper_bounds: np.ndarray, center_order: np.ndarray, backend: Backend
) -> np.ndarray:
    """Rows sorted by their center's index in `center_order`, then by distance; padded with the last row."""
    n_rows, k = len(labels), len(center_order)
    rows, first_keys = np.empty(round_up(n_rows, PANEL) + PANEL, np.int32), np.argsort(center_order) * BUCKETS
    segment_rows = max(MIN_SEGMENT_ROWS, ROWS_PER_CENTER * k)

    def sort_span(start: int, stop: int) -> None:
        ends = np.empty(k * BUCKETS + 1, np.int32)
        _sort_rows(start, stop, segment_rows, labels, upper_bounds.view(np.int32), first_keys, ends, rows)

    backend.map_spans(sort_span, n_rows, 8, multiple=segment_rows)
    rows[n_rows:] = rows[n_rows - 1]
    return rows


@kernel
def _sort_rows(
    start: int,
    stop: int,
    segment_rows: int,
    labels: np.ndarray,
    distance_bits: np.ndarray,
    first_keys: np.ndarray,
    ends: np.ndarray,
    rows: np.ndarray,
) -> None:
    """A counting sort, whose keys overwrite `distance_bits`."""
    label_of, first_key_of, key_of = pointer(labels, 0), pointer(first_keys, 0), pointer(distance_bits, 0)
    end_of, out = pointer(ends, 0), pointer(rows, 0)
    for first in range(start, stop, segment_rows):
        last = min(first + segment_rows, stop)
        for key in range(len(ends)):
            end_of[key] = 0 if key else first
        for i in range(first, last):
            key_of[i] = first_key_of[label_of[i]] + (key_of[i] >> BUCKET_SHIFT) % BUCKETS
            end_of[key_of[i] + 1] += 1
        for key in range(1, len(ends)):
            end_of[key] += end_of[key - 1]
        for i in range(first, last):
            out[end_of[key_of[i]]] = i
            end_of[key_of[i]] += 1
