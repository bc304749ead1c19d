"""`gpukmeans fit`."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpukmeans.atomic import atomic_path
from gpukmeans.cli import report
from gpukmeans.cli.files.dataset import Dataset, read_dataset
from gpukmeans.cli.files.labels import check_sheet_size, is_labels_only
from gpukmeans.cli.files.streamed import StreamedRows
from gpukmeans.cli.models import build_model, get_centers
from gpukmeans.cli.outputs import save_figure
from gpukmeans.cli.results import label_rows, write_cluster_plot


def run(args: Namespace) -> None:
    dataset = read_dataset(args)
    check_sheet_size(args.labels, *dataset.table_shape)
    names = dataset.selection.names
    model = build_model(args, names, dataset.X.shape[0])
    X, standardization = dataset.standardize() if args.standardize else (dataset.X, None)
    if args.scratch and isinstance(X, StreamedRows) and not args.scheduler:
        X = X.copy_to(args.scratch)
    with _distribute_rows(X, args.scheduler) as X:
        if args.trace or args.animate:
            states = list(model.iter_fit(X, sample_weight=dataset.weights))
        else:
            states, model = [], model.fit(X, sample_weight=dataset.weights)
        total_inertia = getattr(model, "total_inertia_", None)
        total_inertia = total_inertia or _compute_total_inertia(args, X, dataset.weights)
        if args.model == "gmm":
            mean_log_likelihood = model.score(X, sample_weight=dataset.weights)
    model.standardization_ = standardization

    if args.save:
        _save_model(model, dataset, args.save)
    is_hard = hasattr(model, "cluster_inertia_") and not hasattr(model, "predict_proba")
    has_every_label = is_hard and not args.scheduler and len(model.labels_) == dataset.table_shape[0]
    if has_every_label and is_labels_only(args.labels):
        with atomic_path(args.labels) as temporary, temporary.open("wb") as file:
            np.save(file, model.labels_)
    elif args.labels or not is_hard:
        sizes, cluster_inertia = label_rows(args, model, dataset)
    if is_hard:
        sizes, cluster_inertia = model.cluster_sizes_, model.cluster_inertia_
    _write_plots(args, model, dataset, states)

    def report_centers(centers: np.ndarray) -> dict[str, Any]:
        if standardization is None:
            return {"centers": centers, "centers_standardized": None}
        return {"centers": standardization.invert(centers), "centers_standardized": centers}

    result: report.Result = report.summarize_input(dataset)
    result |= {
        "model": args.model,
        "metric": args.metric or "euclidean",
        "sizes": report.convert_sizes(sizes),
        **report_centers(get_centers(model)),
        "withinss": cluster_inertia,
        "inertia": model.inertia_ if is_hard else cluster_inertia.sum(),
        "totss": total_inertia,
        "n_iter": model.n_iter_,
        "backend": model.backend_,
    }
    result["betweenss"] = max(0, total_inertia - result["inertia"])
    if args.model == "soft":
        result["beta"] = model.beta_
    if args.model == "gmm":
        result |= {
            "weights": model.weights_,
            "covariances": model.covariances_,
            "converged": model.converged_,
            "log_likelihood": mean_log_likelihood * sizes.sum(),
        }
    if args.trace:
        result["trace"] = [
            {"iteration": state.iteration, "sizes": report.convert_sizes(state.sizes)}
            | {"inertia": state.inertia, **report_centers(np.asarray(state.centers))}
            for state in states
        ]
    report.print_result(args, result, report.format_fit)


@contextmanager
def _distribute_rows(X: Any, scheduler: str | None) -> Iterator[Any]:
    """Yield X as a Dask array on the cluster at `scheduler`, or unchanged if `scheduler` is None."""
    if not scheduler:
        yield X
        return
    try:
        import dask.array as da
        from dask.distributed import Client
    except ImportError:
        raise ImportError("--scheduler needs Dask: pip install 'gpukmeans[dask]'") from None
    with Client(scheduler):
        chunks = getattr(X, "chunks", ("auto", -1))
        yield da.from_array(X, chunks, name=False, asarray=False, meta=np.empty((0, 0), X.dtype))


def _compute_total_inertia(args: Namespace, X: Any, weights: np.ndarray | None) -> float:
    """Return the inertia of a single cluster under --metric: R's totss."""
    from gpukmeans import KMeans

    options = {"metric": args.metric or "euclidean", "device": args.device, "n_jobs": args.threads}
    if args.metric == "manhattan":  # a median needs its rows in memory
        options |= {"max_samples": args.max_samples, "random_state": args.seed}
    one_cluster = KMeans(1, init=np.ones((1, X.shape[1])), max_iter=1, **options)
    one_cluster.fit(X, sample_weight=weights)
    return one_cluster.total_inertia_ or one_cluster.inertia_


def _save_model(model: Any, dataset: Dataset, path: str) -> None:
    if dataset.has_header:
        model.feature_names_in_ = np.array(dataset.selection.names, dtype=object)
    model.save(path)
    vars(model).pop("feature_names_in_", None)  # later calls pass arrays without column names


def _write_plots(args: Namespace, model: Any, dataset: Dataset, states: list[Any]) -> None:
    write_cluster_plot(args, model, dataset)
    if args.convergence or args.animate:
        from gpukmeans import plot

        if args.convergence:
            save_figure(plot.convergence(model), args.convergence)
        if args.animate:
            plot.animate(model, dataset.X, args.animate, names=dataset.selection.names, states=states)
