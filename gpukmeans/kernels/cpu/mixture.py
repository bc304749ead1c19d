"""Responsibilities and moments on the CPU, in one fused pass."""

import functools
import math

import numpy as np

from gpukmeans.kernels import threads
from gpukmeans.kernels.cpu.mixture_sweep import (
    DIAGONAL,
    FREE_ENERGIES,
    FULL,
    LABELS,
    MAX_PANEL_ROWS,
    MOMENTS,
    RESPONSIBILITIES,
    SPHERICAL,
    TIED,
    Components,
    RowOutputs,
    process_rows,
)
from gpukmeans.kernels.cpu.simd.jit import as_readonly, empty_aligned, round_up
from gpukmeans.kernels.cpu.simd.moments import (
    GROUP,
    MixtureScratch,
    MomentAccumulator,
    get_panel_rows,
    get_register_lanes,
    get_vector_lanes,
)
from gpukmeans.kernels.portable import mixture as portable
from gpukmeans.kernels.portable.mixture import (
    NEGLIGIBLE_EXPONENT,
    Gaussians,
    Moments,
    OutputKind,
    whiten_tied_means,
)

ONES = as_readonly(np.ones(MAX_PANEL_ROWS))
OUTPUT_MODES = {"labels": LABELS, "responsibilities": RESPONSIBILITIES, "free_energies": FREE_ENERGIES}
CHUNK_BYTES = 1 << 21
MAX_COLUMN_BYTES = 2048  # so that a group's responsibilities stay in L1, and float32 sums stay short
MAX_PENDING_SIZE = 1 << 21  # elements in the accumulators of one batch of tasks, beyond one for each thread


