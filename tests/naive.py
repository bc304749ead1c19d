"""Slow, obviously correct references in NumPy float64. They share no code with the library."""

from types import SimpleNamespace

import numpy as np


def center_dtype(X):
    return np.float32 if np.asarray(X).dtype in (np.float16, np.float32) else np.float64


def squared_distances(X, centers):
    """(n, k): direct differences, with the squares added in column order."""
    X, centers = np.asarray(X, np.float64), np.asarray(centers, np.float64)
    total = np.zeros((len(X), len(centers)))
    for column in range(X.shape[1]):
        total += (X[:, column, None] - centers[:, column]) ** 2
    return total


def assign(X, centers):
    """Each row's nearest center (the lowest index wins a tie) and its squared distance from it."""
    distances = squared_distances(X, centers)
    return distances.argmin(axis=1), distances.min(axis=1)


def inertia(X, centers, weights=None):
    return float(np.sum(assign(X, centers)[1] * (1 if weights is None else weights)))


def mean(rows, weights):
    """The second pass removes the first one's rounding, so that equal rows give back their value."""
    estimate = np.average(rows, axis=0, weights=weights)
    return estimate + np.average(rows - estimate, axis=0, weights=weights)


def update(X, weights, centers, labels, distances):
    """The next centers, and whether a cluster was relocated.

    Empty clusters, in index order, each take one unit of weight (or what is left) from the row farthest from
    its center. A row that lies on its center is never taken. A cluster with no weight keeps its center.
    """
    new, remaining, relocated = centers.copy(), weights.copy(), False
    for j in range(len(centers)):
        costs = np.where(remaining > 0, distances, 0)
        if not weights[labels == j].any() and costs.any():
            row = costs.argmax()
            new[j], relocated = X[row], True
            remaining[row] -= min(1, remaining[row])
    for j in range(len(centers)):
        members = (labels == j) & (remaining > 0)
        if members.any():
            new[j] = mean(X[members], remaining[members])
    return new, relocated


def lloyd(X, start, weights=None, max_iter=300, tol=1e-4):
    """Lloyd's algorithm with scikit-learn's stopping rule, a weight counting as that many rows.

    Returns centers, labels, sizes, cluster_inertia, inertia, n_iter, and steps: for each update, its centers
    with the sizes and inertia of the assignment that produced them.
    """
    centers = np.asarray(start).astype(center_dtype(X))
    X, k = np.asarray(X, np.float64), len(centers)
    weights = np.ones(len(X)) if weights is None else np.asarray(weights, np.float64)
    threshold = tol * mean((X - mean(X, weights)) ** 2, weights).mean()
    steps, previous = [], None
    for _ in range(max_iter):
        labels, distances = assign(X, centers)
        new, relocated = update(X, weights, centers, labels, distances)
        shift = np.sum((new.astype(np.float64) - centers) ** 2)
        centers, sizes = new, np.bincount(labels, weights, k)
        steps.append(SimpleNamespace(centers=centers, sizes=sizes, inertia=weights @ distances, shift=shift))
        if not relocated and (np.array_equal(labels[weights > 0], previous) or shift <= threshold):
            break
        previous = labels[weights > 0]
    labels, distances = assign(X, centers)
    return SimpleNamespace(
        centers=centers,
        labels=labels,
        sizes=np.bincount(labels, weights, k),
        cluster_inertia=np.bincount(labels, weights * distances, k),
        inertia=weights @ distances,
        n_iter=len(steps),
        steps=steps,
    )
