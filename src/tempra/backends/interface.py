"""What the builder gives every back end, besides the schedule."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tempra.graph.graph import Graph
from tempra.program.records import Launch, Placement, Step, Target
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Symbol
from tempra.symbolic.dtypes import Array

Progress = Callable[[str, int, int], None]  # the phase, and how many of how many items are done
Dump = Callable[[str, Graph | str], None]  # a name, and the graph after a pass or generated code


def no_dump(name: str, contents: Graph | str) -> None:
    pass


class Bench(Protocol):
    """A device on which launches can be tried, on buffers of random numbers."""

    name: str  # of the card

    def sample(
        self, launch: Launch, binaries: Sequence[bytes], sizes: dict[str, int], result: Buffer
    ) -> Array:
        """Some of the elements that a launch writes to `result`: the same ones each time."""

    def seconds(
        self,
        steps: Sequence[Step],
        placements: Sequence[Placement],
        binaries: Sequence[bytes],
        sizes: dict[str, int],
    ) -> float:
        """The time of one pass through the steps, when passes follow each other closely."""


@dataclass(frozen=True)
class Request:
    target: Target
    optima: Sequence[dict[Symbol, int]]  # of each profile; the first is each symbol's `typical`
    optimization_level: int  # 0 times nothing
    timings: MutableMapping[str, float]  # the timing cache: seconds, under the back end's own keys
    progress: Progress
    bench: Bench | None = None  # if this machine has a GPU that runs the target
    dump: Dump = no_dump
