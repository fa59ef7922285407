"""Import the nodes of a graph or a subgraph, in order."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from tempra.errors import ModelError, located
from tempra.graph import primitives as p
from tempra.graph.folding import MOST_ELEMENTS
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.importer import expansion
from tempra.importer.flow.branches import branch
from tempra.importer.flow.lengths import with_free_lengths
from tempra.importer.items import Either, Item
from tempra.importer.plugins.lookup import has_plugin, is_claimed
from tempra.importer.plugins.nodes import import_plugin_node
from tempra.importer.registry import Importer, element_type, find_importer
from tempra.importer.source import contents_of
from tempra.symbolic.dtypes import is_float
from tempra.symbolic.dtypes import is_supported as is_stored_type
from tempra.symbolic.types import TensorType

STANDARD = ("", "ai.onnx")


@dataclass(frozen=True)
class Walk:
    graph: Graph
    opsets: Mapping[str, int]
    items: ChainMap[ir.Value, Item]
    is_expanding: bool = False  # In an operator's function body, errors name the outer node.

    def through(self, nodes: ir.Graph, *arguments: Item) -> list[Item]:
        """The outputs of a graph, given those of its inputs that are not initializers."""
        inputs = [x for x in nodes.inputs if x.const_value is None]
        if len(arguments) != len(inputs):
            raise ModelError(f"its subgraph takes {len(inputs)} inputs, not {len(arguments)}")
        inner = replace(self, items=self.items.new_child(dict(zip(inputs, arguments, strict=True))))
        for node in nodes:
            if self.is_expanding:
                inner._add(node)
                continue
            with located(label(node)), self.graph.crediting([label(node)]):
                inner._add(node)
        return [inner._item(output) for output in nodes.outputs]

    def _add(self, node: ir.Node) -> None:
        inputs = [self._item(x) if x is not None and x.name else None for x in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        results = self._results(node, inputs)
        for extra in node.outputs[len(results) :]:
            if extra.uses() or extra.is_graph_output():
                raise ModelError(
                    f"its output {extra.name!r} (number {extra.index()}) is not supported"
                )
        for output, result in zip(node.outputs, results, strict=False):
            self.items[output] = result
            if isinstance(result, Value) and not self.is_expanding:
                result.name = result.name or output.name or ""

    def _results(self, node: ir.Node, inputs: Sequence[Item | None]) -> Sequence[Item]:
        if operator(node) == "Identity" and len(inputs) == 1 and inputs[0] is not None:
            return [inputs[0]]
        if split := next((x for x in inputs if isinstance(x, Either)), None):
            ways = (
                [way if x is split else x for x in inputs] for way in (split.then, split.otherwise)
            )
            then, otherwise = (functools.partial(self._results, node, way) for way in ways)
            return branch(self.graph, split.condition, then, otherwise)
        if not self.is_expanding and is_plugin(node, self.opsets):
            return import_plugin_node(self.graph, node, inputs, self._attributes(node), self._body)
        if not (convert := importer_of(node, self.opsets)):
            return self._expanded(node, [x for x in inputs if x is not None])
        attributes, count = self._attributes(node), len(node.outputs)
        return with_free_lengths(
            lambda fixed: convert(self.graph, fixed, attributes, count), inputs, node.outputs
        )

    def _expanded(self, node: ir.Node, inputs: Sequence[Item]) -> list[Any]:
        if not is_supported(node, self.opsets):
            raise ModelError(f"its definition uses {operator(node)}, which is not supported")
        types = [x.type if isinstance(x, Value) else None for x in inputs]
        body = expansion.body_of(node, types, self.opsets.get(node.domain, 1))
        results = self._body(body, [*inputs, *map(self._item, expansion.captured(node))])
        return [results.pop(0) if output.name else None for output in node.outputs]

    def _body(self, body: ir.Graph, inputs: Sequence[Item]) -> list[Any]:
        inner = replace(self, opsets={**self.opsets, **body.opset_imports}, is_expanding=True)
        return inner.through(body, *inputs)

    def _item(self, tensor: ir.Value) -> Item:
        if tensor not in self.items:
            if tensor.const_value is None:
                raise ModelError(f"nothing produces the tensor {tensor.name!r}")
            self.items.maps[-1][tensor] = self._initializer(tensor.name or "", tensor.const_value)
        return self.items[tensor]

    def _initializer(self, name: str, tensor: ir.TensorProtocol) -> Value:
        """Scalars and small integer tensors are compiled in, as settings. The rest is opaque."""
        array, dtype = self.graph.weights.get(name), element_type(tensor.dtype)
        if array is None or not is_stored_type(array.dtype):
            raise ModelError(f"there are no numbers for the initializer {name!r}")
        shape = tuple(tensor.shape.numpy())  # The array has another if it is stored packed.
        if not shape or (not is_float(dtype) and tensor.size <= MOST_ELEMENTS):
            self.graph.pinned.add(name)
            value = self.graph.constant(array)
        else:
            value = self.graph.apply(p.Weight(TensorType(dtype, shape), name))
        value.name = name
        return value

    def _attributes(self, node: ir.Node) -> dict[str, Any]:
        return {name: self._attribute(given) for name, given in node.attributes.items()}

    def _attribute(self, attribute: ir.Attr) -> Any:
        if attribute.type == ir.AttributeType.GRAPH:
            return functools.partial(self.through, attribute.value)
        if attribute.type == ir.AttributeType.TENSOR:
            element_type(attribute.value.dtype)
            with located(f"attribute {attribute.name!r}"):
                return contents_of(attribute.value)
        is_list = isinstance(attribute.value, (list, tuple))
        return tuple(attribute.value) if is_list else attribute.value


def importer_of(node: ir.Node, opsets: Mapping[str, int]) -> Importer | None:
    return find_importer(operator(node), opsets.get(node.domain, 1))


def is_supported(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    opset = opsets.get(node.domain, 1)
    return bool(importer_of(node, opsets)) or expansion.has_body(node.op_type, node.domain, opset)


def is_readable(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    return is_supported(node, opsets) or is_plugin(node, opsets)


def is_plugin(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    return is_claimed(node) or (not is_supported(node, opsets) and has_plugin(node))


def operator(node: ir.Node) -> str:
    return node.op_type if node.domain in STANDARD else f"{node.domain}.{node.op_type}"


def label(node: ir.Node) -> str:
    if node.name or not node.outputs:
        return f"{operator(node)} {node.name!r}"
    return f"{operator(node)} giving {node.outputs[0].name!r}"
