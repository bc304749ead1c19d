"""End-to-end time of the command: whole processes, from an input file to a labels file."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from bench.harness import compute_inertia, format_table, publish, time_call, time_jobs
from gpukmeans.datasets import blobs

FAITHFUL = Path(__file__).parent.parent / "examples" / "faithful.csv"
N_ROWS = 1_000_000
SHAPES = [(2, 5), (8, 10), (20, 20)]  # numeric columns, k
PEER_SCRIPT = """
import sys
import pandas as pd
from sklearn.cluster import KMeans

source, k, target = sys.argv[1:]
frame = pd.read_csv(source)
X = frame.drop(columns=["site_id", "region"]).to_numpy()
model = KMeans(int(k), random_state=0).fit(X)
frame["cluster"] = model.labels_
frame["distance"] = model.transform(X).min(axis=1)
frame.to_csv(target, index=False)
"""


def run_python(*arguments: object, **environment: str) -> None:
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | environment)


run_command = partial(run_python, "-m", "gpukmeans")


def read_inertia(X: np.ndarray, path: Path, k: int) -> float:
    labels = pl.read_csv(path, columns=["cluster"]).to_series().to_numpy()
    return compute_inertia(X, np.array([X[labels == cluster].mean(axis=0) for cluster in range(k)]))


def compare_commands(directory: Path, n_features: int, k: int) -> list[object]:
    X = blobs(N_ROWS, n_features, k, spread=2, random_state=0)[0].round(4)
    source, ours, theirs = (directory / name for name in ("in.csv", "ours.csv", "theirs.csv"))
    names = pl.DataFrame({"site_id": np.arange(N_ROWS), "region": ["north", "south"] * (N_ROWS // 2)})
    names.hstack(pl.DataFrame(X)).write_csv(source)
    jobs = {
        "ours": partial(run_command, "fit", source, "-k", k, "--labels", ours),
        "theirs": partial(run_python, "-c", PEER_SCRIPT, source, k, theirs),
    }
    jobs["ours"]()  # fills the kernel cache
    our_seconds, peer_seconds = (timing.seconds for timing in time_jobs(jobs, repeats=2, budget=3).values())
    quality = read_inertia(X, theirs, k) / read_inertia(X, ours, k)
    ratio = f"{peer_seconds / our_seconds:.1f}×"
    return [n_features, k, source.stat().st_size / 1e6, our_seconds, peer_seconds, ratio, quality]


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        rows = [compare_commands(Path(directory), *shape) for shape in SHAPES]
        first_run = partial(run_command, "fit", FAITHFUL, "-k2", "--standardize", NUMBA_CACHE_DIR=directory)
        startup = [
            ["`gpukmeans --help`", time_call(partial(run_command, "--help")).seconds],
            ["Old Faithful, with an empty kernel cache", time_call(first_run, repeats=1).seconds],
        ]
    header = ["columns", "k", "MB", "gpukmeans", "pandas + scikit-learn", "ratio", "their inertia / ours"]
    publish("command", f"{format_table(header, rows)}\n\n{format_table(['command', 'seconds'], startup)}")


if __name__ == "__main__":
    main()
