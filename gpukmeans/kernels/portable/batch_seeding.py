"""Greedy k-means++ for many small problems at once. `X` is (n_problems, n_rows, n_features)."""

import numpy as np

from gpukmeans.arrays import Array, as_float64, slice_rows, to_numpy
from gpukmeans.kernels.base import Kernels
from gpukmeans.kernels.portable.batch import compute_batch_distances


class BatchSeedKernels(Kernels):
    def select_batch_seeds(self, X: Array, uniforms: np.ndarray, tie_tolerance: float) -> np.ndarray:
        """Each problem's greedy k-means++ rows, given (n_problems, k, n_trials) `uniforms` in [0, 1).

        The first candidate wins unless another has a cost that is lower by the relative `tie_tolerance`.
        """
        problem_slices = slice_rows(X.shape[0], X.shape[1] * uniforms.shape[2])
        return np.concatenate(
            [
                self._seed_chunk(
                    X[problem_slice, ...], self.backend.asarray(uniforms[problem_slice]), tie_tolerance
                )
                for problem_slice in problem_slices
            ]
        )

    def _seed_chunk(self, X: Array, uniforms: Array, tie_tolerance: float) -> np.ndarray:
        xp = self.xp
        seeds = [xp.astype(uniforms[:, 0, :1] * X.shape[1], xp.int64)]
        min_distances = self._compute_distances(X, seeds[0])
        for step in range(1, uniforms.shape[1]):
            candidates = self._sample_rows(min_distances, uniforms[:, step, :])
            new_distances = xp.minimum(min_distances, self._compute_distances(X, candidates))
            costs = xp.sum(new_distances, axis=2)
            is_tied = costs <= xp.min(costs, axis=1, keepdims=True) * (1 + tie_tolerance)
            best = xp.argmax(xp.astype(is_tied, xp.int8), axis=1, keepdims=True)
            seeds.append(xp.take_along_axis(candidates, best, axis=1))
            min_distances = xp.take_along_axis(new_distances, best[..., None], axis=1)
        return to_numpy(xp.concat(seeds, axis=1))

    def _sample_rows(self, weights: Array, uniforms: Array) -> Array:
        """Sample a row for each uniform, by the (n_problems, 1, n_rows) `weights`; row 0 if all are zero."""
        xp = self.xp
        total = xp.sum(weights, axis=2, keepdims=True)
        probabilities = weights / xp.where(total > 0, total, 1.0)
        # Integers, because a GPU's cumulative sum of floats is not deterministic.
        cumulative = xp.cumulative_sum(xp.astype(xp.round(probabilities * 2.0**61), xp.int64), axis=2)
        last = cumulative[..., -1:]
        targets = xp.minimum(xp.astype(uniforms[..., None] * as_float64(last), xp.int64), last - 1)
        return xp.count_nonzero(cumulative <= targets, axis=2)

    def _compute_distances(self, X: Array, row_indices: Array) -> Array:
        """(n_problems, n_indices, n_rows) squared distances from the rows at `row_indices` to all rows."""
        return compute_batch_distances(X, self.xp.take_along_axis(X, row_indices[..., None], axis=1))
