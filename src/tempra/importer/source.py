"""Read an ONNX model, and part its graph from its weights."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from tempra.errors import InputError, ModelError, located
from tempra.file_signatures import refuse_other_formats
from tempra.graph.folding import MOST_ELEMENTS
from tempra.importer.plugins.lookup import override_with_plugins
from tempra.symbolic.dtypes import Array


@dataclass(frozen=True)
class ModelSource:
    model: bytes  # ONNX, whose initializers are all in the main graph, external and nowhere
    weights: dict[str, Array]


def read_source(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto, plugin_override: bool = False
) -> ModelSource:
    """Weights are copied, so the model's files may change or vanish afterwards."""
    if isinstance(model, onnx.ModelProto):
        return _part(model, None, plugin_override)
    if isinstance(model, (bytes, bytearray, memoryview)):
        return source_from(bytes(model), None, plugin_override)
    if not isinstance(model, (str, os.PathLike)):
        raise InputError(
            f"a model is a path, bytes or an onnx.ModelProto, not a {type(model).__name__}"
        )
    with located(str(model)):
        try:
            data = Path(model).read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read the model: {error.strerror}") from error
        return source_from(data, Path(model).absolute(), plugin_override)


def source_from(data: bytes, path: Path | None, plugin_override: bool) -> ModelSource:
    """`path` is that of the model's own file, beside which its external data lie."""
    return _part(_parse(data), path, plugin_override)


def flat_model(source: ModelSource) -> ir.Model:
    """The model, with its local functions inlined and its nodes in order."""
    return _flattened(_parse(source.model))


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


def _parse(data: bytes) -> onnx.ModelProto:
    if not data:
        raise ModelError("the model is empty (0 bytes)", hint="download or export it again")
    refuse_other_formats(data, "an ONNX model", ModelError)
    try:
        return onnx.load_from_string(data)
    except DecodeError as error:
        raise ModelError(
            "cannot parse this as an ONNX model",
            hint="it is truncated, corrupt, of another format, or nests subgraphs too deeply",
        ) from error


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    try:
        return ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"the graph is malformed: {cause}") from error


def _part(proto: onnx.ModelProto, path: Path | None, plugin_override: bool) -> ModelSource:
    if not proto.graph.output:
        raise ModelError("the model has no graph, or its graph has no outputs")
    model = _flattened(proto, plugin_override)
    for node in model.graph.all_nodes():
        for name, attribute in node.attributes.items():
            if isinstance(attribute.value, ir.ExternalTensor):
                contents = ir.tensor(contents_of(attribute.value, path))
                node.attributes[name] = ir.AttrTensor(name, contents)
    passes.LiftConstantsToInitializersPass(size_limit=MOST_ELEMENTS + 1)(model)
    _lift_initializers(model)
    weights = {}
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        assert tensor is not None
        with located(f"initializer {name!r}"):
            weights[name] = contents_of(tensor, path)
        shape = ir.Shape(weights[name].shape)
        value.const_value = ir.ExternalTensor("", None, None, tensor.dtype, shape=shape, name=name)
    return ModelSource(serialized(model), weights)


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


def contents_of(tensor: ir.TensorProtocol, path: Path | None) -> Array:
    if tensor.dtype == ir.DataType.STRING:
        raise ModelError("tensors of strings are not supported")
    where = ""
    if isinstance(tensor, ir.ExternalTensor):
        where = f" from {os.fspath(tensor.location)!r}"
        if path is None:
            raise ModelError(f"its data would be read{where}", hint="pass the model as a path")
    try:
        if isinstance(tensor, ir.ExternalTensor) and path:
            tensor = _beside(tensor, path)
        return np.array(tensor.numpy(), order="C")
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read its data{where}: {error}") from error


def _beside(tensor: ir.ExternalTensor, model: Path) -> ir.ExternalTensor:
    """Data must lie under the model's folder, which onnx_ir checks as it reads.

    A download cache keeps links to the model and to its data, and both files in one other folder.
    """
    folder, location = model.parent, Path(tensor.location)
    real_folder, real = model.resolve().parent, (folder / location).resolve()
    is_inside = not location.is_absolute() and ".." not in location.parts
    if model.is_symlink() and is_inside and real.parent == real_folder:
        folder, location = real_folder, Path(real.name)
    return ir.ExternalTensor(
        location,
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name,
        base_dir=folder,
    )
