"""An execution context, over one of Tempra's own."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import tempra
from tempra.compat.devices import has_other_context, record_event, wait_in_client_context
from tempra.compat.tensorrt.execution.addresses import Copies, TensorAddresses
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
from tempra.tools.facades.machine import wait_for_stream

if TYPE_CHECKING:
    from tempra.compat.tensorrt.execution.engine import ICudaEngine


class _BoundRun(NamedTuple):
    feeds: dict[str, Any]
    uploads: Copies
    outputs: dict[str, Any]
    write_backs: Copies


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
        self._addresses, self._consumed_event = TensorAddresses(engine), 0
        self._bound: _BoundRun | None = None  # It is kept until a shape or an address changes.
        self._memory: tuple[int, int] | None = None  # An address and a size.
        self._context: tempra.Context | None = None
        self._context_key: object = None  # The profile and the memory that it was made for.
        self._captured: dict[object, tempra.Context] = {}  # Earlier ones that CUDA graphs use.
        is_managed = config._strategy == ExecutionContextAllocationStrategy.USER_MANAGED
        if engine._allocator and not is_managed and (size := engine.device_memory_size):
            self._memory = allocate_for(self, engine._allocator, size, self._device), size

    def get_runtime_config(self) -> IRuntimeConfig:
        return self._config

    # Profiles and shapes

    @failing_with(False)
    def set_optimization_profile_async(self, profile_index: int, stream_handle: Any = 0) -> bool:
        if profile_index not in range(self.engine.num_optimization_profiles):
            raise InputError(f"the engine has no profile {profile_index}")
        if profile_index != self._sizes.profile:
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
        return self._sizes.shape_of(self.engine._tensor(name), self._addresses.given)

    def get_tensor_strides(self, name: str) -> Dims:
        shape = self.engine._stored(name, self.get_tensor_shape(name))
        tails = (shape[axis + 1 :] for axis in range(len(shape)))
        strides: Dims = self.engine._logical(name, [-1 if -1 in x else math.prod(x) for x in tails])
        return strides

    @failing_with(-1)
    def get_max_output_size(self, name: str) -> int:
        return self._sizes.most_bytes(self.engine._tensor(name), self._addresses.given)

    def infer_shapes(self) -> list[str]:
        """The inputs whose shapes or values are still to be given."""
        valueless = (x for x in self._sizes.shape_inputs if x not in self._addresses.given)
        return [*self._sizes.unset(), *valueless]

    @property
    def all_binding_shapes_specified(self) -> bool:
        return not self._sizes.unset()

    @property
    def all_shape_inputs_specified(self) -> bool:
        return self._addresses.given.keys() >= {*self._sizes.shape_inputs}

    # Memory

    @failing_with(False)
    def set_tensor_address(self, name: str, memory: Any) -> bool:
        if self._addresses.given.get(name) != (address := int(memory or 0)):
            self._addresses.given[self.engine._tensor(name).name], self._bound = address, None
        return True

    def get_tensor_address(self, name: str) -> int:
        return self._addresses.given.get(name, 0)

    @failing_with(False)
    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator | None) -> bool:
        allocators = self._addresses.allocators
        if output_allocator is not allocators.get(name):
            self.engine._engine.outputs.index(name)  # This raises unless it is an output.
            allocators.pop(name, None)
            if output_allocator:
                allocators[name] = output_allocator
            self._bound = None
        return True

    def get_output_allocator(self, name: str) -> IOutputAllocator | None:
        return self._addresses.allocators.get(name)

    @failing_with(0)
    def update_device_memory_size_for_shapes(self) -> int:
        return self._sizes.context_bytes()

    def set_device_memory(self, memory: Any, size: int) -> None:
        self._memory = int(memory or 0), size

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
        context = self._current()
        if (run := self._bound) is None:
            sizes, addresses = self._sizes, self._addresses
            self._bound = run = _BoundRun(*addresses.feeds(sizes), *addresses.outputs(sizes))
        if self._watched or None in run.outputs.values():
            self._run_with_callbacks(context, run, stream)
        else:
            self._run(context, run, stream)
        if self._consumed_event and self._device != "cpu":
            record_event(self._consumed_event, stream)
        if self.debug_sync:
            context.synchronize()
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

    def _current(self) -> tempra.Context:
        """Tempra's context for the active profile and the given memory."""
        if self._context is None or self._context_key != (self._sizes.profile, self._memory):
            if self._context is not None:
                self._context.synchronize()  # A fault of its last run must not be lost with it.
                if self._context.was_captured:
                    self._captured[self._context_key] = self._context
            key = self._sizes.profile, self._memory
            kept = self._captured.get(key)
            self._context = kept or self.engine._engine.context(key[0], memory=self._arena())
            self._context_key = key
        return self._context

    def _run_with_callbacks(self, context: tempra.Context, run: _BoundRun, stream: int) -> None:
        placed = dict(run.outputs)

        def place(name: str, shape: tuple[int, ...], dtype: np.dtype) -> Any:
            placed[name] = self._addresses.place(name, shape, dtype, stream)
            return placed[name]

        late = {name: functools.partial(place, name) for name, x in placed.items() if x is None}
        self._run(context, run._replace(outputs=run.outputs | late), stream)
        for name, allocator in self._addresses.allocators.items():
            allocator.notify_shape(name, self.engine._logical(name, placed[name].shape))
        self._show_watched(placed, stream)

    def _run(self, context: tempra.Context, run: _BoundRun, stream: int) -> None:
        if has_other_context(self._device):
            wait_in_client_context(stream)
            self._queue(context, run, 0)
            context.synchronize()
            wait_for_stream(self._device, 0)
        else:
            self._queue(context, run, stream)

    def _queue(self, context: tempra.Context, run: _BoundRun, stream: int) -> None:
        queue = None if self._device == "cpu" else stream
        for target, source in run.uploads:
            tempra.copy(target, source, stream=queue)
        if self.unfused_tensors_debug_state:
            self._show_unfused(run.feeds, stream)
        if self.profiler is not None:
            self._run_profiled(run.feeds, run.outputs, stream)
        elif queue is None:
            context.run(run.feeds, run.outputs)
        else:
            context.enqueue(run.feeds, run.outputs, stream=queue)
        for target, source in run.write_backs:
            tempra.copy(target, source, stream=queue)
