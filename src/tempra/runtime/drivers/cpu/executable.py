"""A program that is linked into this process, with its weights prepared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tempra.program.records import STATUS, buffers_of
from tempra.runtime.claims import Share
from tempra.runtime.devices import MOST_CLUSTERS
from tempra.runtime.drivers.cpu.context import CpuContext
from tempra.runtime.drivers.cpu.host import core_clusters, usable_cores
from tempra.runtime.drivers.cpu.linking import LinkedCode
from tempra.runtime.drivers.cpu.memory import address_of, allocate
from tempra.runtime.drivers.cpu.paging import PagedWeights
from tempra.runtime.drivers.cpu.runner import CpuRunner
from tempra.runtime.drivers.cpu.steps import LinkedSteps
from tempra.runtime.drivers.cpu.thread_pool import PoolShare, ThreadPool
from tempra.runtime.execution.shapes import Sizes, fault_error
from tempra.runtime.execution.streaming import Residency, side_by_side
from tempra.runtime.tensors.dlpack import TensorView
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dtypes import Array


class CpuExecutable:
    def __init__(
        self, residency: Residency, weights: Mapping[str, Array], threads: int | None
    ) -> None:
        self.program = program = residency.program
        code = program.code
        cores = usable_cores()
        self._threads, self._budget = threads or cores, max(cores, threads or 1)
        names = {x.function.name for step in (*code.prepare, *code.steps) for x in step.launches}
        library = LinkedCode(code.binaries[1:], names)

        constants: dict[Buffer, Array] = {}
        for buffer in buffers_of((*code.steps, *code.prepare)):
            if buffer.role in (Role.WEIGHT, Role.LITERAL):
                source = weights if buffer.role is Role.WEIGHT else program.literals
                constants[buffer] = np.require(source[buffer.name], buffer.dtype, ["C", "A"])
        constants |= _room_for([b for b in residency.resident if b.role is Role.PREPARED])
        paged = PagedWeights(residency.streamed) if residency.streamed else None
        for buffer, room in paged.arrays.items() if paged else ():
            if buffer in constants:
                room[: constants[buffer].nbytes] = constants[buffer].reshape(-1).view(np.uint8)
            constants[buffer] = room
        passing = [b for b in buffers_of(code.prepare) if b.is_constant and b not in constants]
        constants |= PagedWeights(passing).arrays if paged else _room_for(passing)
        self._prepare(LinkedSteps(code.prepare, library, constants, [STATUS]))
        self._residency, self._paged = residency, paged
        if paged:
            paged.forget()

        self._stages = []
        for stage in program.stages:
            ports, activations = ([x.buffer for x in xs] for xs in (stage.ports, stage.placements))
            leading = [*ports, STATUS, *activations]
            self._stages.append(LinkedSteps(stage.steps, library, constants, leading))

    def context(
        self, profiles: Sequence[int], share: Share, memory: TensorView | None = None
    ) -> CpuContext:
        runner = CpuRunner(
            self._residency, self._stages, self._pool_share(share), memory, self._paged
        )
        return CpuContext(runner, profiles)

    def _pool_share(self, share: Share) -> PoolShare:
        binary = self.program.code.binaries[0]
        if share is None:
            return PoolShare(ThreadPool.shared(binary), self._threads, self._budget)
        cores = frozenset[int]().union(*(core_clusters(MOST_CLUSTERS)[n] for n in share))
        budget = min(len(cores), self._budget)
        return PoolShare(ThreadPool.shared(binary, cores), min(self._threads, budget), budget)

    def _prepare(self, steps: LinkedSteps) -> None:
        sizes, status = Sizes({}), np.zeros(2, np.int64)
        cells = steps.cells(sizes)
        cells[0] = address_of(status)
        steps.job(self._pool_share(None), sizes, cells).run()
        if status[0]:
            raise fault_error(self.program, sizes, *status.tolist())


def _room_for(buffers: Sequence[Buffer]) -> dict[Buffer, Array]:
    """Side by side, in order of use, so that a kernel prefetches for the next."""
    starts, size = side_by_side(buffers)
    memory = allocate(size, "the prepared weights")
    return {buffer: memory[start:] for buffer, start in starts.items()}
