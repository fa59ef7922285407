"""Estimate how large a graph's tensors are, from its weights alone.

An estimate is a root mean square. It starts where the size is known whatever the input: at a
normalization, at a lookup in a table, or at a product whose weights have an extreme size. It then
follows the dataflow as if elements were independent. Its error grows with each product, so it ends
after a few. A residual stream keeps its estimate, because every branch starts at a normalization.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tempra.graph import primitives as p
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.symbolic import dims
from tempra.symbolic.dtypes import Array, is_float

MOST_PRODUCTS = 3  # An estimate is not trusted through more products than this.
MOST_SAMPLES = 2**16  # A larger weight is measured on a random sample of this size.
ORDINARY_WEIGHTS = (2.0**-14, 2.0**7)  # Beyond these, weights say more than an unknown input does.
_LIMIT = 1e100  # Estimates stop here, so that their squares stay finite.
_SAME_SIZE = (*p.VIEWS, p.Cast, p.Pad, p.Gather)


class _Magnitude(NamedTuple):
    rms: float
    products: int = 0  # since the last tensor of a known size


_UNIT = _Magnitude(1.0)  # It also stands in for an operand of unknown size beside a known one.


def estimate_magnitudes(graph: Graph) -> dict[Value, float]:
    """The root mean square of each float value that has an estimate."""
    known: dict[Value, _Magnitude] = {}
    for value in graph:
        if is_float(value.dtype) and (found := _estimate(value, known)):
            known[value] = found._replace(rms=min(found.rms, _LIMIT))
    return {value: magnitude.rms for value, magnitude in known.items()}


def _estimate(value: Value, known: Mapping[Value, _Magnitude]) -> _Magnitude | None:
    if isinstance(value.op, (p.Weight, p.Constant)):
        return _Magnitude(_rms(value.graph.evaluate([value], {}, dims.typical)[0]))
    if isinstance(value.op, p.Normalize) or _is_normalization(value):
        return _UNIT
    if isinstance(value.op, _SAME_SIZE):
        return known.get(value.inputs[0])
    if isinstance(value.op, p.PRODUCTS):
        found = _of_product(value, known)
        return found if found and found.products <= MOST_PRODUCTS else None
    floats = [x for x in value.inputs if is_float(x.dtype)]
    if any(x.is_constant and x not in known for x in floats):
        return None
    if not any(x in known and (value.is_constant or not x.is_constant) for x in floats):
        return None
    return _of_elements(value, floats, [known.get(x, _UNIT) for x in floats])


def _of_product(product: Value, known: Mapping[Value, _Magnitude]) -> _Magnitude | None:
    a, b = product.inputs[:2]
    if isinstance(product.op, p.Attention):  # It averages its values.
        return known.get(product.inputs[2])
    if isinstance(a.op, p.Softmax):
        return known.get(b)
    if any(x.is_constant and x not in known for x in (a, b)):
        return None
    low, high = ORDINARY_WEIGHTS
    if not any(x in known and not (x.is_constant and low < known[x].rms < high) for x in (a, b)):
        return None
    depth = dims.product(b.shape[1:]) if isinstance(product.op, p.Conv) else a.shape[-1]
    first, second = (known.get(x, _UNIT) for x in (a, b))
    rms = first.rms * second.rms * math.sqrt(dims.typical(depth))
    return _Magnitude(rms, max(first.products, second.products) + 1)


def _of_elements(
    value: Value, operands: Sequence[Value], sizes: Sequence[_Magnitude]
) -> _Magnitude | None:
    """For a value that is no product. Its age is that of the operand that decides its size."""
    varying = [size for x, size in zip(operands, sizes, strict=True) if not x.is_constant]
    largest, oldest = max(varying or sizes), max(size.products for size in sizes)
    match value.op:
        case p.Map("add" | "sub"):
            return largest._replace(rms=math.hypot(*(size.rms for size in sizes)))
        case p.Map("mul"):
            return _Magnitude(sizes[0].rms * sizes[1].rms, oldest)
        case p.Map("div") if operands[1].number and sizes[1].rms:
            return _Magnitude(sizes[0].rms / sizes[1].rms, oldest)
        case p.Map("pow") if operands[1].number in (2, 3):
            return _Magnitude(sizes[0].rms ** operands[1].number, oldest)
        case p.Map("tanh" | "erf"):
            return largest._replace(rms=min(largest.rms, 1))
        case p.Map("sigmoid"):
            return largest._replace(rms=0.5)
        case p.Map("min") if any(x.number for x in operands):  # It is a clip, as in ReLU6.
            return min(sizes)._replace(products=oldest)
        case p.Map("max" | "min" | "select" | "neg" | "abs") | p.Concat() | p.Update():
            return largest
        case p.Pool("max") | p.Reduce("max" | "min"):
            return largest
    return None


def _is_normalization(value: Value) -> bool:
    """Whether it is spelled out as x / sqrt(sum(...)) or x * (1 / sqrt(sum(...))), as in T5."""
    is_scaling = value.is_map("div") or value.is_map("mul")
    operands = value.inputs if is_scaling and not any(x.is_constant for x in value.inputs) else ()
    return any(x.size != value.size and _is_root_of_a_sum(x) for x in operands)


def _is_root_of_a_sum(x: Value) -> bool:
    has_root = False
    while isinstance(x.op, (*p.POINTWISE, *p.VIEWS)):
        has_root |= x.is_map("sqrt") or x.is_map("pow")
        varying = [y for y in x.inputs if not y.is_constant and not isinstance(y.op, p.Constant)]
        if len(varying) != 1:
            return False
        (x,) = varying
    return has_root and isinstance(x.op, p.Reduce)


def _rms(array: Array) -> float:
    """Infinities and NaN are left out, since they stay what they are in any type."""
    flat = array.reshape(-1)
    if flat.size > MOST_SAMPLES:
        flat = flat[np.random.default_rng(0).integers(0, flat.size, MOST_SAMPLES)]
    numbers = flat.astype(np.float64)
    numbers = numbers[np.isfinite(numbers)].clip(-_LIMIT, _LIMIT)
    return math.sqrt(np.square(numbers).mean()) if numbers.size else 0.0
