"""Find the narrow numbers behind a float operand, through its views and casts."""

from __future__ import annotations

from typing import NamedTuple

from tempra.graph import primitives as p
from tempra.graph.quantized import uniform
from tempra.graph.value import Value
from tempra.precision.formats import FP8
from tempra.symbolic.dtypes import F32, I8, U8, computed_as, is_float


class QuantizedParts(NamedTuple):
    """(q - zero) * scale. All three have one rank."""

    q: Value
    scale: Value
    zero: Value


def quantized_in(product: Value) -> str | None:
    """The 8-bit precision that a product of dequantized operands could multiply in, if any."""
    if isinstance(product.op, p.Attention) or computed_as(product.dtype) != F32:
        return None
    a, b = map(quantized_parts, product.inputs)
    if not a or not b or a.q.is_constant or not b.q.is_constant or b.q.size == 0:
        return None
    if isinstance(product.op, p.Conv):
        summed = [*a.scale.shape, *a.zero.shape, *b.scale.shape[1:], *b.zero.shape[1:]]
    else:
        summed = [a.scale.shape[-1], a.zero.shape[-1], b.scale.shape[-2], b.zero.shape[-2]]
    if any(size != 1 for size in summed):
        return None
    if a.q.dtype == b.q.dtype == FP8:
        return "fp8" if uniform(a.zero) == uniform(b.zero) == 0 else None
    return "int8" if {computed_as(a.q.dtype), computed_as(b.q.dtype)} <= {I8, U8} else None


def quantized_parts(x: Value) -> QuantizedParts | None:
    """The integers, scale and zero point behind a Dequantize, or behind a view of one."""

    def ranked(q: Value, *others: Value) -> QuantizedParts:
        return QuantizedParts(q, *(y.reshape(*[1] * (q.rank - y.rank), *y.shape) for y in others))

    if isinstance(x.op, p.Dequantize):
        return ranked(*x.inputs) if x.inputs[0].shape == x.shape else None
    if not (is_float_cast(x) or isinstance(x.op, (*p.VIEWS, p.Concat))):
        return None
    pieces = [parts for y in x.inputs if (parts := quantized_parts(y))]
    if len(pieces) < len(x.inputs) or len({parts.q.dtype for parts in pieces}) > 1:
        return None
    q, scale, zero = pieces[0]
    match x.op:
        case p.Cast():
            return pieces[0]
        case p.Transpose():
            return QuantizedParts(*(y.apply(x.op) for y in pieces[0]))
        case p.Concat(axis):
            return _joined(pieces, axis) if x.is_constant else None
    is_single = scale.size == zero.size == 1
    return ranked(q.apply(x.op), scale.reshape(), zero.reshape()) if is_single else None


def is_float_cast(x: Value) -> bool:
    return isinstance(x.op, p.Cast) and is_float(x.dtype) and x.dtype.itemsize > 1


def _joined(pieces: list[QuantizedParts], axis: int) -> QuantizedParts | None:
    if any(y.size != y.shape[axis] for parts in pieces for y in parts[1:]):
        return None
    spread = (
        (q, *(y.broadcast_to(*p.replaced(y.shape, axis, q.shape[axis])) for y in others))
        for q, *others in pieces
    )
    return QuantizedParts(
        *(first.concat(axis, *rest) for first, *rest in zip(*spread, strict=True))
    )
