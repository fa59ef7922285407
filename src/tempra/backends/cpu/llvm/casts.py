"""Element types in registers, and conversions between them. Narrow floats are held as bits."""

from __future__ import annotations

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
        wide = b.convert("fpext", b.convert("bitcast", x, "half"), "float")
        return cast(b, wide, F32, target)
    if target == F16:
        return b.convert("bitcast", b.convert("fptrunc", cast(b, x, source, F32), "half"), "i16")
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
    floor = low - 0.25  # It rounds as `low` does. A maximum with 0 takes two instructions.
    x = b.select(b.compare("ogt", x, floor), x, floor)
    x = b.select(b.compare("olt", x, high), x, high)
    # Beside 1.5 * 2^23, a float's last place is worth 1, so its low bits are the rounded integer.
    return b.convert("trunc", b.convert("bitcast", b.binary("fadd", x, 1.5 * 2**23), "i32"), "i8")


def _to_integer(b: IrBuilder, x: IrValue, target: DType) -> IrValue:
    """Narrow types wrap around, as in NumPy. Far out of range, the result is some number."""
    wide = "i32" if target.itemsize < 4 or target.name == "int32" else "i64"
    whole = b.convert("fptoui" if target.name == "uint64" else "fptosi", x, wide)
    return b.convert("trunc", b.compute(f"freeze {whole}", wide, x.lanes), element_of(target))
