"""k-means++ seeding and complete fits, compared with scikit-learn's default fit."""

from functools import partial

import numpy as np
import sklearn.cluster

from bench.harness import Timing, compute_inertia, publish_comparison, time_call
from bench.workloads import build_parser, load_workload
from gpukmeans import KMeans, kmeans_plusplus


def time_scikit_learn(X: np.ndarray, k: int) -> tuple[Timing, Timing]:
    """Time its seeding and its complete fit. The seeding is slow, so it is timed once, inside the fit."""
    seedings = []

    def init(rows: np.ndarray, k: int, random_state: np.random.RandomState) -> np.ndarray:
        seed = partial(sklearn.cluster.kmeans_plusplus, rows, k, random_state=random_state)
        seedings.append(time_call(seed, 1))
        return seedings[0].result[0]

    fit = time_call(lambda: sklearn.cluster.KMeans(k, init=init, n_init=1, random_state=0).fit(X), 1)
    return seedings[0], fit


def main() -> None:
    arguments = build_parser(__doc__).parse_args()
    rows: dict[str, list[list[object]]] = {"seeding": [], "convergence": [], "default-fit": []}
    ratios: dict[str, dict[str, float]] = {section: {} for section in rows}

    def record_result(section: str, name: str, ours: Timing, theirs: Timing, *others: object) -> None:
        ratio = ratios[section][name] = theirs.seconds / ours.seconds
        rows[section].append([name, ours.seconds, theirs.seconds, f"**{ratio:.1f}×**", *others])
        print(section, *rows[section][-1], sep=" | ", flush=True)

    for name in arguments.workloads:
        X, centers = load_workload(name, arguments.shrink)
        k = len(centers)
        their_seeding, their_fit = time_scikit_learn(X, k)
        KMeans(k, random_state=0, device="cpu", kernels="tuned").fit(X[:20_000])  # compile
        seeding = time_call(partial(kmeans_plusplus, X, k, random_state=0, device="cpu"), budget=3)
        quality = compute_inertia(X, seeding.result[0]) / compute_inertia(X, X[their_seeding.result[1]])
        record_result("seeding", name, seeding, their_seeding, f"{quality:.4f}")
        their_inertia = compute_inertia(X, their_fit.result.cluster_centers_)
        for section, refine in [("convergence", False), ("default-fit", "auto")]:
            fit = time_call(partial(KMeans(k, random_state=0, refine=refine, device="cpu").fit, X), budget=5)
            quality = compute_inertia(X, fit.result.cluster_centers_) / their_inertia
            iterations = f"{fit.result.n_iter_} / {their_fit.result.n_iter_}"
            record_result(section, name, fit, their_fit, f"{quality:.4f}", iterations)

    header = ["workload", "gpukmeans", "scikit-learn", "ratio", "our inertia / theirs", "iterations"]
    for section, body in rows.items():
        publish_comparison(section, header[: len(body[0])], body, ratios[section])


if __name__ == "__main__":
    main()
