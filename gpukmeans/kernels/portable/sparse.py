"""Euclidean distances from sparse rows to dense centers, in time proportional to the stored entries."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpukmeans.arrays import Array, as_float64, concat, convert_like, get_namespace, slice_rows, to_numpy
from gpukmeans.kernels.csr import SparseRows, items_per_row
from gpukmeans.kernels.portable.distance_matrix import DistanceMatrixKernels, DistanceMatrixSeedKernels
from gpukmeans.kernels.portable.distances import EPSILON, UNDERFLOW, DistanceFilter, ordered_sum

CANCELLATION = 1e-4  # an estimate below this fraction of the row's squared norm is recomputed
MAX_EXACT_FEATURES = 256  # up to this many, an exact distance is about as fast as a refined one


class SparseDistanceFilter(DistanceFilter):
    """Estimates (|x|² + |c|²) - 2 x·c, each sum in column order. Shifting the origin would densify rows."""

    def __init__(self, points: Array) -> None:
        self.xp, self.points = get_namespace(points), points
        self.tolerance = 4 * (points.shape[1] + 4) * EPSILON
        self.norms, self._splits = self._prepare_points(), np.full((points.shape[0], 3), np.nan)

    def _prepare_points(self) -> Array:
        """Prepare the points for `estimate`, and return their squared norms."""
        slices = slice_rows(*self.points.shape)
        return concat([ordered_sum(as_float64(self.points[row_slice, ...]) ** 2) for row_slice in slices])

    def estimate(self, rows: SparseRows) -> tuple[Array, Array]:
        xp, k = self.xp, self.points.shape[0]

        def products(values: Array, columns: Array) -> Array:
            factors = xp.take(self.points, xp.reshape(columns, (-1,)), axis=1)
            return as_float64(xp.reshape(factors, (k, *columns.shape))) * values

        norms = rows.compute_squared_norms()
        return (norms[:, None] + self.norms) - 2 * rows.sum_rows(products, k), norms

    def compute_exact(self, rows: SparseRows, mask: Array) -> Array:
        row_ids, point_ids = map(to_numpy, self.xp.nonzero(mask))
        return convert_like(self.compute_pair_distances(rows, row_ids, point_ids), self.points)

    def compute_pair_distances(
        self, rows: SparseRows, row_ids: np.ndarray, point_ids: np.ndarray
    ) -> np.ndarray:
        """Exact distances of pairs, on the host. Columns where both are 0 add nothing, and are skipped."""
        distances = to_numpy(self.norms)[point_ids]  # which is exact for an empty row
        host, ones = rows.to_scipy(), np.ones(rows.n_features)
        lengths = np.diff(host.indptr)[row_ids]
        for index in np.unique(point_ids[lengths > 0]).tolist():
            pairs = np.flatnonzero((point_ids == index) & (lengths > 0))
            values, columns = self.get_nonzeros(index)
            other = csr_array((values, columns, [0, len(values)]), (1, rows.n_features))
            for row_slice in slice_rows(len(pairs), other.nnz + int(lengths[pairs].mean())):
                differences = host[row_ids[pairs[row_slice]]] - other[np.zeros(len(pairs[row_slice]), int)]
                differences.data **= 2
                distances[pairs[row_slice]] = differences @ ones
        return distances

    def refine_distances(self, rows: SparseRows, row_ids: np.ndarray, point_ids: np.ndarray) -> np.ndarray:
        """Distances of pairs without cancellation error, on the host, from the row's entries alone.

        The point's other columns add its squared norm minus its squares in these columns. Each square is
        split into a coarse part, whose sums are exact, and a fine one.
        """
        host, ones, distances = rows.to_scipy(), np.ones(rows.n_features), np.empty(len(row_ids))
        splits = self.get_splits(point_ids)
        for row_slice in slice_rows(len(row_ids), items_per_row(rows)):
            pairs = host[row_ids[row_slice]]
            entry_points = np.repeat(point_ids[row_slice], np.diff(pairs.indptr))
            others = self._host_points[entry_points, pairs.indices].astype(np.float64)
            stored_terms, coarse, fine = (
                csr_array((terms, pairs.indices, pairs.indptr), pairs.shape) @ ones
                for terms in ((pairs.data - others) ** 2, *_split(others**2, splits[entry_points, 0]))
            )
            _, coarse_totals, fine_totals = splits[point_ids[row_slice]].T
            other_terms = (coarse_totals - coarse) + (fine_totals - fine)
            distances[row_slice] = stored_terms + np.maximum(other_terms, 0)
        return distances

    def get_splits(self, indices: np.ndarray) -> np.ndarray:
        """(n_points, 3), valid at `indices`: the split constant, and the coarse and fine sums of squares."""
        missing = np.bincount(indices, minlength=len(self._splits)) * np.isnan(self._splits[:, 0])
        self._fill_splits(np.flatnonzero(missing))
        return self._splits

    def _fill_splits(self, indices: np.ndarray) -> None:
        for index in indices:
            split_constant = 2 * float(self.norms[int(index)])
            coarse, fine = _split(np.append(self.get_nonzeros(int(index))[0], 0.0) ** 2, split_constant)
            self._splits[index] = split_constant, coarse.sum(), np.cumsum(fine)[-1]

    @functools.cached_property
    def _host_points(self) -> np.ndarray:
        return to_numpy(self.points)

    def get_nonzeros(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A point's nonzero values as float64, and their columns."""
        point = self._host_points[index]
        columns = np.flatnonzero(point != 0)
        return point[columns].astype(np.float64), columns


