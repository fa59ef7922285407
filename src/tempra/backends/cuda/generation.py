"""From a kernel and a tactic to source, and from that source's binary to a launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from xxhash import xxh3_128_hexdigest

from tempra.backends.cuda.attention import attention_tactics
from tempra.backends.cuda.depthwise import depthwise_tactics
from tempra.backends.cuda.loops import Rows, flat_tactics, row_tactics
from tempra.backends.cuda.matmul_tactics import matmul_tactics
from tempra.backends.cuda.serial import running_tactics, scatter_tactics, suppression_tactics
from tempra.backends.cuda.sorting import Merging, merging_tactics
from tempra.backends.cuda.tactic import Tactic
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.writer import NARROW_LIMIT, Parameter, Writer
from tempra.graph import dims
from tempra.graph.buffer import Buffer
from tempra.graph.dims import Axis, Dim, Symbol
from tempra.graph.scalar import Fault
from tempra.lowering.kernels import Attention, Convolution, Kernel, Loop, Matmul
from tempra.lowering.serial import Running, Scattering, Suppression

Point = Mapping[Symbol, int]  # a size for each free dimension

MOST_PREFETCH_BYTES = 12 * 2**20  # a quarter of the L2 cache
LEAST_PREFETCH_BYTES = 2**14
# Stand-ins for the two parameters that say what to prefetch.
_AHEAD, _LINES = Axis("ahead", 0).dim, Axis("lines", 0).dim

_FAMILIES: dict[type[Kernel], tuple[str, Callable[..., Sequence[Tactic]]]] = {
    Loop: ("pointwise", flat_tactics),
    Rows: ("reduction", row_tactics),
    Matmul: ("matmul", matmul_tactics),
    Convolution: ("depthwise", depthwise_tactics),
    Attention: ("attention", attention_tactics),
    Running: ("scan", running_tactics),
    Merging: ("sort", merging_tactics),
    Scattering: ("scatter", scatter_tactics),
    Suppression: ("suppression", suppression_tactics),
}


@dataclass(frozen=True)
class Source:
    """Everything that a binary depends on."""

    text: str
    types: tuple[str, ...]
    warps: int
    stages: int
    architecture: int

    @cached_property
    def key(self) -> str:
        return xxh3_128_hexdigest(repr(self).encode())


@dataclass(frozen=True)
class Draft:
    """A launch whose source has yet to be compiled."""

    source: Source
    arguments: tuple[Parameter, ...]
    blocks: Dim
    when: Dim
    magnitudes: tuple[Dim, ...]  # what must stay below NARROW_LIMIT
    tactic: str

    def only(self, condition: Dim) -> Draft:
        return replace(self, when=self.when * condition)


@dataclass
class Generator:
    gpu: Architecture
    faults: list[Fault] = field(default_factory=list)

    def tactics(self, kernel: Kernel, point: Point) -> Sequence[Tactic]:
        """The ways to write a kernel, most promising first."""
        return _FAMILIES[type(kernel)][1](kernel, lambda dim: size_at(dim, point), self.gpu)

    def draft(
        self, kernel: Kernel, tactic: Tactic, fixed: Point, ahead: Buffer | None = None
    ) -> Draft:
        """The kernel, specialized for the `fixed` sizes. It starts fetching the weights `ahead`."""
        for wide in (False, True):
            out = Writer(self.gpu, fixed, self.faults, wide)
            prefetch = self._prefetch(out, kernel, ahead)
            blocks = out.size(tactic.write(kernel, out))
            if not any(map(_may_be_huge, out.magnitudes)):
                break
        types = tuple(kind for _, kind in out.parameters.values())
        source = Source(out.source(), types, tactic.warps, tactic.stages, self.gpu.number)
        arguments = (*prefetch, *list(out.parameters)[len(prefetch) :])
        when = dims.product(out.conditions)
        magnitudes = () if wide else tuple(out.magnitudes)
        return Draft(source, arguments, blocks, when, magnitudes, repr(tactic))

    def _prefetch(self, out: Writer, kernel: Kernel, ahead: Buffer | None) -> tuple[Parameter, ...]:
        """Every kernel takes both arguments, so that the next one cannot change its source."""
        if not self.gpu.is_hopper_or_later or kernel.runs_at_load:
            return ()
        memory, lines = out.parameter(_AHEAD, "*u8"), out.parameter(_LINES, "i32")
        out.line(f"intrinsics.prefetch({memory}, {lines})")
        return (
            (0, 0)
            if ahead is None
            else (ahead, min(dims.typical(ahead.bytes), MOST_PREFETCH_BYTES) // 128)
        )


def size_at(dim: Dim, point: Point) -> int:
    return dims.evaluate(dim, point.__getitem__)


def kind_of(kernel: Kernel) -> str:
    return _FAMILIES[type(kernel)][0]


def weights_of(kernel: Kernel) -> Buffer | None:
    """The packed weights that a kernel would otherwise wait for memory to deliver."""
    access = kernel.b.access if isinstance(kernel, Matmul) else None
    if (
        access
        and access.buffer.is_constant
        and dims.typical(access.buffer.bytes) >= LEAST_PREFETCH_BYTES
    ):
        return access.buffer
    return None


def _may_be_huge(magnitude: Dim) -> bool:
    """With no upper bound, only the optimum counts: larger sizes are then refused by a guard."""
    highest = dims.bounds(magnitude)[1]
    return (dims.typical(magnitude) if highest == float("inf") else highest) >= NARROW_LIMIT
