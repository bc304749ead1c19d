"""The E step of Gaussian mixtures: responsibilities, and the moments that they weight."""

import math
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np
from scipy.linalg import lapack

from gpukmeans.arrays import Array, as_float64, concat, slice_rows, to_numpy
from gpukmeans.kernels.base import Kernels
from gpukmeans.kernels.threads import limit_blas_threads

OutputKind = Literal["labels", "responsibilities", "free_energies"]

# Moments omit responsibilities below 2**this of their row's largest. Their sum is below the rounding error.
NEGLIGIBLE_EXPONENT = {"float32": -45, "float64": -75}
MAX_WHITENED = {"float32": 1e2, "float64": 1e4}  # standard deviations; the rounding error grows with them


class Gaussians(NamedTuple):
    """Host or device arrays. A row x has the cost |(x - means[j]) U[j]|² + offsets[j] in component j.

    U is the Cholesky factor of the precision. With b = `inverse_temperature`, the row's responsibilities are
    proportional to exp(-b * cost), and its free energy is -log(sum(exp(-b * cost))) / b.
    """

    means: Array  # (k, d), where d is n_features
    precisions_cholesky: Array  # U: (k, 1) scales, (k, d) diagonals, or (k or 1, d, d) triangles
    offsets: Array  # (k,)
    inverse_temperature: float
    dtype: str  # the lowest precision that a kernel may use


class Moments(NamedTuple):
    """Float64 sums over rows, weighted by responsibility. Each component's are about its own origin.

    They are on the host if the origins were, and otherwise on the device.
    """

    sizes: Array  # (k,)
    sums: Array  # (k, d)
    squares: Array  # (k, d), or (k, d, d) with the cross terms
    free_energy: Array  # a float on the host


@limit_blas_threads(1)
def invert_cholesky_on_host(matrices: np.ndarray) -> np.ndarray:
    factors = np.array(matrices, np.float64, order="C")
    for factor in factors.reshape(-1, *factors.shape[-2:]):
        # LAPACK works in place on the transpose, which is in its order.
        if lapack.dpotrf(factor.T, lower=True, overwrite_a=True)[1]:
            factor[...] = np.nan
        else:
            lapack.dtrtri(factor.T, lower=True, overwrite_c=True)
    return factors


@limit_blas_threads(1)
def whiten_tied_means(gaussians: Gaussians) -> tuple[np.ndarray, np.ndarray] | None:
    """The mean of the means, and the means whitened about it; None if whitening would lose precision."""
    means, factor = to_numpy(gaussians.means), to_numpy(gaussians.precisions_cholesky)[0].astype(np.float64)
    midpoint = means.mean(axis=0, dtype=np.float64).astype(gaussians.dtype)
    shifts = means.astype(np.float64) - midpoint
    magnitudes = np.abs(shifts).max(axis=0) * np.abs(factor).max(axis=1)
    return (midpoint, shifts @ factor) if magnitudes.max() < MAX_WHITENED[gaussians.dtype] else None


