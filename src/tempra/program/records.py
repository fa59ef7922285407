"""A compiled program: kernels, buffers and steps. It knows nothing of operators."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tempra.program.control import Block
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim, Shape, Symbol
from tempra.symbolic.dtypes import I64, Array
from tempra.symbolic.scalar import Fault
from tempra.symbolic.types import Guard

# Raise this whenever stored programs could be misread, or were compiled by a compiler with a
# known fault. Engines with another ABI are rebuilt from their durable half.
ABI = 5

ALIGNMENT = 256  # of every buffer that the runtime allocates, in bytes

# A failed check writes one more than its index in `Code.faults`, then the offending value.
# A GPU's threads race, so there each fault has a word of its own for the value, at that number.
STATUS = Buffer(Role.STATE, "status", I64, 2)

# It is 0, unless each cache's input and output are one buffer, with room for this many entries.
CAPACITY = Symbol("#capacity", 0, math.inf, 0)

Range = tuple[int, int, int | None]  # min, opt, max
Profile = Mapping[str, Range]


@dataclass(frozen=True)
class Target:
    """The machines that a program runs on."""

    device: str  # "cpu" or "cuda"
    name: str  # such as "avx2" or "sm_90"
    features: tuple[str, ...] = ()  # what a processor must have
    system: str = "linux"  # whose object format and C library the code assumes


@dataclass(frozen=True)
class EntryPoint:
    """An entry point in one of the program's binaries."""

    binary: int
    name: str
    # On a GPU:
    threads: int = 1
    shared_bytes: int = 0
    scratch_pointers: int = 0  # null pointers that Triton expects after the arguments
    # Of two neighbours that both have this, the second may start before the first has finished.
    is_dependent_launch: bool = False


@dataclass(frozen=True)
class TensorMap:
    """A descriptor through which a GPU's TMA moves boxes of a strided tensor."""

    buffer: Buffer
    offset: Dim
    shape: Shape
    strides: Shape
    box: tuple[int, ...]
    swizzle: int


@dataclass(frozen=True)
class Launch:
    """One way to do a step, good at the shapes where `when` is not 0."""

    function: EntryPoint
    arguments: tuple[Buffer | TensorMap | Dim, ...]
    blocks: Dim  # independent pieces of work
    when: Dim = 1
    workspace: Dim = 0  # on a CPU, bytes of scratch memory for each thread
    tactic: str = ""  # for people
    layers: tuple[Dim, Dim] = (1, 1)  # on a GPU, the second and third sizes of a plugin's grid


@dataclass(frozen=True)
class Work:
    """What a step does, for people who time it or look into it."""

    result: Buffer  # It may write only a slice of this, as a piece of a Concat does.
    precision: str  # of its arithmetic
    flops: Dim
    bytes: Dim  # that it reads and writes, each counted once
    other_results: tuple[Buffer, ...] = ()

    @property
    def results(self) -> tuple[Buffer, ...]:
        return self.result, *self.other_results


@dataclass(frozen=True)
class TensorLocation:
    """Where one of the model's own tensors lies, once the steps that write its buffer have run."""

    name: str
    buffer: Buffer
    offset: Dim
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class Step:
    """One kernel. It runs as the first launch that applies, and not at all with no blocks."""

    kind: str
    nodes: tuple[str, ...]  # the ONNX nodes whose work it does
    launches: tuple[Launch, ...]
    work: Work | None = None

    @property
    def buffers(self) -> list[Buffer]:
        arguments = (argument for launch in self.launches for argument in launch.arguments)
        found = (a.buffer if isinstance(a, TensorMap) else a for a in arguments)
        return list(dict.fromkeys(a for a in found if isinstance(a, Buffer)))


def buffers_of(steps: Iterable[Step]) -> list[Buffer]:
    """Each buffer that some steps use, in order of first use."""
    return list(dict.fromkeys(buffer for step in steps for buffer in step.buffers))


@dataclass(frozen=True)
class Code:
    """What a back end makes of the kernel graphs of a model's stages."""

    binaries: tuple[bytes, ...]
    prepare: tuple[Step, ...]  # run once, at load; these use no activations and no free dimensions
    stages: tuple[tuple[Step, ...], ...]
    faults: tuple[Fault, ...]
    guards: tuple[tuple[Guard, ...], ...]  # for each stage, the limits of its generated code

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for stage in self.stages for step in stage)


@dataclass(frozen=True)
class Placement:
    """An activation starts where the highest of the earlier placements `above` ends."""

    buffer: Buffer
    above: tuple[int, ...]


@dataclass(frozen=True)
class Port:
    """An input or an output. Its buffer is row-major, and has the model's name for it."""

    buffer: Buffer
    shape: Shape


@dataclass(frozen=True)
class Cache:
    """An input, and an output that only adds to it along one axis, or changes a part of it.

    Both are laid out as if that axis had at least `CAPACITY` entries, so they can be one buffer.
    """

    past: Port
    present: Port
    axis: int


@dataclass(frozen=True)
class Stage:
    """Steps that run straight through, once all the `symbols` have values."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    symbols: tuple[str, ...]
    guards: tuple[Guard, ...]
    steps: tuple[Step, ...]
    placements: tuple[Placement, ...]
    views: tuple[TensorLocation, ...]

    @property
    def ports(self) -> tuple[Port, ...]:
        return (*self.inputs, *self.outputs)


@dataclass(frozen=True)
class Program:
    """Most have one stage and no script. A script's parameters and results are the ports."""

    target: Target
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    profiles: tuple[Profile, ...]
    literals: Mapping[str, Array]
    code: Code
    stages: tuple[Stage, ...]
    script: Block[int] | None
    pinned: tuple[str, ...]  # the weights whose contents the code depends on
    state: Mapping[str, str]  # for some inputs, the output that they get in the next run
    caches: tuple[Cache, ...]  # those of these pairs that can be updated in place
