"""Rules that make products of dequantized tensors multiply 8-bit ones, and keep tensors narrow."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tempra.graph import primitives as p
from tempra.graph.quantized import as_type, dequantize, integer_product, quantize
from tempra.graph.value import Value
from tempra.passes.rewrite import Declined, Outcome, Rule, rule
from tempra.precision.narrow.encoded import keep_tables_encoded, keep_weights_encoded
from tempra.precision.operands import quantized_in, quantized_parts
from tempra.symbolic.dtypes import F32, I8, U8, computed_as


@rule(p.Quantize)
def recentre(value: Value) -> Outcome:
    """int8 around -128 is uint8 around 0, and uint8 around 128 is int8 around 0."""
    x, scale, zero = value.inputs
    if (value.dtype, zero.number) not in ((I8, -128), (U8, 128)) or value.is_output:
        return None
    if not all(
        isinstance(y.op, p.Dequantize) and y.inputs[::2] == (value, zero) for y in value.users
    ):
        return None
    origin = as_type(zero, U8 if value.dtype == I8 else I8)
    moved = quantize(x, scale, origin)
    return {user: dequantize(moved, user.inputs[1], origin) for user in value.users}


@rule(p.Quantize)
def skip_round_trip(value: Value) -> Outcome:
    """Quantizing what was just dequantized, with the same parameters, changes nothing."""
    x, scale, zero = value.inputs
    if not _is_positive(scale) or scale.size != 1 or not (parts := quantized_parts(x)):
        return None
    is_same = (parts.scale.number, parts.zero.number) == (scale.number, zero.number)
    is_exact = zero.number is not None and value.dtype in (I8, U8)
    return parts.q if is_same and is_exact and parts.q.type == value.type else None


@rule(p.Quantize)
def quantize_before_pooling(value: Value) -> Outcome:
    """Rounding keeps the order of numbers, so it may come before a choice of the largest."""
    x, scale, zero = value.inputs
    is_max = isinstance(x.op, p.Pool) and x.op.function == "max" and x.only_user is value
    if is_max and _is_positive(scale) and scale.rank == zero.rank == 0 and value.dtype in (I8, U8):
        return quantize(x.inputs[0], scale, zero).apply(x.op)
    return None


@rule(p.Op)
def multiply_bytes(value: Value) -> Outcome:
    """(s * a) @ (t * b) == s * t * (a @ b), if the scales do not vary along the summed axis."""
    if not isinstance(value.op, (p.MatMul, p.Conv)) or not (precision := quantized_in(value)):
        return None
    a, b = map(quantized_parts, value.inputs)
    assert a is not None
    assert b is not None
    if precision == "fp8":
        total = a.q.apply(value.op, b.q)
    else:
        narrow = (x.cast(computed_as(x.dtype)) for x in (a.q, a.zero, b.q, b.zero))
        total = integer_product(value.op, *narrow)
    scale = b.scale.along(1, value.rank) if isinstance(value.op, p.Conv) else b.scale
    return dequantize(total, a.scale * scale).cast(value.dtype)


@rule(p.Quantize)
def fold_scale(value: Value) -> Outcome:
    """x / s == x * (1 / s), to within rounding, and that factor can join one that x already has.

    Without such a factor, only a tensor that feeds a product is multiplied. Others are divided.
    """
    x, scale, zero = value.inputs
    if not _is_positive(scale) or scale.size != 1 or scale.number == 1 or value.is_output:
        return None
    factor = 1 / scale.reshape()
    steps = _times(x, factor, is_positive=True)
    if steps is None and not _reaches_product(value):
        return None
    steps = steps or x * factor
    if (
        zero.number and zero.number % 2 == 0
    ):  # Adding an even number does not change how ties round.
        steps, zero = _plus(steps, zero.cast(F32)), zero.like(0).broadcast_to(*zero.shape)
    return quantize(steps, scale.like(1).broadcast_to(*scale.shape), zero)


def _reaches_product(q: Value) -> bool:
    return any(
        isinstance(user.op, p.PRODUCTS)
        or (isinstance(user.op, (*p.VIEWS, p.Pad, p.Pool)) and _reaches_product(user))
        for user in q.users
    )


def _times(x: Value, factor: Value, *, is_positive: bool) -> Value | None:
    """x * factor, if that is no more work than x alone."""
    if x.dtype != F32:
        return None
    if x.is_constant:
        return x * factor
    if isinstance(x.op, p.Dequantize) and x.inputs[1].is_constant and not x.is_output:
        return dequantize(x.inputs[0], x.inputs[1] * factor, x.inputs[2])
    if len(x.users) > 1 or x.is_output:
        return None
    match x.op, sorted(x.inputs, key=lambda y: y.is_constant):
        case p.Map("mul"), [a, b] if b.is_constant:
            both = b * factor
            return _times(a, both, is_positive=is_positive and _is_positive(b)) or a * both
        case p.Map("mul"), [a, b]:
            for one, other in ((a, b), (b, a)):
                if scaled := _times(one, factor, is_positive=is_positive):
                    return scaled * other
        case p.Map("add"), [a, b]:  # A fused multiply-add makes one multiplication free.
            first, second = (_times(y, factor, is_positive=is_positive) for y in (a, b))
            if first or second:
                return (first or a * factor) + (second or b * factor)
        case p.Map("max" | "min"), [a, b] if is_positive and b.is_constant:
            scaled = _times(a, factor, is_positive=True)
            return scaled and scaled.apply(x.op, b * factor)
        case ((p.Reshape() | p.Transpose()), [a]) if factor.rank == 0:
            scaled = _times(a, factor, is_positive=is_positive)
            return scaled and scaled.apply(x.op)
    return None


def _plus(x: Value, constant: Value) -> Value:
    if x.is_map("add") and x.inputs[1].is_constant:
        return x.inputs[0] + (x.inputs[1] + constant)
    return x + constant


def _is_positive(x: Value) -> bool:
    is_known = isinstance(x.op, p.Constant) and isinstance(x.op.elements, bytes)
    return is_known and bool((x.graph.contents(x) > 0).all())


QUANTIZING_PASSES = {
    "narrow": [recentre],
    "quantize": [skip_round_trip, quantize_before_pooling, multiply_bytes],
    "rescale": [fold_scale],
    "encode": [keep_weights_encoded, keep_tables_encoded],
}


def quantizing_passes_for(refusal_reason: Callable[[Value, str], str]) -> dict[str, list[Rule]]:
    """`QUANTIZING_PASSES`, which leave in floats each product that a target refuses in 8 bits."""

    @functools.wraps(multiply_bytes.rewrite)
    def unless_refused(value: Value) -> Outcome:
        precision = isinstance(value.op, p.PRODUCTS) and quantized_in(value)
        if precision and (reason := refusal_reason(value, precision)):
            return Declined(reason)
        return multiply_bytes.rewrite(value)

    return {
        name: [Rule(x.root, unless_refused) if x is multiply_bytes else x for x in rules]
        for name, rules in QUANTIZING_PASSES.items()
    }
