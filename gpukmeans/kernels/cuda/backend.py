"""The backend for one CUDA device: its stream, its memory, and whether its kernels can be trusted."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import util
from types import SimpleNamespace
from typing import Any, Self

import array_api_compat as compat
import numpy as np

from gpukmeans.arrays import Array, get_gpu_index, scale_scratch, to_numpy
from gpukmeans.kernels import devices
from gpukmeans.kernels.backend import Backend, Interface
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.registry import get_tuned_class

SCRATCH_FACTOR = 16  # portable kernels need larger pieces here, or launches take longer than the work
RESERVED_BYTES = 1 << 30  # for scratch and the centers
MIN_STAGED_BYTES = 8 << 20  # smaller copies are left to CuPy, whose uploads do not wait for the stream


@dataclass(eq=False)
class CudaBackend(Backend):
    stream: Any = None  # torch's current one for a tensor here; None leaves CuPy's current one in place
    fallback_reason: str | None = None  # why the tuned kernels cannot run

    @classmethod
    def open(cls, X: Array, index: int | None, kernels: str, job: ProblemSize, n_jobs: int | None) -> Self:
        """On device `index`, or with None on the current one."""
        import cupy
        from array_api_compat import cupy as xp

        if index is not None and index >= (count := cupy.cuda.runtime.getDeviceCount()):
            raise RuntimeError(f"device='cuda:{index}' cannot be used: the last device is cuda:{count - 1}.")
        gpu = cupy.cuda.Device(index)
        backend = cls(xp, gpu, f"cuda:{gpu.id}", kernels, job, n_jobs)
        if compat.is_torch_array(X) and get_gpu_index(X) == gpu.id:
            import torch

            handle = torch.cuda.current_stream(gpu.id).cuda_stream
            foreign = SimpleNamespace(__cuda_stream__=lambda: (0, handle))  # older torch lacks the protocol
            backend.stream = cupy.cuda.Stream.from_external(foreign) if handle else cupy.cuda.Stream.null
        return backend

    def __str__(self) -> str:
        if not self.fallback_reason:
            return super().__str__()
        return (
            f"{super().__str__()}{', then portable ones' if self.ran_tuned else ''} ({self.fallback_reason})"
        )

    def _select_tuned_class(self, interface: type[Interface]) -> type[Interface] | None:
        self.fallback_reason = self.fallback_reason or devices.get_triton_unavailable_reason(self.device.id)
        if self.fallback_reason or not (tuned := get_tuned_class("cuda", interface)):
            return None
        from gpukmeans.kernels.cuda import self_test

        self.fallback_reason = self_test.get_failure_reason(self, interface, tuned)
        return None if self.fallback_reason else tuned

    def asarray(self, values: Array, dtype: Any = None) -> Array:
        if get_gpu_index(values) != self.device.id:
            values = to_numpy(values)  # from another device too: the two streams are not ordered
            dtype = _get_device_dtype(values.dtype) if dtype is None else np.dtype(dtype)
            if values.size * dtype.itemsize >= MIN_STAGED_BYTES:
                return self.prepare_upload(values.shape, dtype)(values)
            values = np.asarray(values, dtype, order="C")
        elif compat.is_torch_array(values):
            tensor = values.detach()
            if "bfloat16" in str(tensor.dtype) and not util.find_spec("ml_dtypes"):
                tensor = tensor.float()  # CuPy has bfloat16 only through that package
            with self.activated():
                values = self.xp.from_dlpack(tensor)
        return self.xp.asarray(values, dtype=dtype, device=self.device)

    def store(self, X: Array) -> Array:
        stored = self.asarray(X)
        return stored if stored.flags.c_contiguous else self.xp.ascontiguousarray(stored)

    def prepare_upload(self, shape: tuple[int, ...], dtype: np.dtype) -> Callable[[np.ndarray], Array]:
        """Allocate an array, and return a function that fills it from a host array and returns it.

        Any thread may call that function. Its copy overlaps with the work that is queued after this call.
        """
        from gpukmeans.kernels.cuda.transfers import StagedTransfer

        with self.activated():
            return StagedTransfer(self.xp.empty(shape, dtype=_get_device_dtype(dtype)), self.threads).upload

    def download(self, array: Array) -> np.ndarray:
        """Like `to_numpy`, and faster for a large array on this device."""
        if not compat.is_cupy_array(array) or array.nbytes < MIN_STAGED_BYTES or array.dtype.kind == "V":
            return to_numpy(array)
        from gpukmeans.kernels.cuda.transfers import StagedTransfer

        result = np.empty(array.shape, array.dtype)
        with self.activated():
            StagedTransfer(self.store(array), self.threads).download(result)
        return result

    @functools.cached_property
    def halt_flag(self) -> Array:
        """One int32. While it is set, queued searches and sums return at once."""
        return self.zeros(1, np.int32)

    def read(self, arrays: Sequence[Array], while_waiting: Callable[[], object]) -> Array:
        import cupy

        stacked = self.xp.stack(arrays) if len(arrays) > 1 else arrays[0][None]
        pinned = cupy.cuda.alloc_pinned_memory(stacked.nbytes)  # a copy to other memory would block
        host = np.frombuffer(pinned, stacked.dtype, stacked.size).reshape(stacked.shape)
        stacked.get(out=host, blocking=False)
        copied = cupy.cuda.get_current_stream().record()
        try:
            while_waiting()
        finally:
            copied.synchronize()
        return host.copy()

    def can_hold(self, X: Array) -> bool:
        if get_gpu_index(X) is not None:
            return True
        n_rows, n_features = X.shape
        item_bytes = getattr(X.dtype, "itemsize", 8)  # the array API does not require it
        copied = 4 if "float" in str(X.dtype) and item_bytes <= 4 else 8  # in the type of centers
        # The rows, or their unit copy, beside the float16 codes and seeding's table; then lists and bounds.
        row_bytes = n_features * (copied + max(item_bytes, 4)) + 300 + 8 * self.job.output_columns
        with self.activated():
            free = self.device.mem_info[0] + self.xp.get_default_memory_pool().free_bytes()
        return n_rows * row_bytes <= max(free - RESERVED_BYTES, free // 2)

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        with self.device, self.stream or contextlib.nullcontext(), scale_scratch(SCRATCH_FACTOR):
            yield


def _get_device_dtype(dtype: np.dtype) -> np.dtype:
    """CuPy has neither long doubles nor foreign byte orders."""
    if dtype.itemsize > 8:
        return np.dtype(np.float64)
    return dtype if dtype.isnative else dtype.newbyteorder("=")
