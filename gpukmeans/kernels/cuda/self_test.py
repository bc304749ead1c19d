"""A small case on which the Triton kernels must give the portable ones' answers before they are used."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from gpukmeans.arrays import Array, to_numpy
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.base import Kernels
from gpukmeans.kernels.portable.assignment import AssignmentKernels
from gpukmeans.kernels.portable.seeding import SeedKernels
from gpukmeans.kernels.portable.sums import SumKernels

ROW_COUNT, MAX_FEATURES = 200, 4096
# Kernels whose programs share memory repeat the rows up to these sizes: several programs a multiprocessor.
MAX_REPEATED_ROWS, MAX_REPEATED_VALUES = 1 << 17, 1 << 24
CENTER_COUNTS = 16, 64, 130  # one for each range of k that has its own tiles
REPORTED_FAMILIES = AssignmentKernels, SumKernels, SeedKernels  # those that `gpukmeans info` tests

_failure_reasons: dict[tuple[object, ...], str | None] = {}


def get_failure_reason(backend: Backend, interface: type[Kernels], tuned: type[Kernels]) -> str | None:
    """Why `tuned` must not run the backend's job in place of `interface`, or None.

    Programs are compiled for a width, a type and a tile, so each of those gets its own check on each device.
    """
    job = backend.job
    k = next((count for count in CENTER_COUNTS if job.k <= count), CENTER_COUNTS[-1])
    case = min(job.n_features, MAX_FEATURES), k, _parse_dtype(job.dtype)
    # Large k and repeated passes select further variants of the kernels.
    key = backend.name, interface, case, max(job.k, 256).bit_length(), job.pass_count > 1
    if key not in _failure_reasons:
        _failure_reasons[key] = _compare_with_portable(backend, interface, tuned, *_make_case(*case))
        if _failure_reasons[key]:
            message = f"Using the portable kernels on {backend.name}: {_failure_reasons[key]}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _failure_reasons[key]


def count_copies(X: Array) -> int:
    """How often a self test repeats its rows on the device, so that a race between programs shows."""
    return max(1, min(MAX_REPEATED_ROWS // X.shape[0], MAX_REPEATED_VALUES // X.size))


def _parse_dtype(name: str) -> np.dtype:
    try:
        return np.dtype(name.rpartition(".")[2])
    except TypeError:  # bfloat16 without ml_dtypes, which is stored as float32
        return np.dtype(np.float32)


def _make_case(n_features: int, k: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = np.maximum(rng.uniform(-50, 100, (ROW_COUNT, n_features)), 0).astype(dtype)
    centers: Array = X[:k].astype(np.float32 if dtype.kind in "fV" and dtype.itemsize <= 4 else np.float64)
    centers[1::4] = centers[:-1:4] * (1 + 1e-5)  # too close for the filter, so that the recheck decides
    centers[-1] = centers[0]
    return X, centers


def _compare_with_portable(
    backend: Backend, interface: type[Kernels], tuned: Any, *case: np.ndarray
) -> str | None:
    """`tuned` has the static method `run_self_test` and, unless its bits are equal, `self_test_tolerance`."""

    def run_case(kernels: Kernels) -> dict[str, np.ndarray]:
        results = tuned.run_self_test(kernels, *map(kernels.backend.store, case))
        return {name: to_numpy(result) for name, result in results.items()}

    expected = run_case(interface(replace(backend.on_host(), kernels="portable")))
    try:
        with backend.activated():
            actual = run_case(tuned(backend))
    except MemoryError:
        raise
    except Exception as error:  # the compiler, the driver and CuPy each have their own
        return f"the Triton kernels cannot run: {type(error).__name__}: {' '.join(str(error).split())[-200:]}"
    tolerance = getattr(tuned, "self_test_tolerance", 0)
    wrong = [name for name in expected if not _is_close(actual[name], expected[name], tolerance)]
    return f"the Triton kernels failed their self check on {', '.join(wrong)}" if wrong else None


def _is_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """`tolerance` is relative to the largest expected magnitude."""
    if not tolerance or expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    return np.allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
