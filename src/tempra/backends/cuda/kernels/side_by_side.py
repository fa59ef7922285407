"""Several loops in one launch, each in its own range of blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tempra.backends.cuda.kernels.loops import LoopTactic, flat_tactics
from tempra.backends.cuda.kernels.matvec import matvec_tactics
from tempra.backends.cuda.kernels.tactic import Size, Tactic
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.matvec import MatvecKernel
from tempra.scheduling.side_by_side import SideBySide
from tempra.symbolic.dims import Dim


@dataclass(frozen=True, kw_only=True)
class InRanges(Tactic):
    each: LoopTactic

    @property
    def is_gluon(self) -> bool:
        return self.each.is_gluon

    @property
    def registers(self) -> int | None:
        return self.each.registers

    def write(self, kernel: SideBySide, out: Writer) -> Dim:
        first: Dim = 0
        for part in kernel.parts:
            count, number = self.each.blocks(part), out.let(f"{out.program_id} - {out.dim(first)}")
            with out.block(f"if ({number} >= 0) & ({number} < {out.dim(count)})"):
                out.part = number
                self.each.write(part, out)
            first += count
        return first


def side_by_side_tactics(kernel: SideBySide, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    """Those of a loop that is like its parts, and as long as all of them."""
    part = kernel.parts[0]
    tactics: Sequence[LoopTactic]
    if isinstance(part, MatvecKernel):
        tactics = matvec_tactics(kernel, size, gpu)
    else:
        length, total = part.result.shape[0], sum(size(x.result.shape[0]) for x in kernel.parts)
        tactics = flat_tactics(part, lambda dim: total if dim == length else size(dim), gpu)
    return [InRanges(each=x, warps=x.warps) for x in tactics]
