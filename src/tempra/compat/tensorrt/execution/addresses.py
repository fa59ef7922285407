"""The addresses that a client has given a context, as the tensors that a run takes."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

import tempra
from tempra.compat.tensorrt.execution.allocators import IOutputAllocator
from tempra.compat.tensorrt.execution.shapes import InputShapes
from tempra.errors import InputError
from tempra.tools.facades.machine import ALIGNMENT

if TYPE_CHECKING:
    from tempra.compat.tensorrt.execution.engine import ICudaEngine

Copies = list[tuple[tempra.Tensor, tempra.Tensor]]  # Pairs of a target and a source.


class TensorAddresses:
    def __init__(self, engine: ICudaEngine) -> None:
        self._engine, self._device = engine, engine._engine.device
        self.given: dict[str, int] = {}
        self.allocators: dict[str, IOutputAllocator] = {}
        # Each tensor's staging memory, with the newest last. A captured graph may use any of them.
        self._staging: dict[str, list[tempra.Tensor]] = {}
        self._tensor = functools.lru_cache(1024)(_tensor_at)  # The driver is slow to check one.

    def feeds(self, shapes: InputShapes) -> tuple[dict[str, Any], Copies]:
        """The inputs, and the copies that bring shape inputs from the host before each run."""
        feeds, uploads = {}, []
        for x, shape in zip(self._engine._inputs, shapes.shapes(), strict=True):
            device = "cpu" if x.name in shapes.shape_inputs else self._device
            given = self._at(x.name, self._engine._stored(x.name, shape), x.dtype, device)
            feeds[x.name] = given if device == self._device else self._staged(x.name, given)
            uploads += [(feeds[x.name], given)] * (device != self._device)
        return feeds, uploads

    def outputs(self, shapes: InputShapes) -> tuple[dict[str, Any], Copies]:
        """The outputs, and the copies to make after each run.

        Each output is a tensor, or None if `place` must find its memory once its shape is known.
        """
        outputs: dict[str, Any] = {}
        write_backs, inputs = [], {self.given.get(x.name) for x in self._engine._inputs}
        for x in shapes.outputs():
            is_hidden = x.name in self._engine._metadata.hidden
            if is_hidden or x.name in self.allocators or x.nbytes is None:
                outputs[x.name] = None
                continue
            outputs[x.name] = given = self._at(x.name, x.shape, x.dtype, self._device)
            if x.nbytes and given.address in inputs:
                # A cache or a plugin's tensor is updated in place, but kernels may still be
                # reading the input. So the result is copied over it once the run is done.
                outputs[x.name] = self._staged(x.name, given)
                write_backs.append((given, outputs[x.name]))
        return outputs, write_backs

    def place(self, name: str, shape: Any, dtype: np.dtype, stream: int) -> tempra.Tensor:
        if name in self._engine._metadata.hidden:
            return tempra.Tensor(shape, dtype, self._device)
        if (allocator := self.allocators.get(name)) is None:
            return self._at(name, shape, dtype, self._device)
        size, old = max(math.prod(shape) * dtype.itemsize, 1), self.given.get(name, 0)
        if not (new := allocator.reallocate_output_async(name, old, size, ALIGNMENT, stream)):
            raise InputError(f"the allocator of output {name!r} gave no memory for {size} bytes")
        return self._tensor(self._device, int(new), shape, dtype)

    def _at(self, name: str, shape: Any, dtype: np.dtype, device: str) -> tempra.Tensor:
        if not (address := self.given.get(name, 0)) and 0 not in shape:
            raise InputError(f"{name!r} has no address", hint="call set_tensor_address")
        return self._tensor(device, address, tuple(shape), dtype)

    def _staged(self, name: str, like: tempra.Tensor) -> tempra.Tensor:
        """Device memory that stands in for a client's tensor. It doubles when it must grow."""
        blocks = self._staging.setdefault(name, [])
        if not blocks or blocks[-1].nbytes < like.nbytes:
            size = max(like.nbytes, 2 * blocks[-1].nbytes if blocks else 1)
            blocks.append(tempra.Tensor(size, "uint8", self._device))
        return blocks[-1].view(like.shape, like.dtype)


def _tensor_at(device: str, address: int, shape: tuple[int, ...], dtype: np.dtype) -> tempra.Tensor:
    return tempra.Tensor(shape, dtype, device, address=address or None)
