"""ONNX Runtime's exception types. Each is also a `tempra.Error`."""

# ruff: noqa: N818 - the names are ONNX Runtime's

from __future__ import annotations

from typing import ClassVar, Self

from tempra.errors import Error


class StatusError(Error):
    """Its text starts as ONNX Runtime's does, since programs search it for the status."""

    status: ClassVar[str]

    @classmethod
    def of(cls, error: Error) -> Self:
        translated = cls(error.message, hint=error.hint)
        translated.code = error.code
        return translated

    def __str__(self) -> str:
        return f"[ONNXRuntimeError] : {self.status} : {super().__str__()}"


class Fail(StatusError):
    status = "1 : FAIL"


class InvalidArgument(StatusError):
    status, code = "2 : INVALID_ARGUMENT", "input"


class NoSuchFile(StatusError):
    status, code = "3 : NO_SUCHFILE", "model"


class NoModel(StatusError):
    status = "4 : NO_MODEL"


class EngineError(StatusError):
    status = "5 : ENGINE_ERROR"


class RuntimeException(StatusError):
    status = "6 : RUNTIME_EXCEPTION"


class InvalidProtobuf(StatusError):
    status, code = "7 : INVALID_PROTOBUF", "model"


class ModelLoaded(StatusError):
    status = "8 : MODEL_LOADED"


class NotImplemented(StatusError):
    status = "9 : NOT_IMPLEMENTED"


class InvalidGraph(StatusError):
    status = "10 : INVALID_GRAPH"


class EPFail(StatusError):
    status, code = "11 : EP_FAIL", "device"


class ModelLoadCanceled(StatusError):
    status = "12 : MODEL_LOAD_CANCELED"


class ModelRequiresCompilation(StatusError):
    status = "13 : MODEL_REQUIRES_COMPILATION"


class NotFound(StatusError):
    status = "14 : NOT_FOUND"


class DeviceReset(StatusError):
    status = "15 : DEVICE_RESET"


_BY_CODE: dict[str, type[StatusError]] = {
    "model": InvalidGraph,
    "input": InvalidArgument,
    "device": EPFail,
    "cancelled": ModelLoadCanceled,
}


def translated(error: Error) -> StatusError:
    """The exception that ONNX Runtime has for the same kind of fault."""
    return error if isinstance(error, StatusError) else _BY_CODE.get(error.code, Fail).of(error)
