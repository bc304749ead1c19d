"""Inertia and time of default fits on public benchmark sets, and optimal clustering of one column."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ckwrap
import numpy as np
import sklearn.cluster
from bkmeans import BKMeans

from bench.harness import compute_inertia, format_speedups, format_table, publish, time_jobs
from gpukmeans import KMeans, kmeans_1d

# The lowest inertia seen from scikit-learn 1.9 and bkmeans 1.3. Ruspini's is the proven optimum.
REFERENCE = {
    ("s2", 15): 1.327915e13,
    ("s2", 100): 2.578205e12,
    ("unbalance", 8): 2.144921e11,
    ("d31", 31): 3393.257,
    ("d31", 100): 1313.633,
    ("birch1", 100): 9.27735e13,
    ("u1060", 10): 1.755394e9,
    ("u1060", 50): 2.56963e8,
    ("u1060", 100): 9.82046e7,
    ("ruspini", 8): 6149.639,
    ("gr666", 50): 35743.64,
    ("fl417", 50): 206349.2,
}
MODELS: dict[str, Callable[..., Any]] = {
    "gpukmeans": partial(KMeans, device="cpu"),
    "scikit-learn": sklearn.cluster.KMeans,
    "bkmeans": BKMeans,
}


def measure_fits(model: Callable[..., Any], X: np.ndarray, k: int, seeds: int) -> tuple[float, float]:
    """The mean inertia and the mean milliseconds of a fit."""
    time.sleep(0.03)  # let the previous library's threads stop spin-waiting
    start = time.perf_counter()
    fits = [model(n_clusters=k, random_state=seed).fit(X) for seed in range(seeds)]
    milliseconds = 1000 * (time.perf_counter() - start) / seeds
    return float(np.mean([compute_inertia(X, fit.cluster_centers_) for fit in fits])), milliseconds


def compare_public_sets(directory: Path, seeds: int) -> str:
    warm_up = np.random.default_rng(0).random((1000, 2))
    for model in [partial(KMeans, device="cpu", kernels="tuned"), *MODELS.values()]:
        model(n_clusters=8).fit(warm_up)
    rows, ratios = [], {}
    for (name, k), reference in REFERENCE.items():
        X = np.loadtxt(directory / f"{name}.csv", delimiter=",")
        results = {library: measure_fits(model, X, k, seeds) for library, model in MODELS.items()}
        ratios[f"{name}, k = {k}"] = results["bkmeans"][1] / results["gpukmeans"][1]
        rows.append(
            [name, k, *(f"{cost / reference - 1:+z.2%}, {ms:.1f} ms" for cost, ms in results.values())]
        )
    return f"{format_table(['set', 'k', *MODELS], rows)}\n\nSpeed against bkmeans: {format_speedups(ratios)}."


def compare_one_column(count: int) -> str:
    rng = np.random.default_rng(0)
    columns = {
        "normal": rng.normal(size=count),
        "uniform": rng.random(count),
        "20 groups": rng.uniform(0, 200, 20)[rng.integers(20, size=count)] + rng.normal(size=count),
    }
    kmeans_1d(rng.random(1000), 8, kernels="tuned")
    rows, ratios = [], {}
    for name, x in columns.items():
        for k in (2, 8, 32):
            jobs = {"ours": partial(kmeans_1d, x, k), "ckwrap": partial(ckwrap.ckmeans, x, k)}
            ours, theirs = time_jobs(jobs, budget=0.5).values()
            ratio = ratios[f"{name}, k = {k}"] = theirs.seconds / ours.seconds
            quality = ours.result[2] / theirs.result.withinss.sum()
            rows.append([name, k, ours.seconds, theirs.seconds, f"**{ratio:.1f}×**", f"{quality:.9f}"])
    header = ["values", "k", "gpukmeans", "ckwrap", "ratio", "our inertia / theirs"]
    return f"{format_table(header, rows)}\n\nOverall: {format_speedups(ratios)}."


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("directory", type=Path, nargs="?", help="contains s2.csv and the other public sets")
    options.add_argument("--seeds", type=int, default=10)
    arguments = options.parse_args()
    if arguments.directory:
        publish("quality", compare_public_sets(arguments.directory, arguments.seeds))
    else:
        publish("one-column", compare_one_column(1_000_000))


if __name__ == "__main__":
    main()
