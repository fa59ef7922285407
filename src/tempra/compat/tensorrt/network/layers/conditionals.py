"""Conditionals, each of which becomes an ONNX If, and assertions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import (
    LayerType,
)
from tempra.compat.tensorrt.foundation.values import BOOL, I64
from tempra.compat.tensorrt.network.layers.base import ILayer, Setting
from tempra.compat.tensorrt.network.onnx_writer import OnnxWriter
from tempra.compat.tensorrt.network.subgraphs import cut_out, dependents, needed_for
from tempra.compat.tensorrt.network.tensors import ITensor
from tempra.errors import InputError, ShapeError

if TYPE_CHECKING:
    from tempra.compat.tensorrt.network.definition import INetworkDefinition


class IIfConditionalBoundaryLayer(ILayer):
    _conditional: IIfConditional
    conditional = property(lambda self: self._conditional)


class IConditionLayer(IIfConditionalBoundaryLayer):
    KIND, OUTPUTS = LayerType.CONDITION, 0


class IIfConditionalInputLayer(IIfConditionalBoundaryLayer):
    """As in TensorRT, only the layers that depend on one of these are computed lazily."""

    KIND = LayerType.CONDITIONAL_INPUT

    def _emit(self, writer: OnnxWriter, x: ir.Value) -> Any:
        return writer.op("Identity", x)


class IIfConditionalOutputLayer(IIfConditionalBoundaryLayer):
    KIND = LayerType.CONDITIONAL_OUTPUT

    def _sources(self) -> list[ITensor]:
        """All that the conditional computes, since one node gives all of its outputs."""
        return [x for layer in self._conditional._layers for x in layer._inputs]

    def _emit(self, writer: OnnxWriter, *_: ir.Value) -> Any:
        if self._conditional not in writer.constructs:
            writer.constructs[self._conditional] = self._conditional._write(writer)
        return writer.op("Identity", writer.constructs[self._conditional][self])


class IIfConditional:
    def __init__(self, network: INetworkDefinition) -> None:
        self.name, self._network = f"(Unnamed Conditional* {network.num_layers})", network
        self._layers: list[Any] = []

    def set_condition(self, condition: ITensor) -> Any:
        return self._add(IConditionLayer, condition)

    def add_input(self, input: ITensor) -> Any:
        return self._add(IIfConditionalInputLayer, input)

    def add_output(self, true_subgraph_output: ITensor, false_subgraph_output: ITensor) -> Any:
        return self._add(IIfConditionalOutputLayer, true_subgraph_output, false_subgraph_output)

    def _add(self, layer_class: type[ILayer], *inputs: ITensor) -> Any:
        for layer in self._of(IIfConditionalOutputLayer):
            self._network._changed(layer)
        self._layers.append(self._network._add(layer_class, inputs, _conditional=self))
        return self._layers[-1]

    def _of(self, layer_class: type[ILayer]) -> list[Any]:
        return [x for x in self._layers if isinstance(x, layer_class)]

    def _write(self, writer: OnnxWriter) -> dict[ILayer, ir.Value]:
        """Write the conditional's node, and give its result for each output layer."""
        if not (conditions := self._of(IConditionLayer)):
            raise InputError(f"{self.name} has no condition", hint="call set_condition")
        condition = writer.scalar(writer.values[conditions[-1]._inputs[0]], BOOL)
        outputs = self._of(IIfConditionalOutputLayer)
        pairs = [writer.alike(*map(writer.values.__getitem__, x._inputs)) for x in outputs]
        sides = [[writer.op("Identity", pair[side]) for pair in pairs] for side in (0, 1)]
        inputs = (x._outputs[0] for x in self._of(IIfConditionalInputLayer))
        inside = dependents(writer.graph, (writer.values[x] for x in inputs if x in writer.values))
        then, otherwise = (needed_for(results, inside) for results in sides)
        shared = {*then} & {*otherwise}  # These run either way, so they stay outside.
        branches = {
            name: cut_out(writer.graph, [x for x in nodes if x not in shared], [], results)
            for name, nodes, results in zip(
                ("then_branch", "else_branch"), (then, otherwise), sides, strict=True
            )
        }
        node = ir.node("If", [condition], branches, num_outputs=len(outputs))
        return dict(zip(outputs, writer.append(node), strict=True))


class IAssertionLayer(ILayer):
    """ONNX has no assertion. This is a reshape that fails, and whose name holds the message."""

    KIND, OUTPUTS = LayerType.ASSERTION, 0
    message = Setting()

    def _emit(self, writer: OnnxWriter, condition: ir.Value) -> Any:
        truths = writer.op("Reshape", writer.cast(condition, I64), [-1])
        count = writer.type_of(truths).size
        if not isinstance(count, int):
            raise ShapeError("its condition must have a fixed shape")
        holds = writer.op("Min", [1], *(writer.op("Gather", truths, n) for n in range(count)))
        check = writer.op("Reshape", [1], holds, allowzero=1)
        check.producer().name = f"assertion {self.name}: {self.message}"
        return []
