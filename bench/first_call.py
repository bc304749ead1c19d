"""The overhead of a process's first large fit: compiling the kernels, or loading them from the cache."""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from bench.harness import format_table, publish, time_call
from bench.workloads import build_parser, load_workload
from gpukmeans import KMeans


def measure_overhead(name: str, shrink: int) -> float:
    X, init = load_workload(name, shrink)
    fit = partial(KMeans(len(init), max_iter=20, random_state=0, device="cpu").fit, X)
    return time_call(fit, 1).seconds - time_call(fit, 1).seconds


def measure_in_subprocess(name: str, shrink: int) -> float:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure_overhead, name, shrink).result()


def main() -> None:
    options = build_parser(__doc__)
    options.set_defaults(workloads=["photo", "minilm"])
    arguments = options.parse_args()
    rows = []
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["NUMBA_CACHE_DIR"] = cache
            compiling, *loading = (measure_in_subprocess(name, arguments.shrink) for _ in range(3))
        rows.append([name, compiling, min(loading)])
    publish("first-call", format_table(["workload", "first process, s", "later processes, s"], rows))


if __name__ == "__main__":
    main()
