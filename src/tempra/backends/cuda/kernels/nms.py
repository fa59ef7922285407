"""Non-maximum suppression, a tile of candidates at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tempra.backends.cuda.kernels.tactic import Size, Tactic
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.serial import NmsKernel
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I64


@dataclass(frozen=True, kw_only=True)
class NmsTiles(Tactic):
    """A block takes one row's candidates in tiles of `size`.

    A tile is first compared with all earlier choices. Within it, a candidate stays unless an
    earlier one that stays overlaps it. Repeating that rule until nothing changes gives the greedy
    result, usually in a few rounds.
    """

    size: int

    def write(self, kernel: NmsKernel, out: Writer) -> Dim:
        (rows, limit), candidates, size = kernel.result.shape, kernel.candidates.shape[1], self.size
        row = out.bind("row", rows, out.program)
        out.wait_for_previous_kernel()
        out.launch_dependents()
        chosen = out.let(f"{out.pointer(kernel.result.buffer)} + {out.dim(row * limit)}")
        most = out.dim(limit)

        def overlaps(rivals: str) -> str:
            """Which of the candidates, in columns, each rival overlaps."""
            out.define(rival := out.placeholder(I64), rivals)
            return out.let(f"{out.value(kernel.overlaps(row, box, rival))} & ({rivals} >= 0)")

        out.line("count, start = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)")
        out.line(f"down = tl.arange(0, {size})[:, None]")
        with out.block(f"while (start < {out.dim(candidates)}) & (count < {most})"):
            place = out.tile("y", candidates, "start", size, "columns")
            box = kernel.candidates[row, place]
            numbers = out.let(f"tl.broadcast_to({out.value(box)}, (1, {size}))")
            is_real = out.let(" & ".join([f"({numbers} >= 0)", *out.live(place)]))
            out.line(f"struck = tl.zeros(({size}, {size}), tl.int32)")
            out.line("tl.debug_barrier()")  # Other threads stored the choices that are read here.
            with out.block(
                f"for earlier in range(0, count * tl.max({is_real}.to(tl.int32)), {size})"
            ):
                rivals = out.let(f"tl.load({chosen} + earlier + down, earlier + down < count, -1)")
                out.line(f"struck |= {overlaps(rivals)}.to(tl.int32)")
            rivals = out.let(f"tl.trans({numbers})")
            out.line(f"""
                beats = {overlaps(rivals)} & (start + down < y)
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
                start += {size}
            """)
        return rows


def nms_tactics(kernel: NmsKernel, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    is_long = (
        size(kernel.candidates.shape[1]) > 256 and size(kernel.result.shape[0]) <= gpu.processors
    )
    return [NmsTiles(size=128, warps=16) if is_long else NmsTiles(size=64, warps=4)]
