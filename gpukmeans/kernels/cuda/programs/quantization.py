# mypy: ignore-errors
"""Half squared distances between float16 codes, on tensor cores, and the bounds on their error.

docs/gpu.md derives the bounds. All lengths are in the quantizer's scale. A packed point has its codes, half
its squared norm, and its quantization error divided by its norm plus 1. Packed arrays are padded.
"""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets, load_columns, to_float64

MAX_FLOAT16 = tl.constexpr(65504.0)
MIN_NORMAL_FLOAT16 = tl.constexpr(2.0**-14)
PADDING_NORM = tl.constexpr(2.0**100)  # above every real estimate and every threshold
ROW_MULTIPLE = tl.constexpr(256)  # of packed arrays: a multiple of every tile
ROUND_UP = tl.constexpr(1 + 2.0**-20)  # covers a few float32 roundings
TYPICAL_EXPONENT = tl.constexpr(7)  # a typical scaled row is just under 2**7 long
MAX_SCALE_EXPONENT = tl.constexpr(400)  # keeps what float64 loses to underflow below the error bound


@triton.jit
def _get_sample_pointers(x_ptr, points_ptr, n_rows, n_points, N_FEATURES: tl.constexpr, COUNT: tl.constexpr):
    """COUNT evenly spaced rows of each array."""
    steps = tl.arange(0, COUNT).to(tl.int64)
    return (
        x_ptr + steps * n_rows // COUNT * N_FEATURES,
        points_ptr + steps * n_points // COUNT * N_FEATURES,
    )


@triton.jit
def _rank(values):
    """Each value's position in sorted order."""
    index = tl.arange(0, values.shape[0])
    tied_before = (values[None, :] == values[:, None]) & (index[None, :] < index[:, None])
    return tl.sum(((values[None, :] < values[:, None]) | tied_before).to(tl.int32), axis=1)


