"""Pointers, and vector loads and stores, for Numba. Nothing here checks bounds.

`source` and `target` are pointers or C-ordered arrays, indexed as flat. `lanes` is a constant.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpukmeans.kernels.cpu.simd.jit import CACHE_LINE
from gpukmeans.kernels.cpu.simd.numba_private import for_range_slice
from gpukmeans.kernels.cpu.simd.vector import I32, Vector, broadcast, call_intrinsic, concatenate

type Pointer = Any
BYTE_POINTER = ir.IntType(8).as_pointer()


def emit_address(context: Any, builder: Any, value_type: Any, value: Any, index: Any) -> Any:
    if isinstance(value_type, types.Array):
        assert value_type.layout == "C", f"expected a C-ordered array, got {value_type}"
        value = context.make_array(value_type)(context, builder, value).data
    return builder.gep(value, [index], inbounds=True)


def emit_load(builder: Any, element: Any, lanes: int) -> Any:
    vector_type = ir.VectorType(element.type.pointee, lanes)
    return builder.load(builder.bitcast(element, vector_type.as_pointer()), align=1)


@intrinsic
def trailing_zeros(_: Any, bits: Any) -> Any:
    """The index of the lowest set bit."""
    return bits(bits), lambda context, builder, _, args: builder.cttz(args[0], ir.IntType(1)(0))


@intrinsic
def pointer(_: Any, source: Any, index: Any) -> Any:
    """A pointer to source[index]. Unlike an array, it is indexed without a check for negative indices."""
    signature = types.CPointer(source.dtype)(source, types.intp)
    return signature, lambda context, builder, _, args: emit_address(context, builder, source, *args)


@intrinsic
def pointer_as(_: Any, source: Any, index: Any, dtype: Any) -> Any:
    """A pointer to source[index], cast to `dtype`."""
    result = types.CPointer(dtype.dtype)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_address(context, builder, source, *args[:2])
        return builder.bitcast(address, context.get_value_type(result))

    return result(source, types.intp, dtype), lower


@intrinsic(prefer_literal=True)
def load(_: Any, source: Any, index: Any, lanes: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_load(builder, emit_address(context, builder, source, *args[:2]), lanes.literal_value)

    return Vector(source.dtype, lanes.literal_value)(source, types.intp, lanes), lower


@intrinsic(prefer_literal=True)
def load_partial(_: Any, source: Any, index: Any, count: Any, lanes: Any) -> Any:
    """Load `count` elements, and zero the other lanes without accessing their memory."""
    result = Vector(source.dtype, lanes.literal_value)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value_type = context.get_value_type(result)
        positions = ir.VectorType(I32, result.lanes)(list(range(result.lanes)))
        mask = builder.icmp_signed("<", positions, broadcast(builder, args[2], result.lanes))
        start = builder.bitcast(emit_address(context, builder, source, *args[:2]), value_type.as_pointer())
        name = f"llvm.masked.load.v{value_type.count}{value_type.element.intrinsic_name}.p0"
        return call_intrinsic(builder, name, value_type, start, I32(1), mask, value_type(None))

    return result(source, types.intp, types.int32, lanes), lower


@intrinsic
def store(_: Any, target: Any, index: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = emit_address(context, builder, target, *args[:2])
        builder.store(args[2], builder.bitcast(start, args[2].type.as_pointer()), align=1)

    return (types.none(target, types.intp, vector), lower) if vector.element_type == target.dtype else None


@intrinsic
def add_to(_: Any, target: Any, index: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = emit_address(context, builder, target, *args[:2])
        add = builder.fadd if isinstance(vector.element_type, types.Float) else builder.add
        total = add(emit_load(builder, start, vector.lanes), args[2])
        builder.store(total, builder.bitcast(start, total.type.as_pointer()), align=1)

    return (types.none(target, types.intp, vector), lower) if vector.element_type == target.dtype else None


@intrinsic(prefer_literal=True)
def gather(_: Any, source: Any, indices: Any, lanes: Any, run_length: Any) -> Any:
    """Gather runs of `run_length` elements. The run that starts at lane i is read from source[indices[i]]."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pieces = []
        for lane in range(0, lanes.literal_value, run_length.literal_value):
            # Atomic only to make LLVM reload a just-stored index, which is faster than extracting it.
            position = emit_address(context, builder, indices, args[1], I32(lane))
            index = builder.load_atomic(position, "monotonic", indices.dtype.bitwidth // 8)
            address = emit_address(context, builder, source, args[0], index)
            pieces.append(emit_load(builder, address, run_length.literal_value))
        return concatenate(builder, pieces)

    return Vector(source.dtype, lanes.literal_value)(source, indices, lanes, run_length), lower


def _emit_prefetch(builder: Any, start: Any) -> None:
    call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), start, I32(0), I32(3), I32(1))  # read, L1


@intrinsic
def prefetch(_: Any, source: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _emit_prefetch(builder, builder.bitcast(emit_address(context, builder, source, *args), BYTE_POINTER))

    return types.none(source, types.intp), lower


@intrinsic
def prefetch_span(_: Any, source: Any, index: Any, count: Any) -> Any:
    """Prefetch every cache line that overlaps source[index : index + count]."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        intp, end = args[1].type, builder.add(args[1], args[2])
        addresses = (emit_address(context, builder, source, args[0], index) for index in (args[1], end))
        first, last = (builder.ptrtoint(address, intp) for address in addresses)
        lines = for_range_slice(builder, builder.and_(first, intp(-CACHE_LINE)), last, intp(CACHE_LINE))
        with lines as (line, _):
            _emit_prefetch(builder, builder.inttoptr(line, BYTE_POINTER))

    return types.none(source, types.intp, types.intp), lower


@intrinsic(prefer_literal=True)
def stack_alloc(_: Any, dtype: Any, count: Any) -> Any:
    """A pointer to `count` uninitialized elements, valid until the calling function returns."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            buffer = builder.alloca(context.get_data_type(dtype.dtype), count.literal_value)
        buffer.align = 64
        return buffer

    return types.CPointer(dtype.dtype)(dtype, count), lower
