"""Steps shared by `fit` and `predict`: labels, per-cluster totals and the cluster plot."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpukmeans.cli.files.dataset import Dataset
from gpukmeans.cli.files.labels import LabeledRows, is_labels_only, write_labels
from gpukmeans.cli.models import assign_labels, get_centers
from gpukmeans.cli.outputs import save_figure


def label_rows(args: Namespace, model: Any, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Label all rows in one pass and write --labels. Return each cluster's size and sum of squares."""
    k = len(get_centers(model))
    totals = np.zeros((2, k))

    def accumulate_totals() -> Iterator[LabeledRows]:
        all_columns = bool(args.labels) and not is_labels_only(args.labels)
        for block in assign_labels(model, dataset.iter_blocks(all_columns)):
            weights = 1 if block.rows.weights is None else block.rows.weights
            totals[0] += np.bincount(block.labels, block.rows.weights, k)
            totals[1] += np.bincount(block.labels, weights * block.distances**2, k)
            yield block

    if args.labels:
        write_labels(args.labels, accumulate_totals())
    else:
        for _ in accumulate_totals():
            pass
    return totals[0], totals[1]


def write_cluster_plot(args: Namespace, model: Any, dataset: Dataset) -> None:
    if args.plot:
        from gpukmeans import plot

        save_figure(plot.clusters(model, dataset.X, names=dataset.selection.names), args.plot)