class MixtureKernels(Kernels):
    is_bit_exact = False
    sets_backend_label = True

    def compute_moments(
        self, X: Array, weights: Array | None, gaussians: Gaussians, origins: Array, cross: bool
    ) -> Moments:
        xp, free_energies = self.xp, []
        cutoff, e_step = 2.0 ** NEGLIGIBLE_EXPONENT[gaussians.dtype], self._make_e_step(gaussians)

        def get_responsibilities(row_slice: slice) -> Array:
            responsibilities, free_energy, _ = e_step(X[row_slice, ...], cutoff)
            free_energies.append(xp.sum(free_energy if weights is None else free_energy * weights[row_slice]))
            return responsibilities

        moments = self.compute_weighted_moments(X, weights, get_responsibilities, origins, cross)
        free_energy = sum(free_energies)
        return moments._replace(
            free_energy=float(free_energy) if isinstance(origins, np.ndarray) else free_energy
        )

    @limit_blas_threads(1)
    def compute_weighted_moments(
        self,
        X: Array,
        weights: Array | None,
        get_responsibilities: Callable[[slice], Array],
        origins: Array,
        cross: bool,
    ) -> Moments:
        """Moments weighted by the (k, n_rows) `get_responsibilities` of consecutive row slices."""
        xp, (k, n_features) = self.xp, origins.shape
        device_origins = self.backend.asarray(origins, np.float64)[:, :, None]
        sizes, sums = self.backend.zeros(k), self.backend.zeros((k, n_features))
        squares = self.backend.zeros((k, n_features, n_features) if cross else (k, n_features))
        for row_slice in self._slice_rows(X, k, cross):
            responsibilities = get_responsibilities(row_slice)
            responsibilities = responsibilities if weights is None else responsibilities * weights[row_slice]
            differences = self._transpose_rows(X[row_slice, ...]) - device_origins
            weighted = differences * responsibilities[:, None, :]
            sizes += xp.sum(responsibilities, axis=1)
            sums += xp.sum(weighted, axis=2)
            squares += (
                weighted @ xp.matrix_transpose(differences) if cross else xp.vecdot(weighted, differences)
            )
        if isinstance(origins, np.ndarray):
            sizes, sums, squares = to_numpy(sizes), to_numpy(sums), to_numpy(squares)
        return Moments(sizes, sums, squares, 0.0)

    @limit_blas_threads(1)
    def evaluate(self, X: Array, gaussians: Gaussians, answer: OutputKind) -> Array:
        """Each row's int32 label, or its (k,) responsibilities or free energy in `gaussians.dtype`."""
        xp, chunks, e_step = self.xp, [], self._make_e_step(gaussians)
        for row_slice in self._slice_rows(X, len(gaussians.means), gaussians.precisions_cholesky.ndim == 3):
            responsibilities, free_energies, costs = e_step(X[row_slice, ...], 0.0)
            if answer == "labels":
                chunks.append(xp.astype(xp.argmin(costs, axis=0), xp.int32))
            else:
                chunks.append(
                    self.backend.asarray(
                        responsibilities.T if answer == "responsibilities" else free_energies, gaussians.dtype
                    )
                )
        return concat(chunks)

    def invert_cholesky(self, matrices: Array) -> Array:
        """Float64 upper triangles U whose U @ U.T invert the matrices; with NaN if not positive definite."""
        return self.backend.asarray(invert_cholesky_on_host(to_numpy(matrices)))

    def _slice_rows(self, X: Array, k: int, with_matrices: bool) -> Iterator[slice]:
        n_rows, n_features = X.shape
        min_rows = n_features if with_matrices else 4  # or reading the parameters would dominate
        return slice_rows(
            n_rows, k * n_features, max(1 << (15 if self.xp is np else 24), k * n_features * min_rows)
        )

    def _transpose_rows(self, rows: Array) -> Array:
        """The float64 transpose in C order, because array libraries are fastest along a long last axis."""
        return self.xp.reshape(self.xp.reshape(as_float64(rows).T, (-1,)), (rows.shape[1], -1))

    def _make_e_step(self, gaussians: Gaussians) -> Callable[[Array, float], tuple[Array, Array, Array]]:
        """A function from rows and a cutoff to (k, n_rows) responsibilities, free energies and costs."""
        xp, max_float = self.xp, float(np.finfo(np.float64).max)
        means, offsets, factors = (
            self.backend.asarray(values, np.float64)
            for values in (
                gaussians.means[:, :, None],
                gaussians.offsets[:, None],
                gaussians.precisions_cholesky,
            )
        )
        inverse_temperature = min(gaussians.inverse_temperature, max_float)

        @np.errstate(over="ignore", under="ignore", invalid="ignore")
        def e_step(rows: Array, cutoff: float) -> tuple[Array, Array, Array]:
            whitened = self._transpose_rows(rows) - means
            if factors.ndim == 3:
                whitened = xp.matrix_transpose(factors) @ whitened
            else:
                whitened *= factors[:, :, None]
            whitened *= whitened
            costs = xp.sum(whitened, axis=1) + offsets
            costs = xp.where(costs < math.inf, costs, max_float)
            min_costs = xp.min(costs, axis=0)
            responsibilities = xp.exp((min_costs - costs) * inverse_temperature)
            responsibilities = xp.where(responsibilities < cutoff, 0.0, responsibilities)
            totals = xp.sum(responsibilities, axis=0)
            return responsibilities / totals, min_costs - xp.log(totals) / inverse_temperature, costs

        return e_step
