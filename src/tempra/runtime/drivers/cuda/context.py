"""A context on a GPU: from the caller's tensors to a runner's addresses, and back."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tempra.errors import InputError
from tempra.program.records import Port
from tempra.runtime.devices import CPU, Device
from tempra.runtime.drivers.cuda.memory import Allocation, pool_of
from tempra.runtime.drivers.cuda.runner import CudaRunner, Shared
from tempra.runtime.drivers.interface import DeviceContext
from tempra.runtime.execution.interpreter import ScriptInterpreter
from tempra.runtime.execution.runner import Plan, TensorHandle
from tempra.runtime.execution.shapes import Sizes, bind_inputs
from tempra.runtime.tensors import feeds as checks
from tempra.runtime.tensors.dlpack import NO_ORDERING, TensorView, device_of
from tempra.runtime.tensors.tensor import (
    Tensor,
    address_and_layout,
    check_stream,
    mark_exported,
    view_of,
)
from tempra.symbolic.buffer import Buffer

MOST_LAYOUTS = 4096
VECTOR_BYTES = 16  # kernels are compiled for addresses that are multiples of this

_Shapes = tuple[tuple[int, ...], ...]


class CudaContext(DeviceContext):
    def __init__(self, shared: Shared, profiles: Sequence[int], memory: TensorView | None) -> None:
        self._gpu, self._program, self._profiles = shared.gpu, shared.program, profiles
        self._device = Device("cuda", self._gpu.ordinal)
        self._ports = (*self._program.inputs, *self._program.outputs)
        self._input_names = [port.buffer.name for port in self._program.inputs]
        self._output_names = [port.buffer.name for port in self._program.outputs]
        self._checked: dict[Hashable, _Shapes] = {}  # by the layouts of the tensors
        self._staging: dict[Buffer, Allocation] = {}
        self._last_sizes = Sizes({})
        with self._gpu:
            self._runner = CudaRunner(shared, profiles, memory)
        self._stream = self._runner.own_stream
        self._interpreter = (
            ScriptInterpreter(self._runner, profiles) if self._program.script else None
        )

    def run(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        tensors = checks.in_order(self._program.inputs, feeds)
        with self._gpu:
            self._use(self._stream)
            views = [*map(self._input, self._program.inputs, tensors)]
            if self._interpreter:
                held = self._interpreted(self._interpreter, views)
                shapes = tuple(x.shape for x in held)
            else:
                plan = self._plan(tuple(x.shape for x in views))
                shapes = plan.output_shapes
            given = (
                {} if outputs is None else checks.allocated(self._program.outputs, shapes, outputs)
            )
            new = self._new_tensor if any(x.device != CPU for x in views) else np.empty
            results = {}
            for port, shape in zip(self._program.outputs, shapes, strict=True):
                name = port.buffer.name
                results[name] = given[name] if name in given else new(shape, port.buffer.dtype)
                views.append(self._output(port, results[name], shape))
            if self._interpreter:
                self._deliver(held, views)
            else:
                self._start(plan, views)
            self._finish()
        return results

    def enqueue(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any], stream: int | None
    ) -> None:
        try:  # the usual case, in as few microseconds as may be
            tensors = [*map(feeds.get, self._input_names), *map(outputs.get, self._output_names)]
            addresses, layouts = zip(*map(address_and_layout, tensors))  # noqa: B905 - pairs; strict is slower
            key = layouts, len(feeds), len(outputs)
        except (AttributeError, RuntimeError):
            addresses, key = (), None
        plan = self._runner.plans.get(self._checked.get(key)) if type(stream) is int else None
        with self._gpu:
            if plan is None or stream is None or math.gcd(*addresses) % VECTOR_BYTES:
                self._check_and_enqueue(feeds, outputs, stream, key)
                return
            checks.check_apart(self._ports, addresses, plan.port_bytes, len(feeds))
            self._runner.use(stream, self.is_idle)
            self.is_idle, self._last_sizes = False, plan.sizes
            plan.start(addresses)

    def _check_and_enqueue(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any], stream: int | None, key: Any
    ) -> None:
        tensors = checks.in_order(self._program.inputs, feeds)
        checks.in_order(self._program.outputs, outputs, "output")
        check_stream(stream)
        self._use(self._stream if stream is None else stream)
        ordering = self._stream if stream is None else NO_ORDERING
        pairs = zip(self._program.inputs, tensors, strict=True)
        views = [mark_exported(self._device_input(*pair, ordering)) for pair in pairs]
        if self._interpreter:
            held = self._interpreted(self._interpreter, views)
            views += self._queued_outputs(outputs, tuple(x.shape for x in held), ordering)
            self._deliver(held, views)
            return
        plan = self._plan(shapes := tuple(view.shape for view in views))
        views += self._queued_outputs(outputs, plan.output_shapes, ordering)
        if key and len(self._checked) < MOST_LAYOUTS:
            self._checked[key] = shapes
        self._start(plan, views)

    def synchronize(self) -> None:
        if not self.is_idle:
            with self._gpu:
                self._finish()

    def retire(self) -> None:
        if not self.is_idle:
            with self._gpu:
                self._use(self._stream)
                self._finish()

    def _use(self, stream: int) -> None:
        self._runner.use(stream, self.is_idle)
        self.is_idle = False

    def _finish(self) -> None:
        self._runner.wait(self._last_sizes)
        self.is_idle = True

    def _queued_outputs(
        self, given: Mapping[str, Any], shapes: _Shapes, stream: int
    ) -> list[TensorView]:
        tensors = checks.allocated(self._program.outputs, shapes, given)
        return [
            mark_exported(self._device_output(port, tensors[port.buffer.name], shape, stream))
            for port, shape in zip(self._program.outputs, shapes, strict=True)
        ]

    def _new_tensor(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        view = TensorView(0, dtype, shape, self._device, None)
        block = pool_of(self._gpu.ordinal).take(view.nbytes)
        return Tensor._over(TensorView(block.address, dtype, shape, self._device, block))

    def _input(self, port: Port, tensor: Any) -> TensorView:
        if device_of(tensor) == CPU:
            return TensorView.of(checks.host_input(port, tensor))
        return self._device_input(port, tensor, self._stream)

    def _output(self, port: Port, tensor: Any, shape: tuple[int, ...]) -> TensorView:
        if device_of(tensor) == CPU:
            return TensorView.of(checks.host_output(port, tensor, shape))
        return self._device_output(port, tensor, shape, self._stream)

    def _device_input(self, port: Port, tensor: Any, stream: int) -> TensorView:
        view = self._on_device(port, tensor, stream)
        if view.dtype != port.buffer.dtype:
            raise InputError(
                f"input {port.buffer.name!r} must be {port.buffer.dtype}, not {view.dtype}",
                hint="tensors on the GPU are read in place, so convert it first",
            )
        return view

    def _device_output(
        self, port: Port, tensor: Any, shape: tuple[int, ...], stream: int
    ) -> TensorView:
        view = self._on_device(port, tensor, stream)
        checks.check_output(port, view.dtype, view.shape, shape)
        return view

    def _on_device(self, port: Port, tensor: Any, stream: int) -> TensorView:
        if device_of(tensor) != self._device:
            raise InputError(f"{port.buffer.name!r} is not on the engine's device, {self._device}")
        return view_of(repr(port.buffer.name), tensor, stream)

    # Programs of one stage

    def _plan(self, shapes: _Shapes) -> Plan:
        plans = self._runner.plans
        if plan := plans.pop(shapes, None):  # put back last, so that it is the last to be dropped
            plans[shapes] = plan
            return plan
        return self._runner.plan(shapes, 0, bind_inputs(self._program, self._profiles, shapes))

    def _start(self, plan: Plan, views: Sequence[TensorView]) -> None:
        """Queue a run. Tensors that are on the host or misaligned go through a copy."""
        places = [x.address for x in views]
        staged = [n for n, x in enumerate(views) if not _is_in_place(x)]
        self._last_sizes, count, sizes = plan.sizes, len(self._program.inputs), plan.port_bytes
        checks.check_apart(self._ports, places, sizes, count)
        addresses = places.copy()
        for n in staged:
            addresses[n] = self._staged(self._ports[n].buffer, sizes[n])
            if n < count:
                self._runner.copy(addresses[n], places[n], sizes[n])
        plan.start(tuple(addresses))
        for n in staged:
            if n >= count:
                self._runner.copy(places[n], addresses[n], sizes[n])

    def _staged(self, buffer: Buffer, size: int) -> int:
        old = self._staging.get(buffer)
        if old is None or old.size < size:  # a mask may grow at every step
            self._staging[buffer] = Allocation(self._gpu, max(size, 2 * old.size if old else 4096))
        return self._staging[buffer].address

    # Programs with a script

    def _interpreted(
        self, interpreter: ScriptInterpreter, inputs: Sequence[TensorView]
    ) -> list[TensorHandle]:
        def held(view: TensorView) -> TensorHandle:
            if view.device == CPU:
                return self._runner.upload(view.owner)
            if _is_in_place(view):
                return TensorHandle(view.address, view.dtype, view.shape, view.owner)
            aligned = self._runner.empty(view.dtype, view.shape)
            self._runner.copy(aligned.address, view.address, view.nbytes)
            return aligned

        results = interpreter.run([*map(held, inputs)])
        self._last_sizes = interpreter.sizes
        return results

    def _deliver(self, results: list[TensorHandle], views: Sequence[TensorView]) -> None:
        """`views` are the inputs, and then the places for the results."""
        places, sizes = [x.address for x in views], [x.nbytes for x in views]
        count = len(self._program.inputs)
        checks.check_apart(self._ports, places, sizes, count)
        for result, place, size in zip(results, places[count:], sizes[count:], strict=True):
            self._runner.copy(place, result.address, size)


def _is_in_place(view: TensorView) -> bool:
    return view.device != CPU and view.address % VECTOR_BYTES == 0
