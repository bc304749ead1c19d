import naive
import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
from numpy.testing import assert_array_equal
from scipy.stats import chisquare

from gpukmeans import KMeans, kmeans_plusplus
from gpukmeans.datasets import blobs


def test_every_backend_picks_the_same_rows(backend):
    X, _ = blobs(500, 5, 10, random_state=0, dtype="f4")
    centers, indices = map(
        backend.numpy, kmeans_plusplus(backend.asarray(X), 12, random_state=1, **backend.options)
    )
    assert_array_equal(centers, X[indices], strict=True)
    assert_array_equal(indices, kmeans_plusplus(X, 12, random_state=1)[1])
    assert len(set(indices)) == 12


@pytest.mark.parametrize(("n_features", "k", "dtype"), [(1, 1, "f8"), (3, 40, "u1"), (32, 9, "f4")])
def test_small_input_gets_the_seeds_of_the_general_path(monkeypatch, backend, n_features, k, dtype):
    X = backend.asarray(np.random.default_rng(0).uniform(0, 255, (301, n_features)).astype(dtype))
    small = kmeans_plusplus(X, k, random_state=2, **backend.options)[1]
    monkeypatch.setattr("gpukmeans.core.kmeans_plusplus.SMALL_ITEMS", 0)
    general = kmeans_plusplus(X, k, random_state=2, **backend.options)[1]
    assert_array_equal(backend.numpy(small), backend.numpy(general), strict=True)


def test_one_trial_draws_by_weight_times_squared_distance():
    X, weights, draws = np.array([[0.0], [1], [2], [4]]), np.array([1, 3, 2, 0.5]), 1000
    second = naive.squared_distances(X, X) * weights
    probabilities = weights[:, None] / weights.sum() * second / second.sum(axis=1, keepdims=True)
    counts = np.zeros_like(probabilities)
    for seed in range(draws):
        _, pair = kmeans_plusplus(X, 2, sample_weight=weights, n_local_trials=1, random_state=seed)
        counts[tuple(pair)] += 1
    assert chisquare(counts[probabilities > 0], draws * probabilities[probabilities > 0]).pvalue > 1e-3


def test_seeds_are_as_good_as_scikit_learn_s():
    X, _ = blobs(2000, 6, 30, random_state=0)
    actual, expected = (
        np.mean([naive.inertia(X, seeding(X, 30, random_state=seed)[0]) for seed in range(20)])
        for seeding in (kmeans_plusplus, sklearn.cluster.kmeans_plusplus)
    )
    assert actual < 1.08 * expected


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_seeding_never_picks_a_row_of_zero_weight(backend, init):
    X, _ = blobs(60, 2, 3, random_state=0)
    weights = np.zeros(60)
    weights[[7, 30, 59]] = [1, 1e-6, 5]
    for seed in range(3):
        model = KMeans(3, init=init, n_init=1, random_state=seed, **backend.options)
        first = next(model.iter_fit(backend.asarray(X), sample_weight=backend.asarray(weights)))
        assert sorted(backend.numpy(first.sizes)) == pytest.approx([1e-6, 1, 5])
        assert first.inertia == pytest.approx(0, abs=1e-9)


def test_duplicates_are_not_picked_while_distinct_rows_remain():
    X = np.repeat(np.arange(8.0), [500, 1, 1, 300, 1, 1, 1, 1])[:, None]
    assert sorted(kmeans_plusplus(X, 8, random_state=0)[0].ravel()) == list(range(8))


def test_more_centers_than_rows_is_an_error():
    with pytest.raises(ValueError, match="n_clusters"):
        kmeans_plusplus(np.eye(3), 4)


def test_sparse_rows_give_the_seeds_of_dense_ones():
    X = scipy.sparse.random(200, 50, 0.2, format="csr", random_state=0)
    found, expected = (kmeans_plusplus(rows, 6, random_state=0) for rows in (X, X.toarray()))
    assert_array_equal(found[0], expected[0], strict=True)
    assert_array_equal(found[1], expected[1])
