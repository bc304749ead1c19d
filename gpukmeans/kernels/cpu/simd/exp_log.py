"""Exponentials and logarithms of float vectors, by series that converge to the precision of the dtype."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from gpukmeans.kernels.cpu.simd.numba_private import INLINE_OPTIONS
from gpukmeans.kernels.cpu.simd.vector import convert, fma, reinterpret, splat


def exp2(x: Any) -> Any:
    """2**x, where that is a normal number."""


def log(x: Any) -> Any:
    """The natural logarithm of positive, normal numbers."""


def _get_float_layout(element_type: types.Float) -> tuple[Any, Any, int, int]:
    """The NumPy float type, the integer type of equal size, the mantissa bits and the exponent bias."""
    info = np.finfo(element_type.name)
    return info.dtype.type, np.dtype(f"int{info.bits}").type, info.nmant, info.maxexp - 1


@overload(exp2, jit_options=INLINE_OPTIONS)
def _overload_exp2(x):  # type: ignore[no-untyped-def]
    (float_type, int_type, bits, bias), lanes = _get_float_layout(x.element_type), x.lanes
    series = tuple(math.log(2) ** n / math.factorial(n) for n in range(bits // 5 + 3, -1, -1))
    rounder = 1.5 * 2.0**bits + bias  # adding it leaves the biased exponent of 2**round(x) in the low bits

    def compute(x):  # type: ignore[no-untyped-def]
        rounded = x + rounder
        fraction, total = x - (rounded - rounder), splat(series[0], float_type, lanes)
        for n in range(1, len(series)):
            total = fma(total, fraction, series[n])
        return total * reinterpret(reinterpret(rounded, int_type) << bits, float_type)

    return compute


@overload(log, jit_options=INLINE_OPTIONS)
def _overload_log(x):  # type: ignore[no-untyped-def]
    (float_type, int_type, bits, bias), lanes = _get_float_layout(x.element_type), x.lanes
    series = tuple(2 / (2 * n + 1) for n in range(bits // 5, -1, -1))  # of 2 atanh(z) / z, in z²

    def compute(x):  # type: ignore[no-untyped-def]
        exponent = reinterpret(x * math.sqrt(2), int_type) & -(1 << bits)
        power = reinterpret(exponent, float_type)
        z, total = (x - power) / (x + power), splat(series[0], float_type, lanes)
        for n in range(1, len(series)):
            total = fma(total, z * z, series[n])
        return fma(convert(exponent, float_type) / (1 << bits) - bias, math.log(2), z * total)

    return compute
