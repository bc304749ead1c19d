"""Quantization of points, and bounds on the distances between them (derived in docs/exactness.md).

A point is transformed to `x * scale - shift`, and stored as `code_scale * code`, where `code` is a vector of
int16 or int8. The transformed distance from a point in a panel to another point lies between these bounds:

    sqrt((1 - relative_error) * estimate) - quantization_error
    sqrt((1 + relative_error) * (estimate + both rounding errors)) + quantization_error

where `estimate` is the result of `compute_estimates` plus the first point's norm bound, and
`quantization_error` is `error_per_scale` times its `code_scale`.

A panel holds PANEL points, one in each lane: a vector for each metadata field, then a vector for each int32
word of the codes. A word packs two int16 or four int8 values.
"""

import math
from typing import Any

import numpy as np

from gpukmeans.kernels.cpu.simd.jit import CACHE_LINE, HAS_INT8_DOT, LANES, helper
from gpukmeans.kernels.cpu.simd.memory import Pointer, load, pointer, pointer_as, prefetch, stack_alloc, store
from gpukmeans.kernels.cpu.simd.tile import add_int8_products, add_int16_products, dot_int16_pairs, make_tile
from gpukmeans.kernels.cpu.simd.transpose import make_column_loader
from gpukmeans.kernels.cpu.simd.vector import (
    absolute,
    convert,
    fma,
    maximum,
    minimum,
    reinterpret,
    splat,
    sqrt,
    where,
)

PANEL = 2 * LANES
OFFSET_COUNT = 2 * PANEL  # row offsets that `encode_panel` reads: one panel to encode, and one to prefetch
TILE = 4  # points that are evaluated against a panel at once
int16_tile = make_tile(add_int16_products, PANEL, TILE)
int8_tile = make_tile(add_int8_products, PANEL, TILE) if HAS_INT8_DOT else int16_tile
load_columns = make_column_loader(PANEL)

# The float32 metadata of a point. NORM_BOUND is a lower bound on the squared norm of `code_scale * code`.
CODE_SCALE, NORM_BOUND, ROUNDING_ERROR = range(METADATA_COUNT := 3)
INT8_BIAS = 128  # added to a panel's int8 codes, which the instruction reads as unsigned
INT16_NORM = 32000  # the Euclidean norm of every int16 code
INT8_RELATIVE_ERROR = 2.0**-6
MAX_FEATURES = 2**16  # dot products of longer codes could overflow int32
MAX_VALUE = 2.0**40  # transformed values are clamped to this, which can only shorten a distance
CLAMPED_ERROR = 1e36  # the rounding error of a clamped point: above any estimate
PADDING_NORM = 1e38  # the norm bound of a padding point: above any upper bound
UNDERFLOW_ERROR = 2.0**-100  # above the total error from underflow
ROUNDER = 1.5 * 2.0**23  # adding it rounds a float32 to an integer, which is left in the low bits
BLOCK_COLUMNS = CACHE_LINE // 4  # columns transposed at once
BLOCK_SIZE = BLOCK_COLUMNS * PANEL


def get_error_bounds(n_features: int, use_int8: bool) -> tuple[np.float32, np.float32]:
    """`relative_error`, enlarged to cover the rounding of the bounds themselves, and `error_per_scale`."""
    error_per_scale = 0 if use_int8 else 1.03 * math.sqrt(n_features) + 0.03
    relative_error = INT8_RELATIVE_ERROR if use_int8 else 1.1 * error_per_scale / INT16_NORM
    return np.float32(relative_error + 2.0**-19), np.float32(error_per_scale)


