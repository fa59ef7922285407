"""Read an ONNX model, and take the contents of its weights out of its graph.

A build that is found in the cache needs nothing else of the importer, so this module imports
neither onnx_ir, which is slow to load, nor any operator.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from tempra.errors import InputError, ModelError, located
from tempra.file_signatures import refuse_other_formats
from tempra.graph.folding import MOST_ELEMENTS
from tempra.importer.refusals import refuse_maps_and_strings
from tempra.symbolic.dtypes import Array, is_added

MOST_SPARSE_ELEMENTS = 2**31  # A few bytes of a file may claim a dense tensor of any size.


@dataclass(frozen=True)
class ParsedModel:
    """Each external tensor of `proto` has its number in `tensors` as its location."""

    proto: onnx.ModelProto
    tensors: list[Array]
    name: str = ""  # The path as it was given, if there was one.


def read_model(model: str | os.PathLike[str] | bytes | onnx.ModelProto) -> ParsedModel:
    """Weights are copied, so the model's files may change or vanish afterwards."""
    if isinstance(model, onnx.ModelProto):
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        return _without_contents(copy, None)
    if isinstance(model, (bytes, bytearray, memoryview)):
        return model_from(bytes(model), None)
    if not isinstance(model, (str, os.PathLike)):
        raise InputError(
            f"a model is a path, bytes or an onnx.ModelProto, not a {type(model).__name__}"
        )
    with located(str(model)):
        try:
            proto = parse(Path(model).read_bytes())
        except OSError as error:
            raise ModelError(f"cannot read the model: {error.strerror}") from error
        return _without_contents(proto, Path(model).absolute(), str(model))


def model_from(data: bytes, path: Path | None) -> ParsedModel:
    """`path` is that of the model's own file, beside which its external data lie."""
    return _without_contents(parse(data), path)


def parse(data: bytes) -> onnx.ModelProto:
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


def _without_contents(proto: onnx.ModelProto, path: Path | None, name: str = "") -> ParsedModel:
    if not proto.graph.output:
        raise ModelError("the model has no graph, or its graph has no outputs")
    refuse_maps_and_strings(proto.graph)
    tensors: list[Array] = []

    def set_aside(tensor: onnx.TensorProto, name: str, contents: Array) -> None:
        kind = onnx.helper.np_dtype_to_tensor_dtype(contents.dtype)
        tensor.CopyFrom(onnx.TensorProto(name=name, data_type=kind, dims=contents.shape))
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=str(len(tensors)))
        tensors.append(contents)

    for part in _graphs_and_attributes([proto.graph, *proto.functions]):
        if isinstance(part, onnx.GraphProto):
            for tensor in part.initializer:
                with located(f"initializer {tensor.name!r}"):
                    set_aside(tensor, tensor.name, _contents(tensor, path))
            for sparse in part.sparse_initializer:
                with located(f"initializer {sparse.values.name!r}"):
                    set_aside(part.initializer.add(), sparse.values.name, _dense(sparse, path))
            part.ClearField("sparse_initializer")
        elif part.HasField("sparse_tensor"):
            with located(f"attribute {part.name!r}"):
                set_aside(part.t, "", _dense(part.sparse_tensor, path))
            part.name, part.type = part.name.removeprefix("sparse_"), part.TENSOR
            part.ClearField("sparse_tensor")
        elif _is_external(part.t) or math.prod(part.t.dims) > MOST_ELEMENTS:
            with located(f"attribute {part.name!r}"):
                set_aside(part.t, part.t.name, _contents(part.t, path))
    # A parsed message keeps the memory of the fields that were cleared, and a copy does not.
    return ParsedModel(onnx.load_from_string(proto.SerializeToString()), tensors, name)


def _graphs_and_attributes(
    bodies: Iterable[onnx.GraphProto | onnx.FunctionProto],
) -> Iterator[onnx.GraphProto | onnx.AttributeProto]:
    """Everything that can hold a tensor, at any depth."""
    for body in bodies:
        if isinstance(body, onnx.GraphProto):
            yield body
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            if attribute.type in (attribute.TENSOR, attribute.SPARSE_TENSOR):
                yield attribute
            elif attribute.type == attribute.GRAPH:
                yield from _graphs_and_attributes([attribute.g])


def _is_external(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.data_location == tensor.EXTERNAL)


def _contents(tensor: onnx.TensorProto, path: Path | None) -> Array:
    where, folder = "", None
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape {list(tensor.dims)} has a negative size")
        if _is_external(tensor):
            entries = {entry.key: entry.value for entry in tensor.external_data}
            where = f" from {entries.setdefault('location', '')!r}"
            if path is None:
                raise ModelError(f"its data would be read{where}", hint="pass the model as a path")
            file = _external_file(Path(entries["location"]), path)
            folder, entries["location"] = str(file.parent), file.name
            if not is_added(dtype := onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)):
                entries["length"] = str(math.prod(tensor.dims) * dtype.itemsize)  # It is optional.
            tensor.ClearField("external_data")
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=value)
        return numpy_helper.to_array(tensor, folder)
    except KeyError:
        raise ModelError(f"element type {tensor.data_type} is not supported") from None
    except (OSError, RuntimeError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot read its data{where}: {error}") from error


def _external_file(location: Path, model: Path) -> Path:
    """Data must lie under the model's folder, so that a model cannot read any other file.

    A download cache keeps links to the model and to its data, and both files in one other folder.
    """
    file = (model.parent / location).resolve(strict=True)
    is_relative = not location.is_absolute() and ".." not in location.parts
    is_in_download_cache = model.is_symlink() and file.parent == model.resolve().parent
    if not file.is_relative_to(model.parent.resolve()) and not (
        is_relative and is_in_download_cache
    ):
        raise ValueError("that is outside the model's folder")
    return file


def _dense(sparse: onnx.SparseTensorProto, path: Path | None) -> Array:
    """The indices are either places in the flattened tensor, or rows of coordinates."""
    values, indices = _contents(sparse.values, path), _contents(sparse.indices, path)
    shape = tuple(sparse.dims)
    if math.prod(shape) > MOST_SPARSE_ELEMENTS:
        raise ModelError(
            f"a sparse tensor of {list(shape)} is too large: the limit is 2^31 elements"
        )
    try:
        dense = np.zeros(shape, values.dtype)
        places = np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)
        dense.reshape(-1)[np.ravel_multi_index(places, shape)] = values.reshape(len(indices))
    except (TypeError, ValueError) as error:
        raise ModelError(f"its sparse indices do not fit {list(shape)}: {error}") from error
    return dense
