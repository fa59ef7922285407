"""Algebraic simplifications of the graph."""

from __future__ import annotations

from dataclasses import replace

from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.passes.rewrite import Outcome, rule
from tempra.symbolic import dims
from tempra.symbolic.dtypes import computed_as


@rule(p.Reshape)
def join_reshapes(value: Value) -> Outcome:
    """Only the last of two reshapes matters."""
    (inner,) = value.inputs
    return inner.inputs[0].reshape(*value.shape) if isinstance(inner.op, p.Reshape) else None


@rule(p.Transpose)
def join_transposes(value: Value) -> Outcome:
    """Two permutations are one."""
    (inner,) = value.inputs
    match value.op, inner.op:
        case p.Transpose(second), p.Transpose(first):
            return inner.inputs[0].transpose(*(first[axis] for axis in second))
    return None


@rule(p.Map)
def multiply_inside_erf(value: Value) -> Outcome:
    """erf(x / c) == erf(x * (1 / c)), to within the error of erf itself. GELU is exported so."""
    if not value.is_map("erf") or not (quotient := value.inputs[0]).is_map("div"):
        return None
    x, divisor = quotient.inputs
    return (
        (x * (1 / divisor)).map("erf") if divisor.number and 1 <= abs(divisor.number) <= 2 else None
    )


@rule(p.Map)
def keep_near_certainties(value: Value) -> Outcome:
    """log(sum(exp(x - max(x)))) == log1p(the sum less its largest term), which is 1.

    Added to that 1, the tiny terms of a confident classifier would be rounded away.
    """
    if not value.is_map("log") or not isinstance(op := value.inputs[0].op, p.Reduce):
        return None
    (terms,) = value.inputs[0].inputs
    if op.function != "add" or not terms.is_map("exp") or not terms.inputs[0].is_map("sub"):
        return None
    x, peak = terms.inputs[0].inputs
    if (peak.op, peak.inputs) != (p.Reduce("max", op.axes), (x,)):
        return None
    shifted = terms.inputs[0].cast(computed_as(x.dtype))
    is_peak = shifted.map("eq", 0)
    ties = is_peak.cast(shifted.dtype).reduce("add", op.axes) - 1
    others = is_peak.select(0, shifted.map("exp")).reduce("add", op.axes)
    return (others + ties).map("log1p").cast(value.dtype)


@rule(p.Conv)
def pad_inside_conv(value: Value) -> Outcome:
    """conv(pad(x, 0)) == conv(x) with more padding, when only spatial axes are padded."""
    padded, weights = value.inputs
    match value.op, padded.op:
        case p.Conv(windows, groups), p.Pad((0, 0, *before), (0, 0, *after), "constant"):
            x, fill = padded.inputs
            if fill.number == 0 and all(dims.at_most(0, pad) for pad in (*before, *after)):
                pairs = zip(windows, before, strict=True)
                wider = tuple(replace(window, before=window.before + pad) for window, pad in pairs)
                return x.apply(p.Conv(wider, groups), weights)
    return None


SIMPLIFY = (
    join_reshapes,
    join_transposes,
    multiply_inside_erf,
    keep_near_certainties,
    pad_inside_conv,
)
