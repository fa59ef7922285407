"""Element types in registers, and conversions between them. Narrow floats are held as bits."""

from __future__ import annotations

import math

from tempra.backends.cpu.llvm.ir import IrBuilder, IrValue
from tempra.symbolic.dtypes import BOOL, F16, F32, F64, DType, is_float, limits


def element_of(dtype: DType) -> str:
    return {BOOL: "i1", F32: "float", F64: "double"}.get(dtype, f"i{8 * dtype.itemsize}")


def stored_element_of(dtype: DType) -> str:
    return "i8" if dtype == BOOL else element_of(dtype)


def cast(b: IrBuilder, x: IrValue, source: DType, target: DType) -> IrValue:
    if source == target:
        return x
    if source == F16:
        return cast(b, _from_half(b, x), F32, target)
    if target == F16:
        return _to_half(b, _rounded_to_odd(b, x) if source == F64 else cast(b, x, source, F32))
    if target == BOOL:
        return b.compare("une" if is_float(source) else "ne", x, 0)
    element, widens = element_of(target), source == BOOL or source.itemsize < target.itemsize
    if is_float(source) and is_float(target):
        return b.convert("fpext" if widens else "fptrunc", x, element)
    if is_float(target):
        return b.convert("sitofp" if source.kind == "i" else "uitofp", x, element)
    if is_float(source):
        return _to_integer(b, x, target)
    return b.convert(("sext" if source.kind == "i" else "zext") if widens else "trunc", x, element)


def saturated_byte(b: IrBuilder, x: IrValue, target: DType) -> IrValue:
    low, high = limits(target)
    floor = low - 0.25  # it rounds alike, and LLVM makes two instructions of a maximum with 0
    x = b.select(b.compare("ogt", x, floor), x, floor)
    x = b.select(b.compare("olt", x, high), x, high)
    # Beside 1.5 * 2^23, a float's last place is worth 1, so its low bits are the rounded integer.
    return b.convert("trunc", b.convert("bitcast", b.binary("fadd", x, 1.5 * 2**23), "i32"), "i8")


def _to_integer(b: IrBuilder, x: IrValue, target: DType) -> IrValue:
    """Narrow types wrap around, as in NumPy. Far out of range, the result is some number."""
    wide = "i32" if target.itemsize < 4 or target.name == "int32" else "i64"
    whole = b.convert("fptoui" if target.name == "uint64" else "fptosi", x, wide)
    return b.convert("trunc", b.compute(f"freeze {whole}", wide, x.lanes), element_of(target))


def _rounded_to_odd(b: IrBuilder, x: IrValue) -> IrValue:
    """A double as a float whose last bit records any loss, so that rounding it again is right."""
    bits, dropped = b.convert("bitcast", x, "i64"), 2**29 - 1
    sticky = b.binary("add", b.binary("and", bits, dropped), dropped)
    kept = b.binary("and", b.binary("or", bits, sticky), ~dropped)
    return b.convert("fptrunc", b.convert("bitcast", kept, "double"), "float")


def _from_half(b: IrBuilder, x: IrValue) -> IrValue:
    if b.machine.converts_halves:
        return b.convert("fpext", b.convert("bitcast", x, "half"), "float")
    bits = b.convert("zext", x, "i32")
    size = b.binary("and", bits, 0x7FFF)
    bias = b.select(b.compare("uge", size, 0x7C00), *b.matched(size, 224, 112)[1:])
    normal = b.binary("add", b.binary("shl", size, 13), b.binary("shl", bias, 23))
    subnormal = b.binary("fmul", b.convert("sitofp", size, "float"), 2.0**-24)
    value = b.select(b.compare("ult", size, 0x400), b.convert("bitcast", subnormal, "i32"), normal)
    sign = b.binary("shl", b.binary("and", bits, 0x8000), 16)
    return b.convert("bitcast", b.binary("or", value, sign), "float")


def _to_half(b: IrBuilder, x: IrValue) -> IrValue:
    if b.machine.converts_halves:
        return b.convert("bitcast", b.convert("fptrunc", x, "half"), "i16")
    size = b.intrinsic("fabs", x)
    bits = b.convert("bitcast", size, "i32")
    is_odd = b.binary("and", b.binary("lshr", bits, 13), 1)
    rounded = b.binary("add", b.binary("add", bits, is_odd), 0xFFF - (112 << 23))
    # Beside 0.5, a float's last place is worth that of a subnormal half.
    subnormal = b.convert("bitcast", b.binary("fadd", size, 0.5), "i32")
    value = b.select(b.compare("olt", size, 2.0**-14), subnormal, b.binary("lshr", rounded, 13))
    value = b.select(b.compare("oge", size, 2.0**16), 0x7C00, value)
    value = b.select(b.compare("ugt", size, math.inf), 0x7E00, value)
    sign = b.binary("and", b.binary("lshr", b.convert("bitcast", x, "i32"), 16), 0x8000)
    return b.convert("trunc", b.binary("or", value, sign), "i16")
