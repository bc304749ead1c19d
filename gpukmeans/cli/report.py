"""Print a result as text tables or as JSON."""

import json
import sys
import unicodedata
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpukmeans.cli.files.columns import format_excluded, format_list
from gpukmeans.cli.files.dataset import Dataset

type Result = dict[str, Any]

_MAX_COLUMNS = 12
_MAX_CLUSTERS = 100
_MODEL_TITLES = {
    "kmeans": "k-means",
    "minibatch": "Mini-batch k-means",
    "soft": "Soft k-means",
    "gmm": "Gaussian mixture",
}


def print_result(args: Namespace, result: Result, format_lines: Callable[[Result], Iterator[str]]) -> None:
    stream = sys.stderr if getattr(args, "labels", None) == "-" else sys.stdout
    if args.json:
        text = json.dumps(result, default=lambda array: array.tolist())
    else:
        text = "\n".join([*_format_input(result), "", *format_lines(result)])
    encoding = stream.encoding or "utf-8"  # a StringIO has none
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def summarize_input(dataset: Dataset) -> Result:
    return {
        "n_rows": dataset.X.shape[0],
        "n_dropped": dataset.n_dropped,
        "n_skipped": dataset.table_shape[0] - dataset.X.shape[0] - dataset.n_dropped,
        "columns": dataset.selection.names,
        "left_out": dataset.selection.excluded,
        "weight_column": dataset.selection.weights,
    }


def convert_sizes(sizes: Any) -> np.ndarray:
    """Return `sizes` as int64 if all are integers; weights or responsibilities can make them fractional."""
    sizes = np.asarray(sizes)
    return sizes.astype(np.int64) if (sizes % 1 == 0).all() and sizes.max() < 2**53 else sizes


def _format_input(result: Result) -> Iterator[str]:
    yield f"Rows: {result['n_rows']:,}"
    if result["n_dropped"]:
        yield f"Rows dropped for missing values: {result['n_dropped']:,}"
    if result["n_skipped"]:
        yield f"Blank, footnote or summary rows skipped: {result['n_skipped']:,}"
    yield f"Columns used: {format_list(result['columns'])}"
    if result["left_out"]:
        yield f"Columns excluded: {format_excluded(result['left_out'])}"
    if result["weight_column"]:
        yield f"Weights: {result['weight_column']}"


def format_fit(result: Result) -> Iterator[str]:
    names, standardized = result["columns"], result["centers_standardized"]
    for state in result.get("trace", []):
        sizes = "/".join(map(_format_number, state["sizes"]))
        name, sign = ("log-likelihood", -1) if result["model"] == "gmm" else ("inertia", 1)
        value = _format_number(sign * state["inertia"])
        yield f"Iteration {state['iteration']}: sizes {sizes}, {name} {value}"
        key = "centers" if standardized is None else "centers_standardized"
        yield from _format_clusters({}, names, state[key])
        yield ""

    is_euclidean = result["metric"] == "euclidean"
    model = _MODEL_TITLES[result["model"]] + ("" if is_euclidean else f" ({result['metric']})")
    yield f"{model}, k = {len(result['sizes'])}, iterations: {result['n_iter']}"
    columns = {"size": result["sizes"], "withinss" if is_euclidean else "within": result["withinss"]}
    if "weights" in result:
        columns["weight"] = result["weights"]
    yield from _format_clusters(columns, names, result["centers"])
    if standardized is not None:
        yield "\nStandardized centers"
        yield from _format_clusters({}, names, standardized)
    yield ""
    cost_name = "squares" if is_euclidean else "distances"
    yield f"Within-cluster sum of {cost_name}: {_format_number(result['inertia'])}"
    yield f"Between / total: {result['betweenss'] / (result['totss'] or 1):.1%}"
    if "beta" in result:
        yield f"Beta: {_format_number(result['beta'])}"
    if "log_likelihood" in result:
        yield f"Log-likelihood: {_format_number(result['log_likelihood'])}"
    yield f"Backend: {result['backend']}"


def format_prediction(result: Result) -> Iterator[str]:
    yield from _format_clusters({"size": result["sizes"]}, [], np.empty((len(result["sizes"]), 0)))


def format_k_scores(result: Result) -> Iterator[str]:
    scores = [(key, result[key]) for key in ("inertia", "silhouette")]
    yield from _format_table([("k", result["ks"]), *scores])
    yield f"\nBest k: {result['best_k']}"
    if result["sample_size"]:
        yield f"Silhouettes are from a sample of {result['sample_size']:,} rows."


def _format_clusters(columns: dict[str, Any], names: list[str], centers: np.ndarray) -> Iterator[str]:
    coordinates = zip(names[:_MAX_COLUMNS], centers.T, strict=False)
    shown = [("cluster", range(len(centers))), *columns.items(), *coordinates]
    yield from _format_table([(name, values[:_MAX_CLUSTERS]) for name, values in shown])
    if len(names) > _MAX_COLUMNS or len(centers) > _MAX_CLUSTERS:
        yield f"(truncated: --json has all {len(centers):,} clusters and {len(names):,} columns)"


def _format_table(columns: Sequence[tuple[str, Any]]) -> Iterator[str]:
    cells = [[" ".join(name.split()), *_format_column(values)] for name, values in columns]
    widths = [max(map(_measure_width, column)) for column in cells]
    for row in zip(*cells, strict=True):
        pairs = zip(row, widths, strict=True)
        yield "  ".join(" " * (width - _measure_width(cell)) + cell for cell, width in pairs)


def _format_column(values: Any) -> list[str]:
    """Format as R does: all values get the largest number of decimals that any needs, if under 10."""
    texts = [_format_number(value) for value in values]
    decimals = max(len(text.partition(".")[2]) for text in texts)
    if not 0 < decimals < 10 or any("e" in text for text in texts):
        return texts
    return ["-" if value is None else f"{value:.{decimals}f}" for value in values]


def _measure_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)


def _format_number(value: Any) -> str:
    """Format with 7 significant digits, as R does; from 1e7 to 1e15, print all integer digits."""
    if isinstance(value, int | np.integer):
        return str(value)
    return "-" if value is None else f"{value:.0f}" if 1e7 <= abs(value) < 1e15 else f"{value:.7g}"
