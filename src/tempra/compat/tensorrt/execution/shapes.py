"""The input shapes that a context has been given so far, and all that follows from them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import tempra
from tempra.api.bindings import Binding, Bindings
from tempra.compat.tensorrt.foundation.values import Dims
from tempra.errors import InputError, ShapeError
from tempra.tools.facades.sizes import (
    Dim,
    context_bytes_at,
    element_name,
    evaluated,
    most_elements,
    output_shape,
)

if TYPE_CHECKING:
    from tempra.compat.tensorrt.execution.engine import ICudaEngine

Shape = tuple[int, ...]
Addresses = Mapping[str, int]


class InputShapes:
    def __init__(self, engine: ICudaEngine, profile: int) -> None:
        self._owner, self._engine = engine, engine._engine
        self._inputs, self.profile = engine._inputs, profile
        self._ranges = {
            x.name: engine.get_tensor_profile_shape(x.name, profile) for x in self._inputs
        }
        self._shapes = {x.name: tuple(Dims.of(x.shape)) for x in self._inputs}
        self._outputs: Bindings | None = None
        self.shape_inputs = [name for name in self._shapes if engine.is_shape_inference_io(name)]

    def set(self, name: str, shape: Shape) -> bool:
        """Check and keep an input's shape, and say whether it changed."""
        if self._shapes.get(name) == shape and -1 not in shape:
            return False
        low, _, high = self._ranges[self._inputs[name].name]
        spans = zip(low, shape, high, strict=False)
        if len(shape) != len(low) or any(n < a or 0 <= b < n for a, n, b in spans):
            raise ShapeError(
                f"input {name!r} cannot have the shape {shape}: "
                f"profile {self.profile} allows {low} to {high}"
            )
        self._shapes[name], self._outputs = shape, None
        return True

    def unset(self) -> list[str]:
        return [name for name, shape in self._shapes.items() if -1 in shape]

    def shapes(self) -> list[Shape]:
        if unset := self.unset():
            raise InputError(f"input {unset[0]!r} has no shape yet", hint="call set_input_shape")
        return list(self._shapes.values())

    def outputs(self) -> Bindings:
        """The outputs as they lie in memory."""
        if self._outputs is None:
            shapes = {name: self._owner._stored(name, x) for name, x in self._shapes.items()}
            self._outputs = self._engine.outputs_for(shapes)
        return self._outputs

    def shape_of(self, tensor: Binding, addresses: Addresses) -> Dims:
        if tensor.name in self._shapes:
            return Dims(self._shapes[tensor.name])
        return self._owner._logical(tensor.name, self._output_dims(tensor, addresses))

    def most_bytes(self, tensor: Binding, addresses: Addresses) -> int:
        """-1 if there is no bound."""
        most = most_elements(self._output_dims(tensor, addresses))
        return -1 if self.unset() or most is None else most * tensor.dtype.itemsize

    def context_bytes(self) -> int:
        self.shapes()  # This raises while one is unset.
        return context_bytes_at(self._engine, self._known({})) or 0

    def evaluated(self, shape: Iterable[Dim], addresses: Addresses) -> list[Dim]:
        return evaluated(shape, self._known(addresses))

    def _output_dims(self, tensor: Binding, addresses: Addresses) -> list[Dim]:
        if not self.unset():
            self.outputs()  # This raises if the shapes do not fit each other.
        return output_shape(self._engine, tensor.name, self._known(addresses))

    def _known(self, addresses: Addresses) -> dict[str, int]:
        """The free dimensions, and the elements of the inputs whose values decide shapes."""
        known = self._owner._fixed_values([self.profile])
        for x in self._inputs:
            pairs = zip(x.shape, shape := self._shapes[x.name], strict=True)
            known |= {name: size for name, size in pairs if isinstance(name, str) and size >= 0}
            if x.name in self.shape_inputs and addresses.get(x.name):
                values = tempra.Tensor(shape, x.dtype, address=addresses[x.name]).numpy()
                known |= {element_name(x.name, n): int(v) for n, v in enumerate(values.flat)}
        return known
