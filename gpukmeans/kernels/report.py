"""The report of `gpukmeans info`: which devices and kernels work, and why the others do not."""

import warnings
from importlib.metadata import version

from gpukmeans.kernels import devices
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.threads import get_thread_count


def describe_backends() -> list[str]:
    """One line for each backend."""
    lines = [
        f"cpu, portable kernels: available (NumPy {version('numpy')})",
        f"cpu, tuned kernels: available (Numba {version('numba')}, {get_thread_count(None)} threads)",
    ]
    if reason := devices.get_cuda_unavailable_reason():
        return [*lines, f"cuda: unavailable: {reason}"]
    import cupy

    return lines + [
        line for index in range(cupy.cuda.runtime.getDeviceCount()) for line in _describe_gpu(index)
    ]


def _describe_gpu(index: int) -> list[str]:
    import cupy

    properties = cupy.cuda.runtime.getDeviceProperties(index)
    description = (
        f"{properties['name'].decode()}, {properties['totalGlobalMem'] / 2**30:.0f} GiB, "
        f"CuPy {cupy.__version__}, driver for CUDA {devices.format_version(devices.get_driver_version())}"
    )
    reason = devices.get_triton_unavailable_reason(index) or _run_self_tests(index)
    if reason:
        tuned = f"unavailable, so the portable kernels run: {reason}"
    else:
        import triton

        tuned = f"available (Triton {triton.__version__}, self check passed)"
    return [
        f"cuda:{index}, portable kernels: available ({description})",
        f"cuda:{index}, tuned kernels: {tuned}",
    ]


def _run_self_tests(index: int) -> str | None:
    """Why the tuned kernels fail on GPU `index`, or None."""
    from gpukmeans.kernels.cuda import self_test
    from gpukmeans.kernels.cuda.backend import CudaBackend

    backend = CudaBackend.open(None, index, "tuned", ProblemSize(1, 16, 16, "float32"), None)
    with warnings.catch_warnings(action="ignore"):  # the report says the same
        for interface in self_test.REPORTED_FAMILIES:
            backend.get(interface)
    return backend.fallback_reason
