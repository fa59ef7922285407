"""Which of the CPU's templates writes each kernel of a graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

from tempra.backends.cpu.kernels.attention import add_attention
from tempra.backends.cpu.kernels.chains import chained
from tempra.backends.cpu.kernels.convolution import add_convolution
from tempra.backends.cpu.kernels.depthwise import add_depthwise, has_narrow_groups
from tempra.backends.cpu.kernels.gathers import with_planes_interleaved
from tempra.backends.cpu.kernels.matmul import add_matmul
from tempra.backends.cpu.kernels.narrow.choice import add_narrow_product, has_narrow_weights
from tempra.backends.cpu.kernels.narrow.panels import code_layout
from tempra.backends.cpu.kernels.narrow.tables import with_shared_tables
from tempra.backends.cpu.kernels.serial import SERIAL_TASKS
from tempra.backends.cpu.kernels.winograd import add_winograd, quickest_filter
from tempra.backends.cpu.machines import Machine
from tempra.lowering.constraints import Constraints
from tempra.lowering.kernel_graph import KernelBuilder, KernelGraph
from tempra.lowering.kernels import (
    AttentionKernel,
    ConvKernel,
    Kernel,
    MatmulKernel,
)
from tempra.lowering.products import as_matmul, is_pointwise


@dataclass(frozen=True)
class CpuTemplates:
    machine: Machine

    @property
    def constraints(self) -> Constraints:
        return Constraints(
            # A set of the first-level cache holds eight lines, and all columns may map to one.
            scattered_columns=8,
            # This is fixed, so that results do not depend on the number of threads.
            fallback_blocks=64,
            code_layout=code_layout(self.machine),
        )

    def stage(self, kernel: Kernel, builder: KernelBuilder) -> None:
        machine = self.machine
        match kernel:
            case MatmulKernel() if has_narrow_weights(machine, kernel):
                add_narrow_product(builder, machine, kernel)
            case MatmulKernel():
                add_matmul(builder, machine, kernel)
            case ConvKernel() if is_pointwise(kernel):
                add_matmul(builder, machine, as_matmul(kernel))
            case ConvKernel() if kernel.is_depthwise or has_narrow_groups(machine, kernel):
                add_depthwise(builder, machine, kernel)
            case ConvKernel() if method := quickest_filter(machine, kernel):
                add_winograd(builder, machine, kernel, method)
            case ConvKernel():
                add_convolution(builder, machine, kernel)
            case AttentionKernel():
                add_attention(builder, kernel)
            case _ if task := SERIAL_TASKS.get(type(kernel)):
                builder.add(task(**{x.name: getattr(kernel, x.name) for x in fields(kernel)}))
            case _:
                builder.add(with_planes_interleaved(builder, kernel))

    def chained(self, graph: KernelGraph) -> Sequence[Kernel]:
        return chained(with_shared_tables(graph), self.machine)
