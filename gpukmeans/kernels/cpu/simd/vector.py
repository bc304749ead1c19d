"""A SIMD vector type for Numba. LLVM splits a vector of any length to fit the CPU's registers.

Operators are lane-wise, and a scalar operand is cast to the vector's type. Operations are never reordered,
and only `fma` is fused. Comparisons return masks for `where` and `mask_bits`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model

from gpukmeans.kernels.cpu.simd.jit import HAS_FMA, LANES
from gpukmeans.kernels.cpu.simd.numba_private import AbstractTemplate, get_or_insert_function, infer_global

I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, element_type: Any, lanes: int) -> None:
        self.element_type, self.lanes = element_type, lanes
        super().__init__(f"Vector({element_type}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element_type).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def call_intrinsic(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call an LLVM intrinsic; `{}` in its name stands for the type of the first vector argument."""
    if "{}" in name:
        vector = next(arg.type for arg in args if isinstance(arg.type, ir.VectorType))
        name = name.format(f"v{vector.count}{vector.element.intrinsic_name}")
    value_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(get_or_insert_function(builder.module, value_type, name), args)


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def concatenate(builder: Any, pieces: list[Any]) -> Any:
    """Join a power-of-two number of equal vectors."""
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [shuffle(builder, first, second, range(2 * first.type.count)) for first, second in pairs]
    return pieces[0]


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, scalar, I32(0)), empty, [0] * lanes)


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    if HAS_FMA:
        return call_intrinsic(builder, "llvm.fma.{}", a.type, a, b, c)
    return builder.fadd(builder.fmul(a, b), c)


def _broadcast_operands(
    context: Any, builder: Any, value_types: Any, values: Any
) -> tuple[Vector, list[Any]]:
    vector = next(value_type for value_type in value_types if isinstance(value_type, Vector))
    return vector, [
        value
        if value_type == vector
        else broadcast(builder, context.cast(builder, value, value_type, vector.element_type), vector.lanes)
        for value_type, value in zip(value_types, values, strict=True)
    ]


def _get_common_type(*value_types: Any) -> Vector | None:
    vectors = {value_type for value_type in value_types if isinstance(value_type, Vector)}
    is_numeric = all(isinstance(each, Vector | types.Number) for each in value_types)
    return vectors.pop() if len(vectors) == 1 and is_numeric else None


def _emit_compare(builder: Any, element_type: Any, symbol: str, a: Any, b: Any) -> Any:
    if isinstance(element_type, types.Float):
        return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, a, b)
    return (builder.icmp_signed if element_type.signed else builder.icmp_unsigned)(symbol, a, b)


def _define_operator(function: Any, emit: Callable[..., Any], returns_mask: bool = False) -> None:
    @infer_global(function)
    class Typing(AbstractTemplate):
        def generic(self, args: Any, _: Any) -> Any:
            vector = _get_common_type(*args)
            return vector and (Vector(types.boolean, vector.lanes) if returns_mask else vector)(*args)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, values = _broadcast_operands(context, builder, signature.args, args)
        return emit(builder, vector.element_type, *values)

    for value_types in [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]:
        lower_builtin(function, *value_types)(lower)


def _make_binary(on_floats: str, on_integers: str) -> Callable[..., Any]:
    return lambda builder, element_type, a, b: getattr(
        builder, on_floats if isinstance(element_type, types.Float) else on_integers
    )(a, b)


def _make_comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, element_type, a, b: _emit_compare(builder, element_type, symbol, a, b)


for _name, _instructions in {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "truediv": ("fdiv", "sdiv"),
    "and_": ("and_", "and_"),
    "or_": ("or_", "or_"),
    "lshift": ("shl", "shl"),
}.items():
    _define_operator(getattr(operator, _name), _make_binary(*_instructions))
    _define_operator(getattr(operator, "i" + _name.rstrip("_")), _make_binary(*_instructions))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_operator(getattr(operator, _name), _make_comparison(_symbol), returns_mask=True)


