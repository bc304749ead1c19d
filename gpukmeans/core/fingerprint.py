"""A 64-bit digest of rows and weights that does not depend on how they are split into blocks."""

import numpy as np

from gpukmeans.arrays import slice_rows, to_numpy
from gpukmeans.data.source import Block, Source
from gpukmeans.kernels.csr import SparseRows


def compute_fingerprint(source: Source) -> str:
    """The same on every device. It detects accidental changes, and is not cryptographic."""
    digest = source.merge(_hash_block, source.dtype) % 2**64
    return f"{source.n_rows}x{source.n_features} {source.dtype} {digest:016x}"


def _hash_block(block: Block, dtype: np.dtype) -> int:
    X, weights, total = block.X, block.weights, 0
    if isinstance(X, SparseRows):
        total = sum(_hash_rows(to_numpy(array), 0) for array in (X.values, X.columns, X.starts))
    else:
        for span in slice_rows(*X.shape):
            total += _hash_rows(to_numpy(X[span, ...]).astype(dtype, copy=False), block.start + span.start)
    return total if weights is None else total + 3 * _hash_rows(to_numpy(weights), block.start)


def _hash_rows(rows: np.ndarray, start: int) -> int:
    """The sum of row hashes: multiply-add over 32-bit words and the row index, then multiply-xorshift."""
    rows = np.ascontiguousarray(rows[:, None] if rows.ndim == 1 else rows)
    words = rows.view(np.uint32)
    multipliers = np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64) | 1
    hashes = np.einsum("ij,j->i", words, multipliers) + np.arange(start, start + len(rows), dtype=np.uint64)
    for _ in range(3):
        hashes *= np.take(multipliers, 0)
        hashes ^= hashes >> 32
    return int(hashes.sum())
