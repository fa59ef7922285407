"""Tensors and sequences that the script hands on: into blocks, out of them, and from builtins."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import cast

from tempra.errors import ModelError
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.importer.items import Kept, Listed, Pattern, Tensors
from tempra.program.control import Builtin, Measure, symbols_in
from tempra.symbolic.dims import Dim, Symbol
from tempra.symbolic.dtypes import DType
from tempra.symbolic.types import TensorType


class Handover:
    """New tensors whose varying sizes are measured once the action that gives them has run."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tensors: list[Value] = []
        self._measures: list[Measure[Value]] = []

    def tensor(self, dtype: DType, pattern: Pattern) -> Value:
        symbols = tuple(self.graph.symbol("size") if dim is None else None for dim in pattern)
        shape = tuple(
            s.dim if s else cast("Dim", dim) for s, dim in zip(symbols, pattern, strict=True)
        )
        self.tensors.append(tensor := self.graph.placeholder(TensorType(dtype, shape)))
        if any(symbols):
            self._measures.append(Measure("", (tensor,), (), symbols))
        return tensor

    def sequence(self, dtype: DType, element: Pattern | None) -> Kept:
        return Kept(self.tensor(dtype, (None,)), element)

    def measure(self) -> None:
        self.graph.scope.actions += self._measures


def builtin(
    function: str,
    inputs: Sequence[Value],
    arguments: Sequence[Dim],
    like: tuple[Graph, DType, Pattern],
) -> Value:
    """The result of one of the runtime's functions, in a graph and of a type and shape."""
    graph, dtype, pattern = like
    handover = Handover(graph)
    result = handover.tensor(dtype, pattern)
    graph.scope.actions.append(
        Builtin(graph.label, tuple(inputs), (result,), function, tuple(arguments))
    )
    handover.measure()
    return result


def kept(graph: Graph, sequence: Tensors) -> Kept:
    if isinstance(sequence, Kept):
        return sequence
    handle = builtin(
        "construct", sequence.tensors, (), (graph, sequence.dtype, (len(sequence.tensors),))
    )
    return Kept(handle, element_of(sequence))


def element_of(sequence: Tensors) -> Pattern | None:
    if isinstance(sequence, Listed):
        return functools.reduce(common, (x.shape for x in sequence.tensors), None)
    return sequence.element


def common(a: Pattern | None, b: Pattern | None) -> Pattern | None:
    if a is None or b is None:
        return b if a is None else a
    if len(a) != len(b):
        raise ModelError(
            f"tensors of ranks {len(a)} and {len(b)} cannot take each other's place in a loop "
            "or a sequence"
        )
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def seen_outside(pattern: Pattern, outer: set[Symbol]) -> Pattern:
    """Sizes that depend on a block's own symbols mean nothing beyond it."""
    return tuple(dim if symbols_in(dim) <= outer else None for dim in pattern)


def nothing_like(graph: Graph, dtype: DType, pattern: Pattern) -> Value:
    """Zeros, of which there are none where the size varies."""
    return graph.constant(0, dtype).broadcast_to(*(0 if dim is None else dim for dim in pattern))
