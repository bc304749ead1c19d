import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans.datasets import blobs, gaussian_mixture


def test_components_have_the_requested_moments():
    means, full, singular = [[2, 2], [-1, 0], [5, 5], [0, 9]], [[0.1, 0.2], [0.2, 0.5]], [[1, 1], [1, 1]]
    sizes = [20_000, 30_000, 20_000, 20_000]
    X, labels = gaussian_mixture(means, [full, [0.25, 1], 0.5, singular], sizes, random_state=0)
    assert_array_equal(labels, np.repeat(range(4), sizes))
    for j, covariance in enumerate([full, np.diag([0.25, 1]), 0.5 * np.eye(2), singular]):
        assert_allclose(X[labels == j].mean(axis=0), means[j], atol=0.03)
        assert_allclose(np.cov(X[labels == j].T), covariance, atol=0.03)


def test_shuffling_keeps_rows_with_their_labels():
    X, labels = gaussian_mixture([0, 100], 1, 50, random_state=0, shuffle=True, dtype="float32")
    assert (X.shape, X.dtype) == ((100, 1), np.float32)
    assert_array_equal(X[:, 0] > 50, labels)
    assert 0 < labels[:50].sum() < 50


def test_every_backend_gets_the_same_rows(backend):
    xp, device = pytest.importorskip(backend.library), backend.asarray([0]).device
    device_options = {} if backend.library == "cupy" else {"device": device}
    X, labels = blobs(101, 3, 4, random_state=7, xp=xp, **device_options)
    assert_array_equal(backend.numpy(X), blobs(101, 3, 4, random_state=7)[0])
    assert np.bincount(backend.numpy(labels)).tolist() == [26, 25, 25, 25]
    assert not np.array_equal(backend.numpy(X), blobs(101, 3, 4, random_state=8)[0])


@pytest.mark.parametrize(
    ("means", "covariances", "sizes", "message"),
    [
        ([[0, np.nan]], 1, 5, "means must be finite"),
        ([0, 1], [1], 5, "2 means but 1 covariances"),
        ([0, 1], 1, [5, -1], "sizes"),
        ([0, 1], 1, 2.5, "sizes"),
        ([0, 1], [1, -1], 5, "Covariance 1 is not"),
        ([[0, 0]], [[[1, 2], [2, 1]]], 5, "semi-definite"),
        ([[0, 0]], [[[1, 0.5], [0, 1]]], 5, "symmetric"),
        ([[0, 0]], [[1, 1, 1]], 5, "shape"),
    ],
)
def test_errors_name_the_invalid_argument(means, covariances, sizes, message):
    with pytest.raises(ValueError, match=message):
        gaussian_mixture(means, covariances, sizes)
