"""The disk cache of compiled kernels."""

import functools
import hashlib
import os
import sys
import tempfile
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import platformdirs

from gpukmeans import __version__


@functools.cache
def get_cache_directory() -> Path | None:
    """The cache directory of this installation, or None if it is not writable."""
    # Numba checks only a kernel's own source file for changes, not the primitives that it inlines.
    simd_directory = Path(__file__).parent / "cpu" / "simd"
    digest = hashlib.sha256(f"{simd_directory} {sys.version}".encode())
    for source in sorted(simd_directory.glob("*.py")):
        digest.update(source.read_bytes())
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("gpukmeans")
    directory = Path(root, f"{__version__}-{digest.hexdigest()[:12]}")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return None
    return directory


def is_compiled(probe: str, dtype: np.dtype) -> bool:
    """Whether Numba's cache holds a CPU kernel for rows that are stored as `dtype`.

    `probe` is "module.kernel:parameter", where the parameter is the array whose dtype follows the input's.
    A kernel that has one signature for all inputs is "module.kernel".
    """
    if "gpukmeans.kernels.cpu" not in sys.modules and _is_cache_empty():
        return False
    kernel, index, signatures = _load_probe(probe)
    bit_count = 64 if dtype == np.uint8 and probe.endswith(":centers") else 8 * dtype.itemsize
    return any(
        index is None or signature[index].dtype.bitwidth == bit_count
        for signature in (*signatures, *kernel.overloads)
    )


def _is_cache_empty() -> bool:
    directory = get_cache_directory()
    return directory is None or not any(directory.glob("*/*.nbi"))


@functools.cache
def _load_probe(probe: str) -> tuple[Any, int | None, list[Any]]:
    """The kernel, the index of the parameter, and the signatures on disk. This compiles nothing."""
    name, _, parameter = probe.partition(":")
    kernel = resolve_name(f"gpukmeans.kernels.cpu.{name.replace('.', ':')}")
    index = kernel.py_func.__code__.co_varnames.index(parameter) if parameter else None
    read_signatures = resolve_name("gpukmeans.kernels.cpu.simd.numba_private:read_cached_signatures")
    return kernel, index, read_signatures(kernel) if get_cache_directory() else []
