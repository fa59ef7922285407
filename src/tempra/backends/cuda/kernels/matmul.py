"""Matrix products on tensor cores, whose operands are any formulas. Dense convolutions too."""

from __future__ import annotations

from dataclasses import dataclass

from tempra.backends.cuda.kernels.tactic import Tactic
from tempra.backends.cuda.triton.spelling import type_name
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.encodings import rounded_to_tf32
from tempra.lowering.kernels import ConvKernel, MatmulKernel, ProductKernel
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, I8, I32, U8

MOST_SPLIT_TILES = 512
SPLIT_K_COUNTERS = Buffer(Role.STATE, "tickets", I32, MOST_SPLIT_TILES)
BAND = 64
SMALL_TILE = 32  # results for each thread, up to which the epilogue's loads can wait in registers


@dataclass(frozen=True)
class Packed(MatmulKernel):
    """A product with its operands where the templates want them.

    Tensor cores leave each thread with pairs of columns, too few bytes to store or load at once in
    8 bits. So for such results the weights are `interleaved`: within each `BAND` of columns they
    are put in the order that gives a thread 16 neighbours.
    """

    interleaved: bool = False
    image: ConvKernel | None = None  # if `a` is the patches of one


def interleaved_column(place: Dim) -> Dim:
    """Which column of the weights is multiplied at a place."""
    return place // BAND * BAND + place // 2 % 4 * 16 + place // 8 % 8 * 2 + place % 2


def dot(a: str, b: str, total: str, kernel: ProductKernel) -> str:
    if kernel.precision == U8:
        return f"intrinsics.dot_unsigned({a}, {b}, {total})"
    # Left to itself, Triton would take TF32 for float32.
    manner = f', input_precision="{"tf32" if kernel.tf32 else "ieee"}"'
    options = {F32: manner, I8: ", out_dtype=tl.int32"}.get(kernel.precision, "")
    return f"tl.dot({a}, {b}, {total}{options})"


def start_sums(out: Writer, kernel: ProductKernel, rows: int, columns: int) -> None:
    out.line(f"total = tl.zeros(({rows}, {columns}), {type_name(kernel.total.dtype)})")


def column_pieces(
    out: Writer, kernel: MatmulKernel, start: str, columns: int, count: int
) -> list[Dim]:
    """An axis for each of the equal slices of a tile's columns."""
    extent, width = kernel.result.shape[2], columns // count
    ragged = dims.multiple(out.size(extent)) % columns != 0
    return [
        out.tile(f"n{n}", extent, f"{start} + {n * width}", width, "columns", ragged=ragged)
        for n in range(count)
    ]


def sums_in_pieces(out: Writer, kernel: Packed, rows: int, columns: int, count: int) -> list[str]:
    """The slices of `total`, with their columns in order. None of this moves a register."""
    totals, width = ["total"], columns
    if kernel.interleaved:
        bands = f"total.reshape({rows}, {columns // BAND}, 8, 4, 2).permute(0, 1, 3, 2, 4)"
        out.line(f"ordered = {bands}.reshape({rows}, {columns})")
        totals = ["ordered"]
    while len(totals) < count:
        width //= 2
        for total in totals:
            halves = f"{total}.reshape({rows}, 2, {width}).permute(0, 2, 1)"
            out.line(f"{total}0, {total}1 = {halves}.split()")
        totals = [total + half for total in totals for half in "01"]
    return totals


def finished(out: Writer, kernel: MatmulKernel, position: list[Dim], sums: str, piece: int) -> str:
    """The epilogue of one piece."""
    summed = scalar.Argument(kernel.total.dtype, piece)
    out.define(summed, sums)
    return out.result(scalar.replace(kernel.result.at(position)[1], {kernel.total: summed}))


