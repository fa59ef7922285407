"""Stages as jobs for the thread pool, over tensors in host memory."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from tempra.program.records import Program
from tempra.runtime.drivers.cpu.memory import allocate, allocate_roomy
from tempra.runtime.drivers.cpu.paging import PagedWeights
from tempra.runtime.drivers.cpu.steps import LinkedSteps
from tempra.runtime.drivers.cpu.thread_pool import JobLoop, PoolShare
from tempra.runtime.execution.arguments import WHOLE, ArgumentTable, StageLayout
from tempra.runtime.execution.runner import (
    DeviceMemory,
    Plan,
    PortMemory,
    Rows,
    Runner,
    RunRounds,
    Start,
    TensorHandle,
    address_of,
    new_array,
)
from tempra.runtime.execution.shapes import Sizes, fault_error
from tempra.runtime.execution.streaming import Residency
from tempra.symbolic.dtypes import Array, DType


class HostRunner(Runner):
    """A runner whose memory is the host's. By itself it only holds tensors, as for a plugin."""

    def __init__(
        self,
        program: Program,
        tables: Sequence[ArgumentTable] = (),
        memory: DeviceMemory | None = None,
    ) -> None:
        super().__init__(program, tables, memory.nbytes if memory else None)
        self._memory, self._arena = memory, allocate(0, "the activations")

    def _new_arena(self, size: int) -> int:
        self._arena = allocate_roomy(size, "the activations")
        return self._arena.size

    @property
    def arena(self) -> int:
        return self._memory.address if self._memory else address_of(self._arena)

    def bind(self, layout: StageLayout, rounds: int, part: slice = WHOLE) -> Start:
        raise AssertionError("only a subclass runs stages")

    def launch(self, plan: Plan, tensors: Sequence[PortMemory]) -> None:
        plan.start([*map(address_of, tensors)])

    def allocate(self, dtype: DType, shape: tuple[int, ...]) -> TensorHandle:
        return self.upload(new_array(dtype, shape, "a tensor"))

    def upload(self, array: Array) -> TensorHandle:
        return TensorHandle(address_of(array), array.dtype, array.shape, array, array)

    def download(self, tensor: TensorHandle, sizes: Sizes) -> Array:
        assert tensor.host is not None
        return tensor.host

    def copy_rows(self, target: Rows, source: Rows, count: int, size: int) -> None:
        def rows(address: int, step: int) -> Array:
            memory = (ctypes.c_uint8 * ((count - 1) * step + size)).from_address(address)
            return np.ndarray((count, size), np.uint8, memoryview(memory), 0, (step, 1))

        if count and size:
            rows(*target)[...] = rows(*source)

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)


class CpuRunner(HostRunner):
    def __init__(
        self,
        residency: Residency,
        stages: Sequence[LinkedSteps],
        pool: PoolShare,
        memory: DeviceMemory | None,
        paged: PagedWeights | None,
    ) -> None:
        super().__init__(residency.program, [stage.table for stage in stages], memory)
        self._residency, self._stages, self._pool, self._paged = residency, stages, pool, paged
        self.threads, self._status = pool.threads, np.zeros(2, np.int64)

    def bind(self, layout: StageLayout, rounds: int, part: slice = WHOLE) -> Start:
        stage, ports = layout.table.stage, len(layout.table.ports)
        steps, status = self._stages[stage], self._status.data
        cells = steps.cells(layout, self.arena, self._status)
        if rounds == 1:
            segments = self._residency.segments(stage) if self._paged else [(part, [])]
            jobs = [(steps.job(self._pool, layout, cells, some), x) for some, x in segments]
        else:
            cells = np.concatenate([np.zeros((rounds - 1) * ports, np.int64), cells])
            jobs = [(steps.repeated_job(self._pool, layout, cells, rounds), [])]
        run = self._paged.with_readahead(jobs) if self._paged else jobs[0][0].run
        places, program, sizes = cells[: rounds * ports], self.program, layout.sizes

        def start(addresses: Sequence[int]) -> None:
            places[:], status[0] = addresses, 0
            run()
            if status[0]:
                raise fault_error(program, sizes, *status)

        return start

    def bind_loop(self, layouts: Sequence[StageLayout]) -> RunRounds | None:
        if self._paged or self.instrument or not layouts:
            return None
        jobs = []
        for layout in layouts:
            steps = self._stages[layout.table.stage]
            cells = steps.cells(layout, self.arena, self._status)
            jobs.append((steps.job(self._pool, layout, cells), len(layout.table.ports)))
        loop, status = JobLoop(self._pool.pool, jobs, self._status), self._status.data

        def run(table: Array) -> tuple[int, bool]:
            status[0] = 0
            outcome = loop.run(table)
            if status[0]:
                raise fault_error(self.program, layouts[0].sizes, *status)
            return outcome

        return run
