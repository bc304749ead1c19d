"""Cosine and Manhattan against Euclidean k-means; mini-batches and sparse input against scikit-learn."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
import sklearn.cluster
from scipy import sparse
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import OneHotEncoder, normalize

from bench.harness import compute_inertia, format_table, publish, publish_comparison, time_call, time_jobs
from bench.workloads import build_parser, load_workload
from gpukmeans import KMeans, MiniBatchKMeans

ITERATIONS = 20
BATCH_SIZE, MAX_BATCHED_ROWS = 1024, 200_000
VOCABULARY_SIZE = 100_000
# name: (documents, words in each, k, type)
TEXTS = {
    "articles": (20_000, 200, 20, np.float64),
    "abstracts": (15_000, 80, 100, np.float32),
    "titles": (100_000, 10, 50, np.float64),
}


def generate_tfidf(n: int, word_count: int, dtype: Any, topic_count: int = 64) -> sparse.csr_matrix:
    """Generate documents of Zipf-distributed words: half ranked globally, and half by topic."""
    rng = np.random.default_rng(0)
    ranks = (VOCABULARY_SIZE ** rng.uniform(size=(n, word_count))).astype(np.int64)
    shifts = rng.integers(VOCABULARY_SIZE, size=topic_count)[rng.integers(topic_count, size=(n, 1))]
    columns = (ranks + shifts * (rng.uniform(size=ranks.shape) < 0.5)) % VOCABULARY_SIZE
    rows = np.arange(n).repeat(word_count)
    counts = sparse.csr_matrix((np.ones(rows.size, dtype), (rows, columns.ravel())), (n, VOCABULARY_SIZE))
    X = TfidfTransformer().fit_transform(counts)
    # As TfidfVectorizer does, renumber the columns and leave the indices unsorted.
    indices = rng.permutation(VOCABULARY_SIZE).astype(np.int32)[X.indices]
    return sparse.csr_matrix((X.data, indices, X.indptr), X.shape)


def compute_objective(X: Any, centers: np.ndarray) -> float:
    if not sparse.issparse(X):
        return compute_inertia(X, centers)
    X, centers = X.astype(np.float64), centers.astype(np.float64)
    return float(X.data @ X.data + ((centers**2).sum(axis=1) - 2 * (X @ centers.T)).min(axis=1).sum())


def generate_one_hot(n: int, columns: int = 8, values: int = 10) -> sparse.csr_matrix:
    return OneHotEncoder().fit_transform(np.random.default_rng(0).integers(values, size=(n, columns)))


def compare_metrics(name: str, X: np.ndarray, centers: np.ndarray) -> list[object]:
    def prepare_fit(metric: str, rows: np.ndarray, init: np.ndarray) -> Callable[[], KMeans]:
        model = KMeans(len(init), init=init, max_iter=2, tol=0, metric=metric, device="cpu")
        model.fit(rows)  # compiles
        return partial(model.set_params(max_iter=ITERATIONS).fit, rows)

    centers = centers + (~centers.any(axis=1, keepdims=True))  # cosine cannot start from a zero center
    jobs = {metric: prepare_fit(metric, X, centers) for metric in ("euclidean", "cosine", "manhattan")}
    jobs["scaled"] = prepare_fit("euclidean", normalize(X), normalize(centers))
    euclidean, cosine, manhattan, scaled = (
        timing.seconds / timing.result.n_iter_ * ITERATIONS for timing in time_jobs(jobs, budget=0.7).values()
    )
    return [name, euclidean, cosine, f"**{cosine / euclidean:.2f}**", f"{cosine / scaled:.2f}", manhattan]


class Comparison:
    """A table that compares gpukmeans calls with scikit-learn's."""

    def __init__(self, section: str) -> None:
        self.section = section
        self.rows: list[list[object]] = []
        self.ratios: dict[str, float] = {}

    def add(self, name: str, X: Any, ours: Any, theirs: Any, call: Callable[[Any], Any]) -> None:
        call(ours)  # compiles
        our_seconds = time_call(partial(call, ours), 2).seconds
        peer_seconds = time_call(partial(call, theirs)).seconds
        quality = compute_objective(X, ours.cluster_centers_) / compute_objective(X, theirs.cluster_centers_)
        ratio = self.ratios[name] = peer_seconds / our_seconds
        self.rows.append([name, our_seconds, peer_seconds, f"**{ratio:.1f}×**", f"{quality:.4f}"])
        print(*self.rows[-1], sep=" | ", flush=True)

    def publish(self) -> None:
        header = ["workload", "gpukmeans", "scikit-learn", "ratio", "our inertia / theirs"]
        publish_comparison(self.section, header, self.rows, self.ratios)


def build_models(estimator_class: type, k: int, **options: Any) -> tuple[Any, Any]:
    peer = getattr(sklearn.cluster, estimator_class.__name__)
    return estimator_class(k, random_state=0, device="cpu", **options), peer(k, random_state=0, **options)


def fit_batches(X: np.ndarray, model: Any) -> None:
    """Call `partial_fit` on a clone of `model` with 50 batches, and copy its centers back."""
    fresh = clone(model)
    for start in range(0, min(len(X), 50 * BATCH_SIZE), BATCH_SIZE):
        fresh.partial_fit(X[start : start + BATCH_SIZE])
    model.cluster_centers_ = fresh.cluster_centers_


def main() -> None:
    options = build_parser(__doc__)
    options.set_defaults(workloads=["photo", "table", "patch64", "minilm"])
    arguments, by_metric = options.parse_args(), []
    batches, sparse_rows = Comparison("mini-batch"), Comparison("sparse")
    for name in arguments.workloads:
        X, init = load_workload(name, arguments.shrink)
        by_metric.append(compare_metrics(name, X, init))
        print(*by_metric[-1], sep=" | ", flush=True)
        X = np.ascontiguousarray(X[:: -(-len(X) // MAX_BATCHED_ROWS)])
        batches.add(name, X, *build_models(MiniBatchKMeans, len(init)), methodcaller("fit", X))
        models = build_models(MiniBatchKMeans, len(init))
        batches.add(f"{name}, partial_fit", X, *models, partial(fit_batches, X))
    shrink = arguments.shrink
    texts = [(key, generate_tfidf(n // shrink, size, dtype), k) for key, (n, size, k, dtype) in TEXTS.items()]
    for name, X, k in [*texts, ("categories", generate_one_hot(300_000 // shrink), 10)]:
        batches.add(name, X, *build_models(MiniBatchKMeans, k), methodcaller("fit", X))
        ours, theirs = build_models(KMeans, k, max_iter=ITERATIONS // 2)
        sparse_rows.add(f"{name}, fit", X, ours, theirs, methodcaller("fit", X))
        sparse_rows.add(f"{name}, predict", X, ours, theirs, methodcaller("predict", X))
    header = ["workload", "Euclidean", "cosine", "cosine / Euclidean", "cosine / scaled", "Manhattan"]
    publish("metrics", format_table(header, by_metric))
    batches.publish()
    sparse_rows.publish()


if __name__ == "__main__":
    main()
