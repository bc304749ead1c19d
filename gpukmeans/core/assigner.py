"""Versioned centers, and the object that labels one block of rows with them."""

import itertools
from typing import Any

import numpy as np

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.data.source import Block
from gpukmeans.kernels.portable.assignment import AssignmentKernels

_versions = itertools.count()


class Centers:
    """A (k, n_features) array that is not modified while in use, and the version that keys its labels.

    Versions are unique in the process that runs the fit, and survive pickling. Block functions may run in
    other processes, so they receive `Centers` and never create them.
    """

    __slots__ = ("array", "version")

    def __init__(self, array: Array) -> None:
        self.array, self.version = array, next(_versions)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Checkpoints store only the array, because a version is meaningless in a later process."""
        return np.asarray(to_numpy(self.array), dtype, copy=copy)


def as_versioned(centers: Centers | Array) -> Centers:
    return centers if isinstance(centers, Centers) else Centers(centers)


class Assigner:
    """Labels each row of one block with its nearest center. Its kernels own any bounds and packed rows.

    For another labeling rule, override `assign` and set the subclass as a metric's `assigner`.
    The block is an argument, not an attribute, so that streamed rows are freed between passes.
    """

    def __init__(self, kernels: AssignmentKernels) -> None:
        self.kernels = kernels
        self._labels: Array = None
        self._version: int | None = None  # of the centers that `_labels` refers to

    @property
    def obeys_halt_flag(self) -> bool:
        """Whether a GPU can queue `assign` calls and then skip them. Not if they need host decisions."""
        return self.kernels.obeys_halt_flag

    def assign(self, block: Block, centers: Centers) -> Array:
        """The int32 labels, computed once for each version. A call with other centers may overwrite them."""
        if centers.version != self._version:
            array = block.backend.asarray(centers.array)
            self._labels = self.kernels.assign(block.X, array, block.cache_bytes_per_row)
            self._version = centers.version
        return self._labels

    def rewind(self, centers: Centers) -> None:
        """Record that the device skipped every `assign` call queued after the one for `centers`."""
        self._version = centers.version
