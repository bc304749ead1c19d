"""The choice of device for a job."""

import re

import array_api_compat as compat
import numpy as np

from gpukmeans.arrays import Array, get_gpu_index, get_namespace
from gpukmeans.kernels import cost_model, devices
from gpukmeans.kernels.backend import Backend
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.portable.assignment import AssignmentKernels

GPU_SECONDS = 10.0  # a job with a lower `portable_seconds` is never uploaded to a GPU
DEVICE_NAME = re.compile("auto|cpu|cuda(:[0-9]+)?")


def choose_backend(X: Array, job: ProblemSize, device: str, kernels: str, n_jobs: int | None) -> Backend:
    """The backend for `job` on the rows `X`, given the user's three settings."""
    if not (isinstance(device, str) and DEVICE_NAME.fullmatch(device)):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    if kernels not in ("auto", "portable", "tuned"):
        raise ValueError(f"kernels must be 'auto', 'portable' or 'tuned', not {kernels!r}.")
    kind, _, index = device.partition(":")
    input_index = get_gpu_index(X)
    if kind == "cuda" or (device == "auto" and input_index is not None):
        if reason := devices.get_cuda_unavailable_reason():
            raise RuntimeError(f"device={device!r} cannot be used: {reason}.")
        return _open_gpu(X, int(index) if index else input_index, kernels, job, n_jobs)
    if (
        device == "auto"
        and job.portable_seconds > GPU_SECONDS
        and (gpu := _open_gpu_if_faster(X, kernels, job, n_jobs))
    ):
        return gpu
    if device == "auto" and kernels != "tuned" and _should_keep_namespace(X, kernels):
        return Backend(get_namespace(X), compat.device(X), "cpu", kernels, job, n_jobs)
    return Backend(np, "cpu", "cpu", kernels, job, n_jobs)


def _open_gpu(X: Array, index: int | None, kernels: str, job: ProblemSize, n_jobs: int | None) -> Backend:
    from gpukmeans.kernels.cuda.backend import CudaBackend

    return CudaBackend.open(X, index, kernels, job, n_jobs)


def _open_gpu_if_faster(X: Array, kernels: str, job: ProblemSize, n_jobs: int | None) -> Backend | None:
    """The current GPU, if host rows are worth uploading. The estimate comes before the import of CuPy."""
    item_bytes = getattr(getattr(X, "dtype", None), "itemsize", 8)
    if not (
        kernels == "portable"
        or (job.tuned_on_gpu and cost_model.is_gpu_faster(job, item_bytes, n_jobs=n_jobs))
    ):
        return None
    if devices.get_cuda_unavailable_reason():
        return None
    gpu = _open_gpu(X, None, kernels, job, n_jobs)
    if kernels == "portable":
        return gpu
    is_in_memory = compat.is_array_api_obj(X) and not compat.is_lazy_array(X)
    is_faster = cost_model.is_gpu_faster(
        job, item_bytes, is_streamed=not (is_in_memory and gpu.can_hold(X)), n_jobs=n_jobs
    )
    return gpu if is_faster and gpu._select_tuned_class(AssignmentKernels) else None


def _should_keep_namespace(X: Array, kernels: str) -> bool:
    """Whether to compute in the library of `X`. A NumPy view is faster, so "portable" must be requested."""
    if kernels != "portable" or isinstance(X, np.ndarray) or not hasattr(X, "__array_namespace__"):
        return False
    return compat.is_writeable_array(X) and not compat.is_lazy_array(X)
