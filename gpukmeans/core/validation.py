"""One pass over the rows that rejects invalid values and measures the range for fixed-point sums."""

import functools
import math
from typing import NamedTuple

import numpy as np

from gpukmeans.arrays import slice_rows, to_numpy
from gpukmeans.data.source import Block, Source
from gpukmeans.kernels.csr import SparseRows, get_stored_values
from gpukmeans.kernels.fixed_point import FixedPointFormat, MagnitudeRange, SumFormats
from gpukmeans.kernels.portable.sums import SumKernels

MAX_MAGNITUDE = 1e150  # squares of differences must stay finite
MIN_TERM = 1e-280  # the largest weighted square must reach this


class InputRange(NamedTuple):
    values: MagnitudeRange
    weights: MagnitudeRange | None

    def get_sum_formats(self, source: Source) -> SumFormats:
        if self.weights is None:
            precision = np.finfo(source.dtype).nmant + 1
            return SumFormats(FixedPointFormat.from_range(self.values, precision, source.n_rows))
        products = FixedPointFormat.from_range(self.values.multiply(self.weights), 53, source.n_rows)
        return SumFormats(products, FixedPointFormat.from_range(self.weights, 53, source.n_rows))


def validate_rows(source: Source) -> InputRange:
    blocks = source.map(_validate_block)
    values = functools.reduce(MagnitudeRange.union, (block.values for block in blocks))
    weights = [block.weights for block in blocks if block.weights is not None]
    if not weights:
        return InputRange(values, None)
    value_range = functools.reduce(MagnitudeRange.union, weights)
    if value_range.largest == 0:
        raise ValueError("sample_weight is all zero: at least one weight must be a non-zero number.")
    if value_range.largest * min(max(values.largest, 1e-100), 1) ** 2 < MIN_TERM:
        raise ValueError(
            f"sample_weight is at most {value_range.largest:g}, so sums would underflow: rescale it."
        )
    if math.isinf(4 * max(values.largest, 1) ** 2 * source.n_features * value_range.largest * source.n_rows):
        raise ValueError(
            f"sample_weight reaches {value_range.largest:g}, so the inertia would overflow: rescale it."
        )
    return InputRange(values, value_range)


def _validate_block(block: Block) -> InputRange:
    kernels, xp = block.kernels(SumKernels), block.backend.xp
    stored = get_stored_values(block.X)
    values = kernels.compute_range(stored) if stored.shape[0] else MagnitudeRange(0.0, math.inf)
    if not values.largest <= MAX_MAGNITUDE:
        raise ValueError(_describe_first_invalid_value(block))
    if block.weights is None:
        return InputRange(values, None)
    weights = kernels.compute_range(block.weights)
    if not math.isfinite(weights.largest) or float(xp.min(block.weights)) < 0:
        host = to_numpy(block.weights)
        row = int(np.argmin(np.isfinite(host) & (host >= 0)))
        description = "a negative weight" if host[row] < 0 else _describe_value(host[row])
        raise ValueError(f"sample_weight contains {description} at row {block.start + row}.")
    return InputRange(values, weights)


def _describe_first_invalid_value(block: Block) -> str:
    X, stored = block.X, get_stored_values(block.X)
    for part in slice_rows(stored.shape[0], math.prod(stored.shape[1:])):
        values = to_numpy(stored[part, ...])
        if len(invalid := np.argwhere(~(np.abs(values, dtype=np.float64) <= MAX_MAGNITUDE))):
            break
    index = part.start + int(invalid[0, 0])
    if isinstance(X, SparseRows):
        row, column = int(np.searchsorted(to_numpy(X.starts), index, side="right")) - 1, int(X.columns[index])
    else:
        row, column = index, invalid[0, 1]
    description = _describe_value(values[tuple(invalid[0])])
    return f"Input X contains {description} at row {block.start + row}, column {column}."


def _describe_value(value: float) -> str:
    if math.isfinite(value):
        return f"a value too large to square ({value:g}; the limit is {MAX_MAGNITUDE:g})"
    return "NaN" if math.isnan(value) else "infinity"
