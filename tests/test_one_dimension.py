"""kmeans_1d, and KMeans on one column."""

from fractions import Fraction
from itertools import combinations, pairwise

import numpy as np
import pytest
from checks import assert_consistent
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from gpukmeans import KMeans, kmeans_1d


def solve_by_brute_force(x, k, weights):
    """The minimum inertia over all splits of the sorted values, in exact arithmetic."""
    pairs = sorted(
        (Fraction(value), Fraction(weight)) for value, weight in zip(x, weights, strict=True) if weight
    )

    def compute_cost(segment):
        mean = sum(value * weight for value, weight in segment) / sum(weight for _, weight in segment)
        return sum(weight * (value - mean) ** 2 for value, weight in segment)

    costs = {
        (low, high): compute_cost(pairs[low:high]) for low, high in combinations(range(len(pairs) + 1), 2)
    }
    all_splits = combinations(range(1, len(pairs)), k - 1)
    return float(
        min(sum(costs[segment] for segment in pairwise([0, *splits, len(pairs)])) for splits in all_splits)
    )


def solve_by_recurrence(x, k):
    """The minimum inertia by the textbook recurrence, which tries every start for every end."""
    x = np.sort(x) - np.mean(x)
    sums, counts = np.append(0, np.cumsum(x)), np.arange(len(x) + 1)
    lengths = counts - counts[:, None]
    gains = np.where(lengths > 0, (sums - sums[:, None]) ** 2 / np.maximum(lengths, 1), -np.inf)
    best = gains[0]
    for _ in range(k - 1):
        best = (best[:, None] + gains).max(axis=0)
    return x @ x - best[-1]


@pytest.mark.parametrize("seed", range(24))
def test_equals_brute_force(kernels, seed):
    rng = np.random.default_rng(seed)
    n, k = rng.integers(8, 14), rng.integers(1, 7)
    x = [rng.normal(size=n), rng.standard_cauchy(n), rng.permutation(n) // 1.3][seed % 3]
    weights = rng.pareto(1, n) * (np.arange(n) > 0) if seed % 2 else None
    centers, labels, inertia = kmeans_1d(x, k, weights, kernels=kernels)
    assert_allclose(
        inertia, solve_by_brute_force(x, k, np.ones(n) if weights is None else weights), 1e-12, 1e-25
    )
    assert (np.diff(centers) > 0).all()
    assert_array_equal(labels, np.abs(x[:, None] - centers).argmin(axis=1))


@pytest.mark.parametrize("k", [2, 3, 8, 9, 17, 70])
@pytest.mark.parametrize("shape", ["normal", "uniform", "groups"])
def test_equals_the_textbook_recurrence(kernels, k, shape):
    rng = np.random.default_rng(k)
    x = (
        rng.integers(9, size=700) ** 2 + rng.random(700)
        if shape == "groups"
        else getattr(rng, shape)(size=700)
    )
    assert_allclose(kmeans_1d(x, k, kernels=kernels)[2], solve_by_recurrence(x, k), 1e-9, 1e-12 * (x @ x))


@pytest.mark.parametrize("offsets", [[1e9] * 3, [0, 1e9, 1e9], [-1e10, 0, 1e7], [0, 0, 1e150]])
def test_accurate_far_from_the_origin_and_across_huge_gaps(kernels, offsets):
    x = np.repeat(offsets, 4) + np.random.default_rng(0).normal(size=12)
    assert_allclose(kmeans_1d(x, 6, kernels=kernels)[2], solve_by_brute_force(x, 6, np.ones(12)), 1e-9)


@pytest.mark.parametrize("scale", [1e-140, 1e140])
def test_any_scale(scale):
    x = np.random.default_rng(0).normal(size=200)
    assert_array_equal(kmeans_1d(x * scale, 5)[1], kmeans_1d(x, 5)[1])


def test_the_same_bits_on_any_kernels_and_threads():
    x = np.random.default_rng(0).lognormal(size=70_000) % 3
    expected = kmeans_1d(x, 11, kernels="portable")[0]
    for n_jobs in (1, 3):
        assert_array_equal(kmeans_1d(x, 11, kernels="tuned", n_jobs=n_jobs)[0], expected)


def test_a_default_kmeans_is_optimal_on_one_column(backend):
    x = np.random.default_rng(0).standard_t(3, size=500).astype(np.float32)
    model = KMeans(12, random_state=0, **backend.options).fit(backend.asarray(x[:, None]))
    assert_allclose(model.inertia_, solve_by_recurrence(x.astype(float), 12), 1e-9)
    assert model.inertia_ < 0.999 * KMeans(12, random_state=0, refine=False).fit(x[:, None]).inertia_
    assert_consistent(backend, model, x[:, None])


def test_lists_integers_columns_and_mapped_files(tmp_path):
    values = [200, 1, 250, 3, 100]
    np.save(tmp_path / "x.npy", values)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for x in (values, np.array(values, np.uint8), np.array(values)[:, None], mapped):
        centers, labels, inertia = kmeans_1d(x, 3)
        assert (centers.tolist(), labels.tolist(), inertia) == ([2, 100, 225], [2, 0, 2, 0, 1], 1252)


def test_fewer_distinct_values_than_clusters():
    with pytest.warns(ConvergenceWarning, match="distinct clusters"):
        centers, labels, inertia = kmeans_1d([5, 1, 5, 1], 3)
    assert (np.sort(centers).tolist(), inertia) == (centers.tolist(), 0)
    assert centers[labels].tolist() == [5, 1, 5, 1]


@pytest.mark.parametrize(
    "x, k, message",
    [
        (np.ones((4, 2)), 2, r"shape \(n,\) or \(n, 1\)"),
        ([1, np.nan, 2], 2, "NaN at row 1"),
        ([], 1, "0 sample"),
        ([1, 2], 3, "n_samples=2"),
        ([1, 2], 0, "n_clusters"),
    ],
)
def test_bad_input(x, k, message):
    with pytest.raises(ValueError, match=message):
        kmeans_1d(x, k)
