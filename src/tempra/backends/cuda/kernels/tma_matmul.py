"""Large products of 16 or 8 bits, fed by TMA, the Tensor Memory Accelerator, from Hopper on."""

from __future__ import annotations

from dataclasses import dataclass

from tempra.backends.cuda.kernels.matmul import (
    PackedMatmul,
    column_pieces,
    dot,
    finished,
    sums_in_pieces,
    tile_position,
    zero_sums,
)
from tempra.backends.cuda.kernels.tactic import Tactic, power_of_two_below
from tempra.backends.cuda.triton import elements
from tempra.backends.cuda.triton.writer import Writer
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


@dataclass(frozen=True, kw_only=True)
class TmaMatmul(Tactic):
    """`blocks_per_sm` blocks stay on each processor, and take tile after tile.

    The loops over tiles and over depth are one pipeline, so the next tile's operands arrive during
    this tile's epilogue. That runs on `pieces` slices of columns in turn, which leaves more shared
    memory for stages. Descriptors clip ragged edges, and read zeros beyond them.

    Triton's tiles are powers of two. Other numbers of `columns`, which may fill the processors
    more evenly, are two such tiles side by side that share their left operand.

    A shallow product is `unrolled`: then a stage is a whole tile, with all that its epilogue reads.
    """

    rows: int
    columns: int
    depth: int
    blocks_per_sm: int
    pieces: int
    unrolled: bool = False

    def write(self, kernel: PackedMatmul, out: Writer) -> Dim:
        across = dims.ceildiv(kernel.b.shape[2], self.columns)
        down = self.row_tiles(kernel)
        tiles = down * across
        steps = out.size(dims.ceildiv(kernel.a.shape[2], self.depth))
        weights, count = kernel.b.transposed(0, 2, 1), out.dim(tiles)
        out.wait_for_previous_kernel()
        # The epilogue has its own counter, or else the pipeline would wait for it.
        out.line("done = tl.program_id(0) - tl.num_programs(0)")
        loop = f"tl.program_id(0), {count}, tl.num_programs(0), flatten={not self.unrolled}"

        def start_sums() -> None:
            for total, (_, width) in self._parts.items():
                out.line(f"{total} = {zero_sums(kernel, self.rows, width)}")

        def multiply(step: Dim) -> None:
            left, k = out.let(self.left(out, kernel, corner, step)), out.dim(step * self.depth)
            rights = [
                out.let(f"{box}.load([first_column + {first}, {k}]).T")
                for first, width in self._parts.values()
                for box in [descriptor(out, matrix_map(weights, (width, self.depth)))]
            ]
            for total, right in zip(self._parts, rights, strict=True):
                out.line(f"{total} = {dot(out, left, right, total, kernel)}")

        with out.block(f"for turn in tl.range({loop})"):
            out.line(f"tile = {out.in_turn('turn', count)}")
            row, column = tile_position(out, kernel, "tile", down, across)
            corner = self.corner(out, kernel, row)
            out.line(f"first_column = {column} * {self.columns}")
            if self.unrolled:
                assert isinstance(steps, int)
                positions = self._positions(out, kernel, corner, "first_column")
                for piece, position in enumerate(positions):
                    self._fetch(out, kernel, corner, "first_column", piece, position)
                start_sums()
                for step in range(steps):
                    multiply(step)
                self._finish(out, kernel, corner, "first_column", positions)
            else:
                start_sums()
                with out.block(f"for step in range({out.dim(steps)})"):
                    multiply(out.bind("step", steps))
                out.line(f"done += tl.num_programs(0)\nagain = {out.in_turn('done', count)}")
                row, column = tile_position(out, kernel, "again", down, across)
                out.line(f"start = {column} * {self.columns}")
                corner = self.corner(out, kernel, row)
                positions = self._positions(out, kernel, corner, "start")
                self._finish(out, kernel, corner, "start", positions)
        out.launch_dependents()
        return dims.minimum(tiles, out.gpu.processors * self.blocks_per_sm)

    @property
    def _parts(self) -> dict[str, tuple[int, int]]:
        """The variables that hold a tile's sums, each with its first column and its width."""
        wide = power_of_two_below(self.columns)
        rest = {"rest": (wide, self.columns - wide)} if self.columns > wide else {}
        return {"total": (0, wide), **rest}

    # How rows are cut into tiles

    def row_tiles(self, kernel: PackedMatmul) -> Dim:
        return dims.ceildiv(kernel.result.shape[1], self.rows)

    def corner(self, out: Writer, kernel: PackedMatmul, number: str) -> list[str]:
        """Where a tile of rows starts, in the coordinates of `rows_map`."""
        return [out.let(f"{number} * {self.rows}")]

    def rows_map(self, kernel: PackedMatmul, matrices: Lazy, width: int) -> TensorMap | None:
        return matrix_map(matrices, (self.rows, width))

    def row_axis(self, out: Writer, kernel: PackedMatmul, corner: list[str]) -> Dim:
        return out.tile("m", kernel.result.shape[1], corner[0], self.rows, "rows")

    def left(self, out: Writer, kernel: PackedMatmul, corner: list[str], step: Dim) -> str:
        a = descriptor(out, self.rows_map(kernel, kernel.a, self.depth))
        return f"{a}.load([{corner[0]}, {out.dim(step * self.depth)}])"

    # The epilogue

    def _positions(
        self, out: Writer, kernel: PackedMatmul, corner: list[str], start: str
    ) -> list[list[Dim]]:
        m = self.row_axis(out, kernel, corner)
        return [[0, m, n] for n in column_pieces(out, kernel, start, self.columns, self.pieces)]

    def _width(self, kernel: PackedMatmul) -> int:
        """The columns of the result in one piece."""
        return self.columns // self.pieces // kernel.gates

    def _place(self, kernel: PackedMatmul, corner: list[str], start: str, piece: int) -> str:
        first = f"{start} // {kernel.gates}" if kernel.gates > 1 else start
        return f"[{', '.join(corner)}, {first} + {piece * self._width(kernel)}]"

    def _fetch(
        self,
        out: Writer,
        kernel: PackedMatmul,
        corner: list[str],
        start: str,
        piece: int,
        at: list[Dim],
    ) -> None:
        width, place = self._width(kernel), self._place(kernel, corner, start, piece)
        for addend in tma_addends(kernel):
            box = descriptor(out, self.rows_map(kernel, addend, width))
            tile = f"{box}.load({place}).reshape({self.rows}, {width})"
            out.define(addend[at].to(addend.dtype), out.let(tile))

    def _finish(
        self,
        out: Writer,
        kernel: PackedMatmul,
        corner: list[str],
        start: str,
        positions: list[list[Dim]],
    ) -> None:
        columns = self.columns // self.pieces
        sums = [
            piece
            for total, (_, width) in self._parts.items()
            for piece in sums_in_pieces(out, kernel, total, self.rows, width, width // columns)
        ]
        written = self.rows_map(kernel, written_by(kernel), self._width(kernel))
        for piece, position in enumerate(positions):
            if not self.unrolled:
                self._fetch(out, kernel, corner, start, piece, position)
            ((_, code),) = finished(out, kernel, position, sums[piece], self.rows, columns)
            if written:
                box = descriptor(out, written)
                place = self._place(kernel, corner, start, piece)
                out.line(f"{box}.store({place}, {code}.reshape({box}.block_shape))")
            else:
                out.store(kernel.result, position, code)


def descriptor(out: Writer, described: TensorMap | None) -> str:
    """Triton is told that a box is a matrix, which it is in shared memory.

    If it knew of more axes, it would take the tile through registers to reshape it.
    """
    assert described is not None
    *outer, width = described.box
    box = [*[1] * (len(outer) - 1), dims.product(outer), width]
    element = elements.names(described.buffer.dtype, out.gpu)[1]
    return out.parameter(described, f"tensordesc<{element}[{','.join(map(str, box))}]>")
