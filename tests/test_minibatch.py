"""MiniBatchKMeans, compared with scikit-learn's and a running mean."""

import pickle

import naive
import numpy as np
import pytest
import sklearn
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning

from gpukmeans import MiniBatchKMeans, load


def make_blobs(n=1500, n_features=4, seed=0):
    rng = np.random.default_rng(seed)
    return 3 * rng.normal(size=(6, n_features))[rng.integers(6, size=n)] + rng.normal(size=(n, n_features))


def test_has_the_parameters_and_defaults_of_scikit_learn():
    assert cluster.MiniBatchKMeans().get_params().items() <= MiniBatchKMeans().get_params().items()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"init": "random"},
        {"init": make_blobs()[:6] + 0.1, "reassignment_ratio": 0.4},
        {"init": lambda X, k, random_state: X[:k] + 0.1, "n_init": 2, "init_size": 50},
        {"tol": 1e-2, "max_no_improvement": None},
        {"max_iter": 1, "max_no_improvement": None, "compute_labels": False},
    ],
)
def test_the_same_seed_gives_the_fit_of_scikit_learn(kernels, options):
    if tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 9):
        pytest.skip("older versions draw their batches another way")
    X, options = make_blobs(), {"batch_size": 100, "random_state": 0, **options}
    model, expected = (
        MiniBatchKMeans(6, kernels=kernels, **options).fit(X),
        cluster.MiniBatchKMeans(6, **options).fit(X),
    )
    assert (model.n_steps_, model.n_iter_) == (expected.n_steps_, expected.n_iter_)
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_, atol=1e-10)
    assert model.inertia_ == pytest.approx(expected.inertia_)
    assert hasattr(model, "labels_") == hasattr(expected, "labels_")


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_partial_fit_keeps_each_center_at_the_mean_of_its_rows(backend, dtype, weighted):
    X = (make_blobs(600) + 1000).astype(dtype)
    weights = np.random.default_rng(0).integers(0, 4, len(X)) if weighted else np.ones(len(X), int)
    model, centers, labels = (
        MiniBatchKMeans(3, init=X[:3], reassignment_ratio=0, **backend.options),
        X[:3],
        [],
    )
    for part in np.split(np.arange(len(X)), 4):
        labels += naive.assign(X[part], centers)[0].tolist()
        model.partial_fit(
            backend.asarray(X[part]), sample_weight=backend.asarray(weights[part] if weighted else None)
        )
        centers = backend.numpy(model.cluster_centers_)
    means = [np.average(X, axis=0, weights=weights * np.equal(labels, j)) for j in range(3)]
    np.testing.assert_allclose(centers, means, rtol=8 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(backend.numpy(model.labels_), naive.assign(X[part], centers)[0])
    assert (centers.dtype, model.n_steps_) == (dtype, 4)


def test_fit_labels_exactly_and_iter_fit_ends_on_its_centers(backend):
    X = (make_blobs(500) + 1e5).astype(np.float32)
    model, rows = MiniBatchKMeans(6, batch_size=64, random_state=0, **backend.options), backend.asarray(X)
    states = list(model.iter_fit(rows))
    centers = backend.numpy(model.cluster_centers_)
    np.testing.assert_array_equal(backend.numpy(states[-1].centers), centers)
    np.testing.assert_array_equal(backend.numpy(model.labels_), naive.assign(X, centers)[0])
    assert model.inertia_ == -model.score(rows) == pytest.approx(naive.inertia(X, centers))
    assert states[-1].iteration == model.n_steps_ == len(model.history_)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
def test_every_kernel_set_and_thread_count_gives_the_same_bits(dtype):
    X = np.abs(9 * make_blobs(3000, 130)).astype(dtype)
    first, *others = (
        MiniBatchKMeans(40, max_iter=3, random_state=0, kernels=kernels, n_jobs=n_jobs).fit(X)
        for kernels, n_jobs in [("portable", 1), ("tuned", 1), ("tuned", 3)]
    )
    for other in others:
        np.testing.assert_array_equal(first.cluster_centers_, other.cluster_centers_)


def test_batches_follow_the_weights(kernels):
    X, weights = np.repeat([[0.0], [1], [1e6]], [5, 5, 4000], axis=0), np.repeat([1, 3, 0], [5, 5, 4000])
    model = MiniBatchKMeans(1, init_size=3, random_state=0, kernels=kernels).fit(X, sample_weight=weights)
    assert model.cluster_centers_[0, 0] == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("seed", range(3))
def test_heavy_duplicates_still_give_distinct_centers(kernels, init, seed):
    rows = make_blobs(12)
    X = np.repeat(rows, [5000, 3000, *[2] * 10], axis=0)
    model = MiniBatchKMeans(12, init=init, batch_size=50, random_state=seed, kernels=kernels)
    assert len(np.unique(model.fit(X).labels_)) == 12
    assert len(np.unique(model.set_params(compute_labels=False).fit(X).cluster_centers_, axis=0)) == 12


def test_fewer_distinct_rows_than_clusters(kernels):
    with pytest.warns(ConvergenceWarning, match="distinct"):
        assert MiniBatchKMeans(3, kernels=kernels).fit(np.tile([[0.1, 2], [3, 4]], (9, 1))).inertia_ == 0


def test_partial_fit_resumes_after_saving(tmp_path):
    X = make_blobs()
    model = MiniBatchKMeans(6, reassignment_ratio=0.5, random_state=0).fit(X)
    model.save(tmp_path / "model")
    copies = load(tmp_path / "model"), pickle.loads(pickle.dumps(model))
    earlier_centers = model.cluster_centers_
    before = earlier_centers.copy()
    for stream in (model, *copies):
        stream.partial_fit(X[:200]).partial_fit(X[:1])
        np.testing.assert_array_equal(stream.cluster_centers_, model.cluster_centers_)
    np.testing.assert_array_equal(earlier_centers, before)


def test_partial_fit_checks_its_rows():
    with pytest.raises(ValueError, match="n_samples=2 should be >= n_clusters=3"):
        MiniBatchKMeans(3).partial_fit(make_blobs(2))
    model = MiniBatchKMeans.from_centers(make_blobs(3)).partial_fit(make_blobs(2))
    with pytest.raises(ValueError, match="5 features"):
        model.partial_fit(make_blobs(9, 5))
    with pytest.raises(ValueError, match="NaN at row 0"):
        model.partial_fit(make_blobs(9) * np.nan)


def test_a_small_init_size_warns():
    with pytest.warns(RuntimeWarning, match="init_size=2 should be larger than n_clusters=6"):
        MiniBatchKMeans(6, init_size=2).fit(make_blobs())


def test_partial_fit_rejects_a_changed_n_clusters():
    rows = np.arange(20.0).reshape(10, 2)
    with pytest.raises(ValueError, match="from 3 clusters to 5"):
        MiniBatchKMeans(3).partial_fit(rows).set_params(n_clusters=5).partial_fit(rows)