def _define_lanewise(emit: Callable[..., Any], *value_types: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, values = _broadcast_operands(context, builder, signature.args, args)
        return emit(builder, vector.element_type, *values)

    vector = _get_common_type(*value_types)
    return vector and (vector(*value_types), lower)


def _make_select(symbol: str) -> Callable[..., Any]:
    return lambda builder, element, a, b: builder.select(_emit_compare(builder, element, symbol, a, b), a, b)


def _make_unary(name: str) -> Callable[..., Any]:
    return lambda builder, _, a: call_intrinsic(builder, f"llvm.{name}.{{}}", a.type, a)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """The smaller in each lane; `b` if either is NaN."""
    return _define_lanewise(_make_select("<"), a, b)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger in each lane; `b` if either is NaN."""
    return _define_lanewise(_make_select(">"), a, b)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once where the CPU can."""
    return _define_lanewise(lambda builder, _, *values: multiply_add(builder, *values), a, b, c)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _define_lanewise(_make_unary("sqrt"), a)


@intrinsic
def approximate_sqrt(_: Any, a: Any) -> Any:
    """Square roots with relative error under 2**-13, of positive normal float32 in whole registers."""

    def emit(builder: Any, element_type: Any, values: Any) -> Any:
        pieces = [shuffle(builder, values, values, range(lane, lane + 16)) for lane in range(0, a.lanes, 16)]
        name, full_mask = "llvm.x86.avx512.rsqrt14.ps.512", ir.IntType(16)(-1)
        inverses = [call_intrinsic(builder, name, piece.type, piece, piece, full_mask) for piece in pieces]
        return builder.fmul(values, concatenate(builder, inverses))

    return _define_lanewise(emit if LANES == 16 else _make_unary("sqrt"), a)


@intrinsic
def absolute(_: Any, a: Any) -> Any:
    return _define_lanewise(_make_unary("fabs"), a)


@intrinsic
def where(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, values = _broadcast_operands(context, builder, signature.args[1:], args[1:])
        return builder.select(args[0], *values)

    vector = _get_common_type(if_true, if_false)
    return vector and (vector(mask, if_true, if_false), lower)


@intrinsic
def mask_bits(_: Any, mask: Any) -> Any:
    """An integer with one bit for each lane, the first lane lowest."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64(mask), lower


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, dtype: Any, lanes: Any) -> Any:
    """`value` in every lane. `lanes` is a constant."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return broadcast(builder, context.cast(builder, args[0], value, dtype.dtype), lanes.literal_value)

    return Vector(dtype.dtype, lanes.literal_value)(value, dtype, lanes), lower


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Cast to `dtype`, which is a NumPy type, an array or a pointer. Floats are truncated to integers."""
    source, target = vector.element_type, dtype.dtype

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wider = target.bitwidth > source.bitwidth
        if isinstance(source, types.Float):
            instruction = ("fpext" if wider else "fptrunc") if isinstance(target, types.Float) else "fptosi"
        elif isinstance(target, types.Float):
            instruction = "sitofp" if source.signed else "uitofp"
        else:
            instruction = ("sext" if source.signed else "zext") if wider else "trunc"
        return getattr(builder, instruction)(args[0], context.get_value_type(signature.return_type))

    return Vector(target, vector.lanes)(vector, dtype), lower


@intrinsic
def reinterpret(_: Any, vector: Any, dtype: Any) -> Any:
    """Bitcast to `dtype`, in as many lanes as the bits fill."""
    result = Vector(dtype.dtype, vector.lanes * vector.element_type.bitwidth // dtype.dtype.bitwidth)
    return result(vector, dtype), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result)
    )


def _define_reduction(emit: Callable[..., Any], vector: Vector) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        while (half := value.type.count // 2) > 0:
            halves = (shuffle(builder, value, value, range(start, start + half)) for start in (0, half))
            value = emit(builder, vector.element_type, *halves)
        return builder.extract_element(value, I32(0))

    return vector.element_type(vector), lower


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    return _define_reduction(_make_binary("fadd", "add"), vector)


@intrinsic
def lane_min(_: Any, vector: Any) -> Any:
    return _define_reduction(_make_select("<"), vector)


@intrinsic
def lane_mins(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """The minimum of each of four vectors, in four lanes, with half the shuffles of four `lane_min`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def fold(first: Any, second: Any, lanes: Any, gap: int) -> Any:
            halves = (shuffle(builder, first, second, (i + offset for i in lanes)) for offset in (0, gap))
            return _make_select("<")(builder, a.element_type, *halves)

        half = a.lanes // 2
        halves = [fold(vector, vector, range(half), half) for vector in args]
        pairs = [fold(halves[first], halves[first + 1], range(0, a.lanes, 2), 1) for first in (0, 2)]
        value = fold(pairs[0], pairs[1], range(0, a.lanes, 2), 1)
        while value.type.count > 4:
            value = fold(value, value, range(0, value.type.count, 2), 1)
        return value

    return Vector(a.element_type, 4)(a, b, c, d), lower


@intrinsic
def lane_max(_: Any, vector: Any) -> Any:
    return _define_reduction(_make_select(">"), vector)


@intrinsic
def transpose(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Transpose the 4 x 4 square that each run of four lanes makes across four vectors."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def merge(first: Any, second: Any, pattern: tuple[int, ...]) -> Any:
            lanes = (run + lane % 4 + lane // 4 * a.lanes for run in range(0, a.lanes, 4) for lane in pattern)
            return shuffle(builder, first, second, lanes)

        pairs = [[merge(args[i], args[i + 1], half) for i in (0, 2)] for half in [(0, 4, 1, 5), (2, 6, 3, 7)]]
        columns = [merge(low, high, half) for low, high in pairs for half in [(0, 1, 4, 5), (2, 3, 6, 7)]]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(a, 4)(a, b, c, d), lower


@intrinsic(prefer_literal=True)
def iota(_: Any, lanes: Any) -> Any:
    """The int32 vector 0, 1, 2 and so on."""
    count = lanes.literal_value
    return Vector(types.int32, count)(lanes), lambda *_: ir.VectorType(I32, count)(list(range(count)))