def _split(squares: np.ndarray, split_constant: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    coarse = (squares + split_constant) - split_constant
    return coarse, squares - coarse


class SparseKernels(DistanceMatrixKernels):
    """Labels are exact. Distances are accurate to about 1e-10, and 0 for a row on its center."""

    def make_filter(self, points: Array) -> SparseDistanceFilter:
        return SparseDistanceFilter(points)

    def iterate_costs(self, X: SparseRows, points: Array) -> Iterator[tuple[slice, Array]]:
        distance_filter = self.make_filter(points)
        for row_slice in slice_rows(X.shape[0], points.shape[0]):
            estimates, norms = distance_filter.estimate(X[row_slice, ...])
            is_inaccurate = estimates <= CANCELLATION * norms[:, None]
            if self.xp.any(is_inaccurate):
                row_ids, point_ids = map(to_numpy, self.xp.nonzero(is_inaccurate))
                refined = distance_filter.refine_distances(X[row_slice, ...], row_ids, point_ids)
                estimates[is_inaccurate] = convert_like(refined, points)
            yield row_slice, estimates

    def assign(self, X: SparseRows, centers: Array, cache_bytes_per_row: int = 0) -> Array:
        distance_filter, slices = self.make_filter(centers), slice_rows(X.shape[0], centers.shape[0])
        return concat([self._find_nearest(X[row_slice, ...], distance_filter) for row_slice in slices])

    def compute_distances(self, X: SparseRows, centers: Array, labels: Array | None) -> Array:
        xp, chunks = self.xp, []
        for row_slice, costs in self.iterate_costs(X, centers):
            if labels is not None:
                costs = xp.take_along_axis(costs, labels[row_slice][:, None], axis=1)
            chunks.append(costs[:, 0])
        return concat(chunks)

    def _find_nearest(self, rows: SparseRows, distance_filter: Any) -> Array:
        """Each stage is slower and more accurate than the last, and rechecks the remaining candidates."""
        estimates, norms = distance_filter.estimate(rows)
        thresholds = distance_filter.compute_candidate_threshold(self.xp.min(estimates, axis=1), norms)
        pairs = self.xp.nonzero(self.xp.reshape(estimates <= thresholds[:, None], (-1,)))[0]
        row_ids, point_ids = np.divmod(to_numpy(pairs), estimates.shape[1])
        underflow_error = distance_filter.tolerance**2 * float(self.xp.max(distance_filter.norms)) + UNDERFLOW
        stages = [
            (distance_filter.refine_distances, 4 * distance_filter.tolerance, underflow_error),
            (distance_filter.compute_pair_distances, 0, 0),
        ]
        first_stage = int(rows.n_features <= MAX_EXACT_FEATURES)
        for compute_distances, relative_error, absolute_error in stages[first_stage:]:
            counts, distances = np.bincount(row_ids), np.zeros(len(row_ids))
            if len(ambiguous := np.flatnonzero(counts[row_ids] > 1)):
                distances[ambiguous] = compute_distances(rows, row_ids[ambiguous], point_ids[ambiguous])
                minima = np.minimum.reduceat(distances, np.cumsum(counts) - counts)
                kept = np.flatnonzero(distances <= (minima * (1 + relative_error) + absolute_error)[row_ids])
                row_ids, point_ids = row_ids[kept], point_ids[kept]
        return self.backend.asarray(point_ids[np.flatnonzero(np.diff(row_ids, prepend=-1))], np.int32)

    def _to_distances(self, costs: Array) -> Array:
        return self.xp.sqrt(costs)


class SparseSeedKernels(DistanceMatrixSeedKernels):
    matrix_interface = SparseKernels
