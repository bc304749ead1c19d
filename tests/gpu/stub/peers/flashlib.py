"""A stub of FlashLib 0.4."""


def flash_kmeans(x, n_clusters, *, max_iters=100, init_centroids=None):
    assert init_centroids.shape == (n_clusters, x.shape[1]) and init_centroids.dtype == x.dtype
    return x.new_zeros(len(x)).int(), init_centroids, max_iters
