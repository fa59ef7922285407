"""The sequence of a run, on any device: check the tensors, find a plan, launch it, and wait."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np

from tempra.errors import DeviceError, InputError
from tempra.program.plugin_call import plugin_calls
from tempra.program.records import Port
from tempra.runtime.devices import CPU, Device
from tempra.runtime.drivers.interface import Share
from tempra.runtime.execution.limits import MemoryLimit
from tempra.runtime.execution.probe import Probe
from tempra.runtime.execution.runner import (
    Plan,
    Runner,
    TensorHandle,
    address_of,
    checked_layout,
    new_array,
)
from tempra.runtime.execution.shapes import Sizes, bind_inputs
from tempra.runtime.execution.streaming import Residency
from tempra.runtime.feedback import Feedback
from tempra.runtime.repeats import MOST_LAYOUTS, RepeatedRuns
from tempra.runtime.scripts.interpreter import ScriptInterpreter
from tempra.runtime.tensors import feeds as checks
from tempra.runtime.tensors.dlpack import NO_ORDERING, TensorView, device_of
from tempra.runtime.tensors.tensor import (
    Tensor,
    addresses_and_key,
    check_stream,
    note_queued,
    order_after_earlier_uses,
    view_of,
)
from tempra.symbolic.dtypes import Array

Shapes: TypeAlias = tuple[tuple[int, ...], ...]
Operand: TypeAlias = "Array | TensorView"  # An array is on the host, and a view on the device.


class _Mode(Enum):
    WAITED = auto()  # `run`, which also takes tensors on the host
    ON_OWN_STREAM = auto()  # `enqueue` with no stream
    ON_CALLERS_STREAM = auto()  # `enqueue` on a stream in whose order the tensors are ready


_WAITED, _ON_OWN_STREAM, _ON_CALLERS_STREAM = _Mode  # A global is found faster than a member.


class LinkedProgram:
    """A program on a device, with one set of weights and with its plugins made."""

    def __init__(
        self,
        device: Device,
        residency: Residency,
        weights: Mapping[str, Array],
        threads: int | None,
    ) -> None:
        if any(plugin_calls(residency.program.script)):
            from tempra.runtime.scripts.plugin_calls import make_plugins

            make_plugins(residency.program, device)
        self._device, self._executable = device, device.link(residency, weights, threads)
        self._program = residency.program

    def bytes_at(self, sizes: Sizes) -> int:
        """The memory that a run of a program with no script takes."""
        layout = checked_layout(self._program, self._executable.tables[0], sizes)
        return layout.inner_bytes(self._executable.threads) + layout.output_bytes

    def context(
        self, profiles: Sequence[int], share: Share, memory: TensorView | None = None
    ) -> DeviceContext:
        """One that takes the shapes of any of these profiles. `memory` is for its activations."""
        runner = self._executable.runner(profiles, share, memory)
        return DeviceContext(self._device, runner, profiles)


class DeviceContext:
    """Runs on one set of weights and one share of a device, for one thread at a time."""

    def __init__(self, device: Device, runner: Runner, profiles: Sequence[int]) -> None:
        self.runner, self.device, self._driver = runner, device, device.driver
        self._program, self._profiles = runner.program, profiles
        program = runner.program
        self._interpreter = ScriptInterpreter(device, runner, profiles) if program.script else None
        self._sizes = Sizes({})  # of the latest run
        self._repeats: RepeatedRuns | None = RepeatedRuns(device, runner, self._interpreter)
        self._expose(program.inputs, program.outputs)

    def _expose(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        """Say which of the program's ports the caller has tensors for."""
        self._inputs, self._outputs, self._ports = inputs, outputs, (*inputs, *outputs)
        self._input_types = [(port.buffer.name, port.buffer.dtype) for port in inputs]
        self._input_names = [port.buffer.name for port in inputs]
        self._output_names = [port.buffer.name for port in outputs]
        self._output_types = [port.buffer.dtype for port in outputs]
        self._purposes = [f"output {name!r}" for name in self._output_names]
        self._feedback = Feedback(self._program, self._input_names, self._output_names)
        self._checked: dict[Hashable, Shapes] = {}  # by the layouts of the tensors

    def attach(self, probe: Probe) -> None:
        """Report to a probe. The context must not have run yet."""
        self.runner.instrument = probe.bind

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        names: Collection[str] | None = None,
        max_bytes: int | None = None,
    ) -> dict[str, Any]:
        """Give the outputs of these `names`, by default all. Those in `outputs` are put there."""
        runner = self.runner
        runner.limit = None if max_bytes is None else MemoryLimit(max_bytes)
        if not self._driver.has_streams:
            return self._queue(feeds, outputs, names, _WAITED)[0]
        repeats = self._repeats if outputs is None and names is None else None
        with self._driver:
            runner.use(None)
            try:
                if repeats and (queued := repeats.queue(feeds)):
                    self._sizes, results = queued
                else:
                    results, operands = self._queue(feeds, outputs, names, _WAITED)
                    if repeats and operands and type(operands[0]) is TensorView:
                        repeats.remember(feeds)
            except BaseException:
                runner.mark(self._sizes)  # Later work must follow whatever was queued.
                raise
            runner.wait(self._sizes)
        return results

    def enqueue(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any], stream: int | None
    ) -> None:
        self._check_stream(stream)
        runner, inputs = self.runner, len(self._input_names)
        # Most calls repeat a layout that was checked before, and take a few microseconds.
        tensors, addresses, feeds_key = addresses_and_key(feeds, self._input_names)
        results, places, outputs_key = addresses_and_key(outputs, self._output_names)
        tensors, addresses = tensors + results, addresses + places
        key = feeds_key and outputs_key and (feeds_key, outputs_key)
        runner.limit, views = None, list[Any]()
        with self._driver:
            plan = None if stream is None else runner.cached_plan(self._checked.get(key))
            runner.use(stream)
            try:
                if (
                    plan
                    and math.gcd(*addresses) % self._driver.vector_bytes == 0
                    and checks.are_apart(addresses, plan.layout.port_bytes)
                ):
                    views = [x._view if type(x) is Tensor else None for x in tensors]
                    self._order(views, inputs, follows_caller=False)
                    self._sizes = plan.layout.sizes
                    plan.start(addresses)
                    return
                views = self._queue_unwaited(feeds, outputs, stream)
                if key and not self._interpreter and len(self._checked) < MOST_LAYOUTS:
                    self._checked[key] = tuple(view.shape for view in views[:inputs])
            finally:
                note_queued(views, inputs, runner.mark(self._sizes))

    def _check_stream(self, stream: int | None) -> None:
        if not self._driver.has_streams:
            raise DeviceError(
                "enqueue needs an engine on a GPU", hint="on the CPU, call run or run_async"
            )
        check_stream(stream)

    def _queue_unwaited(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any], stream: int | None
    ) -> list[Any]:
        checks.in_order(self._outputs, outputs, "output")
        mode = _ON_OWN_STREAM if stream is None else _ON_CALLERS_STREAM
        return self._queue(feeds, outputs, None, mode)[1]

    def check(self) -> None:
        if self.runner.has_fault:  # The rest of that run may report more, so it is waited for.
            with self._driver:
                self.runner.use(None)
                self.runner.wait()

    def synchronize(self) -> None:
        if self.runner.was_captured:
            self.retire()
        elif not self.runner.is_idle:
            with self._driver:
                self.runner.wait()

    def retire(self) -> None:
        """Wait for what was enqueued, on streams that the caller may have destroyed since."""
        if self.runner.was_captured or not self.runner.is_idle:
            with self._driver:
                self.runner.use(None)
                self.runner.wait()

    def _queue(
        self,
        feeds: Mapping[str, Any],
        given: Mapping[str, Any] | None,
        names: Collection[str] | None,
        mode: _Mode,
    ) -> tuple[dict[str, Any], list[Any]]:
        """Queue a run. It gives the outputs by name, and an operand or None for each port."""
        inputs: list[Any] | None = self._plain_arrays(feeds) if mode is _WAITED else None
        is_on_device = False
        if inputs is None:
            pairs = zip(self._inputs, checks.in_order(self._inputs, feeds), strict=True)
            inputs = [self._input(port, tensor, mode) for port, tensor in pairs]
            if is_on_device := any(type(x) is TensorView for x in inputs):
                self._order(inputs, len(inputs), mode is not _ON_CALLERS_STREAM)

        held: list[TensorHandle] | None = None
        if self._interpreter:
            held = self._interpret(self._interpreter, [*map(self._handle, inputs)])
            self._sizes, shapes = self._interpreter.sizes, tuple(x.shape for x in held)
        else:
            plan, shapes = self._plan(tuple([x.shape for x in inputs]))
            self._sizes = plan.layout.sizes

        places: list[Any]
        if given is None and names is None and not is_on_device:
            if held and (arrays := self._unshared_arrays(held, inputs)):
                return dict(zip(self._output_names, arrays, strict=True)), []
            places = [*map(new_array, self._output_types, shapes, self._purposes)]
            results = dict(zip(self._output_names, places))  # noqa: B905 - for speed
        else:
            results = self._results(shapes, given, names, is_on_device)
            places = [
                self._output(port, results[name], shape, mode)
                if (name := port.buffer.name) in results
                else None
                for port, shape in zip(self._outputs, shapes, strict=True)
            ]
            if given:
                shared = self._feedback.shared(inputs, places)
                apart = [None if n in shared else x for n, x in enumerate(inputs)]
                checks.check_apart(self._ports, apart + places, len(inputs))
                self._order(places, 0, mode is not _ON_CALLERS_STREAM)
                if held:
                    held = self._feedback.results_apart(self.runner, shared, inputs, held)
                elif shared:
                    plan, inputs = self._feedback.untangled(
                        self.runner, self._driver, plan, shared, inputs, places
                    )

        operands = inputs + places
        if held is None:
            if names is not None:  # The kernels still need somewhere to write the other outputs.
                for n, (dtype, shape) in enumerate(zip(self._output_types, shapes, strict=True)):
                    if places[n] is None:
                        operands[len(inputs) + n] = self.runner.allocate(dtype, shape)
            self._launch(plan, operands)
        else:
            for place, result in zip(places, held, strict=True):
                if place is not None:
                    self.runner.copy(address_of(place), result.address, place.nbytes)
        return results, operands

    # A run with a state has its own versions of these three.

    def _plan(self, shapes: Shapes) -> tuple[Plan, Shapes]:
        """The plan for inputs of these shapes, and the shapes of the outputs."""
        plan = self.runner.cached_plan(shapes) or self.runner.new_plan(
            shapes, 0, bind_inputs(self._program, self._profiles, shapes)
        )
        return plan, plan.layout.output_shapes

    def _launch(self, plan: Plan, operands: list[Any]) -> None:
        self.runner.launch(plan, operands)

    def _interpret(
        self, interpreter: ScriptInterpreter, inputs: list[TensorHandle]
    ) -> list[TensorHandle]:
        return interpreter.run(inputs)

    def _order(self, operands: Sequence[Any], inputs: int, follows_caller: bool) -> None:
        # A captured graph's work is ordered by the caller, who replays it.
        if self._driver.has_streams and not self.runner.is_capturing:
            order_after_earlier_uses(operands, inputs, self.runner.stream, follows_caller)

    # Inputs

    def _plain_arrays(self, feeds: Mapping[str, Any]) -> list[Array] | None:
        """The feeds, in the usual case that they are arrays which need no conversion."""
        if type(feeds) is not dict or len(feeds) != len(self._input_types):
            return None
        arrays = []
        for name, dtype in self._input_types:
            array = feeds.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype:
                return None
            flags = array.flags
            if not (flags.c_contiguous and flags.aligned):
                return None
            arrays.append(array)
        return arrays

    def _input(self, port: Port, tensor: Any, mode: _Mode) -> Operand:
        # A copy from the host is read as it is queued, so a graph could not repeat it.
        is_array = type(tensor) is np.ndarray and not self.runner.is_capturing
        if is_array or (mode is _WAITED and device_of(tensor) == CPU):
            return checks.host_input(port, tensor)
        view = self._on_device(port, tensor, mode)
        if view.dtype != port.buffer.dtype:
            raise InputError(
                f"input {port.buffer.name!r} must be {port.buffer.dtype}, not {view.dtype}",
                hint="tensors on the GPU are read in place, so convert it first",
            )
        return view

    def _on_device(self, port: Port, tensor: Any, mode: _Mode) -> TensorView:
        if type(tensor) is Tensor and tensor._view.device == self.device:
            return tensor._view
        if (device := device_of(tensor)) != self.device:
            raise InputError(
                f"{port.buffer.name!r} is not on the engine's device, {self.device}, "
                f"but on {device}"
            )
        stream = NO_ORDERING if mode is _ON_CALLERS_STREAM else self.runner.stream
        return view_of(repr(port.buffer.name), tensor, stream)

    def _handle(self, operand: Operand) -> TensorHandle:
        """An input as a script takes it."""
        if isinstance(operand, np.ndarray):
            return self.runner.upload(operand)
        if operand.address % self._driver.vector_bytes == 0:
            return TensorHandle(operand.address, operand.dtype, operand.shape, operand.owner)
        aligned = self.runner.empty(operand.dtype, operand.shape)
        self.runner.copy(aligned.address, operand.address, operand.nbytes)
        return aligned

    # Outputs

    def _unshared_arrays(self, held: list[TensorHandle], inputs: list[Array]) -> list[Any] | None:
        """A script's results in place, if they are on the host and none is another or an input."""
        if not self._driver.shares_host_memory:
            return None
        arrays = [x.host for x in held]
        distinct = {*map(id, arrays)} - {id(None), *map(id, inputs)}
        return arrays if len(distinct) == len(arrays) else None

    def _results(
        self,
        shapes: Shapes,
        given: Mapping[str, Any] | None,
        names: Collection[str] | None,
        is_on_device: bool,
    ) -> dict[str, Any]:
        """A tensor for each output that is wanted: the caller's own, or a new one."""
        given = {} if given is None else checks.allocated(self._outputs, shapes, given)
        results = {}
        outputs = zip(self._output_names, self._output_types, shapes, self._purposes, strict=True)
        for name, dtype, shape, purpose in outputs:
            if name in given:
                results[name] = given[name]
            elif names is None or name in names:
                results[name] = (
                    Tensor._new(self.device, dtype, shape)
                    if is_on_device
                    else new_array(dtype, shape, purpose)
                )
        return results

    def _output(self, port: Port, tensor: Any, shape: tuple[int, ...], mode: _Mode) -> Operand:
        if mode is _WAITED and (type(tensor) is np.ndarray or device_of(tensor) == CPU):
            return checks.host_output(port, tensor, shape)
        view = self._on_device(port, tensor, mode)
        checks.check_output(port, view.dtype, view.shape, shape)
        return view
