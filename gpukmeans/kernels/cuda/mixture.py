"""Responsibilities and moments on a GPU.

For each chunk of rows: compute a table of costs, normalize it, list the rows that each component is
responsible for, and add the moments of only those rows.
"""

import math
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.kernels.cuda.launch import ceil_div, launch, next_power_of_two
from gpukmeans.kernels.cuda.mixture_costs import GRANULE, CostTable, get_max_chunk_rows
from gpukmeans.kernels.cuda.programs.cholesky import invert_cholesky_kernel
from gpukmeans.kernels.cuda.programs.mixture_moments import accumulate_moments_kernel, reduce_moments_kernel
from gpukmeans.kernels.cuda.programs.mixture_softmax import (
    compact_responsibilities_kernel,
    compute_softmax_kernel,
)
from gpukmeans.kernels.portable import mixture as portable
from gpukmeans.kernels.portable.mixture import NEGLIGIBLE_EXPONENT, Gaussians, Moments, OutputKind

SOFTMAX_ROWS, SOFTMAX_COMPONENTS = 128, 8
TARGET_LIST_COUNT = 4096  # lists of rows in a chunk: one for each span and component
MAX_SPAN_ROWS = 1 << 15  # a program adds its rows in the type of the arithmetic, so float32 needs a limit
MAX_PARTIAL_ITEMS = 1 << 24  # in the partial sums of all spans, unless a single span needs more


class MomentTile(NamedTuple):
    features: int
    items: int  # rows times features
    warps: int
    stages: int


# By whether there are cross terms, and the item size of the arithmetic.
MOMENT_TILES = {
    (False, 4): MomentTile(128, 2048, 4, 1),
    (False, 8): MomentTile(64, 1024, 4, 1),
    (True, 4): MomentTile(64, 2048, 4, 1),
    (True, 8): MomentTile(32, 512, 4, 1),
}


