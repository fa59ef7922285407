"""Large products of 16 or 8 bits, fed by TMA, the Tensor Memory Accelerator, from Hopper on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from tempra.backends.cuda.kernels.matmul import (
    PackedMatmul,
    column_pieces,
    dot,
    finished,
    sums_in_pieces,
    tile_position,
    zero_sums,
)
from tempra.backends.cuda.kernels.split_k import take_part, whole_sums
from tempra.backends.cuda.kernels.tactic import Tactic, power_of_two_below
from tempra.backends.cuda.triton import elements
from tempra.backends.cuda.triton.writer import NARROW_LIMIT, Writer
from tempra.lowering.formulas.lazy import Lazy, pointwise
from tempra.lowering.kernels import MatmulKernel
from tempra.program.records import TensorMap
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Role
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import BOOL, computed_as


def tensor_map(view: Lazy, box: tuple[int, ...] = ()) -> TensorMap | None:
    """A descriptor of a view, if TMA can move it.

    Its last axis must be contiguous, and the others evenly spaced on 16-byte boundaries. The
    caller's own tensors are left out, since a descriptor would have to be encoded again for each
    new address.
    """
    access, last = view.access, len(view.shape) - 1
    if access is None or view.stride(last) != 1 or access.buffer.role in (Role.INPUT, Role.OUTPUT):
        return None
    strides: list[Dim] = [1]
    for axis in reversed(range(last)):
        span = strides[0] * view.shape[axis + 1]
        stride = span if view.shape[axis] == 1 else view.stride(axis)
        if stride is None or not dims.at_most(view.shape[last], stride):
            return None
        strides.insert(0, stride)
    start, item = dims.substitute(access.offset, dict.fromkeys(view.axes, 0)), access.dtype.itemsize
    if (
        item > 2
        or access.dtype == BOOL
        or any(NARROW_LIMIT <= dims.bounds(size)[1] < math.inf for size in view.shape)
        or any(dims.multiple(x) * item % 16 for x in (start, *strides[:-1]))
    ):
        return None
    return TensorMap(access.buffer, start, view.shape, tuple(strides), box, swizzle=0)


def matrix_map(matrices: Lazy, box: tuple[int, ...] = ()) -> TensorMap | None:
    return (
        tensor_map(matrices.reshaped(*matrices.shape[1:]), box) if matrices.shape[0] == 1 else None
    )


def can_use_tma(kernel: PackedMatmul) -> bool:
    a, b = matrix_map(kernel.a), matrix_map(kernel.b.transposed(0, 2, 1))
    is_plain = len(kernel.writes) == len(kernel.results) == 1
    return bool(a and b and a.buffer.dtype == kernel.precision) and is_plain


def tma_addends(kernel: MatmulKernel) -> list[Lazy]:
    """The matrices that the epilogue reads, such as a residual, which TMA can bring too."""
    values = kernel.result.values
    views = (Lazy(values.shape, x.to(computed_as(x.dtype)), x.dtype) for x in values.loads)
    return [view for view in views if matrix_map(view)]


def written_by(kernel: MatmulKernel) -> Lazy:
    result = kernel.result
    return pointwise(result.shape, lambda at: scalar.load(result.buffer, result.at(at)[0]))


class Tile(NamedTuple):
    """Where a tile starts, as code."""

    corner: list[str]  # of its rows, in the coordinates of `rows_map`
    column: str


@dataclass(frozen=True, kw_only=True)
class TmaMatmul(Tactic):
    """`blocks_per_sm` blocks stay on each processor, and take tile after tile.

    The loops over tiles and over depth are one pipeline, so the next tile's operands arrive during
    this tile's epilogue. That runs on `pieces` slices of columns in turn, which leaves more shared
    memory for stages. Descriptors clip ragged edges, and read zeros beyond them.

    Triton's tiles are powers of two. Other numbers of `columns`, which may fill the processors
    more evenly, are two such tiles side by side that share their left operand.

    A shallow product is `unrolled`: then a stage is a whole tile, with all that its epilogue reads.
    With `split`, that many blocks share a tile's depth.
    """

    rows: int
    columns: int
    depth: int
    blocks_per_sm: int
    pieces: int
    unrolled: bool = False
    split: int = 1

    def write(self, kernel: PackedMatmul, out: Writer) -> Dim:
        steps, count = self.steps(out, kernel), out.dim(self.tiles(kernel) * self.split)
        out.wait_for_previous_kernel()
        # The epilogue has its own counter, or else the pipeline would wait for it.
        out.line("done = tl.program_id(0) - tl.num_programs(0)")
        is_flat = not self.unrolled and self.split == 1
        loop = f"tl.program_id(0), {count}, tl.num_programs(0), flatten={is_flat}"

        def start_sums() -> None:
            for total, (_, width) in self.parts.items():
                out.line(f"{total} = {zero_sums(kernel, self.rows, width)}")

        def multiply(step: Dim) -> None:
            a, place = descriptor(out, self.left_map(kernel)), self.left(out, kernel, tile, step)
            left = out.let(f"{a}.load({place}).reshape({self.rows}, {self.depth})")
            rights = [
                out.let(f"{descriptor(out, b)}.load({self.right(out, tile, total, step)}).T")
                for total, b in self.right_maps(kernel).items()
            ]
            for total, right in zip(self.parts, rights, strict=True):
                out.line(f"{total} = {dot(out, left, right, total, kernel)}")

        with out.block(f"for turn in tl.range({loop})"):
            tile = self.tile_at(out, kernel, "turn")
            if self.unrolled:
                assert isinstance(steps, int)
                positions = self.positions(out, kernel, tile)
                for piece, position in enumerate(positions):
                    self._fetch(out, kernel, tile, piece, position)
                start_sums()
                for number in range(steps):
                    multiply(number)
            else:
                start_sums()
                with out.block(f"for step in range({out.dim(steps)})"):
                    step = f"part * {out.dim(steps)} + step"
                    multiply(out.bind("place", steps * self.split, step))
                if is_flat:
                    out.line("done += tl.num_programs(0)")
                    tile = self.tile_at(out, kernel, "done")
                positions = self.positions(out, kernel, tile)
            shapes = {total: (self.rows, width) for total, (_, width) in self.parts.items()}
            with whole_sums(out, kernel, shapes, self.tiles(kernel), self.split):
                self._finish(out, kernel, tile, positions)
        out.launch_dependents()
        return self.blocks(out, kernel)

    def _fetch(
        self, out: Writer, kernel: PackedMatmul, tile: Tile, piece: int, at: list[Dim]
    ) -> None:
        width, place = self.width(kernel), self.place(out, kernel, tile, piece)
        for addend in tma_addends(kernel):
            box = descriptor(out, self.rows_map(kernel, addend, width))
            code = f"{box}.load({place}).reshape({self.rows}, {width})"
            out.define(addend[at].to(addend.dtype), out.let(code))

    def _finish(
        self, out: Writer, kernel: PackedMatmul, tile: Tile, positions: list[list[Dim]]
    ) -> None:
        columns, sums = self.columns // self.pieces, self.sums(out, kernel)
        written = self.rows_map(kernel, written_by(kernel), self.width(kernel))
        for piece, position in enumerate(positions):
            if not self.unrolled:
                self._fetch(out, kernel, tile, piece, position)
            ((_, code),) = finished(out, kernel, position, sums[piece], self.rows, columns)
            if written:
                box, place = descriptor(out, written), self.place(out, kernel, tile, piece)
                out.line(f"{box}.store({place}, {code}.reshape({box}.block_shape))")
            else:
                out.store(kernel.result, position, code)

    # How the work is shared out

    def tiles(self, kernel: PackedMatmul) -> Dim:
        return self.row_tiles(kernel) * dims.ceildiv(kernel.b.shape[2], self.columns)

    def blocks(self, out: Writer, kernel: PackedMatmul) -> Dim:
        most = out.gpu.processors * self.blocks_per_sm
        return dims.minimum(self.tiles(kernel) * self.split, most)

    def tile_at(self, out: Writer, kernel: PackedMatmul, turn: str) -> Tile:
        take_part(out, out.in_turn(turn, out.dim(self.tiles(kernel) * self.split)), self.split)
        across = dims.ceildiv(kernel.b.shape[2], self.columns)
        row, column = tile_position(out, kernel, "tile", self.row_tiles(kernel), across)
        return Tile(self.corner(out, kernel, row), out.let(f"{column} * {self.columns}"))

    def steps(self, out: Writer, kernel: PackedMatmul) -> Dim:
        """Of one part. The split must divide those of a whole tile."""
        return out.size(dims.ceildiv(kernel.a.shape[2], self.depth * self.split))

    # Operands

    @property
    def parts(self) -> dict[str, tuple[int, int]]:
        """The variables that hold a tile's sums, each with its first column and its width."""
        wide = power_of_two_below(self.columns)
        rest = {"rest": (wide, self.columns - wide)} if self.columns > wide else {}
        return {"total": (0, wide), **rest}

    def right_maps(self, kernel: PackedMatmul) -> dict[str, TensorMap | None]:
        weights = kernel.b.transposed(0, 2, 1)
        return {x: matrix_map(weights, (width, self.depth)) for x, (_, width) in self.parts.items()}

    def right(self, out: Writer, tile: Tile, total: str, step: Dim) -> str:
        """Where a step's weights start, for one of the `parts`."""
        column = f"{tile.column} + {self.parts[total][0]}"
        return coordinates(out, column, out.dim(step * self.depth))

    # How rows are cut into tiles

    def row_tiles(self, kernel: PackedMatmul) -> Dim:
        return dims.ceildiv(kernel.result.shape[1], self.rows)

    def corner(self, out: Writer, kernel: PackedMatmul, number: str) -> list[str]:
        return [out.let(f"{number} * {self.rows}")]

    def rows_map(self, kernel: PackedMatmul, matrices: Lazy, width: int) -> TensorMap | None:
        return matrix_map(matrices, (self.rows, width))

    def row_axis(self, out: Writer, kernel: PackedMatmul, tile: Tile) -> Dim:
        return out.tile("m", kernel.result.shape[1], tile.corner[0], self.rows, "rows")

    def left_map(self, kernel: PackedMatmul) -> TensorMap | None:
        return self.rows_map(kernel, kernel.a, self.depth)

    def left(self, out: Writer, kernel: PackedMatmul, tile: Tile, step: Dim) -> str:
        """Where a step's left operand starts."""
        return coordinates(out, *tile.corner, out.dim(step * self.depth))

    # The pieces of the epilogue

    def sums(self, out: Writer, kernel: PackedMatmul) -> list[str]:
        columns = self.columns // self.pieces
        return [
            piece
            for total, (_, width) in self.parts.items()
            for piece in sums_in_pieces(out, kernel, total, self.rows, width, width // columns)
        ]

    def positions(self, out: Writer, kernel: PackedMatmul, tile: Tile) -> list[list[Dim]]:
        m = self.row_axis(out, kernel, tile)
        columns = column_pieces(out, kernel, tile.column, self.columns, self.pieces)
        return [[0, m, n] for n in columns]

    def width(self, kernel: PackedMatmul) -> int:
        """The columns of the result in one piece."""
        return self.columns // self.pieces // kernel.gates

    def place(self, out: Writer, kernel: PackedMatmul, tile: Tile, piece: int) -> str:
        first = f"{tile.column} // {kernel.gates}" if kernel.gates > 1 else tile.column
        return coordinates(out, *tile.corner, f"{first} + {piece * self.width(kernel)}")


def coordinates(out: Writer, *codes: str) -> str:
    """Of a box. They have 32 bits even where offsets need 64."""
    return f"[{', '.join(f'tl.cast({x}, tl.int32)' if out.wide else x for x in codes)}]"


def descriptor(out: Writer, described: TensorMap | None) -> str:
    """Triton is told that a box is a matrix, which it is in shared memory.

    If it knew of more axes, it would take the tile through registers to reshape it.
    """
    assert described is not None
    (*outer, width), dtype = described.box, described.buffer.dtype
    box = [*[1] * (len(outer) - 1), dims.product(outer), width]
    kind = f"{elements.names(dtype, out.gpu)[1]}[{','.join(map(str, box))}]"
    if out.is_gluon:
        swizzle = min(width * dtype.itemsize, 128) * (width * dtype.itemsize >= 32)
        kind += f",NVMMASharedLayout({swizzle}, {8 * dtype.itemsize}, {len(box)})"
    return out.parameter(described, f"tensordesc<{kind}>")
