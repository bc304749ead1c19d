"""Triton compiles a program and CuPy launches it.

Triton's own launcher needs a C compiler, in some versions torch too, and does not know CuPy's current stream.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

ALIGNMENT = 16  # bytes: arrays that start on a multiple of this are read with vector loads
HIDDEN_ARGUMENTS = (np.uint64(0), np.uint64(0))  # Triton appends two scratch pointers, which we do not use

type ArgumentType = tuple[str, bool] | None  # Triton's name for it, and whether it is an aligned pointer


class Variant(NamedTuple):
    """All that a program's machine code depends on, besides the card."""

    program: Any
    arguments: tuple[ArgumentType, ...]
    constants: tuple[tuple[str, Any], ...]
    num_warps: int
    num_stages: int
    max_registers: int | None  # for a thread; with None, ptxas chooses

    def compile(self, capability: int) -> CompiledKernel:
        constants, signature, hints = dict(self.constants), {}, {}
        for position, name in enumerate(self.program.arg_names):
            argument = None if name in constants else self.arguments[position]
            if argument is None:
                constants.setdefault(name, None)
            elif argument[1]:
                hints[position,] = [["tt.divisibility", ALIGNMENT]]
            signature[name] = argument[0] if argument else "constexpr"
        return triton.compile(
            ASTSource(self.program, signature, constants, hints),
            target=GPUTarget("cuda", capability, 32),
            options={
                "num_warps": self.num_warps,
                "num_stages": self.num_stages,
                "maxnreg": self.max_registers,
                "enable_fp_fusion": False,
            },
        )


class Launcher:
    """A kernel whose trailing arguments are fixed by name, so that a launch converts only the leading ones.

    Arguments are arrays, integers, floats (passed as float64) or None. An array that is written to must be
    C-ordered. `tl.constexpr` parameters come last in a kernel's signature.
    """

    def __init__(
        self,
        program: Any,
        *,
        num_warps: int = 4,
        num_stages: int = 1,
        max_registers: int | None = None,
        **arguments: Any,
    ) -> None:
        constants = tuple((name, value) for name, value in arguments.items() if name.isupper())
        names = [name for name in program.arg_names if name in arguments and not name.isupper()]
        self._types, self._values = _convert_arguments([arguments[name] for name in names])
        self._make_variant = functools.partial(
            Variant,
            program,
            constants=constants,
            num_warps=num_warps,
            num_stages=num_stages,
            max_registers=max_registers,
        )
        self._device = cupy.cuda.runtime.getDevice()
        self._functions: dict[tuple[ArgumentType, ...], Callable[[int, list[Any]], None]] = {}

    def __call__(self, program_count: int, *arguments: Any) -> None:
        """Queue `program_count` instances on the current stream."""
        if program_count == 0:  # CUDA refuses an empty grid
            return
        types, values = _convert_arguments(arguments)
        if (function := self._functions.get(types)) is None:
            function = self._functions[types] = load(self._make_variant(types + self._types), self._device)
        function(program_count, values + self._values)


def launch(program: Any, program_count: int, *arguments: Any, **options: Any) -> None:
    """Queue `program_count` instances of `program` once. `options` are those of `Launcher`."""
    Launcher(program, **options)(program_count, *arguments)


def bind(program: Any, arguments: Mapping[str, Any], **options: Any) -> Launcher:
    """A launcher with those of `arguments` that `program` has, which `options` add to or override."""
    return Launcher(
        program, **{name: arguments[name] for name in program.arg_names if name in arguments} | options
    )


def _convert_arguments(arguments: Sequence[Any]) -> tuple[tuple[ArgumentType, ...], list[Any]]:
    """Each argument's Triton type, and the values that CuPy passes."""
    types: list[ArgumentType] = []
    values = []
    for argument in arguments:
        if argument is None:
            types.append(None)
            continue
        if isinstance(argument, cupy.ndarray):
            value = argument if argument.flags.c_contiguous else argument.copy()
            types.append((_get_pointer_type(value.dtype), value.data.ptr % ALIGNMENT == 0))
        elif isinstance(argument, float):
            value = np.float64(argument)
            types.append(("fp64", False))
        else:
            value = np.int32(argument) if argument < 2**31 else np.int64(argument)
            types.append(("i32" if argument < 2**31 else "i64", False))
        values.append(value)
    return tuple(types), values


@functools.cache
def load(variant: Variant, device: int) -> Callable[[int, list[Any]], None]:
    """A function that launches `variant` on `device`, which must be current."""
    compiled = variant.compile(int(cupy.cuda.Device(device).compute_capability))
    check_calling_convention(variant, compiled)
    path = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    kernel = cupy.RawModule(path=str(path)).get_function(compiled.metadata.name)
    threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
    kernel.max_dynamic_shared_size_bytes = shared  # the default limit is 48 KiB
    return lambda program_count, values: kernel(
        (program_count,), (threads,), (*values, *HIDDEN_ARGUMENTS), shared_mem=shared
    )


def check_calling_convention(variant: Variant, compiled: CompiledKernel) -> None:
    """Refuse code that expects anything but what `launch` passes, as a future Triton's might."""
    declared = compiled.asm["ptx"].partition(".entry")[2].partition("{")[0].count(".param ")
    passed = sum(argument is not None for argument in variant.arguments) + len(HIDDEN_ARGUMENTS)
    if declared != passed or compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size:
        raise RuntimeError(f"Triton {triton.__version__} passes kernel arguments in an unknown way")


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def next_power_of_two(count: int, minimum: int, maximum: int) -> int:
    """The first power of two from `count` on, clamped."""
    return max(minimum, min(maximum, 1 << max(0, count - 1).bit_length()))


@functools.cache
def _get_pointer_type(dtype: np.dtype) -> str:
    if dtype.name == "bfloat16":
        return "*bf16"
    return f"*{ {'f': 'fp', 'i': 'i', 'u': 'u', 'b': 'u'}[dtype.kind] }{8 * dtype.itemsize}"
