"""Launch independent loops together, each in its own range of blocks.

A decoder's layer turns its queries and adds to two caches, and each of those is over sooner than a
launch is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tempra.lowering.kernel_graph import KernelGraph
from tempra.lowering.kernels import Kernel, LoopKernel
from tempra.lowering.matvec import MatvecKernel
from tempra.scheduling.context import PassContext

MOST_PARTS = 4
REACH = 4  # launches by which a loop may be put off, which keeps its operands alive for longer


@dataclass(frozen=True)
class SideBySide(Kernel):
    """Its results are those of all its parts, and so they differ in shape."""

    parts: tuple[Kernel, ...]


def launch_side_by_side(graph: KernelGraph, context: PassContext) -> KernelGraph:
    if not graph.caches or not context.constraints.merges_kernels:
        return graph
    return graph.in_each_case(_joined)


def _joined(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Each loop joins the last launch of its kind that comes before anything depends on it."""
    launches: list[list[Kernel]] = []  # from the last to the first
    for kernel in reversed(kernels):
        partner = None
        for launch in reversed(launches[-REACH:] if _is_joinable(kernel) else []):
            if any(_conflict(kernel, other) for other in launch):
                break
            is_alike = type(launch[0]) is type(kernel) and _is_joinable(launch[0])
            partner = launch if is_alike and len(launch) < MOST_PARTS else partner
        if partner:
            partner.insert(0, kernel)
        else:
            launches.append([kernel])
    return [_as_one(launch) for launch in reversed(launches)]


def _is_joinable(kernel: Kernel) -> bool:
    is_flat = isinstance(kernel, LoopKernel) and not any(x.reductions for x in kernel.formulas)
    always_runs = kernel.when == 1 and not kernel.runs_at_load
    return (is_flat or isinstance(kernel, MatvecKernel)) and always_runs


def _conflict(a: Kernel, b: Kernel) -> bool:
    return bool({*a.writes} & {*b.reads, *b.writes} or {*a.reads} & {*b.writes})


def _as_one(parts: Sequence[Kernel]) -> Kernel:
    first, *others = (store for part in parts for store in part.results)
    return SideBySide(first, tuple(parts), other_results=tuple(others)) if parts[1:] else parts[0]
