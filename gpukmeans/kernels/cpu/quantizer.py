"""The affine transform and the quantization of a block's rows, and of the points compared with them."""

import math
from typing import NamedTuple

import numpy as np

from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.cpu.simd.exact import compute_fast_distance
from gpukmeans.kernels.cpu.simd.jit import as_readonly, empty_aligned, kernel, round_up
from gpukmeans.kernels.cpu.simd.memory import pointer, pointer_as, stack_alloc
from gpukmeans.kernels.cpu.simd.quantization import (
    INT8_BIAS,
    METADATA_COUNT,
    NORM_BOUND,
    OFFSET_COUNT,
    PADDING_NORM,
    PANEL,
    UNDERFLOW_ERROR,
    encode_panel,
)

SAMPLE_ROWS = 31


class EncodedPoints(NamedTuple):
    """Quantized points, one in each row, padded with points that are beyond every threshold."""

    packed_codes: np.ndarray  # int32 (points, word_count)
    metadata: np.ndarray  # float32 (points, METADATA_COUNT)
    biases: np.ndarray  # int32 (points,) what INT8_BIAS adds to a dot product with the point


class Quantizer:
    """`x * scale - shift` maps a typical row near the origin at about unit norm, regardless of outliers.

    Every transform gives the same results; a poor one causes more exact rechecks.
    """

    def __init__(self, X: np.ndarray, backend: Backend) -> None:
        self.backend, self.n_features = backend, X.shape[1]
        sample = X[:: -(-len(X) // SAMPLE_ROWS)].astype(np.float64)
        sample.sort(axis=0)
        origin = sample[len(sample) // 2]
        spread = (sample[len(sample) * 3 // 4] - sample[len(sample) // 4]).max() or np.ptp(sample)
        exponent = -math.frexp(max(spread, np.abs(origin).max() * 2.0**-60))[1]
        is_float64 = X.dtype == np.float64
        self.scale = math.ldexp(1.0, min(exponent, 400) if is_float64 else max(-120, min(exponent, 120)))
        self.shift = (origin * self.scale).astype(np.float64 if is_float64 else np.float32)

    def get_word_count(self, use_int8: bool) -> int:
        """The number of int32 words in a point's code."""
        return -(-self.n_features // (4 if use_int8 else 2))

    def allocate_panels(self, count: int, use_int8: bool) -> np.ndarray:
        return empty_aligned((count, METADATA_COUNT + self.get_word_count(use_int8), PANEL), np.int32)

    def allocate_scratch(self) -> np.ndarray:
        """The `transformed` argument of `encode_panel`."""
        return empty_aligned((self.n_features + 3, PANEL), np.float32)

    def encode(
        self, points: np.ndarray, order: np.ndarray, use_int8: bool, multiple: int = 1
    ) -> EncodedPoints:
        """Encode `points[order]`, padded to PANEL points past the next multiple of `multiple`."""
        size, word_count = round_up(len(order), multiple) + PANEL, self.get_word_count(use_int8)
        packed_codes, biases = np.empty((size, word_count), np.int32), np.empty(size, np.int32)
        codes = EncodedPoints(packed_codes, np.empty((size, METADATA_COUNT), np.float32), biases)
        shift = self.shift if points.dtype != np.float64 else self.shift.astype(np.float64)

        def encode_span(start: int, stop: int) -> None:
            scratch = self.allocate_scratch(), self.allocate_panels(1, use_int8)
            _encode_points(
                start, stop, as_readonly(points), order, self.scale, shift, use_int8, *scratch, *codes
            )

        self.backend.map_spans(encode_span, len(order), 10 + 2 * self.n_features, multiple=PANEL)
        for array in codes:
            array[len(order) :] = 0
        codes.metadata[len(order) :, NORM_BOUND] = PADDING_NORM
        return codes

    def bound_center_shifts(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Upper bounds on each center's transformed shift. A bound is 0 only if the center is unchanged."""
        shifts = np.empty(len(new), np.float32)
        arguments = as_readonly(old), as_readonly(new), self.scale, shifts
        self.backend.map_spans(_bound_shifts, len(new), 20 + self.n_features, *arguments)
        return shifts


@kernel
def _encode_points(
    start: int,
    stop: int,
    points: np.ndarray,
    order: np.ndarray,
    scale: float,
    shift: np.ndarray,
    use_int8: bool,
    scratch: np.ndarray,
    panel: np.ndarray,
    packed_codes: np.ndarray,
    metadata: np.ndarray,
    biases: np.ndarray,
) -> None:
    n_features, word_count = points.shape[1], packed_codes.shape[1]
    row_offsets = stack_alloc(np.int64, OFFSET_COUNT)
    sign_bits = np.int32(-0x7F7F7F80 if use_int8 else 0)  # flips the top bit of each byte
    rows, shift_of, transformed = pointer(points, 0), pointer(shift, 0), pointer(scratch, 0)
    for first in range(start, stop, PANEL):
        for lane in range(OFFSET_COUNT):
            row_offsets[lane] = order[min(first + lane, stop - 1)] * n_features
        encode_panel(rows, row_offsets, n_features, scale, shift_of, use_int8, transformed, pointer(panel, 0))
        for i in range(first, min(first + PANEL, stop)):
            lane, code, total = pointer(panel, i - first), pointer(packed_codes, i * word_count), np.int32(0)
            for field in range(METADATA_COUNT):
                pointer_as(metadata, i * METADATA_COUNT, np.int32)[field] = lane[field * PANEL]
            for t in range(word_count):
                code[t] = lane[(METADATA_COUNT + t) * PANEL] ^ sign_bits
            for t in range(4 * word_count if use_int8 else 0):
                total = np.int32(total + pointer_as(code, 0, np.int8)[t])
            biases[i] = INT8_BIAS * total


@kernel
def _bound_shifts(
    start: int, stop: int, old: np.ndarray, new: np.ndarray, scale: float, out: np.ndarray
) -> None:
    n_features = new.shape[1]
    for j in range(start, stop):
        before, after, t = pointer(old, j * n_features), pointer(new, j * n_features), 0
        while t < n_features and before[t] == after[t]:
            t += 1
        distance = math.sqrt(compute_fast_distance(before, after, n_features)) if t < n_features else 0.0
        out[j] = distance * scale * (1 + 2.0**-20) + UNDERFLOW_ERROR if t < n_features else 0
