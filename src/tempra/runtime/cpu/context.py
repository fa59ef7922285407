"""One caller's activations, and a job for each shape that it has lately run."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tempra.graph.dtypes import Array
from tempra.plan.program import Port, Program
from tempra.runtime import feeds as checks
from tempra.runtime.context import MOST_SHAPES, Context
from tempra.runtime.cpu.memory import address_of, allocate, allocate_roomy, out_of_memory
from tempra.runtime.cpu.steps import LinkedSteps
from tempra.runtime.cpu.team import Crew, Job
from tempra.runtime.shapes import Sizes, arrange, fault_error, resolve

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class _Plan:
    """Everything that follows from the shapes of the inputs."""

    sizes: Sizes
    outputs: list[tuple[Port, tuple[int, ...]]]
    cells: memoryview  # the inputs' addresses come first, then the outputs'
    job: Job


class CpuContext(Context):
    def __init__(
        self, program: Program, profiles: Sequence[int], steps: LinkedSteps, crew: Crew
    ) -> None:
        self._program, self._profiles, self._steps, self._crew = program, profiles, steps, crew
        self._inputs = [(port.buffer.name, port.buffer.dtype) for port in program.inputs]
        self._output_names = [port.buffer.name for port in program.outputs]
        self._status = np.zeros(2, np.int64)
        self._arena = allocate(0, "the activations")
        self._plans: dict[Shapes, _Plan] = {}
        self._lock = threading.Lock()

    def run(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        inputs = self._as_they_are(feeds) or self._converted(feeds)
        shapes = tuple([array.shape for array in inputs])
        with self._lock:
            plan = self._plans.get(shapes) or self._plan(shapes)
            if outputs is None:
                results = [self._new_output(*output) for output in plan.outputs]
            else:
                results = self._given_outputs(plan, inputs, outputs)
            for number, array in enumerate(inputs + results):
                plan.cells[number] = address_of(array)
            self._status[0] = 0
            plan.job.run()
            if self._status[0]:
                raise fault_error(self._program, plan.sizes, *self._status.tolist())
        named = dict(zip(self._output_names, results))  # noqa: B905 - the keyword costs 0.3 us
        return named if outputs is None else named | dict(outputs)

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

    @staticmethod
    def _new_output(port: Port, shape: tuple[int, ...]) -> Array:
        try:
            return np.empty(shape, port.buffer.dtype)
        except MemoryError as error:
            size = int(np.prod(shape)) * port.buffer.dtype.itemsize
            raise out_of_memory(size, f"output {port.buffer.name!r}") from error

    def _given_outputs(
        self, plan: _Plan, inputs: list[Array], given: Mapping[str, Any]
    ) -> list[Array]:
        checks.check_names("output", self._output_names, given)
        results = [
            checks.host_output(port, given[name], shape)
            if (name := port.buffer.name) in given
            else self._new_output(port, shape)
            for port, shape in plan.outputs
        ]
        arrays, ports = inputs + results, (*self._program.inputs, *self._program.outputs)
        sizes = [array.nbytes for array in arrays]
        checks.check_apart(ports, [*map(address_of, arrays)], sizes, len(inputs))
        return results

    def _plan(self, shapes: Shapes) -> _Plan:
        program = self._program
        sizes = resolve(program, self._profiles, shapes)
        offsets, size = arrange(program.placements, sizes)
        if size > self._arena.size:
            self._arena = allocate_roomy(size, "the activations")
            self._plans.clear()
        if len(self._plans) == MOST_SHAPES:
            del self._plans[next(iter(self._plans))]

        cells, arena = self._steps.cells(sizes), address_of(self._arena)
        own = [address_of(self._status), *(arena + offset for offset in offsets.values())]
        cells[len(program.inputs) + len(program.outputs) :][: len(own)] = own
        outputs = [(port, sizes.shape(port.shape)) for port in program.outputs]
        plan = _Plan(sizes, outputs, cells.data, self._steps.job(self._crew, sizes, cells))
        self._plans[shapes] = plan
        return plan
