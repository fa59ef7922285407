"""What the ONNX parser and its refitter share: the ways to read a model, and a list of errors."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from tempra.compat.tensorrt.foundation.enums import ErrorCode, Severity
from tempra.compat.tensorrt.foundation.reporting import ILogger, Reporter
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

    def local_function_stack(self) -> list[str]:
        """Always empty, since local functions are inlined before any node is looked at."""
        return []

    def local_function_stack_size(self) -> int:
        return 0


class ModelReader(Reporter):
    def __init__(self, logger: ILogger) -> None:
        super().__init__(logger)
        self._errors: list[ParserError] = []
        self._proto, self._path = onnx.ModelProto(), None

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError | None:
        return self._errors[index] if index in range(self.num_errors) else None

    def clear_errors(self) -> None:
        self._errors = []

    def load_model_proto(self, model: Any, path: Any = None) -> bool:
        """Keep a model, so that `load_initializer` can give it weights before it is used."""
        try:
            self._proto, self._path = onnx.load_from_string(bytes(model)), path
        except DecodeError as error:
            return self._fail(
                ErrorCode.MODEL_DESERIALIZE_FAILED, f"cannot parse the model: {error}"
            )
        return True

    def load_initializer(self, name: str, data: int, size: int) -> bool:
        """Replace an initializer's contents with `size` bytes at a host address."""
        for tensor in self._proto.graph.initializer:
            if tensor.name == name:
                kind = {"name": name, "dims": [*tensor.dims], "data_type": tensor.data_type}
                tensor.CopyFrom(onnx.TensorProto(raw_data=ctypes.string_at(data, size), **kind))
                return True
        return self._fail(ErrorCode.INVALID_VALUE, f"the loaded model has no initializer {name!r}")

    def _fail(self, code: Any, error: object, number: int = -1, node: Any = None) -> bool:
        self._errors.append(ParserError(code, str(error), number, node))
        self.logger.log(Severity.ERROR, str(error))
        return False


def read_model(given: Any, path: Any = None, plugin_override: bool = False) -> Model:
    """From a path, or from bytes or a `ModelProto` whose external weights lie beside `path`."""
    if isinstance(given, onnx.ModelProto) and path is not None:
        given = given.SerializeToString()
    if isinstance(given, (str, os.PathLike, onnx.ModelProto)):
        return Model.read(given, plugin_override=plugin_override)
    return Model.parse(bytes(given), path, plugin_override=plugin_override)
