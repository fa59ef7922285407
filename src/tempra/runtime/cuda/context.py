"""A context on a GPU: from the caller's tensors to a runner's addresses, and back."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tempra.errors import InputError
from tempra.graph.buffer import Buffer
from tempra.graph.dtypes import Array
from tempra.plan.program import Port
from tempra.runtime import feeds as checks
from tempra.runtime.context import Context
from tempra.runtime.cuda.dlpack import (
    NO_ORDERING,
    DeviceTensor,
    DeviceView,
    device_view,
    glance,
    is_on_device,
)
from tempra.runtime.cuda.memory import Allocation
from tempra.runtime.cuda.runner import CudaRunner, Shared
from tempra.runtime.runner import Held, Plan
from tempra.runtime.script import Performer
from tempra.runtime.shapes import Sizes, bind_inputs

MOST_LAYOUTS = 4096
VECTOR_BYTES = 16  # kernels are compiled for addresses that are multiples of this

_Shapes = tuple[tuple[int, ...], ...]
_View = DeviceView | Array


class CudaContext(Context):
    def __init__(self, shared: Shared, profiles: Sequence[int]) -> None:
        self._gpu, self._program, self._profiles = shared.gpu, shared.program, profiles
        self._ports = (*self._program.inputs, *self._program.outputs)
        self._names = [port.buffer.name for port in self._ports]
        self._checked: dict[Hashable, _Shapes] = {}  # by the layouts of the tensors
        self._lock = threading.Lock()
        self._staging: dict[Buffer, Allocation] = {}
        self._last_sizes = Sizes({})
        with self._gpu:
            self._runner = CudaRunner(shared)
        self._stream = self._runner.own_stream
        self._performer = Performer(self._runner, profiles) if self._program.script else None

    def run(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        given = outputs or {}
        tensors = checks.in_order(self._program.inputs, feeds)
        checks.check_names("output", self._names[len(tensors) :], given)
        with self._lock, self._gpu:
            self._runner.use(self._stream)
            views = [self._input(*pair) for pair in zip(self._program.inputs, tensors, strict=True)]
            if self._performer:
                held = self._performed(self._performer, views)
                shapes = tuple(x.shape for x in held)
            else:
                plan = self._plan(tuple(x.shape for x in views))
                shapes = plan.output_shapes
            stays = any(isinstance(x, DeviceView) for x in views)
            new: Any = functools.partial(DeviceTensor, self._gpu) if stays else np.empty
            results = {}
            for port, shape in zip(self._program.outputs, shapes, strict=True):
                name = port.buffer.name
                results[name] = given[name] if name in given else new(shape, port.buffer.dtype)
                views.append(self._output(port, results[name], shape))
            if self._performer:
                self._deliver(held, views)
            else:
                staged = [n for n, x in enumerate(views) if not _is_in_place(x)]
                self._start(plan, [*map(_address, views)], staged)
            self._runner.wait(self._last_sizes)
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
                views = self._queued_inputs(tensors, stream)
                if self._performer:
                    self._runner.use(self._stream if stream is None else stream)
                    held = self._performed(self._performer, views)
                    views += self._queued_outputs(tensors, tuple(x.shape for x in held), stream)
                    self._deliver(held, views)
                    return
                shapes = tuple(view.shape for view in views)
                views += self._queued_outputs(tensors, self._plan(shapes).output_shapes, stream)
                addresses = tuple(view.address for view in views)
                if layouts and len(self._checked) < MOST_LAYOUTS:
                    self._checked[layouts] = shapes
            self._runner.use(self._stream if stream is None else stream)
            staged = [n for n, x in enumerate(addresses) if x % VECTOR_BYTES]
            self._start(self._plan(shapes), addresses, staged)

    def synchronize(self) -> None:
        with self._lock, self._gpu:
            self._runner.wait(self._last_sizes)

    def _queued_inputs(self, tensors: list[Any], stream: int | None) -> list[DeviceView]:
        if stream is not None and not isinstance(stream, int):
            raise InputError(
                "stream must be a CUDA stream's handle",
                hint="in PyTorch, that is stream.cuda_stream",
            )
        pairs = zip(self._program.inputs, tensors, strict=False)
        return [self._device_input(*pair, self._ordering(stream)) for pair in pairs]

    def _queued_outputs(
        self, tensors: list[Any], shapes: _Shapes, stream: int | None
    ) -> list[DeviceView]:
        wanted = zip(self._program.outputs, tensors[-len(shapes) :], shapes, strict=True)
        return [self._device_output(*triple, self._ordering(stream)) for triple in wanted]

    def _ordering(self, stream: int | None) -> int:
        return self._stream if stream is None else NO_ORDERING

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

    # Programs of one stage

    def _plan(self, shapes: _Shapes) -> Plan:
        plans = self._runner.plans
        if plan := plans.pop(shapes, None):  # put back last, so that it is the last to be dropped
            plans[shapes] = plan
            return plan
        return self._runner.plan(shapes, 0, bind_inputs(self._program, self._profiles, shapes))

    def _start(self, plan: Plan, places: Sequence[int], staged: list[int]) -> None:
        """Queue a run. The `staged` tensors, on the host or misaligned, go through a copy."""
        self._last_sizes, count, sizes = plan.sizes, len(self._program.inputs), plan.port_bytes
        checks.check_apart(self._ports, places, sizes, count)
        addresses = list(places)
        for n in staged:
            addresses[n] = self._staged(self._ports[n].buffer, sizes[n])
            if n < count:
                self._runner.copy(addresses[n], places[n], sizes[n])
        plan.start(addresses)
        for n in staged:
            if n >= count:
                self._runner.copy(places[n], addresses[n], sizes[n])

    def _staged(self, buffer: Buffer, size: int) -> int:
        if buffer not in self._staging or self._staging[buffer].size < size:
            self._staging[buffer] = Allocation(self._gpu, size)
        return self._staging[buffer].address

    # Programs with a script

    def _performed(self, performer: Performer, inputs: Sequence[_View]) -> list[Held]:
        def held(view: _View) -> Held:
            if not isinstance(view, DeviceView):
                return self._runner.upload(view)
            if _is_in_place(view):
                return Held(*view)
            aligned = self._runner.empty(view.dtype, view.shape)
            self._runner.copy(aligned.address, view.address, _bytes(view))
            return aligned

        results = performer.perform([*map(held, inputs)])
        self._last_sizes = performer.sizes
        return results

    def _deliver(self, results: list[Held], views: Sequence[_View]) -> None:
        """`views` are the inputs, and then the places for the results."""
        places, sizes = [*map(_address, views)], [*map(_bytes, views)]
        count = len(self._program.inputs)
        checks.check_apart(self._ports, places, sizes, count)
        for result, place, size in zip(results, places[count:], sizes[count:], strict=True):
            self._runner.copy(place, result.address, size)


def _address(view: _View) -> int:
    return view.address if isinstance(view, DeviceView) else view.ctypes.data


def _bytes(view: _View) -> int:
    return math.prod(view.shape) * view.dtype.itemsize


def _is_in_place(view: _View) -> bool:
    return isinstance(view, DeviceView) and view.address % VECTOR_BYTES == 0
