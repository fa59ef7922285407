"""A context on the CPU: from the caller's arrays to a runner's addresses, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tempra.runtime.drivers.cpu.memory import address_of
from tempra.runtime.drivers.cpu.runner import HostRunner, new_array
from tempra.runtime.drivers.interface import DeviceContext
from tempra.runtime.execution.interpreter import ScriptInterpreter
from tempra.runtime.execution.shapes import bind_inputs
from tempra.runtime.tensors import feeds as checks
from tempra.symbolic.dtypes import Array

Shapes = tuple[tuple[int, ...], ...]


class CpuContext(DeviceContext):
    def __init__(self, runner: HostRunner, profiles: Sequence[int]) -> None:
        self._runner, self._program, self._profiles = runner, runner.program, profiles
        self._interpreter = ScriptInterpreter(runner, profiles) if self._program.script else None
        self._inputs = [(port.buffer.name, port.buffer.dtype) for port in self._program.inputs]
        self._output_names = [port.buffer.name for port in self._program.outputs]
        self._output_types = [port.buffer.dtype for port in self._program.outputs]
        self._purposes = [f"output {name!r}" for name in self._output_names]

    def run(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        inputs = self._as_they_are(feeds) or self._converted(feeds)
        if self._interpreter:
            return self._interpreted(self._interpreter, inputs, outputs)
        shapes, runner = tuple([array.shape for array in inputs]), self._runner
        plan = runner.plans.get(shapes) or runner.plan(
            shapes, 0, bind_inputs(self._program, self._profiles, shapes)
        )
        results, named = self._room_for(plan.output_shapes, inputs, outputs)
        plan.start([*map(address_of, inputs + results)])
        return named

    def _interpreted(
        self, interpreter: ScriptInterpreter, inputs: list[Array], given: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        held = interpreter.run([*map(self._runner.upload, inputs)])
        results = [self._runner.download(x, interpreter.sizes) for x in held]
        if given is None and len({*map(id, results)} - {*map(id, inputs)}) == len(results):
            return dict(zip(self._output_names, results, strict=True))
        targets, named = self._room_for(tuple(x.shape for x in results), inputs, given)
        for target, result in zip(targets, results, strict=True):
            target[...] = result
        return named

    def _as_they_are(self, feeds: Mapping[str, Any]) -> list[Array] | None:
        """The feeds, in the usual case that kernels can read them all in place."""
        if type(feeds) is not dict or len(feeds) != len(self._inputs):
            return None
        arrays = []
        for name, dtype in self._inputs:
            array = feeds.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype:
                return None
            flags = array.flags
            if not (flags.c_contiguous and flags.aligned):
                return None
            arrays.append(array)
        return arrays

    def _converted(self, feeds: Mapping[str, Any]) -> list[Array]:
        ports = self._program.inputs
        return list(map(checks.host_input, ports, checks.in_order(ports, feeds)))

    def _room_for(
        self, shapes: Shapes, inputs: list[Array], given: Mapping[str, Any] | None
    ) -> tuple[list[Array], dict[str, Any]]:
        """An array for each output, the caller's own or a new one, and the outputs by name."""
        if given is None:
            results = [*map(new_array, self._output_types, shapes, self._purposes)]
            return results, dict(zip(self._output_names, results))  # noqa: B905 - it costs 0.3 us
        given = checks.allocated(self._program.outputs, shapes, given)
        results = [
            checks.host_output(port, given[name], shape)
            if (name := port.buffer.name) in given
            else new_array(port.buffer.dtype, shape, purpose)
            for port, shape, purpose in zip(
                self._program.outputs, shapes, self._purposes, strict=True
            )
        ]
        arrays, ports = inputs + results, (*self._program.inputs, *self._program.outputs)
        sizes = [array.nbytes for array in arrays]
        checks.check_apart(ports, [*map(address_of, arrays)], sizes, len(inputs))
        return results, dict(zip(self._output_names, results, strict=True)) | given
