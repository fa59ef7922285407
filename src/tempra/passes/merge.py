"""Merge products that share an operand, such as those for queries, keys and values."""

from __future__ import annotations

from dataclasses import dataclass

from tempra.graph import primitives as p
from tempra.graph.encoded import Decode
from tempra.graph.value import Value
from tempra.passes.rewrite import Outcome, rule
from tempra.symbolic import dims


@dataclass(frozen=True)
class _Projection:
    result: Value
    weights: Value
    bias: Value | None
    scale: Value | None  # one number, as many models multiply their queries by


@rule(p.MatMul)
def merge_projections(value: Value) -> Outcome:
    """x @ A + a and x @ B + b are slices of x @ [A B] + [a b].

    Only projections whose results are merely viewed are merged: any other would lose its epilogue.
    """
    x = value.inputs[0]
    found = [_projection(user) for user in dict.fromkeys(x.users) if user.inputs[0] is x]
    storage = _storage(value.inputs[1])
    parts = [part for part in found if part and _storage(part.weights) == storage]
    if len(parts) < 2 or x.is_constant:
        return None
    merged = x @ parts[0].weights.concat(1, *(part.weights for part in parts[1:]))
    if any(part.bias for part in parts):
        zero = x.like(0)
        first, *others = [part.bias or zero.broadcast_to(part.weights.shape[1]) for part in parts]
        merged = merged + first.concat(0, *others)
    if any(part.scale for part in parts):
        one = x.like(1)
        first, *others = [(part.scale or one).broadcast_to(part.weights.shape[1]) for part in parts]
        merged = merged * first.concat(0, *others)
    widths = [part.weights.shape[1] for part in parts]
    return {
        part.result: merged.slice(-1, dims.total(widths[:n]), widths[n])
        for n, part in enumerate(parts)
    }


def _storage(weights: Value) -> object:
    """The format of quantized weights, or None. Joined with another, they would be widened."""
    while isinstance(weights.op, (p.Cast, p.Transpose)):
        (weights,) = weights.inputs
    if isinstance(weights.op, Decode):
        return weights.op.format
    return weights.inputs[0].dtype if isinstance(weights.op, p.Dequantize) else None


def _projection(product: Value) -> _Projection | None:
    if not isinstance(product.op, p.MatMul):
        return None
    weights, result, bias = product.inputs[1], product, None
    if (user := product.only_user) and user.is_map("add"):
        other = user.inputs[user.inputs[0] is product]
        if other.is_constant and other.shape == product.shape[-1:]:
            result, bias = user, other
    scale = None
    if (user := result.only_user) and user.is_map("mul"):
        other = user.inputs[user.inputs[0] is result]
        if other.is_constant and other.size == 1 and user.shape == product.shape:
            result, scale = user, other.reshape()
    is_viewed = not result.is_output and all(
        isinstance(user.op, (p.Reshape, p.Transpose, p.Attention)) for user in result.users
    )
    return (
        _Projection(result, weights, bias, scale)
        if is_viewed and weights.is_constant and weights.rank == 2
        else None
    )
