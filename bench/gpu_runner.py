"""Runs GPU cases in worker processes, so that a crash, a deadlock or a CUDA error fails only one case."""

import multiprocessing
import sys
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection, wait

from bench.gpu_results import Result
from bench.harness import describe_machine
from bench.workloads import WorkloadUnavailableError
from gpukmeans.kernels.devices import get_triton_unavailable_reason

type CaseId = tuple[str, str]  # stage and name


@dataclass(frozen=True)
class Settings:
    kernels: str
    shrink: int
    case_timeout: float
    is_warm_up: bool = False

    def scale_shape(self, row_count: int, k: int) -> tuple[int, int]:
        """`row_count` and `k` after `shrink` is applied."""
        if self.shrink == 1:
            return row_count, k
        row_count = max(row_count // self.shrink, min(row_count, 128))
        return row_count, min(k, row_count // 16)


def load_cases(stage: str) -> dict[str, Callable[[Settings], Result]]:
    return import_module(f"bench.gpu_{stage}").CASES


def fill_caches(cases: Sequence[CaseId], settings: Settings, worker_count: int, timeout: float) -> None:
    """Run `cases` in parallel, untimed, to fill the disk caches of Triton, CuPy and Numba."""
    start, results = time.monotonic(), []
    # Reversed, because the last cases compile the most.
    run_cases(cases[::-1], replace(settings, is_warm_up=True), worker_count, timeout, results.append)
    failures = [result.case for result in results if result.status == "failed"]
    print(
        f"warm-up took {time.monotonic() - start:.1f} s; failed: {', '.join(failures) or 'none'}", flush=True
    )


def run_cases(
    cases: Sequence[CaseId],
    settings: Settings,
    worker_count: int,
    timeout: float,
    report: Callable[[Result], None],
) -> None:
    """Call `report` once for each case. Cases that are unfinished after `timeout` seconds fail."""
    stage_deadline, pending = time.monotonic() + timeout, deque(cases)
    idle: list[_Worker] = []
    busy: list[_Worker] = []
    try:
        while busy or (pending and time.monotonic() < stage_deadline):
            while pending and len(busy) < worker_count and time.monotonic() < stage_deadline:
                busy.append(idle.pop() if idle else _Worker(settings))
                deadline = min(stage_deadline, time.monotonic() + settings.case_timeout)
                busy[-1].submit(pending.popleft(), deadline)
            next_deadline = min((worker.deadline for worker in busy), default=0)
            wait([worker.connection for worker in busy], max(0, next_deadline - time.monotonic()))
            for worker in [worker for worker in busy if worker.is_finished()]:
                report(worker.receive_result())
                busy.remove(worker)
                if worker.process.is_alive():
                    idle.append(worker)
    finally:
        for worker in idle + busy:
            worker.stop()
    for case in pending:
        report(Result(*case, "failed", f"not started within --stage-timeout={timeout:g}"))


class _Worker:
    def __init__(self, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")  # a CUDA context does not survive a fork
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=_serve_cases, args=(child_connection, settings), daemon=True)
        self.process.start()
        child_connection.close()

    def submit(self, case: CaseId, deadline: float) -> None:
        self.case, self.start, self.deadline = case, time.monotonic(), deadline
        self.connection.send(case)

    def is_finished(self) -> bool:
        return self.connection.poll() or time.monotonic() >= self.deadline

    def receive_result(self) -> Result:
        result, is_reusable = Result(status="failed", message="timed out"), False
        if self.connection.poll():
            try:
                result, is_reusable = self.connection.recv()
            except (EOFError, ConnectionError):
                self.process.join(5)
                result.message = f"the worker process exited with code {self.process.exitcode}"
        if not is_reusable:
            self.stop()
        return replace(result, stage=self.case[0], case=self.case[1], seconds=time.monotonic() - self.start)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def _serve_cases(connection: Connection, settings: Settings) -> None:
    import cupy

    warnings.filterwarnings("ignore", module="torch")
    warnings.filterwarnings("ignore", ".*(distinct clusters|did not converge)")
    warnings.filterwarnings("error", "Using the portable kernels")
    while True:
        result, is_reusable = _run_case(*connection.recv(), settings), True
        try:
            cupy.cuda.Device().synchronize()
        except RuntimeError as error:  # an illegal access makes every later call on this context fail
            result.status, result.message, is_reusable = "failed", result.message or str(error), False
        sys.stdout.flush()
        connection.send((result, is_reusable))


def _run_case(stage: str, name: str, settings: Settings) -> Result:
    try:
        if settings.kernels == "tuned" and (reason := get_triton_unavailable_reason(0)):
            return Result(status="failed", message=f"the tuned kernels cannot run: {reason}")
        return replace(load_cases(stage)[name](settings), hardware=_describe_hardware())
    except WorkloadUnavailableError as error:
        return Result(status="skipped", message=str(error))
    except Exception:
        return Result(status="failed", message=traceback.format_exc(limit=-6)[-1500:])


@cache
def _describe_hardware() -> str:
    import cupy

    return f"one {cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}, with {describe_machine()}"
