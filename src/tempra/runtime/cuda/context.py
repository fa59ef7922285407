"""A context on a GPU: an arena, and one CUDA graph for each shape that it has run."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Mapping, Sequence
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
    glance,
    is_on_device,
)
from tempra.runtime.cuda.gpu import Gpu, call
from tempra.runtime.cuda.kernels import BoundLaunch, Library
from tempra.runtime.cuda.memory import Allocation, Status, copy
from tempra.runtime.cuda.replay import Replay
from tempra.runtime.shapes import Sizes, arrange, fault_error, resolve

MOST_LAYOUTS = 4096
VECTOR_BYTES = 16  # kernels are compiled for addresses that are multiples of this

_Shapes = tuple[tuple[int, ...], ...]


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
    output_shapes: _Shapes
    port_bytes: list[int]


class CudaContext(Context):
    def __init__(self, shared: Shared, profiles: Sequence[int]) -> None:
        self._shared, self._profiles = shared, profiles
        self._gpu, self._program = shared.gpu, shared.program
        self._ports = (*self._program.inputs, *self._program.outputs)
        self._names = [port.buffer.name for port in self._ports]
        self._checked: dict[Hashable, _Shapes] = {}  # by the layouts of the tensors
        self._lock = threading.Lock()
        self._ready: dict[_Shapes, _Ready] = {}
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
        given = outputs or {}
        tensors = checks.in_order(self._program.inputs, feeds)
        checks.check_names("output", self._names[len(tensors) :], given)
        with self._lock, self._gpu:
            views = [self._input(*pair) for pair in zip(self._program.inputs, tensors, strict=True)]
            ready = self._for_shapes(tuple(x.shape for x in views))
            stays = any(isinstance(x, DeviceView) for x in views)
            new: Any = functools.partial(DeviceTensor, self._gpu) if stays else np.empty
            results = {}
            for port, shape in zip(self._program.outputs, ready.output_shapes, strict=True):
                name = port.buffer.name
                results[name] = given[name] if name in given else new(shape, port.buffer.dtype)
                views.append(self._output(port, results[name], shape))
            addresses = [x.address if isinstance(x, DeviceView) else x.ctypes.data for x in views]
            staged = [
                n
                for n, x in enumerate(views)
                if not isinstance(x, DeviceView) or x.address % VECTOR_BYTES
            ]
            self._start(ready, addresses, staged, self._stream)
            self._finish()
        return results

    def enqueue(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any], *, stream: int | None = None
    ) -> None:
        tensors = checks.in_order(self._program.inputs, feeds)
        tensors += checks.in_order(self._program.outputs, outputs, "output")
        try:
            addresses, layouts = zip(*map(glance, tensors))  # noqa: B905 - pairs; strict is slower
        except (AttributeError, RuntimeError):
            addresses = layouts = ()
        with self._lock, self._gpu:
            shapes = self._checked.get(layouts) if isinstance(stream, int) else None
            if shapes is None:
                addresses, shapes = self._check(tensors, stream)
                if layouts and len(self._checked) < MOST_LAYOUTS:
                    self._checked[layouts] = shapes
            staged = [n for n, x in enumerate(addresses) if x % VECTOR_BYTES]
            self._start(
                self._for_shapes(shapes),
                addresses,
                staged,
                self._stream if stream is None else stream,
            )

    def synchronize(self) -> None:
        with self._lock, self._gpu:
            self._finish()

    def _check(self, tensors: list[Any], stream: int | None) -> tuple[tuple[int, ...], _Shapes]:
        """The addresses of the device tensors for a queued run, and the shapes of its inputs."""
        if stream is not None and not isinstance(stream, int):
            raise InputError(
                "stream must be a CUDA stream's handle",
                hint="in PyTorch, that is stream.cuda_stream",
            )
        ordering, count = self._stream if stream is None else NO_ORDERING, len(self._program.inputs)
        inputs = [
            self._device_input(*pair, ordering)
            for pair in zip(self._ports[:count], tensors, strict=False)
        ]
        shapes = tuple(view.shape for view in inputs)
        wanted = zip(
            self._ports[count:],
            tensors[count:],
            self._for_shapes(shapes).output_shapes,
            strict=True,
        )
        views = inputs + [self._device_output(*triple, ordering) for triple in wanted]
        return tuple(view.address for view in views), shapes

    def _input(self, port: Port, tensor: Any) -> DeviceView | Array:
        if not is_on_device(tensor):
            return checks.host_input(port, tensor)
        return self._device_input(port, tensor, self._stream)

    def _output(self, port: Port, tensor: Any, shape: tuple[int, ...]) -> DeviceView | Array:
        if not is_on_device(tensor):
            return checks.host_output(port, tensor, shape)
        return self._device_output(port, tensor, shape, self._stream)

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

    def _for_shapes(self, shapes: _Shapes) -> _Ready:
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
        output_shapes = tuple(sizes.shape(port.shape) for port in program.outputs)
        return _Ready(
            sizes,
            Replay(self._gpu, self._stream, launches, ports),
            output_shapes,
            [*map(sizes.bytes, ports)],
        )

    def _start(self, ready: _Ready, places: Sequence[int], staged: list[int], stream: int) -> None:
        """Queue a run. The `staged` tensors, on the host or misaligned, go through a copy."""
        if stream != self._last_stream:  # runs share the arena, and the other stream may be gone
            self._gpu.synchronize()
        self._last_stream, self._last_sizes = stream, ready.sizes
        count, sizes = len(self._program.inputs), ready.port_bytes
        checks.check_apart(self._ports, places, sizes, count)
        addresses = list(places)
        for n in staged:
            addresses[n] = self._staged(self._ports[n].buffer, sizes[n])
            if n < count:
                copy(addresses[n], places[n], sizes[n], stream)
        ready.replay.start(stream, addresses)
        for n in staged:
            if n >= count:
                copy(places[n], addresses[n], sizes[n], stream)

    def _staged(self, buffer: Buffer, size: int) -> int:
        if buffer not in self._staging or self._staging[buffer].size < size:
            self._staging[buffer] = Allocation(self._gpu, size)
        return self._staging[buffer].address

    def _finish(self) -> None:
        call(cu.cuStreamSynchronize, self._last_stream)
        if failure := self._status.take():
            raise fault_error(self._program, self._last_sizes, *failure)
