"""Budgets for the transfers and launches of a mini-batch step, which only the CuPy stub can count."""

import cupy
import numpy as np
import pytest

from gpukmeans import MiniBatchKMeans

pytestmark = pytest.mark.gpu

K, BATCH_SIZE = 3, 200
X = np.random.default_rng(0).normal(size=(BATCH_SIZE, 12)).astype(np.float32)


def count_fit(step_count, init=X[:K], sample_weight=None, **options):
    options |= {"batch_size": BATCH_SIZE, "max_iter": step_count, "compute_labels": False, "random_state": 0}
    rows = cupy.asarray(X)
    cupy.counts.clear()
    assert (
        MiniBatchKMeans(K, init=init, **options).fit(rows, sample_weight=sample_weight).n_steps_ == step_count
    )
    return cupy.counts.copy()


@pytest.mark.parametrize("options", [{}, {"tol": 1e-12}, {"sample_weight": np.arange(BATCH_SIZE)}])
def test_a_step_waits_once_for_a_few_values(options):
    step = count_fit(3, **options) - count_fit(2, **options)
    assert step["waits"] == 1
    assert step["downloaded bytes"] <= 8 * (K + 2)
    assert step["launches"] <= 10
    assert step["calls"] <= 20


def test_reassignment_downloads_only_the_costs_of_a_few_candidates():
    with_idle_center = np.vstack([X[: K - 1], np.full((1, 12), 99)])
    extra = count_fit(1, with_idle_center) - count_fit(1)
    assert 0 < extra["downloaded bytes"] <= 8 * 4


@pytest.mark.parametrize("is_weighted", [False, True])
def test_partial_fit_downloads_nothing_for_each_row(is_weighted):
    rows, weights = cupy.asarray(X), cupy.asarray(np.full(BATCH_SIZE, 0.3)) if is_weighted else None
    model = MiniBatchKMeans(K, init=X[:K], compute_labels=False).partial_fit(rows, sample_weight=weights)
    cupy.counts.clear()
    model.partial_fit(rows, sample_weight=weights)
    assert cupy.counts["downloaded bytes"] < BATCH_SIZE
    assert cupy.counts["waits"] <= (4 if is_weighted else 2)  # all but one validate the input
