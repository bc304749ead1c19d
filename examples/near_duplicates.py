"""Remove near-duplicate embeddings by comparing each row only with those in its nearest cosine clusters.

The result is checked against a comparison of all pairs.
"""

import argparse
import math
import time

import numpy as np
from embeddings import load_token_vectors, load_tokens
from sklearn.preprocessing import normalize

from gpukmeans import KMeans

BATCH_SIZE = 512


def mark_duplicates(
    X: np.ndarray, rows: np.ndarray, others: np.ndarray, threshold: float, originals: np.ndarray
) -> None:
    """Set `originals[row]`, for each of `rows`, to the first earlier match in `others` (ascending)."""
    candidates = X[others]
    for start in range(0, len(rows), BATCH_SIZE):
        batch = rows[start : start + BATCH_SIZE]
        is_similar = X[batch] @ candidates[: np.searchsorted(others, batch[-1]) + 1].T >= threshold
        first = others[is_similar.argmax(axis=1)]
        is_duplicate = is_similar.any(axis=1) & (first < batch)
        originals[batch[is_duplicate]] = first[is_duplicate]


def search_clusters(X: np.ndarray, threshold: float, probes: int) -> np.ndarray:
    """For each unit-norm row, return an earlier row with cosine similarity >= `threshold`, or -1."""
    k, originals = max(probes, math.isqrt(len(X))), np.full(len(X), -1)
    model = KMeans(k, metric="cosine", init="random", n_init=1, max_iter=10, refine=False, random_state=0)
    model.fit(X)
    probed = model.nearest_centers(X, probes).indices
    for cluster in np.unique(model.labels_):
        queries = np.flatnonzero(probed == cluster) // probes
        mark_duplicates(X, queries, np.flatnonzero(model.labels_ == cluster), threshold, originals)
    return originals


def search_all_pairs(X: np.ndarray, threshold: float) -> np.ndarray:
    rows, originals = np.arange(len(X)), np.full(len(X), -1)
    mark_duplicates(X, rows, rows, threshold, originals)
    return originals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vectors", nargs="?", help="a .npy file; default: MiniLM's token embeddings")
    parser.add_argument("--threshold", type=float, default=0.85, help="minimum cosine similarity")
    parser.add_argument("--probes", type=int, default=2, help="clusters that each row is compared with")
    args = parser.parse_args()
    X = normalize(np.load(args.vectors) if args.vectors else load_token_vectors())
    names = range(len(X)) if args.vectors else load_tokens()

    search_clusters(X, args.threshold, args.probes)  # compiles or loads the kernels
    start = time.perf_counter()
    originals = search_clusters(X, args.threshold, args.probes)
    middle = time.perf_counter()
    expected = np.count_nonzero(search_all_pairs(X, args.threshold) >= 0)
    end = time.perf_counter()

    removed = np.flatnonzero(originals >= 0)
    print(f"{len(X):,} rows; a duplicate has a cosine of at least {args.threshold} with an earlier row")
    print(f"all pairs  {end - middle:5.2f} s  removes {expected:,}")
    print(f"clusters   {middle - start:5.2f} s  removes {len(removed):,}, keeps {len(X) - len(removed):,}")
    for row in np.random.default_rng(0).permutation(removed)[:8]:
        print(f"  {names[row]} duplicates {names[originals[row]]}")


if __name__ == "__main__":
    main()
