"""The filter's tile sizes: a default for each kind of card, or the fastest of a few on this card."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import cupy
import numpy as np
import triton

from gpukmeans.arrays import Array
from gpukmeans.atomic import atomic_path
from gpukmeans.kernels.cuda.backend import CudaBackend
from gpukmeans.kernels.cuda.filtering import Filter, Tiling
from gpukmeans.kernels.cuda.quantizer import Quantizer
from gpukmeans.kernels.jit_cache import get_cache_directory

MIN_TUNED_WORK = 1 << 38  # multiplications in one pass: smaller jobs would never repay the compiler
MAX_TRIAL_VALUES = 1 << 26
REPEAT_COUNT = 3
MAX_COMPILER_THREADS = 4
HOPPER = 9

_tuned: dict[str, Tiling | None] = {}


def list_tilings(device_index: int, depth: int, k: int) -> list[Tiling]:
    """The default first. Each fits the 99 KiB of shared memory that every supported card has."""
    stage_count = 2 if depth == 128 else 3
    if k <= 16:
        return [Tiling(128, 16, 4, 4, 1 if depth <= 128 else 3)]
    if _get_card(device_index)[1] != HOPPER:  # elsewhere two warps share a tile's columns
        tilings = [Tiling(128, 64, 8, 4, stage_count), Tiling(64, 64, 8, 4, 3), Tiling(128, 32, 4, 4, 3)]
        return tilings[:1] if k <= 64 else tilings
    if k <= 64:
        return [Tiling(64, 64, 4, 4, 1 if depth <= 128 else 3)]
    return [
        Tiling(128, 128, 4, 8, stage_count, 128 if depth <= 128 else None),
        Tiling(128, 64, 4, 4, 3),
        Tiling(64, 128, 4, 4, stage_count),
    ]


def choose_tiling(backend: CudaBackend, quantizer: Quantizer, X: Array, centers: Array) -> Tiling:
    """The first large job on a card, at each depth, times the tilings and saves the fastest."""
    device_index, depth, k = backend.device.id, quantizer.depth, centers.shape[0]
    tilings = list_tilings(device_index, depth, k)
    if len(tilings) == 1:
        return tilings[0]
    key = re.sub(r"[^\w.]+", "-", f"{_get_card(device_index)[0]} triton {triton.__version__} depth {depth}")
    if key not in _tuned:
        _tuned[key] = _read_tiling(key, tilings)
    if _tuned[key] is None and X.shape[0] * k * depth >= MIN_TUNED_WORK:
        rows = X[: MAX_TRIAL_VALUES // max(depth, 128)]
        packed = quantizer.pack(rows)

        def make_pass(tiling: Tiling) -> Callable[[], Array]:
            assign = Filter(backend, quantizer, len(rows), centers, tiling).bind_rows(packed)
            labels = backend.zeros(len(rows), np.int32)

            def run_pass() -> Array:
                assign(rows, centers, labels)
                return labels

            return run_pass

        passes = [make_pass(tiling) for tiling in tilings]
        expected, *others = _run_in_parallel(device_index, passes)
        # Only the default has passed the self test, so another must run and give its labels.
        usable = [0] + [
            index
            for index, labels in enumerate(others, 1)
            if not labels.exception() and bool((labels.result() == expected.result()).all())
        ]
        times = {index: min(_time_pass(passes[index]) for _ in range(REPEAT_COUNT)) for index in usable}
        _tuned[key] = fastest = tilings[min(times, key=times.__getitem__)]
        if path := _get_path(key):
            with contextlib.suppress(OSError), atomic_path(path) as temporary:  # the file is only a hint
                Path(temporary).write_text(json.dumps(fastest))
    return _tuned[key] or tilings[0]


@functools.cache
def _get_card(device_index: int) -> tuple[str, int]:
    """The card's name and major compute capability."""
    name = cupy.cuda.runtime.getDeviceProperties(device_index)["name"].decode()
    return name, int(cupy.cuda.Device(device_index).compute_capability) // 10


def _get_path(key: str) -> Path | None:
    directory = get_cache_directory()
    return directory and directory / f"tiling-{key}.json"


def _read_tiling(key: str, tilings: list[Tiling]) -> Tiling | None:
    """The saved choice, unless its file is missing, damaged or names no current tiling."""
    with contextlib.suppress(OSError, ValueError):
        saved = (path := _get_path(key)) and json.loads(path.read_text())
        return next((tiling for tiling in tilings if list(tiling) == saved), None)
    return None


def _run_in_parallel(device_index: int, passes: Sequence[Callable[[], Array]]) -> list[Future[Array]]:
    """On threads, so that their kernels compile at the same time."""
    stream = cupy.cuda.get_current_stream()

    def run(run_pass: Callable[[], Array]) -> Array:
        with cupy.cuda.Device(device_index), stream:
            return run_pass()

    with ThreadPoolExecutor(MAX_COMPILER_THREADS) as pool:
        return [pool.submit(run, run_pass) for run_pass in passes]


def _time_pass(run_pass: Callable[[], object]) -> float:
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    start.record()
    run_pass()
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end)
