"""Fields: the named and typed arrays that a class plugin is made from, and saved as."""

from __future__ import annotations

from collections.abc import Iterable, MutableSequence
from enum import IntEnum
from typing import Any

import numpy as np

from tempra.errors import InputError
from tempra.symbolic.dtypes import Array, DType, is_added, kind_of, limits, named

MOST_DIMS = 8


class PluginFieldType(IntEnum):
    FLOAT16 = 0
    FLOAT32 = 1
    FLOAT64 = 2
    INT8 = 3
    INT16 = 4
    INT32 = 5
    CHAR = 6
    DIMS = 7
    UNKNOWN = 8
    BF16 = 9
    INT64 = 10
    FP8 = 11
    INT4 = 12
    FP4 = 13

    @property
    def dtype(self) -> DType:
        """Of the array that a field of this type reads back as."""
        return named(_ELEMENTS.get(self.name, self.name.lower()))

    @staticmethod
    def of(dtype: DType) -> PluginFieldType:
        if dtype.kind in "SU":
            return PluginFieldType.CHAR
        kinds = (x for x in PluginFieldType if x is not PluginFieldType.CHAR)
        names = {_ELEMENTS.get(x.name, x.name.lower()): x for x in kinds}
        return names.get(dtype.name, PluginFieldType.UNKNOWN)


_ELEMENTS = {"CHAR": "int8", "DIMS": "int64", "UNKNOWN": "uint8", "BF16": "bfloat16"}
_ELEMENTS |= {"FP8": "float8_e4m3fn", "FP4": "float4_e2m1fn"}


class PluginField:
    """A name and a flat array, which is a copy of `data` in the elements of `type`.

    With no type, that of the data is taken. Text is CHAR, in UTF-8, and `data.tobytes()` gives it
    back. Bytes are taken as the elements' own memory. DIMS has a row for each shape, and 4-bit
    types take a byte for each element. `size` counts elements, or shapes.
    """

    def __init__(
        self, name: str = "", data: Any = None, type: PluginFieldType = PluginFieldType.UNKNOWN
    ) -> None:
        self.name, self.type = name, PluginFieldType(type)
        self.data = data

    def __repr__(self) -> str:
        return f"PluginField({self.name!r}, {self.data!r}, {self.type.name})"

    @property
    def data(self) -> Array:
        return self._data

    @data.setter
    def data(self, given: Any) -> None:
        try:
            self.type, self._data = _typed(given, self.type)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"field {self.name!r} cannot hold that as {self.type.name}: {error}"
            ) from error

    @property
    def size(self) -> int:
        return len(self._data)

    def stored(self) -> tuple[str, int, tuple[int, ...], bytes]:
        return self.name, int(self.type), self.data.shape, self.data.tobytes()

    @staticmethod
    def restored(name: str, code: int, shape: tuple[int, ...], data: bytes) -> PluginField:
        kind = PluginFieldType(code)
        return PluginField(name, np.frombuffer(data, kind.dtype).reshape(shape), kind)


class PluginFieldCollection(MutableSequence[PluginField]):
    def __init__(self, fields: Iterable[PluginField] = ()) -> None:
        self._fields = [*map(_checked, fields)]

    def __repr__(self) -> str:
        return f"PluginFieldCollection({self._fields})"

    def __len__(self) -> int:
        return len(self._fields)

    def __getitem__(self, index: Any) -> Any:
        found = self._fields[index]
        return PluginFieldCollection(found) if isinstance(index, slice) else found

    def __setitem__(self, index: Any, new: Any) -> None:
        self._fields[index] = [*map(_checked, new)] if isinstance(index, slice) else _checked(new)

    def __delitem__(self, index: Any) -> None:
        del self._fields[index]

    def insert(self, index: int, value: PluginField) -> None:
        self._fields.insert(index, _checked(value))


def _checked(field: Any) -> PluginField:
    if not isinstance(field, PluginField):
        raise InputError(f"a collection holds only PluginField, not {type(field).__name__}")
    return field


def _typed(given: Any, kind: PluginFieldType) -> tuple[PluginFieldType, Array]:
    is_open = kind is PluginFieldType.UNKNOWN
    if given is None:
        return kind, np.empty(0, kind.dtype)
    if isinstance(given, str):
        if not is_open and kind is not PluginFieldType.CHAR:
            raise ValueError("it is text")
        given, kind, is_open = given.encode(), PluginFieldType.CHAR, False
    is_raw = isinstance(given, (bytes, bytearray))
    array = np.frombuffer(given, kind.dtype) if is_raw else np.asarray(given)
    if array.dtype.hasobject:
        raise ValueError("it is not an array of numbers")
    kind = PluginFieldType.of(array.dtype) if is_open else kind
    if kind in (PluginFieldType.CHAR, PluginFieldType.UNKNOWN):
        array = np.char.encode(array) if array.dtype.kind == "U" else array
        return kind, np.frombuffer(array.tobytes(), kind.dtype).copy()
    if array.size and array.dtype != kind.dtype and kind_of(kind.dtype) == "i":
        low, high = limits(kind.dtype)
        wide = array.astype(np.float64) if is_added(array.dtype) else array
        if not ((wide >= low) & (wide <= high) & (wide % 1 == 0)).all():
            raise ValueError(f"not all are whole numbers from {low} to {high}")
    array = array.astype(kind.dtype)
    if kind is not PluginFieldType.DIMS or array.shape == (0,):
        return kind, array.ravel()
    if array.ndim > 2 or np.atleast_2d(array).shape[1] > MOST_DIMS:
        raise ValueError(f"it is not a shape of up to {MOST_DIMS} sizes, or a list of such")
    return kind, np.atleast_2d(array)
