"""Matrix products on tensor cores, whose operands are any formulas. Dense convolutions too."""

from __future__ import annotations

from dataclasses import dataclass

from tempra.backends.cuda.kernels.row_statistics import (
    ChunkSums,
    StatisticsOfTile,
    store_chunk_sums,
)
from tempra.backends.cuda.kernels.split_k import take_part, whole_sums
from tempra.backends.cuda.kernels.tactic import Tactic
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.spelling import type_name
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.encodings import rounded_to_tf32
from tempra.lowering.formulas.lazy import Lazy
from tempra.lowering.kernels import ConvKernel, MatmulKernel, OverflowCheck, ProductKernel, Store
from tempra.scheduling.gates import GATE_COLUMNS
from tempra.scheduling.overflow import can_overflow, overflow_fault
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F16, F32, I8, U8, DType

BAND = 64
LEAST_3XTF32 = 64  # terms of a sum
MOST_CACHED_WEIGHT_BYTES, BAND_TILES = 12 * 2**20, 16
SMALL_TILE = 32  # results for each thread, up to which the epilogue's loads can wait in registers


@dataclass(frozen=True)
class PackedMatmul(MatmulKernel):
    """A product with its operands where the templates want them.

    Tensor cores leave each thread with pairs of columns, too few bytes to store or load at once in
    8 bits. So for such results the weights are `interleaved`: within each `BAND` of columns they
    are put in the order that gives a thread 16 neighbours.
    """

    interleaved: bool = False
    image: ConvKernel | None = None  # if `a` is the patches of one
    chunk_sums: tuple[ChunkSums, ...] = ()  # of its result
    # Numbers for each row, which the epilogue reads. It computes them itself, and stores them.
    statistics: tuple[Store, ...] = ()

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return *super().operands, *(store.values for store in self.statistics)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        sums = (x.buffer for x in self.chunk_sums)
        return *super().writes, *sums, *(x.buffer for x in self.statistics)


def interleaved_column(place: Dim) -> Dim:
    """Which column of the weights is multiplied at a place."""
    return place // BAND * BAND + place // 2 % 4 * 16 + place // 8 % 8 * 2 + place % 2


def uses_3xtf32(kernel: ProductKernel, gpu: Architecture) -> bool:
    """Short sums stay in FP32 arithmetic, where that is the more exact."""
    depth = dims.typical(kernel.a.shape[2]) if isinstance(kernel, MatmulKernel) else LEAST_3XTF32
    is_fp32 = kernel.precision == F32 and not kernel.tf32 and not kernel.runs_at_load
    return is_fp32 and gpu.has_fast_tf32 and depth >= LEAST_3XTF32


def tile_position(
    out: Writer, kernel: MatmulKernel, tile: str, down: Dim, across: Dim
) -> list[str]:
    """A tile's row and column among the tiles of one matrix.

    Blocks that run together should share operands in the L2 cache. So with weights that overflow
    it, tiles go down a band of rows before they go across.
    """
    rows, columns = out.dim(down), out.dim(across)
    weights = dims.typical(dims.product(kernel.b.shape[1:])) * kernel.precision.itemsize
    if weights <= MOST_CACHED_WEIGHT_BYTES or down == 1:
        return [f"{tile} // {columns}", f"{tile} % {columns}"]
    first = out.let(f"{tile} // ({BAND_TILES} * {columns}) * {BAND_TILES}")
    height = out.let(f"tl.maximum(tl.minimum({rows} - {first}, {BAND_TILES}), 1)")
    rest = out.let(f"{tile} - {first} * {columns}")
    return [f"({first} + {rest} % {height})", f"{rest} // {height}"]


def dot(out: Writer, a: str, b: str, total: str, kernel: ProductKernel) -> str:
    if uses_3xtf32(kernel, out.gpu):
        return f"intrinsics.dot_3xtf32({a}, {b})" + f" + {total}" * (total != "None")
    if kernel.precision == U8:
        return f"intrinsics.dot_unsigned({a}, {b}, {total})"
    # Left to itself, Triton would take TF32 for float32.
    manner = f', input_precision="{"tf32" if kernel.tf32 else "ieee"}"'
    options = {F32: manner, I8: ", out_dtype=tl.int32"}.get(kernel.precision, "")
    return f"tl.dot({a}, {b}, {total}{options})"


