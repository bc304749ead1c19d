"""Small helpers for code that runs on any array library."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import array_api_compat as compat
import numpy as np

type Array = Any  # the array API has no type that NumPy, CuPy and the rest all declare
type Namespace = Any

SCRATCH_ITEMS = 1 << 19  # items in one temporary array of a portable kernel

_scratch_factor = ContextVar("scratch_factor", default=1)


def get_namespace(array: Array) -> Namespace:
    """The array-API namespace of `array`. NumPy conforms by itself, and is faster without the wrapper."""
    return np if isinstance(array, np.ndarray) else compat.array_namespace(array)


def get_gpu_index(array: Array) -> int | None:
    """The CUDA device that holds `array`, if one does."""
    if compat.is_cupy_array(array):
        return array.device.id
    return array.device.index if compat.is_torch_array(array) and array.is_cuda else None


def to_numpy(array: Array) -> np.ndarray:
    """`array` on the host, without a copy where it is there already."""
    if isinstance(array, (np.ndarray, np.generic)) or not compat.is_array_api_obj(array):
        return np.asarray(array)
    if compat.is_cupy_array(array):
        with array.device:  # or CuPy copies on the current device's stream, ahead of this one's work
            return (array.astype(np.float32) if array.dtype.name == "bfloat16" else array).get()
    if compat.is_dask_array(array):
        return to_numpy(array.compute())
    if compat.is_torch_array(array):
        tensor = array.detach().cpu()
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    return np.from_dlpack(array, device="cpu")


def convert_like(values: Array, reference: Array) -> Array:
    """`values` in the library and on the device of `reference`."""
    xp = get_namespace(reference)
    gpu_index = get_gpu_index(reference)
    if gpu_index is not None and gpu_index == get_gpu_index(values) and type(values) is not type(reference):
        return xp.from_dlpack(values)
    if type(values) is not type(reference) or gpu_index != get_gpu_index(values):
        values = to_numpy(values)
    return xp.asarray(values, device=compat.device(reference))


def as_float64(array: Array) -> Array:
    xp = get_namespace(array)
    return xp.astype(array, xp.float64, copy=False)


def get_numpy_dtype(array: Array) -> np.dtype:
    """The NumPy dtype with the same name as `array.dtype`."""
    dtype = array.dtype
    return dtype if isinstance(dtype, np.dtype) else np.dtype(str(dtype).rpartition(".")[2])


def get_storage_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which CPU kernels read rows of `dtype`: uint8, float32 or float64."""
    if dtype.kind in "bu" and dtype.itemsize == 1:
        return np.dtype(np.uint8)
    return np.dtype(np.float32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else np.float64)


@contextlib.contextmanager
def scale_scratch(factor: int) -> Iterator[None]:
    """Multiply the default slice size of `slice_rows` by `factor`, in this thread."""
    token = _scratch_factor.set(factor)
    try:
        yield
    finally:
        _scratch_factor.reset(token)


def slice_rows(n_rows: int, items_per_row: int, items: int | None = None) -> Iterator[slice]:
    """Consecutive slices of rows, each holding about `items` items."""
    items = SCRATCH_ITEMS * _scratch_factor.get() if items is None else items
    step = max(1, items // max(1, items_per_row))
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def concat(chunks: list[Array]) -> Array:
    return chunks[0] if len(chunks) == 1 else get_namespace(chunks[0]).concat(chunks)
