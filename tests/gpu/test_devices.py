"""The estimate behind device="auto", and the reasons given for an unusable driver, CuPy or Triton."""

import os
import sys
from types import SimpleNamespace

import pytest

from gpukmeans.kernels import cost_model, devices
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.report import describe_backends

MEDIUM_JOB = ProblemSize(10**6, 128, 1024, "f", 40)


@pytest.mark.parametrize(
    ("job", "is_streamed", "expected"),
    [
        (ProblemSize(272, 2, 2, "d", 40), False, False),
        (ProblemSize(10**6, 16, 10, "f", 40), False, False),
        (ProblemSize(10**7, 128, 4096, "f", 40), False, True),
        (ProblemSize(10**8, 128, 8, "f", 1), False, False),  # the upload takes longer than the CPU's one pass
        (ProblemSize(10**9, 128, 8, "f", 40), True, False),
        (ProblemSize(10**9, 128, 65536, "f", 40), True, True),
    ],
)
def test_whether_a_gpu_is_faster_than_sixteen_cores(job, is_streamed, expected):
    assert cost_model.is_gpu_faster(job, 4, is_streamed, n_jobs=16) == expected


def test_the_estimate_counts_n_jobs():
    assert cost_model.is_gpu_faster(MEDIUM_JOB, 4, n_jobs=1)
    assert not cost_model.is_gpu_faster(MEDIUM_JOB, 4, n_jobs=256)


def test_the_estimate_counts_the_cpu_affinity(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 256)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
    assert cost_model.is_gpu_faster(MEDIUM_JOB, 4)


def install_cupy_stub(monkeypatch, driver_version, error=None):
    def count_devices():
        if error:
            raise RuntimeError(error)
        return 1

    runtime = SimpleNamespace(getDeviceCount=count_devices, driverGetVersion=lambda: driver_version)
    cuda = SimpleNamespace(runtime=runtime, Device=lambda index: SimpleNamespace(compute_capability="90"))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__version__="14.2.0", cuda=cuda))


@pytest.mark.parametrize(
    ("driver_version", "error", "expected"),
    [
        (12040, "cudaErrorInsufficientDriver", "the driver supports CUDA 12.4, which is too old"),
        (0, "cudaErrorInsufficientDriver", "no CUDA device or driver was found"),
        (13000, "cudaErrorNoDevice", "no CUDA device or driver was found (cudaErrorNoDevice)"),
    ],
)
def test_the_report_names_an_unusable_driver(monkeypatch, driver_version, error, expected):
    install_cupy_stub(monkeypatch, driver_version, error)
    monkeypatch.setattr(
        devices, "get_cuda_unavailable_reason", devices.get_cuda_unavailable_reason.__wrapped__
    )
    assert describe_backends()[-1].startswith(f"cuda: unavailable: {expected}")


def test_a_cupy_that_fails_to_import_is_not_reported_as_missing(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libnvrtc.so.13: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    assert devices.get_cuda_unavailable_reason.__wrapped__().startswith(
        "CuPy cannot be imported (libnvrtc.so.13"
    )


@pytest.fixture
def triton(monkeypatch):
    triton = pytest.importorskip("triton")
    # Setting a knob also sets its environment variable.
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", triton.knobs.nvidia.ptxas_blackwell.path)
    yield triton
    del triton.knobs.nvidia.ptxas_blackwell


def test_an_old_triton_is_named(monkeypatch, triton):
    install_cupy_stub(monkeypatch, 13000)
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    assert devices.get_triton_unavailable_reason.__wrapped__(0) == "Triton 3.5.1 is older than 3.6"


def test_a_triton_that_is_too_new_for_the_driver_is_named(monkeypatch, triton):
    install_cupy_stub(monkeypatch, 11080)
    reason = devices.get_triton_unavailable_reason.__wrapped__(0)
    assert f"Triton {triton.__version__} compiles for CUDA" in reason and "only CUDA 11.8" in reason


def test_a_cuda_12_driver_gets_the_cuda_12_assembler(monkeypatch, triton):
    from triton.backends.nvidia.compiler import get_ptxas

    if not get_ptxas(80).version.startswith("12."):
        pytest.skip("this Triton has no assembler for CUDA 12")
    install_cupy_stub(monkeypatch, 12040)
    assert devices.get_triton_unavailable_reason.__wrapped__(0) is None
    assert get_ptxas(90).version.startswith("12.")