class MixtureKernels(portable.MixtureKernels):
    def compute_moments(
        self,
        X: np.ndarray,
        weights: np.ndarray | None,
        gaussians: Gaussians,
        origins: np.ndarray,
        cross: bool,
    ) -> Moments:
        model = _pack_components(gaussians, NEGLIGIBLE_EXPONENT[gaussians.dtype])
        (k, n_features), dtype = origins.shape, model.means.dtype
        padded_features = round_up(n_features, get_vector_lanes(dtype.itemsize))
        padded_origins = _pad(origins, (len(model.means), padded_features), dtype)
        outputs = _allocate_outputs(0, k, dtype, MOMENTS)
        rows = as_readonly(X), ONES if weights is None else as_readonly(weights), weights is not None
        chunk_rows = _get_chunk_rows(model, len(X))

        def accumulate_span(span: tuple[int, int]) -> tuple[MomentAccumulator, float]:
            accumulator = _allocate_moments(padded_origins, n_features, cross)
            scratch = _allocate_scratch(model, chunk_rows)
            return accumulator, process_rows(*span, MOMENTS, *rows, model, scratch, outputs, accumulator)

        accumulator_size = padded_origins.size * (padded_features if cross else 2)
        row_cycles, thread_count = 2 * _estimate_row_cycles(model, cross), self.backend.threads
        spans = _split_rows(len(X), row_cycles, accumulator_size, get_panel_rows(dtype.itemsize))
        batch_size = thread_count * max(1, MAX_PENDING_SIZE // (accumulator_size * thread_count))
        batches = (spans[first : first + batch_size] for first in range(0, len(spans), batch_size))
        results = (
            each for batch in batches for each in threads.run_tasks(accumulate_span, batch, thread_count)
        )
        (*_, sizes, sums, squares), free_energy = next(results)
        for accumulator, span_energy in results:
            sizes += accumulator.sizes
            sums += accumulator.sums
            squares += accumulator.squares
            free_energy += span_energy
        squares = squares[:k, :n_features, :n_features]
        squares = np.where(np.tri(n_features, dtype=bool), squares.mT, squares) if cross else squares[:, 0]
        return Moments(sizes[:k], sums[:k, :n_features], squares, free_energy)

    def evaluate(self, X: np.ndarray, gaussians: Gaussians, answer: OutputKind) -> np.ndarray:
        model = _pack_components(gaussians, np.finfo(gaussians.dtype).minexp + 1)
        mode = OUTPUT_MODES[answer]
        dtype, panel = model.means.dtype, get_panel_rows(model.means.itemsize)
        outputs = _allocate_outputs(len(X), model.k, dtype, mode)
        no_moments = _allocate_moments(np.empty((0, 0), dtype), 1, False)

        def evaluate_span(start: int, stop: int) -> None:
            scratch = _allocate_scratch(model, panel)
            process_rows(start, stop, mode, as_readonly(X), ONES, False, model, scratch, outputs, no_moments)

        self.backend.map_spans(evaluate_span, len(X), _estimate_row_cycles(model), multiple=panel)
        return outputs[mode]


def _pack_components(gaussians: Gaussians, min_exponent: int) -> Components:
    (k, n_features), factors, dtype = (
        gaussians.means.shape,
        gaussians.precisions_cholesky,
        np.dtype(gaussians.dtype),
    )
    padded_k, max_cost = round_up(k, GROUP), float(np.finfo(dtype).max)
    means, origin = gaussians.means, np.zeros(n_features, dtype)
    if factors.ndim == 3:
        columns = _pad(factors.mT, (len(factors), round_up(n_features, GROUP), n_features), dtype)
        covariance_type = FULL
        factors = columns.reshape(len(factors), -1).take(_get_packing_indices(n_features), axis=1)
        if len(factors) < k and (whitened := whiten_tied_means(gaussians)):
            covariance_type, (origin, means) = TIED, whitened
    else:
        covariance_type = SPHERICAL if factors.shape[1] == 1 else DIAGONAL
        factors = _pad(factors, (padded_k, factors.shape[1]), dtype)
    means, offsets = _pad(means, (padded_k, n_features), dtype), _pad(gaussians.offsets, (padded_k,), dtype)
    exponent_scale = min(gaussians.inverse_temperature / math.log(2), max_cost)
    scalars = gaussians.inverse_temperature, exponent_scale, float(min_exponent), max_cost
    return Components(k, covariance_type, means, origin, factors, offsets, *scalars)


@functools.lru_cache(4)
def _get_packing_indices(n_features: int) -> np.ndarray:
    """The index of each element of a packed triangle in its padded transpose."""
    lengths = np.arange(round_up(n_features, GROUP)) // GROUP * GROUP + GROUP
    return np.flatnonzero(np.arange(n_features) < lengths[:, None])


def _pad(values: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    padded = np.zeros(shape, dtype)
    padded[tuple(map(slice, values.shape))] = values
    return padded


def _estimate_row_cycles(model: Components, cross: bool = False) -> float:
    """Approximate cycles for one row's costs and responsibilities, or for its moments."""
    n_features = model.means.shape[1]
    triangles = model.k if cross or model.covariance_type == FULL else model.covariance_type == TIED
    steps = model.k * (12 + n_features) + triangles * n_features * (n_features + GROUP) / 4
    return 2 + n_features + steps / get_register_lanes(model.means.itemsize)


def _split_rows(
    n_rows: int, row_cycles: float, accumulator_size: int, multiple: int
) -> list[tuple[int, int]]:
    """Spans that do not depend on the thread count, because their sums are rounded."""
    work = n_rows * row_cycles
    useful_tasks = min(math.sqrt(work / threads.MIN_WORK_PER_TASK), work / (20 * accumulator_size))
    tasks = max(2 ** round(math.log2(max(useful_tasks, 1))), math.ceil(work / threads.MAX_WORK_PER_TASK))
    step = round_up(math.ceil(n_rows / tasks), multiple)
    return [(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


def _get_chunk_rows(model: Components, n_rows: int) -> int:
    column_bytes = min(CHUNK_BYTES // sum(model.means.shape), MAX_COLUMN_BYTES)
    itemsize = model.means.itemsize
    return round_up(min(max(column_bytes // itemsize, 1), n_rows), get_panel_rows(itemsize))


def _allocate_scratch(model: Components, chunk_rows: int) -> MixtureScratch:
    (k, n_features), dtype = model.means.shape, model.means.dtype
    size = get_panel_rows(dtype.itemsize)
    padded_features = round_up(n_features, get_vector_lanes(dtype.itemsize))
    return MixtureScratch(
        # Odd counts of columns and of groups, or all panels would map to the same few cache sets.
        empty_aligned((chunk_rows // size, n_features | 1, size), dtype),
        empty_aligned((chunk_rows // size, k | GROUP, size), dtype),
        np.empty((chunk_rows // size, size), dtype),
        empty_aligned((chunk_rows * padded_features,), dtype),
        np.empty(chunk_rows, np.int64),
        np.empty(chunk_rows, dtype),
    )


def _allocate_outputs(n_rows: int, k: int, dtype: np.dtype, mode: int) -> RowOutputs:
    return RowOutputs(
        labels=np.empty(n_rows * (mode == LABELS), np.int32),
        responsibilities=np.empty((n_rows * (mode == RESPONSIBILITIES), k), dtype),
        free_energies=np.empty(n_rows * (mode == FREE_ENERGIES), dtype),
    )


def _allocate_moments(origins: np.ndarray, n_features: int, cross: bool) -> MomentAccumulator:
    (k, padded_features), lanes = origins.shape, get_register_lanes(origins.itemsize)
    # Cycles for one row and one component, on each path of `add_moments`.
    dense_cycles = 1.5 * (n_features * (n_features + 1) / 2 if cross else n_features) / lanes
    sparse_cycles = 6 + padded_features / lanes * (3 + (n_features + 16) / 4 if cross else 2.5)
    squares = np.zeros((k, padded_features if cross else 1, padded_features))
    sizes, sums = np.zeros(k), np.zeros((k, padded_features))
    return MomentAccumulator(origins, dense_cycles / sparse_cycles, sizes, sums, squares)
