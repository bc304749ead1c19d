"""Lloyd iterations on dimensions, k and distributions that were not tuned for, against the fastest peer."""

import warnings

import numpy as np

from bench.harness import publish_comparison
from bench.peers import compute_speedup, select_fast_peers, time_lloyd
from bench.workloads import build_parser, generate_clustered

ITERATIONS = 10
KINDS = ["clustered", "uniform", "heavy-tailed", "duplicates"]


def generate_case(kind: str, n: int, n_features: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 rows and k distinct initial centers."""
    rng = np.random.default_rng(0)
    if kind == "uniform":
        X = rng.random((n, n_features))
    elif kind == "heavy-tailed":
        X = rng.standard_normal((n, n_features)) / np.sqrt(rng.chisquare(2, (n, 1)) / 2)  # Student's t
    else:
        X = generate_clustered(n, n_features, groups=max(3, k // 2))
    X = X.astype(np.float32)
    if kind == "duplicates":
        distinct = max(k + k // 2, n // 50)
        X[distinct:] = X[rng.zipf(1.2, n - distinct) % distinct]
    return rng.permutation(X), X[:k]


def main() -> None:
    options = build_parser(__doc__, workloads=False)
    options.add_argument("--widths", nargs="+", type=int, default=[1, 2, 5, 19, 47, 130, 515, 1536])
    options.add_argument("--ks", nargs="+", type=int, default=[2, 7, 61, 509, 4096])
    options.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="used round-robin")
    arguments = options.parse_args()
    warnings.simplefilter("ignore")
    rows, ratios = [], {}
    for i, n_features in enumerate(arguments.widths):
        rows.append([n_features])
        for j, k in enumerate(arguments.ks):
            kind = arguments.kinds[(i + j) % len(arguments.kinds)]
            # An odd number of rows that gives most cells about the same work.
            max_rows = min(10**9 // (k * (n_features + 10)), 10**7 // n_features, 400_000)
            n = max(3 * k, max_rows // arguments.shrink) | 1
            timings = time_lloyd(*generate_case(kind, n, n_features, k), ITERATIONS, budget=0.15)
            name = f"{n:,} × {n_features:,}, k = {k:,}, {kind}, against {select_fast_peers(timings)[0]}"
            ratios[name] = compute_speedup(timings)
            rows[-1].append(f"{ratios[name]:.1f}× {kind[0]}")
            print(f"{ratios[name]:.1f}× {name}", flush=True)
    header = ["features", *(f"k = {k:,}" for k in arguments.ks)]
    publish_comparison("sweep", header, rows, ratios)


if __name__ == "__main__":
    main()
