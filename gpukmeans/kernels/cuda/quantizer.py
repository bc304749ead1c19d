"""The float16 copies of rows and centers that the tensor cores read."""

from typing import NamedTuple

from gpukmeans.arrays import Array
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.cuda.launch import Launcher, ceil_div, launch, next_power_of_two
from gpukmeans.kernels.cuda.programs.quantization import (
    ROW_MULTIPLE,
    origin_kernel,
    pack_kernel,
    scale_kernel,
)

MAX_FEATURES = 1 << 16  # beyond this the error bound is too loose to save anything
SAMPLE_SIZE = 32  # rows of each array that set the origin and the scale
PACK_TILE_SIZE = 2048


class Packed(NamedTuple):
    codes: Array  # (padded rows, depth) float16
    half_norms: Array  # (padded rows,) float32
    errors: Array  # (padded rows,) float32


def get_depth(n_features: int) -> int:
    """The columns of a packed row."""
    return next_power_of_two(n_features, 16, 128) if n_features <= 128 else 64 * ceil_div(n_features, 64)


class Quantizer:
    """An origin and a scale that suit some rows and points. Results are exact with any; speed is not."""

    def __init__(self, backend: Backend, X: Array, points: Array) -> None:
        self.xp, self.n_features = backend.xp, X.shape[1]
        self.depth = get_depth(self.n_features)
        self.tiling = {"DEPTH": self.depth, "BLOCK_D": self.depth if self.depth <= 128 else 64}
        columns = min(self.depth, 64)
        self.pack_tiling = {
            "N_FEATURES": self.n_features,
            "DEPTH": self.depth,
            "BLOCK_M": PACK_TILE_SIZE // columns,
            "BLOCK_D": columns,
        }
        self.transform = self.xp.empty(
            self.n_features + 1, dtype=self.xp.float64
        )  # the origin, then the scale
        arguments = X, points, self.transform, X.shape[0], points.shape[0]
        launch(origin_kernel, self.n_features, *arguments, N_FEATURES=self.n_features, COUNT=SAMPLE_SIZE)
        launch(scale_kernel, 1, *arguments, N_FEATURES=self.n_features, COUNT=SAMPLE_SIZE, BLOCK_D=32)
        self._pack = Launcher(pack_kernel, transform_ptr=self.transform, **self.pack_tiling)

    def allocate(self, row_count: int) -> Packed:
        xp, padded_count = self.xp, ROW_MULTIPLE.value * ceil_div(row_count, ROW_MULTIPLE.value)
        codes = xp.empty((padded_count, self.depth), dtype=xp.float16)
        return Packed(
            codes, xp.empty(padded_count, dtype=xp.float32), xp.empty(padded_count, dtype=xp.float32)
        )

    def pack(self, X: Array, maxima: Array | None = None) -> Packed:
        """Rows; or points, given the two int32 zeros `maxima` that `load_error_model` then reads."""
        packed = self.allocate(X.shape[0])
        self._pack(packed.codes.shape[0] // self.pack_tiling["BLOCK_M"], X, *packed, maxima, X.shape[0])
        return packed