@helper
def encode_panel(
    X: Pointer,
    row_offsets: Pointer,
    n_features: int,
    scale: float,
    shift: Pointer,
    use_int8: bool,
    transformed: Pointer,
    panel: Pointer,
) -> None:
    """Encode the PANEL rows that start at X[row_offsets[i]], and prefetch the next PANEL of `row_offsets`.

    `transformed` is float32 scratch for `n_features + 3` vectors.
    """
    block = stack_alloc(shift, BLOCK_SIZE)
    norm, max_abs = splat(UNDERFLOW_ERROR, np.float32, PANEL), splat(UNDERFLOW_ERROR**0.5, np.float32, PANEL)
    for first in range(0, n_features, BLOCK_COLUMNS):
        count = min(BLOCK_COLUMNS, n_features - first)
        load_columns(pointer(X, first), row_offsets, count, block)
        for lane in range(PANEL, 2 * PANEL):
            prefetch(X, row_offsets[lane] + first + count - 1)
        for t in range(count):
            values = convert(fma(load(block, t * PANEL, PANEL), scale, -shift[first + t]), np.float32)
            values = maximum(minimum(values, MAX_VALUE), -MAX_VALUE)
            store(transformed, (first + t) * PANEL, values)
            norm, max_abs = fma(values, values, norm), maximum(max_abs, absolute(values))
    for t in range(n_features, n_features + 3):
        store(transformed, t * PANEL, splat(0, np.float32, PANEL))
    codes, squares = pointer(panel, METADATA_COUNT * PANEL), splat(0, np.int32, PANEL)
    if use_int8:
        factor, errors = 127 / max_abs, splat(0.01, np.float32, PANEL)
        for t in range((n_features + 3) >> 2):
            packed = splat(0, np.int32, PANEL)
            for byte in range(4):
                values = load(transformed, (4 * t + byte) * PANEL, PANEL)
                rounded = fma(values, factor, ROUNDER)
                error, code = fma(values, factor, ROUNDER - rounded), convert(rounded - ROUNDER, np.int32)
                errors, squares = fma(error, error, errors), squares + code * code
                packed |= code + INT8_BIAS << 8 * byte
            store(codes, t * PANEL, packed)
    else:
        factor, errors = INT16_NORM / sqrt(norm), splat(0, np.float32, PANEL)  # see `error_per_scale`
        for t in range((n_features + 1) >> 1):
            even = reinterpret(fma(load(transformed, 2 * t * PANEL, PANEL), factor, ROUNDER), np.int32)
            odd = reinterpret(fma(load(transformed, (2 * t + 1) * PANEL, PANEL), factor, ROUNDER), np.int32)
            packed = (even & 0xFFFF) | (odd << 16)
            store(codes, t * PANEL, packed)
            squares = dot_int16_pairs(squares, packed, packed)
    code_scale, metadata = 1 / factor, pointer_as(panel, 0, np.float32)
    norm = code_scale * (code_scale * convert(squares, np.float32))
    error = code_scale * (code_scale * errors * (1.05 * (2 / INT8_RELATIVE_ERROR + 5)))
    error += fma(norm, 20 * 2.0**-24, UNDERFLOW_ERROR)
    store(metadata, CODE_SCALE * PANEL, code_scale)
    store(metadata, NORM_BOUND * PANEL, norm - error)
    store(metadata, ROUNDING_ERROR * PANEL, where(max_abs < MAX_VALUE, error * 2, CLAMPED_ERROR))


@helper
def load_metadata(panel: Pointer, error_per_scale: float) -> tuple[Any, Any, Any, Any]:
    """Each lane's code scale times -2, norm bound, rounding error and quantization error."""
    metadata = pointer_as(panel, 0, np.float32)
    code_scales = load(metadata, CODE_SCALE * PANEL, PANEL)
    norm_bounds = load(metadata, NORM_BOUND * PANEL, PANEL)
    rounding_errors = load(metadata, ROUNDING_ERROR * PANEL, PANEL)
    return code_scales * -2, norm_bounds, rounding_errors, code_scales * error_per_scale


@helper
def compute_upper_bounds(squares: Any, quantization_errors: Any, relative_error: float) -> Any:
    """Upper bounds on distances, where `squares` is the estimate plus both rounding errors."""
    return sqrt(maximum(squares, 0) * (1 + relative_error)) + quantization_errors


@helper
def compute_thresholds(distances: Any, quantization_errors: Any, relative_error: float) -> Any:
    """The largest estimate that a point within `distances` can have."""
    radii = distances + quantization_errors
    return radii * radii * (1 / (1 - relative_error))


@helper
def compute_estimates(products: Any, code_scales: Any, metadata: Pointer) -> Any:
    """Estimates from a panel's lanes to the point with this `metadata`, without the lanes' norm bounds."""
    return fma(convert(products, np.float32) * code_scales, metadata[CODE_SCALE], metadata[NORM_BOUND])
