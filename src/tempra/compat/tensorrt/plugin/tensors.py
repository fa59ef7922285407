"""How the functions of `tensorrt.plugin` see tensors: described at build time, and then real."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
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

    @classmethod
    def from_tuple(cls, shape_exprs: Iterable[Size]) -> ShapeExprs:
        return cls(shape_exprs)

    def numel(self) -> Any:
        return math.prod(self)


class PluginShape(Dims):
    """`tensorrt.plugin.Shape`."""

    @property
    def is_dynamic(self) -> bool:
        return -1 in self

    def numel(self) -> int:
        if self.is_dynamic:
            raise ValueError(f"the shape {self} has a size that is not known yet")
        return math.prod(self)


class TensorDesc:
    format = TensorFormat.LINEAR
    scale = 1.0
    is_size_tensor = False
    has_shape = has_shape_expr = True
    is_dynamic = property(lambda self: self.shape.is_dynamic)
    is_aliased = property(lambda self: self._aliased_to is not None)

    def __init__(self, shape_expr: Iterable[Size], dtype: int) -> None:
        self.shape_expr, self.dtype = ShapeExprs(shape_expr), DataType(dtype)
        self._aliased_to: TensorDesc | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape_expr)

    @property
    def shape(self) -> PluginShape:
        return PluginShape(Dims.of(map(dim_of, self.shape_expr)))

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


cdiv, maximum, minimum = (
    functools.partial(ExprBuilder.operation, operation)
    for operation in (DimensionOperation.CEIL_DIV, DimensionOperation.MAX, DimensionOperation.MIN)
)


@dataclass
class KernelLaunchParams:
    """An `@aot_impl` gives one. Tempra calls the `@impl` instead, so none is read."""

    grid_x: Size = 1
    grid_y: Size = 1
    grid_z: Size = 1
    block_x: Size = 1
    block_y: Size = 1
    block_z: Size = 1
    shared_mem: Size = 0


class PluginTensor:
    """`tensorrt.plugin.Tensor`. PyTorch, CuPy and NumPy take one without a copy."""

    format = TensorFormat.LINEAR
    scale = 1.0

    def __init__(self, desc: PluginTensorDesc, data_ptr: int, stream: int) -> None:
        self.shape, self.dtype = PluginShape(desc.dims), DataType(desc.type)
        self.data_ptr, self.ndim = data_ptr, len(self.shape)
        self.strides: Sequence[int] = [math.prod(self.shape[n + 1 :]) for n in range(self.ndim)]
        self._desc, self._stream, self._is_on_host = desc, stream, desc.device == "cpu"

    def numel(self) -> int:
        return self.shape.numel()

    def aliased(self, shape: Iterable[int] | None = None) -> PluginTensor:
        """The start of the same memory, in another shape."""
        dims = tuple(Dims(self.shape if shape is None else shape))
        if math.prod(dims) > self.numel():
            raise ValueError(f"a tensor of {dims} does not fit in one of {self.shape}")
        return PluginTensor(replace(self._desc, dims=dims), self.data_ptr, self._stream)

    def _interface(self, on_host: bool) -> dict[str, Any]:
        if on_host != self._is_on_host:
            raise AttributeError("the tensor is on the other device")
        layout = {"shape": tuple(self.shape), "typestr": self.dtype.dtype.str, "version": 3}
        return layout | {"data": (self.data_ptr, False), "stream": self._stream or None}

    __array_interface__ = property(lambda self: self._interface(on_host=True))
    __cuda_array_interface__ = property(lambda self: self._interface(on_host=False))
