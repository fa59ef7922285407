"""tempra.h through ctypes, so that tests can set its answers beside Python's."""

import ctypes
import dataclasses
from ctypes import POINTER, byref, c_bool, c_char, c_char_p, c_int32, c_int64, c_void_p

import numpy as np
import onnx.helper

import tempra

STATUS_CODES = (None, "shape", "input", "file", "device", "plugin")


def _structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Error = _structure(status=c_int32, message=c_char * 1020)
_Options = _structure(device=c_char_p, target=c_char_p, threads=c_int32, plugins=c_void_p)
_View = _structure(data=c_void_p, type=c_int32, rank=c_int32, shape=POINTER(c_int64), bytes=c_int64)
_Port = _structure(
    name=c_char_p, type=c_int32, rank=c_int32, shape=c_void_p, text=c_char_p, is_state=c_bool
)
_Summary = _structure(
    **{
        field.name: kind
        for name, kind in {"str": c_char_p, "int": c_int64, "bool": c_bool}.items()
        for field in dataclasses.fields(tempra.Summary)
        if field.type == name
    }
)


class CError(Exception):
    def __init__(self, error):
        super().__init__(error.message.decode())
        self.code = STATUS_CODES[error.status]


class CEngine:
    def __init__(self, library, weights, name="case", device=None, target=None, threads=0):
        self.library, self.handle = ctypes.CDLL(str(library)), c_void_p()
        model = self.get(f"model_{name}", c_void_p)
        options = _Options(device and device.encode(), target and target.encode(), threads)
        self.call("open", c_void_p(model), bytes(weights), byref(options), byref(self.handle))

    def __del__(self):
        self.library.tempra_close(self.handle)

    def get(self, name, result, *arguments):
        function = self.library[f"tempra_{name}"]
        function.restype = result
        return function(*arguments)

    def call(self, name, *arguments):
        error = _Error()
        if status := self.get(name, c_int32, *arguments, byref(error)):
            assert status == error.status
            raise CError(error)

    @property
    def target(self):
        return self.get("target", c_char_p, self.handle).decode()

    def names(self, kind, with_state=True):
        count = self.get(f"{kind}_count", c_int32, self.handle)
        ports = (self.get(kind, POINTER(_Port), self.handle, n)[0] for n in range(count))
        return [port.name.decode() for port in ports if with_state or not port.is_state]

    def state(self, capacity=0):
        self.call("create_state", self.handle, c_int64(capacity), byref(handle := c_void_p()))
        return CState(self, handle)

    def index(self, kind, key):
        if isinstance(key, int):
            return key
        self.call(f"find_{kind}", self.handle, key.encode(), byref(index := c_int32()))
        return index.value

    def summary(self, profile=0):
        self.call("summarize", self.handle, profile, byref(summary := _Summary()))
        values = {name: getattr(summary, name) for name, _ in summary._fields_}
        return tempra.Summary(**values | {"engine_name": summary.engine_name.decode()})


class CState:
    def __init__(self, engine, handle):
        self.engine, self.handle = engine, handle

    def __del__(self):
        self.engine.library.tempra_destroy_state(self.handle)

    @property
    def length(self):
        return self.engine.get("state_length", c_int64, self.handle)

    def reset(self):
        self.engine.library.tempra_reset_state(self.handle)

    def truncate(self, length):
        self.engine.call("truncate_state", self.handle, c_int64(length))

    def copy(self):
        self.engine.call("copy_state", self.handle, byref(handle := c_void_p()))
        return CState(self.engine, handle)


class CContext:
    def __init__(self, engine):
        self.engine, self.handle, self._kept = engine, c_void_p(), {}
        engine.call("create_context", engine.handle, byref(self.handle))

    def __del__(self):
        self.engine.library.tempra_destroy_context(self.handle)

    def call(self, name, *arguments):
        self.engine.call(name, self.handle, *arguments)

    def set_input(self, key, array, address=None, shape=None):
        """`address` and `shape` stand in for the array's own."""
        self._kept["input", key] = array
        shape = array.shape if shape is None else shape
        self.call(
            "set_input",
            self.engine.index("input", key),
            onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
            c_void_p(array.ctypes.data if address is None else address),
            (c_int64 * len(shape))(*shape),
            len(shape),
        )

    def set_output(self, key, array, address=None):
        self._kept["output", key] = array
        address = array.ctypes.data if address is None else address
        index = self.engine.index("output", key)
        self.call("set_output", index, c_void_p(address), c_int64(array.nbytes))

    def view(self, key, function="get_output"):
        self.call(function, self.engine.index("output", key), byref(view := _View()))
        return view

    def inferred_shape(self, key):
        view = self.view(key, "infer_output")
        return tuple(view.shape[: view.rank])

    def output(self, key):
        """The output where it lies, in host memory."""
        view = self.view(key)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(view.type)
        memory = (c_char * view.bytes).from_address(view.data)
        return np.frombuffer(memory, dtype).reshape(view.shape[: view.rank])

    def run(self, feeds, state=None):
        self.call("set_state", state and state.handle)
        for name, array in feeds.items():
            self.set_input(name, array)
        self.call("run")
        return {name: self.output(name).copy() for name in self.engine.names("output", not state)}
