"""Stages as jobs for the thread team, over tensors in host memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from tempra.program.records import Program
from tempra.runtime.drivers.cpu.memory import address_of, allocate, allocate_roomy, out_of_memory
from tempra.runtime.drivers.cpu.paging import PagedWeights
from tempra.runtime.drivers.cpu.steps import LinkedSteps
from tempra.runtime.drivers.cpu.thread_pool import PoolShare
from tempra.runtime.execution.runner import WHOLE, Rows, Runner, Start, TensorHandle
from tempra.runtime.execution.shapes import Sizes, fault_error
from tempra.runtime.execution.streaming import Residency
from tempra.runtime.tensors.dlpack import TensorView
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dtypes import Array, DType


class HostRunner(Runner):
    """A runner whose memory is the host's, and whose work is done by the time that it is queued."""

    def __init__(self, program: Program, memory: TensorView | None = None) -> None:
        super().__init__(program, memory and memory.nbytes)
        self._arena = memory.array() if memory else allocate(0, "the activations")

    def _new_arena(self, size: int) -> int:
        self._arena = allocate_roomy(size, "the activations")
        return self._arena.size

    @property
    def arena(self) -> int:
        return address_of(self._arena)

    def wait(self, sizes: Sizes) -> None:
        pass

    def empty(self, dtype: DType, shape: tuple[int, ...]) -> TensorHandle:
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


class CpuRunner(HostRunner):
    def __init__(
        self,
        residency: Residency,
        stages: Sequence[LinkedSteps],
        pool_share: PoolShare,
        memory: TensorView | None,
        paged: PagedWeights | None,
    ) -> None:
        super().__init__(residency.program, memory)
        self._residency, self._stages, self._pool_share, self._paged = (
            residency,
            stages,
            pool_share,
            paged,
        )
        self._status = np.zeros(2, np.int64)

    def _bound(
        self, stage: int, sizes: Sizes, offsets: dict[Buffer, int], rounds: int, part: slice = WHOLE
    ) -> Start:
        steps, ports = self._stages[stage], len(self.program.stages[stage].ports)
        cells, arena, status = steps.cells(sizes), self.arena, self._status.data
        own = [address_of(self._status), *(arena + offset for offset in offsets.values())]
        cells[ports:][: len(own)] = own
        if rounds == 1:
            segments = self._residency.segments(stage) if self._paged else [(part, [])]
            jobs = [(steps.job(self._pool_share, sizes, cells, some), x) for some, x in segments]
        else:
            cells = np.concatenate([np.zeros((rounds - 1) * ports, np.int64), cells])
            jobs = [(steps.repeated_job(self._pool_share, sizes, cells, ports, rounds), [])]
        run = self._paged.paced(jobs) if self._paged else jobs[0][0].run
        places, program = cells[: rounds * ports], self.program

        def start(addresses: Sequence[int]) -> None:
            places[:], status[0] = addresses, 0
            run()
            if status[0]:
                raise fault_error(program, sizes, *status)

        return start


def new_array(dtype: DType, shape: tuple[int, ...], purpose: str) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise out_of_memory(math.prod(shape) * dtype.itemsize, purpose) from error
