"""Tests of what only the stub can count: where work is queued, and how often the host waits for it."""

from dataclasses import replace

import cupy
import numpy as np
import pytest

from gpukmeans import KMeans, kmeans_plusplus
from gpukmeans.datasets import blobs
from gpukmeans.kernels.cuda.backend import CudaBackend

pytestmark = pytest.mark.gpu

X = blobs(100, 12, 1, random_state=0)[0].astype("f4")


def test_all_work_goes_to_the_rows_device_and_the_current_stream():
    with cupy.cuda.Device(1), cupy.cuda.Stream() as stream:
        rows = cupy.asarray(X)
        cupy.streams.clear()
        with cupy.cuda.Device(0):
            KMeans(2, max_iter=1, random_state=0).fit(rows).predict(rows)
            KMeans(2, max_iter=1, random_state=0, device="cpu").fit(rows)
    assert cupy.streams == {(1, stream.ptr)}


def test_iter_fit_reads_each_state_on_a_tensor_s_stream(monkeypatch):
    stream, open_backend = cupy.cuda.Stream(), CudaBackend.open
    monkeypatch.setattr(CudaBackend, "open", lambda *args: replace(open_backend(*args), stream=stream))
    cupy.streams.clear()
    list(KMeans(2, init=X[:2], max_iter=1, device="cuda").iter_fit(X))
    assert cupy.streams == {(0, stream.ptr)}


@pytest.fixture(autouse=True)
def ignore_elapsed_time(monkeypatch):
    """The interpreter is so slow that every iteration would get its own wait."""
    for module in "core.lloyd", "kernels.cuda.seeding":
        monkeypatch.setattr(f"gpukmeans.{module}.MAX_QUEUED_SECONDS", np.inf)


def count_waits(call):
    cupy.counts.clear()
    result = call()
    return cupy.counts["waits"], result


@pytest.mark.parametrize(("metric", "max_waits"), [("euclidean", 10), ("cosine", 12)])
def test_forty_iterations_wait_a_few_times(metric, max_waits):
    # Rows along an arc, with all centers at one end, converge slowly.
    angles = np.linspace(0, 2, 500)
    rows = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    model, on_device = KMeans(8, init=rows[:8], max_iter=40, tol=0, metric=metric), cupy.asarray(rows)
    wait_count, _ = count_waits(lambda: model.fit(on_device))
    assert model.n_iter_ == 40
    assert wait_count <= max_waits


def test_seeding_waits_less_than_once_for_sixteen_seeds(monkeypatch):
    monkeypatch.setattr("gpukmeans.core.kmeans_plusplus.SMALL_ITEMS", 0)
    rows = blobs(200, 2, 1, random_state=0)[0]
    on_device = cupy.asarray(rows)
    wait_count, (_, seeds) = count_waits(
        lambda: kmeans_plusplus(on_device, 64, n_local_trials=2, random_state=0)
    )
    assert seeds.get().tolist() == kmeans_plusplus(rows, 64, n_local_trials=2, random_state=0)[1].tolist()
    assert wait_count <= 64 / 16


def test_long_iterations_are_not_queued(monkeypatch):
    model, rows = KMeans(3, init=X[:3, :2], max_iter=4, tol=0), cupy.asarray(X[:, :2])
    queued_count, _ = count_waits(lambda: model.fit(rows))
    monkeypatch.setattr("gpukmeans.core.lloyd.MAX_QUEUED_SECONDS", 0)
    assert count_waits(lambda: model.fit(rows))[0] == queued_count + model.n_iter_ - 1 > queued_count


def test_predict_on_device_rows_waits_once():
    rows = cupy.asarray(X)
    model = KMeans(3, init=X[:3], max_iter=1).fit(rows)
    assert count_waits(lambda: model.predict(rows))[0] == 1
