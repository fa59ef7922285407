"""An engine's kernels, which are what TensorRT calls its layers."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from xxhash import xxh32_intdigest

from tempra.compat.tensorrt.values import Dims, data_type
from tempra.graph import dims
from tempra.graph.buffer import Role
from tempra.graph.dims import Dim
from tempra.plan.program import Program


@dataclass(frozen=True)
class Operand:
    name: str
    dtype: Any
    shape: tuple[Dim, ...]
    strides: Dims
    vectorized_dim = -1
    components_per_element = 1


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str
    nodes: tuple[str, ...]
    tactic_name: str
    inputs: list[Operand]
    outputs: list[Operand]

    @property
    def implementation(self) -> int:
        return xxh32_intdigest(self.kind.encode())

    @property
    def tactic(self) -> int:
        return xxh32_intdigest(self.tactic_name.encode())


def kernels_of(program: Program) -> list[Kernel]:
    kernels, seen = [], Counter[str]()
    for stage in program.stages:
        layouts = {x.buffer: (x.name, x.shape, x.strides) for x in stage.views}
        layouts |= {x.buffer: (x.buffer.name, x.shape, _row_major(x.shape)) for x in stage.ports}
        for step in stage.steps:
            sides: tuple[list[Operand], list[Operand]] = [], []
            for buffer in (x for x in step.buffers if x.role is Role.ACTIVATION or x in layouts):
                name, shape, strides = layouts.get(buffer, (buffer.name, (buffer.size,), (1,)))
                operand = Operand(name, data_type(buffer.dtype), shape, Dims.of(strides))
                sides[bool(step.work and buffer == step.work.result)].append(operand)
            seen[name := " + ".join(step.nodes) or step.kind] += 1
            name += f" ({seen[name]})" * (seen[name] > 1)
            tactic = " | ".join(launch.tactic for launch in step.launches)
            kernels.append(Kernel(name, step.kind, step.nodes, tactic, *sides))
    return kernels


def _row_major(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))
