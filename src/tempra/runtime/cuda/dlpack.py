"""Device tensors in and out, through DLPack."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from tempra.errors import InputError
from tempra.graph.dtypes import SUPPORTED, Array, DType
from tempra.runtime.cuda.gpu import Gpu, call
from tempra.runtime.cuda.memory import Allocation, copy

_CUDA, _MANAGED = 2, 13  # DLPack's device types
_TYPES = {({"i": 0, "u": 1, "f": 2, "b": 6}[t.kind], 8 * t.itemsize, 1): t for t in SUPPORTED}
NO_ORDERING = -1  # as a stream: the caller has ordered the work already


class _Tensor(ctypes.Structure):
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


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DeviceView(NamedTuple):
    """A row-major tensor in a GPU's memory, which stays there as long as `owner` lives."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    owner: object


class DeviceTensor:
    """A result on a GPU. `torch.from_dlpack` and the like take it without a copy."""

    def __init__(self, gpu: Gpu, shape: tuple[int, ...], dtype: DType) -> None:
        self.dtype, self.shape, self._gpu = dtype, shape, gpu
        memory = Allocation(gpu, math.prod(shape) * dtype.itemsize)
        self._view = DeviceView(memory.address, dtype, shape, memory)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on cuda:{self._gpu.ordinal}>"

    def numpy(self) -> Array:
        """A copy in host memory."""
        array = np.empty(self.shape, self.dtype)
        with self._gpu:
            copy(array.ctypes.data, self._view.address, array.nbytes, 0)
            call(cu.cuStreamSynchronize, 0)
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._gpu.ordinal

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        """NumPy makes the capsule, and so frees it safely, for an array that it never reads."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(
                "this tensor is exported only in place; numpy() copies it to the host"
            )
        layout = {
            "data": (self._view.address, False),
            "shape": self.shape,
            "typestr": self.dtype.str,
        }
        capsule = np.asarray(SimpleNamespace(__array_interface__=layout, owner=self)).__dlpack__()
        tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule


def is_on_device(tensor: Any) -> bool:
    where = getattr(tensor, "__dlpack_device__", None)
    return where is not None and where()[0] in (_CUDA, _MANAGED)


def device_view(name: str, tensor: Any, gpu: Gpu, stream: int) -> DeviceView:
    """The tensor's memory. Its producer makes `stream` wait until the contents are ready."""
    if type(tensor) is DeviceTensor and tensor._gpu is gpu:
        return tensor._view
    try:
        capsule = tensor.__dlpack__(stream=stream or 1)  # DLPack calls the default stream 1
    except (
        AttributeError,
        AssertionError,
        BufferError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(f"{name!r} cannot be used as a tensor on the GPU: {error}") from error
    found = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    if found.device_type not in (_CUDA, _MANAGED) or found.device_id != gpu.ordinal:
        raise InputError(f"{name!r} is not on the engine's device, cuda:{gpu.ordinal}")
    if (dtype := _TYPES.get((found.code, found.bits, found.lanes))) is None:
        raise InputError(f"{name!r} has an element type that Tempra does not support")
    shape = tuple(found.shape[: found.rank])
    if found.strides and not _is_row_major(shape, found.strides[: found.rank]):
        raise InputError(f"{name!r} is not contiguous", hint="pass a contiguous copy of it")
    return DeviceView(found.data + found.byte_offset, dtype, shape, capsule)


def glance(tensor: Any) -> tuple[int, Hashable]:
    """The address of one of our tensors or PyTorch's, and a key for all else that matters of it.

    A DLPack export takes longer than a launch, so it is made only once for each key. Any other
    kind of tensor raises AttributeError.
    """
    if type(tensor) is DeviceTensor:
        return tensor._view.address, (tensor.shape, tensor.dtype, tensor._gpu)
    return tensor.data_ptr(), (
        tensor.shape,
        tensor.dtype,
        tensor.get_device(),
        tensor.is_contiguous(),
    )


def _is_row_major(shape: tuple[int, ...], strides: list[int]) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True
