"""Each row's nearest center, with no transfer to the host."""

import functools
import weakref
from collections.abc import Callable

import numpy as np

from gpukmeans.arrays import Array, get_storage_dtype, slice_rows, to_numpy
from gpukmeans.kernels.cuda.backend import CudaBackend
from gpukmeans.kernels.cuda.filtering import AssignFunction, Filter, Tiling
from gpukmeans.kernels.cuda.launch import Launcher, ceil_div, next_power_of_two
from gpukmeans.kernels.cuda.programs.brute_force import brute_force_kernel
from gpukmeans.kernels.cuda.programs.exact import own_distances_kernel
from gpukmeans.kernels.cuda.quantizer import MAX_FEATURES, Quantizer
from gpukmeans.kernels.cuda.self_test import count_copies
from gpukmeans.kernels.cuda.tuning import choose_tiling
from gpukmeans.kernels.portable import assignment as portable

MAX_BRUTE_FORCE_FEATURES = 8  # up to here direct differences cost less than a padded product
SCRATCH_BYTES = 256 << 20  # rows whose packed copy may not be kept are packed this much at a time
LIST_BYTES = 80  # for each row, besides its codes
MAX_KEPT_ROWS = 1 << 30  # lists of rows are int32
BRUTE_FORCE_BLOCK_M, DISTANCE_BLOCK_M = 512, 128


class AssignmentKernels(portable.AssignmentKernels):
    backend: CudaBackend
    # Bounds add two launches a pass, and save only time spent on products.
    min_bounded_centers, min_bounded_work = 512, 1 << 33

    def __init__(self, backend: CudaBackend) -> None:
        super().__init__(backend)
        self.filter: Filter | None = None
        # What `_assign` was made for. Weak, so that a streamed block leaves the device after its turn.
        self._rows: Callable[[], Array] = lambda: None
        self._centers_type: tuple[object, ...] = ()

    @property
    def obeys_halt_flag(self) -> bool:
        return self.backend.job.n_features <= MAX_FEATURES

    def assign(self, X: Array, centers: Array, cache_bytes_per_row: int = 0) -> Array:
        if X.shape[0] == 0:
            return self.backend.zeros(0, np.int32)
        if X.shape[1] > MAX_FEATURES:
            return super().assign(X, centers, cache_bytes_per_row)
        if not cache_bytes_per_row:
            labels = self.backend.zeros(X.shape[0], np.int32)
            self._make_assigner(X, centers, 0)(X, centers, labels)
            return labels
        if self._rows() is not X or self._centers_type != (centers.shape, centers.dtype):
            self._assign = self._make_assigner(X, centers, cache_bytes_per_row)
            self._labels = self.backend.zeros(X.shape[0], np.int32)
            self._rows, self._centers_type = weakref.ref(X), (centers.shape, centers.dtype)
        self._assign(X, centers, self._labels)
        return self._labels

    def compute_distances(self, X: Array, centers: Array, labels: Array | None) -> Array:
        n_rows, n_features = X.shape
        distances = self.xp.empty(n_rows, dtype=self.xp.float64)
        launcher = Launcher(own_distances_kernel, N_FEATURES=n_features, BLOCK_M=DISTANCE_BLOCK_M)
        launcher(ceil_div(n_rows, DISTANCE_BLOCK_M), X, centers, labels, distances, n_rows)
        return distances

    @staticmethod
    def run_self_test(kernels: portable.AssignmentKernels, X: Array, centers: Array) -> dict[str, Array]:
        """On the device the rows are repeated, so that many programs race for the shared lists."""
        backend, n_rows, job = kernels.backend, X.shape[0], kernels.backend.job
        given_labels = backend.asarray(np.arange(n_rows) % len(centers), np.int32)
        results = {"distances": kernels.compute_distances(X, centers, given_labels)}
        if isinstance(kernels, AssignmentKernels):
            X = backend.xp.tile(X, (count_copies(X), 1))
            if job.k >= kernels.min_bounded_centers:
                kernels.min_bounded_centers = kernels.min_bounded_work = 0
        moved = to_numpy(centers).copy()
        moved[::8] = moved[::8][::-1] * 0.9
        for name, points in {"labels": centers, "labels after a move": backend.asarray(moved)}.items():
            labels = to_numpy(kernels.assign(X, points, 1 << 20 if job.pass_count > 1 else 0)).reshape(
                -1, n_rows
            )
            results[name] = np.stack([labels.min(axis=0), labels.max(axis=0)])
        return results

    def _make_assigner(self, X: Array, centers: Array, cache_bytes_per_row: int) -> AssignFunction:
        (n_rows, n_features), k = X.shape, centers.shape[0]
        if n_features <= MAX_BRUTE_FORCE_FEATURES:
            return make_brute_force_assigner(self.backend.halt_flag, X, centers)
        quantizer = Quantizer(self.backend, X, centers)
        depth, tiling = quantizer.depth, choose_tiling(self.backend, quantizer, X, centers)
        if cache_bytes_per_row >= 2 * depth + 8 and n_rows <= MAX_KEPT_ROWS:
            keeps_bounds = k >= self.min_bounded_centers and n_rows * k * depth >= self.min_bounded_work
            self.filter = Filter(self.backend, quantizer, n_rows, centers, tiling, keeps_bounds)
            return self.filter.bind_rows(quantizer.pack(X))
        return functools.partial(_assign_in_parts, self.backend, quantizer, tiling)


def make_brute_force_assigner(halt_flags: Array, X: Array, centers: Array) -> AssignFunction:
    """`X` and `centers` hold one problem of equal size for each of `halt_flags`, end to end."""
    problem_count = len(halt_flags)
    n_rows = X.shape[0] // problem_count
    block_m = (
        BRUTE_FORCE_BLOCK_M if problem_count == 1 else next_power_of_two(n_rows, 128, BRUTE_FORCE_BLOCK_M)
    )
    launcher = Launcher(
        brute_force_kernel,
        halt_ptr=halt_flags,
        n_rows=n_rows,
        n_centers=centers.shape[0] // problem_count,
        N_FEATURES=X.shape[1],
        BLOCK_M=block_m,
        FITS_FLOAT32=all(get_storage_dtype(array.dtype) != np.float64 for array in (X, centers)),
        num_warps=block_m // 128,
    )
    return functools.partial(launcher, problem_count * ceil_div(n_rows, block_m))


def _assign_in_parts(
    backend: CudaBackend, quantizer: Quantizer, tiling: Tiling, X: Array, centers: Array, labels: Array
) -> None:
    parts = list(slice_rows(X.shape[0], 2 * quantizer.depth + LIST_BYTES, SCRATCH_BYTES))
    shared = Filter(backend, quantizer, parts[0].stop, centers, tiling)
    for part in parts:
        shared.bind_rows(quantizer.pack(X[part]))(X[part], centers, labels[part])
