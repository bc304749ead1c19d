"""The thread pool that CPU kernels run on, and limits on the threads of BLAS."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

# Work is measured in estimated CPU cycles.
MIN_WORK_PER_TASK = 400_000  # waking a thread costs more than a smaller task saves
MAX_WORK_PER_TASK = 200_000_000  # Ctrl-C is handled between tasks
TASKS_PER_THREAD = 4
MAX_THREADS = 1024

_limits: dict[Any, list[int]] = {}  # by scope: the user's limit, then that of each active context
_limits_lock = threading.Lock()


@functools.cache
def _get_native_pools() -> ThreadpoolController:
    return ThreadpoolController()


@functools.cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="gpukmeans")  # threads start on demand


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        after_in_child=_get_executor.cache_clear
    )  # a child inherits the pool but not its threads
    os.register_at_fork(
        before=_limits_lock.acquire, after_in_parent=_limits_lock.release, after_in_child=_limits_lock.release
    )


@contextlib.contextmanager
def limit_blas_threads(count: int) -> Iterator[None]:
    """Limit BLAS to at most `count` threads. At 1, its rounding does not depend on the user's limit.

    Contexts may nest and overlap across threads: the minimum applies, and the last exit restores the limit.
    """
    pools = [pool for pool in _get_native_pools().lib_controllers if pool.user_api == "blas"]
    with _limits_lock:
        for pool in pools:
            _limits.setdefault(_get_limit_scope(pool), [pool.num_threads or 1]).append(count)
            _apply_limits(pool)
    try:
        yield
    finally:
        with _limits_lock:
            for pool in pools:
                limits = _limits[_get_limit_scope(pool)]
                del limits[limits.index(count, 1)]
                _apply_limits(pool)
                if len(limits) == 1:
                    del _limits[_get_limit_scope(pool)]


def _get_limit_scope(pool: LibController) -> Any:
    """What a limit applies to: the calling thread with MKL and OpenMP, and otherwise the process."""
    is_local = pool.internal_api == "mkl" or getattr(pool, "threading_layer", None) == "openmp"
    return pool, threading.get_ident() if is_local else None


def _apply_limits(pool: LibController) -> None:
    if (count := min(_limits[_get_limit_scope(pool)])) != pool.num_threads:
        OpenBLASController.clear_controlling_thread(force=True)  # or other threads' calls are ignored
        pool.set_num_threads(count)
        OpenBLASController.clear_controlling_thread()


def get_thread_count(n_jobs: int | None) -> int:
    """`n_jobs` with joblib's semantics; by default what CPU affinity and threadpoolctl's limits allow."""
    if n_jobs is not None and n_jobs > 0:
        return min(int(n_jobs), MAX_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if n_jobs is not None:
        return max(1, cores + 1 + int(n_jobs))
    with _limits_lock:  # a limit from `limit_blas_threads` is not the user's
        limits = [
            _limits.get(_get_limit_scope(pool), [pool.num_threads])[0]
            for pool in _get_native_pools().lib_controllers
        ]
    return min([cores, *filter(None, limits)])


def split_range(
    count: int, cycles_per_item: float, thread_count: int, multiple: int = 1, max_length: int | None = None
) -> list[tuple[int, int]]:
    """Split `range(count)` into tasks that start at multiples of `multiple`, for `thread_count` threads."""
    work = count * cycles_per_item
    task_count = min(work // MIN_WORK_PER_TASK, thread_count * TASKS_PER_THREAD) if thread_count > 1 else 1
    task_count = max(1, task_count, work // MAX_WORK_PER_TASK)
    if max_length is not None:  # keeps a task's output in its core's cache, if there is enough work
        task_count = max(task_count, min(count // max(max_length, 1), work // MIN_WORK_PER_TASK))
    step = max(1, -int(-count // (task_count * multiple))) * multiple
    return [(start, min(start + step, count)) for start in range(0, count, step)]


def run_tasks[Task](function: Callable[[Task], Any], tasks: Sequence[Task], thread_count: int) -> list[Any]:
    """Apply `function` to the tasks in parallel, also on this thread, and return the results in order."""
    if thread_count == 1 or len(tasks) < 2:
        return [function(task) for task in tasks]
    results: list[Any] = [None] * len(tasks)
    pending = list(reversed(range(len(tasks))))

    def run_pending() -> None:
        try:
            while True:
                try:
                    index = pending.pop()
                except IndexError:
                    return
                results[index] = function(tasks[index])
        finally:
            pending.clear()  # after an error or Ctrl-C, the other threads stop too

    futures = [_get_executor().submit(run_pending) for _ in range(min(thread_count, len(tasks)) - 1)]
    try:
        run_pending()
    finally:
        futures = [future for future in futures if not future.cancel()]
        wait(futures)
    for future in futures:
        future.result()
    return results
