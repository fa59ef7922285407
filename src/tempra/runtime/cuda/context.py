"""A context on a GPU: an arena, and one CUDA graph for each shape that it has run."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from tempra.errors import InputError
from tempra.graph.buffer import Buffer, Role
from tempra.graph.dtypes import Array
from tempra.plan.program import STATUS, Port, Program
from tempra.runtime import feeds as checks
from tempra.runtime.context import MOST_SHAPES, Context
from tempra.runtime.cuda.dlpack import (
    NO_ORDERING,
    DeviceTensor,
    DeviceView,
    device_view,
    is_on_device,
)
from tempra.runtime.cuda.gpu import Gpu, call
from tempra.runtime.cuda.kernels import BoundLaunch, Library
from tempra.runtime.cuda.memory import Allocation, Status, copy
from tempra.runtime.cuda.replay import Replay
from tempra.runtime.shapes import Sizes, arrange, fault_error, resolve

VECTOR_BYTES = 16  # kernels are compiled for addresses that are multiples of this


@dataclass(frozen=True)
class Shared:
    """What all the contexts of an engine have in common."""

    gpu: Gpu
    program: Program
    library: Library
    constants: dict[Buffer, int]
    memory: Allocation


@dataclass(frozen=True)
class _Ready:
    """Everything that depends on the inputs' shapes."""

    sizes: Sizes
    replay: Replay
    output_shapes: list[tuple[int, ...]]
    port_bytes: list[int]


