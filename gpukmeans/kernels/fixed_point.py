"""Sums with no rounding error, so that the result is independent of order, chunking and row removal.

A value is split into limbs: integer multiples of a few fixed powers of two, which are added as int64.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpukmeans.arrays import Array

FINEST_EXPONENT = -1020  # keeps every unit and its inverse a normal float64


class MagnitudeRange(NamedTuple):
    """The largest magnitude in an array (not finite if any value is not), and the smallest that is not 0."""

    largest: float
    smallest: float

    def union(self, other: "MagnitudeRange") -> "MagnitudeRange":
        largest = other.largest if math.isnan(other.largest) else max(self.largest, other.largest)
        return MagnitudeRange(largest, min(self.smallest, other.smallest))

    def multiply(self, other: "MagnitudeRange") -> "MagnitudeRange":
        return MagnitudeRange(
            self.largest * other.largest, max(self.smallest * other.smallest, math.ulp(0.0))
        )


class FixedPointFormat(NamedTuple):
    """The unit of each limb, coarsest first. A limb is under 2**50 units, and a sum of limbs under 2**62."""

    units: tuple[float, ...] = (1.0,)

    @classmethod
    def from_range(cls, value_range: MagnitudeRange, digits: int, n_rows: int) -> "FixedPointFormat":
        """The format for any sum of `n_rows` values of `digits` significant bits within `value_range`."""
        if value_range.largest == 0:
            return cls()
        limb_bits = min(50, 62 - n_rows.bit_length())
        max_exponent = math.frexp(value_range.largest)[1]
        min_exponent = max(math.frexp(value_range.smallest)[1] - digits, FINEST_EXPONENT)
        limbs = range(1, max(1, -((min_exponent - max_exponent) // limb_bits)) + 1)
        return cls(tuple(2.0 ** max(max_exponent - limb_bits * limb, FINEST_EXPONENT) for limb in limbs))


class SumFormats(NamedTuple):
    values: FixedPointFormat  # for weight * value
    weights: FixedPointFormat = FixedPointFormat()


@dataclass(eq=False)
class ClusterSums:
    """Each cluster's weighted sum of rows and its total weight, in fixed point."""

    formats: SumFormats
    values: Array  # (k, limbs, n_features) int64
    weights: Array  # (k, limbs) int64

    def __add__(self, other: "ClusterSums") -> "ClusterSums":
        return replace(self, values=self.values + other.values, weights=self.weights + other.weights)
