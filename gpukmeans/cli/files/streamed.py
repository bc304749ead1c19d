"""A lazy 2-D array over blocks on disk, with the slicing interface of Zarr and HDF5 arrays."""

import tempfile
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np


class StreamedRows:
    ndim = 2

    def __init__(
        self, read: Callable[[int], np.ndarray], row_counts: list[int], n_features: int, dtype: np.dtype
    ) -> None:
        """`read(i)` returns block i, which has `row_counts[i]` rows."""
        self._read, self._row_counts = read, row_counts
        self._starts = np.cumsum([0, *row_counts])
        self._read_cached = lru_cache(maxsize=2)(read)  # consecutive slices usually share a block
        self.shape, self.dtype = (int(self._starts[-1]), n_features), dtype
        self.chunks = (tuple(count for count in row_counts if count), (n_features,))

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamedRows, (self._read, self._row_counts, self.shape[1], self.dtype)

    def copy_to(self, directory: str) -> "StreamedRows":
        """Decode all blocks into an unlinked file in `directory`, which disappears even after SIGKILL."""
        with tempfile.TemporaryFile(dir=directory) as file:
            for start, stop in pairwise(self._starts):
                file.write(np.ascontiguousarray(self[start:stop]).data)
            file.flush()
            rows = np.asarray(np.memmap(file, self.dtype, "r", shape=self.shape))
        blocks = np.split(rows, self._starts[1:-1])
        return StreamedRows(blocks.__getitem__, self._row_counts, self.shape[1], self.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        if isinstance(key, tuple):
            return self[key[0]][(..., *key[1:])]
        if isinstance(key, slice) and key.step in (None, 1):
            start, stop, _ = key.indices(len(self))
            first, last = np.searchsorted(self._starts, [start, stop - 1], side="right") - 1
            slices = [
                self._read_cached(i)[max(0, start - self._starts[i]) : stop - self._starts[i]]
                for i in (range(first, last + 1) if start < stop else ())
            ]
            if len(slices) == 1:
                return slices[0].astype(self.dtype, copy=False)
            return np.concatenate([np.empty((0, self.shape[1])), *slices], dtype=self.dtype)
        indices = np.arange(*key.indices(len(self))) if isinstance(key, slice) else np.asarray(key)
        block_indices = np.searchsorted(self._starts, indices, side="right") - 1
        rows = np.empty((*indices.shape, self.shape[1]), self.dtype)
        for i in np.unique(block_indices).tolist():
            rows[block_indices == i] = self._read_cached(i)[indices[block_indices == i] - self._starts[i]]
        return rows