class MixtureKernels(portable.MixtureKernels):
    self_test_tolerance = 1e-4

    def compute_moments(
        self, X: Array, weights: Array | None, gaussians: Gaussians, origins: Array, cross: bool
    ) -> Moments:
        k, n_features = origins.shape
        squares_shape = (k, n_features, n_features) if cross else (k, n_features)
        item_count = k * (1 + n_features) + math.prod(squares_shape)
        chunk_rows = min(len(X), get_max_chunk_rows(k, n_features, np.dtype(gaussians.dtype)))
        span_count, span_granules = _plan_spans(chunk_rows, k, item_count)
        table = CostTable(gaussians, min(chunk_rows, span_count * span_granules * GRANULE))
        device_origins, rate = table.convert(origins), _get_rate(gaussians)
        minima, normalizers = (cupy.empty(table.capacity, table.dtype) for _ in range(2))
        # Triton 3.6 cannot compile a float64 product of rows that are gathered by int16 indices.
        indices, counts = cupy.empty(table.values.shape, np.int32), cupy.empty(span_count * k, np.int32)
        partials = cupy.zeros(span_count * item_count, np.float64)
        energy_sums = cupy.zeros(table.capacity // SOFTMAX_ROWS, np.float64)
        tile_count, options = _choose_moment_tile(n_features, cross, table.dtype)
        for part, rows in table.iterate_chunks(X, convert_rows=cross):
            chunk_weights = None if weights is None else weights[part]
            outputs = None, None, None, chunk_weights, minima, normalizers, energy_sums
            _launch_softmax(table, len(rows), gaussians, outputs)
            list_count = k * ceil_div(len(rows), span_granules * GRANULE)
            layout = k, table.granule_count, span_granules
            launch(
                compact_responsibilities_kernel,
                list_count,
                *(table.values, minima, normalizers, indices, counts, len(rows), *layout, rate),
                MIN_EXPONENT=NEGLIGIBLE_EXPONENT[gaussians.dtype],
            )
            launch(
                accumulate_moments_kernel,
                list_count * tile_count,
                *(rows, device_origins, table.values, indices, counts, partials, *layout),
                **options,
            )
        totals = cupy.empty(item_count + 1, np.float64)
        launch(
            reduce_moments_kernel,
            ceil_div(item_count, 32),
            *(partials, energy_sums, totals, span_count, item_count, len(energy_sums), k),
            N_FEATURES=n_features,
            CROSS=cross,
            BLOCK_S=32,
            BLOCK_I=32,
            max_registers=128,  # ptxas would spill to reach a higher occupancy
        )
        on_host = isinstance(origins, np.ndarray)
        totals, first_square = to_numpy(totals) if on_host else totals, k * (1 + n_features)
        return Moments(
            totals[:k],
            totals[k:first_square].reshape(k, n_features),
            totals[first_square:-1].reshape(squares_shape),
            float(totals[-1]) if on_host else totals[-1],
        )

    def evaluate(self, X: Array, gaussians: Gaussians, answer: OutputKind) -> Array:
        (k, n_features), dtype = gaussians.means.shape, np.dtype(gaussians.dtype)
        table = CostTable(gaussians, min(len(X), get_max_chunk_rows(k, n_features, dtype)))
        shape = (len(X), k) if answer == "responsibilities" else (len(X),)
        result = cupy.empty(shape, np.int32 if answer == "labels" else dtype)
        for part, rows in table.iterate_chunks(X):
            outputs = [
                result[part] if name == answer else None
                for name in ("labels", "free_energies", "responsibilities")
            ]
            _launch_softmax(table, len(rows), gaussians, (*outputs, None, None, None, None))
        return result

    def invert_cholesky(self, matrices: Array) -> Array:
        n_features, factors = matrices.shape[-1], cupy.empty(matrices.shape, np.float64)
        block = next_power_of_two(n_features, 16, 64)
        launch(
            invert_cholesky_kernel,
            matrices.size // n_features**2,
            *(matrices.astype(np.float64, order="C"), factors),
            N_FEATURES=n_features,
            BLOCK=block,
            num_warps=max(4, block // 4),
        )
        return factors

    @staticmethod
    def run_self_test(kernels: portable.MixtureKernels, X: Array, centers: Array) -> dict[str, Array]:
        """Diagonal covariances, then full and tied ones in at most 256 of the columns."""
        n_features, rng = X.shape[1], np.random.default_rng(0)
        means = to_numpy(centers)[:3]
        offsets, dtype = rng.uniform(size=len(means)), means.dtype.name
        scales = rng.uniform(0.9, 1.1, means.shape) / (50 * math.sqrt(n_features))
        gaussians = Gaussians(means, scales, offsets, 0.5, dtype)
        results = kernels.compute_moments(X, None, gaussians, means, False)._asdict()
        n_features = min(n_features, 256)
        X, means = kernels.backend.store(X[:, :n_features]), means[:, :n_features]
        covariances = 2500.0 * n_features * (np.eye(n_features) + scales[:, :1, None])
        factors = kernels.invert_cholesky(kernels.backend.asarray(covariances))
        gaussians = Gaussians(means, factors, offsets, 0.5, dtype)
        return results | {
            "factors": factors,
            "cross terms": kernels.compute_moments(X, None, gaussians, means, True).squares,
            "responsibilities": kernels.evaluate(
                X, gaussians._replace(precisions_cholesky=factors[:1, ...]), "responsibilities"
            ),
        }


def _plan_spans(chunk_rows: int, n_components: int, item_count: int) -> tuple[int, int]:
    """The count of spans in a chunk, and the granules in each. The chunk shrinks if they do not cover it."""
    granule_count = ceil_div(chunk_rows, GRANULE)
    max_span_count = max(1, MAX_PARTIAL_ITEMS // item_count)
    span_count = min(ceil_div(TARGET_LIST_COUNT, n_components), max_span_count)
    span_granules = min(ceil_div(granule_count, span_count), MAX_SPAN_ROWS // GRANULE)
    return min(ceil_div(granule_count, span_granules), max_span_count), span_granules


def _choose_moment_tile(n_features: int, cross: bool, dtype: np.dtype) -> tuple[int, dict[str, Any]]:
    """The count of programs for each list of rows, and the options of `accumulate_moments_kernel`."""
    tile = MOMENT_TILES[cross, dtype.itemsize]
    block_d = next_power_of_two(n_features, 16 if cross else 4, tile.features)
    block_m = tile.items // (tile.features if cross else block_d)
    if cross and cupy.cuda.Device().compute_capability != "90":
        block_m = 16  # other cards hold both operands in registers
    return ceil_div(n_features, block_d) ** (2 if cross else 1), {
        "N_FEATURES": n_features,
        "CROSS": cross,
        "BLOCK_M": block_m,
        "BLOCK_D": block_d,
        "num_warps": min(tile.warps, block_d // 16) if cross else tile.warps,
        "num_stages": tile.stages,
    }


def _get_rate(gaussians: Gaussians) -> float:
    """The sharpness for powers of 2. It is finite, so that a row's lowest cost has the exponent 0."""
    return min(float(gaussians.inverse_temperature) / math.log(2), float(np.finfo(gaussians.dtype).max))


def _launch_softmax(table: CostTable, row_count: int, gaussians: Gaussians, outputs: tuple[Any, ...]) -> None:
    launch(
        compute_softmax_kernel,
        table.count_row_blocks(row_count, SOFTMAX_ROWS),
        *(table.values, row_count, table.n_components, table.granule_count),
        *(_get_rate(gaussians), float(gaussians.inverse_temperature), *outputs),
        BLOCK_K=SOFTMAX_COMPONENTS,
        BLOCK_M=SOFTMAX_ROWS,
    )
