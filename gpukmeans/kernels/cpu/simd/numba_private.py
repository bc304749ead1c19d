"""Every private name and undocumented option of Numba that the kernels use.

tests/test_numba_private.py fails if a release of Numba changes one.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.cgutils import alloca_once_value, for_range, for_range_slice, get_or_insert_function
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global

__all__ = [
    "AbstractTemplate",
    "alloca_once_value",
    "for_range",
    "for_range_slice",
    "get_or_insert_function",
    "infer_global",
]

# Without Numba's runtime there is no allocation or reference counting, so code compiles and runs faster.
INLINE_OPTIONS: dict[str, Any] = {"forceinline": True, "_nrt": False}
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def get_target() -> tuple[str, frozenset[str]]:
    """The LLVM triple and CPU features that Numba compiles for. NUMBA_CPU_FEATURES overrides the host's."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, frozenset(name[1:] for name in features.split(",") if name.startswith("+"))


def jit_inline(function: Callable[..., Any]) -> Any:
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS | INLINE_OPTIONS)(function)


def jit_cached(function: Callable[..., Any], directory: Path | None) -> Any:
    """Compile `function` on first call, and cache the code in `directory` unless that is None."""
    with global_compiler_lock:
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(directory)
        try:
            compiled = numba.njit(cache=directory is not None, **_OPTIONS)(function)
        finally:
            numba.config.CACHE_DIR = previous
    # `load_overload` first imports Numba's whole compiler, which doubles the load time.
    compiled._cache.load_overload = getattr(compiled._cache, "_load_overload", compiled._cache.load_overload)
    return compiled


def read_cached_signatures(compiled: Any) -> list[tuple[Any, ...]]:
    """The argument types of each version of a `jit_cached` function on disk. This loads no code."""
    return [signature for signature, *_ in compiled._cache._cache_file._load_index()]
