"""The Python API of Enflame's TopsInference, over Tempra. docs/tensorrt.md says what differs."""

# ruff: noqa: F401 - every name here is exported

from typing import Any

import numpy as _np

from tempra._version import __version__
from tempra.api import ErrorRecorder as _ErrorRecorder
from tempra.api import init
from tempra.compat.topsinference import memory as _memory
from tempra.compat.topsinference.building import (
    ONNX_MODEL,
    BuildFlag,
    PyNetwork,
    PyOptimizer,
    PyParser,
)
from tempra.compat.topsinference.devices import DeviceHandle, device, finish, release_device
from tempra.compat.topsinference.engine import BufferType, PyEngine, PyFuture, PyRefitter, load
from tempra.compat.topsinference.memory import create_tensor, mem_alloc, mem_free
from tempra.compat.topsinference.streams import PyStream


class PyErrorManager(_ErrorRecorder):
    """Keeps each error that a call raises, in any thread."""

    def get_error_count(self) -> int:
        return len(self)

    def get_error_msg(self, index: int) -> str:
        return str(self[index])


def get_version() -> str:
    """The version of Tempra."""
    return __version__


def _release(handle: Any) -> None:
    """Nothing to do: an object is freed with its last reference."""


KDEFAULT, KFP16, KFP16_MIX = BuildFlag.KDEFAULT, BuildFlag.KFP16, BuildFlag.KFP16_MIX

TIF_ENGINE_RSC_IN_HOST_OUT_HOST = BufferType.IN_HOST_OUT_HOST
TIF_ENGINE_RSC_IN_HOST_OUT_DEVICE = BufferType.IN_HOST_OUT_DEVICE
TIF_ENGINE_RSC_IN_DEVICE_OUT_HOST = BufferType.IN_DEVICE_OUT_HOST
TIF_ENGINE_RSC_IN_DEVICE_OUT_DEVICE = BufferType.IN_DEVICE_OUT_DEVICE

DT_FLOAT16, DT_FLOAT32, DT_FLOAT64, DT_BOOL = map(_np.dtype, ("f2", "f4", "f8", "?"))
DT_INT8, DT_INT16, DT_INT32, DT_INT64 = map(_np.dtype, ("i1", "i2", "i4", "i8"))
DT_UINT8, DT_UINT16, DT_UINT32, DT_UINT64 = map(_np.dtype, ("u1", "u2", "u4", "u8"))

set_device = DeviceHandle
create_parser, create_optimizer, create_engine = PyParser, PyOptimizer, PyEngine
create_stream, create_refitter, create_error_manager = PyStream, PyRefitter, PyErrorManager

destroy_stream = release_stream = PyStream.close
release_error_manager = PyErrorManager.close
release_parser = release_optimizer = release_network = release_engine = _release
release_future = release_tensor = release_refitter = _release

mem_h2d_copy = mem_d2h_copy = mem_d2d_copy = _memory.copy
mem_h2d_copy_async = mem_d2h_copy_async = mem_d2d_copy_async = _memory.copy_async
