"""The protocol's gRPC messages, as far as the server uses them.

They have a descriptor pool of their own, so that they cannot clash with a client library's in the
same process. A map is declared as what it is on the wire, a repeated pair, and an enum as a number.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from tempra.errors import InputError, ShapeError
from tempra.serve.protocol.numbers import SLICE_NUMBERS, converted
from tempra.serve.protocol.signature import (
    DATATYPES,
    Inference,
    ModelSignature,
    check_parameters,
    from_bytes,
    timeout_seconds,
)
from tempra.serve.samples import Tensors

SERVICE = "inference.GRPCInferenceService"

# Each field is "number name type", and a type that ends in * is repeated.
_SCHEMA = {
    "Flag": "1 value bool",
    "ModelName": "1 name string, 2 version string",
    "ServerMetadata": "1 name string, 2 version string, 3 extensions string*",
    "ModelMetadata": "1 name string, 2 versions string*, 3 platform string, 4 inputs Tensor*, "
    "5 outputs Tensor*",
    "ConfigResponse": "1 config Config",
    "Config": "1 name string, 2 platform string, 4 max_batch_size int32, 5 input ConfigInput*, "
    "6 output ConfigOutput*, 17 backend string",
    "ConfigInput": "1 name string, 2 data_type int32, 4 dims int64*",
    "ConfigOutput": "1 name string, 2 data_type int32, 3 dims int64*",
    "InferRequest": "1 model_name string, 2 model_version string, 3 id string, "
    "4 parameters Parameter*, 5 inputs Tensor*, 6 outputs RequestedOutput*, 7 raw_contents bytes*",
    "InferResponse": "1 model_name string, 2 model_version string, 3 id string, "
    "5 outputs Tensor*, 6 raw_contents bytes*",
    "Tensor": "1 name string, 2 datatype string, 3 shape int64*, 4 parameters Parameter*, "
    "5 contents Contents",
    "RequestedOutput": "1 name string, 2 parameters Parameter*",
    "Parameter": "1 key string, 2 value ParameterValue",
    "ParameterValue": "1 bool bool, 2 int64 int64, 3 string string, 4 double double, "
    "5 uint64 uint64",
    "Contents": "1 BOOL bool*, 2 INT32 int32*, 3 INT64 int64*, 4 UINT32 uint32*, 5 UINT64 uint64*, "
    "6 FP32 float*, 7 FP64 double*",
}
_WIDENED = {"INT8": "INT32", "INT16": "INT32", "UINT8": "UINT32", "UINT16": "UINT32"}
_CONFIG_TYPES = (
    *("INVALID", "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "STRING", "BF16"),
)


def _message_classes() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, field_name, spelled in map(str.split, fields.split(", ")):
            kind = spelled.removesuffix("*")
            field = message.field.add(name=field_name, number=int(number))
            field.label = kinds.LABEL_OPTIONAL if kind == spelled else kinds.LABEL_REPEATED
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, kind
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


MESSAGES = _message_classes()


def config_message(signature: ModelSignature) -> Any:
    config = signature.config
    for tensor in (*config["input"], *config["output"]):
        tensor["data_type"] = _CONFIG_TYPES.index(tensor["data_type"].removeprefix("TYPE_"))
    return MESSAGES["ConfigResponse"](config=config)


def read_request(
    signature: ModelSignature, request: Any, reserve: Callable[[int], None]
) -> Generator[None, None, Inference]:
    """Yields between slices of work. `reserve` is told each array's bytes before it is made."""
    signature.check_inputs([x.name for x in request.inputs])
    outputs = signature.outputs([x.name for x in request.outputs])
    for tensor in (*request.inputs, *request.outputs):
        check_parameters(tensor.name, _parameters(tensor))
    raw, feeds = request.raw_contents, []
    if raw and (
        len(raw) != len(request.inputs) or any(x.contents.ListFields() for x in request.inputs)
    ):
        raise InputError("give raw_input_contents for every input, or else contents for every one")
    for number, given in enumerate(request.inputs):
        name, shape = given.name, given.shape[:]
        dtype = signature.input_dtype(name, given.datatype, shape)
        if raw:
            feeds.append((name, from_bytes(name, raw[number], dtype, shape)))
            continue
        items = getattr(given.contents, _WIDENED.get(given.datatype, given.datatype), None)
        if items is None:
            raise InputError(f"input {name!r} is {given.datatype}, so it needs raw_input_contents")
        if len(items) != math.prod(shape):
            raise ShapeError(f"input {name!r} has shape {shape}, but its data has [{len(items)}]")
        reserve(len(items) * dtype.itemsize)
        flat = np.empty(len(items), dtype)
        for start in range(0, len(items), SLICE_NUMBERS):
            if start:
                yield
            some = slice(start, start + SLICE_NUMBERS)
            flat[some] = converted(name, items[some], dtype)
        feeds.append((name, flat.reshape(shape)))
    timeout = timeout_seconds(_parameters(request).get("timeout"))
    return Inference(request.id, signature.in_order(feeds), outputs, timeout)


def answer_message(model: str, inference: Inference, results: Tensors) -> Any:
    answer = MESSAGES["InferResponse"](model_name=model, model_version="1", id=inference.id)
    for name in inference.outputs:
        array = results[name]
        answer.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        answer.raw_contents.append(array.tobytes())
    return answer


def _parameters(message: Any) -> dict[str, Any]:
    """Those that are set to something other than zero."""
    return {x.key: value for x in message.parameters for _, value in x.value.ListFields()}
