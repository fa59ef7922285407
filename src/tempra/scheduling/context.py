"""What a scheduling pass knows besides the graph: the device's limits and its kernel templates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tempra.lowering.constraints import Constraints
from tempra.lowering.kernel_graph import KernelBuilder, KernelGraph, SharedBuffers
from tempra.lowering.kernels import Kernel


class Templates(Protocol):
    """The kernels that a back end can write for one target."""

    @property
    def constraints(self) -> Constraints: ...

    def stage(self, kernel: Kernel, builder: KernelBuilder) -> None:
        """Add a kernel in the form of one template, after any copies that the template needs."""

    def chained(self, graph: KernelGraph) -> Sequence[Kernel]:
        """The staged kernels, with those that one template can run together joined."""


@dataclass(frozen=True)
class PassContext:
    templates: Templates
    buffers: SharedBuffers

    @property
    def constraints(self) -> Constraints:
        return self.templates.constraints
