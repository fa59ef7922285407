"""The time to ONNX Runtime's first result through its C API, whose library is in its wheel."""

import ctypes
import importlib.util
import time
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import onnx.helper

from benchmarks.models.model import Tensors

# The wheel has no header. These are the functions' places in `OrtApi`, which never change.
_API_VERSION = 1
_PLACES = {
    "GetErrorMessage": 2,
    "CreateEnv": 3,
    "DisableTelemetryEvents": 6,
    "CreateSession": 7,
    "Run": 9,
    "CreateSessionOptions": 10,
    "SetOptimizedModelFilePath": 11,
    "SetSessionGraphOptimizationLevel": 23,
    "SetIntraOpNumThreads": 24,
    "CreateTensorWithDataAsOrtValue": 49,
    "CreateCpuMemoryInfo": 69,
}
_LOG_ERRORS_ONLY = 3


class _Api:
    def __init__(self, path: Path) -> None:
        base = ctypes.CDLL(str(path)).OrtGetApiBase
        base.restype = POINTER(CFUNCTYPE(POINTER(c_void_p), c_uint32))
        self._table = base()[0](_API_VERSION)

    def call(self, name: str, *arguments: Any) -> None:
        if status := CFUNCTYPE(c_void_p)(self._table[_PLACES[name]])(*arguments):
            describe = CFUNCTYPE(c_char_p, c_void_p)(self._table[_PLACES["GetErrorMessage"]])
            raise RuntimeError(describe(status).decode())

    def make(self, name: str, *arguments: Any) -> c_void_p:
        self.call(name, *arguments, byref(made := c_void_p()))
        return made


def first_result_seconds(
    model: Path,
    feeds: Tensors,
    outputs: Sequence[str],
    threads: int,
    *,
    save_to: Path | None = None,
    is_optimized: bool = False,
) -> float:
    """A model that was saved after its optimization is not optimized again."""
    (folder,) = importlib.util.find_spec("onnxruntime").submodule_search_locations
    library = next(Path(folder, "capi").glob("libonnxruntime.so*"))
    types = [onnx.helper.np_dtype_to_tensor_dtype(x.dtype) for x in feeds.values()]

    began = time.perf_counter()
    api = _Api(library)
    environment = api.make("CreateEnv", _LOG_ERRORS_ONLY, b"benchmark")
    api.call("DisableTelemetryEvents", environment)
    options = api.make("CreateSessionOptions")
    api.call("SetIntraOpNumThreads", options, threads)
    if save_to:
        api.call("SetOptimizedModelFilePath", options, bytes(save_to))
    if is_optimized:
        api.call("SetSessionGraphOptimizationLevel", options, 0)
    session = api.make("CreateSession", environment, bytes(model), options)
    memory, tensors = api.make("CreateCpuMemoryInfo", 0, 0), []
    for x, kind in zip(feeds.values(), types, strict=True):
        data = c_void_p(x.ctypes.data), c_size_t(x.nbytes)
        shape = (c_int64 * x.ndim)(*x.shape), c_size_t(x.ndim)
        tensors.append(api.make("CreateTensorWithDataAsOrtValue", memory, *data, *shape, kind))
    given = _names(feeds), (c_void_p * len(feeds))(*tensors), c_size_t(len(feeds))
    wanted = _names(outputs), c_size_t(len(outputs)), (c_void_p * len(outputs))()
    api.call("Run", session, None, *given, *wanted)
    return time.perf_counter() - began


def _names(names: Any) -> Any:
    return (c_char_p * len(names))(*map(str.encode, names))
