"""The messages of the Open Inference Protocol (KServe v2), with its binary tensor extension."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pydantic
from pydantic import NonNegativeInt, StrictBool, StrictInt
from pydantic_core import to_json

from tempra.api import Binding, Engine
from tempra.errors import InputError, ShapeError, choose_from
from tempra.serve.samples import Tensors

HEADER_LENGTH = "inference-header-content-length"

DATATYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{
        f"{kind}{bits}": f"{kind}{bits}".upper()
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}


class _Closed(pydantic.BaseModel, extra="forbid", frozen=True):
    """A parameter that we lack, such as for shared memory, would change what the answer means."""


class _InputParameters(_Closed, frozen=True):
    binary_data_size: NonNegativeInt | None = None


class _OutputParameters(_Closed, frozen=True):
    binary_data: StrictBool | None = None


class _RequestParameters(pydantic.BaseModel, frozen=True):  # or each default would be copied
    binary_data_output: StrictBool = False


class _Input(pydantic.BaseModel):
    name: str
    shape: list[StrictInt]
    datatype: str
    parameters: _InputParameters = _InputParameters()
    data: list[Any] | None = None


class _Output(pydantic.BaseModel):
    name: str
    parameters: _OutputParameters = _OutputParameters()


class _InferRequest(pydantic.BaseModel):
    id: str | None = None
    parameters: _RequestParameters = _RequestParameters()
    inputs: list[_Input]
    outputs: list[_Output] | None = None


@dataclass(frozen=True)
class Inference:
    id: str | None
    feeds: Tensors
    outputs: dict[str, bool]  # those that were asked for, and whether in binary


class Signature:
    """One model's side of the protocol."""

    def __init__(self, name: str, engine: Engine) -> None:
        self.name = name
        self._inputs = {x.name: x for x in engine.inputs}
        self._outputs = {x.name: x for x in engine.outputs}
        self.metadata = {
            "name": name,
            "versions": ["1"],
            "platform": "tempra_engine",
            "inputs": [*map(_described, engine.inputs)],
            "outputs": [*map(_described, engine.outputs)],
        }

    def read(self, body: bytes, header_length: str | None) -> Inference:
        end = len(body) if header_length is None else _header_end(header_length, len(body))
        request = _parsed(body[:end])
        _check_names("input", [x.name for x in request.inputs], self._inputs)
        _check_names("output", [x.name for x in request.outputs or ()], self._outputs)
        feeds, rest = {}, memoryview(body)[end:]
        for given in request.inputs:
            size = given.parameters.binary_data_size
            raw, rest = (None, rest) if size is None else (rest[:size], rest[size:])
            feeds[given.name] = _tensor(given, self._inputs[given.name].dtype, raw)
        if rest:
            raise InputError(f"the body has {len(rest)} bytes that belong to no input")
        if missing := [name for name in self._inputs if name not in feeds]:
            raise InputError(f"the request lacks the input {missing[0]!r}")
        default = request.parameters.binary_data_output
        asked = {x.name: x.parameters.binary_data for x in request.outputs or ()}
        outputs = {name: default if own is None else own for name, own in asked.items()}
        return Inference(request.id, feeds, outputs or dict.fromkeys(self._outputs, default))

    def write(self, inference: Inference, results: Tensors) -> tuple[bytes, list[bytes]]:
        """The JSON, and the binary tensors that follow it."""
        outputs: list[dict[str, Any]] = []
        tensors = []
        for name, in_binary in inference.outputs.items():
            array = results[name]
            entry = {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}
            if in_binary:
                tensors.append(array.tobytes())
                outputs.append(entry | {"parameters": {"binary_data_size": array.nbytes}})
            else:
                outputs.append(entry | {"data": array.ravel().tolist()})
        echo = {} if inference.id is None else {"id": inference.id}
        answer = {"model_name": self.name, "model_version": "1", **echo, "outputs": outputs}
        return to_json(answer, inf_nan_mode="constants"), tensors


def _described(binding: Binding) -> dict[str, Any]:
    if binding.dtype.name not in DATATYPES:
        raise InputError(f"{binding.name!r} is {binding.dtype}, which the protocol cannot carry")
    shape = [size if isinstance(size, int) else -1 for size in binding.shape]
    return {"name": binding.name, "datatype": DATATYPES[binding.dtype.name], "shape": shape}


def _header_end(text: str, most: int) -> int:
    if not (text.isdecimal() and len(text) < 20 and int(text) <= most):
        raise InputError(f"{HEADER_LENGTH} is {text!r}, and the body has {most} bytes")
    return int(text)


def _parsed(header: bytes) -> _InferRequest:
    try:
        return _InferRequest.model_validate_json(header)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "the request"
        is_extra = first["type"] == "extra_forbidden"
        raise InputError(f"{place}: {'not supported' if is_extra else first['msg']}") from None


def _check_names(kind: str, names: Sequence[str], known: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if name not in known:
            raise InputError(f"the model has no {kind} {name!r}", hint=choose_from(name, known))
        if count > 1:
            raise InputError(f"the request has the {kind} {name!r} more than once")


def _tensor(given: _Input, dtype: np.dtype, raw: memoryview | None) -> np.ndarray:
    label, datatype = f"input {given.name!r}", DATATYPES[dtype.name]
    if given.datatype != datatype:
        raise InputError(f"{label} must have the datatype {datatype}, not {given.datatype}")
    if len(given.shape) > 32 or not all(0 <= size < 2**40 for size in given.shape):
        raise ShapeError(f"{label} cannot have the shape {given.shape[:33]}")
    if (raw is None) == (given.data is None):
        raise InputError(f"{label} needs either data or a binary_data_size")
    count = math.prod(given.shape)
    if raw is None:
        array = _from_json(label, given.data, dtype)
        if array.shape not in ((count,), tuple(given.shape)):
            raise ShapeError(f"{label} has shape {given.shape}, but its data has {[*array.shape]}")
    elif len(raw) != count * dtype.itemsize or len(raw) != given.parameters.binary_data_size:
        raise ShapeError(
            f"{label} of shape {given.shape} takes {count * dtype.itemsize} bytes, but its "
            f"binary_data_size is {given.parameters.binary_data_size} and {len(raw)} came"
        )
    else:  # kernels rely on a bool being 0 or 1
        array = (
            np.frombuffer(raw, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(raw, dtype)
        )
    try:
        return array.reshape(given.shape)
    except ValueError:  # empty, with other sides whose product overflows
        raise ShapeError(f"{label} cannot have the shape {given.shape}") from None


def _from_json(label: str, data: Any, dtype: np.dtype) -> np.ndarray:
    """NumPy alone would cut 1.5 to 1, read "1" as a number, and null as NaN."""
    kinds: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}}
    allowed = kinds.get(dtype.kind, {int, float})
    try:
        items = np.array(data, object)
        if wrong := set(map(type, items.ravel())) - allowed:
            what = "rows of unequal length" if list in wrong else f"a {wrong.pop().__name__}"
            raise InputError(f"{label} is {DATATYPES[dtype.name]}, but its data has {what}")
        with np.errstate(over="raise"):
            return np.array(data, dtype)
    except (OverflowError, FloatingPointError, ValueError) as error:
        raise InputError(f"{label} does not fit {DATATYPES[dtype.name]}: {error}") from None
