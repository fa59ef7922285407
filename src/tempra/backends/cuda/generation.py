"""From a kernel and a tactic to source, and from that source's binary to a launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeGuard

from xxhash import xxh3_128_hexdigest

from tempra.backends.cuda.kernels.attention import attention_tactics
from tempra.backends.cuda.kernels.back_to_back import BackToBack, back_to_back_tactics
from tempra.backends.cuda.kernels.depthwise import depthwise_tactics
from tempra.backends.cuda.kernels.loops import (
    RowLoop,
    Transposition,
    flat_tactics,
    row_tactics,
    square_tactics,
)
from tempra.backends.cuda.kernels.matmul import PackedMatmul
from tempra.backends.cuda.kernels.matvec import matvec_tactics
from tempra.backends.cuda.kernels.nms import TiledNms, nms_tactics
from tempra.backends.cuda.kernels.pooled_depthwise import PooledDepthwise, pooled_tactics
from tempra.backends.cuda.kernels.scan import scan_tactics
from tempra.backends.cuda.kernels.scatter import SortedScatter, scatter_tactics
from tempra.backends.cuda.kernels.side_by_side import side_by_side_tactics
from tempra.backends.cuda.kernels.sort_passes import sorting_tactics
from tempra.backends.cuda.kernels.sorting import SortPass
from tempra.backends.cuda.kernels.split_keys import has_few_queries, split_key_tactics
from tempra.backends.cuda.kernels.tactic import Release, Tactic
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import NARROW_LIMIT, Parameter, Writer
from tempra.backends.cuda.tuning.matmul_tactics import matmul_tactics
from tempra.lowering.kernel_graph import DeviceLengths
from tempra.lowering.kernels import AttentionKernel, ConvKernel, Kernel, LoopKernel, MatmulKernel
from tempra.lowering.matvec import MatvecKernel
from tempra.lowering.serial import ScanKernel, ScatterKernel
from tempra.scheduling.lengths import symbols_of
from tempra.scheduling.side_by_side import SideBySide
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Axis, Dim, Symbol
from tempra.symbolic.scalar import Fault

Point = Mapping[Symbol, int]  # a size for each free dimension

MOST_PREFETCH_BYTES = 12 * 2**20  # a quarter of the L2 cache
LEAST_PREFETCH_BYTES = 2**14
FEW_KEYS = 64
# Stand-ins for the parameters that say what a kernel's place is.
_AHEAD, _LINES, _BACKWARDS, _RELEASE = (
    Axis(name, 0).dim for name in ("ahead", "lines", "backwards", "release")
)

_FAMILIES: dict[type[Kernel], tuple[str, Callable[..., Sequence[Tactic]]]] = {
    LoopKernel: ("pointwise", flat_tactics),
    Transposition: ("pointwise", square_tactics),
    MatvecKernel: ("matvec", matvec_tactics),
    SideBySide: ("", side_by_side_tactics),
    RowLoop: ("reduction", row_tactics),
    PackedMatmul: ("matmul", matmul_tactics),
    BackToBack: ("matmul", back_to_back_tactics),
    ConvKernel: ("depthwise", depthwise_tactics),
    PooledDepthwise: ("depthwise", pooled_tactics),
    AttentionKernel: ("attention", attention_tactics),
    ScanKernel: ("scan", scan_tactics),
    SortPass: ("sort", sorting_tactics),
    ScatterKernel: ("scatter", scatter_tactics),
    SortedScatter: ("scatter", scatter_tactics),
    TiledNms: ("suppression", nms_tactics),
}


@dataclass(frozen=True)
class CacheHints:
    """What a kernel's neighbours mean for it.

    It starts fetching the next kernel's weights, which are `ahead`. Every other kernel goes through
    its blocks `backwards`, and so starts with what the one before has just left in the L2 cache.
    """

    ahead: Buffer | None = None
    backwards: bool = False


NO_HINTS = CacheHints()


@dataclass(frozen=True)
class KernelSource:
    """Everything that a binary depends on."""

    text: str
    types: tuple[str, ...]
    warps: int
    stages: int
    architecture: int
    uses_tcgen05: bool
    is_gluon: bool = False
    registers: int | None = None

    @cached_property
    def key(self) -> str:
        return xxh3_128_hexdigest(repr(self).encode())


@dataclass(frozen=True)
class PendingLaunch:
    """A launch whose source has yet to be compiled."""

    source: KernelSource
    arguments: tuple[Parameter, ...]
    blocks: Dim
    when: Dim
    magnitudes: tuple[Dim, ...]  # what must stay below NARROW_LIMIT
    tactic: str

    def only(self, condition: Dim) -> PendingLaunch:
        return replace(self, when=self.when * condition)


@dataclass
class Generator:
    gpu: Architecture
    faults: list[Fault] = field(default_factory=list)
    lengths: DeviceLengths | None = None

    def tactics(self, kernel: Kernel, point: Point) -> Sequence[Tactic]:
        """The ways to write a kernel, most promising first."""
        family = _FAMILIES[type(kernel)][1]
        if is_decoding(kernel) and size_at(has_few_queries(kernel), point):
            family = split_key_tactics
        return family(kernel, lambda dim: size_at(dim, point), self.gpu)

    def draft(
        self, kernel: Kernel, tactic: Tactic, fixed: Point, place: CacheHints = NO_HINTS
    ) -> PendingLaunch:
        """The kernel, specialized for the `fixed` sizes."""
        for wide in (False, True):
            out = Writer(self.gpu, fixed, self.faults, wide, tactic.warps, tactic.is_gluon)
            first = self._placed(out, kernel, place, tactic.release)
            if self.lengths and self.lengths.buffer not in kernel.writes:
                out.load_lengths(self.lengths, symbols_of(kernel))
            blocks = out.size(tactic.write(kernel, out))
            if not any(map(_may_be_huge, out.magnitudes)):
                break
        types = tuple(kind for _, kind in out.parameters.values())
        source = KernelSource(
            *(out.source(), types, tactic.warps, tactic.stages),
            *(self.gpu.number, self.gpu.uses_tcgen05, tactic.is_gluon, tactic.registers),
        )
        arguments = (*first, *list(out.parameters)[len(first) :])
        when = dims.product(out.conditions)
        magnitudes = () if wide else tuple(out.magnitudes)
        return PendingLaunch(source, arguments, blocks, when, magnitudes, repr(tactic))

    def _placed(
        self, out: Writer, kernel: Kernel, place: CacheHints, release: Release
    ) -> tuple[Parameter, ...]:
        """Every kernel takes these arguments, so that its neighbours cannot change its source."""
        if not self.gpu.is_hopper_or_later or kernel.runs_at_load:
            return ()
        memory, lines = out.parameter(_AHEAD, "*u8"), out.parameter(_LINES, "i32")
        out.backwards, when = out.parameter(_BACKWARDS, "i32"), out.parameter(_RELEASE, "i32")
        out.line(f"intrinsics.launch_dependents_if({when} == {Release.AT_START})")
        out.line(f"intrinsics.prefetch({memory}, {lines})")
        out.after_wait = f"intrinsics.launch_dependents_if({when} == {Release.AFTER_WAIT})"
        size = min(dims.typical(place.ahead.bytes), MOST_PREFETCH_BYTES) if place.ahead else 0
        return place.ahead or 0, size // 128, int(place.backwards), int(release)


def size_at(dim: Dim, point: Point) -> int:
    return dims.evaluate(dim, point.__getitem__)


def kind_of(kernel: Kernel) -> str:
    return _FAMILIES[type(kernel.parts[0] if isinstance(kernel, SideBySide) else kernel)][0]


def is_decoding(kernel: Kernel) -> TypeGuard[AttentionKernel]:
    """Whether it is attention that may have to take single queries to many keys."""
    if not isinstance(kernel, AttentionKernel):
        return False
    _, queries, keys = kernel.scores.shape
    return queries != keys and dims.bounds(queries)[0] <= 1 and dims.bounds(keys)[1] > FEW_KEYS


def weights_of(kernel: Kernel) -> Buffer | None:
    """The packed weights that a kernel would otherwise wait for memory to deliver."""
    kernel = kernel.first if isinstance(kernel, BackToBack) else kernel
    access = kernel.b.access if isinstance(kernel, MatmulKernel) else None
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
