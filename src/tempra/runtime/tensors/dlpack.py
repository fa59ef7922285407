"""Stretches of memory as tensors, and DLPack, through which libraries exchange them."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tempra.errors import InputError
from tempra.runtime.devices import CPU, Device
from tempra.runtime.drivers.interface import DEFAULT_STREAM
from tempra.runtime.tensors.ordering import MemoryUse
from tempra.symbolic.dtypes import Array, DType, named

NO_ORDERING = -1  # as a stream: the caller has ordered the work already
_HOST, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13  # DLPack's device types
_CODES = {  # DLPack's code and number of bits, by the type's name
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}
_TYPES = {(*code, 1): name for name, code in _CODES.items()}
_REFUSALS = (AttributeError, AssertionError, BufferError, RuntimeError, TypeError, ValueError)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLPackExchangeAPI(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("others", ctypes.c_void_p * 5),
        ("current_work_stream", ctypes.PYFUNCTYPE(ctypes.c_int)),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class TensorView(NamedTuple):
    """A row-major tensor in some device's memory, which stays there as long as `owner` lives."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    device: Device
    owner: Any
    use: MemoryUse | None = None  # Only a `Tensor`'s memory has one.

    @staticmethod
    def of(array: Array) -> TensorView:
        return TensorView(array.ctypes.data, array.dtype, array.shape, CPU, array)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_read_only(self) -> bool:
        return isinstance(self.owner, np.ndarray) and not self.owner.flags.writeable

    @property
    def dlpack_device(self) -> tuple[int, int]:
        return (_HOST, 0) if self.device.kind == "cpu" else (_CUDA, self.device.ordinal)

    def array(self, strides: tuple[int, ...] | None = None) -> Array:
        """The same memory. Only that of the host may be read through it."""
        if 0 in self.shape:  # its address may be null
            return np.empty(self.shape, self.dtype)
        layout = {
            "data": (self.address, False),
            "shape": self.shape,
            "strides": strides and tuple(self.dtype.itemsize * stride for stride in strides),
            "typestr": f"V{self.dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=layout, view=self)).view(self.dtype)

    def capsule(self) -> Any:
        """NumPy makes and frees it, for integers of the same size. We set its type and device."""
        if self.dtype.name not in _CODES:
            raise BufferError(f"DLPack has no type for {self.dtype} values that take a byte each")
        capsule = self.array().view(f"u{self.dtype.itemsize}").__dlpack__()
        tensor = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
        tensor.code, tensor.bits = _CODES[self.dtype.name]
        tensor.data = self.address if self.nbytes else 0
        tensor.device_type, tensor.device_id = self.dlpack_device
        return capsule


def device_of(tensor: Any) -> Device:
    """Whatever does not say that it is on a GPU is taken to be on the host."""
    where = getattr(tensor, "__dlpack_device__", None)
    kind, ordinal = where() if where else (_HOST, 0)
    return Device("cuda", ordinal) if kind in (_CUDA, _MANAGED) else CPU


def stream_finder(kind: type, device: Device) -> Callable[[], int] | None:
    """A function that gives the current stream of a tensor type's library, if it offers one."""
    if (capsule := getattr(kind, "__dlpack_c_exchange_api__", None)) is None:
        return None
    table = _DLPackExchangeAPI.from_address(_pointer_in(capsule, b"dlpack_exchange_api"))
    if table.major != 1:
        return None
    stream = ctypes.c_size_t()
    find = functools.partial(table.current_work_stream, _CUDA, device.ordinal, ctypes.byref(stream))

    def current_stream() -> int:
        find()
        return stream.value or DEFAULT_STREAM

    return current_stream


def device_view(name: str, tensor: Any, stream: int) -> TensorView:
    """A GPU tensor's memory. Its producer makes `stream` wait until the contents are ready."""
    return _contiguous(name, *_imported(name, tensor, stream=stream or DEFAULT_STREAM))


def capsule_view(name: str, capsule: Any) -> TensorView:
    """The memory in a bare DLPack capsule, which the view keeps alive."""
    return _contiguous(name, *_opened(name, capsule))


def _contiguous(name: str, view: TensorView, strides: tuple[int, ...] | None) -> TensorView:
    if strides and not _is_row_major(view.shape, strides):
        raise InputError(f"{name} is not contiguous", hint="pass a contiguous copy of it")
    return view


def host_array(name: str, tensor: Any) -> Array:
    """Like `np.from_dlpack`, which knows none of the narrow floats."""
    try:
        return np.from_dlpack(tensor)
    except _REFUSALS:
        view, strides = _imported(name, tensor)
    if view.device != CPU:
        raise InputError(f"{name} is not in host memory")
    return view.array(strides)


def _imported(name: str, tensor: Any, **options: int) -> tuple[TensorView, tuple[int, ...] | None]:
    try:
        capsule = tensor.__dlpack__(**options)
    except _REFUSALS as error:
        raise InputError(f"{name} cannot be used as a tensor: {error}") from error
    return _opened(name, capsule)


def _opened(name: str, capsule: Any) -> tuple[TensorView, tuple[int, ...] | None]:
    """The capsule is not consumed, so its producer frees the tensor when it is collected."""
    try:
        found = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
    except ValueError as error:
        raise InputError(f"{name} is not a DLPack capsule, or has been used already") from error
    if found.device_type not in (_HOST, _CUDA, _PINNED, _MANAGED):
        raise InputError(f"{name} is neither on the host nor on an NVIDIA GPU")
    if (name_of_type := _TYPES.get((found.code, found.bits, found.lanes))) is None:
        raise InputError(f"{name} has an element type that Tempra does not support")
    device = CPU if found.device_type in (_HOST, _PINNED) else Device("cuda", found.device_id)
    shape = tuple(found.shape[: found.rank])
    strides = tuple(found.strides[: found.rank]) if found.strides else None
    return TensorView(
        found.data + found.byte_offset, named(name_of_type), shape, device, capsule
    ), strides


def _is_row_major(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True
