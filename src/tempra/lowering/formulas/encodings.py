"""Conversions that a processor may have no instruction for, as arithmetic on bits.

A back end holds a type from ml_dtypes as an unsigned integer, unless it has the type itself.
"""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from tempra.precision.formats import BF16
from tempra.symbolic import scalar
from tempra.symbolic.dtypes import F16, F32, F64, I32, I64, DType, is_added, is_float, limits
from tempra.symbolic.scalar import Apply, Scalar, apply, select

_WORD = np.dtype(np.uint32)
_FRACTION, _BIAS = 23, 127  # of float32


def bits_type(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def spelled_out(conversion: Apply, converts_fp16: bool = True) -> Scalar | None:
    """A saturation, or a cast from or to an added type, in terms of plainer conversions.

    On a processor that cannot convert FP16, that counts as an added type too.
    """
    x, target = conversion.arguments[0], conversion.dtype
    if conversion.function == "saturate":
        low, high = limits(target)
        if not is_float(target):
            x = select(apply("lt", low, x), apply("round", x), low)
        return apply("min", apply("max", x, low), high).to(target)
    if conversion.function != "cast":
        return None
    if is_added(x.dtype) or (x.dtype == F16 and not converts_fp16):
        code = scalar.bitcast(x, bits_type(x.dtype)).to(_WORD)
        return (_float_of if is_float(x.dtype) else _integer_of)(code, x.dtype).to(target)
    if is_added(target) or (target == F16 and not converts_fp16):
        code = _code_of(x.to(F32), target) if is_float(target) else _low_bits(x, target)
        return scalar.bitcast(code.to(bits_type(target)), target)
    return None


def rounded_to_tf32(x: Scalar) -> Scalar:
    """Tensor cores ignore a float's last 13 bits, which would make every product too small."""
    rounded = apply("and", scalar.bitcast(x, _WORD) + 2**12, 2**32 - 2**13)
    return select(apply("eq", x, x), scalar.bitcast(rounded, F32), x)


def rounded_to_odd(x: Scalar) -> Scalar:
    """A double as a float whose last bit records any loss, so that rounding it again is right."""
    bits, dropped = scalar.bitcast(x, I64), 2**29 - 1
    sticky = apply("and", bits, dropped) + dropped
    return scalar.bitcast(apply("and", apply("or", bits, sticky), ~dropped), F64).to(F32)


def _integer_of(code: Scalar, dtype: DType) -> Scalar:
    low, high = limits(dtype)
    return apply("and", code.to(I32) - low, high - low) + low


def _low_bits(x: Scalar, dtype: DType) -> Scalar:
    """Integers wrap around. A float that is out of range gives 0, as in ml_dtypes."""
    low, high = limits(dtype)
    if is_float(x.dtype):
        x = x.to(F32)
        x = select(apply("le", low, x) & apply("le", x, high), x, 0)
    return apply("and", x.to(I32), high - low)


def _float_of(code: Scalar, dtype: DType) -> Scalar:
    if dtype == BF16:
        return scalar.bitcast(code * 2**16, F32)
    info = ml_dtypes.finfo(dtype)
    tiny, nan, infinity = float(info.tiny), _code(math.nan, dtype), _code(math.inf, dtype)
    if info.nmant == 0:  # a bare exponent, with neither sign nor zero
        power = select(apply("eq", code, 0), tiny, scalar.bitcast(code * 2**_FRACTION, F32))
        return select(apply("eq", code, nan), math.nan, power)
    sign, largest = 2 ** (info.bits - 1), _code(float(info.max), dtype)
    size = apply("and", code, sign - 1)
    shifted = size * 2 ** (_FRACTION - info.nmant) + (_BIAS - 1 + info.minexp) * 2**_FRACTION
    subnormal = size.to(I32).to(F32) * (tiny / 2**info.nmant)
    value = select(apply("lt", size, 2**info.nmant), subnormal, scalar.bitcast(shifted, F32))
    if largest < sign - 1:
        value = select(apply("lt", largest, size), math.nan, value)
    if largest < infinity < nan:
        value = select(apply("eq", size, infinity), math.inf, value)
    value = select(apply("eq", size, code), value, value * -1)
    return select(apply("eq", code, sign), math.nan, value) if _has_one_zero(dtype) else value


def _code_of(x: Scalar, dtype: DType) -> Scalar:
    """The nearest, with ties to even. What is too large gets whatever code infinity gets."""
    info, bits = ml_dtypes.finfo(dtype), scalar.bitcast(x, _WORD)
    nan, unit = _code(math.nan, dtype), 2 ** (_FRACTION - info.nmant)

    def shortened(word: Scalar) -> Scalar:
        return (word + (unit // 2 - 1) + apply("and", word / unit, 1)) / unit

    if dtype == BF16:
        return select(apply("eq", x, x), shortened(bits), nan)
    if info.nmant == 0:  # ties go up
        code = select(apply("le", x, float(info.tiny)), 0, (bits + unit // 2) / unit)
        return select(apply("lt", 0, x), code, nan)
    size, tiny = apply("abs", x), float(info.tiny)
    subnormal = apply("round", apply("min", size, tiny) * (2**info.nmant / tiny)).to(I32).to(_WORD)
    normal = shortened(scalar.bitcast(size, _WORD)) - (_BIAS - 1 + info.minexp) * 2**info.nmant
    code = select(apply("lt", size, tiny), subnormal, normal)
    code = select(apply("le", code, _code(float(info.max), dtype)), code, _code(math.inf, dtype))
    signed = apply("or", code, bits / 2**31 * 2 ** (info.bits - 1))
    if _has_one_zero(dtype):
        signed = select(apply("eq", code, 0), 0, signed)
    return select(apply("eq", x, x), signed, nan)


def _code(number: float, dtype: DType) -> int:
    return int(np.array(number, F32).astype(dtype).view(bits_type(dtype)))


def _has_one_zero(dtype: DType) -> bool:
    """Whether the code that would be -0 stands for NaN."""
    return _code(-0.0, dtype) == 0
