"""The host's processor as a device. Its work is done by the time that it is queued."""

from __future__ import annotations

import ctypes
import logging
from collections.abc import Mapping

from tempra import host
from tempra.program.records import Target
from tempra.runtime.drivers.cpu.executable import CpuExecutable
from tempra.runtime.drivers.cpu.host import core_clusters, processor_name, runs_here
from tempra.runtime.drivers.cpu.memory import allocate
from tempra.runtime.drivers.interface import MOST_CLUSTERS, Driver
from tempra.runtime.execution.runner import address_of
from tempra.runtime.execution.streaming import Residency
from tempra.symbolic.dtypes import Array

log = logging.getLogger("tempra")


class _HostBlock:
    def __init__(self, size: int) -> None:
        self._bytes = allocate(size, "the tensor")
        self.address, self.nbytes = address_of(self._bytes), size


class _PastEvent:
    stream = 0

    def precede(self, stream: int) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def raise_fault(self) -> None:
        pass


class CpuDriver(Driver):
    shares_host_memory, has_streams, vector_bytes, target_name = True, False, 1, None

    @property
    def model(self) -> str:
        return processor_name()

    def total_bytes(self) -> int:
        return host.total_bytes()

    def free_bytes(self) -> int:
        return host.free_bytes()

    def cluster_sizes(self) -> tuple[int, ...]:
        return tuple(map(len, core_clusters(MOST_CLUSTERS)))

    def runs(self, target: Target) -> bool:
        return runs_here(target)

    def link(
        self, residency: Residency, weights: Mapping[str, Array], threads: int | None
    ) -> CpuExecutable:
        return CpuExecutable(residency, weights, threads)

    def allocate(self, size: int) -> _HostBlock:
        return _HostBlock(size)

    def allocate_zeros(self, size: int) -> _HostBlock:
        return _HostBlock(size)  # New pages are zero.

    def allocate_pinned(self, size: int) -> _HostBlock:
        log.info("the memory is not pinned, since there is no GPU to pin it for")
        return _HostBlock(size)

    def copy(self, target: int, source: int, size: int, stream: int, origin: Driver) -> None:
        ctypes.memmove(target, source, size)

    def record(self, stream: int) -> _PastEvent:
        return _PastEvent()
