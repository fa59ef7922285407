"""A network written out as an ONNX graph, layer by layer."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import DataType, LayerType, TensorFormat, WeightsRole
from tempra.compat.tensorrt.foundation.formats import in_logical_order, in_memory_order
from tempra.compat.tensorrt.foundation.values import F32, I64, Weights, has_data_type
from tempra.compat.tensorrt.network.subgraphs import operands
from tempra.errors import Error, InputError, ModelError, located
from tempra.tools.facades.inference import TensorType, TypeInference, is_float

if TYPE_CHECKING:
    from tempra.compat.tensorrt.network.definition import INetworkDefinition
    from tempra.compat.tensorrt.network.layers.base import ILayer
    from tempra.compat.tensorrt.network.tensors import ITensor

OPSET = 24  # The one in which layers are written.
IR_VERSION = 12


class OnnxWriter:
    """Writes layers on demand, each after its sources, and knows the type of every value."""

    def __init__(self, network: INetworkDefinition) -> None:
        self._network, self.opsets = network, network._opsets()
        self._arrays: dict[str, np.ndarray] = {}
        self.inference = TypeInference({**self.opsets, "ai.onnx": self.opsets[""]}, self._arrays)
        self.graph = ir.Graph([], [], nodes=[], opset_imports=self.opsets, name=network.name)
        self.values: dict[ITensor, ir.Value] = {}
        self.inputs: dict[ITensor, ir.Value] = {}  # As the engine takes them, before any cast.
        self.nodes: dict[ILayer, list[ir.Node]] = {}
        self.roles: list[tuple[str, str, str]] = []  # A layer, a role and the weight's name.
        self.counters: dict[object, ir.Value] = {}  # The iteration number of each loop.
        # The results of each loop or conditional whose node has been written, by output layer.
        self.constructs: dict[object, dict[ILayer, ir.Value]] = {}
        self._ends = {*network._inputs, *network._outputs, *network._debug}
        self._names = {x.name for x in self._ends}
        self._place, self._made = "", list[ir.Node]()
        for tensor in network._inputs:
            self._add_input(tensor)

    # The whole network

    def add(self, tensors: Iterable[ITensor]) -> None:
        """Write all the layers that these tensors depend on."""
        self._add_layers(x._layer for x in tensors if x._layer)

    def value_of(self, tensor: ITensor) -> ir.Value:
        self.add([tensor])
        return self.values[tensor]

    def model(self, outputs: Sequence[ITensor]) -> ir.Model:
        self.add(outputs)
        self._add_layers(x for x in self._network._layers if x._type == LayerType.ASSERTION)
        self._check_scopes([self.values[x] for x in outputs])
        for tensor in outputs:
            value, self._place = self.values[tensor], tensor.name
            if tensor._dtype is not None or not self._has_data_type(value):
                value = self._converted(tensor, value, tensor.dtype.dtype)
            if (format := tensor._format) != TensorFormat.LINEAR:
                order = in_memory_order(format, range(self.type_of(value).rank))
                value = self.op("Transpose", value, perm=order)
            if value is self.values[tensor] and value.name == tensor.name:
                self.graph.outputs.append(value)
                continue
            if (inner := self.values[tensor]).name == tensor.name:
                inner.name = self._unused(tensor.name)
            self.graph.outputs.append(copy := self.op("Identity", value))
            copy.name = tensor.name
        return ir.Model(self.graph, ir_version=IR_VERSION, producer_name="tempra")

    def _check_scopes(self, outputs: Sequence[ir.Value]) -> None:
        used = itertools.chain(outputs, *map(operands, self.graph))
        if strays := [x.name for x in used if x.graph is not self.graph]:
            raise ModelError(
                f"{strays[0]!r} is inside a loop or a conditional, and is used outside it",
                hint="pass it through add_loop_output, or the conditional's add_output",
            )

    def _add_layers(self, layers: Iterable[ILayer]) -> None:
        """Layers keep the network's order, unless one was given a later layer as its input."""
        needed = self._upstream(layers)
        for layer in self._upstream(sorted(needed, key=lambda layer: layer._number)):
            self._add_layer(layer)

    def _upstream(self, layers: Iterable[ILayer]) -> list[ILayer]:
        """These layers and their unwritten sources, in topological order.

        The search keeps its own stack, since networks can be too deep for recursion.
        """
        done: dict[ILayer, None] = {}
        path: dict[ILayer | None, Iterator[ILayer]] = {None: iter(layers)}
        while path:
            layer, sources = next(reversed(path.items()))
            source = next((x for x in sources if x not in done and x not in self.nodes), None)
            if source is None:
                del path[layer]
                if layer:
                    done[layer] = None
            elif source in path:
                raise ModelError(f"layer {source.name!r} depends on its own output")
            elif source._network is not self._network:
                raise InputError(f"layer {source.name!r} belongs to another network")
            else:
                path[source] = iter([x._layer for x in source._sources() if x._layer])
        return list(done)

    def _add_input(self, tensor: ITensor) -> None:
        kind = ir.TensorType(ir.DataType.from_numpy(tensor.dtype.dtype))
        format = tensor._format or TensorFormat.LINEAR  # The builder refuses one that Tempra lacks.
        shape = ir.Shape(in_memory_order(format, tensor._sizes))
        value = ir.Value(name=tensor.name, type=kind, shape=shape)
        self.graph.inputs.append(value)
        self.inference.add_input(value)
        self.inputs[tensor], self._place = value, tensor.name
        if format != TensorFormat.LINEAR:
            value = self.op("Transpose", value, perm=in_logical_order(format, range(len(shape))))
        self.values[tensor] = self._converted(tensor, value, tensor._parsed_dtype)

    def _add_layer(self, layer: ILayer) -> None:
        self._place, self._made = layer.name, []
        with located(f"layer {layer.name!r}"):
            if foreign := [x.name for x in layer._sources() if x not in self.values]:
                raise InputError(f"its input {foreign[0]!r} belongs to another network")
            results = layer._emit(self, *(x and self.values.get(x) for x in layer._inputs))
        results = results if isinstance(results, list) else [results]
        for tensor, value in zip(layer._outputs, results, strict=True):
            if value.producer() in self._made:
                value.name = self.name_for(tensor)
            self.values[tensor] = value
        if self._made and results:
            self._made[-1].name = layer.name
        self.nodes[layer] = self._made

    def _converted(self, tensor: ITensor, value: ir.Value, dtype: np.dtype | None) -> ir.Value:
        if dtype is None or dtype == (given := self.type_of(value).dtype):
            return value
        if tensor.dtype == DataType.INT8 and (is_float(dtype) or is_float(given)):
            raise InputError(
                f"{tensor.name!r} cannot be made INT8 by its type alone",
                hint="use a quantize or a dequantize layer, which has a scale",
            )
        return self.cast(value, dtype)

    def _has_data_type(self, value: ir.Value) -> bool:
        """True if the type is unknown too: some models import only once a profile is given."""
        try:
            kind = self.inference.type_of(value)
        except Error:
            return True
        return kind is None or has_data_type(kind.dtype)

    def name_for(self, tensor: ITensor) -> str:
        return tensor.name if tensor in self._ends else self._unused(tensor.name)

    def _unused(self, stem: str) -> str:
        others = (f"{stem} ({number})" for number in itertools.count(2))
        name = next(x for x in itertools.chain([stem], others) if x not in self._names)
        self._names.add(name)
        return name

    # The methods that layers write themselves with

    def append(self, node: ir.Node) -> list[ir.Value]:
        node.name = self._unused(f"{self._place}/{node.op_type}")
        for number, value in enumerate(node.outputs):
            value.name = value.name if value.name == "" else self._unused(f"{node.name}:{number}")
        self.graph.append(node)
        self.inference.waiting.append(node)
        self._made.append(node)
        return list(node.outputs)

    def op(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Append a node. Inputs that are plain numbers or lists become int64 constants."""
        values = [x if isinstance(x, ir.Value | None) else self.constant(x) for x in inputs]
        results = self.append(ir.node(operator, values, attributes, num_outputs=outputs))
        return results[0] if outputs == 1 else results

    def constant(self, contents: Any, like: ir.Value | None = None) -> ir.Value:
        dtype = self.type_of(like).dtype if like else getattr(contents, "dtype", I64)
        tensor = ir.tensor(np.array(contents, dtype))
        return self.append(ir.node("Constant", [], {"value": tensor}))[0]

    def placeholder(self, kind: TensorType) -> ir.Value:
        """An input for the body of a loop."""
        element = ir.TensorType(ir.DataType.from_numpy(kind.dtype))
        value = ir.Value(name=self._unused(f"{self._place} input"), type=element)
        self.inference.add_placeholder(value, kind)
        return value

    def initializer(self, name: str, array: np.ndarray) -> ir.Value:
        tensor, self._arrays[name] = ir.tensor(array, name=name), array
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def weight(self, role: Any, given: Weights, shape: Sequence[int]) -> ir.Value:
        try:
            array = given.numpy().reshape(shape)
        except ValueError:
            raise InputError(
                f"its {role.name.lower()} has {given.size} values, which do not fill {list(shape)}"
            ) from None
        named = self._network._name_of(given)
        value = self.graph.initializers.get(named) if named else None
        value = value or self.initializer(
            self._unused(named or f"{self._place} {role.name}"), array
        )
        self.record_role(role, value)
        return value

    def record_role(self, role: Any, value: ir.Value | None) -> None:
        """Let a refitter find this weight by the current layer's name and the role."""
        if value and value.name and value.is_initializer():
            self.roles.append((self._place, WeightsRole(role).name, value.name))

    def type_of(self, value: ir.Value) -> TensorType:
        if (kind := self.inference.type_of(value)) is None:
            raise ModelError(f"{value.name!r} is not a tensor of one rank")
        return kind

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """The length of one axis, as a scalar."""
        result: ir.Value = self.op("Gather", self.op("Shape", value), axis)
        return result

    def scalar(self, value: ir.Value, dtype: np.dtype = I64) -> ir.Value:
        """The one element of a tensor."""
        return self.cast(self.op("Reshape", value, []), dtype)

    def positions(self, count: Any, axis: int, rank: int) -> ir.Value:
        """The numbers from 0 below `count`, along one axis of a tensor that broadcasts."""
        along = [-1 if n == axis % rank else 1 for n in range(rank)]
        result: ir.Value = self.op("Reshape", self.op("Range", 0, count, 1), along)
        return result

    def cast(self, value: ir.Value, dtype: np.dtype) -> ir.Value:
        if self.type_of(value).dtype == dtype:
            return value
        result: ir.Value = self.op("Cast", value, to=int(ir.DataType.from_numpy(dtype)))
        return result

    def like(self, value: ir.Value, other: ir.Value) -> ir.Value:
        """`value`, cast to the type of `other`."""
        return self.cast(value, self.type_of(other).dtype)

    def alike(self, *values: ir.Value) -> list[ir.Value]:
        """The values in one type. TensorRT lets operands differ in width, and ONNX does not."""
        types = {self.type_of(x).dtype for x in values}
        common = F32 if any(map(is_float, types)) else I64
        return [self.cast(x, common) if len(types) > 1 else x for x in values]
