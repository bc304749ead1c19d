"""Append the vector lanes that a mask selects to an array, without a branch for each lane."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpukmeans.kernels.cpu.simd.jit import LANES, helper
from gpukmeans.kernels.cpu.simd.memory import Pointer, trailing_zeros
from gpukmeans.kernels.cpu.simd.vector import I32, call_intrinsic, mask_bits, shuffle


@intrinsic
def _compress_store_avx512(_: Any, target: Any, count: Any, mask: Any, values: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        length, vector_type = args[1], ir.VectorType(I32, LANES)
        for start in range(0, mask.lanes, LANES):
            lane_mask, piece = (
                shuffle(builder, vector, vector, range(start, start + LANES)) for vector in args[2:]
            )
            piece = call_intrinsic(
                builder, "llvm.x86.avx512.mask.compress.{}", vector_type, piece, piece, lane_mask
            )
            builder.store(
                piece, builder.bitcast(builder.gep(args[0], [length]), vector_type.as_pointer()), align=1
            )
            bits = builder.zext(builder.bitcast(lane_mask, ir.IntType(LANES)), length.type)
            length = builder.add(length, builder.ctpop(bits))
        return length

    return types.intp(target, types.intp, mask, values), lower


@intrinsic
def _extract_lane(_: Any, vector: Any, index: Any) -> Any:
    return vector.element_type(vector, index), lambda context, builder, _, args: builder.extract_element(
        *args
    )


def _compress_store_generic(target: Pointer, count: int, mask: Any, values: Any) -> int:
    bits = mask_bits(mask)
    while bits:
        target[count] = _extract_lane(values, trailing_zeros(bits))
        count += 1
        bits &= bits - 1
    return count


# compress_store(target, count, mask, values) writes the masked int32 `values` from target[count] on, and
# returns the new count. `mask` fills whole registers, and `target` has capacity for all its lanes.
compress_store = _compress_store_avx512 if LANES == 16 else helper(_compress_store_generic)
