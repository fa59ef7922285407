"""A program that is linked into this process, with its weights prepared."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tempra.graph.buffer import Buffer, Role
from tempra.graph.dtypes import Array
from tempra.plan.program import STATUS, Program, buffers_of
from tempra.runtime.cpu.context import CpuContext
from tempra.runtime.cpu.host import usable_cores
from tempra.runtime.cpu.library import Library
from tempra.runtime.cpu.memory import address_of, allocate
from tempra.runtime.cpu.runner import CpuRunner
from tempra.runtime.cpu.steps import LinkedSteps
from tempra.runtime.cpu.team import Crew, Team
from tempra.runtime.shapes import Sizes, aligned, fault_error


class CpuExecutable:
    device = "cpu"

    def __init__(self, program: Program, weights: Mapping[str, Array], threads: int | None) -> None:
        self.program, code = program, program.code
        cores = usable_cores()
        self.threads = threads or cores
        self._budget = max(cores, self.threads)
        team, *kernels = code.binaries
        self._team = Team.shared(team)
        names = {x.function.name for step in (*code.prepare, *code.steps) for x in step.launches}
        library = Library(kernels, names)

        for_runs, for_preparing = buffers_of(code.steps), buffers_of(code.prepare)
        constants: dict[Buffer, Array] = {}
        for buffer in (*for_runs, *for_preparing):
            if buffer.role in (Role.WEIGHT, Role.LITERAL):
                source = weights if buffer.role is Role.WEIGHT else program.literals
                constants[buffer] = np.require(source[buffer.name], buffer.dtype, ["C", "A"])
        constants |= _room_for(for_runs)
        constants |= _room_for(buffer for buffer in for_preparing if buffer not in constants)
        self._prepare(LinkedSteps(code.prepare, library, constants, [STATUS]))

        self._stages = []
        for stage in program.stages:
            ports, activations = ([x.buffer for x in xs] for xs in (stage.ports, stage.placements))
            leading = [*ports, STATUS, *activations]
            self._stages.append(LinkedSteps(stage.steps, library, constants, leading))

    def context(self, profiles: Sequence[int]) -> CpuContext:
        return CpuContext(CpuRunner(self.program, self._stages, self._crew()), profiles)

    def _crew(self) -> Crew:
        return Crew(self._team, self.threads, self._budget)

    def _prepare(self, steps: LinkedSteps) -> None:
        sizes, status = Sizes({}), np.zeros(2, np.int64)
        cells = steps.cells(sizes)
        cells[0] = address_of(status)
        steps.job(self._crew(), sizes, cells).run()
        if status[0]:
            raise fault_error(self.program, sizes, *status.tolist())


def _room_for(buffers: Iterable[Buffer]) -> dict[Buffer, Array]:
    """The prepared buffers side by side, in order of use, so a kernel prefetches for the next."""
    prepared = [buffer for buffer in buffers if buffer.role is Role.PREPARED]
    sizes = Sizes({})
    starts = [0, *itertools.accumulate(aligned(sizes.bytes(buffer)) for buffer in prepared)]
    memory = allocate(starts[-1], "the prepared weights")
    return {buffer: memory[start:] for buffer, start in zip(prepared, starts, strict=False)}
