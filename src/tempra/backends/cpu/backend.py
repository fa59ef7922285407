"""The CPU's side of the back ends' interface."""

from __future__ import annotations

from collections.abc import Sequence

from tempra.backends.cpu import machines, precisions
from tempra.backends.cpu.compiler import compile_stages
from tempra.backends.cpu.templates import CpuTemplates
from tempra.backends.interface import Backend, Request
from tempra.graph.value import Value
from tempra.lowering.kernel_graph import KernelGraph
from tempra.program.records import Code, Target


class CpuBackend(Backend):
    def find_target(self, name: str | None) -> Target:
        return machines.find_target(name)

    def precisions_of(self, target: Target) -> tuple[str, ...]:
        return precisions.precisions_of(target)

    def why_slower(self, target: Target, product: Value, otherwise: str) -> str:
        return precisions.why_slower(target, product, otherwise)

    def templates(self, target: Target) -> CpuTemplates:
        return CpuTemplates(machines.machine_of(target))

    def compile(self, stages: Sequence[KernelGraph], request: Request) -> Code:
        return compile_stages(stages, request)


BACKEND = CpuBackend()
