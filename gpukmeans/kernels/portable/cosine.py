"""Cosine assignment: Euclidean assignment of unit rows, whose squared distance is 2 (1 - cos)."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gpukmeans.arrays import Array
from gpukmeans.kernels.portable.assignment import AssignmentKernels
from gpukmeans.kernels.portable.normalize import NormalizeKernels
from gpukmeans.kernels.portable.sparse import SparseKernels

if TYPE_CHECKING:
    from gpukmeans.kernels.backend import Backend

SCRATCH_BYTES = 48 << 20
ORTHOGONAL_DISTANCE = 2.0  # the squared distance between unit rows whose cosine is 0


class CosineAssignmentKernels(AssignmentKernels):
    """A zero row is orthogonal to every center, so its label is 0."""

    euclidean_interface: ClassVar[type[AssignmentKernels]] = AssignmentKernels

    def __init__(self, backend: "Backend") -> None:
        super().__init__(backend)
        self.search = backend.get(self.euclidean_interface)
        self._masked_rows: Callable[[], Array] = lambda: None  # weak, so that blocks from disk can be freed
        self._zero_mask: Array | None = None

    @property
    def obeys_halt_flag(self) -> bool:
        return self.search.obeys_halt_flag

    def find_zero_rows(self, X: Array) -> Array | None:
        """A mask of the zero rows, or None if there are none."""
        if X is not self._masked_rows():
            is_zero = self.backend.get(NormalizeKernels).find_zero_rows(X)
            self._masked_rows, self._zero_mask = weakref.ref(X), is_zero if self.xp.any(is_zero) else None
        return self._zero_mask

    def assign(self, X: Array, centers: Array, cache_bytes_per_row: int = 0) -> Array:
        if self.backend.name == "cpu":  # the unit rows are the one float32 copy that a fit may make
            cache_bytes_per_row = min(cache_bytes_per_row, X.shape[1] + 64 + SCRATCH_BYTES // X.shape[0])
        if (is_zero := self.find_zero_rows(X)) is None:
            return self.search.assign(X, centers, cache_bytes_per_row)
        if not isinstance(X, np.ndarray):
            return self.xp.where(is_zero, 0, self.search.assign(X, centers, cache_bytes_per_row))
        # A zero row ties with every center, which is the slowest case, so it is replaced temporarily.
        # Unit rows that include a zero row are always a copy, never the caller's array.
        zero_indices, records = np.flatnonzero(is_zero), X.view(f"V{X[0].nbytes}")[:, 0]
        try:
            records[zero_indices] = records[is_zero.argmin()]
            labels = self.search.assign(X, centers, cache_bytes_per_row).copy()
        finally:
            records[zero_indices] = np.zeros(1, records.dtype)
        labels[zero_indices] = 0
        return labels

    def compute_distances(self, X: Array, centers: Array, labels: Array | None) -> Array:
        distances, is_zero = self.search.compute_distances(X, centers, labels), self.find_zero_rows(X)
        return distances if is_zero is None else self.xp.where(is_zero, ORTHOGONAL_DISTANCE, distances)


class SparseCosineAssignmentKernels(CosineAssignmentKernels):
    euclidean_interface = SparseKernels