class CudaContext(Context):
    def __init__(self, shared: Shared, profiles: Sequence[int]) -> None:
        self._shared, self._profiles = shared, profiles
        self._gpu, self._program = shared.gpu, shared.program
        self._ports = (*self._program.inputs, *self._program.outputs)
        self._output_names = [port.buffer.name for port in self._program.outputs]
        self._lock = threading.Lock()
        self._ready: dict[tuple[tuple[int, ...], ...], _Ready] = {}
        self._staging: dict[Buffer, Allocation] = {}
        self._last_sizes = Sizes({})
        with self._gpu:
            self._stream = self._last_stream = self._gpu.stream(self)
            self._arena = Allocation(self._gpu, 0)
            self._status = Status(self._gpu, len(self._program.code.faults))
            used = {
                b for step in self._program.code.steps for b in step.buffers if b.role is Role.STATE
            }
            self._state = {
                b: Allocation(self._gpu, Sizes({}).bytes(b)).cleared(self._stream)
                for b in used - {STATUS}
            }

    def run(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        given, stream = outputs or {}, self._stream
        tensors = checks.in_order(self._program.inputs, feeds)
        checks.check_names("output", self._output_names, given)
        with self._lock, self._gpu:
            inputs = [
                self._device_input(port, x, stream)
                if is_on_device(x)
                else checks.host_input(port, x)
                for port, x in zip(self._program.inputs, tensors, strict=True)
            ]
            ready = self._for_shapes(inputs)
            stays = any(isinstance(x, DeviceView) for x in inputs)
            results, targets = {}, []
            for port, shape in zip(self._program.outputs, ready.output_shapes, strict=True):
                name, dtype = port.buffer.name, port.buffer.dtype
                if (result := given.get(name)) is None:
                    result = (
                        DeviceTensor(self._gpu, dtype, shape) if stays else np.empty(shape, dtype)
                    )
                results[name] = result
                on_device = is_on_device(result)
                targets.append(
                    self._device_output(port, result, shape, stream)
                    if on_device
                    else checks.host_output(port, result, shape)
                )
            self._start(ready, [*inputs, *targets], stream)
            self._finish()
        return results

    def enqueue(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any], *, stream: int | None = None
    ) -> None:
        tensors = checks.in_order(self._program.inputs, feeds)
        if len(outputs) != len(self._output_names) or not all(
            name in outputs for name in self._output_names
        ):
            checks.check_names("output", self._output_names, outputs)
            raise InputError(
                f"enqueue needs a device tensor for each of the outputs {self._output_names}"
            )
        if stream is not None and not isinstance(stream, int):
            raise InputError(
                "stream must be a CUDA stream's handle",
                hint="in PyTorch, that is stream.cuda_stream",
            )
        ordering, stream = (self._stream, self._stream) if stream is None else (NO_ORDERING, stream)
        with self._lock, self._gpu:
            views = [
                self._device_input(p, x, ordering)
                for p, x in zip(self._program.inputs, tensors, strict=True)
            ]
            ready = self._for_shapes(views)
            for port, shape in zip(self._program.outputs, ready.output_shapes, strict=True):
                views.append(self._device_output(port, outputs[port.buffer.name], shape, ordering))
            self._start(ready, views, stream)

    def synchronize(self) -> None:
        with self._lock, self._gpu:
            self._finish()

    def _device_input(self, port: Port, tensor: Any, stream: int) -> DeviceView:
        view = device_view(port.buffer.name, tensor, self._gpu, stream)
        if view.dtype != port.buffer.dtype:
            raise InputError(
                f"input {port.buffer.name!r} must be {port.buffer.dtype}, not {view.dtype}",
                hint="tensors on the GPU are read in place, so convert it first",
            )
        return view

    def _device_output(
        self, port: Port, tensor: Any, shape: tuple[int, ...], stream: int
    ) -> DeviceView:
        view = device_view(port.buffer.name, tensor, self._gpu, stream)
        checks.check_output(port, view.dtype, view.shape, shape)
        return view

    def _for_shapes(self, inputs: Sequence[DeviceView | Array]) -> _Ready:
        shapes = tuple([x.shape for x in inputs])
        # Moved to the end, so that the shape that was used longest ago is the one dropped.
        self._ready[shapes] = ready = self._ready.pop(shapes, None) or self._record(shapes)
        return ready

    def _record(self, shapes: Sequence[tuple[int, ...]]) -> _Ready:
        program = self._program
        sizes = resolve(program, self._profiles, shapes)
        offsets, size = arrange(program.placements, sizes)
        if size > self._arena.size:  # the graphs hold addresses in the old arena
            self._ready.clear()
            self._arena = Allocation(self._gpu, 0)  # frees the old one first
            self._arena = Allocation(self._gpu, size)
        if len(self._ready) >= MOST_SHAPES:
            del self._ready[next(iter(self._ready))]
        ports = [port.buffer for port in self._ports]
        addresses = {
            **self._shared.constants,
            **dict.fromkeys(ports, 0),
            **{buffer: memory.address for buffer, memory in self._state.items()},
            **{buffer: self._arena.address + offset for buffer, offset in offsets.items()},
            STATUS: self._status.address,
        }
        launches = [
            BoundLaunch(x, self._shared.library, sizes, addresses.__getitem__)
            for x in sizes.launches(program.code.steps)
        ]
        output_shapes = [sizes.shape(port.shape) for port in program.outputs]
        return _Ready(
            sizes,
            Replay(self._gpu, self._stream, launches, ports),
            output_shapes,
            [*map(sizes.bytes, ports)],
        )

    def _start(self, ready: _Ready, tensors: Sequence[DeviceView | Array], stream: int) -> None:
        """Queue a run. Tensors in host memory, or off a 16-byte boundary, go through a copy."""
        if stream != self._last_stream:  # runs share the arena, and the other stream may be gone
            self._gpu.synchronize()
        self._last_stream, self._last_sizes = stream, ready.sizes
        count = len(self._program.inputs)
        places = [x.address if isinstance(x, DeviceView) else x.ctypes.data for x in tensors]
        checks.check_apart(self._ports, list(zip(places, ready.port_bytes, strict=True)), count)
        staged = [
            n
            for n, x in enumerate(tensors)
            if not isinstance(x, DeviceView) or x.address % VECTOR_BYTES
        ]
        addresses = list(places)
        for n in staged:
            addresses[n] = self._staged(self._ports[n].buffer, ready.port_bytes[n])
            if n < count:
                copy(addresses[n], places[n], ready.port_bytes[n], stream)
        ready.replay.start(stream, addresses)
        for n in staged:
            if n >= count:
                copy(places[n], addresses[n], ready.port_bytes[n], stream)

    def _staged(self, buffer: Buffer, size: int) -> int:
        if buffer not in self._staging or self._staging[buffer].size < size:
            self._staging[buffer] = Allocation(self._gpu, size)
        return self._staging[buffer].address

    def _finish(self) -> None:
        call(cu.cuStreamSynchronize, self._last_stream)
        if failure := self._status.take():
            raise fault_error(self._program, self._last_sizes, *failure)
