"""Large float16 products, fed by the tensor copy engine of Hopper and later GPUs."""

from __future__ import annotations

from dataclasses import dataclass

from tempra.backends.cuda.tactic import Tactic
from tempra.backends.cuda.writer import Writer
from tempra.graph import dims, scalar
from tempra.graph.buffer import Role
from tempra.graph.dims import Dim
from tempra.graph.dtypes import F16, F32
from tempra.lowering.kernels import TOTAL, Matmul
from tempra.lowering.lazy import Lazy, pointwise
from tempra.plan.program import TensorMap


def tensor_map(matrix: Lazy, box: tuple[int, int] = (0, 0)) -> TensorMap | None:
    """A descriptor of a view [1, rows, columns], if the copy engine can move it.

    Rows must be evenly spaced on 16-byte boundaries. The caller's own tensors are left out, since
    a descriptor would have to be encoded again for each new address.
    """
    access, pitch = matrix.access, matrix.stride(1)
    if access is None or pitch is None or matrix.shape[0] != 1 or matrix.stride(2) != 1:
        return None
    start = dims.substitute(access.offset, dict.fromkeys(matrix.axes, 0))
    is_aligned = all(dims.multiple(dim) * access.dtype.itemsize % 16 == 0 for dim in (start, pitch))
    is_ours = access.buffer.role not in (Role.INPUT, Role.OUTPUT)
    if access.dtype != F16 or not (is_aligned and is_ours and dims.at_most(matrix.shape[2], pitch)):
        return None
    return TensorMap(access.buffer, start, matrix.shape[1:], (pitch, 1), box, swizzle=0)


def can_stream(kernel: Matmul) -> bool:
    return kernel.precision == F16 and all(
        map(tensor_map, (kernel.a, kernel.b.transposed(0, 2, 1)))
    )


def streamed_addends(kernel: Matmul) -> list[Lazy]:
    """The matrices that the epilogue reads, such as a residual, which can be streamed too."""
    values = kernel.result.values
    return [x for load in values.loads if tensor_map(x := Lazy(values.shape, load.to(F32), F16))]


@dataclass(frozen=True, kw_only=True)
class Streamed(Tactic):
    """`residents` blocks stay on each processor, and take tile after tile.

    The loops over tiles and over depth are one pipeline, so the next tile's operands arrive during
    this tile's epilogue. That runs on `pieces` slices of columns in turn, which leaves more shared
    memory for stages. Descriptors clip ragged edges, and read zeros beyond them.
    """

    rows: int
    columns: int
    depth: int
    residents: int
    pieces: int

    def write(self, kernel: Matmul, out: Writer) -> Dim:
        _, rows, columns = kernel.result.shape
        across = dims.ceildiv(columns, self.columns)
        tiles = dims.ceildiv(rows, self.rows) * across
        a = _descriptor(out, kernel.a, (self.rows, self.depth))
        b = _descriptor(out, kernel.b.transposed(0, 2, 1), (self.columns, self.depth))
        count, width = out.dim(tiles), out.dim(across)
        steps = out.dim(dims.ceildiv(kernel.a.shape[2], self.depth))
        out.wait()
        # The epilogue has its own counter, or else the pipeline would wait for it.
        out.line("finished = tl.program_id(0) - tl.num_programs(0)")
        with out.block(
            f"for tile in tl.range(tl.program_id(0), {count}, tl.num_programs(0), flatten=True)"
        ):
            out.line(f"""
                first_row = tile // {width} * {self.rows}
                first_column = tile % {width} * {self.columns}
                total = tl.zeros(({self.rows}, {self.columns}), tl.float32)
            """)
            with out.block(f"for step in range({steps})"):
                out.line(f"""
                    left = {a}.load([first_row, step * {self.depth}])
                    right = {b}.load([first_column, step * {self.depth}])
                    total = tl.dot(left, right.T, total)
                """)
            out.line(f"""
                finished += tl.num_programs(0)
                top, start = finished // {width} * {self.rows}, finished % {width} * {self.columns}
            """)
            self._finish(out, kernel)
        out.release()
        return dims.minimum(tiles, out.gpu.processors * self.residents)

    def _finish(self, out: Writer, kernel: Matmul) -> None:
        result, (_, rows, columns) = kernel.result, kernel.result.shape
        totals, width = ["total"], self.columns
        while len(totals) < self.pieces:
            width //= 2
            for total in totals:
                halves = f"{total}.reshape({self.rows}, 2, {width}).permute(0, 2, 1)"
                out.line(f"{total}0, {total}1 = {halves}.split()")
            totals = [total + half for total in totals for half in "01"]
        written = pointwise(result.shape, lambda at: scalar.load(result.buffer, result.at(at)[0]))
        m = out.tile("m", rows, "top", self.rows, "rows")
        for piece, total in enumerate(totals):
            corner = out.let(f"start + {piece * width}")
            n = out.tile(
                f"n{piece}",
                columns,
                corner,
                width,
                "columns",
                ragged=dims.multiple(columns) % self.columns != 0,
            )
            for addend in streamed_addends(kernel):
                box = _descriptor(out, addend, (self.rows, width))
                out.define(addend[0, m, n].to(F16), out.let(f"{box}.load([top, {corner}])"))
            summed = scalar.Argument(TOTAL.dtype, piece)
            out.define(summed, total)
            code = out.result(scalar.replace(result.at([0, m, n])[1], {TOTAL: summed}))
            if tensor_map(written):
                box = _descriptor(out, written, (self.rows, width))
                out.line(f"{box}.store([top, {corner}], {code})")
            else:
                out.store(result, [0, m, n], code)


def _descriptor(out: Writer, matrix: Lazy, box: tuple[int, int]) -> str:
    described = tensor_map(matrix, box)
    assert described is not None
    return out.parameter(described, f"tensordesc<fp16[{box[0]},{box[1]}]>")
