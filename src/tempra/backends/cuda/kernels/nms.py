"""Non-maximum suppression, with a block for each tile of candidates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tempra.backends.cuda.kernels.tactic import Size, Tactic
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.lazy import pointwise
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import LoopKernel, Store
from tempra.lowering.serial import NmsKernel
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I32, I64

TILE = 64


@dataclass(frozen=True)
class TiledNms(NmsKernel):
    """`counts[tile, row]` is -1, until that tile has added its choices to those before it.

    A tile that reaches the limit also says so in the last tile's place, for which none waits.
    """

    counts: Buffer

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return *super().writes, self.counts


def add_tiled_nms(kernel: NmsKernel, builder: KernelBuilder) -> None:
    rows, candidates = kernel.candidates.shape
    size = dims.ceildiv(candidates, TILE) * rows
    counts = builder.buffer(I32, size, constant=kernel.runs_at_load)
    unknown = replace(pointwise((size,), lambda _: scalar.const(-1, I32)), nodes=kernel.nodes)
    builder.add(LoopKernel(Store.strided(counts, (1,), unknown)))
    operands = kernel.boxes, kernel.candidates, kernel.allowed
    builder.add(TiledNms(kernel.result, *operands, kernel.margin, counts))


@dataclass(frozen=True, kw_only=True)
class LookBack(Tactic):
    """A block compares its tile with each earlier tile's choices, as soon as those are made.

    Within the tile, a candidate stays unless an earlier one that stays overlaps it. Repeating that
    rule until nothing changes gives the greedy result, usually in a few rounds.

    A GPU starts blocks in order, so none waits for a block that has not started.
    """

    def write(self, kernel: TiledNms, out: Writer) -> Dim:
        rows, limit = kernel.result.shape
        row = out.bind("row", rows, f"{out.program_id} % {out.dim(rows)}")
        out.line(f"tile = {out.program_id} // {out.dim(rows)}")
        out.wait_for_previous_kernel()
        out.line(f"""
            counts = {out.pointer(kernel.counts)} + row
            last = counts + {out.dim(kernel.counts.size - rows)}
        """)
        # With a low limit, the first tiles have usually reached it before most blocks start.
        with out.block(f'if tl.atomic_add(last, 0, sem="relaxed") < {out.dim(limit)}'):
            self._choose(kernel, out, row)
        return kernel.counts.size

    def _choose(self, kernel: TiledNms, out: Writer, row: Dim) -> None:
        (rows, limit), candidates = kernel.result.shape, kernel.candidates.shape[1]
        chosen = out.let(f"{out.pointer(kernel.result.buffer)} + {out.dim(row * limit)}")
        most = out.dim(limit)
        place = out.tile("y", candidates, f"tile * {TILE}", TILE, "columns")
        box = kernel.candidates[row, place]
        numbers = out.let(f"tl.broadcast_to({out.value(box)}, (1, {TILE}))")
        is_real = out.let(" & ".join([f"({numbers} >= 0)", *out.live(place)]))

        def overlaps(rivals: str) -> str:
            """Which of the candidates, in columns, each rival overlaps."""
            out.define(rival := out.placeholder(I64), rivals)
            return out.let(f"{out.value(kernel.overlaps(row, box, rival))} & ({rivals} >= 0)")

        out.line(f"""
            down = tl.arange(0, {TILE})[:, None]
            beats = {overlaps(out.let(f"tl.trans({numbers})"))} & (tile * {TILE} + down < y)
            struck = tl.zeros(({TILE}, {TILE}), tl.int32)
            count, earlier = tl.full((), 0, tl.int32), tile * 0
        """)
        with out.block(f"while (earlier < tile) & (count < {most})"):
            out.line(f'later = tl.atomic_add(counts + earlier * {out.dim(rows)}, 0, sem="acquire")')
            with out.block("if later > count"):
                new = f"count + down < tl.minimum(later, {most})"
                rivals = out.let(
                    f'tl.load({chosen} + count + down, {new}, -1, cache_modifier=".cg")'
                )
                out.line(f"struck |= {overlaps(rivals)}.to(tl.int32)\ncount = later")
            out.line("earlier += (later >= 0).to(earlier.dtype)")
        with out.block(f"if count < {most}"):
            out.line(f"""
                free = ({is_real} & (tl.max(struck, 0, keep_dims=True) == 0)).to(tl.int32)
                stays, changes = free, tl.max(free)
            """)
            with out.block("while changes > 0"):
                out.line("""
                    beaten = tl.max(tl.where(beats, tl.trans(stays), 0), 0, keep_dims=True)
                    now = free * (1 - beaten)
                    stays, changes = now, tl.max(now ^ stays)
                """)
            out.line(f"""
                at = count + tl.cumsum(stays, 1) - 1
                tl.store({chosen} + at, {numbers}, (stays > 0) & (at < {most}))
                count += tl.sum(stays)
                tl.debug_barrier()
                tl.atomic_xchg(counts + tile * {out.dim(rows)}, count, sem="release")
            """)
            with out.block(f"if count >= {most}"):
                out.line('tl.atomic_xchg(last, count, sem="relaxed")')


def nms_tactics(kernel: TiledNms, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    return [LookBack(warps=8)]
