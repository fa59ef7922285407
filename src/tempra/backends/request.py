"""What the builder gives every back end, besides the schedule."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass

from tempra.graph.dims import Symbol
from tempra.plan.program import Target

Progress = Callable[[str, int, int], None]  # the phase, and how many of how many items are done


@dataclass(frozen=True)
class Request:
    target: Target
    optima: Sequence[dict[Symbol, int]]  # of each profile; the first is each symbol's `typical`
    optimization_level: int  # 0 times nothing
    timings: MutableMapping[str, float]  # the timing cache: seconds, under the back end's own keys
    progress: Progress
    ordinal: int | None = None  # of a device here that runs the target, to time kernels on
