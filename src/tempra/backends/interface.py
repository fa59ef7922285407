"""What every back end provides, and what the builder gives it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.lowering.kernel_graph import KernelGraph
from tempra.program.records import Code, Launch, Placement, Step, Target
from tempra.scheduling.context import Templates
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Symbol
from tempra.symbolic.dtypes import Array

Progress = Callable[[str, int, int], None]  # the phase, and how many of how many items are done
Dump = Callable[[str, Graph | str], None]  # a name, and a graph or the text of a file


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


class Backend(ABC):
    """The compiler for one kind of device."""

    @abstractmethod
    def find_target(self, name: str | None) -> Target:
        """The target of that name. With none, the best one for this machine."""

    @abstractmethod
    def precisions_of(self, target: Target) -> tuple[str, ...]:
        """The precisions that the target multiplies in."""

    @abstractmethod
    def why_slower(self, target: Target, product: Value, otherwise: str) -> str:
        """Why a product is no faster in 8 bits than in the precision `otherwise`, or ""."""

    @abstractmethod
    def templates(self, target: Target) -> Templates:
        """What the scheduling passes need to know about the target's kernels."""

    @abstractmethod
    def compile(self, stages: Sequence[KernelGraph], request: Request) -> Code:
        """Machine code and steps for the scheduled kernels of each stage."""
