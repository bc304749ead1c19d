"""Many independent k-means problems of one shape, each with the result of its own plain Lloyd fit.

Small problems go to the batch kernels together. Large ones gain more from the single fit's bounds.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpukmeans.arrays import Array, slice_rows
from gpukmeans.core.assignment import assign_labels
from gpukmeans.core.kmeans_plusplus import TIE_TOLERANCE, select_greedy_seeds
from gpukmeans.core.lloyd import Lloyd
from gpukmeans.core.loop import iterate_until_converged
from gpukmeans.core.metrics import METRICS
from gpukmeans.core.validation import validate_rows
from gpukmeans.data.source import Source, make_in_memory_source
from gpukmeans.kernels import threads
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.fixed_point import MagnitudeRange
from gpukmeans.kernels.portable.batch import BatchKernels
from gpukmeans.kernels.portable.batch_seeding import BatchSeedKernels

EUCLIDEAN = METRICS["euclidean"]
# Work is n_rows * k * n_features of one problem.
THREAD_WORK_THRESHOLD = 1 << 23  # for each concurrent fit: from here on, single fits are faster on a CPU
DEVICE_WORK_THRESHOLD = 1 << 30  # from here on, one problem saturates any device
DEVICE_ITEM_THRESHOLD = 1 << 22  # and so does one with this many values
MAX_ROWS_PER_CALL = 1 << 23  # bounds the scratch memory


class Solutions(NamedTuple):
    centers: Array  # (n_problems, k, n_features)
    labels: Array  # (n_problems, n_rows) int32
    inertia: Array  # (n_problems,) float64


@dataclass(eq=False)
class Batch:
    X: Array  # (n_problems, n_rows, n_features), as `backend.store` returns rows
    k: int
    backend: Backend
    dtype: np.dtype  # of the centers
    value_range: MagnitudeRange  # of all the values

    @property
    def work(self) -> int:
        return self.X.shape[1] * self.k * self.X.shape[2]

    @property
    def saturates_device(self) -> bool:
        """Depends only on the shape, because it decides how random numbers are used."""
        return self.work >= DEVICE_WORK_THRESHOLD or math.prod(self.X.shape[1:]) >= DEVICE_ITEM_THRESHOLD

    def make_source(self, problem: int) -> Source:
        return make_in_memory_source(self.X[int(problem), ...], None, self.backend, self.dtype)


def select_initial_centers(batch: Batch, method: str, rng: np.random.RandomState) -> Array:
    """(n_problems, k, n_features) rows chosen by `method`: "k-means++" or "random"."""
    backend, k, (n_problems, n_rows, _) = batch.backend, batch.k, batch.X.shape
    if method == "random":
        rows = _draw_distinct_indices(n_problems, n_rows, k, rng)
    elif batch.saturates_device:
        blocks = (block for problem in range(n_problems) for block in batch.make_source(problem).blocks())
        rows = np.stack([select_greedy_seeds(block, EUCLIDEAN, k, rng) for block in blocks])
    else:
        uniforms = rng.uniform(size=(n_problems, k, 2 + int(math.log(k))))
        rows = backend.get(BatchSeedKernels).select_batch_seeds(batch.X, uniforms, TIE_TOLERANCE)
    indices = backend.asarray(rows)[..., None]
    return backend.asarray(backend.xp.take_along_axis(batch.X, indices, axis=1), batch.dtype)


def solve_batch(batch: Batch, initial_centers: Array, max_iter: int, tol: float) -> Solutions:
    backend, (n_problems, n_rows, _) = batch.backend, batch.X.shape
    concurrency = 1 if batch.saturates_device else min(n_problems, backend.threads)
    saturates_threads = backend.name == "cpu" and batch.work >= THREAD_WORK_THRESHOLD * concurrency
    if batch.saturates_device or saturates_threads:
        per_thread = replace(batch, backend=replace(backend, n_jobs=backend.threads // concurrency))
        solutions = threads.run_tasks(
            lambda problem: _fit_single(
                per_thread.make_source(problem), initial_centers[problem, ...], max_iter, tol
            ),
            range(n_problems),
            concurrency,
        )
    else:
        solutions = [
            _fit_batched(replace(batch, X=batch.X[part, ...]), initial_centers[part, ...], max_iter, tol)
            for part in slice_rows(n_problems, n_rows, MAX_ROWS_PER_CALL)
        ]
    return Solutions(*(backend.xp.concat(pieces) for pieces in zip(*solutions, strict=True)))


def _draw_distinct_indices(n_problems: int, n_rows: int, k: int, rng: np.random.RandomState) -> np.ndarray:
    """For each problem `k` distinct row indices, by Floyd's sampling."""
    upper_limits, problems = np.arange(n_rows - k, n_rows), np.arange(n_problems)
    is_taken = np.zeros((n_problems, n_rows), bool)
    rows = rng.randint(upper_limits + 1, size=(n_problems, k))
    for drawn, upper_limit in zip(rows.T, upper_limits, strict=True):
        drawn[is_taken[problems, drawn]] = upper_limit
        is_taken[problems, drawn] = True
    return rows


def _make_driver(source: Source, tol: float) -> Lloyd:
    return Lloyd(source, EUCLIDEAN, validate_rows(source), tol)


def _fit_single(source: Source, initial_centers: Array, max_iter: int, tol: float) -> Solutions:
    model = _make_driver(source, tol)
    centers = iterate_until_converged(model, initial_centers, max_iter).parameters
    labels = source.collect(assign_labels, EUCLIDEAN, centers)
    return Solutions(centers.array[None, ...], labels[None, :], source.backend.asarray([model.cost(centers)]))


def _fit_batched(batch: Batch, initial_centers: Array, max_iter: int, tol: float) -> Solutions:
    backend = batch.backend
    iterate, remaining_steps = (
        backend.get(BatchKernels).iterate_until_converged,
        np.full(batch.X.shape[0], max_iter),
    )
    centers, labels, inertia = iterate(batch.X, initial_centers, remaining_steps, tol, batch.value_range)
    while (is_pending := remaining_steps > 0).any():  # the kernels leave special cases to the Lloyd driver
        for problem in np.flatnonzero(is_pending).tolist():
            result = _make_driver(batch.make_source(problem), tol).step(centers[problem, ...])
            centers[problem, ...] = result.centers
            remaining_steps[problem] = 0 if result.converged else remaining_steps[problem] - 1
        mask, pending_steps = backend.asarray(is_pending), remaining_steps[is_pending]
        resumed = iterate(batch.X[mask], centers[mask], pending_steps, tol, batch.value_range)
        remaining_steps[is_pending] = pending_steps
        centers[mask], labels[mask], inertia[mask] = resumed
    return Solutions(centers, labels, inertia)