def zero_sums(kernel: ProductKernel, rows: int, columns: int) -> str:
    return f"tl.zeros(({rows}, {columns}), {type_name(kernel.total.dtype)})"


def column_pieces(
    out: Writer, kernel: MatmulKernel, start: str, columns: int, count: int
) -> list[Dim]:
    """An axis of the result for each of the equal slices of a tile that begins at `start`."""
    extent, width = kernel.result.shape[2], columns // count // kernel.gates
    ragged = extent == 0 or dims.multiple(out.size(kernel.b.shape[2])) % columns != 0
    first = f"{start} // {kernel.gates}" if kernel.gates > 1 else start
    return [
        out.tile(f"n{n}", extent, f"{first} + {n * width}", width, "columns", ragged=ragged)
        for n in range(count)
    ]


def sums_in_pieces(
    out: Writer, kernel: PackedMatmul, sums: str, rows: int, columns: int, count: int
) -> list[str]:
    """The slices of a tile, with their columns in order. None of this moves a register."""
    if kernel.interleaved:
        bands = f"{sums}.reshape({rows}, {columns // BAND}, 8, 4, 2).permute(0, 1, 3, 2, 4)"
        sums = out.let(f"{bands}.reshape({rows}, {columns})")
    pieces = column_slices(out, sums, rows, columns, count)
    return [out.let(f"hopper.row_major({x})") for x in pieces] if out.is_gluon else pieces


def column_slices(out: Writer, tile: str, rows: int, columns: int, count: int) -> list[str]:
    """Equal ones, whose number is a power of two."""
    slices = [tile]
    while len(slices) < count:
        columns //= 2
        for whole in slices:
            halves = f"{whole}.reshape({rows}, 2, {columns}).permute(0, 2, 1)"
            out.line(f"{whole}a, {whole}b = {halves}.split()")
        slices = [whole + half for whole in slices for half in "ab"]
    return slices


def finished(
    out: Writer, kernel: MatmulKernel, position: list[Dim], sums: str, rows: int, columns: int
) -> list[tuple[Store, str]]:
    """What one piece of a tile, whose sums have that shape, stores in each result."""
    width = columns // kernel.gates
    gates = [sums]
    if kernel.gates > 1:
        groups = f"{rows}, {width // GATE_COLUMNS}"
        pairs = ", 2" * (levels := kernel.gates.bit_length() - 1)
        order = ", ".join(map(str, [0, 1, 2 + levels, *range(levels + 1, 1, -1)]))
        gates = [out.let(f"{sums}.reshape({groups}{pairs}, {GATE_COLUMNS}).permute({order})")]
        while len(gates) < kernel.gates:
            halves = [(out.name(), out.name()) for _ in gates]
            for (first, second), whole in zip(halves, gates, strict=True):
                out.line(f"{first}, {second} = {whole}.split()")
            gates = [half for pair in halves for half in pair]
        gates = [out.let(f"{gate}.reshape({rows}, {width})") for gate in gates]
    stand_ins: dict[scalar.Scalar, scalar.Scalar] = {}
    for number, code in enumerate(gates):
        out.define(stand_in := out.placeholder(kernel.total.dtype), code)
        stand_ins[scalar.Argument(kernel.total.dtype, number)] = stand_in
    values = ((x, scalar.replace(x.at(position)[1], stand_ins)) for x in kernel.results)
    return [(x, out.result(x, position, value, (rows, width))) for x, value in values]


