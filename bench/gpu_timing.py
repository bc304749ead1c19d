"""Input generation, timing and profiling for the GPU cases."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

from bench.gpu_runner import Settings
from bench.harness import Timing, time_call

REPEAT_COUNT, REPEAT_BUDGET_SECONDS = 5, 0.15
PROFILED_KERNEL_COUNT = 8


def generate_rows(row_count: int, feature_count: int, group_count: int = 0) -> cupy.ndarray:
    """float32 standard normal rows on the device, around `group_count` standard normal means if nonzero."""
    rng = cupy.random.default_rng(0)
    rows = rng.standard_normal((row_count, feature_count), dtype=np.float32)
    if group_count:
        means = rng.standard_normal((group_count, feature_count), dtype=np.float32)
        rows += means[cupy.asarray(np.random.default_rng(0).integers(group_count, size=row_count))]
    return rows


def format_shape(shape: tuple[int, ...], k: int) -> str:
    return f"{' × '.join(f'{size:,}' for size in shape)}, {k:,}"


def run_synchronized(job: Callable[[], Any]) -> Any:
    result = job()
    cupy.cuda.Device().synchronize()
    return result


def time_job(job: Callable[[], Any], settings: Settings) -> Timing:
    """The best time of `job`, including a wait for the device, after one call that loads its kernels."""
    cupy.cuda.Device().synchronize()
    first = time_call(partial(run_synchronized, job), repeats=1)
    if settings.is_warm_up:
        return first
    return time_call(partial(run_synchronized, job), REPEAT_COUNT, REPEAT_BUDGET_SECONDS)


def profile_kernels(job: Callable[[], Any], settings: Settings) -> str:
    """The device time of one call of `job`, in total and for its slowest kernels."""
    if settings.is_warm_up:
        return ""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:  # CUPTI also records CuPy's launches
        run_synchronized(job)
    events = [event for event in profiler.key_averages() if event.device_time_total]
    events.sort(key=lambda event: -event.device_time_total)
    total = sum(event.device_time_total for event in events) / 1000
    entries = [
        f"`{event.key[:32]}` {event.device_time_total / 1000:.2f} ({event.count})"
        for event in events[:PROFILED_KERNEL_COUNT]
    ]
    return ", ".join([f"total {total:.2f} ({sum(event.count for event in events)})", *entries])
