"""A program's kernels, as people want them listed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tempra.program.records import Launch, Program, Stage, Step, Work
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim
from tempra.tools.probing import views_by_step

_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
_MOVES = {"Cast", "Concat", "Expand", "Flatten", "Identity", "Range", "Reshape", "Shape", "Slice"}
_MOVES |= {"Split", "Squeeze", "Transpose", "Unsqueeze"}


@dataclass(frozen=True)
class KernelInfo:
    number: int
    kind: str
    precision: str
    tactic: str
    nodes: tuple[str, ...]  # Those that do the most come first.
    tensors: tuple[str, ...]  # those of the model that can be read once it has run
    after: tuple[int, ...]  # the kernels whose results it reads
    flops: int
    bytes: int
    binary: int


def kernels_of(program: Program, sizes: Mapping[str, int]) -> list[KernelInfo]:
    """At the given sizes. One that comes from data counts as what the build assumed."""

    def size(dim: Dim) -> int:
        return dims.evaluate(dim, lambda symbol: sizes.get(symbol.name, symbol.typical))

    def launch_of(step: Step) -> Launch:
        return next((x for x in step.launches if size(x.when)), step.launches[-1])

    kernels: list[KernelInfo] = []
    writers: dict[Buffer | str, list[int]] = {}
    for stage in program.stages:
        views = views_by_step(stage, lambda step: size(launch_of(step).blocks))
        for number, step in enumerate(stage.steps):
            work, launch = work_of(stage, number), launch_of(step)
            reads = [buffer for buffer in step.buffers if buffer not in work.results]
            kernel = KernelInfo(
                len(kernels),
                step.kind,
                work.precision,
                launch.tactic,
                tuple(sorted(step.nodes, key=_rank)),
                tuple(view.name for view in views.get(number, ())),
                tuple(sorted({n for x in reads for n in writers.get(_key(x), ())})),
                size(work.flops),
                size(work.bytes),
                launch.function.binary,
            )
            for result in work.results:
                writers.setdefault(_key(result), []).append(kernel.number)
            kernels.append(kernel)
    return kernels


def _rank(node: str) -> int:
    operator = node.partition(" ")[0]
    return (operator in _MOVES) - (operator in _PRODUCTS)


def work_of(stage: Stage, number: int) -> Work:
    """A plugin's kernel tells nothing of itself, so it is taken to move its stage's tensors."""
    moved = dims.total(port.buffer.bytes for port in stage.ports)
    return stage.steps[number].work or Work(stage.ports[-1].buffer, "unknown", 0, moved)


def _key(buffer: Buffer) -> Buffer | str:
    """One stage's output is a later one's input of the same name."""
    return buffer.name if buffer.role in (Role.INPUT, Role.OUTPUT) else buffer
