"""Record what a fused plugin does as standard ONNX, which stays with its node from then on."""

from __future__ import annotations

import base64
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from tempra.errors import ModelError, located
from tempra.graph.value import Value
from tempra.importer.plugins.lookup import EXPANSION
from tempra.plugins.failures import PluginError
from tempra.plugins.symbolic import RECORDER, Tensor

OPSET = 23  # `ops.onnx` documents this opset.

# Imports a graph with the given inputs, and gives its outputs.
Inline: TypeAlias = Callable[[ir.Graph, Sequence[Any]], list[Any]]


def is_stored(node: ir.Node) -> bool:
    return EXPANSION in node.metadata_props and EXPANSION not in node.meta


def replayed(node: ir.Node, inputs: Sequence[Value | None], inline: Inline) -> list[Value]:
    model = onnx.load_from_string(base64.b64decode(node.metadata_props[EXPANSION]))
    return inline(ir.serde.deserialize_model(model).graph, [x for x in inputs if x is not None])


def traced(
    node: ir.Node,
    inputs: Sequence[Value | None],
    inline: Inline,
    function: Callable[[list[Tensor | None]], list[Any]],
) -> list[Value]:
    recorder = _Recorder(inline)
    parameters = [None if x is None else recorder.tensor(x) for x in inputs]
    with RECORDER.set_for(recorder):
        outputs = function(parameters)
        for number, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                raise PluginError(f"its output {number} is a {type(output).__name__}, not a tensor")
        outputs = [recorder.emit("Identity", [x], {}, 1)[0] for x in outputs]
    ends = ([x._name for x in side if x is not None] for side in (parameters, outputs))
    text = base64.b64encode(_model(recorder.nodes, *ends).SerializeToString()).decode()
    if node.metadata_props.setdefault(EXPANSION, text) != text:
        raise ModelError(
            "it is reached with tensors of different ranks or fixed sizes, "
            "and its plugin does something else for each"
        )
    node.meta[EXPANSION] = "new"
    return [*map(recorder.value, outputs)]


class _Recorder:
    """Each operator is imported at once, which gives its types, and errors where they arise."""

    def __init__(self, inline: Inline) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.loop_axes = 0
        self._inline = inline
        self._made: list[tuple[Tensor, Value]] = []

    def tensor(self, value: Value) -> Tensor:
        self._made.append((Tensor(str(len(self._made)), value.type), value))
        return self._made[-1][0]

    def value(self, tensor: Tensor) -> Value:
        number = int(tensor._name)
        if number >= len(self._made) or self._made[number][0] is not tensor:
            raise PluginError("the plugin uses a tensor from an earlier call of it")
        return self._made[number][1]

    def emit(
        self, operator: str, inputs: Sequence[Tensor | None], attributes: dict[str, Any], count: int
    ) -> list[Tensor]:
        operands = {x._name: self.value(x) for x in inputs if x is not None}
        names = ["" if x is None else x._name for x in inputs]
        outputs = [str(len(self._made) + n) for n in range(count)]
        node = helper.make_node(operator, names, outputs)
        node.attribute.extend(helper.make_attribute(k, _stored(v)) for k, v in attributes.items())
        alone = ir.serde.deserialize_model(_model([node], [*operands], outputs)).graph
        with located(f"its plugin's {operator}"):
            results = self._inline(alone, [*operands.values()])
            if not all(isinstance(x, Value) for x in results):
                raise PluginError(
                    "it must give tensors of a known rank", hint="for a Squeeze, name the axes"
                )
        self.nodes.append(node)
        return [*map(self.tensor, results)]


def _stored(attribute: Any) -> Any:
    if isinstance(attribute, np.dtype):
        return helper.np_dtype_to_tensor_dtype(attribute)
    is_array = isinstance(attribute, np.ndarray)
    return onnx.numpy_helper.from_array(attribute) if is_array else attribute


def _model(nodes: list[onnx.NodeProto], inputs: list[str], outputs: list[str]) -> onnx.ModelProto:
    ends = ([onnx.ValueInfoProto(name=name) for name in side] for side in (inputs, outputs))
    graph = helper.make_graph(nodes, "plugin", next(ends), next(ends))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=11)
