"""What one element of a quantized or a dequantized tensor is."""

from __future__ import annotations

from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.lowering.formulas.bodies import lowering
from tempra.lowering.formulas.lazy import Lazy, pointwise
from tempra.symbolic import scalar
from tempra.symbolic.dtypes import F32, is_float
from tempra.symbolic.scalar import Apply, Scalar, apply


@lowering(p.Quantize)
def quantize(op: p.Quantize, out: Value, *operands: Lazy) -> Lazy:
    x, scale, zero = (operand.broadcast_to(*out.shape).value.to(F32) for operand in operands)
    steps = x / scale
    if scalar.known(zero) != 0:
        steps = (steps if is_float(out.dtype) else apply("round", steps)) + zero
    if out.dtype.kind == "u":
        steps = _without_relu(steps)
    return pointwise(out.shape, lambda at: scalar.saturate(steps, out.dtype))


@lowering(p.Dequantize)
def dequantize(op: p.Dequantize, out: Value, *operands: Lazy) -> Lazy:
    q, scale, zero = (operand.broadcast_to(*out.shape).value.to(F32) for operand in operands)
    return Lazy(out.shape, (q if scalar.known(zero) == 0 else q - zero) * scale, F32)


def _without_relu(x: Scalar) -> Scalar:
    """Saturating to an unsigned type does its work."""
    is_relu = isinstance(x, Apply) and x.function == "max" and scalar.known(x.arguments[1]) == 0
    return x.operands[0] if is_relu else x
