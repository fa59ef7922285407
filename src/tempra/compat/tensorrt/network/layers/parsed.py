"""Layers that are the nodes and the initializers of a parsed model, one for one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import version_converter

from tempra.compat.tensorrt.foundation.enums import LayerType, WeightsRole
from tempra.compat.tensorrt.network.layers.arithmetic import ACTIVATIONS, BINARIES, UNARIES
from tempra.compat.tensorrt.network.layers.base import ILayer
from tempra.compat.tensorrt.network.layers.constants import IConstantLayer
from tempra.compat.tensorrt.network.layers.indexing import GATHERS
from tempra.compat.tensorrt.network.layers.reductions import REDUCTIONS
from tempra.compat.tensorrt.network.layers.windows import POOLINGS
from tempra.compat.tensorrt.network.onnx_writer import IR_VERSION, OnnxWriter
from tempra.compat.tensorrt.network.subgraphs import copied
from tempra.compat.tensorrt.network.tensors import ITensor
from tempra.errors import ModelError
from tempra.tools.facades.nodes import STANDARD, captured

if TYPE_CHECKING:
    from tempra.compat.tensorrt.network.definition import INetworkDefinition

# For each operator, its type of layer and the setting that tells it from others of that type.
_KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    **{
        operator: (kind, {setting: member})
        for kind, setting, operators in (
            ("ACTIVATION", "type", ACTIVATIONS),
            ("ELEMENTWISE", "op", BINARIES),
            ("UNARY", "op", UNARIES),
            ("REDUCE", "op", REDUCTIONS),
            ("GATHER", "mode", GATHERS),
        )
        for member, operator in reversed(operators.items())
    },
    **{x + name: ("POOLING", {"type": y}) for name, y in POOLINGS.items() for x in ("", "Global")},
    **{
        operator: (kind, {})
        for kind, operators in {
            "ATTENTION_OUTPUT": "Attention",
            "CAST": "Cast CastLike",
            "CONCATENATION": "Concat",
            "CONSTANT": "Constant",
            "CONVOLUTION": "Conv",
            "CUMULATIVE": "CumSum",
            "DECONVOLUTION": "ConvTranspose",
            "DEQUANTIZE": "DequantizeLinear",
            "EINSUM": "Einsum",
            "ELEMENTWISE": "Sum Mean Mod GreaterOrEqual LessOrEqual",
            "FILL": "ConstantOfShape Range",
            "GRID_SAMPLE": "GridSample",
            "IDENTITY": "Identity Dropout",
            "KV_CACHE_UPDATE": "TensorScatter",
            "LRN": "LRN",
            "MATRIX_MULTIPLY": "MatMul Gemm",
            "NMS": "NonMaxSuppression",
            "NON_ZERO": "NonZero",
            "NORMALIZATION": "LayerNormalization InstanceNormalization GroupNormalization",
            "ONE_HOT": "OneHot",
            "PADDING": "Pad",
            "PARAMETRIC_RELU": "PRelu",
            "QUANTIZE": "QuantizeLinear",
            "RESIZE": "Resize Upsample",
            "REVERSE_SEQUENCE": "ReverseSequence",
            "ROTARY_EMBEDDING": "RotaryEmbedding",
            "SCALE": "BatchNormalization",
            "SCATTER": "ScatterElements ScatterND",
            "SELECT": "Where",
            "SHAPE": "Shape Size",
            "SHUFFLE": "Reshape Transpose Flatten",
            "SLICE": "Slice Split Expand Tile",
            "SOFTMAX": "Softmax LogSoftmax",
            "SQUEEZE": "Squeeze",
            "TOPK": "TopK ArgMax ArgMin",
            "UNSQUEEZE": "Unsqueeze",
        }.items()
        for operator in operators.split()
    },
}


class InitializerLayer(IConstantLayer):
    """Its weights keep their ONNX name, which is the one that a refit uses."""

    def __init__(self, network: INetworkDefinition, name: str, array: np.ndarray) -> None:
        super().__init__(network, [], shape=array.shape, weights=array)
        self.name = self._outputs[0].name = name
        self._array, self._original = array, (self.weights, self.shape)

    def _emit(self, writer: OnnxWriter) -> Any:
        if self._original != (self.weights, self.shape):
            return super()._emit(writer)
        value = writer.initializer(writer.name_for(self._outputs[0]), self._array)
        writer.record_role(WeightsRole.CONSTANT, value)
        return value


class NodeLayer(ILayer):
    _node: ir.Node

    def __init__(
        self, network: INetworkDefinition, node: ir.Node, known: Mapping[ir.Value, ITensor]
    ) -> None:
        super().__init__(network, [known.get(x) if x else None for x in node.inputs])
        kind, settings = _KINDS.get(node.op_type, ("ONNX", {}))
        self._node, self._type, self._settings = node, LayerType[kind], settings
        self._captured = {x: known[x] for x in captured(node)}
        self._outputs = [ITensor(network, x.name, self) for x in node.outputs if x.name]
        self.name = node.name or f"node_of_{node.outputs[0].name}"

    def _sources(self) -> list[ITensor]:
        return [*super()._sources(), *self._captured.values()]

    def _emit(self, writer: OnnxWriter, *inputs: ir.Value | None) -> Any:
        outer = {old: writer.values[tensor] for old, tensor in self._captured.items()}
        node = copied(self._node, inputs, outer)
        if node.op_type in ("Conv", "ConvTranspose", "Gemm"):
            for role, value in zip(
                (WeightsRole.KERNEL, WeightsRole.BIAS), inputs[1:], strict=False
            ):
                writer.record_role(role, value)
        opset = self._network._parsed_opsets[""]
        is_standard = node.domain in STANDARD and onnx.defs.has(node.op_type)
        if is_standard and opset != writer.opsets[""]:
            return _upgraded(writer, node, opset)
        return [x for x in writer.append(node) if x.name]


def _upgraded(writer: OnnxWriter, node: ir.Node, opset: int) -> list[ir.Value]:
    """Convert a parsed node to the opset of the layers added beside it, as a model has only one."""
    sources = {x.name or "": x for x in (*node.inputs, *captured(node)) if x}
    inputs = [
        onnx.helper.make_tensor_value_info(name, ir.DataType.from_numpy(x.dtype), [None] * x.rank)
        for name, x in zip(sources, map(writer.type_of, sources.values()), strict=True)
    ]
    outputs = [onnx.helper.make_empty_tensor_value_info(x.name) for x in node.outputs if x.name]
    graph = onnx.helper.make_graph([ir.to_proto(node)], "node", inputs, outputs)
    opsets = [onnx.helper.make_opsetid("", opset)]
    alone = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    try:
        newer = ir.from_proto(version_converter.convert_version(alone, writer.opsets[""])).graph
    except (RuntimeError, version_converter.ConvertError) as error:
        raise ModelError(
            f"layers were added to a model of opset {opset}, which cannot be converted: {error}",
            hint=f"export the model with opset {writer.opsets['']}",
        ) from error
    values: dict[Any, Any] = {x: sources[x.name or ""] for x in newer.inputs}
    constants = ((x, x.const_value) for x in newer.initializers.values())
    values |= {x: writer.constant(tensor.numpy()) for x, tensor in constants if tensor is not None}
    for step in newer:
        copy = copied(step, [values.get(x) for x in step.inputs], values)
        values |= zip(step.outputs, writer.append(copy), strict=True)
    return [values[x] for x in newer.outputs]
