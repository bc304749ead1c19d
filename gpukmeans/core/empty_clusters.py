"""Relocation of empty clusters to the rows that are farthest from their centers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpukmeans.arrays import SCRATCH_ITEMS, Array, as_float64, slice_rows, to_numpy
from gpukmeans.core.assigner import Centers
from gpukmeans.core.assignment import assign_labels, compute_row_costs
from gpukmeans.core.metrics import Metric
from gpukmeans.data.source import Block, Source
from gpukmeans.kernels.csr import items_per_row


class FarthestRows(NamedTuple):
    """NumPy arrays with one entry for each row."""

    indices: np.ndarray
    costs: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def select(self, indices: np.ndarray) -> "FarthestRows":
        return FarthestRows(*(column[indices] for column in self))


def relocate_empty_clusters(
    source: Source,
    metric: Metric,
    centers: Centers,
    empty: np.ndarray,
    update: Callable[[Centers, FarthestRows, Array], Array],
    deduplicate: bool = False,
) -> tuple[Array, int]:
    """New centers, with the clusters `empty` on the rows farthest from `centers`, and the number relocated.

    `update(centers, farthest, rows)` returns a new array on the source's device with the other clusters'
    centers. Unless `deduplicate`, equal rows may go to several clusters.
    """
    backend, farthest = source.backend, _find_farthest_rows(source, metric, centers, len(empty))
    rows = source.take(farthest.indices)
    new_centers = update(centers, farthest, rows)
    if deduplicate:
        rows = backend.asarray(deduplicate_rows(to_numpy(rows)))
    is_relocated = np.zeros(new_centers.shape[0], bool)
    is_relocated[empty[: rows.shape[0]]] = True
    new_centers[backend.asarray(is_relocated)] = rows
    return new_centers, rows.shape[0]


def find_zero_cost_centers(source: Source, metric: Metric, k: int) -> np.ndarray | None:
    """With fewer than `k` distinct rows relocation cannot succeed: those rows, repeated. Otherwise None."""
    rows = find_distinct_rows(source, metric, k)
    return None if rows is None else np.resize(rows, (k, source.n_features))


def find_distinct_rows(source: Source, metric: Metric, limit: int) -> np.ndarray | None:
    """The distinct rows of positive weight, or None if there are at least `limit`."""
    block = source.in_memory_block
    if block is not None and _count_distinct_distances(block, metric, 2 * limit) >= limit:
        return None
    rows = deduplicate_rows(np.concatenate(source.map(_find_distinct_in_block, metric, limit)))
    return rows if len(rows) < limit else None


def deduplicate_rows(rows: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(rows + 0.0)  # turns -0.0 into 0.0, so that equal rows have equal bytes
    return rows[np.unique(rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0], return_index=True)[1]]


def _find_farthest_rows(source: Source, metric: Metric, centers: Centers, count: int) -> FarthestRows:
    """Rows for up to `count` empty clusters, by descending cost; the lowest index wins a tie.

    Each cluster takes at most one unit of weight, so that a row of weight 3 acts as three rows would.
    """
    per_block = source.map(_find_farthest_in_block, metric, centers, count)
    farthest = FarthestRows(*map(np.concatenate, zip(*per_block, strict=True)))
    farthest = farthest.select(np.argsort(-farthest.costs, kind="stable")[:count])
    cumulative_units = np.cumsum(np.ceil(np.minimum(farthest.weights, count)))
    unit_indices = np.arange(min(count, cumulative_units[-1] if len(cumulative_units) else 0))
    chosen = np.searchsorted(cumulative_units, unit_indices, side="right")
    taken_weights = unit_indices - np.concatenate([[0], cumulative_units])[chosen]
    farthest = farthest.select(chosen)
    return farthest._replace(weights=np.minimum(farthest.weights - taken_weights, 1.0))


def _find_farthest_in_block(block: Block, metric: Metric, centers: Centers, count: int) -> FarthestRows:
    xp, costs = block.backend.xp, compute_row_costs(block, metric, centers)
    weights = metric.get_seed_weights(block)
    if weights is not None:
        costs = xp.where(weights > 0, costs, 0.0)
    # A sample sets a threshold that at least `count` rows reach, and few more.
    sample = to_numpy(costs[:: max(1, costs.shape[0] // (4096 * count))])
    indices = xp.nonzero(costs >= max(float(np.sort(sample)[-count:][0]), math.ulp(0.0)))[0]
    farthest = FarthestRows(
        block.start + to_numpy(indices),
        to_numpy(xp.take(costs, indices)),
        to_numpy(xp.take(assign_labels(block, metric, centers), indices)),
        np.ones(indices.shape[0]) if weights is None else to_numpy(xp.take(weights, indices)),
    )
    return farthest.select(np.argsort(-farthest.costs, kind="stable")[:count])


def _count_distinct_distances(block: Block, metric: Metric, row_count: int) -> int:
    """A cheap lower bound on the distinct rows of positive weight, from the first `row_count` rows."""
    part, weights = slice(0, min(row_count, block.X.shape[0])), metric.get_seed_weights(block)
    first_row = as_float64(block.take(np.zeros(1, np.intp)))
    distances = to_numpy(
        block.backend.get(metric.assignment).compute_distances(block.X[part, ...], first_row, None)
    )
    return len(np.unique(distances if weights is None else distances[to_numpy(weights[part]) > 0]))


def _find_distinct_in_block(block: Block, metric: Metric, limit: int) -> np.ndarray:
    backend, (n_rows, n_features), weights = block.backend, block.X.shape, metric.get_seed_weights(block)
    kernels, distinct = backend.get(metric.assignment), np.empty((0, n_features))
    weights = np.broadcast_to(1.0, n_rows) if weights is None else to_numpy(weights)
    batch_size = min(4 * limit, max(limit, SCRATCH_ITEMS // n_features))
    for part in slice_rows(n_rows, items_per_row(block.X)):
        rows, is_new = block.X[part, ...], weights[part] > 0
        while len(distinct) < limit:
            if len(distinct):
                points = backend.asarray(distinct)
                is_new &= to_numpy(kernels.compute_distances(rows, points, kernels.assign(rows, points))) > 0
            if not is_new.any():
                break
            indices = np.flatnonzero(is_new)
            indices = indices[:: max(1, len(indices) // batch_size)][:batch_size]
            new_rows = to_numpy(block.take(part.start + indices))
            distinct = deduplicate_rows(np.concatenate([distinct, new_rows]))
            is_new[indices] = False
        else:
            break
    return distinct[:limit]
