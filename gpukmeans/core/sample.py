"""Seeded samples of rows, weighted so that they represent all rows."""

import numpy as np

from gpukmeans.arrays import to_numpy
from gpukmeans.data.source import Block, Source, make_in_memory_source
from gpukmeans.kernels.csr import take_rows


def sample_rows(source: Source, size: int, rng: np.random.RandomState) -> Source:
    """At most `size` distinct rows, in memory and in source order. `size` must be less than `source.n_rows`.

    Weighted rows are drawn by priority sampling (Duffield, Lund and Thorup): a row's probability follows
    its weight, and any weighted sum over the sample is an unbiased estimate of that over the source.
    """
    backend, block = source.backend, source.in_memory_block
    generator = np.random.default_rng(rng.randint(2**31 - 1))
    if source.weighted:
        all_weights = np.concatenate(source.map(_download_weights))
        priorities = all_weights / (1 - generator.random(len(all_weights)))
        threshold = np.partition(priorities, -size - 1)[-size - 1]
        indices = np.flatnonzero(priorities > threshold)
        weights = backend.asarray(np.maximum(all_weights[indices], threshold))
    else:
        indices, weights = np.sort(generator.choice(source.n_rows, size, replace=False, shuffle=False)), None
    X = backend.store(source.take(indices)) if block is None else take_rows(block.X, backend.asarray(indices))
    return make_in_memory_source(X, weights, backend, source.dtype)


def _download_weights(block: Block) -> np.ndarray:
    return to_numpy(block.weights)
