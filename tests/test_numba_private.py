"""Numba's private names and undocumented options are confined to one module, and behave as it assumes."""

import re
from pathlib import Path

import numba
import numpy as np
import pytest

import gpukmeans
from gpukmeans.kernels.cpu.simd import numba_private

PRIVATE_NAME = re.compile(r"numba\.(core|cpython|np)\b|\b_nrt\b|\bno_c\w+_wrapper\b|\._cache\.(load_|_)")


def increment(value):
    return value + 1


def allocate_array(size):
    return np.zeros(size).sum()


def test_private_names_are_in_one_module():
    sources = Path(gpukmeans.__file__).parent.rglob("*.py")
    users = [path.name for path in sources if PRIVATE_NAME.search(path.read_text(encoding="utf-8"))]
    assert users == ["numba_private.py"]


def test_target_has_a_triple_and_features():
    triple, features = numba_private.get_target()
    assert triple.count("-") >= 2
    assert "sse2" in features or not triple.startswith("x86_64")


def test_cached_code_loads_from_the_given_directory(tmp_path):
    configured = numba.config.CACHE_DIR
    assert numba_private.jit_cached(increment, tmp_path)(1) == 2
    assert list(tmp_path.rglob("*.nbc"))
    assert configured == numba.config.CACHE_DIR
    reloaded = numba_private.jit_cached(increment, tmp_path)
    assert reloaded._cache.load_overload == reloaded._cache._load_overload
    assert numba_private.read_cached_signatures(reloaded) == [(numba.int64,)]
    assert reloaded(1) == 2
    assert reloaded.stats.cache_hits.total() == 1


def test_kernels_compile_without_the_runtime():
    assert numba.njit(allocate_array)(1) == 0
    with pytest.raises(numba.NumbaError):
        numba_private.jit_cached(allocate_array, None)(1)


def test_helpers_are_inlined_and_have_no_python_wrapper():
    helper = numba_private.jit_inline(increment)
    assert numba_private.jit_cached(lambda value: helper(value), None)(1) == 2
    code = helper.inspect_llvm(helper.signatures[0])
    assert "alwaysinline" in code
    assert "cpython" not in code
    assert "cfunc" not in code
