"""GaussianMixture against scikit-learn's: EM from the same initialization, predictions, and default fits."""

import warnings
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import sklearn.mixture
from sklearn.exceptions import ConvergenceWarning

from bench.harness import Job, format_speedups, format_table, publish, time_jobs
from bench.workloads import build_parser
from gpukmeans import GaussianMixture

ITERATIONS = 10
FEATURE_COUNTS, KS = (2, 8, 32, 128), (3, 16, 64)
METHODS = ("predict", "predict_proba", "score_samples")
DEFAULT_FITS = [(272, 2, 2), (1_000, 4, 3), (3_000, 10, 5), (100_000, 3, 8), (20_000, 16, 10)]


def generate_rows(n: int, n_features: int, k: int, dtype: str) -> np.ndarray:
    """Generate Gaussians with random covariances and means about five standard deviations apart."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, n_features))
    for rows in np.array_split(X, k):
        mixing = rng.normal(0, 0.5 / n_features**0.5, (n_features, n_features))
        rows += rows @ mixing + rng.normal(0, 4 / n_features**0.5, n_features)
    return rng.permutation(X).astype(dtype)


def make_init(X: np.ndarray, k: int, kind: str) -> dict[str, Any]:
    """Return equal weights, the first k rows as means, and isotropic covariances with the variance of X."""
    shape = np.eye(X.shape[1], dtype=X.dtype) if kind == "full" else np.ones_like(X[0])
    return {
        "weights_init": np.full(k, 1 / k, X.dtype),
        "means_init": X[:k],
        "precisions_init": np.stack([shape / X.var()] * k),
    }


def compute_likelihood(model: Any, X: np.ndarray) -> float:
    """The mean log-likelihood of a model's parameters, by scikit-learn in float64."""
    reference = sklearn.mixture.GaussianMixture(covariance_type=model.covariance_type)
    for name in ("weights_", "means_", "precisions_cholesky_"):
        setattr(reference, name, getattr(model, name).astype(np.float64))
    return reference.score(X.astype(np.float64))


def time_pair(ours: Job, theirs: Job, repeats: int = 3) -> tuple[float, float]:
    timings = time_jobs({"ours": ours, "theirs": theirs}, repeats, budget=0.15)
    return timings["ours"].seconds, timings["theirs"].seconds


def fit_both(X: np.ndarray, repeats: int = 3, **options: Any) -> tuple[Any, Any, list[Any]]:
    """Return both fitted models, and their times, ratio and log-likelihoods."""
    ours, theirs = GaussianMixture(**options, device="cpu"), sklearn.mixture.GaussianMixture(**options)
    ours.fit(X)  # compiles
    times = time_pair(partial(ours.fit, X), partial(theirs.fit, X), repeats)
    likelihoods = [f"{compute_likelihood(model, X):.5f}" for model in (ours, theirs)]
    return ours, theirs, [*times, times[1] / times[0], *likelihoods]


def format_fits(key_columns: list[str], rows: list[list[Any]]) -> str:
    header = [*key_columns, "gpukmeans", "scikit-learn", "ratio", "our log-likelihood", "theirs"]
    return format_table(header, ([*row[:-3], f"**{row[-3]:.1f}×**", *row[-2:]] for row in rows))


def compare_em(dtype: str, shrink: int) -> None:
    rows, ratios = [], {name: {} for name in ("fit", *METHODS)}
    for kind, n_features, k in product(("full", "diag"), FEATURE_COUNTS, KS):
        # Enough rows for a full covariance, and few enough to keep scikit-learn to a second or so.
        cost = 2 * k * (n_features + 8) if kind == "full" else 8 * k + 2 * n_features
        n = max(round(8e6 / cost / shrink, -3), 1.5 * k * n_features)
        X, label = generate_rows(int(n), n_features, k, dtype), f"{kind}, {n_features} features, k = {k}"
        iterations = ITERATIONS // 2 if (kind, n_features) == ("full", 128) else ITERATIONS
        options = {"covariance_type": kind, "max_iter": iterations, "tol": 0, "reg_covar": 1e-3}
        ours, theirs, cells = fit_both(X, n_components=k, **options, **make_init(X, k, kind))
        rows.append([kind, f"{len(X):,} × {n_features}", k, *cells])
        ratios["fit"][label] = cells[2]
        for name in METHODS:
            times = time_pair(partial(getattr(ours, name), X), partial(getattr(theirs, name), X), repeats=2)
            ratios[name][label] = times[1] / times[0]
    lines = "\n".join(f"- `{name}`: {format_speedups(values)}" for name, values in ratios.items())
    publish(f"mixture-{dtype}", f"{format_fits(['covariance', 'rows × features', 'k'], rows)}\n\n{lines}")


def compare_default_fits() -> None:
    GaussianMixture(3, kernels="tuned").fit(generate_rows(1000, 4, 3, "float64"))  # compiles the kernels
    rows = []
    for n, n_features, k in DEFAULT_FITS:
        X = generate_rows(n, n_features, k, "float64")
        cells = fit_both(X, repeats=5, n_components=k, random_state=0)[2]
        rows.append([f"{n:,} × {n_features}", k, *cells])
    publish("mixture-default", format_fits(["rows × features", "k"], rows))


def main() -> None:
    options = build_parser(__doc__, workloads=False)
    options.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    arguments = options.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    compare_em(arguments.dtype, arguments.shrink)
    if arguments.dtype == "float64":
        compare_default_fits()


if __name__ == "__main__":
    main()
