"""`OrtValue`, and the descriptions of where one lies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx

from tempra.api import Tensor, copy
from tempra.compat.onnxruntime import errors
from tempra.compat.onnxruntime.enums import OrtAllocatorType, OrtDeviceVendorId, OrtMemType
from tempra.errors import Error


def type_name(element_type: int) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(element_type).lower()})"


def numpy_type(element_type: Any) -> np.dtype:
    """From NumPy's own type, or from ONNX's number for one."""
    is_number = isinstance(element_type, int)
    return np.dtype(
        onnx.helper.tensor_dtype_to_np_dtype(element_type) if is_number else element_type
    )


def onnx_type(dtype: np.dtype) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)


@contextmanager
def as_runtime_error(prefix: str = "") -> Iterator[None]:
    """ONNX Runtime's values and bindings raise RuntimeError, and not its own types."""
    try:
        yield
    except Error as error:
        raise RuntimeError(prefix + Error.__str__(error)) from error


@dataclass(frozen=True)
class OrtDevice:
    _name: str  # as Tempra calls it

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        if ort_device_name not in ("cpu", "cuda", "gpu"):
            raise errors.InvalidArgument(f"Unsupported device type: {ort_device_name}")
        return OrtDevice("cpu" if ort_device_name == "cpu" else f"cuda:{device_id}")

    def device_id(self) -> int:
        return int(self._name.partition(":")[2] or 0)

    def device_type(self) -> int:
        return int(self._name != "cpu")

    def device_vendor_id(self) -> int:
        return int(OrtDeviceVendorId.NONE if self._name == "cpu" else OrtDeviceVendorId.NVIDIA)


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType

    @staticmethod
    def of(device: str) -> OrtMemoryInfo:
        name, number = "Cpu" if device == "cpu" else "Cuda", OrtDevice(device).device_id()
        return OrtMemoryInfo(
            name, OrtAllocatorType.ORT_DEVICE_ALLOCATOR, number, OrtMemType.DEFAULT
        )


class OrtValue:
    """A tensor on the host or on a GPU."""

    def __init__(self, data: np.ndarray | Tensor | None) -> None:
        """None stands for a bound output that has not been computed yet."""
        is_on_host = isinstance(data, Tensor) and data.device == "cpu"
        self._data: Any = np.asarray(data) if is_on_host else data

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: np.ndarray,
        /,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Self:
        """On the host it shares the array's memory."""
        if not isinstance(numpy_obj, np.ndarray) or numpy_obj.dtype.kind in "OSU":
            raise RuntimeError("an OrtValue can be made only from a NumPy array of numbers")
        array = np.asarray(numpy_obj, order="C")
        return cls(moved(array, OrtDevice.make(device_type, device_id)._name))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: np.ndarray, /, onnx_element_type: int
    ) -> Self:
        """The array's bits as another type of the same size."""
        if (dtype := numpy_type(onnx_element_type)).itemsize != data.itemsize:
            raise RuntimeError(f"the elements of {data.dtype} and {dtype} differ in size")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> Self:
        if memory_info:
            device_type = "cuda" if memory_info.name == "Cuda" else "cpu"
            device_id = memory_info.device_id
        device = OrtDevice.make(device_type, device_id)._name
        with as_runtime_error():
            return cls(Tensor(shape, numpy_type(element_type), device))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        with as_runtime_error():
            return cls(Tensor.from_dlpack(data))

    def has_value(self) -> bool:
        return self._data is not None

    def is_tensor(self) -> bool:
        return self.has_value()

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def shape(self) -> list[int]:
        return list(self._data.shape)

    def element_type(self) -> int:
        return onnx_type(self._data.dtype)

    def data_type(self) -> str:
        return type_name(self.element_type())

    def tensor_size_in_bytes(self) -> int:
        return self._data.nbytes

    def device_name(self) -> str:
        return self._data.device.partition(":")[0]

    def data_ptr(self) -> int:
        return address_of(self._data)

    def numpy(self) -> np.ndarray:
        """On the host, the same memory. From a GPU, a copy."""
        return on_host(self._data)

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        source = data._data if isinstance(data, OrtValue) else data
        if not isinstance(source, (np.ndarray, Tensor)):
            raise TypeError("data must be a numpy.ndarray or an OrtValue.")
        is_alike = (source.dtype, source.nbytes) == (self._data.dtype, self._data.nbytes)
        if is_alike and isinstance(source, np.ndarray):
            source = source.reshape(self._data.shape)
        with as_runtime_error():
            copy(self._data, source)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._exporter().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._exporter().__dlpack_device__()

    def _exporter(self) -> Tensor:
        """NumPy cannot export bfloat16 or the 8-bit floats."""
        return self._data if isinstance(self._data, Tensor) else Tensor.from_dlpack(self._data)


class SparseTensor:
    """Only a name, which programs use in their annotations."""

    def __init__(self, *_: Any) -> None:
        raise errors.NotImplemented("Tempra has no sparse tensors", hint="use a dense one")


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: Any = None) -> None:
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def address_of(data: np.ndarray | Tensor) -> int:
    return data.address if isinstance(data, Tensor) else data.ctypes.data


def on_host(data: np.ndarray | Tensor) -> np.ndarray:
    return data.numpy() if isinstance(data, Tensor) else data


def moved(data: np.ndarray | Tensor, device: str) -> np.ndarray | Tensor:
    """The tensor itself if it is on that device, or else a copy there."""
    if data.device == device:
        return data
    if device == "cpu":
        return on_host(data)
    with as_runtime_error():
        copy(there := Tensor(data.shape, data.dtype, device), data)
    return there
