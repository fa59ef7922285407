"""How Triton spells types, constants and the scalar functions."""

from __future__ import annotations

import math

from tempra.symbolic.dtypes import BOOL, F32, DType, is_float
from tempra.symbolic.functions import FROM_LIBRARY
from tempra.symbolic.scalar import Const

_EXACT = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rem": "intrinsics.remainder({0}, {1})",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "neg": "{0} * -1",
    "abs": "tl.abs({0})",
    "floor": "tl.floor({0})",
    "ceil": "tl.ceil({0})",
    "round": "intrinsics.nearest({0})",
    "sqrt": "tl.sqrt({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "sin": "tl.sin({0})",
    "cos": "tl.cos({0})",
    "pow": "intrinsics.power({0}, {1})",
    "tanh": "intrinsics.tanh({0})",
    "erf": "tl.erf({0})",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    **{name: f"intrinsics.library({name!r}, {{0}})" for name in FROM_LIBRARY},
    "eq": "{0} == {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shl": "{0} << {1}",
    "shr": "{0} >> {1}",
    "select": "tl.where({0}, {1}, {2})",
}
# Triton's own float32 division and square root are approximate.
_FLOAT32 = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
_INTEGERS = {
    "div": "{0} // {1}",  # in Triton, both of these round towards zero
    "rem": "{0} % {1}",
    "min": "tl.minimum({0}, {1})",
    "max": "tl.maximum({0}, {1})",
    "neg": "-{0}",
}
_UNSIGNED = _INTEGERS | {"not": "{0} ^ (({0} ^ {0}) - 1)"}  # the interpreter cannot invert these
_BOOLEANS = {"min": "{0} & {1}", "max": "{0} | {1}", "not": "{0} == 0"}
_BY_KIND = {"b": _BOOLEANS, "i": _INTEGERS, "u": _UNSIGNED}

# For results that are about to be rounded to float16. The fit of erf is within 4e-5, and the
# square is capped where tanh is already 1, before the polynomial turns down.
_SQUARE = "tl.minimum({0} * {0}, 16.0)"
_SLOPE = f"1.1281434 + {_SQUARE} * (0.10408119 - {_SQUARE} * 0.0017864745)"
ROUGH = {
    "tanh": "intrinsics.rough_tanh({0})",
    "sigmoid": "intrinsics.rough_tanh({0} * 0.5) * 0.5 + 0.5",
    "erf": f"intrinsics.rough_tanh({{0}} * ({_SLOPE}))",
}


def function(name: str, operand: DType, is_exact: bool = True) -> str:
    """A format string that takes the operands."""
    special = _FLOAT32 if operand == F32 and is_exact else _BY_KIND.get(operand.kind, {})
    return special.get(name, _EXACT[name])


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def signature_type(dtype: DType) -> str:
    """In memory, a boolean is a byte."""
    return (
        "u8" if dtype == BOOL else f"{'fp' if is_float(dtype) else dtype.kind}{8 * dtype.itemsize}"
    )


def constant(value: Const) -> str:
    number = value.value
    if is_float(value.dtype) and (not math.isfinite(number) or str(number) == "-0.0"):
        bits = int.from_bytes(value.bits, "little")
        word = f"tl.full((), {bits}, tl.uint{8 * len(value.bits)})"
        return f"{word}.to({type_name(value.dtype)}, bitcast=True)"
    return f"tl.full((), {number!r}, {type_name(value.dtype)})"
