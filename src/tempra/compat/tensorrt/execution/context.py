"""An execution context. It turns shapes and raw addresses into tensors for Tempra's context."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import tempra
from tempra.compat.devices import has_other_context, record_event, wait_in_client_context
from tempra.compat.tensorrt.execution.allocators import IOutputAllocator, allocate_for
from tempra.compat.tensorrt.execution.bindings import ContextBindings
from tempra.compat.tensorrt.execution.observers import ObservedContext
from tempra.compat.tensorrt.execution.shapes import InputShapes
from tempra.compat.tensorrt.foundation.enums import (
    ExecutionContextAllocationStrategy,
    ProfilingVerbosity,
)
from tempra.compat.tensorrt.foundation.reporting import IgnoredSetting, Scoped, failing_with
from tempra.compat.tensorrt.foundation.unsupported import ONE_DEVICE, Unsupported
from tempra.compat.tensorrt.foundation.values import Dims
from tempra.errors import InputError
from tempra.tools.facades.machine import ALIGNMENT, wait_for_stream

if TYPE_CHECKING:
    from tempra.compat.tensorrt.execution.engine import ICudaEngine

Tensors = dict[str, Any]


class IRuntimeConfig(Scoped):
    _strategy = ExecutionContextAllocationStrategy.STATIC

    def set_execution_context_allocation_strategy(self, strategy: int = _strategy) -> None:
        self._strategy = ExecutionContextAllocationStrategy(strategy)

    def get_execution_context_allocation_strategy(self) -> Any:
        return self._strategy


class IExecutionContext(ContextBindings, ObservedContext):
    name = ""
    debug_sync = False
    nvtx_verbosity = IgnoredSetting(
        ProfilingVerbosity.LAYER_NAMES_ONLY, "Tempra writes no NVTX ranges"
    )
    persistent_cache_limit = IgnoredSetting(0, "Tempra reserves no part of the L2 cache")
    temporary_allocator = IgnoredSetting(None, "set the runtime's gpu_allocator instead")
    set_communicator = Unsupported(ONE_DEVICE)

    def __init__(self, engine: ICudaEngine, config: IRuntimeConfig) -> None:
        super().__init__(engine)
        self._config, self._sizes = config, InputShapes(engine, 0)
        self._addresses: dict[str, int] = {}
        self._allocators: dict[str, IOutputAllocator] = {}
        self._memory: tuple[int, int] | None = None  # An address and a size.
        self._consumed_event = 0
        self._context: tempra.Context | None = None
        self._bound: tuple[Tensors, Tensors] | None = None  # Kept until a shape or address changes.
        # Pairs of a target and a source, which are copied before each run and after it.
        self._uploads: list[tuple[tempra.Tensor, tempra.Tensor]] = []
        self._write_backs: list[tuple[tempra.Tensor, tempra.Tensor]] = []
        self._staging: dict[str, tempra.Tensor] = {}
        self._tensor = functools.lru_cache(1024)(_tensor_at)  # The driver is slow to check one.
        is_managed = config._strategy == ExecutionContextAllocationStrategy.USER_MANAGED
        if engine._allocator and not is_managed and (size := engine.device_memory_size):
            self._memory = allocate_for(self, engine._allocator, size, self._device), size

    def get_runtime_config(self) -> IRuntimeConfig:
        return self._config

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
        shape = self.engine._stored(name, self.get_tensor_shape(name))
        tails = (shape[axis + 1 :] for axis in range(len(shape)))
        strides: Dims = self.engine._logical(name, [-1 if -1 in x else math.prod(x) for x in tails])
        return strides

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
        """The memory that was given. A size with no bound reads 0, and the context allocates."""
        if not self._memory or not all(self._memory):
            return None
        return tempra.Tensor(self._memory[1], "uint8", self._device, address=self._memory[0])

    # Running

    def set_aux_streams(self, aux_streams: Sequence[int]) -> None:
        self._ignore("set_aux_streams", "all kernels run on the one stream")

    def set_input_consumed_event(self, event: Any) -> bool:
        """The event is recorded after each run."""
        self._consumed_event = int(event or 0)
        return True

    def get_input_consumed_event(self) -> int:
        return self._consumed_event

    @failing_with(False)
    def execute_async_v3(self, stream_handle: Any) -> bool:
        """Queue a run, or on the CPU do it. A kernel's fault fails this call or the next one."""
        stream = int(stream_handle or 0)
        if self._context is None:
            self._context = self.engine._engine.context(self._sizes.profile, memory=self._arena())
        self._bound = feeds, outputs = self._bound or (self._feeds(), self._outputs())
        if self._allocators or self._watched:
            self._run_with_callbacks(feeds, outputs, stream)
        else:
            self._run(feeds, outputs, stream)
        if self._consumed_event and self._device != "cpu":
            record_event(self._consumed_event, stream)
        if self.debug_sync:
            self._context.synchronize()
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
        if has_other_context(self._device):
            wait_in_client_context(stream)
            self._queue(feeds, outputs, 0)
            self._context.synchronize()
            wait_for_stream(self._device, 0)
        else:
            self._queue(feeds, outputs, stream)

    def _queue(self, feeds: Tensors, outputs: Tensors, stream: int) -> None:
        assert self._context
        queue = None if self._device == "cpu" else stream
        for target, source in self._uploads:
            tempra.copy(target, source, stream=queue)
        if self.unfused_tensors_debug_state:
            self._show_unfused(feeds, stream)
        if self.profiler is not None:
            self._run_profiled(feeds, outputs, stream)
        elif queue is None:
            self._context.run(feeds, outputs)
        else:
            self._context.enqueue(feeds, outputs, stream=queue)
        for target, source in self._write_backs:
            tempra.copy(target, source, stream=queue)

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
            allocator.notify_shape(name, self.engine._logical(name, placed[name].shape))
        self._show_watched(placed, stream)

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
            is_on_host, stored = (
                x.name in self._sizes.shape_inputs,
                self.engine._stored(x.name, shape),
            )
            feeds[x.name] = given = self._at(x.name, stored, x.dtype, "cpu" * is_on_host)
            if given.device != self._device:
                feeds[x.name] = self._staged(x.name, given)
                self._uploads.append((feeds[x.name], given))
        return feeds

    def _outputs(self) -> Tensors:
        """For each, a tensor, a function that makes it, or None if it has an allocator."""
        outputs: Tensors = {}
        self._write_backs = []
        input_addresses = {self._addresses.get(x.name) for x in self.engine._inputs}
        for x in self._sizes.outputs():
            if x.name in self._allocators:
                outputs[x.name] = None
            elif x.name in self.engine._metadata.hidden:
                outputs[x.name] = functools.partial(tempra.Tensor, device=self._device)
            elif x.nbytes is None:
                outputs[x.name] = functools.partial(self._at, x.name)
            else:
                outputs[x.name] = given = self._at(x.name, x.shape, x.dtype)
                if x.nbytes and given.address in input_addresses:
                    # A cache or a plugin's tensor is updated in place, but kernels may still be
                    # reading the input. So the result is copied over it once the run is done.
                    outputs[x.name] = self._staged(x.name, given)
                    self._write_backs.append((given, outputs[x.name]))
        return outputs

    def _staged(self, name: str, like: tempra.Tensor) -> tempra.Tensor:
        """Device memory that stands in for a client's tensor, and lasts while its shape does."""
        if name not in self._staging or self._staging[name].shape != like.shape:
            self._staging[name] = tempra.Tensor(like.shape, like.dtype, self._device)
        return self._staging[name]


def _tensor_at(device: str, address: int, shape: tuple[int, ...], dtype: np.dtype) -> tempra.Tensor:
    return tempra.Tensor(shape, dtype, device, address=address or None)
