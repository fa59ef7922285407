"""Weight streaming on a GPU: a second stream brings weights from pinned memory as kernels run."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cuda.bindings import driver as cu

from tempra.runtime.drivers.cuda.gpu import Gpu, call
from tempra.runtime.drivers.cuda.memory import copy
from tempra.runtime.execution.streaming import Residency, size_of
from tempra.symbolic.buffer import Buffer


@dataclass
class Prefetch:
    """What comes before one launch: copies that may start now, and a wait for those it needs."""

    prefetcher: WeightPrefetcher
    addresses: dict[Buffer, int] = field(default_factory=dict)
    copies: list[tuple[int, int, int, Any]] = field(default_factory=list)
    arrival: Any = None

    def queue(self, stream: int) -> None:
        side, room_is_free = self.prefetcher.stream, self.prefetcher.room_is_free
        if self.copies:
            call(cu.cuEventRecord, room_is_free, stream)
            call(cu.cuStreamWaitEvent, side, room_is_free, 0)
        for target, source, size, arrival in self.copies:
            copy(target, source, size, side)
            call(cu.cuEventRecord, arrival, side)
        if self.arrival is not None:
            call(cu.cuStreamWaitEvent, stream, self.arrival, 0)


class WeightPrefetcher:
    def __init__(
        self, gpu: Gpu, residency: Residency, sources: Mapping[Buffer, int], scratch: int
    ) -> None:
        self._transfers, self._sources, self._scratch = residency.transfers, sources, scratch
        self.stream = gpu.stream(self)
        flags = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.room_is_free, *self._arrivals = (
            gpu.event(self, flags) for _ in range(1 + max(map(len, self._transfers)))
        )

    def deliveries(self, stage: int, times: Sequence[int]) -> list[Prefetch]:
        """One for each of the stage's steps that runs, given their numbers."""
        deliveries, due = [Prefetch(self) for _ in times], 0
        for transfer, arrival in zip(self._transfers[stage], self._arrivals, strict=False):
            users = slice(
                bisect.bisect_left(times, transfer.first), bisect.bisect(times, transfer.last)
            )
            if not deliveries[users]:
                continue
            buffer, target = transfer.buffer, self._scratch + transfer.start
            due = max(due, bisect.bisect(times, transfer.after))
            deliveries[due].copies.append((target, self._sources[buffer], size_of(buffer), arrival))
            deliveries[users.start].arrival = arrival  # copies arrive in order
            for delivery in deliveries[users]:
                delivery.addresses[buffer] = target
        return deliveries