@triton.jit
def origin_kernel(
    x_ptr, points_ptr, transform_ptr, n_rows, n_points, N_FEATURES: tl.constexpr, COUNT: tl.constexpr
):
    """One program a column: the median of a sample, or 0 if that is as good, which keeps float16 exact."""
    column = tl.program_id(0)
    row_ptrs, point_ptrs = _get_sample_pointers(x_ptr, points_ptr, n_rows, n_points, N_FEATURES, COUNT)
    values = tl.join(to_float64(tl.load(row_ptrs + column)), to_float64(tl.load(point_ptrs + column)))
    values = tl.reshape(values, (2 * COUNT,))
    ranks = _rank(values)
    median = tl.sum(tl.where(ranks == COUNT, values, 0.0), axis=0)
    quartiles = tl.where(ranks == 3 * COUNT // 2, values, tl.where(ranks == COUNT // 2, -values, 0.0))
    tl.store(transform_ptr + column, tl.where(4 * tl.abs(median) > tl.sum(quartiles, axis=0), median, 0.0))


@triton.jit
def scale_kernel(
    x_ptr, points_ptr, transform_ptr, n_rows, n_points,
    N_FEATURES: tl.constexpr, COUNT: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Append the scale to the origin: a power of two from the median non-zero norm of a sample."""
    row_ptrs, point_ptrs = _get_sample_pointers(x_ptr, points_ptr, n_rows, n_points, N_FEATURES, COUNT)
    mask = tl.full((COUNT,), True, tl.int1)
    row_squares, point_squares = (
        tl.zeros((COUNT, BLOCK_D), tl.float64),
        tl.zeros((COUNT, BLOCK_D), tl.float64),
    )
    for first in range(0, N_FEATURES, BLOCK_D):
        columns = first + tl.arange(0, BLOCK_D)
        origin = tl.load(transform_ptr + columns, mask=columns < N_FEATURES, other=0)[None, :]
        rows = load_columns(row_ptrs, mask, columns, N_FEATURES) - origin
        points = load_columns(point_ptrs, mask, columns, N_FEATURES) - origin
        row_squares += rows * rows
        point_squares += points * points
    squares = tl.reshape(tl.join(tl.sum(row_squares, axis=1), tl.sum(point_squares, axis=1)), (2 * COUNT,))
    median_rank = COUNT + tl.sum((squares == 0).to(tl.int32), axis=0) // 2
    typical = tl.sum(tl.where(_rank(squares) == median_rank, squares, 0.0), axis=0)
    norm_exponent = ((tl.where(typical > 0, typical, 1.0).to(tl.int64, bitcast=True) >> 52) - 1021) >> 1
    exponent = tl.minimum(TYPICAL_EXPONENT - norm_exponent, MAX_SCALE_EXPONENT)
    tl.store(transform_ptr + N_FEATURES, ((exponent + 1023) << 52).to(tl.float64, bitcast=True))


@triton.jit
def pack_rows(
    x_ptr, transform_ptr, codes_ptr, half_norms_ptr, errors_ptr, maxima_ptr, rows, mask, targets,
    N_FEATURES: tl.constexpr, DEPTH: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Shift, scale and round `rows` into `targets`, which become padding outside `mask`.

    Given `maxima_ptr` they are points: their codes are negated, and the two int32 cells there are raised to
    the bits of the largest relative error and the largest norm.
    """
    sign: tl.constexpr = 1.0 if maxima_ptr is None else -1.0
    scale = tl.where(mask, tl.load(transform_ptr + N_FEATURES), 0.0)[:, None]
    squares, squared_errors = tl.zeros(rows.shape, tl.float64), tl.zeros(rows.shape, tl.float64)
    for first in range(0, DEPTH, BLOCK_D):
        columns = first + tl.arange(0, BLOCK_D)
        origin = tl.load(transform_ptr + columns, mask=columns < N_FEATURES, other=0)
        shifted = load_columns(x_ptr + rows * N_FEATURES, mask, columns, N_FEATURES) - origin[None, :]
        values = tl.minimum(tl.maximum((shifted * scale).to(tl.float32), -MAX_FLOAT16), MAX_FLOAT16)
        codes = tl.where(tl.abs(values) < MIN_NORMAL_FLOAT16, 0.0, values * sign).to(tl.float16)
        tl.store(codes_ptr + targets[:, None] * DEPTH + columns[None, :], codes)
        rounded = codes.to(tl.float32) * sign
        squares += tl.sum(rounded * rounded, axis=1).to(tl.float64)
        squared_errors += tl.sum((values - rounded) * (values - rounded), axis=1).to(tl.float64)
    norms = tl.sqrt(squares.to(tl.float32))
    errors = tl.sqrt(squared_errors.to(tl.float32)) / (norms + 1.0) + 2.0**-22  # float32 rounded them first
    tl.store(half_norms_ptr + targets, tl.where(mask, (squares * 0.5).to(tl.float32), PADDING_NORM))
    tl.store(errors_ptr + targets, errors)
    if maxima_ptr is not None:
        tl.atomic_max(maxima_ptr, tl.max(errors, axis=0).to(tl.int32, bitcast=True), sem="relaxed")
        tl.atomic_max(maxima_ptr + 1, tl.max(norms, axis=0).to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def pack_kernel(
    x_ptr, codes_ptr, half_norms_ptr, errors_ptr, maxima_ptr, n_rows, transform_ptr,
    N_FEATURES: tl.constexpr, DEPTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    rows = get_tile_offsets(tl.program_id(0), BLOCK_M)
    pack_rows(
        x_ptr, transform_ptr, codes_ptr, half_norms_ptr, errors_ptr, maxima_ptr,
        rows, rows < n_rows, rows, N_FEATURES, DEPTH, BLOCK_D,
    )  # fmt: skip


@triton.jit
def load_first_codes(codes_ptr, rows, DEPTH: tl.constexpr, BLOCK_D: tl.constexpr):
    return tl.load(codes_ptr + rows[:, None] * DEPTH + tl.arange(0, BLOCK_D)[None, :])


@triton.jit
def estimate_tile(
    codes_ptr, rows, first_codes, half_norms, point_codes_ptr, points, point_half_norms,
    DEPTH: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """(rows, points) estimates of half the squared distance. `first_codes` is from `load_first_codes`."""
    columns = tl.arange(0, BLOCK_D)
    right_ptrs = point_codes_ptr + columns[:, None] + points.to(tl.int64)[None, :] * DEPTH
    estimates = point_half_norms[None, :] + half_norms[:, None]
    if DEPTH == BLOCK_D:  # the rows are loaded once for all points
        estimates = tl.dot(first_codes, tl.load(right_ptrs), estimates)
    else:
        left_ptrs = codes_ptr + rows[:, None] * DEPTH + columns[None, :]
        for column in range(0, DEPTH, BLOCK_D):
            estimates = tl.dot(tl.load(left_ptrs + column), tl.load(right_ptrs + column), estimates)
    return estimates


@triton.jit
def load_error_model(half_norms, errors, maxima_ptr, DEPTH: tl.constexpr):
    """What the bounds below need: r, e, t, m and gamma of docs/gpu.md, each rounded up."""
    norms = (tl.sqrt(2.0 * half_norms) + 1.0) * (1 + 2.0**-10)
    point_error = tl.load(maxima_ptr).to(tl.float32, bitcast=True) * (1 + 2.0**-10)
    max_point_norm = (tl.load(maxima_ptr + 1).to(tl.float32, bitcast=True) + 1.0) * (1 + 2.0**-10)
    return norms, errors * norms, point_error, max_point_norm, (1.25 * DEPTH + 32) * 2.0**-23


@triton.jit
def _bound_errors(distance, model):
    """For points whose codes are within `distance` of the row's: their norm, their quantization error, and
    the rounding error of their estimates."""
    norms, _, point_error, max_point_norm, gamma = model
    point_norms = tl.minimum(norms + distance, max_point_norm)
    rounding_errors = 0.5 * gamma * (norms * norms + point_norms * point_norms + distance * distance)
    return point_norms, point_error * point_norms, rounding_errors


@triton.jit
def _bound_code_distance(estimate, model):
    """A loose upper bound on the distance between the codes that gave `estimate`."""
    norms, gamma = model[0], model[4]
    return tl.sqrt((2.0 * tl.maximum(estimate, 0.0) + 3 * gamma * norms * norms) / (1 - 3 * gamma)) * ROUND_UP


@triton.jit
def _may_be_clipped(distance, model):
    return model[0] + distance >= 0.9 * MAX_FLOAT16


@triton.jit
def bound_distance_above(estimate, model):
    """The most that the distance behind `estimate` can be: infinite if either end may have been clipped."""
    loose = _bound_code_distance(estimate, model)
    _, point_errors, rounding_errors = _bound_errors(loose, model)
    distance = tl.sqrt(2.0 * (tl.maximum(estimate, 0.0) + rounding_errors)) + model[1] + point_errors
    return tl.where(_may_be_clipped(loose, model), float("inf"), distance * ROUND_UP)


@triton.jit
def bound_distance_below(estimate, model):
    """The least that the distance behind `estimate`, or any larger estimate, can be. May be negative."""
    _, point_errors, rounding_errors = _bound_errors(tl.sqrt(2.0 * tl.maximum(estimate, 0.0)), model)
    return tl.sqrt(2.0 * tl.maximum(estimate - rounding_errors, 0.0)) / ROUND_UP - model[1] - point_errors


@triton.jit
def compute_threshold(estimate, model):
    """The most that the estimate can be for a point no farther than one whose estimate is at most `estimate`.

    The row's own quantization error is common to both points, so it counts by their distance apart.
    """
    norms, row_errors, point_error = model[0], model[1], model[2]
    loose = _bound_code_distance(estimate, model)
    distance = (loose * (1 + point_error) + 2 * (row_errors + point_error * norms)) / (1 - point_error)
    point_norms, point_errors, rounding_errors = _bound_errors(distance, model)
    margin = rounding_errors + tl.minimum(distance, point_norms) * row_errors + distance * point_errors
    margin = 2 * margin + 0.5 * (row_errors + point_errors) * (row_errors + point_errors)
    threshold = (tl.maximum(estimate, 0.0) + margin) * ROUND_UP
    return tl.where(_may_be_clipped(loose, model), 0.5 * PADDING_NORM, threshold)


@triton.jit
def bound_estimate_error(distance, model):
    """How far an estimate can be from half the squared distance, for points within `distance`."""
    norms, row_errors, point_error = model[0], model[1], model[2]
    code_distance = (distance + row_errors + point_error * norms) / (1 - point_error)
    _, point_errors, rounding_errors = _bound_errors(code_distance, model)
    error = rounding_errors + (distance + 0.5 * (row_errors + point_errors)) * (row_errors + point_errors)
    return tl.where(_may_be_clipped(code_distance, model), float("inf"), error * ROUND_UP)
