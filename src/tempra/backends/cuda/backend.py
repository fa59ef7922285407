"""The GPU's side of the back ends' interface."""

from __future__ import annotations

from collections.abc import Sequence

from tempra.backends.cuda import targets
from tempra.backends.cuda.steps import compile_stages
from tempra.backends.cuda.templates import CudaTemplates
from tempra.backends.interface import Backend, Request
from tempra.graph.value import Value
from tempra.lowering.kernel_graph import KernelGraph
from tempra.program.records import Code, Target


class CudaBackend(Backend):
    def find_target(self, name: str | None) -> Target:
        assert name is not None, "the driver knows which GPU this machine has"
        return targets.find_target(name)

    def precisions_of(self, target: Target) -> tuple[str, ...]:
        return targets.precisions_of(target)

    def why_slower(self, target: Target, product: Value, otherwise: str) -> str:
        return targets.why_slower(target, product, otherwise)

    def templates(self, target: Target) -> CudaTemplates:
        return CudaTemplates(targets.architecture_of(target.name))

    def compile(self, stages: Sequence[KernelGraph], request: Request) -> Code:
        return compile_stages(stages, request)


BACKEND = CudaBackend()
