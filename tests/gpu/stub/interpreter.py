"""A pytest plugin that sends launches to Triton's interpreter, and fails any access outside their arrays."""

import os
from dataclasses import replace

os.environ["TRITON_INTERPRET"] = "1"

import cupy
import numpy as np
import pytest
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from gpukmeans.kernels.cuda import launch, self_test, tuning

spans = []  # the address ranges of the running launch's arrays
patched_modules = set()


def load(variant, device):
    def run(blocks, values):
        assert 0 < blocks < 2**31, "CUDA refuses this grid"
        arrays = [value for value in values if isinstance(value, cupy.ndarray)]
        cupy.queue("launches", arrays)
        spans[:] = [(array.data.ptr, array.data.ptr + array.nbytes) for array in arrays]
        patched_modules.clear()
        remaining = iter(values)
        args = [argument and as_tensor(next(remaining), argument[0]) for argument in variant.arguments]
        with np.errstate(all="ignore"):
            variant.program[blocks,](*args, **dict(variant.constants))

    return run


def as_tensor(value, type_name):
    kind = tl.str_to_ty(type_name, None)
    value = np.uint64(value.data.ptr) if isinstance(value, cupy.ndarray) else value
    return tl.tensor(TensorHandle(np.array([value]), kind), kind)


def guard(method, pointers_at, mask_at):
    unguarded = getattr(InterpreterBuilder, method)

    def guarded(builder, *args, **options):
        pointers = args[pointers_at].data
        used = pointers[np.broadcast_to(args[mask_at].data, pointers.shape).astype(bool)]
        if used.size:
            low, high = used.min(), used.max()
            assert any(start <= low and high < stop for start, stop in spans), "access outside the arrays"
        return unguarded(builder, *args, **options)

    setattr(InterpreterBuilder, method, guarded)


def create_splat(builder, result_type, scalar, original=InterpreterBuilder.create_splat):
    """The interpreter gives a comparison the type of its operands, and would repeat it as that type."""
    scalar = TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar
    return original(builder, result_type, scalar)


def patch_language(function, original=interpreter._patch_lang):
    """Once a launch for each module: the interpreter's own patch at every call is a third of its time."""
    if function.__module__ not in patched_modules:
        patched_modules.add(function.__module__)
        return original(function)
    return None


interpreter._patch_lang = patch_language
interpreter.interpreter_builder.options = replace(
    interpreter.interpreter_builder.options, sanitize_overflow=False
)
InterpreterBuilder.create_splat = create_splat
launch.load = load
self_test.MAX_REPEATED_ROWS = 400
tuning.MAX_COMPILER_THREADS = 1  # the interpreter has global state
guard("create_masked_load", 0, 1)
guard("create_masked_store", 0, 2)
guard("create_atomic_rmw", 1, 3)


@pytest.fixture(autouse=True)
def self_check_only_where_it_is_the_subject(request, monkeypatch):
    """Here it takes seconds for each width and type."""
    if "self_check" not in request.node.name:
        monkeypatch.setattr(self_test, "get_failure_reason", lambda *args: None)
