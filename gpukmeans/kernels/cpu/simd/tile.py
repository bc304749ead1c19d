"""The micro-kernel: a panel of vectors against a few broadcast rows, with the sums kept in registers."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpukmeans.kernels.cpu.simd.jit import FEATURES, LANES
from gpukmeans.kernels.cpu.simd.memory import emit_address, emit_load
from gpukmeans.kernels.cpu.simd.numba_private import alloca_once_value, for_range
from gpukmeans.kernels.cpu.simd.vector import (
    I32,
    Vector,
    broadcast,
    call_intrinsic,
    concatenate,
    multiply_add,
    shuffle,
)

type Term = Callable[[Any, Any, Any, Any], Any]  # emits `total + f(a, b)`, given (builder, total, a, b)

_VPDPBUSD = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
_PMADDWD = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


def add_product(builder: Any, total: Any, a: Any, b: Any) -> Any:
    return multiply_add(builder, a, b, total)


def add_squared_difference(builder: Any, total: Any, a: Any, b: Any) -> Any:
    difference = builder.fsub(a, b)
    return multiply_add(builder, difference, difference, total)


def add_absolute_difference(builder: Any, total: Any, a: Any, b: Any) -> Any:
    return builder.fadd(total, call_intrinsic(builder, "llvm.fabs.{}", a.type, builder.fsub(a, b)))


def add_int16_products(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """Each int32 lane of `a` and `b` packs two int16 values. Both products are added exactly."""
    lanes = a.type.count
    a, b = (builder.bitcast(words, ir.VectorType(ir.IntType(16), 2 * lanes)) for words in (a, b))
    if "sse2" not in FEATURES:
        products = builder.mul(*(builder.sext(values, ir.VectorType(I32, 2 * lanes)) for values in (a, b)))
        even, odd = (shuffle(builder, products, products, range(first, 2 * lanes, 2)) for first in (0, 1))
        return builder.add(total, builder.add(even, odd))
    step = min(lanes, LANES)
    pieces = []
    for start in range(0, lanes, step):
        operands = [shuffle(builder, each, each, range(2 * start, 2 * (start + step))) for each in (a, b)]
        pairs = call_intrinsic(builder, _PMADDWD[step], ir.VectorType(I32, step), *operands)
        # With VNNI, LLVM fuses this addition into the multiplication.
        pieces.append(builder.add(shuffle(builder, total, total, range(start, start + step)), pairs))
    return concatenate(builder, pieces)


def add_int8_products(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """Each int32 lane packs four bytes, unsigned in `a` and signed in `b`. Requires `HAS_INT8_DOT`."""
    pieces = []
    for start in range(0, a.type.count, LANES):
        operands = [shuffle(builder, words, words, range(start, start + LANES)) for words in (total, a, b)]
        pieces.append(call_intrinsic(builder, _VPDPBUSD, operands[0].type, *operands))
    return concatenate(builder, pieces)


def make_tile(term: Term, size: int | Callable[[int], int], row_count: int, two_panels: bool = False) -> Any:
    """Generate `tile(panel, others, indices, length)`, which returns `row_count` vectors of `lanes` sums:

        result[r][lane] = sum over t < length of term(panel[t * lanes + lane], others[row(r) * length + t])

    `row(r)` is `indices[r]` for a pointer, and `indices + r` for an integer. `length` is at least 1.
    `lanes` is `size`, or `size(itemsize)`. With `two_panels`, `others[t * lanes + row(r)]` is read.
    """

    @intrinsic
    def tile(_: Any, panel: Any, others: Any, indices: Any, length: Any) -> Any:
        lanes = size(panel.dtype.bitwidth // 8) if callable(size) else size
        vector, is_indirect = Vector(panel.dtype, lanes), not isinstance(indices, types.Integer)

        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            intp = args[3].type

            def emit_row_start(r: int) -> Any:
                if is_indirect:
                    address = emit_address(context, builder, indices, args[2], intp(r))
                    row = builder.sext(builder.load(address), intp)
                else:
                    row = builder.add(args[2], intp(r))
                offset = row if two_panels else builder.mul(row, args[3])
                return emit_address(context, builder, others, args[1], offset)

            starts = [emit_row_start(r) for r in range(row_count)]
            totals = [alloca_once_value(builder, context.get_value_type(vector)(None)) for _ in starts]
            builder.assume(builder.icmp_signed(">", args[3], intp(0)))
            with for_range(builder, args[3]) as loop:
                offset = builder.mul(loop.index, intp(lanes))
                values = emit_load(builder, emit_address(context, builder, panel, args[0], offset), lanes)
                position = offset if two_panels else loop.index
                for start, total in zip(starts, totals, strict=True):
                    other = broadcast(builder, builder.load(builder.gep(start, [position])), lanes)
                    builder.store(term(builder, builder.load(total), values, other), total)
            return context.make_tuple(builder, signature.return_type, list(map(builder.load, totals)))

        index_type = indices if is_indirect else types.intp
        return types.UniTuple(vector, row_count)(panel, others, index_type, types.intp), lower

    return tile


@intrinsic
def dot_int16_pairs(_: Any, total: Any, a: Any, b: Any) -> Any:
    return total(total, a, b), lambda context, builder, _, args: add_int16_products(builder, *args)
