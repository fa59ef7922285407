"""Quantized tensors in a graph, and exact products of 8-bit integers with any zero points."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F32, I8, I32, U8, DType


def quantize(x: Value, scale: Value, zero: Value) -> Value:
    return x.cast(F32).apply(p.Quantize(), scale.cast(F32), zero)


def dequantize(q: Value, scale: Value, zero: Value | None = None) -> Value:
    return q.apply(p.Dequantize(), scale.cast(F32), zero or q.like(0))


def uniform(x: Value) -> float | None:
    """The number in all of a tensor, if that is known at build time. Its weights are pinned."""
    if not x.is_constant or x.size == 0:
        return None
    values = x.graph.contents(x).astype(np.float64)
    return values.item(0) if (values == values.item(0)).all() else None


def as_type(q: Value, dtype: DType) -> Value:
    """int8 as uint8 or the reverse, moved by 128. Differences from a zero point stay the same."""
    return q if q.dtype == dtype else q.cast(U8).map("xor", 128).cast(dtype)


def integer_product(
    op: p.MatMul | p.Conv, a: Value, a_zero: Value, b: Value, b_zero: Value
) -> Value:
    """op(a - a_zero, b - b_zero) in int32. Each zero point broadcasts with its own operand.

    The kernels multiply by plain int8, so the zero points become corrections of their sums. For
    weights, those are computed at load.
    """
    b, b_zero = as_type(b, I8), as_type(b_zero, I8)
    if isinstance(op, p.Conv):
        op, a = _with_padding(op, a, a_zero)
    total = a.apply(op, b)
    if uniform(a_zero) != 0:
        total = total - a_zero.cast(I32) * _sums_of_right(op, b)
    if uniform(b_zero) != 0:
        each = b_zero.reshape(b_zero.size).along(1, b.rank) if isinstance(op, p.Conv) else b_zero
        depth = dims.product(b.shape[1:]) if isinstance(op, p.Conv) else b.shape[-2]
        sums = _sums_of_left(op, a, b) - a_zero.cast(I32) * depth
        total = total - sums * each.cast(I32)
    return total


def _with_padding(conv: p.Conv, x: Value, zero: Value) -> tuple[p.Conv, Value]:
    """A convolution pads with 0, so any other zero point has to be put there beforehand."""
    before = [window.before for window in conv.windows]
    after = [dims.maximum(w.reach - n, 0) for w, n in zip(conv.windows, x.shape[2:], strict=True)]
    if uniform(zero) == 0 or all(pad == 0 for pad in (*before, *after)):
        return conv, x
    padded = x.apply(p.Pad((0, 0, *before), (0, 0, *after), "constant"), zero.reshape())
    return replace(conv, windows=tuple(replace(w, before=0) for w in conv.windows)), padded


def _sums_of_right(op: p.MatMul | p.Conv, b: Value) -> Value:
    if isinstance(op, p.MatMul):
        return b.cast(I32).reduce("add", [-2])
    return b.cast(I32).reduce("add", range(1, b.rank)).along(1, b.rank)


def _sums_of_left(op: p.MatMul | p.Conv, a: Value, b: Value) -> Value:
    if isinstance(op, p.MatMul):
        return a.cast(I32).reduce("add", [-1])
    sums = a.apply(op, b.like(1).broadcast_to(op.groups, *b.shape[1:]))
    (images, groups, *space), filters = sums.shape, b.shape[0]
    if groups == 1:
        return sums
    spread = sums.reshape(images, groups, 1, *space)
    return spread.broadcast_to(images, groups, filters // groups, *space).reshape(
        images, filters, *space
    )
