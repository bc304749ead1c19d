"""How time and memory grow with the job, and how much of a fit is serial."""

import tracemalloc
from functools import partial

import numpy as np
from joblib import cpu_count

from bench.harness import format_table, publish, time_call, time_jobs
from bench.workloads import build_parser, load_workload
from gpukmeans import KMeans


def build_model(init: np.ndarray, iterations: int, n_jobs: int | None = None) -> KMeans:
    options = {"max_iter": iterations, "tol": 0, "device": "cpu", "kernels": "tuned", "n_jobs": n_jobs}
    return KMeans(len(init), init=init, **options)


def measure_growth(n: int, n_features: int, k: int, iterations: int) -> list[object]:
    X = np.random.default_rng(0).standard_normal((n, n_features), np.float32)
    fit = partial(build_model(X[:k], iterations).fit, X)
    build_model(X[:k], iterations).fit(X)
    seconds = time_call(fit, 2).seconds
    tracemalloc.start()
    fit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [f"{n:,} × {n_features}, {k:,}", iterations, seconds, X.nbytes / 1e6, peak / 1e6, peak / X.nbytes]


def measure_serial_fraction(name: str, shrink: int, threads: int) -> list[object]:
    X, init = load_workload(name, shrink)
    build_model(init, 20).fit(X)
    jobs = {str(n_jobs): partial(build_model(init, 20, n_jobs).fit, X) for n_jobs in (1, threads)}
    one, many = (timing.seconds for timing in time_jobs(jobs).values())
    return [name, one, many, f"{one / many:.2f}×", f"{(many / one - 1 / threads) / (1 - 1 / threads):.1%}"]


def main() -> None:
    arguments = build_parser(__doc__).parse_args()
    shrink, threads = arguments.shrink, max(2, cpu_count())
    cases = [(10**6, 16, 64, 10), (10**7, 16, 64, 10), (10**5, 128, 256, 10), (10**6, 128, 256, 10)]
    rows = [measure_growth(n // shrink, *others) for n, *others in cases]
    rows.append(measure_growth(200_000 // shrink, 32, 50_000 // shrink, 2))
    header = ["rows × features, k", "iterations", "seconds", "input, MB", "peak extra, MB", "peak / input"]
    publish("growth", format_table(header, rows))
    header = ["workload", "1 thread, s", f"{threads} threads, s", "speedup", "serial fraction"]
    rows = [measure_serial_fraction(name, shrink, threads) for name in arguments.workloads]
    publish("threads", format_table(header, rows))


if __name__ == "__main__":
    main()
