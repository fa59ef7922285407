"""For each GPU case, the time that no implementation can beat, and the memory that Tempra takes.

The floor is the larger of two times: the model's products at the rate of a large library matrix
product, and its weights, inputs and outputs at the rate of a large copy. It needs no GPU.
"""

import argparse
import itertools
from pathlib import Path

from benchmarks.measuring.arguments import add_folder
from benchmarks.models.files import exported
from benchmarks.models.zoo import ZOO, profile
from benchmarks.reporting.console import markdown_table
from tempra.builder import pipeline
from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.importer.source import read_source
from tempra.lowering.kernel_graph import SharedBuffers
from tempra.lowering.kernels import Kernel
from tempra.program.records import EntryPoint, Launch, Step, Target
from tempra.runtime.execution.shapes import Sizes, arrange
from tempra.scheduling.memory import place_activations
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer, Role

H100_FLOPS, H100_BYTES_PER_SECOND = 798e12, 3.0e12


def operations(value: Value) -> int:
    match value.op, [x.shape for x in value.inputs]:
        case p.MatMul(), [a, _]:
            return 2 * dims.typical(value.size * a[-1])
        case p.Conv(), [_, weights]:
            return 2 * dims.typical(value.size * dims.product(weights[1:]))
        case p.Attention(), [q, k, v, *_]:
            return 2 * dims.typical(dims.product(q[:-1]) * k[-2] * (q[-1] + v[-1]))
    return 0


def least_bytes(value: Value) -> int:
    """Of an embedding table, only the rows that are looked up have to be read."""
    if isinstance(value.op, p.Weight):
        lookups = [user.size for user in value.users if isinstance(user.op, p.Gather)]
        return 2 * min(map(dims.typical, [value.size, *lookups]))
    is_port = isinstance(value.op, p.Input) or value.is_output
    return dims.typical(value.size) * value.dtype.itemsize * is_port


def activations(kernel: Kernel) -> tuple[Buffer, ...]:
    return tuple(x for x in (*kernel.reads, *kernel.writes) if x.role is Role.ACTIVATION)


def arena_over_live(kernels: list[Kernel], sizes: Sizes) -> float:
    uses = [activations(kernel) for kernel in kernels if not kernel.runs_at_load]
    steps = [Step("", (), (Launch(EntryPoint(0, ""), buffers, 1),)) for buffers in uses]
    live = max(
        sum(map(sizes.bytes, set().union(*uses[: time + 1]) & set().union(*uses[time:])))
        for time in range(len(uses))
    )
    return arrange(place_activations(steps), sizes)[1] / live


def row(path: Path, name: str, batch: int) -> list[str]:
    sizes = ZOO[name].sizes(batch)
    durable = pipeline.durable_half(read_source(path), "fp16", [profile(sizes)], 0)
    model = pipeline.optimized_model(durable)
    (graph,) = model.stages
    floors = {
        "compute": sum(map(operations, graph)) / H100_FLOPS,
        "memory": sum(map(least_bytes, graph)) / H100_BYTES_PER_SECOND,
    }
    bound = max(floors, key=floors.__getitem__)
    target = Target("cuda", "sm_90")
    _, (stage,) = pipeline.kernel_graphs(model, durable, target, SharedBuffers(), narrows=True)
    kernels = list(stage.kernels)
    count = sum(not kernel.runs_at_load for kernel in kernels)
    ratio = arena_over_live(kernels, Sizes(dict(sizes)))
    return [name, str(batch), f"{floors[bound] * 1e3:.4f}", bound, str(count), f"{ratio:.2f}"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)


def run(args: argparse.Namespace) -> None:
    folder = args.folder
    cases = itertools.product((1, 64), ZOO)
    rows = [row(exported(folder, name), name, batch) for batch, name in cases]
    print(
        markdown_table(
            ["Model", "Batch", "Floor, ms", "Bound by", "Kernels", "Arena over live"], rows
        )
    )
