"""Small fits, one-row predict and transform with compiled kernels, against scikit-learn."""

from collections.abc import Iterator
from functools import partial
from timeit import timeit

import numpy as np
import sklearn.cluster
from sklearn.base import clone

from bench.harness import Job, publish_comparison, time_call, time_jobs
from bench.workloads import build_parser, generate_clustered, load_workload
from gpukmeans import KMeans

SHAPES = [(100, 2, 3), (272, 2, 2), (1_000, 10, 8), (3_000, 64, 20), (10_000, 4, 5), (10_000, 32, 50)]


def generate_calls(workloads: list[str], shrink: int) -> Iterator[tuple[str, Job, Job]]:
    for n, n_features, k in SHAPES:
        X = generate_clustered(n, n_features, groups=k)
        theirs = sklearn.cluster.KMeans(k, random_state=0)
        for name, refine in [("default fit", "auto"), ("fit with `refine=False`", False)]:
            ours = KMeans(k, random_state=0, refine=refine, device="cpu")
            clone(ours).set_params(kernels="tuned").fit(X)  # compiles the kernels
            yield f"{name}, {n:,} × {n_features}, k = {k}", partial(ours.fit, X), partial(theirs.fit, X)
    for name in workloads:
        X, init = load_workload(name, shrink)
        ours = KMeans(len(init), init=init, max_iter=1, device="cpu").fit(init)
        theirs = sklearn.cluster.KMeans(len(init), init=init, max_iter=1).fit(init)
        clone(ours).set_params(kernels="tuned").fit(init).transform(X[:100])
        yield f"predict one row of {name}", partial(ours.predict, X[:1]), partial(theirs.predict, X[:1])
        rows = np.ascontiguousarray(X[: 2**24 // len(init)])
        label = f"transform {len(rows):,} rows of {name}"
        yield label, partial(ours.transform, rows), partial(theirs.transform, rows)


def main() -> None:
    arguments = build_parser(__doc__).parse_args()
    rows, ratios = [], {}
    for label, ours, theirs in generate_calls(arguments.workloads, arguments.shrink):
        number = max(1, int(0.03 / max(time_call(job, 2, budget=60).seconds for job in (ours, theirs))))
        repeat = partial(timeit, number=number)
        timings = time_jobs({"ours": partial(repeat, ours), "theirs": partial(repeat, theirs)})
        our_ms, their_ms = (1000 * timing.seconds / number for timing in timings.values())
        ratios[label] = their_ms / our_ms
        rows.append([label, our_ms, their_ms, f"**{ratios[label]:.1f}×**"])
    header = ["call", "gpukmeans, ms", "scikit-learn, ms", "ratio"]
    publish_comparison("small-calls", header, sorted(rows, key=lambda row: row[0][0]), ratios)


if __name__ == "__main__":
    main()
