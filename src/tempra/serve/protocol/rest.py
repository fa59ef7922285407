"""The protocol's JSON messages, with its binary tensor extension."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import pydantic
from pydantic import NonNegativeInt, StrictBool, StrictInt
from pydantic_core import to_json

from tempra.errors import InputError
from tempra.serve.protocol import numbers
from tempra.serve.protocol.signature import (
    DATATYPES,
    Inference,
    ModelSignature,
    check_parameters,
    from_bytes,
    timeout_seconds,
)
from tempra.serve.samples import Tensors

HEADER_LENGTH = "inference-header-content-length"
MOST_ENVELOPE_BYTES = 2**18  # The JSON without its tensors' data, which is parsed in one call.

_DATA_START = re.compile(rb'"data"\s*:\s*(?=\[)')


class _Span(pydantic.BaseModel):
    """Where a tensor's data lies in the body. It stands in for the data in the envelope."""

    start: NonNegativeInt
    end: NonNegativeInt


class _InputParameters(pydantic.BaseModel, extra="allow"):
    binary_data_size: NonNegativeInt | None = None


class _OutputParameters(pydantic.BaseModel, extra="allow"):
    binary_data: StrictBool | None = None


class _RequestParameters(pydantic.BaseModel):
    binary_data_output: StrictBool | None = None
    timeout: Any = None


class _RequestInput(pydantic.BaseModel):
    name: str
    shape: list[StrictInt]
    datatype: str
    parameters: _InputParameters | None = None
    data: list[Any] | _Span | None = None


class _RequestOutput(pydantic.BaseModel):
    name: str
    parameters: _OutputParameters | None = None


class _Envelope(pydantic.BaseModel):
    id: str | None = None
    parameters: _RequestParameters | None = None
    inputs: list[_RequestInput]
    outputs: list[_RequestOutput] | None = None


_NO_PARAMETERS = _RequestParameters()


def read_request(
    signature: ModelSignature,
    body: bytearray,
    header_length: str | None,
    reserve: Callable[[int], None],
) -> Generator[None, None, Inference]:
    """Yields between slices of work. `reserve` is told each array's bytes before it is made."""
    end = len(body) if header_length is None else _header_end(header_length, len(body))
    request = _parsed(_envelope(body, end))
    signature.check_inputs([x.name for x in request.inputs])
    outputs = signature.outputs([x.name for x in request.outputs or ()])
    for tensor in (*request.inputs, *(request.outputs or ())):
        if tensor.parameters and (extra := tensor.parameters.model_extra):
            check_parameters(tensor.name, [name for name in extra if extra[name]])

    feeds, whole = [], memoryview(body)
    rest = whole[end:]
    for given in request.inputs:
        name, data = given.name, given.data
        dtype = signature.input_dtype(name, given.datatype, given.shape)
        size = given.parameters.binary_data_size if given.parameters else None
        if (size is None) == (data is None):
            raise InputError(f"input {name!r} needs either data or a binary_data_size")
        if size is None:
            text = whole[data.start : data.end] if isinstance(data, _Span) else to_json(data)
            numbers.check_json_length(name, memoryview(text), given.shape)
            reserve(math.prod(given.shape) * dtype.itemsize)
            array = np.empty(given.shape, dtype)
            yield from numbers.read_json(name, memoryview(text), array)
        elif size > len(rest):
            raise InputError(
                f"input {name!r} has a binary_data_size of {size}, but {len(rest)} came"
            )
        else:
            array, rest = from_bytes(name, rest[:size], dtype, given.shape), rest[size:]
        feeds.append((name, array))
    if rest:
        raise InputError(f"the body has {len(rest)} bytes that belong to no input")

    parameters = request.parameters or _NO_PARAMETERS
    chosen = {x.name: x.parameters.binary_data for x in request.outputs or () if x.parameters}
    default = parameters.binary_data_output
    in_binary = [x for x in outputs if (default if chosen.get(x) is None else chosen[x])]
    timeout = timeout_seconds(parameters.timeout)
    return Inference(request.id, signature.in_order(feeds), outputs, timeout, in_binary)


def write_answer(model: str, inference: Inference, results: Tensors) -> Iterator[bytes]:
    """The answer's JSON, in slices. The tensors that were asked for in binary follow it."""
    echo = {} if inference.id is None else {"id": inference.id}
    text = _left_open({"model_name": model, "model_version": "1", **echo}) + b'"outputs":['
    for number, name in enumerate(inference.outputs):
        array = results[name]
        entry = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        text += b"," * bool(number) + _left_open(entry)
        if name in inference.in_binary:
            text += b'"parameters":{"binary_data_size":%d}}' % array.nbytes
        else:
            yield text + b'"data":['
            yield from numbers.write_json(array)
            text = b"]}"
    yield text + b"]}"


def _left_open(members: dict[str, Any]) -> bytes:
    """A JSON object that is ready for one more member."""
    return to_json(members)[:-1] + b","


def _header_end(text: str, most: int) -> int:
    if not (text.isdecimal() and len(text) < 20 and int(text) <= most):
        raise InputError(f"{HEADER_LENGTH} is {text!r}, and the body has {most} bytes")
    return int(text)


def _envelope(body: bytearray, end: int) -> bytes:
    """The JSON, with a `_Span` in place of each list of numbers that is called "data".

    Such a list holds no quote and no brace, so it ends at the last bracket before one.
    """
    envelope, at = bytearray(), 0
    while found := _DATA_START.search(body, at, min(end, at + MOST_ENVELOPE_BYTES - len(envelope))):
        start, stop = found.end(), end
        for mark in b'}"':
            if (place := body.find(mark, start, stop)) >= 0:
                stop = place
        envelope += body[at:start]
        if (at := body.rfind(b"]", start, stop) + 1) > 0:
            envelope += b'{"start":%d,"end":%d}' % (start, at)
        else:
            at = start
    if len(envelope) + end - at > MOST_ENVELOPE_BYTES:
        raise InputError(
            f"the request has more than {MOST_ENVELOPE_BYTES} bytes of JSON besides its numbers",
            hint=f'"data" must be a list of numbers, and binary tensors need {HEADER_LENGTH}',
        )
    return bytes(envelope + body[at:end])


def _parsed(envelope: bytes) -> _Envelope:
    try:
        return _Envelope.model_validate_json(envelope)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"][:4])) or "the request"
        # A line and a column would be those of the envelope, not of what the client sent.
        raise InputError(f"{place}: {first['msg'].partition(' at line')[0]}") from None
