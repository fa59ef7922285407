"""What the runtime asks of a device. Drivers deal in addresses, and know nothing of tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from tempra.program.records import Target
from tempra.runtime.execution.arguments import ArgumentTable
from tempra.runtime.execution.runner import DeviceMemory, Event, Runner
from tempra.runtime.execution.streaming import Residency
from tempra.symbolic.dtypes import Array

MOST_CLUSTERS = 8
DEFAULT_STREAM = 1  # CUDA's handle, and DLPack's number, for the legacy default stream

Share: TypeAlias = tuple[int, ...] | None  # the clusters that a run uses, or None for them all


class Executable(Protocol):
    """A program that is linked on one device, with its weights prepared. It never changes."""

    tables: Sequence[ArgumentTable]  # one for each stage
    threads: int  # the most that each have scratch space of their own

    def runner(self, profiles: Sequence[int], share: Share, memory: DeviceMemory | None) -> Runner:
        """One for the shapes of these profiles. The caller's `memory` is for its activations."""


class Driver(ABC):
    """One device. `with driver:` makes it the calling thread's current one."""

    shares_host_memory: bool  # Its kernels read arrays, and stored weights, where they lie.
    has_streams: bool  # It can queue work, and return before that is done.
    vector_bytes: int  # Its kernels need the address of an input or output to be a multiple.
    target_name: str | None  # What to compile for, or None if the back end can tell.

    def __enter__(self) -> None:  # noqa: B027 - a default
        pass

    def __exit__(self, *_: object) -> None:  # noqa: B027 - a default
        pass

    # What it is

    @property
    @abstractmethod
    def model(self) -> str: ...

    @abstractmethod
    def total_bytes(self) -> int: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def cluster_sizes(self) -> tuple[int, ...]:
        """How many cores or multiprocessors each cluster has."""

    # Programs

    @abstractmethod
    def runs(self, target: Target) -> bool: ...

    @abstractmethod
    def link(
        self, residency: Residency, weights: Mapping[str, Array], threads: int | None
    ) -> Executable: ...

    def bench(self) -> Any:
        """A `backends.interface.Bench` for the tuner, or None if nothing is tuned by timing."""
        return None

    # Memory

    @abstractmethod
    def allocate(self, size: int) -> DeviceMemory:
        """Memory for a tensor. If it has a flag `is_exported`, that delays its reuse."""

    @abstractmethod
    def allocate_zeros(self, size: int) -> DeviceMemory: ...

    @abstractmethod
    def allocate_pinned(self, size: int) -> DeviceMemory:
        """Host memory that the device copies from and to at full speed."""

    def check_range(self, address: int, size: int) -> None:  # noqa: B027 - a default
        """Refuse addresses that are not the device's, if it can tell."""

    def trim(self) -> None:  # noqa: B027 - a default
        """Give back the memory that is kept for reuse."""

    # Streams. For `copy`, `is_capturing` and `finish`, the device must be current.

    @property
    def copy_stream(self) -> int:
        """The stream for copies, and for other libraries' tensors, when no other is at hand."""
        return 0

    @abstractmethod
    def copy(self, target: int, source: int, size: int, stream: int, origin: Driver) -> None:
        """Queue a copy. `origin` is the device with the source: this one, unless it is a peer."""

    @abstractmethod
    def record(self, stream: int) -> Event:
        """An event after what is queued on a stream by now."""

    def is_capturing(self, stream: int) -> bool:
        """Whether the stream's work goes into a CUDA graph, and is not done now."""
        return False

    def finish(self, stream: int) -> None:  # noqa: B027 - a default
        """Wait for a stream's work."""

    def synchronize(self) -> None:  # noqa: B027 - a default
        """Wait for all the work on the device, whoever queued it."""
