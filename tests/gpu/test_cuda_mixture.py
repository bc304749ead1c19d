"""The mixture kernels on a GPU, against a naive float64 reference."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax

from gpukmeans.arrays import to_numpy
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.dispatch import choose_backend
from gpukmeans.kernels.portable.mixture import Gaussians, MixtureKernels

pytestmark = pytest.mark.gpu

TOLERANCES = {"float32": 2e-5, "float64": 1e-12}


@pytest.fixture
def tuned():
    from gpukmeans.kernels.cuda.mixture import MixtureKernels as CudaMixtureKernels

    return CudaMixtureKernels(
        choose_backend(np.ones((1, 1)), ProblemSize(1, 1, 1, "d"), "cuda", "tuned", None)
    )


def make_gaussians(X, k, kind, dtype):
    rng, n_features = np.random.default_rng(0), X.shape[1]
    shape = {"spherical": (k, 1), "diag": (k, n_features), "tied": (1, n_features, n_features)}
    roots = rng.uniform(0.5, 1, shape.get(kind, (k, n_features, n_features)))
    if roots.ndim == 3:
        roots = np.triu(roots - 0.75) / math.sqrt(n_features) + np.eye(n_features)
    roots = (roots / math.sqrt(n_features)).astype(dtype)
    return Gaussians(X[:k].astype(dtype), roots, rng.uniform(size=k), 0.5, dtype)


def compute_costs(X, gaussians):
    differences = X.astype(np.float64) - gaussians.means[:, None]
    roots = gaussians.precisions_cholesky
    whitened = differences @ roots if roots.ndim == 3 else differences * roots[:, None]
    return (whitened**2).sum(axis=2).T + gaussians.offsets


def assert_close(actual, expected, dtype):
    assert_allclose(to_numpy(actual), expected, rtol=0, atol=TOLERANCES[dtype] * np.abs(expected).max())


def assert_moments_match(tuned, X, weights, gaussians, cross):
    store, dtype = tuned.backend.store, gaussians.dtype
    origins = gaussians.means + 1
    actual = tuned.compute_moments(
        store(X), None if weights is None else store(weights), gaussians, origins, cross
    )
    weights = np.ones(len(X)) if weights is None else weights
    logits = -gaussians.inverse_temperature * compute_costs(X, gaussians)
    responsibilities = softmax(logits, axis=1).T * weights
    differences = X.astype(np.float64) - origins[:, None]
    weighted = differences * responsibilities[:, :, None]
    assert_close(actual.sizes, responsibilities.sum(axis=1), dtype)
    assert_close(actual.sums, weighted.sum(axis=1), dtype)
    assert_close(
        actual.squares, weighted.mT @ differences if cross else (weighted * differences).sum(1), dtype
    )
    assert_close(
        actual.free_energy, -weights @ logsumexp(logits, axis=1) / gaussians.inverse_temperature, dtype
    )
    if cross:
        assert_array_equal(actual.squares, actual.squares.mT)


def assert_answers_match(tuned, X, gaussians):
    rows, costs, dtype = tuned.backend.store(X), compute_costs(X, gaussians), gaussians.dtype
    assert_array_equal(to_numpy(tuned.evaluate(rows, gaussians, "labels")), costs.argmin(axis=1))
    assert_close(tuned.evaluate(rows, gaussians, "responsibilities"), softmax(-costs / 2, axis=1), dtype)
    assert_close(tuned.evaluate(rows, gaussians, "free_energies"), -2 * logsumexp(-costs / 2, axis=1), dtype)


@pytest.mark.parametrize(
    ("kind", "dtype", "n_rows", "n_features", "k"),
    [
        ("spherical", "float32", 65, 1, 1),
        ("spherical", "float64", 100, 3, 35),
        ("diag", "float32", 40, 129, 3),
        ("diag", "float64", 513, 17, 5),
        ("tied", "float32", 100, 17, 3),
        ("tied", "float64", 40, 33, 2),
        ("full", "float32", 40, 65, 2),
        ("full", "float32", 130, 3, 9),
        ("full", "float64", 40, 33, 2),
    ],
)
def test_kernels_match_the_reference_far_from_the_origin(tuned, kind, dtype, n_rows, n_features, k):
    X = (np.random.default_rng(1).standard_normal((n_rows, n_features)) + 1e4).astype(dtype)
    gaussians = make_gaussians(X, k, kind, dtype)
    assert_moments_match(tuned, X, None, gaussians, kind == "full")
    assert_answers_match(tuned, X, gaussians)


@pytest.mark.parametrize(
    ("kind", "limits"),
    [
        ("diag", {"mixture.TARGET_LIST_COUNT": 1}),
        ("diag", {"mixture_costs.MAX_CHUNK_BYTES": 1}),
        ("full", {"mixture.MAX_PARTIAL_ITEMS": 1, "mixture.MAX_SPAN_ROWS": 1024}),
    ],
)
def test_chunks_and_spans_with_weights_and_negligible_responsibilities(tuned, monkeypatch, kind, limits):
    for name, value in limits.items():
        monkeypatch.setattr(f"gpukmeans.kernels.cuda.{name}", value)
    rng = np.random.default_rng(1)
    X, weights = 10 * rng.standard_normal((1100, 2)), rng.integers(3, size=1100) * 0.7
    gaussians = make_gaussians(X, 3, kind, "float64")
    gaussians.means[2] = 1e4  # responsible for no row
    assert_moments_match(tuned, X, weights, gaussians, kind == "full")
    if "mixture_costs.MAX_CHUNK_BYTES" in limits:
        assert_answers_match(tuned, X, gaussians)


@pytest.mark.parametrize(
    ("stored", "dtype", "kind"),
    [
        ("f2", "float32", "diag"),
        ("f4", "float64", "full"),
        ("i8", "float64", "diag"),
        ("?", "float64", "diag"),
    ],
)
def test_rows_of_other_types(tuned, stored, dtype, kind):
    X = np.random.default_rng(1).integers(3, size=(50, 4)).astype(stored)
    assert_moments_match(tuned, X, None, make_gaussians(X, 2, kind, dtype), kind == "full")


def test_tied_means_too_far_apart_to_whiten(tuned):
    X = (np.random.default_rng(1).standard_normal((50, 3)) + 1e5 * (np.arange(50) % 2)[:, None]).astype("f4")
    assert_answers_match(tuned, X, make_gaussians(X, 4, "tied", "float32"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_infinite_sharpness_ties_and_overflow(tuned, dtype):
    means = np.array([9, 1, *range(20, 27), 1], dtype)[:, None]
    gaussians = Gaussians(means, np.ones((10, 1)), np.zeros(10), math.inf, dtype)
    rows = tuned.backend.store(np.array([[1], [8], [np.finfo(dtype).max]], dtype))
    assert_array_equal(to_numpy(tuned.evaluate(rows, gaussians, "labels")), [1, 0, 0])
    expected = [np.eye(10)[[1, 9]].mean(axis=0), np.eye(10)[0], np.full(10, 0.1)]
    assert_allclose(to_numpy(tuned.evaluate(rows, gaussians, "responsibilities")), expected, 1e-6)


@pytest.mark.parametrize("n_features", [1, 5, 66])
def test_inverse_cholesky_factors(tuned, n_features):
    samples = np.random.default_rng(0).standard_normal((2 * n_features, n_features))
    samples *= np.logspace(-20, 20, n_features)
    covariance = samples.T @ samples
    matrices = np.stack([covariance, -covariance, 0 * covariance])[: 1 if n_features > 5 else 3]
    factor, *invalid = to_numpy(tuned.invert_cholesky(tuned.backend.asarray(matrices)))
    assert_array_equal(factor, np.triu(factor))
    assert_allclose(factor.T @ covariance @ factor, np.eye(n_features), atol=1e-12)
    assert all(np.isnan(matrix).any() for matrix in invalid)


def test_the_kernels_pass_their_self_check():
    backend = choose_backend(np.ones((1, 1)), ProblemSize(100, 5, 3, "float32"), "cuda", "tuned", None)
    assert type(backend.get(MixtureKernels)) is not MixtureKernels
