"""Who may still be using a tensor's memory, so that the next use can wait for them."""

from __future__ import annotations

from enum import IntEnum

from tempra.runtime.execution.runner import Event


class Exposure(IntEnum):
    """What other code may have queued on the memory, which Tempra cannot see."""

    PRIVATE = 0  # nothing
    ADDRESS = 1  # It has the address. As in CUDA's own calls, the default stream's work counts.
    SHARED = 2  # A library or a CUDA graph has the memory, and may use it on any stream.


class MemoryUse:
    """The work that Tempra has queued on some memory and not waited for. Views share one."""

    __slots__ = ("_reads", "_writes", "exposure")

    def __init__(self, exposure: Exposure = Exposure.PRIVATE) -> None:
        self.exposure = exposure
        self._reads: dict[int, Event] = {}  # the latest on each stream
        self._writes: dict[int, Event] = {}

    def expose(self, exposure: Exposure) -> None:
        if exposure > self.exposure:
            self.exposure = exposure

    def note(self, event: Event, writes: bool) -> None:
        (self._writes if writes else self._reads)[event.stream] = event

    def precede(self, stream: int, writes: bool) -> None:
        """Make a stream wait until it can read the memory, or with `writes` change it."""
        if self._writes:
            for event in [*self._writes.values()]:  # a copy, since other threads may add to them
                event.precede(stream)
        if writes and self._reads:
            for event in [*self._reads.values()]:
                event.precede(stream)

    def wait(self) -> None:
        """Wait on the host for all of it."""
        for event in [*self._reads.values(), *self._writes.values()]:
            event.synchronize()

    def raise_fault(self) -> None:
        """Raise the error of a finished run that wrote here and failed a check."""
        for event in [*self._writes.values()]:
            event.raise_fault()
