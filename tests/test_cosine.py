"""Spherical k-means."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from gpukmeans import KMeans


def normalize(X):
    X = np.asarray(X, np.float64)
    lengths = np.linalg.norm(X, axis=1, keepdims=True)
    return X / np.where(lengths > 0, lengths, 1)


def fit_reference(X, start, weights=None):
    """The fixed point's centers, labels and inertia, and the inertia before each update."""
    X, centers, inertias = normalize(X), normalize(start), []
    weights = np.ones(len(X)) if weights is None else weights
    while True:
        cosines = X @ centers.T
        labels = cosines.argmax(axis=1)
        inertias.append(weights @ (1 - cosines.max(axis=1)))
        new = normalize([weights[labels == j] @ X[labels == j] for j in range(len(centers))])
        if np.array_equal(new, centers):
            return centers, labels, inertias
        centers = new


def make_rows(n=200, n_features=5, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(4, n_features))[rng.integers(4, size=n)] + 0.5 * rng.normal(size=(n, n_features))
    return X * rng.lognormal(sigma=3, size=(n, 1))


def make_model(k, **options):
    return KMeans(k, metric="cosine", **{"tol": 0, "random_state": 0, **options})


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_follows_the_reference_with_zero_rows_at_cosine_zero(backend, dtype, weighted):
    X = make_rows().astype(dtype)
    X[[7, 50]] = 0
    weights = np.random.default_rng(1).integers(0, 4, len(X)).astype(float) if weighted else None
    centers, labels, inertias = fit_reference(X, X[:4], weights)
    model, rows = make_model(4, init=X[:4], **backend.options), backend.asarray(X)
    states = list(model.iter_fit(rows, sample_weight=backend.asarray(weights)))
    tolerance = 100 * np.finfo(dtype).eps
    assert backend.numpy(model.cluster_centers_).dtype == dtype
    np.testing.assert_allclose(backend.numpy(model.cluster_centers_), centers, atol=tolerance)
    np.testing.assert_allclose([state.inertia for state in states], inertias, rtol=tolerance)
    np.testing.assert_array_equal(backend.numpy(model.labels_), labels)
    np.testing.assert_array_equal(backend.numpy(model.predict(rows)), labels)
    np.testing.assert_allclose(backend.numpy(model.transform(rows)), 1 - normalize(X) @ centers.T, atol=1e-5)
    assert model.inertia_ == -model.score(rows, sample_weight=backend.asarray(weights))
    assert backend.numpy(model.distances(rows))[[7, 50]].tolist() == [1, 1]


@pytest.mark.parametrize(("dtype", "largest"), [(np.float32, 100), (np.float64, 450)])
def test_length_does_not_matter(kernels, dtype, largest):
    X = (2 * normalize(make_rows())).astype(dtype)
    exponents = np.random.default_rng(0).integers(
        -largest * (1 + (dtype == np.float64)), largest, (len(X), 1)
    )
    plain, scaled = (make_model(4, kernels=kernels).fit(rows) for rows in (X, np.ldexp(X, exponents)))
    np.testing.assert_array_equal(plain.labels_, scaled.labels_)
    np.testing.assert_allclose(plain.cluster_centers_, scaled.cluster_centers_, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, np.int16])
@pytest.mark.parametrize("n_features", [3, 17])
def test_tuned_kernels_give_the_portable_bits(dtype, n_features):
    X = np.random.default_rng(0).integers(0, 4, (203, n_features)).astype(dtype)
    portable, tuned = (make_model(5, kernels=kernels).fit(X) for kernels in ("portable", "tuned"))
    np.testing.assert_array_equal(portable.cluster_centers_, tuned.cluster_centers_)
    assert portable.inertia_ == tuned.inertia_


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("seed", range(3))
def test_zero_rows_are_never_centers(kernels, init, seed):
    X = np.vstack([np.zeros((90, 3)), np.eye(3), 5 * np.eye(3)])
    model = make_model(3, init=init, n_init=1, random_state=seed, kernels=kernels).fit(X)
    assert sorted(model.cluster_centers_.tolist()) == sorted(np.eye(3).tolist())
    assert model.inertia_ == 90


@pytest.mark.parametrize("zero_rows", [[], [3]])
def test_unit_rows_are_not_written_to(kernels, zero_rows):
    X = normalize(make_rows())
    X[zero_rows] = 0
    X.setflags(write=False)
    assert make_model(4, kernels=kernels).fit(X).labels_[zero_rows].tolist() == [0] * len(zero_rows)


def test_a_cluster_of_only_zero_rows_is_relocated():
    X = [[0, 0], [1, 0], [1, 0.1], [0, 1]]
    assert make_model(2, init=[[-1, -1], [1, 1]]).fit(X).labels_.tolist() == [0, 0, 0, 1]


def test_a_zero_mean_keeps_the_center():
    model = make_model(1, init=[[0, 2]]).fit([[1.0, 0], [-3, 0]])
    assert (model.cluster_centers_.tolist(), model.inertia_) == ([[0, 1]], 2)


def test_fewer_directions_than_clusters(kernels):
    with pytest.warns(ConvergenceWarning, match="distinct"):
        model = make_model(3, kernels=kernels).fit([[1.0], [49], [-7], [-0.3]])
    assert model.inertia_ == 0


def test_from_centers_keeps_unit_centers_unchanged():
    centers = make_model(4).fit(make_rows(n_features=40).astype(np.float32)).cluster_centers_
    np.testing.assert_array_equal(KMeans.from_centers(centers, metric="cosine").cluster_centers_, centers)


@pytest.mark.parametrize(
    ("X", "init", "message"),
    [
        ([[0, 0], [0, 0]], "k-means++", "all zero"),
        ([[1, 0], [0, 1]], [[1, 0], [0, 0]], "Center 1 is all zero"),
        ([[1, 0], [1, np.nan]], "k-means++", "NaN at row 1, column 1"),
        ([[1, 0], [1, np.inf]], "k-means++", "infinity at row 1, column 1"),
    ],
)
def test_errors_name_the_cause(kernels, X, init, message):
    with pytest.raises(ValueError, match=message):
        make_model(2, init=init, kernels=kernels).fit(X)
