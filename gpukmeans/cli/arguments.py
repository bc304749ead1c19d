"""Command-line options and their validation."""

import codecs
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from gpukmeans import __version__

# Options that only some models take.
MODEL_OPTIONS = {
    "metric": ("kmeans",),
    "no_refine": ("kmeans",),
    "max_samples": ("kmeans",),
    "beta": ("soft",),
    "covariance": ("gmm",),
}
_MAX_K_COUNT = 1000


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"gpukmeans: error: {message} (see {self.prog} --help)\n")


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    parser = _Parser(
        prog="gpukmeans",
        description="Cluster the rows of a table with k-means and its family.",
        epilog="example: gpukmeans fit data.csv -k 3 --standardize --labels labeled.csv --plot clusters.png",
    )
    parser.add_argument("--version", action="version", version=f"gpukmeans {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    _add_fit_options(fit := add_command("fit", "cluster a file's rows"))
    _add_predict_options(add_command("predict", "label a file's rows with a saved model"))
    _add_choose_k_options(add_command("choose-k", "compare numbers of clusters by inertia and silhouette"))
    _add_quantize_options(add_command("quantize", "reduce an image to k colors"))
    add_command("info", "list the backends, and why any is unavailable")
    args = parser.parse_args(argv)
    if args.command == "fit":
        if args.k is None and args.init is None:
            fit.error("-k is required, unless --init gives the centers")
        for name, models in MODEL_OPTIONS.items():
            if getattr(args, name) not in (None, False) and args.model not in models:
                fit.error(f"--{name.replace('_', '-')} needs --model {' or '.join(models)}")
    return args


def _add_fit_options(parser: ArgumentParser) -> None:
    parser.add_argument("-k", type=_parse_int, help="the number of clusters")
    _add_input_options(parser, is_fit=True)
    add: Callable[..., object] = parser.add_argument_group("model").add_argument
    add("--model", choices=["kmeans", "soft", "gmm", "minibatch"], default="kmeans", help="default: kmeans")
    add("--metric", choices=["euclidean", "cosine", "manhattan"], help="for kmeans; default: euclidean")
    add("--beta", type=float, help="for soft: the inverse temperature; default: from the variance")
    add("--covariance", choices=["full", "tied", "diag", "spherical"], help="for gmm; default: full")
    add("--init", metavar="FILE", help="initial centers, one per row; standardized if --standardize is set")
    add("--n-init", type=_parse_int, metavar="N", help="keep the best of N initializations")
    add("--max-iter", type=_parse_int, metavar="N", help="stop after N iterations")
    add("--tol", type=float, help="the convergence tolerance")
    add("--no-refine", action="store_true", help="for kmeans: stop at the first local optimum")
    add("--max-samples", type=_parse_int, metavar="N", help="for kmeans: train on N rows, then label all")
    add = _add_execution_options(parser)
    add("--scheduler", metavar="ADDRESS", help="fit on this Dask cluster")
    add("--scratch", metavar="DIR", help="decode streamed rows once, into a temporary file here")
    add("--checkpoint", metavar="PATH", help="save progress here, and resume from it")
    add("--progress", action=BooleanOptionalAction, help="show progress; default: large fits on a terminal")
    add = _add_output_options(parser)
    add("--save", metavar="PATH", help="save the model, for predict")
    add("--trace", action="store_true", help="print the centers and sizes at each iteration")
    add("--convergence", metavar="OUT.png", help="plot the inertia or likelihood at each iteration")
    add("--animate", metavar="OUT.gif", help="animate the assignment and update steps")


def _add_predict_options(parser: ArgumentParser) -> None:
    parser.add_argument("saved_model", metavar="MODEL", help="a file from fit --save")
    _add_input_options(parser, is_fit=False)
    _add_execution_options(parser, has_seed=False)
    _add_output_options(parser)


def _add_choose_k_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-k", "--ks", type=_parse_ks, metavar="RANGE", help="such as 2-20 or 4,8,16; default: 2-10")
    add("--plot", metavar="OUT.png", help="plot inertia and silhouette against k")
    add("--json", action="store_true", help="print the result as JSON")
    _add_input_options(parser, is_fit=True, has_weights=False)
    _add_execution_options(parser)


def _add_quantize_options(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="IMAGE")
    parser.add_argument("-k", type=_parse_int, default=16, help="the number of colors; default: 16")
    parser.add_argument("-o", "--output", required=True, metavar="OUT.png", help=".png, .webp or .tif")
    _add_execution_options(parser)


def _add_input_options(parser: ArgumentParser, is_fit: bool, has_weights: bool = True) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="a text table (gzipped, or - for standard input), .xlsx, .parquet, .npy or a shard directory",
    )
    parser.set_defaults(weights=None)
    add = parser.add_argument_group("columns and rows").add_argument
    add("--columns", metavar="A,B", help="use these columns, by name or by position from 1")
    add("--missing", choices=["error", "drop"], default="error", help="for missing values; default: error")
    if is_fit:
        add("--standardize", action="store_true", help="scale each column to mean 0 and standard deviation 1")
    if is_fit and has_weights:
        add("--weights", metavar="COLUMN", help="weight each row by this column")
    add = parser.add_argument_group("file format (detected by default)").add_argument
    add("--sep", type=_parse_separator, metavar="CHAR", help="the separator: a character, tab or space")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    add("--header", action=BooleanOptionalAction, help="whether the first row names the columns")
    add("--skip-rows", type=partial(_parse_int, minimum=0), default=0, metavar="N", help="skip N lines")
    add("--sheet", metavar="NAME", help="the sheet of a workbook")
    add("--encoding", type=_parse_encoding, metavar="NAME", help="such as cp1252 or utf-16; default: utf-8")


def _add_execution_options(parser: ArgumentParser, has_seed: bool = True) -> Callable[..., object]:
    add = parser.add_argument_group("execution").add_argument
    if has_seed:
        add("--seed", type=partial(_parse_int, minimum=0), default=0, help="random seed; default: 0")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N; default: auto")
    add("--threads", type=_parse_int, metavar="N", help="CPU threads for the fit; default: all")
    return add


def _add_output_options(parser: ArgumentParser) -> Callable[..., object]:
    add = parser.add_argument_group("output").add_argument
    add(
        "--labels",
        metavar="OUT",
        help="write each row with its cluster and distance: .csv, .tsv, .gz, .parquet, .xlsx, "
        "- for standard output, or .npy for only the labels",
    )
    add("--plot", metavar="OUT.png", help="plot the clusters")
    add("--json", action="store_true", help="print the result as JSON")
    return add


def _parse_int(text: str, minimum: int = 1) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise ArgumentTypeError(f"{text!r} is not an integer of at least {minimum}")
    return int(text)


def _parse_ks(text: str) -> list[int]:
    ks: set[int] = set()
    for item in text.split(","):
        low, _, high = item.strip().partition("-")
        first = _parse_int(low)
        ks.update(range(first, _parse_int(high or low, first) + 1)[: _MAX_K_COUNT + 1])
    if len(ks) > _MAX_K_COUNT:
        raise ArgumentTypeError(f"the limit is {_MAX_K_COUNT} values of k")
    return sorted(ks)


def _parse_separator(text: str) -> str:
    separator = {"tab": "\t", "\\t": "\t", "space": " ", "whitespace": " "}.get(text, text)
    if len(separator.encode()) != 1:
        raise ArgumentTypeError(f"{text!r} is not one character, tab or space")
    return separator


def _parse_encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ArgumentTypeError(f"{name!r} is not an encoding") from None
