"""An engine for the weights of one module, run on PyTorch's tensors."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import numpy as np
import torch

from tempra.api import Binding, Engine
from tempra.compat.torch.weights import WeightWatcher
from tempra.errors import ModelError

# Any host memory as a buffer. DLPack would cost tens of microseconds for each tensor, and
# `Tensor.numpy` would stop the caller from ever resizing it.
_HostMemory = ctypes.c_char * 2**46


class Replica:
    def __init__(self, engine: Engine, weight_count: int) -> None:
        self.engine, self.watcher = engine, WeightWatcher(weight_count)
        self._inputs = [(x.name, x.dtype) for x in engine.inputs]
        self._device = torch.device(engine.device)
        self._index = self._device.index or 0
        self._context = None if engine.device == "cpu" else engine.context()

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[Binding]) -> list[torch.Tensor]:
        """On a GPU the run is only queued, on the current stream."""
        device, context = self._device, self._context
        dense = [(x if x.device == device else x.to(device)).contiguous() for x in inputs]
        if context is None:
            arrays = {
                name: np.ndarray(x.shape, dtype, memoryview(_HostMemory.from_address(x.data_ptr())))
                for (name, dtype), x in zip(self._inputs, dense, strict=True)
            }
            return [*map(_from_array, self.engine.run(arrays).values())]

        results: dict[str, torch.Tensor] = {}

        def allocate(name: str, shape: Sequence[int | str], dtype: np.dtype) -> torch.Tensor:
            results[name] = torch.empty(shape, dtype=_torch_type(dtype), device=device)
            return results[name]

        feeds = {
            name: x.detach() if x.requires_grad else x
            for (name, _), x in zip(self._inputs, dense, strict=True)
        }
        # An output whose size comes from data is allocated during the run.
        targets = {
            x.name: functools.partial(allocate, x.name)
            if str in map(type, x.shape)
            else allocate(x.name, x.shape, x.dtype)
            for x in outputs
        }
        # The public `current_stream` makes an object, which takes microseconds.
        context.enqueue(feeds, targets, stream=torch._C._cuda_getCurrentRawStream(self._index))
        return [results[x.name] for x in outputs]


def check_types(engine: Engine, tensors: Sequence[torch.dtype]) -> None:
    """Memory is handed over by its address, so the types must be just what the engine takes."""
    found = [_torch_type(x.dtype) for x in (*engine.inputs, *engine.outputs)]
    if found != list(tensors):
        raise ModelError(
            f"the exporter made a graph with tensors of {found}, where PyTorch has {list(tensors)}",
            hint="to leave a function to PyTorch, mark it with @torch.compiler.disable",
        )


@functools.cache
def _torch_type(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def _from_array(array: np.ndarray) -> torch.Tensor:
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_torch_type(array.dtype))
