"""`gpukmeans predict`."""

from argparse import Namespace

from gpukmeans import load
from gpukmeans.cli import report
from gpukmeans.cli.files.columns import format_list
from gpukmeans.cli.files.dataset import read_dataset
from gpukmeans.cli.files.labels import check_sheet_size
from gpukmeans.cli.results import label_rows, write_cluster_plot


def run(args: Namespace) -> None:
    model = load(args.saved_model).set_params(device=args.device, n_jobs=args.threads)
    # `read_dataset` matches columns to these names; the model then gets arrays without names.
    expected = [str(name) for name in vars(model).pop("feature_names_in_", [])]
    dataset = read_dataset(args, expected or None)
    names = dataset.selection.names
    if len(names) != model.n_features_in_:
        listing = f" ({format_list(expected)})" if expected else ""
        raise ValueError(
            f"The model has {model.n_features_in_} columns{listing}, but "
            f"{args.file} gives {len(names)} ({format_list(names)}). Choose them with --columns."
        )
    check_sheet_size(args.labels, *dataset.table_shape)
    sizes, _ = label_rows(args, model, dataset)
    write_cluster_plot(args, model, dataset)
    result = report.summarize_input(dataset) | {"sizes": report.convert_sizes(sizes)}
    report.print_result(args, result, report.format_prediction)
