"""The passes over the rows that greedy k-means++ makes."""

import math
from typing import NamedTuple

import numpy as np

from gpukmeans.arrays import Array, concat, slice_rows, to_numpy
from gpukmeans.kernels.base import Kernels
from gpukmeans.kernels.portable.distances import DistanceFilter


class SeedingPlan(NamedTuple):
    k: int
    trial_count: int  # candidates for each seed
    max_candidates: int  # for the steps of one batch
    tie_tolerance: float  # gains within this fraction of the best count as equal

    def count_steps(self, seed_count: int) -> int:
        """The steps that a batch draws for, when there are `seed_count` seeds."""
        return max(1, min(self.max_candidates // self.trial_count, seed_count // 4, self.k - seed_count))

    def count_candidates(self, step_count: int) -> int:
        return self.trial_count if step_count == 1 else step_count * self.trial_count + self.trial_count // 2


class SeedKernels(Kernels):
    """Keeps each row's exact distance to its closest seed. Indices and results are NumPy arrays."""

    def initialize(self, X: Array, weights: Array | None, min_distances: Array) -> None:
        """Start from `min_distances`, the float64 distances to the seeds so far, which may be overwritten."""
        self.X, self.weights, self.min_distances = X, weights, min_distances

    def select_seeds(self, plan: SeedingPlan, rng: np.random.RandomState) -> list[int]:
        """The k - 1 rows that follow the first seed; fewer if every row coincides with a seed.

        The candidates of several steps are drawn at once, so that the rows are read once for all of them.
        Keeping each with probability (cost now) / (cost when drawn) makes it a draw from the current costs,
        so the distribution is that of drawing step by step.
        """
        seeds: list[int] = []
        carried_over = np.empty(0, np.intp)  # drawn for a step that its batch could not complete
        while len(seeds) < plan.k - 1:
            step_count = plan.count_steps(len(seeds) + 1)
            count = plan.count_candidates(step_count)
            drawn = self.sample_rows(rng.uniform(size=count - len(carried_over)))
            if drawn is None:
                break
            candidates = np.concatenate([carried_over, drawn])
            self.set_candidates(candidates)
            thresholds = (
                self.get_min_distances(candidates) * rng.uniform(size=count) if step_count > 1 else None
            )
            positions = np.arange(count)
            while len(positions) >= plan.trial_count:
                gains = self.compute_gains(positions[: plan.trial_count])
                best = positions[np.argmax(gains >= gains.max() * (1 - plan.tie_tolerance))]
                seeds.append(candidates[best])
                if len(seeds) == plan.k - 1:
                    break
                self.add(best)
                positions = positions[plan.trial_count :]
                if thresholds is not None:
                    positions = positions[
                        self.get_min_distances(candidates[positions]) > thresholds[positions]
                    ]
            carried_over = candidates[positions]
        return seeds

    def sample_rows(self, uniforms: np.ndarray) -> np.ndarray | None:
        """Sample a row for each uniform in [0, 1), by weight times distance; None if all are zero."""
        xp = self.xp
        costs = self.min_distances if self.weights is None else self.min_distances * self.weights
        total = float(xp.sum(costs))
        if total == 0:
            return None
        # Integers, because a GPU's cumulative sum of floats is not deterministic.
        cumulative = xp.cumulative_sum(xp.astype(xp.round(costs / total * 2.0**61), xp.int64))
        targets = self.backend.asarray((uniforms * int(cumulative[-1])).astype(np.int64))
        return to_numpy(xp.searchsorted(cumulative, xp.minimum(targets, cumulative[-1] - 1), side="right"))

    def get_min_distances(self, rows: np.ndarray) -> np.ndarray:
        return to_numpy(self.xp.take(self.min_distances, self.backend.asarray(rows)))

    def set_candidates(self, candidates: np.ndarray) -> None:
        """Set the row indices to which the `positions` of later calls refer."""
        self.candidates = candidates

    def compute_gains(self, positions: np.ndarray) -> np.ndarray:
        """By how much each candidate would lower the weighted sum of distances.

        Only the choice matters: gains within a millionth of the best are exact if there are several, and
        the others may be any values that stay that far below.
        """
        xp, gains = self.xp, self.backend.zeros(len(positions))
        points = self._take_candidates(positions)
        for chunk in slice_rows(self.X.shape[0], max(points.shape)):
            min_distances = self.min_distances[chunk]
            reductions = min_distances[:, None] - self._cap_distances(
                self.X[chunk, ...], points, min_distances
            )
            gains += xp.sum(
                reductions if self.weights is None else reductions * self.weights[chunk][:, None], axis=0
            )
        return to_numpy(gains)

    def add(self, position: int) -> None:
        """Make a candidate a seed."""
        point = self._take_candidates(np.array([position]))
        chunks = slice_rows(*self.X.shape)
        self.min_distances = concat(
            [
                self._cap_distances(self.X[chunk, ...], point, self.min_distances[chunk])[:, 0]
                for chunk in chunks
            ]
        )

    def _take_candidates(self, positions: np.ndarray) -> Array:
        return self.xp.take(self.X, self.backend.asarray(self.candidates[positions]), axis=0)

    def _cap_distances(self, rows: Array, points: Array, caps: Array) -> Array:
        """(n_rows, n_points) exact distances, or the row's cap where that is less."""
        distance_filter = DistanceFilter(points)
        estimates, norms = distance_filter.estimate(rows)
        is_candidate = estimates <= distance_filter.compute_threshold(caps, norms)[:, None]
        exact = self.xp.full_like(estimates, math.inf)
        exact[is_candidate] = distance_filter.compute_exact(rows, is_candidate)
        return self.xp.minimum(exact, caps[:, None])
