"""The ONNX parser, which makes a layer of each node and of each initializer."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import ErrorCode, Flagged, OnnxParserFlag, Severity
from tempra.compat.tensorrt.foundation.reporting import ILogger, Reporter
from tempra.compat.tensorrt.foundation.values import data_type
from tempra.compat.tensorrt.network.definition import INetworkDefinition
from tempra.compat.tensorrt.network.layers.base import ILayer
from tempra.compat.tensorrt.network.layers.parsed import InitializerLayer, NodeLayer
from tempra.compat.tensorrt.network.tensors import ITensor
from tempra.errors import Error, InputError, ModelError
from tempra.tools.facades.nodes import captured, complaint_about, has_operator
from tempra.tools.models import Model


@dataclass(frozen=True)
class ParserError:
    _code: Any
    _text: str
    _number: int = -1
    _node: ir.Node | None = None

    def __str__(self) -> str:
        return f"{self._code.name}: {self._text}"

    __repr__ = __str__

    def code(self) -> Any:
        return self._code

    def desc(self) -> str:
        return self._text

    def node(self) -> int:
        return self._number

    def node_name(self) -> str:
        return (self._node and self._node.name) or ""

    def node_operator(self) -> str:
        return self._node.op_type if self._node else ""

    def file(self) -> str:
        return ""

    func = file

    def line(self) -> int:
        return 0


class ErrorList(Reporter):
    def __init__(self, logger: ILogger) -> None:
        super().__init__(logger)
        self._errors: list[ParserError] = []

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError | None:
        return self._errors[index] if index in range(self.num_errors) else None

    def clear_errors(self) -> None:
        self._errors = []

    def _fail(self, code: Any, error: object, number: int = -1, node: Any = None) -> bool:
        self._errors.append(ParserError(code, str(error), number, node))
        self.logger.log(Severity.ERROR, str(error))
        return False


def model_of(given: Any, path: Any = None, overrides: bool = False) -> Model:
    """From a path, or from bytes, whose external weights lie beside `path`."""
    if isinstance(given, (str, os.PathLike)):
        return Model.read(given, plugin_override=overrides)
    return Model.parse(bytes(given), path, plugin_override=overrides)


class OnnxParser(ErrorList, Flagged):
    flags = 1 << OnnxParserFlag.NATIVE_INSTANCENORM

    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        super().__init__(logger)
        self._network = network

    def set_builder_config(self, config: object) -> bool:
        """TensorRT's parser needs it only for DLA."""
        return True

    def supports_operator(self, op_name: str) -> bool:
        return has_operator(op_name)

    def get_used_vc_plugin_libraries(self) -> list[str]:
        return []

    def parse_from_file(self, model: str | os.PathLike[str]) -> bool:
        return self.parse(model)

    def parse(self, model: Any, path: str | os.PathLike[str] | None = None) -> bool:
        for flag in OnnxParserFlag:
            if flag.name.endswith("DLA") and self.get_flag(flag):
                return self._fail(ErrorCode.INVALID_VALUE, f"{flag} is refused: there is no DLA")
        try:
            read = model_of(model, path, self.get_flag(OnnxParserFlag.ENABLE_PLUGIN_OVERRIDE))
        except Error as error:
            return self._fail(ErrorCode.MODEL_DESERIALIZE_FAILED, error)
        try:
            with self._relaying():
                return self._parsed(read)
        except Error as error:
            return self._fail(ErrorCode.INVALID_GRAPH, error)

    def _parsed(self, model: Model) -> bool:
        if self._network._parsed_opsets:
            raise InputError("the network holds a parsed model already", hint="create another")
        if unreadable := model.unreadable():
            for number, node in unreadable.items():
                self._fail(ErrorCode.UNSUPPORTED_NODE, complaint_about(node), number, node)
            return False
        self._network._parsed_opsets = {x: n for x, n in model.opsets.items() if x != "ai.onnx"}
        self._fill(model)
        return self._imports(model.onnx.graph)

    def _fill(self, model: Model) -> None:
        network, graph, inputs = self._network, model.onnx.graph, model.inputs
        network.name = graph.name or network.name
        known: dict[ir.Value, ITensor] = {}
        for value in (x for x in graph.inputs if x.name in inputs):
            known[value] = tensor = ITensor(network, value.name or "", None)
            declared = inputs[tensor.name]
            tensor._sizes, tensor._parsed_dtype = list(declared.shape), declared.dtype
            tensor.dtype = data_type(declared.dtype)
            network._inputs.append(tensor)

        def add(layer: ILayer, values: Any) -> None:
            network._layers.append(layer)
            known.update(zip((x for x in values if x.name), layer._outputs, strict=True))

        def require(values: Any) -> None:
            for value in (x for x in values if x and x.name and x not in known):
                if value.const_value is None:
                    raise ModelError(f"nothing produces the tensor {value.name!r}")
                add(InitializerLayer(network, value.name, model.weights[value.name]), [value])

        for node in graph:
            require([*node.inputs, *captured(node)])
            add(NodeLayer(network, node, known), node.outputs)
        require(graph.outputs)
        network._outputs += dict.fromkeys(known[x] for x in graph.outputs)
        network._changed()

    def _imports(self, graph: ir.Graph) -> bool:
        """With free sizes, what fails now may work once they are fixed, so the build decides."""
        network = self._network
        if any(-1 in x.shape for x in network._inputs):
            return True
        writer = network._current()
        writer.add(network._outputs)
        try:
            writer.inference.finish()
        except Error as error:
            culprit = writer.inference.waiting[0]
            node = next(x._node for x, nodes in writer.nodes.items() if culprit in nodes)
            return self._fail(ErrorCode.INVALID_NODE, error, [*graph].index(node), node)
        return True
