"""Public calls in plain torch: float32, with the first k rows as centers and no exact recheck."""

import torch

CHUNK_ITEM_COUNT = 1 << 28  # in one distance matrix


def split_rows(X: torch.Tensor, k: int) -> tuple[torch.Tensor, ...]:
    return X.split(max(1, CHUNK_ITEM_COUNT // k))


def assign_labels(X: torch.Tensor, centers: torch.Tensor) -> torch.Tensor:
    norms = centers.square().sum(1)
    chunks = split_rows(X, len(centers))
    return torch.cat([torch.addmm(norms, chunk, centers.T, alpha=-2).argmin(1) for chunk in chunks])


def predict_labels(X: torch.Tensor, k: int) -> torch.Tensor:
    return assign_labels(X, X[:k])


def compute_distances(X: torch.Tensor, k: int) -> torch.Tensor:
    return torch.cdist(X, X[:k])


def find_nearest_centers(X: torch.Tensor, k: int, count: int) -> torch.Tensor:
    return torch.cat([torch.cdist(chunk, X[:k]).topk(count, largest=False)[1] for chunk in split_rows(X, k)])


def fit_cosine(X: torch.Tensor, k: int, max_iter: int) -> torch.Tensor:
    X = torch.nn.functional.normalize(X)
    centers = X[:k]
    for _ in range(max_iter):
        sums = torch.zeros_like(centers).index_add_(0, assign_labels(X, centers), X)
        centers = torch.nn.functional.normalize(sums)
    return assign_labels(X, centers)


def fit_soft(X: torch.Tensor, k: int, max_iter: int, beta: float) -> torch.Tensor:
    centers = X[:k]
    for _ in range(max_iter):
        responsibilities = (-beta * torch.cdist(X, centers).square()).softmax(1)
        centers = responsibilities.T @ X / responsibilities.sum(0)[:, None]
    return assign_labels(X, centers)


def fit_batched(X: torch.Tensor, k: int, max_iter: int) -> torch.Tensor:
    centers = X[:, :k]
    for _ in range(max_iter):
        index = torch.cdist(X, centers).argmin(2, keepdim=True).expand_as(X)
        centers = centers.scatter_reduce(1, index, X, "mean", include_self=False)
    return torch.cdist(X, centers).argmin(2)


def compute_silhouette(X: torch.Tensor, k: int) -> float:
    labels = torch.arange(len(X), device=X.device)[:, None] % k
    membership = X.new_zeros(len(X), k).scatter_(1, labels, 1)
    sizes = membership.sum(0)
    sums = torch.cat([torch.cdist(chunk, X) @ membership for chunk in split_rows(X, len(X))])
    own = (sums / (sizes - 1)).gather(1, labels)[:, 0]
    other = (sums / sizes).scatter_(1, labels, torch.inf).amin(1)
    return ((other - own) / torch.maximum(own, other)).mean().item()
