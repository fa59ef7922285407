"""The elements of small tensors as dimensions, read at run time only where they must be.

Joining and arithmetic stay symbolic, so a shape made of two constants and one computed number
keeps its constants.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from tempra.errors import ModelError, ShapeError
from tempra.graph import primitives as p
from tempra.graph.folding import MOST_ELEMENTS, constant_of, fold
from tempra.program.control import Read
from tempra.symbolic import dims
from tempra.symbolic.dims import Shape, Symbol
from tempra.symbolic.dtypes import BOOL, I64

if TYPE_CHECKING:
    from tempra.graph.graph import Graph
    from tempra.graph.value import Value

_MOST_FOLLOWED = 16  # Larger operands are computed by a kernel, and not symbolically.
_MOST_DEPTH = 24
_MOST_STEPS = 128
_ARITHMETIC = (p.Constant, p.Weight, p.Map, p.Cast, p.Reduce, p.Concat, p.Gather, *p.VIEWS)


class FreeLengthError(ModelError):
    """The importer answers this by trying each length that the vector may have."""

    def __init__(self, vector: Value) -> None:
        super().__init__(
            f"{vector.name!r} decides sizes, so it needs a fixed shape, not {vector.type}",
            hint="declare that tensor's shape, in the model or with `input_shapes`",
        )
        self.vector = vector


def read_sizes(value: Value, low: float, high: float, typical: int | None) -> Shape:
    if value.dtype.kind not in "biu":
        raise ModelError(f"{value.name!r} must hold integers, not {value.dtype}")
    if not value.type.is_static:
        raise FreeLengthError(value)
    if dims.typical(value.size) > MOST_ELEMENTS:
        raise ModelError(
            f"{value.name!r} decides sizes, so it may have at most {MOST_ELEMENTS} elements, "
            f"and it is {value.type}"
        )
    sizes = _elements(value, _MOST_DEPTH, (low, high, typical))
    if low == -math.inf:
        return sizes
    for size in sizes:
        message = f"no element of {{}} may be below {low}"
        value.graph.require(dims.is_at_most(int(low), size), message, sizes)
    return tuple(dims.maximum(size, int(low)) for size in sizes)


def read_as(value: Value, symbols: tuple[Symbol, ...]) -> Shape:
    graph = value.graph
    graph.scope.actions.append(Read(graph.label, (value,), (), symbols))
    graph.raw.update(x for x in symbols if x.low < 0 or value in graph.inputs.values())
    graph.scope.read[value] = tuple(symbol.dim for symbol in symbols)
    return graph.scope.read[value]


_Span = tuple[float, float, int | None]
_ANY: _Span = (-math.inf, math.inf, None)


def _elements(value: Value, depth: int, span: _Span) -> Shape:
    graph = value.graph
    if isinstance(value.op, p.Constant) or value.is_constant:
        return tuple(int(x) if isinstance(x, bool) else x for x in _listed(graph.contents(value)))
    if value in graph.scope.read:
        return graph.scope.read[value]
    if depth and _is_followed(value):
        inner = span if isinstance(value.op, p.Reshape) else _ANY
        operands = [_as_constant(x, _elements(x, depth - 1, inner)) for x in value.inputs]
        if folded := fold(value.op, operands, value.type):
            graph.scope.read[value] = _elements(graph.apply(folded), 0, span)
            return graph.scope.read[value]
    low, high, typical = (0, 1, 1) if value.dtype == BOOL else span
    low = max(low, 0) if value.dtype.kind == "u" else low
    usual = _at_typical_sizes(value) or [0] * dims.typical(value.size)
    symbols = (
        graph.symbol(element_name(value.name or "size", n), low, high, x if x > 0 else typical)
        for n, x in enumerate(usual)
    )
    return read_as(value, tuple(symbols))


def _at_typical_sizes(value: Value) -> list[int] | None:
    """The elements that kernels are tuned for, if they come from other sizes and not from data.

    A detector scales its image by arithmetic in floats, and all its layers take their sizes so.
    """
    behind, waiting = {value}, [value]
    while waiting:
        x = waiting.pop()
        is_small = x.type.is_static and dims.typical(x.size) <= _MOST_FOLLOWED
        if not is_small or not isinstance(x.op, _ARITHMETIC) or len(behind) > _MOST_STEPS:
            return None
        waiting += set(x.inputs) - behind
        behind.update(x.inputs)
    try:
        return [*map(int, value.graph.evaluate([value], {}, dims.typical)[0].flat)]
    except (ModelError, ShapeError, IndexError):  # The model may not run at its typical sizes.
        return None


def is_raw(dim: dims.Dim, graph: Graph) -> bool:
    """Whether a dimension depends on a tensor's values, which may be codes such as -1."""
    return not graph.raw.isdisjoint(dims.variables(dim))


def element_name(tensor: str, number: int) -> str:
    return f"{tensor}({number})"


def _is_followed(value: Value) -> bool:
    """Whether to compute it symbolically. Narrow integers are not, since they may wrap around."""
    moves = isinstance(value.op, (*p.VIEWS, p.Concat, p.Gather))
    computes = isinstance(value.op, (p.Map, p.Cast)) and value.dtype in (I64, BOOL)
    return (moves or computes) and all(
        x.dtype.kind in "bi" and x.type.is_static and dims.typical(x.size) <= _MOST_FOLLOWED
        for x in value.inputs
    )


def _as_constant(value: Value, elements: Shape) -> p.Constant:
    shape = [dims.typical(dim) for dim in value.shape]
    return constant_of(np.array(elements, object).reshape(shape), value.type)


def _listed(array: np.ndarray) -> list[dims.Dim]:
    elements: list[dims.Dim] = array.ravel().tolist()
    return elements
