"""Stages as CUDA graphs, over tensors in a GPU's memory. The GPU must be current in all calls."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import numpy as np
from cuda.bindings import driver as cu

from tempra.errors import ShapeError
from tempra.program.records import ALIGNMENT, STATUS, Program, buffers_of
from tempra.runtime.devices import Device
from tempra.runtime.drivers.cuda.direct import sleep
from tempra.runtime.drivers.cuda.gpu import Gpu, call
from tempra.runtime.drivers.cuda.kernels import BoundLaunch, LoadedKernels
from tempra.runtime.drivers.cuda.memory import Allocation, Status, copy
from tempra.runtime.drivers.cuda.prefetcher import WeightPrefetcher
from tempra.runtime.drivers.cuda.replay import Replay
from tempra.runtime.execution.footprint import arena_bytes
from tempra.runtime.execution.runner import WHOLE, Rows, Runner, Start, TensorHandle
from tempra.runtime.execution.shapes import Sizes, fault_error
from tempra.runtime.execution.streaming import Residency
from tempra.runtime.tensors.dlpack import TensorView
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dtypes import Array, DType

LEAST_HEADROOM, MOST_HEADROOM = 2**20, 2**28
SMALL_SHARE = 1 / 128  # of a GPU's memory
HEAD_START_MICROSECONDS = 200


@dataclass(frozen=True)
class Shared:
    """What all the contexts of an engine have in common."""

    gpu: Gpu
    program: Program
    library: LoadedKernels
    constants: dict[Buffer, int]  # those that are streamed lie in pinned host memory
    residency: Residency
    memory: object


@dataclass
class _Queue:
    """The stream in use. Plans refer to this, so that they do not keep their runner alive."""

    stream: int


class _Loan:
    """Memory that goes back to its pool at once: whatever takes it next is queued later."""

    def __init__(self, memory: Allocation, pool: list[Allocation]) -> None:
        self.memory, self._pool = memory, pool

    def __del__(self) -> None:
        self._pool.append(self.memory)


class CudaRunner(Runner):
    def __init__(self, shared: Shared, profiles: Sequence[int], memory: TensorView | None) -> None:
        """The caller's `memory` holds the scratch space for streamed weights, then the arena."""
        scratch = shared.residency.scratch_bytes
        if memory and memory.nbytes < scratch:
            raise ShapeError(
                f"weight streaming alone needs {scratch:,} bytes of a context's memory"
            )
        super().__init__(shared.program, memory and memory.nbytes - scratch)
        self._shared, self._gpu, self._profiles = shared, shared.gpu, profiles
        self.device = Device("cuda", self._gpu.ordinal)
        self.own_stream = self._gpu.stream(self)
        self._queue = _Queue(self.own_stream)
        self._arena: Allocation | TensorView | None = memory and memory._replace(
            address=memory.address + scratch
        )
        self._prefetcher = None
        if scratch:
            self._scratch = room = memory or Allocation(self._gpu, scratch)
            self._prefetcher = WeightPrefetcher(
                self._gpu, shared.residency, shared.constants, room.address
            )
        self._status = Status(self._gpu, len(self.program.code.faults))
        self._state = {
            buffer: Allocation(self._gpu, Sizes({}).bytes(buffer)).cleared(self.own_stream)
            for buffer in buffers_of(self.program.code.steps)
            if buffer.role is Role.STATE and buffer != STATUS
        }
        self._pools: defaultdict[int, list[Allocation]] = defaultdict(list)
        # Or else a loan in a garbage cycle would be freed, and then put back in its pool.
        self._lendable: list[Allocation] = []
        call(cu.cuStreamSynchronize, self.own_stream)

    def use(self, stream: int, is_idle: bool) -> None:
        """Queue what follows on this stream."""
        if stream != self._queue.stream:
            if not is_idle:  # runs share the arena, and the other stream may be gone
                self._gpu.synchronize()
            self._queue.stream = stream

    def wait(self, sizes: Sizes) -> None:
        call(cu.cuStreamSynchronize, self._queue.stream)
        if failure := self._status.take():
            raise fault_error(self.program, sizes, *failure)

    def _new_arena(self, size: int) -> int:
        """Growing drops every graph, so it takes room to grow further, and may take it all."""
        if self._arena is not None:
            self._arena = None  # frees it first
            bounds = (arena_bytes(self.program, self.program.profiles[n]) for n in self._profiles)
            most = max(math.inf if bound is None else bound for bound in bounds)
            roomy = size + min(size // 2 + LEAST_HEADROOM, MOST_HEADROOM)
            is_small = most <= SMALL_SHARE * self._gpu.memory_bytes
            size = max(size, int(most if is_small else min(roomy, most)))
        self._arena = Allocation(self._gpu, size)
        return size

    def _bound(
        self, stage: int, sizes: Sizes, offsets: dict[Buffer, int], rounds: int, part: slice = WHOLE
    ) -> Start:
        steps = self.program.stages[stage]
        ports = {port.buffer: number for number, port in enumerate(steps.ports)}
        addresses = {
            **self._shared.constants,
            **dict.fromkeys(ports, 0),
            **{buffer: memory.address for buffer, memory in self._state.items()},
            **{buffer: self.arena + offset for buffer, offset in offsets.items()},
            STATUS: self._status.address,
        }
        chosen = {n: x for n, step in enumerate(steps.steps[part]) if (x := sizes.launch(step))}
        deliveries = self._prefetcher.deliveries(stage, list(chosen)) if self._prefetcher else ()
        library, launches = self._shared.library, []
        for first in range(0, rounds * len(ports), len(ports)):
            for launch, delivery in zip_longest(chosen.values(), deliveries):
                if delivery:
                    addresses |= delivery.addresses
                bound = BoundLaunch(launch, library, sizes, addresses.__getitem__, delivery)
                moving = [(first + ports[b], word) for b, word in bound.slots if b in ports]
                launches.append((bound, moving))
        replay, queue = Replay(self._gpu, self.own_stream, launches), self._queue
        return lambda places: replay.start(queue.stream, places)

    @property
    def arena(self) -> int:
        return self._arena.address if self._arena else 0

    @property
    def stream(self) -> int:
        return self._queue.stream

    def timed(self, start: Start, addresses: Sequence[int]) -> float:
        """The stream first sleeps, so that the host's time in queueing the work is not counted."""
        stream, (began, ended) = self._queue.stream, self._events
        sleep(stream, HEAD_START_MICROSECONDS)
        call(cu.cuEventRecord, began, stream)
        start(addresses)
        call(cu.cuEventRecord, ended, stream)
        call(cu.cuEventSynchronize, ended)
        return float(call(cu.cuEventElapsedTime, began, ended)) / 1e3

    @cached_property
    def _events(self) -> list[object]:
        return [self._gpu.event(self) for _ in range(2)]

    def empty(self, dtype: DType, shape: tuple[int, ...]) -> TensorHandle:
        size = max(math.prod(shape) * dtype.itemsize, ALIGNMENT)
        size += -size % (1 << size.bit_length() - 2)  # two pools for each doubling
        pool = self._pools[size]
        if not pool:
            self._lendable.append(Allocation(self._gpu, size))
            pool.append(self._lendable[-1])
        loan = _Loan(pool.pop(), pool)
        return TensorHandle(loan.memory.address, dtype, shape, loan)

    def upload(self, array: Array) -> TensorHandle:
        tensor = self.empty(array.dtype, array.shape)
        self.copy(tensor.address, array.ctypes.data, array.nbytes)
        tensor.host = array
        return tensor

    def download(self, tensor: TensorHandle, sizes: Sizes) -> Array:
        if tensor.host is None:
            array = np.empty(tensor.shape, tensor.dtype)
            self.copy(array.ctypes.data, tensor.address, array.nbytes)
            self.wait(sizes)
            tensor.host = array
        return tensor.host

    def copy(self, target: int, source: int, size: int) -> None:
        copy(target, source, size, self._queue.stream)

    def copy_rows(self, target: Rows, source: Rows, count: int, size: int) -> None:
        if count == 1 or not count * size:
            self.copy(target[0], source[0], count * size)
            return
        plan = cu.CUDA_MEMCPY2D()
        plan.srcMemoryType = plan.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
        (plan.dstDevice, plan.dstPitch), (plan.srcDevice, plan.srcPitch) = target, source
        plan.Height, plan.WidthInBytes = count, size
        call(cu.cuMemcpy2DAsync, plan, self._queue.stream)
