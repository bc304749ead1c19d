"""The state that the quantized search keeps for a block of rows between calls: Yinyang-style bounds."""

import functools

import numpy as np

from gpukmeans.kernels.cpu import panels
from gpukmeans.kernels.cpu.panels import SearchCenters, SearchRows, SearchScratch, SearchState
from gpukmeans.kernels.cpu.quantizer import Quantizer
from gpukmeans.kernels.cpu.reorder import order_centers, order_rows
from gpukmeans.kernels.cpu.simd.jit import HAS_INT8_DOT, LANES, as_readonly, empty_aligned, round_up
from gpukmeans.kernels.cpu.simd.quantization import CODE_SCALE, METADATA_COUNT, PANEL, get_error_bounds

MIN_PRUNED_CENTERS = 24  # evaluating fewer costs no more than reading the row
MIN_ORDERED_CENTERS = 32  # a run of this many is not bisected further, unless groups are smaller
LANE_BYTES = 12  # a sorted row's index, label and upper bound
PROBE_ROWS = 128
NO_FLOATS, NO_INTEGERS = np.empty(0, np.float32), np.empty(0, np.int32)

_get_error_bounds = functools.lru_cache(get_error_bounds)


class BoundedSearch:
    """Labels the same rows for a sequence of centers. It references the last, which must not be modified.

    If the cache allows pruning, the calls run in the modes INIT_UPPER_BOUNDS, INIT_GAPS, and then PRUNE.
    After the first, rows are sorted by label and distance, so that a panel's rows are near each other.
    """

    def __init__(
        self, n_rows: int, k: int, quantizer: Quantizer, cache_bytes_per_row: int, use_int8: bool = False
    ) -> None:
        self.quantizer, self.use_int8, self.cache_bytes_per_row = quantizer, use_int8, cache_bytes_per_row
        self.panel_count = -(-n_rows // PANEL)
        self.caches_panels = self._get_panel_bytes() + LANE_BYTES + 4 < cache_bytes_per_row
        prunes = k >= MIN_PRUNED_CENTERS and cache_bytes_per_row >= LANE_BYTES + 4 and n_rows < 2**31
        self.mode = panels.INIT_UPPER_BOUNDS if prunes else panels.LABEL_ONLY
        labels = np.empty(self.panel_count * PANEL, np.int32)
        upper_bounds = empty_aligned(labels.shape, np.float32) if prunes else NO_FLOATS
        self.state = SearchState(labels, NO_INTEGERS, upper_bounds, NO_FLOATS.reshape(0, 0))
        self.row_order, self.center_order, self.group_size = NO_INTEGERS, np.arange(k), 1
        self.cached_panels: np.ndarray | None = None
        self.last_centers: np.ndarray | None = None
        self.evaluated_fraction, self.rechecked_count = 1.0, 0

    def assign(self, X: np.ndarray, centers: np.ndarray) -> np.ndarray:
        if self.last_centers is None:
            self.use_int8 = _is_int8_faster(X, centers, self.quantizer, evaluated_fraction=1.0)
        elif self.mode == panels.INIT_UPPER_BOUNDS:
            self.use_int8 = _is_int8_faster(X, centers, self.quantizer, evaluated_fraction=0.25)
            self._sort_rows_and_centers(len(X), centers)
            self.mode = panels.INIT_GAPS
        elif self.mode == panels.INIT_GAPS:
            self.mode = panels.PRUNE
        return self.run_search(X, centers)

    def run_search(self, X: np.ndarray, centers: np.ndarray) -> np.ndarray:
        quantizer, k, mode, use_int8 = self.quantizer, len(centers), self.mode, self.use_int8
        if self.cached_panels is not None:
            panel_mode = panels.READ_CACHED
        elif self.caches_panels and mode != panels.INIT_UPPER_BOUNDS:  # whose rows are about to be sorted
            panel_mode = panels.ENCODE_AND_CACHE
            self.cached_panels = quantizer.allocate_panels(self.panel_count, use_int8)
        else:
            panel_mode = panels.ENCODE_TRANSIENT
        shifts = self._bound_group_shifts(centers) if mode == panels.PRUNE else NO_FLOATS
        encoded = quantizer.encode(centers, self.center_order, use_int8, self.group_size)
        padded_k, word_count = encoded.packed_codes.shape
        order = np.zeros(padded_k, np.int32)
        order[:k] = self.center_order
        targets = SearchCenters(as_readonly(centers), order, *encoded, self.group_size, shifts)
        encoding = quantizer.scale, quantizer.shift, use_int8, *_get_error_bounds(X.shape[1], use_int8)
        cached = self.cached_panels

        def search_span(start: int, stop: int) -> tuple[int, int]:
            buffer = quantizer.allocate_panels(1, use_int8) if cached is None else cached
            rows = SearchRows(as_readonly(X), self.row_order, buffer, *encoding)
            floats = empty_aligned((padded_k + X.shape[1] + 3, PANEL), np.float32)  # one allocation is faster
            groups, pairs = np.empty(padded_k, np.int32), np.empty(padded_k * PANEL, np.int32)
            positions = groups if self.group_size == 1 else np.empty(padded_k, np.int32)
            scratch = SearchScratch(floats[padded_k:], groups, positions, floats[:padded_k], pairs)
            fields = tuple(rows), tuple(targets), tuple(self.state), tuple(scratch)
            return panels.search_panels(start, stop, mode, panel_mode, fields)

        fraction = min(self.evaluated_fraction, 0.5) if mode == panels.PRUNE else 1.0
        work = 100 + k / 4 + (word_count + 6) * (fraction * k + 8 + 30 * (panel_mode != panels.READ_CACHED))
        counts = quantizer.backend.map_spans(search_span, self.panel_count, work)
        evaluated_count, self.rechecked_count = map(sum, zip(*counts, strict=True))
        self.last_centers, self.evaluated_fraction = centers, evaluated_count / (k * self.panel_count)
        return self.state.labels[: len(X)]

    def _get_panel_bytes(self) -> int:
        return 4 * (METADATA_COUNT + self.quantizer.get_word_count(self.use_int8))

    def _sort_rows_and_centers(self, n_rows: int, centers: np.ndarray) -> None:
        """Choose the smallest groups whose gaps fit in the cache budget, and allocate the gaps."""
        k, quantizer, state = len(centers), self.quantizer, self.state
        gap_bytes = self.cache_bytes_per_row - LANE_BYTES - self.caches_panels * self._get_panel_bytes()
        self.group_size = size = -(-k // (gap_bytes * PANEL // 4 // LANES * LANES))
        if size > 1 or not self.use_int8:  # where int8 is faster, no center is much nearer than the others
            packed_codes, metadata, _ = quantizer.encode(centers, self.center_order, use_int8=False)
            points = packed_codes[:k].view(np.int16) * metadata[:k, CODE_SCALE, None]
            self.center_order = order_centers(points, size if size > 1 else MIN_ORDERED_CENTERS)
        self.row_order = order_rows(
            state.labels[:n_rows], state.upper_bounds, self.center_order, quantizer.backend
        )
        gaps = empty_aligned((self.panel_count, round_up(-(-k // size), LANES)), np.float32)
        self.state = state._replace(lane_labels=np.full_like(state.labels, -1), bound_gaps=gaps)

    def _bound_group_shifts(self, centers: np.ndarray) -> np.ndarray:
        assert self.last_centers is not None
        center_shifts = self.quantizer.bound_center_shifts(self.last_centers, centers)
        shifts = np.zeros((self.state.bound_gaps.shape[1], self.group_size), np.float32)
        shifts.reshape(-1)[: len(centers)] = center_shifts[self.center_order]
        return shifts.max(axis=1) if self.group_size > 1 else shifts.reshape(-1)


def _is_int8_faster(
    X: np.ndarray, centers: np.ndarray, quantizer: Quantizer, evaluated_fraction: float
) -> bool:
    """Whether int8 codes save more cycles than their rechecks cost, measured on PROBE_ROWS rows."""
    k, n_features = centers.shape
    saved_cycles = evaluated_fraction * k * n_features / 128 + n_features / 8  # per row
    if not HAS_INT8_DOT or saved_cycles < 100 or n_features < 32 or len(X) < 16 * PROBE_ROWS:
        return False
    probe = BoundedSearch(PROBE_ROWS, k, quantizer, 0, use_int8=True)
    probe.run_search(np.ascontiguousarray(X[:: len(X) // PROBE_ROWS][:PROBE_ROWS]), centers)
    return probe.rechecked_count / PROBE_ROWS * (200 + n_features / 3) < saved_cycles
