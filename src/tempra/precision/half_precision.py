"""Choose, by dataflow, what is float16 or bfloat16 in a build of reduced precision.

Products multiply in half precision, and the tensors between them are stored so. All other
arithmetic is float32 in registers. Whatever might leave float16's range or need the missing digits
(sums, squares, exponentials, masks, positions) stays float32 until a normalization or a product
takes it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tempra.graph import primitives as p
from tempra.graph.graph import Graph, ancestors
from tempra.graph.value import Value
from tempra.precision.formats import HALVES, TYPES
from tempra.precision.overrides import RequestedPrecisions
from tempra.symbolic.dtypes import F16, F32, Array, DType, is_float, peak_of

_LARGEST = float(np.finfo(F16).max)
_MOVES = (*p.VIEWS, p.Concat, p.Pad, p.Gather)
_KEEPS_RANGE = {"add", "sub", "mul", "min", "max", "neg", "abs", "select", "tanh", "erf", "sigmoid"}


@dataclass(frozen=True)
class HalfPrecisionChoice:
    products: dict[Value, str]  # those of float32 operands
    stored: dict[Value, DType]
    weights: dict[str, DType]  # rounded once, before they are stored
    reasons: dict[Value, str]  # why something stays in float32


def choose_half_precision(graph: Graph, requested: RequestedPrecisions) -> HalfPrecisionChoice:
    values = list(graph)
    every = [x for x in values if isinstance(x.op, p.PRODUCTS) and not x.is_constant]
    products = {x: requested.float_of(x) for x in every if x.inputs[0].dtype == F32}
    reasons = {}
    has_fp16 = "fp16" in (requested.otherwise, *products.values())
    too_large = [x for x in values if has_fp16 and _is_too_large(x)]
    for product in [x for x, precision in products.items() if precision == "fp16" and too_large]:
        behind = {*ancestors(x for x in _factors(product) if x.is_constant), *_read_by([product])}
        if large := next((x for x in too_large if x in behind), None):
            products[product] = "fp32"
            reasons[product] = f"its weight {large.name!r} has values beyond the range of fp16"
    stored = _used_only_as_factors(values, products)
    weights = {x.op.name: dtype for x, dtype in stored.items() if isinstance(x.op, p.Weight)}
    if requested.otherwise in HALVES:
        half = TYPES[requested.otherwise]
        others = {x for x, precision in products.items() if precision != requested.otherwise}
        narrow = [x for x in every if x not in others and x.inputs[0].dtype.itemsize <= 4]
        feeding = set(ancestors(x for product in narrow for x in _factors(product)))
        kept = others | {x for x in values if x.inputs and requested.of(x) == "fp32"}
        moderate = _moderate(values, kept.union(too_large))
        stored |= dict.fromkeys(moderate & feeding - _read_by(others), half)
        weights |= {
            x.op.name: half
            for x in feeding
            if isinstance(x.op, p.Weight) and _is_only_looked_up(x) and x.dtype == F32
            if x not in too_large and kept.isdisjoint(x.users)
        }
        reasons |= {
            x: _why_wide(x, moderate)
            for x in values
            if x in feeding and x.name and x.dtype == F32 and x.inputs and not x.is_constant
            if x not in stored and x not in moderate and x not in kept
            if not isinstance(x.op, (*_MOVES, *p.PRODUCTS))
        }
    computed = {
        x: dtype
        for x, dtype in stored.items()
        if x.dtype == F32 and not x.is_constant and not isinstance(x.op, _MOVES)
    }
    weights = {name: dtype for name, dtype in weights.items() if name not in graph.pinned}
    return HalfPrecisionChoice(products, computed, weights, reasons)


def _factors(product: Value) -> tuple[Value, ...]:
    return product.inputs[:3]


def _fits(weight: Array) -> bool:
    return peak_of(weight) <= _LARGEST


def _is_too_large(x: Value) -> bool:
    return isinstance(x.op, p.Weight) and x.dtype == F32 and not _fits(x.graph.weights[x.op.name])


def _is_only_looked_up(table: Value) -> bool:
    return table.rank == 2 and all(user.op == p.Gather(0) for user in table.users)


def _read_by(products: Iterable[Value]) -> set[Value]:
    """Their factors, and whatever those are views or copies of."""
    factors = [x for product in products for x in _factors(product)]
    moves = ancestors(factors, stop=lambda x: not isinstance(x.op, _MOVES))
    return {*factors, *(x for move in moves for x in move.inputs)}


def _used_only_as_factors(values: list[Value], products: Mapping[Value, str]) -> dict[Value, DType]:
    """The values that would be rounded anyway before anything is computed from them."""
    found: dict[Value, DType] = {}

    def rounding(user: Value, value: Value) -> DType:
        if user in products:
            return F32 if value in user.inputs[3:] else TYPES[products[user]]
        return found.get(user, F32) if isinstance(user.op, _MOVES) else F32

    for value in reversed(values):
        types = {rounding(user, value) for user in value.users}
        if value.dtype == F32 and not value.is_output and len(types) == 1 and F32 not in types:
            found[value] = types.pop()
    return found


def _moderate(values: list[Value], kept: set[Value]) -> set[Value]:
    """The results of products and normalizations, and what keeps their order of magnitude."""
    moderate: set[Value] = set()
    for value in values:
        floats = [x for x in value.inputs if is_float(x.dtype)]
        match value.op:
            case p.Normalize() | p.Softmax() | p.Weight() | p.Dequantize():
                keeps = True
            case p.Constant():
                keeps = value.dtype == F32 and _fits(value.graph.contents(value))
            case p.Map("sqrt") if value.is_constant:  # of a variance, which may itself be large
                keeps = True
            case p.Map(function):
                keeps = function in _KEEPS_RANGE and not _is_square(value)
                keeps &= moderate.issuperset(floats)
            case p.Pool("max") | p.Reduce("max" | "min"):
                keeps = moderate.issuperset(floats)
            case p.MatMul() | p.Conv() | p.Attention():
                keeps = value.inputs[0].dtype == F32 and not value.is_constant
            case _:
                keeps = isinstance(value.op, _MOVES) and moderate.issuperset(floats)
        keeps |= value.is_constant and bool(value.inputs) and moderate.issuperset(floats)
        if keeps and value not in kept:
            moderate.add(value)
    return moderate


def _is_square(x: Value) -> bool:
    return x.is_map("mul") and x.inputs[0] is x.inputs[1]


def _why_wide(x: Value, moderate: set[Value]) -> str:
    if _is_square(x):
        return "squares need the range"
    if isinstance(x.op, (p.Reduce, p.Pool)):
        return "sums need the range and the digits"
    if isinstance(x.op, p.Cast):
        return "masks and positions need the range and the digits"
    wide = next((y for y in x.inputs if is_float(y.dtype) and y not in moderate), None)
    if wide is None:
        return "its range is not known"
    return (
        f"it follows from {wide.name!r}, which is fp32" if wide.name else _why_wide(wide, moderate)
    )
