"""Each row's nearest center."""

import math

from gpukmeans.arrays import Array, concat, slice_rows
from gpukmeans.kernels.base import Kernels
from gpukmeans.kernels.portable.distances import DistanceFilter, squared_distances


class AssignmentKernels(Kernels):
    def assign(self, X: Array, centers: Array, cache_bytes_per_row: int = 0) -> Array:
        """int32 labels; the lowest index wins a tie.

        Up to `cache_bytes_per_row` may be cached to speed up later calls on the same rows. Such a call may
        overwrite the labels that this one returned, and `centers` must not change until then.
        """
        distance_filter = DistanceFilter(centers)
        row_slices = slice_rows(X.shape[0], max(centers.shape))
        return concat([self._find_nearest(X[row_slice, ...], distance_filter) for row_slice in row_slices])

    def compute_distances(self, X: Array, centers: Array, labels: Array | None) -> Array:
        """Each row's exact squared distance to its center; with no labels, to the only center."""
        return concat(
            [
                squared_distances(
                    X[row_slice, ...],
                    centers if labels is None else self.xp.take(centers, labels[row_slice], axis=0),
                )
                for row_slice in slice_rows(*X.shape)
            ]
        )

    def _find_nearest(self, rows: Array, distance_filter: DistanceFilter) -> Array:
        xp = self.xp
        estimates, norms = distance_filter.estimate(rows)
        labels = xp.argmin(estimates, axis=1)
        min_estimates = xp.take_along_axis(estimates, labels[:, None], axis=1)[:, 0]
        candidates = estimates <= distance_filter.compute_candidate_threshold(min_estimates, norms)[:, None]
        if int(xp.count_nonzero(candidates)) > rows.shape[0]:
            is_ambiguous = xp.count_nonzero(candidates, axis=1) > 1
            candidates = candidates[is_ambiguous]
            exact = xp.full_like(candidates, math.inf, dtype=xp.float64)
            exact[candidates] = distance_filter.compute_exact(rows[is_ambiguous], candidates)
            labels[is_ambiguous] = xp.argmin(exact, axis=1)
        return xp.astype(labels, xp.int32)