def _operand(
    out: Writer, kernel: MatmulKernel, side: int, position: list[Dim], shape: tuple[int, int]
) -> str:
    """A tile of the left (0) or the right (1) operand, with zeros past the end of the depth."""
    x, depth = kernel.operands[side], 2 - side
    inside = scalar.less(position[depth], out.size(x.shape[depth]))
    value = scalar.guarded(inside, x[position], 0).to(
        kernel.right_type if side else kernel.precision
    )
    if kernel.tf32 and not (side and x.is_constant):  # weights were rounded as they were packed
        value = rounded_to_tf32(value)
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

    def write(self, kernel: Packed, out: Writer) -> Dim:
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
        out.line(f"start = tile % {out.dim(across)} * {self.columns}")
        n = out.tile("n", columns, "start", self.columns, "columns")
        pieces = [n]
        if kernel.interleaved:
            pieces = column_pieces(out, kernel, "start", self.columns, self.columns // BAND)
        ka = out.tile("ka", self.depth, "0", self.depth, "columns")
        kb = out.tile("kb", self.depth, "0", self.depth, "rows")
        values = [kernel.result.at([b, m, piece])[1] for piece in pieces]
        is_small = self.rows * self.columns <= SMALL_TILE * 32 * self.warps
        for value in values * is_small:
            out.preload(value, weights_only=True)
        out.wait_for_previous_kernel()
        for value in values * is_small:
            out.preload(value, weights_only=False)
        # Triton gives an epilogue the layout of whichever tile came last, which must be the sums.
        for part in scalar.walk(*values) if kernel.interleaved else ():
            if isinstance(part, scalar.Load) and dims.as_atom(m) in part.variables:
                out.preload(part, weights_only=False)
        start_sums(out, kernel, self.rows, self.columns)
        with out.block(f"for turn in range({out.dim(steps)})"):
            step = out.bind("step", steps * self.split, f"part * {out.dim(steps)} + turn")
            k = step * self.depth
            left = _operand(out, kernel, 0, [b, m, k + ka], (self.rows, self.depth))
            right = _operand(out, kernel, 1, [b, k + kb, n], (self.depth, self.columns))
            out.line(f"total = {dot(left, right, 'total', kernel)}")
        out.launch_dependents()
        tiles = batch * down * across

        def finish() -> None:
            sums = sums_in_pieces(out, kernel, self.rows, self.columns, len(pieces))
            for number, piece in enumerate(pieces):
                position = [b, m, piece]
                out.store(
                    kernel.result, position, finished(out, kernel, position, sums[number], number)
                )

        if self.split == 1:
            finish()
        else:
            partials = self._store_split_k_partials(out, kernel, tiles)
            with out.block(f"if ticket == {self.split - 1}"):
                out.line(f"tl.store({out.pointer(SPLIT_K_COUNTERS)} + tile, 0)")
                area = self.rows * self.columns
                loads = (
                    f'tl.load({partials} + {p * area}, cache_modifier=".cg")'
                    for p in range(self.split)
                )
                out.line(f"total = {' + '.join(loads)}")
                finish()
        return tiles * self.split

    def _store_split_k_partials(self, out: Writer, kernel: MatmulKernel, tiles: Dim) -> str:
        """Store this block's sums and take a ticket. Gives where the tile's first part lies."""
        area, most = (
            self.rows * self.columns,
            min(MOST_SPLIT_TILES, 2 * dims.typical(out.size(tiles)) + 16),
        )
        out.conditions.append(dims.is_at_most(out.size(tiles), most))
        size = dims.minimum(out.size(tiles), most) * self.split * area
        buffer = Buffer(
            Role.ACTIVATION, f"partial {kernel.result.buffer.name}", kernel.total.dtype, size
        )
        rows, columns = (f"tl.arange(0, {side})" for side in (self.rows, self.columns))
        within = f"{rows}[:, None] * {self.columns} + {columns}[None, :]"
        partials = out.let(f"{out.pointer(buffer)} + tile * {self.split * area} + ({within})")
        out.line(f"""
            tl.store({partials} + part * {area}, total)
            tl.debug_barrier()
            ticket = tl.atomic_add({out.pointer(SPLIT_K_COUNTERS)} + tile, 1, sem="acq_rel")
        """)
        return partials
