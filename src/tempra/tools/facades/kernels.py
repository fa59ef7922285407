"""An engine's kernels: the tensors that each reads and writes, and the time that each takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.lowering.formulas.lazy import strides_of
from tempra.runtime.execution.probe import Finished, Probe
from tempra.symbolic.buffer import Role
from tempra.symbolic.dims import Shape
from tempra.symbolic.dtypes import Array, DType
from tempra.tools.probing import kernel_number, stored_tensors


@dataclass(frozen=True)
class KernelTensor:
    name: str
    dtype: DType
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class KernelConnections:
    kind: str
    nodes: tuple[str, ...]
    tactics: list[str]  # The sizes of a run choose among them.
    reads: list[KernelTensor]  # Weights are left out.
    writes: list[KernelTensor]


def kernel_count(engine: Engine) -> int:
    return len(EngineView(engine).program.code.steps)


def shared_memory_bytes(engine: Engine) -> int:
    """The most that one block of any GPU kernel uses."""
    steps = EngineView(engine).program.code.steps
    return max((x.function.shared_bytes for step in steps for x in step.launches), default=0)


def connections(engine: Engine) -> Iterator[KernelConnections]:
    for stage in EngineView(engine).program.stages:
        layouts = {x.buffer: (x.name, x.shape, x.strides) for x in stage.views}
        layouts |= {x.buffer: (x.buffer.name, x.shape, strides_of(x.shape)) for x in stage.ports}
        for step in stage.steps:
            kernel = KernelConnections(
                step.kind, step.nodes, [x.tactic for x in step.launches], [], []
            )
            for buffer in (x for x in step.buffers if x.role is Role.ACTIVATION or x in layouts):
                name, shape, strides = layouts.get(buffer, (buffer.name, (buffer.size,), (1,)))
                side = kernel.writes if step.work and buffer in step.work.results else kernel.reads
                side.append(KernelTensor(name, buffer.dtype, shape, strides))
            yield kernel


def timed_run(engine: Engine, feeds: Mapping[str, Any], outputs: Mapping[str, Any]) -> list[float]:
    """Run one kernel at a time, and give the seconds that each took, over all its calls."""
    view, seconds = EngineView(engine), [0.0] * kernel_count(engine)

    def after_step(step: Finished) -> None:
        seconds[kernel_number(view.program.stages, step)] += step.seconds

    run: Any = view.probed(Probe(after_step))
    run(feeds, outputs)
    return seconds


def unfused_tensors(engine: Engine, feeds: Mapping[str, Any]) -> dict[str, Array]:
    """Run the engine, and give the model's inner tensors that some kernel stores."""
    names = {x.name for stage in EngineView(engine).program.stages for x in stage.views}
    stored = stored_tensors(engine, feeds, names - {x.name for x in engine.outputs})
    return {name: x.array for name, x in stored.items()}
