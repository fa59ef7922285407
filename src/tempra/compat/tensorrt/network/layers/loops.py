"""Loops. One becomes an ONNX Scan, or a Loop if it has a WHILE limit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import (
    LayerType,
    LoopOutput,
    TripLimit,
)
from tempra.compat.tensorrt.foundation.values import BOOL, I64
from tempra.compat.tensorrt.network.layers.base import ILayer, Setting
from tempra.compat.tensorrt.network.onnx_writer import OnnxWriter
from tempra.compat.tensorrt.network.subgraphs import copied, cut_out, dependents, needed_for
from tempra.compat.tensorrt.network.tensors import ITensor
from tempra.errors import InputError, ShapeError
from tempra.tools.facades.inference import TensorType

if TYPE_CHECKING:
    from tempra.compat.tensorrt.network.definition import INetworkDefinition


class ILoopBoundaryLayer(ILayer):
    _loop: ILoop
    loop = property(lambda self: self._loop)


class ITripLimitLayer(ILoopBoundaryLayer):
    KIND, OUTPUTS = LayerType.TRIP_LIMIT, 0
    kind = Setting(convert=TripLimit)


class IRecurrenceLayer(ILoopBoundaryLayer):
    """Input 0 is its value in the first iteration, and input 1 its value in the next one."""

    KIND, MOST_INPUTS = LayerType.RECURRENCE, 2

    def _sources(self) -> list[ITensor]:
        return super()._sources()[:1]

    def _emit(self, writer: OnnxWriter, initial: ir.Value, *_: Any) -> Any:
        return writer.op("Identity", writer.placeholder(writer.type_of(initial)))

    def _state(self, writer: OnnxWriter) -> Any:
        """The input of the loop's body that `_emit` made."""
        return writer.nodes[self][-1].inputs[0]


class IIteratorLayer(ILoopBoundaryLayer):
    KIND = LayerType.ITERATOR
    axis = Setting()
    reverse = Setting()

    def _sources(self) -> list[ITensor]:
        count = self._loop._limit(TripLimit.COUNT)
        return [*super()._sources(), *([count] if count and self.reverse else [])]

    def _emit(self, writer: OnnxWriter, x: ir.Value) -> Any:
        place = self._loop._counter(writer)
        if self.reverse:
            count = self._loop._limit(TripLimit.COUNT)
            end = writer.scalar(writer.values[count]) if count else writer.size(x, self.axis)
            place = writer.op("Sub", writer.op("Sub", end, 1), place)
        return writer.op("Gather", x, place, axis=self.axis)


class ILoopOutputLayer(ILoopBoundaryLayer):
    """Input 1 is the length of a concatenation. Rows beyond the last iteration are zeros."""

    KIND, MOST_INPUTS = LayerType.LOOP_OUTPUT, 2
    kind = Setting(convert=LoopOutput)
    axis = Setting()

    def _sources(self) -> list[ITensor]:
        """All that the loop computes, since one node gives all of its outputs."""
        layers = self._loop._layers
        states = [x._outputs[0] for x in layers if isinstance(x, IRecurrenceLayer)]
        return [*states, *(x for layer in layers for x in layer._inputs if x)]

    def _emit(self, writer: OnnxWriter, row: ir.Value, length: Any = None) -> Any:
        if self._loop not in writer.constructs:
            writer.constructs[self._loop] = self._loop._write(writer)
        result = writer.constructs[self._loop][self]
        if self.kind == LoopOutput.LAST_VALUE:
            return writer.op("Identity", result)
        if length is not None:
            missing = writer.op("Sub", writer.scalar(length), writer.op("Shape", result, end=1))
            result = writer.op("Pad", result, writer.op("Concat", [0], missing, axis=0), None, [0])
        if self.kind == LoopOutput.REVERSE:
            result = writer.op("Slice", result, [-1], [np.iinfo(np.int64).min], [0], [-1])
        order = [*range(1, writer.type_of(row).rank + 1)]
        if self.axis not in range(len(order) + 1):
            raise ShapeError(f"rows of rank {len(order)} cannot be stacked on axis {self.axis}")
        order.insert(self.axis, 0)
        return writer.op("Transpose", result, perm=order)


