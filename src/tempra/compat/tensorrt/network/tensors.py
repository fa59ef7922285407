"""A network's tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from tempra.compat.tensorrt.foundation.enums import (
    DataType,
    LayerType,
    TensorFormat,
    TensorLocation,
)
from tempra.compat.tensorrt.foundation.formats import chosen_format
from tempra.compat.tensorrt.foundation.values import Dims, data_type

if TYPE_CHECKING:
    from tempra.compat.tensorrt.network.definition import INetworkDefinition
    from tempra.compat.tensorrt.network.layers.base import ILayer

LINEAR_ONLY = 1 << TensorFormat.LINEAR


class ITensor:
    """An input has a shape and a type of its own. Those of the others follow from their layers."""

    is_execution_tensor = True
    broadcast_across_batch = False

    def __init__(self, network: INetworkDefinition, name: str, layer: ILayer | None) -> None:
        self.name, self.allowed_formats, self.location = name, LINEAR_ONLY, TensorLocation.DEVICE
        self.dynamic_range: tuple[float, float] | None = None
        self._network, self._layer = network, layer
        self._sizes: list[int | str | None] = []  # An input's shape. A free size may have a name.
        self._dtype: Any = None  # The type at the engine's boundary, if the client chose one.
        self._parsed_dtype: np.dtype | None = None  # The type that a parsed model declares.

    def __repr__(self) -> str:
        return f"<ITensor {self.name!r}>"

    @property
    def _format(self) -> Any:
        """Its format as an input or an output, or None if it allows none that Tempra has."""
        if self.allowed_formats & LINEAR_ONLY:
            return TensorFormat.LINEAR
        return chosen_format(self.allowed_formats, len(self.shape))

    @property
    def is_network_input(self) -> bool:
        return self._layer is None

    @property
    def is_network_output(self) -> bool:
        return self in self._network._outputs

    @property
    def is_shape_tensor(self) -> bool:
        if self._layer is not None:
            return bool(self._layer._type == LayerType.SHAPE)
        could_be = self.dtype in (DataType.INT32, DataType.INT64) and len(self._sizes) <= 1
        return could_be and self._network._decides_shapes(self)

    @property
    def shape(self) -> Dims:
        if self._layer is None:
            return Dims.of(self._sizes)
        kind = self._network._type_of(self)
        return Dims.of(kind.shape if kind else ())

    @shape.setter
    def shape(self, shape: Iterable[int]) -> None:
        if self._layer is not None:
            self._network._ignore(f"the shape given to {self.name!r}", "it is not an input")
            return
        names = {axis: size for axis, size in enumerate(self._sizes) if isinstance(size, str)}
        self._sizes = [names.get(axis) if n < 0 else n for axis, n in enumerate(Dims(shape))]
        self._network._changed()

    @property
    def dtype(self) -> Any:
        if self._dtype is not None:
            return self._dtype
        kind = self._network._type_of(self)
        return data_type(kind.dtype) if kind else DataType.FLOAT

    @dtype.setter
    def dtype(self, dtype: int) -> None:
        self._dtype = DataType(dtype)
        if self._layer is None:
            self._network._changed()

    def get_dimension_name(self, index: int) -> str | None:
        size = self._sizes[index] if self._layer is None else None
        return size if isinstance(size, str) else None

    def set_dimension_name(self, index: int, name: str) -> None:
        """Free dimensions of one name are equal."""
        if self._layer is None and not isinstance(self._sizes[index], int):
            self._sizes[index] = name or None
            self._network._changed()

    def set_dynamic_range(self, min: float, max: float) -> bool:
        if is_valid := min <= max:
            self.dynamic_range = min, max
        return is_valid

    def reset_dynamic_range(self) -> None:
        self.dynamic_range = None
