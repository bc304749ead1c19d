"""Greedy k-means++ on the CPU.

One pass over the quantized rows finds each candidate's hits: the rows that it may be closer to. The hits
bound its gain. Exact distances are needed only for a new seed, and for candidates whose bounds overlap.
"""

import numpy as np

from gpukmeans.kernels.cpu.kmeans_plusplus import (
    CHUNK,
    MAX_FUSED_CANDIDATES,
    SeedingRows,
    bound_gains,
    compute_gains,
    draw_rows,
    encode_rows,
    find_hits,
)
from gpukmeans.kernels.cpu.quantizer import Quantizer
from gpukmeans.kernels.cpu.simd.jit import as_readonly, empty_aligned
from gpukmeans.kernels.cpu.simd.quantization import MAX_FEATURES, PANEL, get_error_bounds
from gpukmeans.kernels.cpu.sums import NO_WEIGHTS
from gpukmeans.kernels.portable import seeding as portable


class SeedKernels(portable.SeedKernels):
    max_features = MAX_FEATURES
    weights: np.ndarray  # empty if unweighted

    def initialize(self, X: np.ndarray, weights: np.ndarray | None, closest: np.ndarray) -> None:
        super().initialize(as_readonly(X), NO_WEIGHTS if weights is None else as_readonly(weights), closest)
        quantizer = self._quantizer = Quantizer(X, self.backend)
        self._panels = quantizer.allocate_panels(-(-len(X) // PANEL), use_int8=False)
        self._chunk_count, self._hits = -(-len(X) // CHUNK), np.empty((0, 0, 0), np.int32)
        bounds = empty_aligned((3, len(self._panels) * PANEL), np.float32)  # the float32 fields of `rows`
        relative_error, error_per_scale = get_error_bounds(X.shape[1], use_int8=False)
        relative_error += np.float32(CHUNK * 2.0**-23)  # for the bits of a hit that hold the row index
        costs, scalars = np.empty(self._chunk_count), (quantizer.scale, relative_error, error_per_scale)
        rows = self._rows = SeedingRows(
            self.weights, closest, costs, bounds[0], bounds[1], bounds[2], *scalars
        )

        def encode_span(start: int, stop: int) -> None:
            scratch = quantizer.allocate_scratch()
            encode_rows(start, stop, self.X, quantizer.shift, scratch, self._panels, rows)

        self.backend.map_spans(encode_span, self._chunk_count, min(CHUNK, len(X)) * (10 + X.shape[1]))
        rows.thresholds[len(X) :] = -np.inf

    def sample_rows(self, uniforms: np.ndarray) -> np.ndarray | None:
        rows = np.empty(len(uniforms), np.intp)
        return (
            rows
            if draw_rows(uniforms, self.weights, self.min_distances, self._rows.chunk_costs, rows)
            else None
        )

    def get_min_distances(self, rows: np.ndarray) -> np.ndarray:
        return self.min_distances[rows]

    def set_candidates(self, candidates: np.ndarray) -> None:
        chunk_count, count = self._chunk_count, len(candidates)
        if self._hits.shape[1] < count:
            self._hits = np.empty((0, 0, 0), np.int32)  # frees the old array first
            capacity = min(CHUNK, len(self._panels) * PANEL) + 48  # padding also avoids cache set conflicts
            self._hits = np.empty((chunk_count, count, capacity), np.int32)
        self._hit_counts = np.zeros((chunk_count, count), np.int32)
        self._candidates = self.X[candidates].astype(np.float64)
        packed_codes, self._metadata, _ = self._quantizer.encode(self.X, candidates, use_int8=False)
        work = len(self._panels) / chunk_count * (count + 8) * (packed_codes.shape[1] + 10)
        self._has_bounds = count <= MAX_FUSED_CANDIDATES and not len(self.weights)
        self._bounds = np.empty((2, count * self._has_bounds, chunk_count))
        inputs = self._panels, packed_codes, self._metadata, self._rows
        outputs = self._hits, self._hit_counts, self._has_bounds, self._bounds
        self.backend.map_spans(find_hits, chunk_count, work, *inputs, *outputs)
        self._mean_hit_count = self._hit_counts.sum() / self._hit_counts.size

    def compute_gains(self, positions: np.ndarray) -> np.ndarray:
        if self._has_bounds:
            lower_bounds, gains = self._bounds.sum(axis=2)[:, positions]
        else:
            bounds = np.empty((2, len(positions), self._chunk_count))
            inputs = positions, self._metadata, self._rows, self._hits, self._hit_counts
            work = len(positions) * (100 + 5 * self._mean_hit_count)
            self.backend.map_spans(bound_gains, self._chunk_count, work, *inputs, bounds)
            lower_bounds, gains = bounds.sum(axis=2)
        ambiguous = np.flatnonzero(~(gains < lower_bounds.max() * (1 - 1e-6)))
        if len(ambiguous) > 1 or not np.isfinite(gains).all():
            gains[ambiguous] = [self._compute_gain(positions[i], commit=False) for i in ambiguous]
        return gains

    def add(self, position: int) -> None:
        self._compute_gain(position, commit=True)
        self._has_bounds = False

    def _compute_gain(self, position: int, commit: bool) -> float:
        gains, work = np.empty(self._chunk_count), 500 + (30 + self.X.shape[1]) * self._mean_hit_count
        inputs = self.X, self._candidates[position], int(position), commit, self._rows
        self.backend.map_spans(compute_gains, len(gains), work, *inputs, self._hits, self._hit_counts, gains)
        return gains.sum()
