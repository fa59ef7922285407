"""The types of a growing graph's tensors, as the importer finds them."""

from __future__ import annotations

import math
from collections import ChainMap, deque
from collections.abc import Mapping

import onnx_ir as ir

from tempra.errors import located
from tempra.graph import primitives as p
from tempra.graph.graph import TYPICAL_SIZE, Graph
from tempra.graph.reading import element_name
from tempra.graph.value import Value
from tempra.importer import model as _  # noqa: F401 - importing it registers the operators
from tempra.importer.walk import Walk, label
from tempra.symbolic.dims import Dim, Symbol
from tempra.symbolic.dtypes import Array, is_float
from tempra.symbolic.types import TensorType

__all__ = ["TensorType", "TypeInference", "is_float"]


class TypeInference:
    """Imports each node of `waiting` once, and only when some type is asked for."""

    def __init__(self, opsets: Mapping[str, int], weights: Mapping[str, Array]) -> None:
        self._graph = Graph(weights)
        self._walk = Walk(self._graph, opsets, ChainMap())
        self.waiting: deque[ir.Node] = deque()

    def add_input(self, value: ir.Value) -> None:
        assert value.name
        assert value.dtype
        sizes = (self._size(f"{value.name}[{n}]", x) for n, x in enumerate(value.shape or ()))
        kind = TensorType(value.dtype.numpy(), tuple(sizes))
        made = self._graph.apply(p.Input(kind, value.name))
        made.name, self._graph.inputs[value.name], self._walk.items[value] = value.name, made, made

    def add_placeholder(self, value: ir.Value, kind: TensorType) -> None:
        """Declare a tensor whose contents are unknown, such as an input of a loop's body."""
        self._walk.items[value] = self._graph.placeholder(kind)

    def integers_in(self, value: ir.Value) -> list[int]:
        """The contents of a tensor that must be a constant."""
        self.type_of(value)
        item = self._walk._item(value)
        assert isinstance(item, Value)
        return [*map(int, self._graph.contents(item).ravel())]

    def type_of(self, value: ir.Value) -> TensorType | None:
        """None for a sequence, or for a tensor whose rank differs from run to run."""
        while self.waiting and value.producer() and value not in self._walk.items:
            self._step()
        item = self._walk._item(value)
        return item.type if isinstance(item, Value) else None

    def finish(self) -> None:
        while self.waiting:
            self._step()

    def decides_shapes(self, value: ir.Value) -> bool:
        self.finish()
        return element_name(value.name or "", 0) in self._graph.symbols

    def _step(self) -> None:
        """Import the next node. If that fails, it stays at the front of `waiting`."""
        node = self.waiting[0]
        with located(label(node)), self._graph.crediting([label(node)]):
            self._walk._add(node)
        self.waiting.popleft()

    def _size(self, unnamed: str, size: int | ir.SymbolicDim) -> Dim:
        if isinstance(size, int):
            return size
        name = size.value or unnamed
        return self._graph.symbols.setdefault(name, Symbol(name, 0, math.inf, TYPICAL_SIZE)).dim
