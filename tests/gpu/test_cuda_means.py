"""The CUDA `MeanKernels`, and mini-batch fits that use them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from gpukmeans import MiniBatchKMeans
from gpukmeans.arrays import to_numpy
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.dispatch import choose_backend
from gpukmeans.kernels.fixed_point import FixedPointFormat, MagnitudeRange
from gpukmeans.kernels.portable.means import MeanKernels

pytestmark = pytest.mark.gpu

ROW_COUNT = 70


def create_kernels(X, k, device):
    job = ProblemSize(*X.shape, k, X.dtype.name)
    kernels = choose_backend(X, job, device, "tuned" if device == "cuda" else "portable", None).get(
        MeanKernels
    )
    assert (type(kernels) is MeanKernels) == (device == "cpu")
    return kernels


def update_from_batch(device, X, weights, labels, centers, grid, counts):
    kernels = create_kernels(X, len(centers), device)
    store = kernels.backend.store
    centers, labels = kernels.backend.asarray(centers.copy()), kernels.backend.asarray(labels)
    weights = None if weights is None else store(weights)
    sizes = kernels.update_from_batch(store(X), weights, labels, centers, grid, counts)
    return to_numpy(centers), to_numpy(sizes)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("dtype", "feature_count", "k", "scale"),
    [("f4", 13, 37, 1), ("f2", 1, 5, 1), ("f8", 3, 4, 1e100), ("f8", 300, 3, 1e-100), ("u1", 4, 2, 40)],
)
def test_a_batch_gives_the_running_mean_with_the_portable_bits(dtype, feature_count, k, scale, is_weighted):
    rng = np.random.default_rng(0)
    X = (np.abs(rng.normal(size=(ROW_COUNT, feature_count))) * scale).astype(dtype)
    centers = (rng.random((k, feature_count)) * scale).astype("f4" if dtype in ("f2", "f4") else "f8")
    labels, counts = rng.integers(k - 1, size=ROW_COUNT, dtype=np.int32), np.arange(k) % 3 * 2.5
    weights = 10 ** rng.uniform(-6, 3, ROW_COUNT) * (labels != 1) if is_weighted else np.ones(ROW_COUNT)
    products = X * weights[:, None]
    grid = FixedPointFormat.from_range(
        MagnitudeRange(products.max(), products[products > 0].min()), 53, ROW_COUNT
    )
    arguments = X, weights if is_weighted else None, labels, centers, grid, counts

    actual, sizes = update_from_batch("cuda", *arguments)
    assert_array_equal(actual, update_from_batch("cpu", *arguments)[0], strict=True)
    assert_array_equal(sizes, np.bincount(labels, weights, k), strict=True)
    expected = centers.astype(np.float64)
    for cluster in np.flatnonzero(sizes):
        total = counts[cluster] * expected[cluster] + products[labels == cluster].sum(axis=0)
        expected[cluster] = total / (counts[cluster] + sizes[cluster])
    assert_allclose(actual, expected, rtol=1e-6 if centers.dtype == "f4" else 1e-12)


def test_update_returns_new_centers_and_keeps_those_of_weight_zero():
    X, labels = np.arange(12.0).reshape(6, 2), np.array([0, 0, 1, 1, 2, 2], np.int32)
    kernels = create_kernels(X, 3, "cuda")
    rows, labels, centers = map(kernels.backend.store, (X, labels, np.full((3, 2), -1.0)))
    actual = kernels.update(rows, None, labels, centers, np.array([2.0, 0.0, 2.0]), FixedPointFormat())
    assert_array_equal(actual.get(), [[1, 2], [-1, -1], [9, 10]])
    assert_array_equal(centers.get(), -1)


def test_the_self_check_passes():
    create_kernels(np.ones((ROW_COUNT, 3), np.float32), 4, "cuda")


@pytest.mark.parametrize("kind", ["dense", "weighted", "sparse"])
def test_a_fit_and_partial_fit_give_the_cpu_centers(kind):
    rng = np.random.default_rng(0)
    X = np.maximum(rng.normal(size=(120, 5)), 0).astype(np.float32)
    weights = rng.random(len(X)) if kind == "weighted" else None
    initial = np.asfortranarray(np.vstack([X[:3], np.full((1, 5), 99)]))  # the last center is reassigned
    rows = sparse.csr_array(X) if kind == "sparse" else X
    options = {"init": initial, "batch_size": 40, "max_iter": 1, "tol": 1e-9, "random_state": 0}
    actual, expected = (
        MiniBatchKMeans(4, device=device, kernels=kernels, **options)
        .fit(rows, sample_weight=weights)
        .partial_fit(rows, sample_weight=weights)
        for device, kernels in [("cuda", "tuned"), ("cpu", "portable")]
    )
    assert actual.backend_ == "cuda:0 (cupy), tuned kernels"
    assert actual.cluster_centers_.max() < 99
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)
    assert_array_equal(actual._counts, expected._counts)
    assert_allclose(
        *([step["inertia"] for step in model.history_] for model in (actual, expected)), rtol=1e-12
    )
