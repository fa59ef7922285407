"""Matrix products, and everything that can be seen as one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from tempra.backends.cpu.kernels.dots import DotProducts, prefers_dots
from tempra.backends.cpu.kernels.loops import Loops
from tempra.backends.cpu.kernels.prefetch import prefetch_epilogue, prefetch_left
from tempra.backends.cpu.kernels.tiles import (
    IndirectLeft,
    Left,
    Right,
    RowBlocks,
    Rows,
    Tile,
    best_tile,
    multiply,
)
from tempra.backends.cpu.llvm.emitter import Write
from tempra.backends.cpu.llvm.multipliers import FLOATS, multiplier_for
from tempra.backends.cpu.llvm.routine import Routine
from tempra.backends.cpu.machines import Machine
from tempra.backends.cpu.operands import (
    MatrixProduct,
    as_left,
    depth_loops,
    finished,
    packed,
    rows_in_place,
    start_of,
    with_sign_restored,
)
from tempra.lowering.formulas.lazy import Lazy, position_in, stored_in, strides_of
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import MatmulKernel, Store
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32
from tempra.symbolic.scalar import Scalar

_CHEAP = 8  # Up to this cost, each thread computes the rows of an operand that it needs.
_SHALLOW = 16  # Up to this depth, a strided operand still stays in the first-level cache.
_SMALL_BLOCK_BYTES = 2**14  # This is half of a first-level cache.
_LEAST_ITEMS = 8  # So many items of work keep several threads about equally busy.
_LEAST_ROWS = 48  # Fewer rows would wait for the weights to arrive from memory.


@dataclass(frozen=True)
class TiledProduct(MatrixProduct):
    """result[b, m, n] = epilogue(sum(left[b, m, *k] * right[b, n // columns, k, n % columns])).

    An item of work is a block of rows by one panel. The block stays in the cache while the panels
    stream past it. A `staged` left operand is a formula, computed a block at a time into scratch.
    """

    interleaves_batch: ClassVar[bool] = False  # If set, each row holds the whole batch.

    tile: Tile
    staged: bool = False

    @property
    def arithmetic(self) -> str:
        return self.tile.multiplier.name

    @property
    def tactic(self) -> str:
        return f"{self.tile.rows}x{self.tile.columns} tiles{', staged' * self.staged}"

    def emit(self, f: Routine) -> None:
        (count, total, columns), tile = self.result.shape, self.tile
        most, fewest = self.most_rows(f.machine), self.fewest_blocks(f.machine)
        blocks = RowBlocks(total, most, tile, fewest=fewest)
        cycles = blocks.height * (tile.cycles(self.right.shape[2]) + self.result.values.cost + 2)
        outer = (blocks.count, count) if self.interleaves_batch else (count, blocks.count)
        for position, start, stop in f.share(outer, tile.panels(columns), cycles):
            b, number = reversed(position) if self.interleaves_batch else position
            self.emit_block(f, b, blocks.block(f, number), start, stop)

    def emit_block(self, f: Routine, b: Dim, rows: Rows, start: Dim, stop: Dim | None) -> None:
        """The panels from `start` to `stop`, or to the end, for one block of rows."""
        left, columns = self.left_of(f, b, rows), self.tile.columns

        def finish(panel: Dim, row: Dim, column: Dim, total: Scalar) -> Write:
            wraps = dims.is_at_most(self.result.shape[2], (panel + 1) * columns)
            upcoming = b, rows.first + row + wraps * rows.count, (1 - wraps) * (panel + 1) * columns
            prefetch_epilogue(f, self.result, upcoming, columns)
            below, panels = rows.first + rows.count + row, self.tile.panels(self.result.shape[2])
            prefetch_left(f, self.left, b, below, panel, panels)
            return finished(self.result, (b, rows.first + row, column), total)

        for panel, width in f.pieces(self.result.shape[2], columns, start, stop):
            multiply(f, left, rows, self.right_of(f, b, panel, width), partial(finish, panel))

    def right_of(self, f: Routine, b: Dim, panel: Dim, width: Dim) -> Right:
        """Where a panel of the right operand is read."""
        start, is_far = start_of(self.right, (b, panel)), not self.fits_cache(f.machine)
        return Right(f.address(*start), panel * self.tile.columns, width, is_far)

    def left_of(self, f: Routine, b: Dim, rows: Rows) -> Left | IndirectLeft:
        """Where a block's rows of the left operand are read."""
        if self.staged:
            return self._stage(f, b, rows)
        return rows_in_place(self.left, b, rows.first, self.tile.multiplier)

    def _stage(self, f: Routine, b: Dim, rows: Rows) -> Left:
        (_, total, depth), multiplier = self.left.shape, self.tile.multiplier
        dtype, group = multiplier.left, multiplier.group
        lanes = f.machine.lanes * group
        stride = dims.ceildiv(depth, lanes) * lanes
        block = f.scratch(rows.among.most * stride, dtype)
        with f.unless_done(b * total + rows.first):
            for row in f.loop(rows.count):
                for k in f.vectors(depth, width=lanes):
                    f.store(block, row * stride + k, self.left[b, rows.first + row, k].to(dtype))
        return Left(block, lambda row: row * stride, ((depth // group, group),))

    def fits_cache(self, machine: Machine) -> bool:
        """Whether the weights stay in the private cache from one block to the next."""
        size = dims.typical(dims.product(self.right.shape[1:])) * self.right.dtype.itemsize
        return size <= machine.cache // 4

    def fewest_blocks(self, machine: Machine) -> Dim:
        """With few panels, threads share the rows too. A power of two divides evenly among them."""
        count, total, columns = self.result.shape
        panels = max(dims.typical(count * self.tile.panels(columns)), 1)
        wanted = 1 << ((_LEAST_ITEMS - 1) // panels).bit_length()
        least_rows = 2 * self.tile.rows if self.fits_cache(machine) else _LEAST_ROWS
        return dims.maximum(dims.minimum(total // least_rows, wanted), 1)

    def most_rows(self, machine: Machine) -> int:
        row_bytes = 4 * max(dims.typical(self.right.shape[2]), 1)
        if self.fits_cache(machine):  # The block can then stay in the first-level cache.
            rows = min(max(_SMALL_BLOCK_BYTES // row_bytes, 24), 48)
        else:  # A block needs enough rows to pay for fetching the weights again.
            rows = min(max(machine.cache // row_bytes, 128), 256)
        return -(-rows // self.tile.rows) * self.tile.rows


def add_matmul(builder: KernelBuilder, machine: Machine, matmul: MatmulKernel) -> None:
    (_, rows, columns), multiplier = matmul.result.shape, multiplier_for(machine, matmul)
    if multiplier == FLOATS and rows != 1 and _is_better_transposed(matmul):
        _add_transposed(builder, machine, matmul)
        return
    a, b = cheap_left(builder, matmul.a), matmul.b
    # Packing pays only if each weight is used again, and tiles only if there are columns to fill.
    if columns == 1 or (rows == 1 and not b.is_constant):
        builder.add(_as_reduction(matmul, a, builder.store(b) if b.reductions else b))
        return
    if multiplier == FLOATS and prefers_dots(machine, depth_loops(a), columns):
        builder.add(DotProducts(matmul.result, a, builder.dense(b.transposed(0, 2, 1), F32)))
        return
    tile, group = best_tile(machine, columns, multiplier), multiplier.group
    right = packed(builder, b, tile.columns, multiplier)
    result = with_sign_restored(builder, matmul, matmul.result, b, multiplier)
    a = a.padded((0, 0, 0), (*a.shape[:2], dims.ceildiv(a.shape[2], group) * group))
    a = as_left(a, multiplier)
    builder.add(TiledProduct(result, a, right, tile, staged=depth_loops(a, multiplier) is None))


def _is_better_transposed(matmul: MatmulKernel) -> bool:
    """Whether a few rows meet a large operand that lies transposed, as queries meet a corpus.

    Packing that operand in each run would take longer than the product.
    """
    b = matmul.b
    if b.is_constant or b.stride(1) != 1 or depth_loops(b.transposed(0, 2, 1)) is None:
        return False
    return 0 < 4 * dims.typical(matmul.a.shape[1]) <= min(map(dims.typical, b.shape[1:]))


def _add_transposed(builder: KernelBuilder, machine: Machine, matmul: MatmulKernel) -> None:
    """(a @ b).T == b.T @ a.T, and the epilogue turns it back."""
    a, b, values = (x.transposed(0, 2, 1) for x in (matmul.a, matmul.b, matmul.result.values))
    buffer = builder.buffer(F32, dims.product(values.shape))
    sums = replace(values, value=matmul.total, dtype=F32)
    store = Store.strided(buffer, strides_of(sums.shape), sums)
    add_matmul(builder, machine, MatmulKernel(store, b, a))
    total = stored_in(buffer, sums.shape).transposed(0, 2, 1).value
    builder.add(_with_total(matmul, total))


def cheap_left(builder: KernelBuilder, a: Lazy) -> Lazy:
    """A left operand, stored first unless each thread can afford to compute its rows."""
    is_scattered = any(dims.stride(load.offset, a.axes[2]) not in (0, 1) for load in a.loads)
    if a.reductions or a.cost > _CHEAP or (is_scattered and not dims.at_most(a.shape[2], _SHALLOW)):
        return builder.store(a, range(3), a.value.dtype)
    return a


def _as_reduction(matmul: MatmulKernel, a: Lazy, b: Lazy) -> Loops:
    (batch, row, column), dtype = position_in(matmul.result.shape), matmul.total.dtype

    def term(k: Dim) -> Scalar:
        return a[batch, row, k].to(dtype) * b[batch, k, column].to(dtype)

    return _with_total(matmul, scalar.reduce("add", a.shape[2], term))


def _with_total(matmul: MatmulKernel, total: Scalar) -> Loops:
    """The epilogue as a loop kernel, given a formula for the sums."""
    return Loops(matmul.result.replacing({matmul.total: total}))
