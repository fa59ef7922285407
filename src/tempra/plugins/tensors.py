"""How tensors and their sizes are described to a class plugin."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from tempra.plugins.failures import PluginError
from tempra.program.plugin_call import Count
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Symbol
from tempra.symbolic.dtypes import DType, named


class DataType(IntEnum):
    FLOAT = 0
    HALF = 1
    INT8 = 2
    INT32 = 3
    BOOL = 4
    UINT8 = 5
    FP8 = 6
    BF16 = 7
    INT64 = 8
    INT4 = 9
    FP4 = 10
    E8M0 = 11

    @property
    def dtype(self) -> DType:
        return named(_ELEMENTS[self])

    @staticmethod
    def of(kind: Any) -> DataType:
        """The member for a NumPy type, or that member itself."""
        if isinstance(kind, int):
            return DataType(kind)
        if (name := np.dtype(kind).name) not in _ELEMENTS or kind is None:
            raise PluginError(
                f"a class plugin cannot take or give tensors of {kind}",
                hint="cast them in the model, or use a function plugin",
            )
        return DataType(_ELEMENTS.index(name))


_ELEMENTS = (
    *("float32", "float16", "int8", "int32", "bool", "uint8", "float8_e4m3fn", "bfloat16"),
    *("int64", "int4", "float4_e2m1fn", "float8_e8m0fnu"),
)


class TensorFormat(IntEnum):
    """Plugins are only ever offered LINEAR, which is row-major."""

    LINEAR = 0
    CHW2 = 1
    HWC8 = 2
    CHW4 = 3
    CHW16 = 4
    CHW32 = 5
    DHWC8 = 6
    CDHW32 = 7
    HWC = 8
    DLA_LINEAR = 9
    DLA_HWC4 = 10
    HWC16 = 11
    DHWC = 12


@dataclass(frozen=True)
class PluginTensorDesc:
    """At build time, a size that varies is -1. `device` is "cpu" or "cuda": where it lies."""

    dims: tuple[int, ...]
    type: DataType
    format: TensorFormat = TensorFormat.LINEAR
    scale: float = 1.0
    device: str = "cpu"


@dataclass(frozen=True)
class DynamicPluginTensorDesc:
    """A size that no profile limits has a `max` of -1."""

    desc: PluginTensorDesc
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    @staticmethod
    def exactly(desc: PluginTensorDesc) -> DynamicPluginTensorDesc:
        return DynamicPluginTensorDesc(desc, desc.dims, desc.dims, desc.dims)


class DimensionOperation(IntEnum):
    SUM = 0
    PROD = 1
    MAX = 2
    MIN = 3
    SUB = 4
    EQUAL = 5
    LESS = 6
    FLOOR_DIV = 7
    CEIL_DIV = 8


_OPERATIONS: Sequence[Callable[[Dim, Dim], Dim]] = (
    *(operator.add, operator.mul, dims.maximum, dims.minimum, operator.sub, dims.is_equal),
    *(lambda a, b: dims.is_at_most(a + 1, b), dims.floordiv, dims.ceildiv),
)


def _arithmetic(operation: DimensionOperation, is_reflected: bool = False) -> Any:
    def method(self: DimensionExpr, other: DimensionExpr | int) -> DimensionExpr:
        return ExprBuilder.operation(operation, *((other, self) if is_reflected else (self, other)))

    return method


@dataclass(frozen=True)
class DimensionExpr:
    """A size that may be known only at run time. It takes `+`, `-`, `*` and `//`."""

    _dim: Dim
    _is_size_tensor: bool = field(default=False, compare=False)

    def __repr__(self) -> str:
        return str(self._dim)

    def __bool__(self) -> bool:
        return bool(self._dim)

    def is_constant(self) -> bool:
        return isinstance(self._dim, int)

    def is_size_tensor(self) -> bool:
        """Whether `declare_size_tensor` gave it."""
        return self._is_size_tensor

    def get_constant_value(self) -> int:
        if not isinstance(self._dim, int):
            raise PluginError(f"the size {self} is not known until run time")
        return self._dim

    __add__ = __radd__ = _arithmetic(DimensionOperation.SUM)
    __mul__ = __rmul__ = _arithmetic(DimensionOperation.PROD)
    __sub__ = _arithmetic(DimensionOperation.SUB)
    __rsub__ = _arithmetic(DimensionOperation.SUB, is_reflected=True)
    __floordiv__ = _arithmetic(DimensionOperation.FLOOR_DIV)
    __rfloordiv__ = _arithmetic(DimensionOperation.FLOOR_DIV, is_reflected=True)


def dim_of(size: Any) -> Dim:
    return size._dim if isinstance(size, DimensionExpr) else operator.index(size)


class DimsExprs(list[Any]):
    """A shape: a copy of another, or so many sizes that are still to be set."""

    def __init__(self, sizes: int | Sequence[DimensionExpr | int] = 0) -> None:
        super().__init__([None] * sizes if isinstance(sizes, int) else sizes)


class ExprBuilder:
    """Sizes for a plugin's outputs. `input_types` are the types that the model gives it."""

    def __init__(
        self, input_types: list[DataType], new_symbol: Callable[[str, float, float, int], Symbol]
    ) -> None:
        self.input_types, self._new_symbol = input_types, new_symbol
        self._counts: list[Count] = []

    @staticmethod
    def constant(value: int) -> DimensionExpr:
        return DimensionExpr(operator.index(value))

    @staticmethod
    def operation(
        op: DimensionOperation, first: DimensionExpr | int, second: DimensionExpr | int
    ) -> DimensionExpr:
        op, a, b = DimensionOperation(op), dim_of(first), dim_of(second)
        if op in (DimensionOperation.FLOOR_DIV, DimensionOperation.CEIL_DIV) and dims.at_most(b, 0):
            raise ValueError(f"a size cannot be divided by {b}, which is not positive")
        return DimensionExpr(_OPERATIONS[op](a, b))

    def declare_size_tensor(
        self, output_index: int, opt: DimensionExpr | int, upper_bound: DimensionExpr | int
    ) -> DimensionExpr:
        """A size that `enqueue` writes to that output, a scalar of INT32 or INT64."""
        most, usual = dim_of(upper_bound), dims.typical(dim_of(opt))
        symbol = self._new_symbol("count", 0, dims.bounds(most)[1], usual)
        self._counts.append(Count(operator.index(output_index), symbol, most))
        return DimensionExpr(symbol.dim, _is_size_tensor=True)
