"""A shortcut for `run` on a GPU's tensors that are laid out as those of an earlier run were.

The checks and a DLPack export of each tensor would take several times as long as a small kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tempra.runtime.devices import Device
from tempra.runtime.execution.runner import Runner, TensorHandle
from tempra.runtime.execution.shapes import Sizes
from tempra.runtime.scripts.interpreter import ScriptInterpreter
from tempra.runtime.tensors.dlpack import device_of, stream_finder
from tempra.runtime.tensors.tensor import Tensor, addresses_and_key, order_after_earlier_uses

MOST_LAYOUTS = 4096  # of tensors, which a context remembers having checked


class _Checked(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]
    streams: Sequence[Callable[[], int]]  # the current one of each other library
    has_own_tensors: bool


class RepeatedRuns:
    """The device must be current, and the runner on its stream."""

    def __init__(
        self, device: Device, runner: Runner, interpreter: ScriptInterpreter | None
    ) -> None:
        self._device, self._driver, self._runner = device, device.driver, runner
        self._interpreter = interpreter
        self._inputs = [port.buffer.name for port in runner.program.inputs]
        self._input_types = [port.buffer.dtype for port in runner.program.inputs]
        self._outputs = [port.buffer for port in runner.program.outputs]
        self._checked: dict[Hashable, _Checked] = {}

    def queue(self, feeds: Mapping[str, Any]) -> tuple[Sizes, dict[str, Tensor]] | None:
        """The sizes and the outputs of a queued run, or None if the feeds need the full checks."""
        tensors, addresses, key = addresses_and_key(feeds, self._inputs)
        runner, checked = self._runner, self._checked.get(key)
        if not checked or math.gcd(*addresses) % self._driver.vector_bytes:
            return None
        for current_stream in checked.streams:
            runner.follow(current_stream())
        if checked.has_own_tensors:
            views = [x._view for x in tensors if type(x) is Tensor]
            order_after_earlier_uses(views, len(views), runner.stream, follows_caller=True)
        if self._interpreter:
            inputs = map(TensorHandle, addresses, self._input_types, checked.shapes, tensors)
            results = self._copied(self._interpreter.run([*inputs]))
            return self._interpreter.sizes, results
        if not (plan := runner.cached_plan(checked.shapes)):
            return None
        results = {}
        for buffer, shape in zip(self._outputs, plan.layout.output_shapes):  # noqa: B905 - for speed
            results[buffer.name] = tensor = Tensor._new(self._device, buffer.dtype, shape)
            addresses += (tensor._view.address,)
        plan.start(addresses)
        return plan.layout.sizes, results

    def _copied(self, held: Sequence[TensorHandle]) -> dict[str, Tensor]:
        """A script's results may be its inputs, or each other."""
        results = {}
        for buffer, handle in zip(self._outputs, held, strict=True):
            results[buffer.name] = tensor = Tensor._new(self._device, buffer.dtype, handle.shape)
            self._runner.copy(tensor._view.address, handle.address, handle.nbytes)
        return results

    def remember(self, feeds: Mapping[str, Any]) -> None:
        """These feeds have passed the checks."""
        tensors, _, key = addresses_and_key(feeds, self._inputs)
        if not key or key in self._checked or len(self._checked) >= MOST_LAYOUTS:
            return
        kinds = {type(x) for x in tensors}
        streams = [stream_finder(kind, self._device) for kind in kinds - {Tensor}]
        if None not in streams and all(device_of(x) == self._device for x in tensors):
            shapes = tuple(tuple(x.shape) for x in tensors)
            self._checked[key] = _Checked(shapes, [*filter(None, streams)], Tensor in kinds)
