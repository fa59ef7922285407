"""The functions of `symbolic.functions`, as instructions on scalars or vectors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tempra.backends.cpu.llvm.approximations import APPROXIMATIONS
from tempra.backends.cpu.llvm.ir import BYTES, IrBuilder, IrValue
from tempra.symbolic.dtypes import F32, DType, is_float

_INTRINSICS = {
    "abs": "fabs",
    "floor": "floor",
    "ceil": "ceil",
    "round": "roundeven",
    "sqrt": "sqrt",
}


def apply(
    b: IrBuilder, name: str, dtype: DType, operands: Sequence[IrValue], *, fuses: bool = False
) -> IrValue:
    """`dtype` is the operands'. With `fuses`, a product and a sum may be rounded just once."""
    if name == "select":
        return b.select(*operands)
    if not is_float(dtype):
        return _on_integers(b, name, "s" if dtype.kind == "i" else "u", *operands)
    if name in ("add", "sub", "mul"):
        return b.binary(f"f{name} contract" if fuses else f"f{name}", *operands)
    if dtype == F32 and name in APPROXIMATIONS:
        return APPROXIMATIONS[name](b, *operands)
    return _on_floats(b, name, *operands)


def _on_floats(b: IrBuilder, name: str, *operands: IrValue) -> IrValue:
    x = operands[0]
    match name:
        case "div":
            return b.binary("fdiv", *operands)
        case "neg":
            return b.compute(f"fneg {x}", x.element, x.lanes)
        case "eq" | "lt" | "le":
            return b.compare(f"o{name}", *operands)
        case "min" | "max":
            # The select keeps a NaN in x. One in y sets all the bits, which is a NaN too. Against a
            # constant that folds away, leaving one instruction.
            x, y = sorted(operands, key=lambda operand: operand.is_constant)
            chosen = b.select(b.compare("olt" if name == "max" else "ogt", x, y), y, x)
            word = f"i{8 * BYTES[x.element]}"
            ones = b.convert("sext", b.compare("uno", y, y), word)
            bits = b.binary("or", b.convert("bitcast", chosen, word), ones)
            return b.convert("bitcast", bits, x.element)
        case "sigmoid":
            decay = _on_floats(b, "exp", _on_floats(b, "neg", x))
            return b.binary("fdiv", 1, b.binary("fadd", decay, 1))
    if name in _INTRINSICS:
        return b.intrinsic(_INTRINSICS[name], x)
    in_libm = ("fmod" if name == "rem" else name) + ("f" if x.element == "float" else "")
    return b.lanewise(partial(b.external, in_libm, x.element, is_pure=True), *operands)


def _on_integers(b: IrBuilder, name: str, sign: str, *operands: IrValue) -> IrValue:
    x = operands[0]
    match name:
        case "div" | "rem":
            return b.binary(sign + name, *operands)
        case "min" | "max":
            return b.intrinsic(sign + name, *operands)
        case "eq":
            return b.compare(name, *operands)
        case "lt" | "le":
            return b.compare(sign + name, *operands)
        case "shr":
            return b.binary("ashr" if sign == "s" else "lshr", *operands)
        case "neg":
            return b.binary("sub", 0, x)
        case "abs":
            return b.intrinsic("smax", x, b.binary("sub", 0, x)) if sign == "s" else x
        case "not":
            return b.binary("xor", x, -1)
    return b.binary(name, *operands)
