"""Placeholders for what an action gives or a block takes, whose sizes only a run may tell."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import cast

from tempra.errors import ModelError
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.importer.items import HostSequence, PartialShape, StaticSequence, Tensors
from tempra.program.control import Builtin, Measure, symbols_in
from tempra.symbolic.dims import Dim, Symbol
from tempra.symbolic.dtypes import DType
from tempra.symbolic.types import TensorType


class Handover:
    """The outputs of one action, or the parameters of one block.

    Each size that varies gets a new symbol. `measure` adds the actions that give those values.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tensors: list[Value] = []
        self._measures: list[Measure[Value]] = []

    def tensor(self, dtype: DType, pattern: PartialShape) -> Value:
        symbols = tuple(self.graph.symbol("size") if dim is None else None for dim in pattern)
        shape = tuple(
            s.dim if s else cast("Dim", dim) for s, dim in zip(symbols, pattern, strict=True)
        )
        self.tensors.append(tensor := self.graph.placeholder(TensorType(dtype, shape)))
        if any(symbols):
            self._measures.append(Measure("", (tensor,), (), symbols))
        return tensor

    def sequence(self, dtype: DType, element: PartialShape | None) -> HostSequence:
        return HostSequence(self.tensor(dtype, (None,)), element)

    def measure(self) -> None:
        self.graph.scope.actions += self._measures


def builtin(
    function: str,
    inputs: Sequence[Value],
    arguments: Sequence[Dim],
    like: tuple[Graph, DType, PartialShape],
) -> Value:
    """Call one of the runtime's functions. `like` is the graph, type and shape of its result."""
    graph, dtype, pattern = like
    handover = Handover(graph)
    result = handover.tensor(dtype, pattern)
    graph.scope.actions.append(
        Builtin(graph.label, tuple(inputs), (result,), function, tuple(arguments))
    )
    handover.measure()
    return result


def host_sequence(graph: Graph, sequence: Tensors) -> HostSequence:
    if isinstance(sequence, HostSequence):
        return sequence
    handle = builtin(
        "construct", sequence.tensors, (), (graph, sequence.dtype, (len(sequence.tensors),))
    )
    return HostSequence(handle, element_of(sequence))


def element_of(sequence: Tensors) -> PartialShape | None:
    if isinstance(sequence, StaticSequence):
        return functools.reduce(common, (x.shape for x in sequence.tensors), None)
    return sequence.element


def common(a: PartialShape | None, b: PartialShape | None) -> PartialShape | None:
    """The partial shape that both shapes fit."""
    if a is None or b is None:
        return b if a is None else a
    if len(a) != len(b):
        raise ModelError(
            f"tensors of ranks {len(a)} and {len(b)} cannot take each other's place in a loop "
            "or a sequence"
        )
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def known_outside(pattern: PartialShape, outer: set[Symbol]) -> PartialShape:
    """Sizes that depend on a block's own symbols mean nothing beyond it."""
    return tuple(dim if symbols_in(dim) <= outer else None for dim in pattern)


def empty_like(graph: Graph, dtype: DType, pattern: PartialShape) -> Value:
    """A tensor of zeros, with the size 0 on each axis that varies."""
    return graph.constant(0, dtype).broadcast_to(*(0 if dim is None else dim for dim in pattern))
