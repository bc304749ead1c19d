"""The single fit's assignment kernels, launched once for all the problems in a batch."""

import numpy as np

from gpukmeans.arrays import Array
from gpukmeans.kernels.cuda.assignment import MAX_BRUTE_FORCE_FEATURES, make_brute_force_assigner
from gpukmeans.kernels.cuda.backend import CudaBackend
from gpukmeans.kernels.cuda.filtering import Filter
from gpukmeans.kernels.cuda.quantizer import MAX_FEATURES, Quantizer
from gpukmeans.kernels.cuda.tuning import list_tilings
from gpukmeans.kernels.fixed_point import MagnitudeRange
from gpukmeans.kernels.portable import batch


class BatchKernels(batch.BatchKernels):
    backend: CudaBackend
    _X: Array = None  # the batch that `_assign_rows` was made for

    def _assign(self, X: Array, centers: Array, is_active: np.ndarray, labels: Array) -> None:
        n_features = X.shape[2]
        if n_features > MAX_FEATURES:
            return super()._assign(X, centers, is_active, labels)
        rows, points = X.reshape(-1, n_features), centers.reshape(-1, n_features)
        if self._X is not X:
            self._X, self._halt_flags = X, self.xp.empty(X.shape[0], dtype=self.xp.int32)
            if n_features <= MAX_BRUTE_FORCE_FEATURES:
                self._assign_rows = make_brute_force_assigner(self._halt_flags, rows, points)
            else:
                quantizer = Quantizer(self.backend, rows, points)
                tiling = list_tilings(self.backend.device.id, quantizer.depth, centers.shape[1])[0]
                shared = Filter(
                    self.backend, quantizer, len(rows), points, tiling, halt_flags=self._halt_flags
                )
                self._assign_rows = shared.bind_rows(quantizer.pack(rows))
        self._halt_flags[...] = self.backend.asarray(~is_active, np.int32)
        self._assign_rows(rows, points, labels)

    @staticmethod
    def run_self_test(kernels: batch.BatchKernels, X: Array, centers: Array) -> dict[str, Array]:
        problems, starts = (kernels.xp.stack([array, array[::-1]]) for array in (X, centers))
        return {
            "labels": kernels.iterate_until_converged(
                problems, starts, np.zeros(2, int), 0, MagnitudeRange(100.0, 1.0)
            )[1]
        }
