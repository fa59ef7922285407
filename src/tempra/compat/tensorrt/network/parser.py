"""The ONNX parser, which makes a layer of each node and of each initializer."""

from __future__ import annotations

import itertools
import os
from typing import Any

import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import ErrorCode, Flagged, OnnxParserFlag
from tempra.compat.tensorrt.foundation.reporting import ILogger
from tempra.compat.tensorrt.foundation.values import data_type
from tempra.compat.tensorrt.network.definition import INetworkDefinition
from tempra.compat.tensorrt.network.layers.base import ILayer
from tempra.compat.tensorrt.network.layers.parsed import InitializerLayer, NodeLayer
from tempra.compat.tensorrt.network.model_reader import ModelReader, read_model
from tempra.compat.tensorrt.network.tensors import ITensor
from tempra.errors import Error, InputError, ModelError
from tempra.tools.facades.nodes import captured, complaint_about, has_operator
from tempra.tools.models import Model


def get_nv_onnx_parser_version() -> int:
    """The version of the parser's interface, 0.1.0, in TensorRT's encoding."""
    return 100


class OnnxParser(ModelReader, Flagged):
    flags = 1 << OnnxParserFlag.NATIVE_INSTANCENORM

    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        super().__init__(logger)
        self._network = network
        self._num_nodes = 0
        self._subgraphs: list[tuple[list[int], bool]] = []

    def set_builder_config(self, config: object) -> bool:
        """TensorRT's parser needs it only for DLA."""
        return True

    def supports_operator(self, op_name: str) -> bool:
        return has_operator(op_name)

    def get_used_vc_plugin_libraries(self) -> list[str]:
        return []

    def parse_from_file(self, model: str | os.PathLike[str]) -> bool:
        return self.parse(model)

    def parse_with_weight_descriptors(self, model: Any) -> bool:
        return self.parse(model)

    def parse_model_proto(self) -> bool:
        return self.parse(self._proto, self._path)

    def get_layer_output_tensor(self, name: str, i: int) -> ITensor | None:
        layers = (x for x in self._network._layers if x._node and x._node.name == name)
        return next((x.get_output(i) for x in layers), None)

    def supports_model(self, model: Any, path: Any = None) -> tuple[bool, list[Any]]:
        """Parse, and also give the runs of nodes between those that fail.

        As in TensorRT, a run is marked as supported only if the whole model parsed. Otherwise
        the client cuts it out and asks again.
        """
        known = self.num_errors
        is_supported = self.parse(model, path)
        failed = {x.node() for x in self._errors[known:]}
        runs = itertools.groupby(range(0 if -1 in failed else self._num_nodes), failed.__contains__)
        self._subgraphs = [([*nodes], is_supported) for fails, nodes in runs if not fails]
        return is_supported, self._subgraphs

    def supports_model_v2(self, model: Any, path: Any = None) -> bool:
        return self.supports_model(model, path)[0]

    @property
    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def is_subgraph_supported(self, index: int) -> bool:
        return self._subgraphs[index][1]

    def get_subgraph_nodes(self, index: int) -> list[int]:
        return self._subgraphs[index][0]

    def parse(self, model: Any, path: str | os.PathLike[str] | None = None) -> bool:
        for flag in OnnxParserFlag:
            if flag.name.endswith("DLA") and self.get_flag(flag):
                return self._fail(ErrorCode.INVALID_VALUE, f"{flag} is refused: there is no DLA")
        try:
            read = read_model(model, path, self.get_flag(OnnxParserFlag.ENABLE_PLUGIN_OVERRIDE))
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
        self._num_nodes = len(model.onnx.graph)
        if unreadable := {*model.unreadable().values()}:
            for number, outer in enumerate(model.onnx.graph):
                for node in ir.traversal.RecursiveGraphIterator([outer]):  # type: ignore[arg-type]
                    if node in unreadable:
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
        """Check that the nodes import. With free sizes that depends on the profile, so it waits."""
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
