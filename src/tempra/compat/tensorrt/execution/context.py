"""An execution context: shapes and raw addresses, as tensors for Tempra's own context."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import tempra
from tempra.compat.tensorrt.execution.bindings import ContextBindings
from tempra.compat.tensorrt.execution.shapes import InputShapes
from tempra.compat.tensorrt.foundation.enums import TensorLocation
from tempra.compat.tensorrt.foundation.reporting import IgnoredSetting, Reporter, failing_with
from tempra.compat.tensorrt.foundation.values import Dims, data_type
from tempra.errors import InputError
from tempra.tools.facades.machine import ALIGNMENT

if TYPE_CHECKING:
    from tempra.compat.tensorrt.execution.engine import ICudaEngine

Tensors = dict[str, Any]


class IOutputAllocator:
    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
        raise NotImplementedError("an output allocator must define `reallocate_output`")

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        pass


class IDebugListener:
    def process_debug_tensor(
        self, addr: int, location: Any, type: Any, shape: Dims, name: str, stream: int
    ) -> bool:
        raise NotImplementedError("a debug listener must define `process_debug_tensor`")


class IProfiler:
    """Never called: `tempra bench` times each kernel."""


class IExecutionContext(ContextBindings, Reporter):
    name = ""

    def __init__(self, engine: ICudaEngine) -> None:
        super().__init__(engine)
        self.engine, self._device = engine, engine._engine.device
        self._sizes = InputShapes(engine, 0)
        self._addresses: dict[str, int] = {}
        self._allocators: dict[str, IOutputAllocator] = {}
        self._listener: IDebugListener | None = None
        self._watched = dict.fromkeys(engine._metadata.debug, True)
        self._memory: tuple[int, int] | None = None
        self._context: tempra.Context | None = None
        self._bound: tuple[Tensors, Tensors] | None = None  # until a shape or an address changes
        self._uploads: list[tuple[tempra.Tensor, tempra.Tensor]] = []
        self._tensor = functools.lru_cache(1024)(_tensor_at)  # checking one takes the driver long

    # Profiles and shapes

    @failing_with(False)
    def set_optimization_profile_async(self, profile_index: int, stream_handle: Any = 0) -> bool:
        if profile_index != self._sizes.profile:
            self._context = self.engine._engine.context(profile_index, memory=self._arena())
            self._sizes, self._bound = InputShapes(self.engine, profile_index), None
        return True

    active_optimization_profile = property(
        lambda self: self._sizes.profile, set_optimization_profile_async
    )

    @failing_with(False)
    def set_input_shape(self, name: str, shape: Sequence[int]) -> bool:
        if self._sizes.set(name, tuple(Dims(shape))):
            self._bound = None
        return True

    @failing_with(Dims)
    def get_tensor_shape(self, name: str) -> Dims:
        return self._sizes.shape_of(self.engine._tensor(name), self._addresses)

    def get_tensor_strides(self, name: str) -> Dims:
        shape = self.get_tensor_shape(name)
        tails = (shape[axis + 1 :] for axis in range(len(shape)))
        return Dims(-1 if -1 in tail else math.prod(tail) for tail in tails)

    @failing_with(-1)
    def get_max_output_size(self, name: str) -> int:
        return self._sizes.most_bytes(self.engine._tensor(name), self._addresses)

    def infer_shapes(self) -> list[str]:
        """The inputs whose shapes or values are still to be given."""
        valueless = (x for x in self._sizes.shape_inputs if x not in self._addresses)
        return [*self._sizes.unset(), *valueless]

    @property
    def all_binding_shapes_specified(self) -> bool:
        return not self._sizes.unset()

    @property
    def all_shape_inputs_specified(self) -> bool:
        return self._addresses.keys() >= {*self._sizes.shape_inputs}

    # Memory

    @failing_with(False)
    def set_tensor_address(self, name: str, memory: Any) -> bool:
        if self._addresses.get(name) != (address := int(memory or 0)):
            self._addresses[self.engine._tensor(name).name], self._bound = address, None
        return True

    def get_tensor_address(self, name: str) -> int:
        return self._addresses.get(name, 0)

    @failing_with(False)
    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator | None) -> bool:
        if output_allocator is not self._allocators.get(name):
            self.engine._engine.outputs.index(name)
            others = {key: x for key, x in self._allocators.items() if key != name}
            self._allocators = others | ({name: output_allocator} if output_allocator else {})
            self._bound = None
        return True

    def get_output_allocator(self, name: str) -> IOutputAllocator | None:
        return self._allocators.get(name)

    @failing_with(0)
    def update_device_memory_size_for_shapes(self) -> int:
        return self._sizes.context_bytes()

    def set_device_memory(self, memory: Any, size: int) -> None:
        if self._memory != (given := (int(memory or 0), size)):
            self._memory, self._context = given, None

    def _set_whole_memory(self, memory: Any) -> None:
        profile = self._sizes.profile
        self.set_device_memory(memory, self.engine.get_device_memory_size_for_profile(profile))

    device_memory = property(fset=_set_whole_memory)

    def _arena(self) -> tempra.Tensor | None:
        """Where the size has no bound, it reads 0, and the context finds its own memory."""
        if not self._memory or not all(self._memory):
            return None
        return tempra.Tensor(self._memory[1], "uint8", self._device, address=self._memory[0])

    # Debugging

    def set_debug_listener(self, listener: IDebugListener | None) -> bool:
        self._listener = listener
        return True

    def get_debug_listener(self) -> IDebugListener | None:
        return self._listener

    @failing_with(False)
    def set_tensor_debug_state(self, name: str, flag: bool) -> bool:
        if name not in self._watched:
            raise InputError(f"{name!r} was not marked with mark_debug")
        self._watched[name] = flag
        return True

    def set_all_tensors_debug_state(self, flag: bool) -> bool:
        self._watched = dict.fromkeys(self._watched, flag)
        return True

    def get_debug_state(self, name: str) -> bool:
        return self._watched.get(name, False)

    profiler = IgnoredSetting(None, "`tempra bench` times each kernel")

    def set_aux_streams(self, aux_streams: Sequence[int]) -> None:
        self._ignore("set_aux_streams", "all kernels run on the one stream")

    # Running

    @failing_with(False)
    def execute_async_v3(self, stream_handle: Any) -> bool:
        """On the CPU there are no streams, and the run is over when this returns."""
        stream = int(stream_handle or 0)
        if self._context is None:
            self._context = self.engine._engine.context(self._sizes.profile, memory=self._arena())
        self._bound = feeds, outputs = self._bound or (self._feeds(), self._outputs())
        if self._allocators or self._watched:
            self._run_with_callbacks(feeds, outputs, stream)
        else:
            self._run(feeds, outputs, stream)
        return True

    @failing_with(False)
    def execute_async_v2(self, bindings: Sequence[Any], stream_handle: Any) -> bool:
        is_bound = all(self.set_tensor_address(*x) for x in self._addresses_in(bindings))
        return is_bound and bool(self.execute_async_v3(stream_handle))

    @failing_with(False)
    def execute_v2(self, bindings: Sequence[Any]) -> bool:
        if (has_begun := self.execute_async_v2(bindings, 0)) and self._context:
            self._context.synchronize()
        return has_begun

    def _run(self, feeds: Tensors, outputs: Tensors, stream: int) -> None:
        assert self._context
        if self._device == "cpu":
            self._context.run(feeds, outputs)
            return
        for there, here in self._uploads:
            tempra.copy(there, here, stream=stream)
        self._context.enqueue(feeds, outputs, stream=stream)

    def _run_with_callbacks(self, feeds: Tensors, outputs: Tensors, stream: int) -> None:
        placed = dict(outputs)

        def place(name: str, shape: tuple[int, ...], dtype: np.dtype) -> Any:
            allocator = self._allocators.get(name)
            placed[name] = (
                self._allocated(allocator, name, shape, dtype, stream)
                if allocator
                else outputs[name](shape, dtype)
            )
            return placed[name]

        late = (name for name, x in outputs.items() if x is None or callable(x))
        self._run(feeds, outputs | {x: functools.partial(place, x) for x in late}, stream)
        for name, allocator in self._allocators.items():
            allocator.notify_shape(name, Dims(placed[name].shape))
        for name in (name for name, is_on in self._watched.items() if is_on):
            if self._listener:
                x, where = placed[name], TensorLocation.DEVICE
                self._listener.process_debug_tensor(
                    x.address, where, data_type(x.dtype), Dims(x.shape), name, stream
                )

    def _allocated(
        self, allocator: IOutputAllocator, name: str, shape: Any, dtype: np.dtype, stream: int
    ) -> tempra.Tensor:
        size, old = max(math.prod(shape) * dtype.itemsize, 1), self._addresses.get(name, 0)
        if not (new := allocator.reallocate_output_async(name, old, size, ALIGNMENT, stream)):
            raise InputError(f"the allocator of output {name!r} gave no memory for {size} bytes")
        return self._tensor(self._device, int(new), shape, dtype)

    def _at(self, name: str, shape: Any, dtype: np.dtype, device: str = "") -> tempra.Tensor:
        if not (address := self._addresses.get(name, 0)) and 0 not in shape:
            raise InputError(f"{name!r} has no address", hint="call set_tensor_address")
        return self._tensor(device or self._device, address, tuple(shape), dtype)

    def _feeds(self) -> Tensors:
        feeds, self._uploads = {}, []
        for x, shape in zip(self.engine._inputs, self._sizes.shapes(), strict=True):
            is_on_host = x.name in self._sizes.shape_inputs
            feeds[x.name] = given = self._at(x.name, shape, x.dtype, "cpu" * is_on_host)
            if given.device != self._device:
                feeds[x.name] = tempra.Tensor(shape, x.dtype, self._device)
                self._uploads.append((feeds[x.name], given))
        return feeds

    def _outputs(self) -> Tensors:
        """For each, a tensor, a function that makes it, or None if it has an allocator."""
        outputs: Tensors = {}
        for x in self._sizes.outputs():
            if x.name in self._allocators:
                outputs[x.name] = None
            elif x.name in self.engine._metadata.hidden:
                outputs[x.name] = functools.partial(tempra.Tensor, device=self._device)
            elif x.nbytes is None:
                outputs[x.name] = functools.partial(self._at, x.name)
            else:
                outputs[x.name] = self._at(x.name, x.shape, x.dtype)
        return outputs


def _tensor_at(device: str, address: int, shape: tuple[int, ...], dtype: np.dtype) -> tempra.Tensor:
    return tempra.Tensor(shape, dtype, device, address=address or None)
