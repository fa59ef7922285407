"""Stages as launches on a CUDA stream, over tensors in a GPU's memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from cuda.bindings import driver as cu

from tempra.errors import DeviceError, ShapeError
from tempra.program.records import STATUS
from tempra.runtime.drivers.cuda.direct import library, pointer, sleep
from tempra.runtime.drivers.cuda.events import CudaEvent, FaultStatus, WorkQueue
from tempra.runtime.drivers.cuda.gpu import Gpu, call
from tempra.runtime.drivers.cuda.kernels import Launcher, LoadedKernels
from tempra.runtime.drivers.cuda.memory import Allocation, FreeList, PoolBlock, copy, pool_of
from tempra.runtime.drivers.cuda.prefetcher import WeightPrefetcher
from tempra.runtime.drivers.cuda.replay import Replay
from tempra.runtime.execution.arguments import WHOLE, ArgumentTable, StageLayout
from tempra.runtime.execution.footprint import arena_bytes
from tempra.runtime.execution.runner import (
    DeviceMemory,
    Plan,
    PortMemory,
    Rows,
    Runner,
    Start,
    TensorHandle,
    address_of,
    new_array,
)
from tempra.runtime.execution.shapes import Sizes
from tempra.runtime.execution.streaming import Residency
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dtypes import Array, DType

VECTOR_BYTES = 16  # Kernels are compiled for addresses that are multiples of this.
LEAST_HEADROOM, MOST_HEADROOM = 2**20, 2**28
SMALL_SHARE = 1 / 128  # of a GPU's memory
HEAD_START_MICROSECONDS = 200


@dataclass(frozen=True)
class LoadedProgram:
    """What all the runners of an engine have in common."""

    residency: Residency
    tables: Sequence[ArgumentTable]
    kernels: LoadedKernels
    constants: dict[Buffer, int]  # Those that are streamed lie in pinned host memory.
    memory: object


@dataclass(slots=True)
class _QueuedReplay:
    replay: Replay
    queue: WorkQueue

    def __call__(self, addresses: Sequence[int]) -> None:
        self.replay.start(self.queue.stream, addresses, self.queue.is_capturing)


class CudaRunner(Runner):
    def __init__(
        self, gpu: Gpu, loaded: LoadedProgram, profiles: Sequence[int], memory: DeviceMemory | None
    ) -> None:
        """The caller's `memory` holds the scratch space for streamed weights, then the arena."""
        program, scratch = loaded.residency.program, loaded.residency.scratch_bytes
        if memory and memory.nbytes < scratch:
            raise ShapeError(
                f"weight streaming alone needs {scratch:,} bytes of a context's memory"
            )
        super().__init__(program, loaded.tables, memory.nbytes - scratch if memory else None)
        self._gpu, self._profiles = gpu, profiles
        self._status = FaultStatus(gpu, program)
        self._queue = WorkQueue(gpu, self._status)
        self._arena_memory, self._arena = memory, memory.address + scratch if memory else 0
        self._staging: dict[int, Allocation] = {}  # by port
        self._dropped = FreeList()
        self._captured: list[object] = []  # memory that the caller's graphs may use
        self._prefetcher = None
        if scratch:
            self._scratch = room = memory or Allocation(gpu, scratch)
            self._prefetcher = WeightPrefetcher(
                gpu, loaded.residency, loaded.constants, room.address
            )

        fixed = dict.fromkeys(buffer for table in self.tables for buffer in table.fixed)
        self._state = {
            buffer: Allocation(gpu, Sizes({}).bytes(buffer)).cleared(self.stream)
            for buffer in fixed
            if buffer.role is Role.STATE and buffer != STATUS
        }
        call(cu.cuStreamSynchronize, self.stream)
        own = {buffer: memory.address for buffer, memory in self._state.items()}
        lookup = (loaded.constants | own | {STATUS: self._status.address}).__getitem__
        self._launchers = [Launcher(gpu, loaded.kernels, x, lookup) for x in self.tables]
        gpu.own(self, _finish, (gpu, self._queue, self._dropped, loaded))

    # Plans

    def _new_arena(self, size: int) -> int:
        """Growing drops every graph, so it takes room to grow further, and may take it all."""
        if self._arena_memory is not None:
            self._retire(self._arena_memory)
            self._arena_memory, self._arena = None, 0  # This frees it before the next is taken.
            bounds = (arena_bytes(self.program, self.program.profiles[n]) for n in self._profiles)
            most = max(math.inf if bound is None else bound for bound in bounds)
            roomy = size + min(size // 2 + LEAST_HEADROOM, MOST_HEADROOM)
            is_small = most <= SMALL_SHARE * self._gpu.memory_bytes
            size = max(size, int(most if is_small else min(roomy, most)))
        self._arena_memory = Allocation(self._gpu, size)
        self._arena = self._arena_memory.address
        return size

    def _retire(self, memory: object) -> None:
        """Make it safe to drop memory that earlier work has used."""
        if self.was_captured:
            self._captured.append(memory)
        else:
            call(cu.cuStreamSynchronize, self.stream)

    @property
    def arena(self) -> int:
        return self._arena

    def bind(self, layout: StageLayout, rounds: int, part: slice = WHOLE) -> Start:
        table, queue, prefetches = layout.table, self._queue, []
        if self._prefetcher:
            steps = [table.step_of[number] for number in layout.launches]
            prefetches = self._prefetcher.prefetches(table.stage, steps)
        replay = Replay(self._launchers[table.stage], layout, self._arena, rounds, part, prefetches)
        return _QueuedReplay(replay, queue)

    def rebind(self, start: Start, layout: StageLayout) -> Start:
        assert isinstance(start, _QueuedReplay)
        start.replay.resize(layout)
        return start

    def launch(self, plan: Plan, tensors: Sequence[PortMemory]) -> None:
        self.launch_among(plan, [0] * len(tensors), enumerate(tensors))

    def launch_among(
        self, plan: Plan, addresses: list[int], tensors: Iterable[tuple[int, PortMemory]]
    ) -> None:
        """Tensors that are on the host or misaligned go through a copy."""
        sizes, results = plan.layout.port_bytes, []
        inputs = len(sizes) - len(plan.layout.output_shapes)
        for number, tensor in tensors:
            address = address_of(tensor)
            if address % VECTOR_BYTES == 0 and not isinstance(tensor, np.ndarray):
                addresses[number] = address
                continue
            addresses[number] = staged = self._staged(number, sizes[number])
            if number < inputs:
                self.copy(staged, address, sizes[number])
            else:
                results.append((address, staged, sizes[number]))
        plan.start(addresses)
        for result in results:
            self.copy(*result)

    def _staged(self, port: int, size: int) -> int:
        old = self._staging.get(port)
        if old is None or old.nbytes < size:  # It doubles, since a mask may grow at every step.
            if old:
                self._retire(old)
            self._staging[port] = Allocation(self._gpu, max(size, 2 * old.nbytes if old else 4096))
        return self._staging[port].address

    # Streams

    @property
    def stream(self) -> int:
        return self._queue.stream

    @property
    def own_stream(self) -> int:
        return self._queue.own_stream

    def use(self, stream: int | None) -> None:
        queue = self._queue
        if stream is None and self.was_captured:  # The caller's graph may be running anywhere.
            self._gpu.synchronize()
        queue.use(queue.own_stream if stream is None else stream)
        self.is_idle, self.is_capturing = False, queue.is_capturing
        self.was_captured |= queue.is_capturing

    def follow(self, stream: int) -> None:
        if library().cuStreamQuery(pointer(stream)):  # Asking is quicker than an event.
            self._queue.follow(stream)

    def mark(self, sizes: Sizes) -> CudaEvent | None:
        self._status.sizes = sizes
        if not self.is_capturing:
            return self._queue.mark()
        self._queue.stream = self._queue.own_stream
        self.is_capturing = self._queue.is_capturing = False
        return None

    def wait(self, sizes: Sizes | None = None) -> None:
        self._refuse_capture()
        call(cu.cuStreamSynchronize, self.stream)
        self.is_idle, self._queue.last = True, None
        self._status.sizes = sizes or self._status.sizes
        self._status.check()

    @property
    def has_fault(self) -> bool:
        return bool(self._status.words[0])

    def _refuse_capture(self) -> None:
        if self.is_capturing:
            raise DeviceError(
                "this model's runs cannot be captured in a CUDA graph, since the host takes part: "
                "it has control flow, sizes from data, random numbers or a plugin on the host",
                hint="call enqueue outside the capture",
            )

    def timed(self, start: Start, addresses: Sequence[int]) -> float:
        """The stream first sleeps, so that the host's time in queueing the work is not counted."""
        began, ended = self._timers
        sleep(self.stream, HEAD_START_MICROSECONDS)
        began.record(self.stream)
        start(addresses)
        return ended.record(self.stream).seconds_since(began)

    @cached_property
    def _timers(self) -> list[CudaEvent]:
        return [CudaEvent(self._gpu, is_timed=True) for _ in range(2)]

    # The tensors between stages

    def allocate(self, dtype: DType, shape: tuple[int, ...]) -> TensorHandle:
        size = math.prod(shape) * dtype.itemsize
        memory: Allocation | PoolBlock
        if self.is_capturing:
            self._captured.append(memory := Allocation(self._gpu, size))
        else:
            pool, dropped = pool_of(self._gpu.ordinal), self._dropped
            memory = pool.take_dropped(size, dropped) or pool.take_on(self.stream, size, dropped)
        return TensorHandle(memory.address, dtype, shape, memory)

    def upload(self, array: Array) -> TensorHandle:
        self._refuse_capture()
        tensor = self.empty(array.dtype, array.shape)
        self.copy(tensor.address, array.ctypes.data, array.nbytes)
        tensor.host = array
        return tensor

    def download(self, tensor: TensorHandle, sizes: Sizes) -> Array:
        if tensor.host is None:
            self._refuse_capture()
            array = new_array(tensor.dtype, tensor.shape, "a tensor")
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
        call(cu.cuMemcpy2DAsync, plan, self.stream)


def _finish(remains: tuple[Gpu, WorkQueue, FreeList, LoadedProgram]) -> None:
    """Wait for the work of a runner that was dropped. Until then, this keeps its program alive."""
    gpu, queue, dropped, _ = remains
    if queue.last:
        queue.last.synchronize()
    if dropped.is_used:
        pool_of(gpu.ordinal).adopt(dropped)
