"""Adapters for each library's public calls: plain Lloyd iterations, and prediction.

All get the same rows, initial centers (except SuperKMeans, which accepts none), iterations and threads, with
subsampling and early stopping off. Faiss and SuperKMeans accept only float32, so their calls convert.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from bench.harness import Timing, time_jobs

OURS, SKLEARN = "gpukmeans", "scikit-learn"


class Fitted(NamedTuple):
    centers: np.ndarray
    predict: Callable[[np.ndarray], Any]


def _fit_estimator(
    estimator: Any, X: np.ndarray, init: np.ndarray, iterations: int, **options: Any
) -> Fitted:
    model = estimator(len(init), init=init, n_init=1, max_iter=iterations, tol=0, **options).fit(X)
    return Fitted(model.cluster_centers_, model.predict)


def fit_gpukmeans(X: np.ndarray, init: np.ndarray, iterations: int, kernels: str = "auto") -> Fitted:
    from gpukmeans import KMeans

    return _fit_estimator(KMeans, X, init, iterations, device="cpu", kernels=kernels, refine=False)


def fit_scikit_learn(X: np.ndarray, init: np.ndarray, iterations: int) -> Fitted:
    from sklearn.cluster import KMeans

    return _fit_estimator(KMeans, X, init, iterations)


def fit_intelex(X: np.ndarray, init: np.ndarray, iterations: int) -> Fitted:
    from sklearnex.cluster import KMeans

    return _fit_estimator(KMeans, X, init, iterations)


_to_float32 = partial(np.ascontiguousarray, dtype=np.float32)


def fit_faiss(X: np.ndarray, init: np.ndarray, iterations: int) -> Fitted:
    from faiss import Kmeans

    k, n_features = init.shape
    model = Kmeans(n_features, k, niter=iterations, min_points_per_centroid=1, max_points_per_centroid=len(X))
    model.train(_to_float32(X), init_centroids=_to_float32(init))
    return Fitted(model.centroids, model.assign)


def fit_superkmeans(X: np.ndarray, init: np.ndarray, iterations: int) -> Fitted:
    from superkmeans import SuperKMeans

    model = SuperKMeans(
        *init.shape,
        iters=iterations,
        hierarchical=False,
        sampling_fraction=1,
        max_points_per_cluster=len(X),
        early_termination=False,
    )
    centers = model.train(_to_float32(X))
    return Fitted(centers, lambda rows: model.assign(_to_float32(rows), centers))


type Library = Callable[[np.ndarray, np.ndarray, int], Fitted]

PEERS: dict[str, Library] = {
    name: library
    for name, module, library in [
        (SKLEARN, "sklearn", fit_scikit_learn),
        ("scikit-learn-intelex", "sklearnex", fit_intelex),
        ("Faiss", "faiss", fit_faiss),
        ("SuperKMeans", "superkmeans", fit_superkmeans),
    ]
    if find_spec(module)
}


@cache
def warm_up_peers() -> None:
    """Keep imports and thread startup out of the timings."""
    X = np.random.default_rng(0).random((2000, 8), np.float32)
    for library in PEERS.values():
        library(X, X[:8], 2).predict(X)


def time_lloyd(
    X: np.ndarray, init: np.ndarray, iterations: int, peers: Iterable[str] = PEERS, budget: float = 1.0
) -> dict[str, Timing]:
    """Time gpukmeans, already compiled, and the named peers. Each result is a `Fitted`."""
    warm_up_peers()
    fit_gpukmeans(X, init, iterations, kernels="tuned")
    libraries = {OURS: fit_gpukmeans} | {name: PEERS[name] for name in peers}
    jobs = {name: partial(fit, X, init, iterations) for name, fit in libraries.items()}
    return time_jobs(jobs, budget=budget)


def select_fast_peers(timings: Mapping[str, Timing], max_ratio: float = 1.5) -> list[str]:
    """Return the peers within `max_ratio` times the fastest peer's time, fastest first."""
    peers = sorted(timings.keys() - {OURS}, key=lambda name: timings[name].seconds)
    return [name for name in peers if timings[name].seconds <= max_ratio * timings[peers[0]].seconds]


def compute_speedup(timings: Mapping[str, Timing]) -> float:
    """Return the fastest peer's time divided by ours."""
    return timings[select_fast_peers(timings)[0]].seconds / timings[OURS].seconds
