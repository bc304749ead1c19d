"""Each row's n nearest centers, for any source."""

from typing import NamedTuple

import numpy as np

from gpukmeans.arrays import Array, as_float64
from gpukmeans.core.assigner import Centers
from gpukmeans.core.assignment import assign_labels, compute_row_distances
from gpukmeans.core.metrics import Metric
from gpukmeans.data.source import Block, Source
from gpukmeans.kernels.portable.neighbors import FEW_ROWS


class Neighbors(NamedTuple):
    indices: Array  # (n_rows, n) int32, nearest first
    distances: Array  # (n_rows, n) float64


def find_nearest_centers(source: Source, metric: Metric, centers: Centers, n: int) -> Neighbors:
    if source.in_memory_block is not None:
        return _find_in_block(source.in_memory_block, metric, centers, n)
    columns = source.collect(_find_and_concatenate, metric, centers, n)
    return Neighbors(columns[:, :n].astype(np.int32), columns[:, n:])


def _find_in_block(block: Block, metric: Metric, centers: Centers, n: int) -> Neighbors:
    if n == 1 and block.X.shape[0] > FEW_ROWS:
        labels = assign_labels(block, metric, centers)
        return Neighbors(labels[:, None], compute_row_distances(block, metric, centers)[:, None])
    indices, distances = metric.find_neighbors(block, block.backend.asarray(centers.array), n)
    return Neighbors(indices, metric.to_distance(metric.to_cost(distances)))


def _find_and_concatenate(block: Block, metric: Metric, centers: Centers, n: int) -> Array:
    indices, distances = _find_in_block(block, metric, centers, n)
    return block.backend.xp.concat([as_float64(indices), distances], axis=1)
