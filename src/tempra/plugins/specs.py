"""Tensors that have only a type and a shape, and the launches of Triton kernels over them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tempra.plugins.ambient import Ambient
from tempra.plugins.failures import PluginError
from tempra.plugins.tensors import DimensionExpr, DimensionOperation, ExprBuilder, dim_of
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import DType, is_supported, named

Size: TypeAlias = int | DimensionExpr


class Spec:
    """A row-major tensor. A size that varies takes `+`, `-`, `*`, `//` and `cdiv`.

    In the outputs of a `function`, a size of None is one that depends on the data.
    """

    def __init__(self, shape: Iterable[Size | None], dtype: DTypeLike) -> None:
        self._pattern = tuple(None if size is None else dim_of(size) for size in shape)
        self.dtype: DType = named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
        if not is_supported(self.dtype):
            raise PluginError(f"a tensor cannot hold {self.dtype}")

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self._pattern)}"

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(None if dim is None else size_of(dim) for dim in self._pattern)

    @property
    def ndim(self) -> int:
        return len(self._pattern)

    @property
    def size(self) -> Size:
        return size_of(dims.product(map(dim_of, self.shape)))

    def like(self, dtype: DTypeLike | None = None) -> Spec:
        """Another tensor of this shape."""
        return Spec(self.shape, self.dtype if dtype is None else dtype)


def size_of(dim: Dim) -> Size:
    return dim if isinstance(dim, int) else DimensionExpr(dim)


def cdiv(size: Size, divisor: Size) -> Size:
    """The quotient, rounded up."""
    return size_of(dim_of(ExprBuilder.operation(DimensionOperation.CEIL_DIV, size, divisor)))


@dataclass(frozen=True)
class KernelLaunch:
    kernel: Any
    grid: tuple[Dim, Dim, Dim]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]


LAUNCHES = Ambient[list[KernelLaunch]]("`launch` works only while a `kernel` plugin is being built")


def launch(kernel: Any, grid: Size | tuple[Size, ...], /, *arguments: Any, **keywords: Any) -> None:
    """What `kernel[grid](*arguments, **keywords)` is in Triton, with a `Spec` for each tensor."""
    sides = [*map(dim_of, grid if isinstance(grid, (tuple, list)) else [grid])]
    if not 1 <= len(sides) <= 3:
        raise PluginError(f"a grid has one to three sizes, not {len(sides)}")
    x, y, z = [*sides, 1, 1][:3]
    LAUNCHES.get().append(KernelLaunch(kernel, (x, y, z), arguments, keywords))
