"""Initial centers by method name, for any source.

Rows that are not in memory are seeded by k-means|| (Bahmani and others, 2012): a few passes draw candidates,
which are then clustered in memory, each weighted by the rows nearest to it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.core.kmeans_plusplus import select_greedy_seeds
from gpukmeans.core.lloyd import Lloyd
from gpukmeans.core.loop import iterate_until_converged
from gpukmeans.core.metrics import Metric
from gpukmeans.core.refinement import refine_centers
from gpukmeans.core.validation import validate_rows
from gpukmeans.data.source import Block, Source

ROUND_COUNT = 3  # rounds that draw by cost, after one that draws by weight alone
OVERSAMPLING_FACTOR = 2  # candidates in a round, for each center
MIN_CANDIDATES = 256  # in a round: costs little more than reading the rows, and suffices for a small k
SAMPLE_STRIDE = 16
CANDIDATE_MAX_ITER = 10


def select_initial_centers(
    source: Source, metric: Metric, method: str, k: int, rng: np.random.RandomState
) -> Array:
    """`k` centers chosen by `method`: "k-means++" or "random"."""
    if (block := source.get_single_block()) is not None:
        select = select_greedy_seeds if method == "k-means++" else _select_random_seeds
        return source.take(select(block, metric, k, rng))
    if method == "random":
        rows = _draw_first_round(source, metric, k, rng)
        return source.backend.asarray(np.resize(rows, (k, source.n_features)), source.dtype)
    return _cluster_candidates(_draw_candidates(source, metric, k, rng), source.dtype, metric, k, rng)


def _cluster_candidates(
    block: Block, dtype: np.dtype, metric: Metric, k: int, rng: np.random.RandomState
) -> Array:
    """Centers for the candidates. They are refined here because streamed rows never are."""
    seeds = block.take(select_greedy_seeds(block, metric, k, rng))
    if block.X.shape[0] <= k:
        return seeds
    source = Source(block, dtype)
    model = Lloyd(source, metric, validate_rows(source), 0.0)
    run = iterate_until_converged(model, seeds, CANDIDATE_MAX_ITER)
    return refine_centers(block, model, run, CANDIDATE_MAX_ITER, rng).array


def _select_random_seeds(block: Block, metric: Metric, k: int, rng: np.random.RandomState) -> np.ndarray:
    weights = metric.get_seed_weights(block)
    weights = np.ones(block.X.shape[0]) if weights is None else to_numpy(weights)
    probabilities = weights / weights.sum()
    needs_replacement = bool(np.count_nonzero(probabilities) < k)
    return rng.choice(len(weights), size=k, replace=needs_replacement, p=probabilities)


@dataclass(eq=False)
class _Reservoir:
    """The `capacity` rows with the smallest keys, where a key is a uniform number over the row's weight.

    That samples by weight without replacement (Ohlsson, 1998), and needs no pass for the total weight.
    """

    capacity: int
    keys: np.ndarray
    rows: np.ndarray

    def __add__(self, other: Self) -> Self:
        keys = np.concatenate([self.keys, other.keys])
        smallest = np.argsort(keys)[: self.capacity]
        return type(self)(self.capacity, keys[smallest], np.concatenate([self.rows, other.rows])[smallest])


class _NearestCandidates:
    """For one block, each row's cost at its nearest candidate, and that candidate's index."""

    round_count = 0  # the rounds that have been searched
    costs: np.ndarray
    labels: np.ndarray

    def update(self, block: Block, metric: Metric, rounds: tuple[np.ndarray, ...]) -> None:
        for index in range(self.round_count, len(rounds)):
            kernels, points = block.backend.get(metric.assignment), block.backend.asarray(rounds[index])
            labels = kernels.assign(block.X, points)
            costs, labels = to_numpy(kernels.compute_distances(block.X, points, labels)), to_numpy(labels)
            if index:  # later candidates have higher indices, and `maximum` is much faster than `where`
                offset = sum(map(len, rounds[:index]))
                labels = np.maximum((labels + offset) * (costs < self.costs), self.labels)
                costs = np.minimum(costs, self.costs)
            self.costs, self.labels = costs, labels
        self.round_count = len(rounds)


def _draw_candidates(source: Source, metric: Metric, k: int, rng: np.random.RandomState) -> Block:
    """A few times `k` distinct rows, each with the total weight of the rows that are nearest to it."""
    count = max(OVERSAMPLING_FACTOR * k, MIN_CANDIDATES)
    rounds: tuple[np.ndarray, ...] = (_draw_first_round(source, metric, count, rng).astype(source.dtype),)
    weights = np.zeros(0)
    while True:
        # Duplicate rows can leave fewer than `k` distinct candidates after `ROUND_COUNT` rounds.
        is_last = len(rounds) > ROUND_COUNT and np.count_nonzero(weights) >= k
        capacity = 0 if is_last else count
        reservoir, weights = source.merge(_sample_block, metric, rounds, capacity, _draw_seed(rng))
        if not len(reservoir.rows):
            break
        rounds += (reservoir.rows.astype(source.dtype),)
    source.clear_cache()
    rows, backend = np.concatenate(rounds)[weights > 0], source.backend
    return Block(backend.store(rows), backend.store(weights[weights > 0]), 0, backend, 0)


def _draw_first_round(source: Source, metric: Metric, count: int, rng: np.random.RandomState) -> np.ndarray:
    reservoir, _ = source.merge(_sample_block, metric, (), count, _draw_seed(rng))
    if not len(reservoir.rows):
        raise ValueError("No row can be a center: each has zero weight, or is zero with metric='cosine'.")
    return reservoir.rows


def _sample_block(
    block: Block, metric: Metric, rounds: tuple[np.ndarray, ...], count: int, seed: int
) -> tuple[_Reservoir, np.ndarray]:
    """The block's sample by weight times cost, and its total weight at each candidate in `rounds`."""
    weights = metric.get_seed_weights(block)
    sampling_weights = weights = None if weights is None else to_numpy(weights)
    candidate_weights = np.zeros(0)
    if rounds:
        nearest = block.get_state(_NearestCandidates)
        nearest.update(block, metric, rounds)
        sampling_weights = nearest.costs if weights is None else nearest.costs * weights
        candidate_weights = np.bincount(nearest.labels, weights, sum(map(len, rounds))).astype(np.float64)
    # One number for each row, by its index in the source, so that the sample does not depend on the blocks.
    generator = np.random.Generator(np.random.PCG64(seed).advance(block.start))
    keys = generator.random(block.X.shape[0] if count else 0)
    if count and sampling_weights is not None:
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            keys /= sampling_weights
    # A subset sets a threshold that at least `count` keys are under, and few more.
    subset = keys[::SAMPLE_STRIDE]
    threshold = np.partition(subset, count)[count] if len(subset) > count else np.inf
    indices = np.flatnonzero(keys <= np.fmin(threshold, np.finfo(float).max))
    indices = indices[np.argsort(keys[indices])[:count]]
    return _Reservoir(count, keys[indices], to_numpy(block.take(indices))), candidate_weights


def _draw_seed(rng: np.random.RandomState) -> int:
    return int(rng.randint(2**63, dtype=np.int64))
