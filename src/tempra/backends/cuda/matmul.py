"""Matrix products on tensor cores, whose operands are any formulas. Dense convolutions too."""

from __future__ import annotations

from dataclasses import dataclass

from tempra.backends.cuda.tactic import Tactic
from tempra.backends.cuda.writer import Writer
from tempra.graph import dims, scalar
from tempra.graph.buffer import Buffer, Role
from tempra.graph.dims import Dim
from tempra.graph.dtypes import F32, I32, DType
from tempra.lowering.kernels import TOTAL, Matmul
from tempra.lowering.lazy import Lazy

MOST_SPLIT_TILES = 512
TICKETS = Buffer(Role.STATE, "tickets", I32, MOST_SPLIT_TILES)
SMALL_TILE = 32  # results for each thread, up to which the epilogue's loads can wait in registers


def dot(a: str, b: str, total: str, precision: DType) -> str:
    """Left to itself, Triton would round float32 operands to TF32."""
    exact = ', input_precision="ieee"' if precision == F32 else ""
    return f"tl.dot({a}, {b}, {total}{exact})"


def operand(
    out: Writer, x: Lazy, position: list[Dim], depth: int, shape: tuple[int, int], precision: DType
) -> str:
    """A tile of an operand, with zeros past the end of its axis `depth`."""
    inside = scalar.less(position[depth], out.size(x.shape[depth]))
    value = scalar.guarded(inside, x[position], 0).to(precision)
    return out.let(f"tl.broadcast_to({out.value(value)}, {shape})")


@dataclass(frozen=True, kw_only=True)
class Tiled(Tactic):
    """Each block computes `rows` by `columns` results, `depth` products at a time.

    A convolution is the product of its patches, so its operand's formula does the gathering: once
    `depth` divides the channels, the tap is one number for a whole step.

    With `split`, that many blocks share a tile's depth. Each stores its partial sums and takes a
    ticket. The last adds them up, always in the same order, and runs the epilogue.
    """

    rows: int
    columns: int
    depth: int
    split: int = 1

    def write(self, kernel: Matmul, out: Writer) -> Dim:
        batch, rows, columns = kernel.result.shape
        down, across = dims.ceildiv(rows, self.rows), dims.ceildiv(columns, self.columns)
        steps = dims.ceildiv(out.size(kernel.a.shape[2]), self.depth * self.split)
        out.line(f"tile = {out.program} // {self.split}\npart = {out.program} % {self.split}")
        row_tile = f"tile // {out.dim(across)}"
        b: Dim = 0
        if batch != 1:
            b = out.bind("b", batch, f"{row_tile} // {out.dim(down)}")
            row_tile += f" % {out.dim(down)}"
        m = out.tile("m", rows, f"{row_tile} * {self.rows}", self.rows, "rows")
        n = out.tile(
            "n", columns, f"tile % {out.dim(across)} * {self.columns}", self.columns, "columns"
        )
        ka = out.tile("ka", self.depth, "0", self.depth, "columns")
        kb = out.tile("kb", self.depth, "0", self.depth, "rows")
        _, value = kernel.result.at([b, m, n])
        is_small = self.rows * self.columns <= SMALL_TILE * 32 * self.warps
        if is_small:
            out.preload(value, weights_only=True)
        out.wait()
        if is_small:
            out.preload(value, weights_only=False)
        out.line(f"total = tl.zeros(({self.rows}, {self.columns}), tl.float32)")
        with out.block(f"for turn in range({out.dim(steps)})"):
            step = out.bind("step", steps * self.split, f"part * {out.dim(steps)} + turn")
            k = step * self.depth
            left = operand(
                out, kernel.a, [b, m, k + ka], 2, (self.rows, self.depth), kernel.precision
            )
            right = operand(
                out, kernel.b, [b, k + kb, n], 1, (self.depth, self.columns), kernel.precision
            )
            out.line(f"total = {dot(left, right, 'total', kernel.precision)}")
        out.release()
        tiles = batch * down * across
        if self.split == 1:
            out.define(TOTAL, "total")
            out.store(kernel.result, [b, m, n], out.result(value))
        else:
            partials = self._hand_in(out, kernel, tiles)
            with out.block(f"if ticket == {self.split - 1}"):
                out.line(f"tl.store({out.pointer(TICKETS)} + tile, 0)")
                area = self.rows * self.columns
                loads = (
                    f'tl.load({partials} + {p * area}, cache_modifier=".cg")'
                    for p in range(self.split)
                )
                out.define(TOTAL, out.let(" + ".join(loads)))
                out.store(kernel.result, [b, m, n], out.result(value))
        return tiles * self.split

    def _hand_in(self, out: Writer, kernel: Matmul, tiles: Dim) -> str:
        """Store this block's sums and take a ticket. Gives where the tile's first part lies."""
        area, most = (
            self.rows * self.columns,
            min(MOST_SPLIT_TILES, 2 * dims.typical(out.size(tiles)) + 16),
        )
        out.conditions.append(dims.is_at_most(out.size(tiles), most))
        size = dims.minimum(out.size(tiles), most) * self.split * area
        buffer = Buffer(Role.ACTIVATION, f"partial {kernel.result.buffer.name}", F32, size)
        rows, columns = (f"tl.arange(0, {side})" for side in (self.rows, self.columns))
        within = f"{rows}[:, None] * {self.columns} + {columns}[None, :]"
        partials = out.let(f"{out.pointer(buffer)} + tile * {self.split * area} + ({within})")
        out.line(f"""
            tl.store({partials} + part * {area}, total)
            tl.debug_barrier()
            ticket = tl.atomic_add({out.pointer(TICKETS)} + tile, 1, sem="acq_rel")
        """)
        return partials
