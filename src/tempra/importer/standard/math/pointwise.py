"""Operators that work element by element."""

from __future__ import annotations

import functools
import math

import onnx_ir as ir

from tempra.errors import ModelError
from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.importer.registry import element_type, importer, one_of
from tempra.importer.standard.math.atan2 import exported_atan2
from tempra.importer.standard.quantized.conversions import converted
from tempra.symbolic.dtypes import BOOL, F64, U8, computed_as, is_float
from tempra.symbolic.functions import FROM_LIBRARY

_UNARY = {
    "Abs": "abs", "Neg": "neg", "Floor": "floor", "Ceil": "ceil", "Round": "round", "Sqrt": "sqrt",
    "Exp": "exp", "Log": "log", "Sin": "sin", "Cos": "cos", "Tanh": "tanh", "Erf": "erf",
    "Sigmoid": "sigmoid", "Not": "not", "BitwiseNot": "not",
    **{name.capitalize(): name for name in FROM_LIBRARY},
}  # fmt: skip
_BINARY = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Equal": "eq", "Less": "lt",
    "LessOrEqual": "le", "And": "and", "Or": "or", "Xor": "xor",
    "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor",
}  # fmt: skip
_VARIADIC = {"Sum": "add", "Max": "max", "Min": "min"}
_MOST_FACTORS = 8  # A whole power up to this becomes repeated multiplication.


def _unary(function: str, x: Value) -> Value:
    return x.map(function)


def _binary(function: str, a: Value, b: Value) -> Value:
    return a.map(function, b)


def _variadic(function: str, first: Value, *others: Value) -> Value:
    return functools.reduce(lambda a, b: a.map(function, b), others, first)


for _table, _function in ((_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic)):
    for _operator, _name in _table.items():
        importer(_operator)(functools.partial(_function, _name))


# Arithmetic


@importer("Mean")
def mean(first: Value, *others: Value) -> Value:
    return _variadic("add", first, *others) / (1 + len(others))


