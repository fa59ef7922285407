"""A session's model: what it declares, and the form in which it goes to a build."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from tempra.api import Engine
from tempra.compat.onnxruntime import errors
from tempra.compat.onnxruntime.options import DATA_FOLDER, SessionOptions
from tempra.compat.onnxruntime.values import numpy_type, onnx_type, type_name
from tempra.errors import ModelError
from tempra.file_signatures import refuse_other_formats
from tempra.tools.models import Model

_FIRST_OVERRIDABLE_IR = 4  # Before it, every initializer had to be listed as an input.
_NO_VERSION = 2**63 - 1

Size = int | str | None


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[Size]  # empty for a scalar, and also if the rank is unknown


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class ModelFile:
    def __init__(self, source: str | bytes, options: SessionOptions) -> None:
        self._source, self._options = source, options
        model = _parse(source)
        graph, weights = model.graph, {x.name for x in model.graph.initializer}
        can_override = model.ir_version >= _FIRST_OVERRIDABLE_IR
        given = [x for x in graph.input if can_override or x.name not in weights]
        self.inputs = [self._described(x) for x in given if x.name not in weights]
        self.overridable = [self._described(x) for x in given if x.name in weights]
        self.outputs = [*map(self._described, graph.output)]
        self.dtypes = {x.name: numpy_type(x.type.tensor_type.elem_type) for x in given}
        self.has_all_ranks = all(x.type.tensor_type.HasField("shape") for x in given)
        self.has_size_overrides = bool(options._sizes_by_name or options._sizes_by_denotation)
        self.metadata = ModelMetadata(
            model.producer_name,
            graph.name,
            graph.doc_string,
            model.domain,
            model.doc_string,
            model.model_version if model.HasField("model_version") else _NO_VERSION,
            {entry.key: entry.value for entry in model.metadata_props},
        )

    def for_building(self) -> str | bytes | onnx.ModelProto:
        """The model as it came, unless the session's options supply some of its weights."""
        options, source = self._options, self._source
        folder = options._entries.get(DATA_FOLDER)
        if not (options._initializers or options._files or folder):
            return source
        model = _parse(source)
        for tensor in model.graph.initializer:
            if value := options._initializers.get(tensor.name):
                tensor.CopyFrom(onnx.numpy_helper.from_array(value.numpy(), tensor.name))
            elif tensor.data_location == onnx.TensorProto.EXTERNAL:
                _read_from_memory(tensor, options._files)
        beside = Path(folder, "model.onnx") if folder else source
        whole = Model.parse(
            model.SerializeToString(), None if isinstance(beside, bytes) else beside
        )
        return ir.to_proto(whole.part(whole.outputs))

    def inferred_outputs(self, engine: Engine) -> list[NodeArg]:
        """The declared outputs, with what the build has found out about them."""
        names = {size for x in self.inputs for size in x.shape}

        def merged(declared: Size, found: int | str) -> Size:
            return (
                found if isinstance(found, int) else declared or (found if found in names else None)
            )

        outputs, bindings = [], engine.outputs
        for output in self.outputs:
            binding = bindings[output.name]
            has_rank = len(output.shape) == len(binding.shape)
            declared = output.shape if has_rank else [None] * len(binding.shape)
            shape = [*map(merged, declared, binding.shape)]
            outputs.append(replace(output, type=type_name(onnx_type(binding.dtype)), shape=shape))
        return outputs

    def _described(self, value: onnx.ValueInfoProto) -> NodeArg:
        tensor = value.type.tensor_type
        return NodeArg(
            value.name, type_name(tensor.elem_type), [*map(self._size, tensor.shape.dim)]
        )

    def _size(self, dim: onnx.TensorShapeProto.Dimension) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        fixed = self._options._sizes_by_denotation.get(
            dim.denotation.lower(), dim.dim_param or None
        )
        return self._options._sizes_by_name.get(dim.dim_param, fixed)


def _parse(source: str | bytes) -> onnx.ModelProto:
    label = f"Load model from {source} failed" if isinstance(source, str) else "Load model failed"
    try:
        data = Path(source).read_bytes() if isinstance(source, str) else source
        if data[4:8] == b"ORTM":
            raise ModelError("it is in the ORT format", hint="use the .onnx file that it came from")
        refuse_other_formats(data, "an ONNX model", ModelError)
        model = onnx.load_from_string(data)
    except FileNotFoundError as error:
        raise errors.NoSuchFile(f"{label}: File doesn't exist") from error
    except OSError as error:
        raise errors.Fail(f"{label}: {error.strerror}") from error
    except ModelError as error:
        raise errors.InvalidProtobuf(f"{label}: {error.message}", hint=error.hint) from error
    except DecodeError as error:
        hint = "it is truncated, corrupt or of another format"
        raise errors.InvalidProtobuf(f"{label}: Protobuf parsing failed.", hint=hint) from error
    if not model.HasField("graph"):
        raise errors.InvalidArgument(f"{label}: No graph was found in the protobuf.")
    for value in model.graph.input:
        if not value.type.tensor_type.elem_type:
            message = f"{label}: input {value.name!r} is not a tensor, and Tempra takes only those"
            raise errors.NotImplemented(message)
    return model


def _read_from_memory(tensor: onnx.TensorProto, files: Mapping[str, memoryview]) -> None:
    """Put an initializer's external data inside it, if its file is among these."""
    where = onnx.external_data_helper.ExternalDataInfo(tensor)
    if (file := files.get(where.location)) is not None:
        tensor.raw_data = bytes(file[where.offset or 0 :][: where.length])
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
