"""Recognize attention, however it is spelled, so that its scores never reach memory."""

from __future__ import annotations

import functools
import itertools
import math
import operator

from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.passes.rewrite import Declined, Outcome, rule
from tempra.symbolic import scalar
from tempra.symbolic.dtypes import F16, F32, computed_as
from tempra.symbolic.scalar import Scalar

MOST_HEAD_SIZE = 256  # the templates keep a tile of results in registers
MOST_SCORE_STEPS = 12


@rule(p.MatMul)
def fuse_attention(value: Value) -> Outcome:
    """softmax(f(q @ k.T, ...)) @ v is attention, for any chain `f` of pointwise steps."""
    weights, v = value.inputs
    softmax, guard = _behind_guards(weights)
    if softmax.op != p.Softmax(softmax.rank - 1):
        return None
    if not (chain := _chain_to(softmax.inputs[0])):
        direct = _without_reshapes(softmax.inputs[0])
        return direct and {softmax.inputs[0]: direct}  # The next sweep fuses it.
    inside = {value, *guard, softmax, *chain}
    if any(x.is_output or not inside.issuperset(x.users) for x in inside - {value}):
        return Declined("the scores or the probabilities are also used elsewhere")
    (q, q_factors), (keys, k_factors) = map(_unscaled, chain[0].inputs)
    if not all(
        size in range(1, MOST_HEAD_SIZE + 1) for size in (q.shape[-1], keys.shape[-2], v.shape[-1])
    ):
        return Declined(f"heads must have a fixed size of at most {MOST_HEAD_SIZE}")
    casts = (x for x in guard if isinstance(x.op, p.Cast))
    if {x.dtype for x in (*chain, softmax, *casts)} - {F16, F32} or q.dtype != v.dtype:
        return Declined("only float32 and float16 are fused")
    if softmax.shape[:-1] != value.shape[:-1]:
        return Declined("the probabilities are shared by several values")
    score, extras = _score(chain, q_factors + k_factors)
    if inside.intersection(extras):
        return Declined("the scores are combined with themselves")
    q, k, v = (x.broadcast_to(*value.shape[:-2], *x.shape[-2:]) for x in (q, keys.swap_last(), v))
    selects = [x for x in guard if x.is_map("select")]
    op = p.Attention(score, any(map(_nan_test, selects)), any(map(_masked_row_test, selects)))
    return q.apply(op, k, v, *extras)


def _behind_guards(weights: Value) -> tuple[Value, list[Value]]:
    """What lies behind any casts and any `where(test, 0, x)`, and the values on the way."""
    passed = []
    while True:
        if isinstance(weights.op, p.Cast):
            passed.append(weights)
            (weights,) = weights.inputs
        elif _selects_zero(weights) and (test := _nan_test(weights) or _masked_row_test(weights)):
            passed += [weights, *test]
            weights = weights.inputs[2]
        else:
            return weights, passed


def _selects_zero(x: Value) -> bool:
    return x.is_map("select") and x.inputs[1].number == 0 and x.inputs[1].rank <= x.inputs[2].rank


def _nan_test(select: Value) -> list[Value]:
    """The values of the condition in `where(isnan(x), 0, x)`, or nothing."""
    condition, _, x = select.inputs
    if not condition.is_map("not"):
        return []
    (equal,) = condition.inputs
    return [condition, equal] if equal.is_map("eq") and equal.inputs == (x, x) else []


def _masked_row_test(select: Value) -> list[Value]:
    """The values of the condition in `where(max(s) == -inf, 0, softmax(s))`, or nothing."""
    condition, _, softmax = select.inputs
    if not condition.is_map("eq") or not isinstance(softmax.op, p.Softmax):
        return []
    (peak, lowest), (scores,), axis = condition.inputs, softmax.inputs, softmax.op.axis
    if lowest.number != -math.inf or lowest.rank > scores.rank:
        return []
    if peak is scores:  # The maximum over a single key is the score itself.
        return [condition] if scores.shape[axis] == 1 else []
    is_peak = (peak.op, peak.inputs) == (p.Reduce("max", (axis,)), (scores,))
    return [condition, peak] if is_peak else []


def _chain_to(scores: Value, steps: int = MOST_SCORE_STEPS) -> list[Value]:
    """A product and the pointwise steps from it to `scores`, or nothing."""
    if isinstance(scores.op, p.MatMul):
        return [scores]
    if steps and isinstance(scores.op, (p.Map, p.Cast)):
        for operand in scores.inputs:
            if operand.shape == scores.shape and (chain := _chain_to(operand, steps - 1)):
                return [*chain, scores]
    return []


def _without_reshapes(scores: Value) -> Value | None:
    """reshape(f(reshape(s), mask)) == f(s, reshape(mask)), as in Swin's shifted windows."""
    if not isinstance(scores.op, p.Reshape) or not isinstance((step := scores.inputs[0]).op, p.Map):
        return None
    for view in step.inputs:
        if not isinstance(view.op, p.Reshape) or view.shape != step.shape:
            continue
        if (plain := view.inputs[0]).shape == scores.shape and _chain_to(plain):
            operands = (
                plain if x is view else x.stretched(*step.shape).reshape(*scores.shape)
                for x in step.inputs
            )
            return scores.graph.apply(step.op, *operands)
    return None


def _unscaled(x: Value) -> tuple[Value, list[Value]]:
    """Exporters scale q and k before their product. Scaling the scores instead saves a pass."""
    if x.is_map("mul"):
        for plain, factor in (x.inputs, x.inputs[::-1]):
            if factor.size == 1 and plain.shape == x.shape:
                return plain, [factor.reshape()]
    return x, []


def _score(chain: list[Value], factors: list[Value]) -> tuple[Scalar, list[Value]]:
    """The chain as a scalar expression, and the tensors that it reads besides the product."""
    extras: list[Value] = []

    def operand(x: Value) -> Scalar:
        if x.number is not None:
            return scalar.const(x.number, computed_as(x.dtype))
        extras.append(x)
        return scalar.Argument(computed_as(x.dtype), len(extras))

    scale = functools.reduce(operator.mul, map(operand, factors), scalar.const(1, F32))
    score = scalar.Argument(F32, 0) * scale
    for previous, step in itertools.pairwise(chain):
        if isinstance(step.op, p.Map):
            operands = [score if x is previous else operand(x) for x in step.inputs]
            score = scalar.apply(step.op.function, *operands)
    return score, extras
