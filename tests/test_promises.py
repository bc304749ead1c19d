"""Determinism, bounded memory, unmodified input, and safety with threads, forks and signals."""

import multiprocessing
import os
import pickle
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import joblib
import numpy as np
import pytest
from checks import fit
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

from gpukmeans import KMeans
from gpukmeans.datasets import blobs
from gpukmeans.kernels import threads

ROWS, _ = blobs(30_000, 4, 12, spread=3, random_state=0)


def get_result_bytes(model):
    arrays = [model.cluster_centers_, model.labels_, model.cluster_sizes_, model.cluster_inertia_]
    return [array.tobytes() for array in arrays], model.inertia_, model.history_


def make_seeded_model(kernels):
    return KMeans(12, random_state=0, max_iter=5, kernels=kernels, device="cpu", n_jobs=2)


@pytest.mark.parametrize(("n", "n_features", "dtype"), [(70_000, 3, "f8"), (9_000, 72, "f4")])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_same_bits_at_any_thread_count(kernels, n, n_features, dtype, weighted):
    X, _ = blobs(n, n_features, 12, spread=5, random_state=0, dtype=dtype)
    weights = np.random.default_rng(0).exponential(size=n) if weighted else None
    one, *others = (
        get_result_bytes(make_seeded_model(kernels).set_params(n_jobs=j).fit(X, sample_weight=weights))
        for j in (1, 2, 5)
    )
    assert others == [one, one]


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_one_seed_gives_one_answer_on_every_backend(backend, init, dtype):
    X, options = ROWS[:600].astype(dtype), {"n_clusters": 10, "init": init, "n_init": 2, "random_state": 5}
    model = KMeans(**options, **backend.options).fit(backend.asarray(X))
    expected = KMeans(**options, kernels="portable", device="cpu").fit(X)
    assert_array_equal(backend.numpy(model.labels_), expected.labels_)
    assert_allclose(backend.numpy(model.cluster_centers_), expected.cluster_centers_, rtol=1e-12)


def test_the_order_of_the_rows_changes_no_bit_of_a_center(backend):
    X = ROWS[:2000] * np.random.default_rng(0).lognormal(0, 2, (2000, 1))
    forward, backward = (fit(backend, rows, X[:5], max_iter=4) for rows in (X, X[::-1].copy()))
    assert_array_equal(backend.numpy(forward.cluster_centers_), backend.numpy(backward.cluster_centers_))


