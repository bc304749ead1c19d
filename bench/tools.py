"""kmeans_batched, nearest_centers and silhouette_score against Faiss and scikit-learn."""

from collections.abc import Iterator
from functools import partial

import faiss
import numpy as np
import sklearn.cluster
import sklearn.metrics

from bench.harness import Job, Timing, compute_inertia, format_table, publish, time_jobs
from bench.workloads import build_parser, generate_clustered, load_rows, load_workload
from gpukmeans import KMeans, kmeans_batched, silhouette_score

type TableRow = list[object]

PQ_ITERATIONS = 25  # Faiss's default
PQ_CASES = [("minilm", 48, 8), ("minilm", 24, 8), ("minilm", 96, 4), ("patch64", 16, 8)]


def compare_jobs(ours: Job, theirs: Job) -> tuple[Timing, Timing, TableRow]:
    ours()
    our, their = time_jobs({"ours": ours, "theirs": theirs}).values()
    return our, their, [our.seconds, their.seconds, f"**{their.seconds / our.seconds:.1f}×**"]


def train_gpukmeans(X: np.ndarray, n_subvectors: int, bits: int) -> np.ndarray:
    batch = X.reshape(len(X), n_subvectors, -1).swapaxes(0, 1)
    options = {"max_iter": PQ_ITERATIONS, "tol": 0, "random_state": 0, "device": "cpu"}
    return kmeans_batched(batch, 2**bits, "random", **options).centers


def train_faiss(X: np.ndarray, n_subvectors: int, bits: int) -> np.ndarray:
    quantizer = faiss.ProductQuantizer(X.shape[1], n_subvectors, bits)
    quantizer.cp.niter, quantizer.cp.min_points_per_centroid = PQ_ITERATIONS, 1
    quantizer.cp.max_points_per_centroid = len(X)
    quantizer.train(X)
    return faiss.vector_to_array(quantizer.centroids).reshape(n_subvectors, 2**bits, -1)


def compare_quantizers(shrink: int) -> Iterator[TableRow]:
    for name, n_subvectors, bits in PQ_CASES:
        X = np.ascontiguousarray(load_rows(name)[:65_536:shrink])
        jobs = (partial(train, X, n_subvectors, bits) for train in (train_gpukmeans, train_faiss))
        our, their, cells = compare_jobs(*jobs)
        subvectors = np.hsplit(X, n_subvectors)
        errors = [sum(map(compute_inertia, subvectors, timing.result)) for timing in (our, their)]
        shape = f"{name}: {n_subvectors} × {len(X):,} × {X.shape[1] // n_subvectors}, k = {2**bits}"
        yield [shape, *cells, f"{errors[0] / errors[1]:.3f}"]


def fit_each_problem(batch: np.ndarray, k: int) -> list[float]:
    return [sklearn.cluster.KMeans(k, random_state=0).fit(X).inertia_ for X in batch]


def compare_batches(shrink: int) -> Iterator[TableRow]:
    for n, n_features, k in [(100, 2, 3), (256, 8, 8), (500, 16, 10), (1000, 8, 16)]:
        batch = np.stack([generate_clustered(n, n_features, k, seed) for seed in range(1000 // shrink)])
        ours = partial(kmeans_batched, batch, k, random_state=0, device="cpu")
        our, their, cells = compare_jobs(ours, partial(fit_each_problem, batch, k))
        ratio = our.result.inertia.sum() / sum(their.result)
        yield [f"{len(batch):,} × {n:,} × {n_features}, k = {k}", *cells, f"{ratio:.3f}"]


def compare_neighbors(shrink: int) -> Iterator[TableRow]:
    for name, n in [("pq", 4), ("patch64", 8), ("patch128", 32), ("minilm", 10), ("gpt2", 10), ("gpt2", 64)]:
        X, centers = load_workload(name, shrink)
        X, flat = X[:100_000], faiss.IndexFlatL2(X.shape[1])
        flat.add(centers)
        ours = partial(KMeans.from_centers(centers, device="cpu", kernels="tuned").nearest_centers, X, n)
        our, their, cells = compare_jobs(ours, partial(flat.search, X, n))
        same = (our.result.indices == their.result[1]).all(axis=1).mean()
        yield [f"{name}: {len(X):,} × {X.shape[1]}, {n} of {len(centers):,}", *cells, f"{same:.1%}"]


def compare_silhouettes(shrink: int) -> Iterator[TableRow]:
    for n_features, dtype in [(2, "float64"), (32, "float64"), (128, "float32")]:
        X = generate_clustered(30_000 // shrink, n_features, 20).astype(dtype)
        labels = KMeans.from_centers(X[:20]).predict(X)
        ours = partial(silhouette_score, X, labels, device="cpu")
        our, their, cells = compare_jobs(ours, partial(sklearn.metrics.silhouette_score, X, labels))
        yield [f"{len(X):,} × {n_features}, {dtype}", *cells, f"{abs(our.result - their.result):.0e}"]


# section: (row generator, first column's title, peer, last column's title)
SECTIONS = {
    "product-quantizers": (compare_quantizers, "batch × rows × features", "Faiss", "our inertia / theirs"),
    "small-problems": (compare_batches, "batch × rows × features", "scikit-learn", "our inertia / theirs"),
    "nearest-centers": (compare_neighbors, "rows × features, centers", "Faiss", "rows with the same list"),
    "silhouette": (compare_silhouettes, "rows × features", "scikit-learn", "difference in score"),
}


def main() -> None:
    options = build_parser(__doc__, workloads=False)
    options.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    arguments = options.parse_args()
    for name in arguments.sections:
        compare, first, peer, last = SECTIONS[name]
        publish(name, format_table([first, "gpukmeans", peer, "ratio", last], compare(arguments.shrink)))


if __name__ == "__main__":
    main()
