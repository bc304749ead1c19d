"""Whole fits on a GPU: devices, streams, memory, the self check and the fallback."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukmeans import KMeans, MiniBatchKMeans, SoftKMeans, kmeans_plusplus
from gpukmeans.datasets import blobs
from gpukmeans.kernels import devices
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.report import describe_backends

pytestmark = pytest.mark.gpu

X = blobs(120, 12, 4, spread=4, random_state=0)[0].astype("f4")


@pytest.fixture
def cupy():
    import cupy

    return cupy


def model(**options):
    return KMeans(4, **{"init": X[:4], "max_iter": 3, **options})


def assert_as_on_the_cpu(fitted, rows=X, weights=None):
    on_cpu = KMeans(**{**fitted.get_params(), "device": "cpu", "kernels": "portable"}).fit(
        rows, sample_weight=weights
    )
    for name in "labels_", "cluster_centers_", "cluster_sizes_", "cluster_inertia_":
        found = getattr(fitted, name)
        assert_array_equal(found if isinstance(found, np.ndarray) else found.get(), getattr(on_cpu, name))
    assert fitted.n_iter_ == on_cpu.n_iter_


def test_host_rows_give_the_cpu_s_bits_on_the_host():
    weights = np.random.default_rng(0).random(len(X))
    fitted = model(init="k-means++", refine=False, random_state=0, device="cuda").fit(
        X, sample_weight=weights
    )
    assert fitted.backend_ == "cuda:0 (cupy), tuned kernels"
    assert type(fitted.labels_) is type(fitted.cluster_centers_) is np.ndarray
    assert_as_on_the_cpu(fitted, weights=weights)


def test_an_empty_cluster_restarts_as_on_the_cpu():
    assert_as_on_the_cpu(model(init=X[[0, 0, 1, 2]], device="cuda").fit(X))


def test_seeds_drawn_in_batches_are_the_cpu_s(monkeypatch):
    monkeypatch.setattr("gpukmeans.core.kmeans_plusplus.BATCH_FROM_ITEMS", 0)
    monkeypatch.setattr("gpukmeans.core.kmeans_plusplus.SMALL_ITEMS", 0)
    on_gpu, on_cpu = (
        kmeans_plusplus(X, 13, n_local_trials=2, random_state=0, device=device)[1]
        for device in ("cuda", "cpu")
    )
    assert_array_equal(on_gpu, on_cpu)


def test_rows_on_the_last_device_stay_there_and_on_the_caller_s_stream(cupy):
    last = cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(last):
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream:
            rows = cupy.asarray(np.asfortranarray(X))
            with cupy.cuda.Device(0):
                fitted = model().fit(rows)
                assert cupy.cuda.Device().id == 0
            assert fitted.backend_ == f"cuda:{last} (cupy), tuned kernels"
            assert fitted.labels_.device.id == fitted.cluster_centers_.device.id == last
            assert_as_on_the_cpu(fitted)
            assert_array_equal(rows.get(), X)


def test_a_device_is_chosen_by_number(cupy):
    count = cupy.cuda.runtime.getDeviceCount()
    fitted = model(device=f"cuda:{count - 1}", max_iter=1).fit(cupy.asarray(X))
    assert fitted.backend_.startswith(f"cuda:{count - 1}")
    assert fitted.labels_.device.id == 0
    with pytest.raises(RuntimeError, match=f"the last device is cuda:{count - 1}"):
        model(device=f"cuda:{count}").fit(X)


def test_auto_sends_only_large_jobs_to_the_gpu(monkeypatch):
    monkeypatch.setattr("gpukmeans.kernels.dispatch.GPU_SECONDS", 0)
    assert model().fit(X).backend_.startswith("cpu")
    monkeypatch.setattr("gpukmeans.kernels.cost_model.MIN_SPEEDUP", 0)
    assert model(max_iter=1).fit(X).backend_.startswith("cuda")
    for launch_bound in model(metric="manhattan"), MiniBatchKMeans(4), SoftKMeans(4, max_iter=1):
        assert launch_bound.fit(X).backend_.startswith("cpu")


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_host_rows_that_do_not_fit_stream_through(monkeypatch, metric):
    from gpukmeans.kernels.cuda.backend import CudaBackend

    sizes, store = [], CudaBackend.store
    monkeypatch.setattr(CudaBackend, "can_hold", lambda self, rows: False)
    monkeypatch.setattr(CudaBackend, "store", lambda self, rows: sizes.append(len(rows)) or store(self, rows))
    monkeypatch.setattr("gpukmeans.data.streamed.MAX_BLOCK_ROWS", 70)
    fitted = model(
        init="k-means++", refine=False, max_iter=2, metric=metric, random_state=0, device="cuda"
    ).fit(X)
    assert fitted.backend_ == "cuda:0 (cupy), tuned kernels"
    assert 70 in sizes and len(X) not in sizes
    on_cpu = KMeans(**{**fitted.get_params(), "device": "cpu", "kernels": "portable"}).fit(X)
    assert_array_equal(fitted.labels_, on_cpu.labels_)
    assert_array_equal(fitted.cluster_centers_, on_cpu.cluster_centers_)


def test_free_memory_decides_what_is_held():
    from gpukmeans.kernels.cuda.backend import CudaBackend

    backend = CudaBackend.open(X, None, "auto", ProblemSize(*X.shape, 4, "f"), None)
    assert backend.can_hold(X)
    assert not backend.can_hold(np.broadcast_to(X[0], (10**11, 12)))
    backend.job = backend.job._replace(output_columns=10**10)
    assert not backend.can_hold(X)


@pytest.mark.parametrize(("model_class", "method"), [(KMeans, "transform"), (SoftKMeans, "predict_proba")])
def test_a_wide_result_streams_in_blocks_that_fit(monkeypatch, model_class, method):
    from gpukmeans.kernels.cuda.backend import CudaBackend

    shapes, download = [], CudaBackend.download
    monkeypatch.setattr(CudaBackend, "can_hold", lambda self, rows: not self.job.output_columns)
    monkeypatch.setattr(
        CudaBackend, "download", lambda self, array: shapes.append(array.shape) or download(self, array)
    )
    monkeypatch.setattr("gpukmeans.data.streamed.VIEW_BLOCK_BYTES", 8 * 20 * 50)
    fitted = model_class(20, init=X[:20], max_iter=1, device="cpu", kernels="portable").fit(X)
    expected = getattr(fitted, method)(X)
    assert_allclose(getattr(fitted.set_params(device="cuda"), method)(X), expected, rtol=1e-5, atol=1e-7)
    assert shapes[:3] == [(50, 20), (50, 20), (20, 20)]


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr("gpukmeans.kernels.cuda.self_test._failure_reasons", {})


def test_info_runs_the_self_check(monkeypatch, cupy, unchecked):
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 1)
    portable, tuned = describe_backends()[2:]
    assert portable.startswith("cuda:0, portable kernels: available")
    assert tuned.startswith("cuda:0, tuned kernels: available") and "self check passed" in tuned


@pytest.mark.parametrize(("dtype", "width"), [("bool", 2), ("bfloat16", 3)])
def test_unusual_types_pass_the_self_check(cupy, unchecked, dtype, width):
    pytest.importorskip("ml_dtypes")
    rows = np.maximum(X[:, :width], 0).astype(dtype)
    fitted = KMeans(2, max_iter=1, random_state=0).fit(cupy.asarray(rows))
    assert fitted.backend_ == "cuda:0 (cupy), tuned kernels"
    assert_as_on_the_cpu(fitted, rows.astype(fitted.cluster_centers_.dtype))


def test_the_self_check_catches_wrong_labels(monkeypatch, unchecked):
    from gpukmeans.kernels.cuda import launch

    def load_without_recheck(variant, device, load=launch.load):
        return (lambda *args: None) if variant.program.__name__ == "recheck_kernel" else load(variant, device)

    monkeypatch.setattr(launch, "load", load_without_recheck)
    with pytest.warns(RuntimeWarning, match="failed their self check on labels"):
        fitted = model(device="cuda").fit(X)
    assert "failed their self check" in fitted.backend_
    assert_as_on_the_cpu(fitted)


def test_the_self_check_catches_a_compiler_that_fails(monkeypatch, unchecked):
    def refuse(variant, device):
        raise OSError("ptxas was not found")

    monkeypatch.setattr("gpukmeans.kernels.cuda.launch.load", refuse)
    with pytest.warns(RuntimeWarning, match="ptxas was not found"):
        fitted = model(device="cuda", kernels="tuned").fit(X)
    assert fitted.backend_.startswith("cuda:0 (cupy), portable kernels (the Triton kernels cannot run")
    assert_as_on_the_cpu(fitted)
    assert "unavailable, so the portable kernels run" in describe_backends()[3]


def test_without_triton_the_portable_kernels_run_and_say_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(
        devices, "get_triton_unavailable_reason", devices.get_triton_unavailable_reason.__wrapped__
    )
    fitted = model(device="cuda").fit(X)
    assert fitted.backend_ == "cuda:0 (cupy), portable kernels (Triton is not installed)"
    assert_as_on_the_cpu(fitted)
    assert describe_backends()[3].endswith("Triton is not installed")
