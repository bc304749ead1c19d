"""`gpukmeans choose-k`."""

import math
from argparse import Namespace

from gpukmeans.cli import report
from gpukmeans.cli.files.dataset import read_dataset
from gpukmeans.cli.outputs import save_figure


def run(args: Namespace) -> None:
    dataset = read_dataset(args)
    from gpukmeans import choose_k

    X = dataset.standardize()[0] if args.standardize else dataset.X
    ks = args.ks or range(2, max(3, min(11, X.shape[0])))
    scores = choose_k(X, ks, random_state=args.seed, device=args.device, n_jobs=args.threads)
    if args.plot:
        from gpukmeans import plot

        save_figure(plot.choose_k(scores), args.plot)
    result = {key: getattr(scores, key) for key in ("ks", "inertia", "silhouette", "best_k", "sample_size")}
    result["silhouette"] = [None if math.isnan(score) else score for score in scores.silhouette]
    report.print_result(args, report.summarize_input(dataset) | result, report.format_k_scores)
