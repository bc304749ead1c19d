"""The decorators of CPU kernels, the properties of the target processor, and array arguments for kernels."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpukmeans.kernels.cpu.simd.numba_private import get_target, jit_cached, jit_inline
from gpukmeans.kernels.jit_cache import get_cache_directory

TRIPLE, FEATURES = get_target()
LANES = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 4  # float32 values in a register
REGISTERS = 16 if TRIPLE.startswith("x86") and LANES < 16 else 32
HAS_FMA = "fma" in FEATURES or not TRIPLE.startswith("x86")
HAS_INT8_DOT = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES
CACHE_LINE = 64


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It is cached on disk, releases the GIL, and cannot allocate."""
    return jit_cached(function, get_cache_directory())


def helper(function: Callable[..., Any]) -> Any:
    """A function that is inlined into kernels. Python cannot call it."""
    return jit_inline(function)


def as_readonly(array: np.ndarray) -> np.ndarray:
    """A read-only view, so that one compiled kernel accepts writable and read-only input."""
    view = array.view(np.ndarray)
    view.setflags(write=False)
    return view


def as_contiguous(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """Like `as_readonly`, but copied if `array` is not C-ordered or not of `dtype`."""
    return as_readonly(np.ascontiguousarray(array, dtype))


def empty_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An uninitialized array that starts on a cache line."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % CACHE_LINE
    return np.ndarray(shape, dtype, memory, offset)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