def measure_peak_bytes(X, k, kernels, **options):
    model = KMeans(k, init=X[:k], max_iter=3, kernels=kernels, device="cpu", n_jobs=2).set_params(**options)
    tracemalloc.start()
    try:
        model.fit(X).predict(X)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("n", "n_features", "k"),
    [
        (200_000, 64, 8),
        (15_000, 2, 5_000),
        pytest.param(10_000_000, 8, 16, marks=pytest.mark.slow),
        pytest.param(100_000, 8, 50_000, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_memory_is_bounded(kernels, n, n_features, k):
    X = np.random.default_rng(0).random((n, n_features), "f4")
    if kernels == "tuned":
        KMeans(k, init=X[:k], max_iter=3, kernels=kernels).fit(X[: max(k, 20_000)])  # compile first
    copies, per_row, centers, scratch = 5 * X.size, 64 * n, 16 * 8 * k * n_features, 2**26
    assert measure_peak_bytes(X, k, kernels) < copies + per_row + centers + scratch


@pytest.mark.parametrize(
    ("dtype", "order"), [("f4", "C"), ("f8", "C"), ("u1", "C"), ("f2", "C"), ("f4", "F")]
)
@pytest.mark.parametrize(("n_features", "k"), [(3, 40), (128, 600)])
def test_memory_grows_by_at_most_five_bytes_per_value(dtype, order, n_features, k):
    X = np.random.default_rng(0).integers(256, size=(40_000, n_features))
    options = {"init": "k-means++", "random_state": 0, "n_jobs": 1}
    KMeans(k, max_iter=3, refine=False, kernels="tuned").fit(X[:5000].astype(dtype))  # compile first
    half, full = (
        measure_peak_bytes(X[:n].astype(dtype, order), k, "tuned", **options) for n in (20_000, 40_000)
    )
    conversion = (
        4 * n_features if dtype == "f2" or order == "F" else 0
    )  # to C-ordered float32, which comes first
    assert (full - half) / 20_000 < conversion + 5 * n_features + 100


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_caller_s_arrays_are_neither_written_to_nor_kept(backend, dtype):
    originals = ROWS[:200].astype(dtype), np.full((3, 4), 50, dtype), np.linspace(0, 3, 200)
    X, start, weights = given = [backend.asarray(array.copy()) for array in originals]
    model = KMeans(3, init=start, copy_x=False, **backend.options).fit(X, sample_weight=weights)
    for result in [model.transform(X), model.cluster_centers_, KMeans.from_centers(start).cluster_centers_]:
        result *= 0
    for array, original in zip(given, originals, strict=True):
        assert_array_equal(backend.numpy(array), original)


def test_a_model_predicts_in_any_library(backend):
    X = ROWS[:200]
    model, host_model = fit(backend, X, X[:3]), KMeans(3, init=X[:3], kernels=backend.kernels).fit(X)
    assert_array_equal(model.predict(X), host_model.labels_, strict=True)
    assert_array_equal(backend.numpy(host_model.predict(backend.asarray(X))), host_model.labels_)
    assert b"cupy." not in pickle.dumps(model)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_fits_after_its_parent(kernels):
    expected = get_result_bytes(make_seeded_model(kernels).fit(ROWS))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert (
            get_result_bytes(pool.apply_async(make_seeded_model(kernels).fit, [ROWS]).get(timeout=300))
            == expected
        )


def test_fits_from_several_threads(kernels):
    shared = make_seeded_model(kernels).fit(ROWS)
    with ThreadPoolExecutor(4) as pool:
        fits = pool.map(lambda _: get_result_bytes(make_seeded_model(kernels).fit(ROWS)), range(4))
        labels = pool.map(shared.predict, [ROWS] * 4)
        assert list(fits) == [get_result_bytes(shared)] * 4
        assert all(np.array_equal(each, shared.labels_) for each in labels)


def test_overlapping_fits_leave_the_process_s_thread_limits_as_they_were():
    first_in, second_in = threading.Event(), threading.Event()

    def fit_pausing(arrived, wait):
        def init(X, k, random_state):
            arrived.set()
            wait()
            return X[:k]

        KMeans(2, init=init, n_init=1, n_jobs=1).fit(ROWS[:50])

    with ThreadPoolExecutor(1) as pool:
        before = threadpool_info()
        first = pool.submit(fit_pausing, first_in, lambda: second_in.wait(60))
        first_in.wait(60)
        fit_pausing(second_in, first.result)
        assert threadpool_info()[: len(before)] == before


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_a_blas_limit_applies_on_any_thread_and_outlasts_an_earlier_one():
    def run_on_worker(function, *args):
        return pool.submit(function, *args).result()

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        default_count, first, second = (
            threads.get_thread_count(None),
            threads.limit_blas_threads(1),
            threads.limit_blas_threads(1),
        )
        run_on_worker(first.__enter__)
        assert run_on_worker(get_blas_thread_counts) == {1}
        with second:
            run_on_worker(first.__exit__, None, None, None)
            assert get_blas_thread_counts() == {1}
            assert threads.get_thread_count(None) == default_count
        assert get_blas_thread_counts() == run_on_worker(get_blas_thread_counts) == {2}


def count_threads(n_jobs):
    with mock.patch.object(threads, "run_tasks", wraps=threads.run_tasks) as run:
        make_seeded_model("tuned").set_params(n_jobs=n_jobs).fit(np.tile(ROWS, (4, 1)))
    return max(call.args[2] for call in run.call_args_list)


def test_threads_obey_n_jobs_and_threadpoolctl():
    assert [count_threads(1), count_threads(3)] == [1, 3]
    with threadpool_limits(1):
        assert count_threads(None) == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_threads_obey_cpu_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert [count_threads(None), count_threads(-1)] == [1, 1]
    finally:
        os.sched_setaffinity(0, allowed)


def test_fits_in_joblib_workers():
    models = [make_seeded_model("portable"), make_seeded_model("tuned")]
    expected = [get_result_bytes(model.fit(ROWS)) for model in models]
    fits = joblib.Parallel(2, max_nbytes=1000)(joblib.delayed(model.fit)(ROWS) for model in models)
    assert list(map(get_result_bytes, fits)) == expected


def test_ctrl_c_stops_a_long_fit_and_the_next_one_works(kernels):
    expected = get_result_bytes(make_seeded_model(kernels).fit(ROWS))
    model = make_seeded_model(kernels).set_params(n_init=10_000)
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            model.fit(ROWS)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert get_result_bytes(model.set_params(n_init="auto").fit(ROWS)) == expected
