"""A model as an engine keeps it: one flat graph, and its weights by name."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from tempra.errors import ModelError, located
from tempra.graph.folding import MOST_ELEMENTS
from tempra.importer.model_file import ParsedModel, model_from, parse, read_model
from tempra.importer.plugins.lookup import override_with_plugins
from tempra.symbolic.dtypes import Array


@dataclass(frozen=True)
class ModelSource:
    model: bytes  # ONNX. Its initializers are all in the main graph, and have no contents.
    weights: dict[str, Array]
    parsed: ir.Model | None = field(default=None, compare=False)  # The same model, if at hand.


def read_source(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto, plugin_override: bool = False
) -> ModelSource:
    """Weights are copied, so the model's files may change or vanish afterwards."""
    return source_of(read_model(model), plugin_override)


def source_from(data: bytes, path: Path | None, plugin_override: bool) -> ModelSource:
    """`path` is that of the model's own file, beside which its external data lie."""
    return source_of(model_from(data, path), plugin_override)


def source_of(file: ParsedModel, plugin_override: bool) -> ModelSource:
    """Local functions are inlined, and each large constant becomes a weight."""

    def contents(tensor: ir.TensorProtocol | None) -> Array:
        assert isinstance(tensor, ir.ExternalTensor)
        return file.tensors[int(os.fspath(tensor.location))]

    with located(file.name) if file.name else nullcontext():
        model = _flattened(file.proto, plugin_override)
    passes.LiftConstantsToInitializersPass(size_limit=MOST_ELEMENTS + 1)(model)
    for node in model.graph.all_nodes():
        for name, attribute in node.attributes.items():
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, ir.tensor(contents(attribute.value)))
    _lift_initializers(model)
    weights = {}
    for name, value in model.graph.initializers.items():
        weights[name] = array = contents(value.const_value)
        dtype, shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
        value.const_value = ir.ExternalTensor("", None, None, dtype, shape=shape, name=name)
    return ModelSource(serialized(model), weights, model)


def flat_model(source: ModelSource) -> ir.Model:
    """A copy of the model that is the caller's own, with its nodes in order."""
    return _flattened(parse(source.model))


def serialized(model: ir.Model) -> bytes:
    return bytes(ir.serde.serialize_model(model).SerializeToString())


def _flattened(proto: onnx.ModelProto, plugin_override: bool = False) -> ir.Model:
    model = _deserialize(proto)
    if plugin_override:
        override_with_plugins(model)
    try:
        if model.functions:
            passes.InlinePass()(model)
        model.graph.sort()
    except (ValueError, ir.passes.PassError, ir.passes.InvariantError) as error:
        raise ModelError(f"the graph is malformed: {error.__cause__ or error}") from error
    return model


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    try:
        return ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"the graph is malformed: {cause}") from error


def _lift_initializers(model: ir.Model) -> None:
    """Move the initializers of subgraphs to the main graph, under names that nothing else has."""
    graphs = list(model.graphs())
    names = Counter(value.name for graph in graphs for value in _values_in(graph))
    for graph in graphs[1:]:
        for name, value in list(graph.initializers.items()):
            del graph.initializers[name]
            if value.is_graph_input():  # the node that owns the subgraph always feeds it
                value.const_value = None
                continue
            if value.is_graph_output():
                copy = ir.node("Identity", [value])
                graph.append(copy)
                graph.outputs[:] = [copy.outputs[0] if x is value else x for x in graph.outputs]
                copy.outputs[0].name = _unused(name, names)
            value.name = name if names[name] == 1 else _unused(name, names)
            model.graph.register_initializer(value)


def _values_in(graph: ir.Graph) -> set[ir.Value]:
    return {*graph.inputs, *graph.initializers.values(), *(x for n in graph for x in n.outputs)}


def _unused(stem: str, names: Counter[str | None]) -> str:
    name = next(name for n in itertools.count(1) if (name := f"{stem}#{n}") not in names)
    names[name] = 1
    return name


def contents_of(tensor: ir.TensorProtocol) -> Array:
    """The elements of a tensor that an attribute holds."""
    if isinstance(tensor, ir.ExternalTensor):
        raise ModelError("its data is in another file")
    try:
        return np.array(tensor.numpy(), order="C")
    except ValueError as error:
        raise ModelError(f"cannot read its data: {error}") from error
