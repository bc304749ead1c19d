"""Build the estimator from the options, and read centers and labels from any kind of model."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

import gpukmeans
from gpukmeans.cli.files.columns import find_column
from gpukmeans.cli.files.dataset import read_table
from gpukmeans.cli.files.labels import LabeledRows
from gpukmeans.cli.files.table import ReadOptions
from gpukmeans.cli.files.values import ColumnParser, ParsedRows

_CLASS_NAMES = {
    "kmeans": "KMeans",
    "minibatch": "MiniBatchKMeans",
    "soft": "SoftKMeans",
    "gmm": "GaussianMixture",
}
_PROGRESS_BAR_MIN_WORK = 10**9  # rows x columns x clusters


def build_model(args: Namespace, names: list[str], n_rows: int) -> Any:
    centers = _read_initial_centers(args, names) if args.init else None
    k = args.k if centers is None else len(centers)
    if k > n_rows:
        raise ValueError(f"Cannot make {k:,} clusters from {n_rows:,} rows. Choose a smaller -k.")
    show_progress = sys.stderr.isatty() and n_rows * len(names) * k > _PROGRESS_BAR_MIN_WORK
    options = {
        "means_init" if args.model == "gmm" else "init": centers,
        # Equal weights and covariances: those of a k-means fit would not match the --init centers.
        "init_params": "random_from_data" if args.model == "gmm" and centers is not None else None,
        "n_init": args.n_init,
        "max_iter": args.max_iter,
        "tol": args.tol,
        "metric": args.metric,
        "refine": False if args.no_refine else None,
        "max_samples": args.max_samples,
        "beta": args.beta,
        "covariance_type": args.covariance,
        "checkpoint": args.checkpoint,
        "verbose": int(show_progress if args.progress is None else args.progress),
        "random_state": args.seed,
        "device": args.device,
        "n_jobs": args.threads,
    }
    model = getattr(gpukmeans, _CLASS_NAMES[args.model])(k)
    if args.checkpoint and "checkpoint" not in model.get_params():
        raise ValueError(f"--model {args.model} cannot use --checkpoint.")
    return model.set_params(**{name: value for name, value in options.items() if value is not None})


def _read_initial_centers(args: Namespace, names: list[str]) -> np.ndarray:
    table = read_table(args.init, ReadOptions(encoding=args.encoding), expand=True)
    parser = ColumnParser(table)
    try:
        columns = [find_column(table, name, by_position=False) for name in names if table.header]
    except ValueError:
        columns = []
    if not columns:
        has_row_names = table.header is not None and not table.header[0].strip()
        candidates = table.frame.columns[1:] if has_row_names else table.frame.columns
        columns = [name for name in candidates if parser.infer_kind(name) == "numbers"]
    if len(columns) != len(names):
        raise ValueError(f"--init {args.init} has {len(columns)} numeric columns; expected {len(names)}.")
    centers = parser.parse_rows(columns, None, drop_missing=False).X
    if args.k not in (None, len(centers)):
        raise ValueError(f"--init {args.init} has {len(centers)} centers, but -k is {args.k}.")
    return centers


def get_centers(model: Any) -> np.ndarray:
    """Return the centers, in standardized units if the model was fitted with --standardize."""
    return np.asarray(model.means_ if hasattr(model, "means_") else model.cluster_centers_)


def assign_labels(model: Any, blocks: Iterable[ParsedRows]) -> Iterator[LabeledRows]:
    """Yield each block with its labels and distances to centers, in the units of `get_centers`."""
    for rows in blocks:
        X = rows.X
        if not len(X):
            yield LabeledRows(rows, np.empty(0, np.int32), np.empty(0))
            continue
        if hasattr(model, "predict_proba"):
            labels = model.predict(X)
            standardization = getattr(model, "standardization_", None)
            offsets = (standardization.apply(X) if standardization else X) - get_centers(model)[labels]
            distances = np.linalg.norm(offsets, axis=1)
        else:
            labels, distances = (column[:, 0] for column in model.nearest_centers(X, 1))
        yield LabeledRows(rows, labels, distances.astype(np.float64))
