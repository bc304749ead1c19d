"""Rousseeuw's silhouette, with one distance computation per pair of rows and three accumulators per row.

Rows are sorted by cluster and split into groups. Each group is paired with all groups in that order, so a
row's distances arrive cluster by cluster, and only the sum for the current cluster has to be stored.
"""

from collections.abc import Iterator

import numpy as np

from gpukmeans.arrays import Array, concat, to_numpy
from gpukmeans.core.metrics import Metric
from gpukmeans.data.source import Block
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.csr import SparseRows, as_dense, take_rows
from gpukmeans.kernels.portable.segmented_sum import RowGroup, SegmentedSumKernels

GROUP_ROWS = {"cpu": 1120, "cuda": 8192}  # a distance matrix should fit a CPU's cache, or fill a GPU
MAX_GROUP_ITEMS = 1 << 23


def compute_mean_silhouette(
    block: Block, metric: Metric, dtype: np.dtype, rows: np.ndarray, labels: np.ndarray
) -> float:
    """The mean silhouette among `rows` of the block, with `labels` from 0 and distances in `dtype`."""
    backend, kernels = block.backend, block.kernels(SegmentedSumKernels)
    max_group_size = GROUP_ROWS[backend.name.partition(":")[0]]
    group_size = min(max_group_size, max(1, MAX_GROUP_ITEMS // block.X.shape[1]))
    # High-dimensional sparse rows give small groups. Batching amortizes the cost of densifying each one.
    batch_size = (max_group_size // group_size) ** 2 if isinstance(block.X, SparseRows) else 1
    groups = _make_groups(backend, rows, labels, group_size)
    for index, group in enumerate(groups):
        points = backend.asarray(as_dense(take_rows(block.X, group.rows)), dtype)
        for other, distances in _iterate_distances(block, metric, points, groups[index:], batch_size):
            if other is group:  # under cosine, a zero row's distance to itself is not 0
                flat = backend.xp.reshape(distances, (-1,))
                flat[:: distances.shape[0] + 1] = 0.0
                distances = backend.xp.reshape(flat, distances.shape)
            kernels.accumulate_matrix(distances, other, group)
            del distances  # so that the next matrix reuses its cached memory
    return float(np.mean(to_numpy(concat([group.compute_silhouettes() for group in groups]))))


def _iterate_distances(
    block: Block, metric: Metric, points: Array, groups: list[RowGroup], batch_size: int
) -> Iterator[tuple[RowGroup, Array]]:
    """Each group with the distances from its rows to `points`."""
    for first in range(0, len(groups), batch_size):
        batch = groups[first : first + batch_size]
        rows = take_rows(block.X, concat([group.rows for group in batch]))
        distances, start = metric.compute_distance_matrix(block.kernels(metric.pairwise), rows, points), 0
        for group in batch:
            yield group, distances[start : (start := start + group.rows.shape[0]), :]
        del distances


def _make_groups(backend: Backend, rows: np.ndarray, labels: np.ndarray, group_size: int) -> list[RowGroup]:
    sizes = np.bincount(labels)
    order = np.argsort(labels.astype(np.min_scalar_type(len(sizes))), kind="stable")  # radix sort to 16 bits
    rows, labels = rows[order], labels[order]
    continues = np.append(labels[1:] == labels[:-1], False)
    slices = [slice(start, start + group_size) for start in range(0, len(rows), group_size)]
    return [RowGroup(backend, rows[span], labels[span], sizes, bool(continues[span][-1])) for span in slices]
