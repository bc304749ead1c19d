"""Transposition of rows into columns, with one row in each lane."""

from typing import Any

from gpukmeans.kernels.cpu.simd.jit import helper
from gpukmeans.kernels.cpu.simd.memory import Pointer, gather, pointer, store
from gpukmeans.kernels.cpu.simd.vector import convert, transpose


def make_column_loader(lanes: int) -> Any:
    """Generate `load_columns`, which transposes the `lanes` rows that start at X[offsets[i]]."""

    @helper
    def load_columns(X: Pointer, offsets: Pointer, n_features: int, columns: Pointer) -> None:
        for t in range(0, n_features - 3, 4):
            block = pointer(X, t)
            a, b, c, d = transpose(
                convert(gather(block, offsets, lanes, 4), columns),
                convert(gather(block, pointer(offsets, 1), lanes, 4), columns),
                convert(gather(block, pointer(offsets, 2), lanes, 4), columns),
                convert(gather(block, pointer(offsets, 3), lanes, 4), columns),
            )
            store(columns, t * lanes, a)
            store(columns, (t + 1) * lanes, b)
            store(columns, (t + 2) * lanes, c)
            store(columns, (t + 3) * lanes, d)
        for t in range(n_features & ~3, n_features):
            store(columns, t * lanes, convert(gather(pointer(X, t), offsets, lanes, 1), columns))

    return load_columns
