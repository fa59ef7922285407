"""How the functions of `tensorrt.plugin` see tensors: described at build time, and then real."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tempra.compat.tensorrt.foundation.enums import DataType, TensorFormat
from tempra.compat.tensorrt.foundation.values import Dims
from tempra.plugins import DimensionExpr, DimensionOperation, PluginTensorDesc
from tempra.plugins.ambient import Ambient
from tempra.plugins.tensors import ExprBuilder, dim_of

Size = DimensionExpr | int

# Makes the expression for a size tensor, from its optimum and its bound.
DECLARE = Ambient[Callable[[Size, Size], Size]]("size_tensor works only in a registered function")


class ShapeExprs(list[Any]):
    def __init__(self, sizes: int | Iterable[Size]) -> None:
        super().__init__([0] * sizes if isinstance(sizes, int) else sizes)

    def numel(self) -> Any:
        return math.prod(self)


class TensorDesc:
    format = TensorFormat.LINEAR
    is_size_tensor = False

    def __init__(self, shape_expr: Iterable[Size], dtype: int) -> None:
        self.shape_expr, self.dtype = ShapeExprs(shape_expr), DataType(dtype)
        self._aliased_to: TensorDesc | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape_expr)

    @property
    def shape(self) -> Dims:
        return Dims.of(map(dim_of, self.shape_expr))

    def numel(self) -> Any:
        return self.shape_expr.numel()

    def like(self) -> TensorDesc:
        return TensorDesc(self.shape_expr, self.dtype)

    def aliased(self) -> TensorDesc:
        alias = self.like()
        alias._aliased_to = self
        return alias

    def get_aliased(self) -> TensorDesc | None:
        return self._aliased_to


class SizeTensorDesc(TensorDesc):
    is_size_tensor = True
    _serials = itertools.count()

    def __init__(self, opt: Size, upper_bound: Size) -> None:
        super().__init__((), DataType.INT32)
        self.opt, self.upper_bound, self._size = opt, upper_bound, DECLARE.get()(opt, upper_bound)
        self._serial = next(self._serials)

    def expr(self) -> Size:
        return self._size


def cdiv(first: Size, second: Size) -> DimensionExpr:
    return ExprBuilder.operation(DimensionOperation.CEIL_DIV, first, second)


class Tensor:
    """PyTorch and CuPy take one on a GPU without a copy, and NumPy one on the CPU."""

    format = TensorFormat.LINEAR

    def __init__(self, desc: PluginTensorDesc, data_ptr: int, stream: int) -> None:
        self.shape, self.dtype, self.data_ptr = Dims(desc.dims), DataType(desc.type), data_ptr
        self.ndim, self._is_on_host = len(self.shape), desc.device == "cpu"
        self.strides: Sequence[int] = [math.prod(self.shape[n + 1 :]) for n in range(self.ndim)]
        self._stream = stream

    def numel(self) -> int:
        return math.prod(self.shape)

    def _interface(self, on_host: bool) -> dict[str, Any]:
        if on_host != self._is_on_host:
            raise AttributeError("the tensor is on the other device")
        layout = {"shape": tuple(self.shape), "typestr": self.dtype.dtype.str, "version": 3}
        return layout | {"data": (self.data_ptr, False), "stream": self._stream or None}

    __array_interface__ = property(lambda self: self._interface(on_host=True))
    __cuda_array_interface__ = property(lambda self: self._interface(on_host=False))
