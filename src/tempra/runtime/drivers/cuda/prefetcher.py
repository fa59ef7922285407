"""Weight streaming on a GPU: a second stream brings weights from pinned memory as kernels run."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tempra.runtime.drivers.cuda.events import CudaEvent
from tempra.runtime.drivers.cuda.gpu import Gpu
from tempra.runtime.drivers.cuda.memory import copy
from tempra.runtime.execution.streaming import Residency, size_of
from tempra.symbolic.buffer import Buffer


@dataclass
class Prefetch:
    """What comes before one launch: copies that may start now, and a wait for those it needs."""

    prefetcher: WeightPrefetcher
    addresses: dict[Buffer, int] = field(default_factory=dict)
    copies: list[tuple[int, int, int, CudaEvent]] = field(default_factory=list)
    arrival: CudaEvent | None = None

    def queue(self, stream: int) -> None:
        side, room_is_free = self.prefetcher.stream, self.prefetcher.room_is_free
        if self.copies:
            room_is_free.record(stream).precede(side)
        for target, source, size, arrival in self.copies:
            copy(target, source, size, side)
            arrival.record(side)
        if self.arrival is not None:
            self.arrival.precede(stream)


class WeightPrefetcher:
    def __init__(
        self, gpu: Gpu, residency: Residency, sources: Mapping[Buffer, int], scratch: int
    ) -> None:
        self._transfers, self._sources, self._scratch = residency.transfers, sources, scratch
        self.stream = gpu.stream(self)
        self.room_is_free, *self._arrivals = (
            CudaEvent(gpu) for _ in range(1 + max(map(len, self._transfers)))
        )

    def prefetches(self, stage: int, times: Sequence[int]) -> list[Prefetch]:
        """One for each of the stage's steps that runs, given their numbers."""
        prefetches, due = [Prefetch(self) for _ in times], 0
        for transfer, arrival in zip(self._transfers[stage], self._arrivals, strict=False):
            users = slice(
                bisect.bisect_left(times, transfer.first), bisect.bisect(times, transfer.last)
            )
            if not prefetches[users]:
                continue
            buffer, target = transfer.buffer, self._scratch + transfer.start
            due = max(due, bisect.bisect(times, transfer.after))
            prefetches[due].copies.append((target, self._sources[buffer], size_of(buffer), arrival))
            prefetches[users.start].arrival = arrival  # Copies arrive in order.
            for prefetch in prefetches[users]:
                prefetch.addresses[buffer] = target
        return prefetches
