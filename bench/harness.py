"""Shared by the benchmarks: timing, a reference inertia, and publishing to the docs."""

import platform
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
from joblib import cpu_count
from llvmlite.binding import get_host_cpu_features, get_host_cpu_name

type Job = Callable[[], Any]

DOCS = Path(__file__).parent.parent / "docs"


class Timing(NamedTuple):
    seconds: float
    result: Any


def _wait_until_idle() -> None:
    """BLAS and OpenMP threads spin-wait after a job, which would slow the next one."""
    for _ in range(30):
        cpu_seconds = time.process_time()
        time.sleep(0.01)
        if time.process_time() - cpu_seconds < 0.002:
            return


def time_jobs(jobs: Mapping[str, Job], repeats: int = 3, budget: float = 1.0) -> dict[str, Timing]:
    """Return each job's best time of `repeats` interleaved runs. A job stops after `budget` seconds in total.

    There is no warm-up: compile before calling this.
    """
    best: dict[str, Timing] = {}
    elapsed = dict.fromkeys(jobs, 0.0)
    for _ in range(repeats):
        for name, job in jobs.items():
            if name in best and elapsed[name] >= budget:
                continue
            if len(jobs) > 1:
                _wait_until_idle()
            start = time.perf_counter()
            result = job()
            seconds = time.perf_counter() - start
            elapsed[name] += seconds
            if name not in best or seconds < best[name].seconds:
                best[name] = Timing(seconds, result)
    return best


def time_call(job: Job, repeats: int = 3, budget: float = 1.0) -> Timing:
    """Time one job, as `time_jobs` does."""
    return time_jobs({"job": job}, repeats, budget)["job"]


def compute_inertia(X: np.ndarray, centers: np.ndarray) -> float:
    """Return the inertia in float64, computed without any of the libraries under test."""
    origin = centers.mean(axis=0, dtype=np.float64)
    shifted = centers - origin
    half_norms = (shifted**2).sum(axis=1) / 2
    total, step = 0.0, max(256, 2**19 // max(centers.shape))
    for start in range(0, len(X), step):
        rows = X[start : start + step] - origin
        scores = rows @ shifted.T
        scores -= half_norms
        rows -= shifted[scores.argmax(axis=1)]
        total += float(np.vdot(rows, rows))
    return total


def describe_machine() -> str:
    features = get_host_cpu_features()
    simd_names = {"avx512f": "AVX-512", "avx2": "AVX2", "neon": "NEON"}
    simd = next((name for flag, name in simd_names.items() if features.get(flag)), "no AVX2 or NEON")
    cpu = f"{cpu_count()} cores of {get_host_cpu_name()} ({platform.machine()}, {simd})"
    return f"{cpu}, {platform.system()}, Python {platform.python_version()}"


def format_cell(value: object) -> str:
    """Format floats with three significant digits, integers with separators, and None as blank."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(format_cell, line))} |" for line in lines)


def publish(name: str, markdown: str, hardware: str | None = None) -> None:
    """Print `markdown`, and make it section `name` of docs/benchmarks.md, with its command and hardware."""
    print(markdown, flush=True)
    command = shlex.join(["python", *sys.orig_argv[1:]])
    replace_section(name, f"{markdown.strip()}\n\n`{command}` on {hardware or describe_machine()}.")


def publish_comparison(name: str, header: list[str], rows: list[Any], ratios: dict[str, float]) -> None:
    publish(name, f"{format_table(header, rows)}\n\nOverall: {format_speedups(ratios)}.")


def replace_section(name: str, markdown: str) -> None:
    """Put `markdown` between `<!-- name -->` and `<!-- /name -->` in docs/benchmarks.md, or at its end."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    section = f"{opening}\n{markdown}\n{closing}"
    page = DOCS / "benchmarks.md"
    text = page.read_text(encoding="utf-8")
    text, found = re.subn(f"{re.escape(opening)}.*?{re.escape(closing)}", lambda _: section, text, flags=re.S)
    page.write_text(text if found else f"{text}\n{section}\n", encoding="utf-8")


def format_speedups(ratios: Mapping[str, float]) -> str:
    """Format the geometric mean and the minimum of the speedups in `ratios`."""
    worst = min(ratios, key=ratios.__getitem__)
    mean = geometric_mean(ratios.values())
    return f"geometric mean **{mean:.1f}×**, minimum {ratios[worst]:.1f}× ({worst})"
