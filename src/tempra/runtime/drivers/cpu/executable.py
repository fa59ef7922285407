"""A program that is linked into this process, with its weights prepared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tempra.host import usable_cores
from tempra.program.records import buffers_of
from tempra.runtime.drivers.cpu.host import core_clusters
from tempra.runtime.drivers.cpu.linking import LinkedCode
from tempra.runtime.drivers.cpu.memory import allocate
from tempra.runtime.drivers.cpu.paging import PagedWeights
from tempra.runtime.drivers.cpu.runner import CpuRunner
from tempra.runtime.drivers.cpu.steps import LinkedSteps
from tempra.runtime.drivers.cpu.thread_pool import PoolShare, ThreadPool
from tempra.runtime.drivers.interface import MOST_CLUSTERS, Share
from tempra.runtime.execution.arguments import ArgumentTable, tables_of
from tempra.runtime.execution.runner import DeviceMemory
from tempra.runtime.execution.shapes import Sizes, fault_error
from tempra.runtime.execution.streaming import Residency, side_by_side
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dtypes import Array


class CpuExecutable:
    def __init__(
        self, residency: Residency, weights: Mapping[str, Array], threads: int | None
    ) -> None:
        self.program = program = residency.program
        code = program.code
        cores = usable_cores()
        self.threads, self._budget = threads or cores, max(cores, threads or 1)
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
        temporary = [b for b in buffers_of(code.prepare) if b.is_constant and b not in constants]
        constants |= PagedWeights(temporary).arrays if paged else _room_for(temporary)
        self._prepare(LinkedSteps(ArgumentTable(code.prepare), library, constants))
        self._residency, self._paged = residency, paged
        if paged:
            paged.drop_pages()

        self.tables: Sequence[ArgumentTable] = tables_of(program)
        self._stages = [LinkedSteps(table, library, constants) for table in self.tables]

    def runner(
        self, profiles: Sequence[int], share: Share, memory: DeviceMemory | None
    ) -> CpuRunner:
        return CpuRunner(
            self._residency, self._stages, self._pool_share(share), memory, self._paged
        )

    def _pool_share(self, share: Share) -> PoolShare:
        binary = self.program.code.binaries[0]
        if share is None:
            return PoolShare(ThreadPool.shared(binary), self.threads, self._budget)
        cores = frozenset[int]().union(*(core_clusters(MOST_CLUSTERS)[n] for n in share))
        budget = min(len(cores), self._budget)
        return PoolShare(ThreadPool.shared(binary, cores), min(self.threads, budget), budget)

    def _prepare(self, steps: LinkedSteps) -> None:
        sizes, status = Sizes({}), np.zeros(2, np.int64)
        layout = steps.table.layout(sizes)
        cells = steps.cells(layout, 0, status)
        steps.job(self._pool_share(None), layout, cells).run()
        if status[0]:
            raise fault_error(self.program, sizes, *status.tolist())


def _room_for(buffers: Sequence[Buffer]) -> dict[Buffer, Array]:
    """They lie side by side in order of use, so that a kernel's prefetches reach the next one's."""
    starts, size = side_by_side(buffers)
    memory = allocate(size, "the prepared weights")
    return {buffer: memory[start:] for buffer, start in starts.items()}
