"""The exact squared distance, and a filter that finds the pairs that need it (docs/exactness.md)."""

import numpy as np

from gpukmeans.arrays import Array, as_float64, concat, get_namespace, slice_rows

EPSILON = 2.0**-53
UNDERFLOW = 1e-300  # bounds the total error of squares below float64's normal range


def ordered_sum(terms: Array) -> Array:
    """The sum along the last axis, strictly from left to right."""
    if isinstance(terms, np.ndarray) and terms.shape[-1] ** 2 > terms.size:  # few, long rows
        return np.add.accumulate(terms, axis=-1)[..., -1].copy()
    total = terms[..., 0]
    for column in range(1, terms.shape[-1]):
        total = total + terms[..., column]
    return total


def squared_distances(rows: Array, others: Array) -> Array:
    """The distance that defines every label: float64 differences, squared and added in column order."""
    differences = as_float64(rows) - as_float64(others)
    return ordered_sum(differences * differences)


class DistanceFilter:
    """Squared distances to fixed points by one matrix product, with a bound on their error."""

    def __init__(self, points: Array) -> None:
        self.xp = xp = get_namespace(points)
        self.points = as_float64(points)
        self.origin = xp.sum(self.points, axis=0) / points.shape[0]
        shifted = self.points - self.origin
        self.norms = xp.sum(shifted * shifted, axis=1)
        self.factors = -2.0 * shifted.T
        self.tolerance = 4 * (points.shape[1] + 4) * EPSILON

    def estimate(self, rows: Array) -> tuple[Array, Array]:
        """(n_rows, n_points) estimates, and each row's squared distance to `origin`."""
        shifted = as_float64(rows) - self.origin
        norms = self.xp.vecdot(shifted, shifted)
        estimates = shifted @ self.factors
        estimates += self.norms
        estimates += norms[:, None]
        return estimates, norms

    def compute_threshold(self, values: Array, norms: Array) -> Array:
        """For each row, an upper bound on an estimate whose exact distance is `values`, and vice versa."""
        return values + self.tolerance * (3 * norms + 3 * self.xp.abs(values)) + UNDERFLOW

    def compute_candidate_threshold(self, estimates: Array, norms: Array) -> Array:
        """For each row, the largest estimate of a point that may be as near as one with `estimates`."""
        return self.compute_threshold(self.compute_threshold(estimates, norms), norms)

    def compute_exact(self, rows: Array, mask: Array) -> Array:
        """The exact distances where the (n_rows, n_points) `mask` is set, in row order."""
        xp = self.xp
        row_indices, point_indices = xp.nonzero(mask)
        chunks = [
            squared_distances(
                xp.take(rows, row_indices[pair_slice], axis=0),
                xp.take(self.points, point_indices[pair_slice], axis=0),
            )
            for pair_slice in slice_rows(row_indices.shape[0], rows.shape[1])
        ]
        return concat(chunks) if chunks else as_float64(row_indices)
