"""The `backend` fixture runs a test once for each array library and kernel set."""

import os

# Idle BLAS and OpenMP threads must sleep, not spin, or parallel test processes slow each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

from dataclasses import dataclass
from functools import cache
from unittest import mock

import numpy as np
import pytest

from gpukmeans.kernels import backend as backend_module

pytest.register_assert_rewrite("checks")


@dataclass(frozen=True)
class ArrayBackend:
    library: str
    kernels: str
    device: str | None = None

    def asarray(self, values):
        """Host values as an array of this library, on its device. None stays None."""
        if values is None:
            return None
        values = np.asarray(values)
        if self.library == "numpy":
            return values
        xp = pytest.importorskip(self.library)
        if self.library == "cupy":
            return xp.asarray(values)
        if values.dtype == np.float16:
            pytest.skip("the array API has no float16")
        return xp.asarray(values, device=xp.Device(self.device))

    def numpy(self, result):
        """A result as a NumPy array, after checking that it came back in this library and on its device."""
        reference = self.asarray([0.0])
        assert type(result) is type(reference)
        assert result.device == reference.device
        return result if self.library == "numpy" else np.from_dlpack(result, device="cpu")

    @property
    def options(self):
        """Keyword arguments that make an estimator use this backend."""
        return {"kernels": self.kernels, "device": "cpu" if self.library == "numpy" else "auto"}


BACKENDS = [
    pytest.param(ArrayBackend("numpy", "portable"), id="numpy-portable"),
    pytest.param(ArrayBackend("numpy", "tuned"), id="numpy-tuned"),
    pytest.param(ArrayBackend("array_api_strict", "portable", "CPU_DEVICE"), id="strict"),
    pytest.param(ArrayBackend("array_api_strict", "portable", "device1"), id="strict-device1"),
    pytest.param(ArrayBackend("cupy", "portable"), id="cupy-portable", marks=pytest.mark.gpu),
    pytest.param(ArrayBackend("cupy", "tuned"), id="cupy-tuned", marks=pytest.mark.gpu),
]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=["portable", "tuned"])
def kernels(request):
    """For tests about NumPy or other host input."""
    return request.param


@cache
def get_no_gpu_reason():
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        return f"no CUDA device: {error}".splitlines()[0]
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := get_no_gpu_reason()):
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fail the "tuned" case of a test if it ran kernels but no tuned one: it only repeats "portable"."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if parameters.get("kernels", getattr(parameters.get("backend"), "kernels", None)) != "tuned":
        return (yield)
    get, outcomes = backend_module.Backend.get, set()

    def get_and_record(backend, interface):
        instance = get(backend, interface)
        outcomes.add(backend.kernels == "tuned" and type(instance) is not interface)
        return instance

    with mock.patch.object(backend_module.Backend, "get", get_and_record):
        result = yield
    assert outcomes != {False}, "kernels='tuned' selected no tuned kernel"
    return result
