"""Train a Faiss IVF-PQ index with gpukmeans, and compare it with one that Faiss trained itself.

Both get the same rows, iterations and threads.
"""

import argparse
import time

import faiss
import numpy as np
from embeddings import load_token_vectors

from gpukmeans import KMeans, kmeans_batched

N_QUERIES, N_NEIGHBORS, N_PROBES = 1000, 10, 16


def train_index(index: faiss.IndexIVFPQ, X: np.ndarray) -> None:
    """Set the index's coarse centers, and train its codebooks on the residuals from those centers."""
    options = {"init": "random", "random_state": 0}  # Faiss's initialization
    coarse = KMeans(index.nlist, n_init=1, max_iter=index.cp.niter, refine=False, **options).fit(X)
    residuals = X - coarse.cluster_centers_[coarse.labels_]
    subvectors = residuals.reshape(len(X), index.pq.M, -1).swapaxes(0, 1)
    codebooks = kmeans_batched(subvectors, index.pq.ksub, max_iter=index.pq.cp.niter, **options).centers
    index.quantizer.add(coarse.cluster_centers_)
    faiss.copy_array_to_vector(codebooks.ravel(), index.pq.centroids)
    index.is_trained = True
    index.precompute_table()


def measure_recall(
    index: faiss.IndexIVFPQ, X: np.ndarray, queries: np.ndarray, true_neighbors: np.ndarray
) -> float:
    """Return the fraction of the queries' true nearest neighbors that the index finds."""
    index.add(X)
    index.nprobe = N_PROBES
    _, neighbors = index.search(queries, N_NEIGHBORS)
    return float((neighbors[:, None, :] == true_neighbors[:, :, None]).any(axis=2).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vectors", nargs="?", help="a .npy file; default: MiniLM's token embeddings")
    parser.add_argument("--lists", type=int, default=256, help="coarse centers")
    parser.add_argument("--fragments", type=int, default=48, help="subvectors per row, one byte each")
    args = parser.parse_args()
    vectors = np.load(args.vectors) if args.vectors else load_token_vectors()
    queries, X = np.split(np.random.default_rng(0).permutation(vectors).astype(np.float32), [N_QUERIES])
    true_neighbors = KMeans.from_centers(X).nearest_centers(queries, N_NEIGHBORS).indices

    def create_index() -> faiss.IndexIVFPQ:
        index = faiss.IndexIVFPQ(faiss.IndexFlatL2(X.shape[1]), X.shape[1], args.lists, args.fragments, 8)
        index.cp.max_points_per_centroid = index.pq.cp.max_points_per_centroid = len(X)  # no subsampling
        return index

    train_index(create_index(), X)  # compiles or loads the kernels
    print(f"{len(X):,} rows of {X.shape[1]} dimensions, {args.lists} lists, {args.fragments} bytes per row")
    for name, trainer in [("Faiss", faiss.IndexIVFPQ.train), ("gpukmeans", train_index)]:
        index, start = create_index(), time.perf_counter()
        trainer(index, X)
        seconds = time.perf_counter() - start
        recall = measure_recall(index, X, queries, true_neighbors)
        print(f"{name:9}  training {seconds:5.2f} s  recall@{N_NEIGHBORS} {recall:.3f}")


if __name__ == "__main__":
    main()