def operand_tile(
    out: Writer, kernel: MatmulKernel, side: int, position: list[Dim], shape: tuple[int, int]
) -> str:
    """A tile of the left (0) or the right (1) operand, with zeros past the end of the depth."""
    x, depth = kernel.operands[side], 2 - side
    inside = scalar.less(position[depth], out.size(x.shape[depth]))
    value = scalar.guarded(inside, x[position], 0).to(
        kernel.right_type if side else kernel.precision
    )
    is_rounded = side and x.is_constant and not kernel.encoded  # as it was packed
    if kernel.tf32 and not is_rounded:
        value = rounded_to_tf32(value)
    code = out.rounded(value, operand_check(kernel, x, value.dtype), shape)
    return out.let(f"tl.broadcast_to({code}, {shape})")


def operand_check(kernel: ProductKernel, x: Lazy, dtype: DType) -> OverflowCheck | None:
    """For an operand that is rounded to a type as it is loaded."""
    may_overflow = dtype == F16 and not x.is_constant and can_overflow(x.value)
    return OverflowCheck(overflow_fault(kernel.result.values.nodes[:1])) if may_overflow else None


@dataclass(frozen=True, kw_only=True)
class Tiled(Tactic):
    """Each block computes `rows` by `columns` results, `depth` products at a time.

    A convolution is the product of its patches, so its operand's formula does the gathering: once
    `depth` divides the channels, the tap is one number for a whole step. With `split`, that many
    blocks share a tile's depth.
    """

    rows: int
    columns: int
    depth: int
    split: int = 1

    def write(self, kernel: PackedMatmul, out: Writer) -> Dim:
        (batch, rows, _), columns = kernel.result.shape, kernel.b.shape[2]
        down, across = dims.ceildiv(rows, self.rows), dims.ceildiv(columns, self.columns)
        steps = dims.ceildiv(out.size(kernel.a.shape[2]), self.depth * self.split)
        take_part(out, out.program, self.split)
        b: Dim = 0
        within = "tile"
        if batch != 1:
            b = out.bind("b", batch, f"tile // {out.dim(down * across)}")
            within = out.let(f"tile % {out.dim(down * across)}")
        row_tile, column_tile = tile_position(out, kernel, within, down, across)
        m = out.tile("m", rows, f"{row_tile} * {self.rows}", self.rows, "rows")
        out.line(f"start = {column_tile} * {self.columns}")
        n = out.tile("n", columns, "start", self.columns, "columns")
        pieces = [n]
        if kernel.interleaved or kernel.gates > 1:
            count = self.columns // BAND if kernel.interleaved else 1
            pieces = column_pieces(out, kernel, "start", self.columns, count)
        ka = out.tile("ka", self.depth, "0", self.depth, "columns")
        kb = out.tile("kb", self.depth, "0", self.depth, "rows")
        values = [x.at([b, m, piece])[1] for piece in pieces for x in kernel.results]
        statistics = StatisticsOfTile(out, kernel.statistics, m, self.rows)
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
        statistics.load()
        out.line(f"total = {zero_sums(kernel, self.rows, self.columns)}")
        with out.block(f"for turn in range({out.dim(steps)})"):
            step = out.bind_step(steps * self.split, f"part * {out.dim(steps)} + turn")
            k = step * self.depth
            left = operand_tile(out, kernel, 0, [b, m, k + ka], (self.rows, self.depth))
            right = operand_tile(out, kernel, 1, [b, k + kb, n], (self.depth, self.columns))
            out.line(f"total = {dot(out, left, right, 'total', kernel)}")
        out.launch_dependents()
        statistics.compute()
        tiles = batch * down * across
        with whole_sums(out, kernel, {"total": (self.rows, self.columns)}, tiles, self.split):
            sums = sums_in_pieces(out, kernel, "total", self.rows, self.columns, len(pieces))
            for piece, its_sums in zip(pieces, sums, strict=True):
                at, width = [b, m, piece], self.columns // len(pieces)
                for store, code in finished(out, kernel, at, its_sums, self.rows, width):
                    out.store(store, at, code)
            if kernel.chunk_sums:
                store_chunk_sums(out, kernel.chunk_sums, code, m, columns, (self.rows, width))
            statistics.store()
        return tiles * self.split
