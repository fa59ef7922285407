"""The tensors that each kernel reads and writes, at any sizes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tempra.api import Engine
from tempra.lowering.lazy import strides_of
from tempra.symbolic.buffer import Role
from tempra.symbolic.dims import Shape
from tempra.symbolic.dtypes import DType


@dataclass(frozen=True)
class End:
    name: str
    dtype: DType
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class Wiring:
    kind: str
    nodes: tuple[str, ...]
    tactics: list[str]  # the sizes choose among them
    reads: list[End]  # without the weights
    writes: list[End]


def kernel_count(engine: Engine) -> int:
    return len(engine._program.code.steps)


def wirings(engine: Engine) -> Iterator[Wiring]:
    for stage in engine._program.stages:
        layouts = {x.buffer: (x.name, x.shape, x.strides) for x in stage.views}
        layouts |= {x.buffer: (x.buffer.name, x.shape, strides_of(x.shape)) for x in stage.ports}
        for step in stage.steps:
            wiring = Wiring(step.kind, step.nodes, [x.tactic for x in step.launches], [], [])
            for buffer in (x for x in step.buffers if x.role is Role.ACTIVATION or x in layouts):
                name, shape, strides = layouts.get(buffer, (buffer.name, (buffer.size,), (1,)))
                side = wiring.writes if step.work and buffer == step.work.result else wiring.reads
                side.append(End(name, buffer.dtype, shape, strides))
            yield wiring
