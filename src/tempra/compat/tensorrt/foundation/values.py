"""TensorRT's small value types: shapes, element types, weights and host memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from tempra.api import Tensor
from tempra.compat.tensorrt.foundation.enums import DataType
from tempra.compat.tensorrt.foundation.reporting import Scoped

BOOL, F32, I32, I64 = map(np.dtype, (np.bool_, np.float32, np.int32, np.int64))

_BY_DTYPE = {member.dtype: member for member in DataType}


class Dims(list[int]):
    """A list that prints and compares as a tuple, since clients treat a shape as either."""

    MAX_DIMS = 8

    def __init__(self, *shape: Any) -> None:
        sizes = shape[0] if len(shape) == 1 and np.iterable(shape[0]) else shape
        super().__init__(map(operator.index, sizes))

    @staticmethod
    def of(shape: Iterable[object]) -> Dims:
        """A symbolic shape in TensorRT's form, with -1 for each size that is not a number."""
        return Dims(size if isinstance(size, int) else -1 for size in shape)

    def __repr__(self) -> str:
        return repr(tuple(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (list, tuple)) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]


class DimsHW(Dims):
    h = property(lambda self: self[0], lambda self, size: self.__setitem__(0, size))
    w = property(lambda self: self[1], lambda self, size: self.__setitem__(1, size))


def volume(iterable: Iterable[int]) -> int:
    return math.prod(iterable)


def nptype(trt_type: int) -> type:
    """As in TensorRT, a type that NumPy itself lacks is a `TypeError`, which clients catch."""
    kind: type = DataType(trt_type).dtype.type
    if kind.__module__ != "numpy":
        raise TypeError(f"NumPy has no type for {DataType(trt_type)}")
    return kind


def data_type(dtype: np.dtype) -> Any:
    """TensorRT's name for a type, or for the nearest if it has none."""
    nearest = DataType.INT64 if dtype.kind in "iu" else DataType.FLOAT
    return _BY_DTYPE.get(dtype, nearest)


def has_data_type(dtype: np.dtype) -> bool:
    return dtype in _BY_DTYPE


class Weights:
    """Made as `Weights(array)` or `Weights(type, ptr, count)`. With only a type, they are empty.

    As in TensorRT, nothing is copied until the weights are used.
    """

    def __init__(self, a: Any = None, ptr: int = 0, count: int = 0, *, type: Any = None) -> None:
        self._address, self._array = int(ptr), None
        if isinstance(given := a if type is None else type, int | None):
            self.dtype, self.size = DataType(given or 0), count
        else:
            self._array = np.asarray(given)
            self.dtype, self.size = data_type(self._array.dtype), self._array.size

    @staticmethod
    def of(given: Any) -> Weights:
        return given if isinstance(given, Weights) else Weights(given)

    def __len__(self) -> int:
        return self.size

    @property
    def nbytes(self) -> int:
        return math.ceil(self.size * self.dtype.itemsize)

    def numpy(self, device: str = "cpu") -> np.ndarray:
        """The elements as a flat array. `device` is the one that the address belongs to."""
        if self._array is not None:
            return self._array.astype(self.dtype.dtype, copy=False).ravel()
        if self.dtype.itemsize >= 1:
            return Tensor(self.size, self.dtype.dtype, device, address=self._address).numpy()
        # Four-bit elements are packed two to a byte, with the first in the low bits.
        packed = Tensor(self.nbytes, "uint8", device, address=self._address).numpy()
        nibbles = np.stack([packed & 0xF, packed >> 4], -1).ravel()
        return nibbles[: self.size].view(self.dtype.dtype)


class IHostMemory(Scoped, bytes):
    dtype = DataType.UINT8

    def __repr__(self) -> str:
        return f"<IHostMemory of {len(self):,} bytes>"

    __str__ = __repr__

    @property
    def nbytes(self) -> int:
        return len(self)