@importer("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@importer("Sign")
def sign(x: Value) -> Value:
    return (x > 0).select(1, x if x.dtype.kind == "u" else (x < 0).select(-1, x))


@importer("Pow")
def power(x: Value, exponent: Value) -> Value:
    number = exponent.number if exponent.rank <= x.rank else None
    if number is not None and number in range(1, _MOST_FACTORS + 1):
        return _variadic("mul", *[x] * int(number))
    if is_float(x.dtype):  # An exponent of another type may not fit the base's type.
        wide = x.dtype if exponent.dtype == x.dtype else computed_as(x.dtype)
        return x.cast(wide).map("pow", exponent.cast(wide)).as_result(x.dtype)
    if is_float(exponent.dtype):
        return x.cast(F64).map("pow", exponent.cast(F64)).cast(x.dtype)
    return _integer_power(x, exponent.cast(x.dtype))


def _integer_power(x: Value, exponent: Value) -> Value:
    """By squaring, which is exact. Past six bits of exponent, only -1, 0 and 1 do not overflow."""
    bits = exponent.map("abs").map("min", 62).map("or", exponent & 1)
    result, square = x.like(1), x
    for bit in range(6):
        result = (bits & (1 << bit)).map("eq", 0).select(result, result * square)
        square = square * square
    return ((exponent < 0) & (x.map("abs") > 1)).select(0, result)


@importer("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    rest = a.map("rem", b)
    if fmod or a.dtype.kind == "u":
        return rest
    has_other_sign = (rest < 0).map("xor", b < 0) & ~rest.map("eq", 0)
    if is_float(a.dtype):  # A zero remainder takes the divisor's sign too.
        rest = rest.map("eq", 0).select((b < 0).select(-0.0, b.like(0)), rest)
    return has_other_sign.select(rest + b, rest)


@importer("BitShift", since=11)
def bit_shift(x: Value, amount: Value, *, direction: str) -> Value:
    function = one_of("direction", direction, {"LEFT": "shl", "RIGHT": "shr"})
    last = 8 * x.dtype.itemsize - 1
    emptied = x.map("shr", last) if (function, x.dtype.kind) == ("shr", "i") else 0
    return (amount & last).map("eq", amount).select(x.map(function, amount & last), emptied)


# Comparisons and choices


@importer("Greater")
def greater(a: Value, b: Value) -> Value:
    return b < a


@importer("GreaterOrEqual")
def greater_or_equal(a: Value, b: Value) -> Value:
    return b.map("le", a)


@importer("IsNaN")
def is_nan(x: Value) -> Value:
    return ~x.map("eq", x)


@importer("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    below = x.map("eq", -math.inf) & bool(detect_negative)
    return below.map("or", x.map("eq", math.inf) & bool(detect_positive))


@importer("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    result, angle = condition.select(a, b), exported_atan2(condition, a, b)
    return result if angle is None else angle.stretched(*result.shape)


@importer("Clip")
def clip_6(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    return clip(x, *(None if limit is None else x.like(limit) for limit in (min, max)))


@importer("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else x.map("max", low.reshape())
    return x if high is None else x.map("min", high.reshape())


# Types


@importer("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, element_type(to), saturate, round_mode)


@importer("CastLike")
def cast_like(x: Value, other: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, other.dtype, saturate, round_mode)


@importer("BitCast", since=26)
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = element_type(to)
    if len({ir.DataType.from_numpy(kind).bitwidth for kind in (x.dtype, dtype)}) > 1:
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    if BOOL in (x.dtype, dtype):  # A boolean is stored as a byte of 0 or 1.
        byte = x.cast(U8) if x.dtype == BOOL else x.apply(p.Reinterpret(U8))
        return byte.cast(BOOL) if dtype == BOOL else byte.apply(p.Reinterpret(dtype))
    return x.apply(p.Reinterpret(dtype))


@importer("Identity")
def identity(x: Value) -> Value:
    return x


@importer("Dropout")
def dropout_7(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return x, x.like(1).broadcast_to(*x.shape)


@importer("Dropout", since=10)
def dropout_10(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return dropout(x)


@importer("Dropout", since=12)
def dropout(
    x: Value, ratio: Value | None = None, training_mode: Value | None = None, *, seed: int = 0
) -> tuple[Value, Value]:
    if training_mode is not None:
        drops = training_mode if ratio is None else training_mode & (ratio > 0)
        message = "training mode is not supported: export the model in eval mode"
        x.graph.require(1 - x.graph.sizes(drops.reshape())[0], message)
    return x, x.graph.constant(True, BOOL).broadcast_to(*x.shape)


# Activations


@importer("Relu")
def relu(x: Value) -> Value:
    return x.map("max", 0)


@importer("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return (x < 0).select(x * alpha, x)


@importer("PRelu")
def parametric_relu(x: Value, slope: Value) -> Value:
    return (x < 0).select(x * slope, x)


@importer("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return (x > alpha).select(x, 0)


@importer("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return (x < 0).select((x.map("exp") - 1) * alpha, x)


@importer("Selu")
def selu(
    x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return elu(x, alpha=alpha) * gamma


@importer("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return x.map("max", 0) + (((x / alpha).map("exp") - 1) * alpha).map("min", 0)


@importer("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return (x * alpha + beta).clip(0, 1)


@importer("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@importer("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * (x * alpha).map("sigmoid")


@importer("Shrink", since=9)
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = x if is_float(x.dtype) else x.cast(F64)
    return (wide < -lambd).select(wide + bias, (wide > lambd).select(wide - bias, 0)).cast(x.dtype)


@importer("Softplus")
def softplus(x: Value) -> Value:
    """For t up to 1, log(1 + t) plus the sum's rounding error is as good as log1p, and quicker."""
    wide = x.cast(computed_as(x.dtype))
    tail = (-wide.map("abs")).map("exp")
    total = tail + 1
    return (wide.map("max", 0) + (total.map("log") + (tail - (total - 1)))).cast(x.dtype)


@importer("Softsign")
def softsign(x: Value) -> Value:
    return x / (x.map("abs") + 1)


@importer("Mish")
def mish(x: Value) -> Value:
    return x * softplus(x).map("tanh")


@importer("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if one_of("approximate", approximate, {"none": False, "tanh": True}):
        # 1 + tanh(u) loses digits for negative u, so it is written as 2 * sigmoid(2 * u).
        root = math.sqrt(8 / math.pi)
        return x * (x * (x * x * (0.044715 * root) + root)).map("sigmoid")
    return x * ((x * math.sqrt(0.5)).map("erf") * 0.5 + 0.5)
