"""Choose, by dataflow, what is float16 in a half-precision build.

Products multiply in float16, and the tensors between them are stored so. All other arithmetic is
float32 in registers. Whatever might leave float16's range or need its missing digits (sums,
squares, exponentials, masks, positions) stays float32 until a normalization or a product takes it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from tempra.graph import primitives as p
from tempra.graph.dtypes import F16, F32, Array
from tempra.graph.graph import Graph, ancestors
from tempra.graph.value import Value

_LARGEST = float(np.finfo(F16).max)
_MOVES = (*p.VIEWS, p.Concat, p.Pad, p.Gather)
_KEEPS_RANGE = {"add", "sub", "mul", "min", "max", "neg", "abs", "select", "tanh", "erf", "sigmoid"}


@dataclass(frozen=True)
class HalfPrecision:
    products: set[Value] = field(default_factory=set)
    stored: set[Value] = field(default_factory=set)
    weights: set[str] = field(default_factory=set)  # rounded once, before they are stored


def choose_half_precision(graph: Graph) -> HalfPrecision:
    values = list(graph)
    too_large = {
        value
        for value in values
        if isinstance(value.op, p.Weight) and not _fits(graph.weights[value.op.name])
    }
    products = {
        value
        for value in values
        if isinstance(value.op, p.PRODUCTS) and value.dtype == F32 and not value.is_constant
        if too_large.isdisjoint(ancestors(x for x in _factors(value) if x.is_constant))
    }
    feeds_product = set(ancestors(x for product in products for x in _factors(product)))
    only_factors = _used_only_as_factors(values, products)
    weights = {
        value.op.name
        for value in values
        if isinstance(value.op, p.Weight) and value.dtype == F32 and value not in too_large
        if value.op.name not in graph.pinned
        if value in only_factors or (value in feeds_product and _is_only_looked_up(value))
    }
    stored = (_moderate(values, products) & feeds_product) | only_factors
    computed = {
        x for x in stored if x.dtype == F32 and not x.is_constant and not isinstance(x.op, _MOVES)
    }
    return HalfPrecision(products, computed, weights)


def _factors(product: Value) -> tuple[Value, ...]:
    return product.inputs[:3]


def _fits(weight: Array) -> bool:
    return weight.size == 0 or max(float(weight.max()), -float(weight.min())) <= _LARGEST


def _is_only_looked_up(table: Value) -> bool:
    return table.rank == 2 and all(user.op == p.Gather(0) for user in table.users)


def _used_only_as_factors(values: list[Value], products: set[Value]) -> set[Value]:
    """The values that would be rounded anyway before anything is computed from them."""
    found: set[Value] = set()

    def rounds(user: Value, value: Value) -> bool:
        if user in products:
            return value not in user.inputs[3:]
        return user in found and isinstance(user.op, _MOVES)

    for value in reversed(values):
        if not value.is_output and all(rounds(user, value) for user in value.users):
            found.add(value)
    return found


def _moderate(values: list[Value], products: set[Value]) -> set[Value]:
    """The results of products and normalizations, and what keeps their order of magnitude."""
    moderate: set[Value] = set()
    for value in values:
        floats = [x for x in value.inputs if x.dtype.kind == "f"]
        match value.op:
            case p.Normalize() | p.Softmax() | p.Weight():
                keeps = True
            case p.Constant():
                keeps = value.dtype == F32 and _fits(value.graph.contents(value))
            case p.Map(function):
                is_square = function == "mul" and value.inputs[0] is value.inputs[1]
                keeps = function in _KEEPS_RANGE and not is_square and moderate.issuperset(floats)
            case p.Pool("max") | p.Reduce("max" | "min"):
                keeps = moderate.issuperset(floats)
            case _:
                keeps = value in products or (
                    isinstance(value.op, _MOVES) and moderate.issuperset(floats)
                )
        if keeps or (value.is_constant and value.inputs and moderate.issuperset(floats)):
            moderate.add(value)
    return moderate
