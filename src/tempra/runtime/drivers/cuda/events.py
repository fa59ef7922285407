"""CUDA events, the status words of kernels' checks, and the stream that a runner queues work on."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable

from cuda.bindings import driver as cu

from tempra.errors import Error
from tempra.program.records import Program
from tempra.runtime.drivers.cuda.direct import library, pointer
from tempra.runtime.drivers.cuda.gpu import Gpu, call, call_directly, failure
from tempra.runtime.drivers.cuda.memory import Pinned
from tempra.runtime.execution.shapes import Sizes, fault_error

_PER_THREAD_STREAM = 2  # This handle means another stream in each thread.
_EVENTS_PER_QUEUE = 8


class FaultStatus:
    """Words in host memory that kernels' checks write to, so that reading them costs no copy."""

    def __init__(self, gpu: Gpu, program: Program) -> None:
        count = len(program.code.faults) + 1
        self._program, self._memory = program, Pinned(gpu, 8 * count)
        self.address, self.sizes = self._memory.address, Sizes({})  # those of the latest run
        self.words = (ctypes.c_int64 * count).from_address(self.address)
        self.words[0] = 0

    def check(self) -> None:
        """Raise the error of a check that has failed since the last call."""
        if code := self.words[0]:
            self.words[0] = 0
            raise fault_error(self._program, self.sizes, code, self.words[code])


class CudaEvent:
    def __init__(self, gpu: Gpu, status: FaultStatus | None = None, is_timed: bool = False) -> None:
        flags = 0 if is_timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._event = gpu.own(self, cu.cuEventDestroy, call(cu.cuEventCreate, flags))
        self._gpu, self._status, self._handle = gpu, status, pointer(int(self._event))
        self.stream = -1

    def record(self, stream: int) -> CudaEvent:
        if status := library().cuEventRecord(self._handle, pointer(stream)):
            raise failure("cuEventRecord", status)
        self.stream = stream
        return self

    def precede(self, stream: int) -> None:
        if stream != self.stream or stream == _PER_THREAD_STREAM:
            call_directly("cuStreamWaitEvent", pointer(stream), self._handle, 0)

    def synchronize(self) -> None:
        with self._gpu:
            call(cu.cuEventSynchronize, self._event)

    def raise_fault(self) -> None:
        if self._status:
            self._status.check()

    def seconds_since(self, start: CudaEvent) -> float:
        self.synchronize()
        milliseconds = ctypes.c_float()
        call_directly("cuEventElapsedTime", ctypes.byref(milliseconds), start._handle, self._handle)
        return milliseconds.value / 1e3


def is_capturing(stream: int) -> bool:
    state = ctypes.c_int()
    if status := library().cuStreamIsCapturing(pointer(stream), ctypes.byref(state)):
        raise failure("cuStreamIsCapturing", status)
    return bool(state.value)


class WorkQueue:
    """Keeps one runner's work in order as it moves from stream to stream.

    The caller may destroy a stream once `enqueue` has returned, so later work waits for an event,
    and never touches that stream. Plans refer to this, so that they do not keep their runner alive.
    """

    def __init__(self, gpu: Gpu, status: FaultStatus) -> None:
        self._gpu, self._status = gpu, status
        self.stream = self.own_stream = gpu.stream(self)
        self.is_capturing = False
        self.last: CudaEvent | None = None  # after the work that nobody has waited for
        # Tensors keep these. Recording one again only makes them wait for later work of this queue.
        events = (CudaEvent(gpu, status) for _ in range(_EVENTS_PER_QUEUE))
        self._next_event: Callable[[], CudaEvent] = itertools.cycle([*events]).__next__
        self._arrival = CudaEvent(gpu)

    def use(self, stream: int) -> None:
        self.is_capturing = stream != self.own_stream and is_capturing(stream)
        if self.last and (self.is_capturing or self._status.words[0]):
            self.last.synchronize()  # A graph cannot depend on work outside it.
            self.last = None
        if self.last:
            self.last.precede(stream)
        elif self._status.words[0]:
            self._raise_earlier_fault()
        self.stream = stream

    def follow(self, stream: int) -> None:
        """Make the work from now on wait for what is on another stream."""
        self._arrival.record(stream).precede(self.stream)

    def mark(self) -> CudaEvent:
        self.last = self._next_event().record(self.stream)
        return self.last

    def _raise_earlier_fault(self) -> None:
        try:
            self._status.check()
        except Error as error:
            error.hint = "that was in an earlier call of enqueue, whose results are wrong"
            raise