class ILoop:
    def __init__(self, network: INetworkDefinition) -> None:
        self.name, self._network = f"(Unnamed Loop* {network.num_layers})", network
        self._layers: list[Any] = []

    def add_trip_limit(self, tensor: ITensor, kind: int) -> Any:
        if self._limit(kind):
            self._network._report(InputError(f"{self.name} has a {TripLimit(kind)} already"))
            return None
        return self._add(ITripLimitLayer, tensor, kind=kind)

    def add_recurrence(self, initial_value: ITensor) -> Any:
        return self._add(IRecurrenceLayer, initial_value)

    def add_iterator(self, tensor: ITensor, axis: int = 0, reverse: bool = False) -> Any:
        return self._add(IIteratorLayer, tensor, axis=axis, reverse=reverse)

    def add_loop_output(self, tensor: ITensor, kind: int, axis: int = 0) -> Any:
        return self._add(ILoopOutputLayer, tensor, kind=kind, axis=axis)

    def _add(self, layer_class: type[ILayer], tensor: ITensor, **settings: Any) -> Any:
        for layer in self._layers:
            self._network._changed(layer)
        self._layers.append(self._network._add(layer_class, [tensor], _loop=self, **settings))
        return self._layers[-1]

    def _of(self, layer_class: type[ILayer]) -> list[Any]:
        return [x for x in self._layers if isinstance(x, layer_class)]

    def _limit(self, kind: int) -> ITensor | None:
        return next((x._inputs[0] for x in self._of(ITripLimitLayer) if x.kind == kind), None)

    def _counter(self, writer: OnnxWriter) -> ir.Value:
        if self not in writer.counters:
            writer.counters[self] = writer.placeholder(TensorType(I64, ()))
        return writer.counters[self]

    def _write(self, writer: OnnxWriter) -> dict[ILayer, ir.Value]:
        """Write the loop's node, and give its result for each output layer."""
        count, condition = (writer.values[x] if x else None for x in map(self._limit, TripLimit))
        if count is None and condition is None:
            raise InputError(f"{self.name} has no trip limit", hint="call add_trip_limit")
        recurrences, outputs = self._of(IRecurrenceLayer), self._of(ILoopOutputLayer)
        if open_ended := [x.name for x in recurrences if x.num_inputs < 2]:
            raise InputError(f"{open_ended[0]!r} has no next value", hint="call its set_input(1)")
        stacks = [x for x in outputs if x.kind != LoopOutput.LAST_VALUE]
        states, counter = [x._state(writer) for x in recurrences], self._counter(writer)
        initial = [writer.values[x._inputs[0]] for x in recurrences]
        following = [
            writer.like(writer.values[x._inputs[1]], state)
            for x, state in zip(recurrences, states, strict=True)
        ]
        results = [*following, *(writer.values[x._inputs[0]] for x in stacks)]

        def body(inputs: list[ir.Value], values: list[ir.Value]) -> ir.Graph:
            copies = [writer.op("Identity", x) for x in values]
            return cut_out(writer.graph, dependents(writer.graph, inputs), inputs, copies)

        count = count and writer.scalar(count)
        if condition is None:  # A Scan runs without the host, which a Loop asks at each iteration.
            inputs = [*initial, writer.op("Range", 0, count, 1)]
            attributes: Any = {"body": body([*states, counter], results), "num_scan_inputs": 1}
            node = ir.node("Scan", inputs, attributes, num_outputs=len(results))
        else:
            # TensorRT tests before each iteration. ONNX tests once before, and then after each.
            first, again = (_at(writer, condition, states, x) for x in (initial, following))
            inputs = [counter, writer.placeholder(TensorType(BOOL, ())), *states]
            attributes = {"body": body(inputs, [again, *results])}
            node = ir.node("Loop", [count, first, *initial], attributes, num_outputs=len(results))
        given = dict(zip([*recurrences, *stacks], writer.append(node), strict=True))
        return {x: given[x if x in stacks else self._recurrence_of(x)] for x in outputs}

    def _recurrence_of(self, output: ILayer) -> ILayer:
        for place in (lambda x: x._outputs[0], lambda x: x._inputs[1]):
            for recurrence in self._of(IRecurrenceLayer):
                if place(recurrence) is output._inputs[0]:
                    found: ILayer = recurrence
                    return found
        raise InputError(f"the LAST_VALUE of {output.name!r} must be that of a recurrence")


def _at(writer: OnnxWriter, condition: ir.Value, states: list[Any], values: list[Any]) -> ir.Value:
    """The condition, computed again with other values in place of the loop's states."""
    known = dict(zip(states, values, strict=True))
    for node in needed_for([condition], dependents(writer.graph, states)):
        copy = copied(node, [known.get(x, x) for x in node.inputs], known)
        known |= zip(node.outputs, writer.append(copy), strict=True)
    return writer.scalar(known.get(condition, condition), BOOL)
