"""Pointwise work, gathers and reductions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tempra.backends.cuda.kernels.tactic import Size, Tactic, power_of_two_above, power_of_two_below
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton import spelling
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.lazy import typical_stride, unflatten
from tempra.lowering.kernels import Kernel, LoopKernel
from tempra.lowering.loops import loop_nest
from tempra.scheduling.side_by_side import SideBySide
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Axis, Dim
from tempra.symbolic.dtypes import BOOL
from tempra.symbolic.scalar import Reduction, Scalar

MOST_UNROLLED = 32  # a reduction this short, such as a pooling window, is written out
MOST_IN_REGISTERS = 8192  # elements of a block
LEAST_SIDE = 16  # of a matrix that is worth transposing in tiles


@dataclass(frozen=True)
class RowLoop(Kernel):
    """A loop over [rows, columns], in which reductions depend on the row alone."""


@dataclass(frozen=True)
class Transposition(Kernel):
    """A loop over [batch, rows, columns] that reads down columns, and writes along rows."""


def loop_form(kernel: Kernel) -> Kernel:
    """A loop in the shape that its template takes. Any other kernel stays as it is."""
    if isinstance(kernel, SideBySide):
        return replace(kernel, parts=tuple(map(_flat_or_rows, kernel.parts)))
    return as_transposition(kernel) or _flat_or_rows(kernel)


def _flat_or_rows(kernel: Kernel) -> Kernel:
    if not isinstance(kernel, LoopKernel):
        return kernel
    nest = loop_nest(*kernel.results)
    rows, inner = dims.product(nest.store.shape[: nest.outer]), nest.store.shape[nest.outer :]
    merged = kernel.with_results(nest.stores)
    if not inner:
        merged = merged.mapped(lambda lazy: replace(lazy, value=unrolled(lazy.value)))
    has_reductions = any(formula.reductions for formula in merged.formulas)
    shape = (rows, dims.product(inner)) if has_reductions else (rows,)
    first, *others = (x.viewed(lambda lazy: lazy.reshaped(*shape)) for x in merged.results)
    return (RowLoop if has_reductions else LoopKernel)(
        first, other_results=tuple(others), when=kernel.when
    )


def as_transposition(kernel: Kernel) -> Transposition | None:
    """If a loop's threads would read an activation across its rows while they write along them."""
    if not isinstance(kernel, LoopKernel) or any(x.reductions for x in kernel.formulas):
        return None
    nest = loop_nest(*kernel.results)
    values, last = nest.store.values, len(nest.store.shape) - 1
    loads = [x for x in values.loads if not x.buffer.is_constant and not x.position.operands]
    for axis, load in itertools.product(range(last), loads):
        along, across = (typical_stride(load.offset, values.axes[n]) for n in (axis, last))
        sides = values.shape[axis], values.shape[last]
        if along == 1 and across >= LEAST_SIDE and min(map(dims.typical, sides)) >= LEAST_SIDE:
            others = [n for n in range(last) if n != axis]
            shape = (dims.product(values.shape[n] for n in others), *sides)
            first, *rest = (
                x.viewed(lambda y: y.transposed(*others, axis, last).reshaped(*shape))  # noqa: B023
                for x in nest.stores
            )
            return Transposition(first, other_results=tuple(rest), when=kernel.when)
    return None


def unrolled(value: Scalar) -> Scalar:
    def written_out(part: Scalar) -> Scalar:
        if not isinstance(part, Reduction) or part.axis.extent not in range(MOST_UNROLLED + 1):
            return part
        items = [
            scalar.substitute(part.body, {part.axis: n})
            for n in range(dims.typical(part.axis.extent))
        ]
        combine = functools.partial(scalar.apply, part.function)
        return (
            functools.reduce(combine, items)
            if items
            else scalar.identity(part.function, part.dtype)
        )

    return scalar.transform(value, written_out)


@dataclass(frozen=True, kw_only=True)
class LoopTactic(Tactic):
    """Each block computes `length` elements that follow each other."""

    length: int

    def blocks(self, kernel: Kernel) -> Dim:
        return dims.ceildiv(kernel.result.shape[0], self.length)


@dataclass(frozen=True, kw_only=True)
class Flat(LoopTactic):
    def write(self, kernel: LoopKernel, out: Writer) -> Dim:
        (size,) = kernel.result.shape
        index = out.tile("x", size, f"{out.program} * {self.length}", self.length)
        out.wait_for_previous_kernel()
        out.launch_dependents()
        store_all(out, kernel, [index], (self.length,))
        return self.blocks(kernel)


@dataclass(frozen=True, kw_only=True)
class Squares(Tactic):
    """Each block takes a tile, which Triton turns in shared memory."""

    rows: int
    columns: int

    def write(self, kernel: Transposition, out: Writer) -> Dim:
        batch, rows, columns = kernel.result.shape
        grid = batch, dims.ceildiv(rows, self.rows), dims.ceildiv(columns, self.columns)
        image, down, across = unflatten(out.bind("tile", dims.product(grid), out.program), grid)
        row = out.tile("x", rows, f"{out.dim(down)} * {self.rows}", self.rows, "rows")
        column = out.tile(
            "y", columns, f"{out.dim(across)} * {self.columns}", self.columns, "columns"
        )
        out.wait_for_previous_kernel()
        out.launch_dependents()
        store_all(out, kernel, [image, row, column], (self.rows, self.columns))
        return dims.product(grid)


@dataclass(frozen=True, kw_only=True)
class ByRows(Tactic):
    """Each block takes `rows` rows, `columns` elements at a time.

    Where a whole row fits, its reductions and its result share one axis, so it is loaded once.
    """

    rows: int
    columns: int

    def write(self, kernel: RowLoop, out: Writer) -> Dim:
        rows, columns = kernel.result.shape
        row = out.tile("x", rows, f"{out.program} * {self.rows}", self.rows, "rows")
        column: Dim = Axis("column", columns).dim
        values = [out.specialized(formula[row, column]) for formula in kernel.formulas]
        reductions = [part for part in scalar.walk(*values) if isinstance(part, Reduction)]
        extents = [columns, *(reduction.axis.extent for reduction in reductions)]
        whole = {
            extent: out.tile(
                f"y{number}",
                extent,
                "0",
                self.columns,
                "columns",
                ragged=out.size(extent) != self.columns,
            )
            for number, extent in enumerate(dict.fromkeys(extents))
            if extent != 1 and dims.at_most(out.size(extent), self.columns)
        }
        if columns in whole:
            out.preload(kernel.result.values[row, whole[columns]], weights_only=True)
        out.wait_for_previous_kernel()
        out.launch_dependents()
        for group in _independent(reductions):
            self._reduce(out, group, whole.get(group[0].axis.extent))
        shape = (self.rows, 1 if columns == 1 else self.columns)
        if columns == 1 or columns in whole:
            store_all(out, kernel, [row, whole.get(columns, 0)], shape)
        else:
            with out.block(f"for start in range(0, {out.dim(columns)}, {self.columns})"):
                column = out.tile("y", columns, "start", self.columns, "columns")
                store_all(out, kernel, [row, column], shape)
        return dims.ceildiv(rows, self.rows)

    def _reduce(self, out: Writer, group: Sequence[Reduction], whole: Dim | None) -> None:
        """Define some reductions of one length, in one walk along the row."""
        shape, extent = (self.rows, self.columns), group[0].axis.extent
        nothing = {x: out.value(scalar.identity(x.function, x.dtype)) for x in group}

        def items(reduction: Reduction, index: Dim) -> str:
            return out.let(terms_of(out, reduction, index, shape))

        if whole is not None:
            totals = {x: items(x, whole) for x in group}
        else:
            totals = {x: out.let(f"tl.broadcast_to({nothing[x]}, {shape})") for x in group}
            with out.block(f"for start in range(0, {out.dim(extent)}, {self.columns})"):
                index = out.tile("y", extent, "start", self.columns, "columns")
                for x, total in totals.items():
                    combined = spelling.function(x.function, x.dtype)
                    out.line(f"{total} = {combined.format(total, items(x, index))}")
        for x, total in totals.items():
            code = f"intrinsics.row_{x.function}({total})"
            if x.dtype == BOOL:
                code = f"intrinsics.row_{x.function}({total}.to(tl.int32)) != 0"
            out.define(x, out.let(code))


def terms_of(out: Writer, reduction: Reduction, index: Dim, shape: tuple[int, ...]) -> str:
    """A tile of a reduction's terms, with its identity wherever the index is past the end."""
    code = out.value(scalar.substitute(reduction.body, {reduction.axis: index}))
    nothing = out.value(scalar.identity(reduction.function, reduction.dtype))
    for mask in out.live(index):
        code = f"tl.where({mask}, {code}, {nothing})"
    return f"tl.broadcast_to({code}, {shape})"


def _independent(reductions: Sequence[Reduction]) -> list[list[Reduction]]:
    """Groups of one length, in which each reduction needs only those of earlier groups."""
    groups: dict[tuple[int, Dim], list[Reduction]] = {}
    depths: dict[Scalar, int] = {}
    for x in reductions:
        depths[x] = 1 + max(depths.get(part, 0) for part in scalar.walk(x.body))
        groups.setdefault((depths[x], x.axis.extent), []).append(x)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


def store_all(out: Writer, kernel: Kernel, position: list[Dim], shape: tuple[int, ...]) -> None:
    for store in kernel.results:
        code = out.result(store, position, store.at(position)[1], shape, may_be_rough=False)
        out.store(store, position, code)


def flat_tactics(kernel: Kernel, size: Size, gpu: Architecture) -> Sequence[Flat]:
    """Threads move 16 bytes at a time, unless that would leave processors idle."""
    vector, threads = 16 // kernel.result.buffer.dtype.itemsize, 128
    if kernel.runs_at_load:
        return [Flat(length=threads * count, warps=threads // 32) for count in (8, 2)]
    share = power_of_two_below(size(kernel.result.shape[0]) // (threads * gpu.processors))
    counts = [min(share, vector, 8), 2, 4, 8, *[16] * (share >= 64)]
    if vector == 16 and share >= 64:  # starting the blocks would take longer than their work
        counts = [16, 32, 8]
    return [Flat(length=threads * count, warps=threads // 32) for count in dict.fromkeys(counts)]


def square_tactics(kernel: Transposition, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    batch, rows, columns = map(size, kernel.result.shape)

    def cost(tactic: Squares) -> float:
        """The elements of all tiles, or of as many as fill the card, and something for each."""
        tiles = batch * -(-rows // tactic.rows) * -(-columns // tactic.columns)
        return max(tiles, 2 * gpu.processors) * (tactic.rows * tactic.columns + 256)

    sides = itertools.product((16, 32, 64), repeat=2)
    return sorted(
        (Squares(rows=r, columns=c, warps=min(r * c // 256, 8)) for r, c in sides), key=cost
    )


def row_tactics(kernel: RowLoop, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    values = kernel.result.values
    rows = size(values.shape[0])
    reductions = [x for formula in kernel.formulas for x in formula.reductions]
    length = max(size(reduction.axis.extent) for reduction in reductions)
    across = any(
        isinstance(part, scalar.Load)
        and not part.buffer.is_constant
        and reduction.axis in part.variables
        and _advances_by_one(part.offset, values.axes[0])
        for reduction in reductions
        for part in scalar.walk(reduction.body)
    )
    columns = power_of_two_above(max(length, 2))
    if across:  # neighbouring rows are neighbours in memory, as the channels of a pixel are
        shapes = [(r, min(columns, total // r)) for total in (4096, 1024) for r in (8, 16, 32, 64)]
        shapes += [(128, min(columns, 16))] * (rows >= 64 * gpu.processors)
    else:
        columns = min(columns, MOST_IN_REGISTERS // 2)
        shapes = [(r, columns) for r in (1, 2, 4, 8, 16, 32) if r * columns <= MOST_IN_REGISTERS]
    tactics = {
        ByRows(rows=r, columns=c, warps=min(max(r * c // (32 * each), 1), 16)): None
        for r, c in shapes
        for each in ((8, 16, 32) if not across else (16,))
    }

    def misfit(tactic: ByRows) -> float:
        """Blocks should number a few for each processor, and be no larger than that needs."""
        few = rows < 8 * gpu.processors
        each = tactic.rows * tactic.columns / (32 * tactic.warps)
        blocks = max(-(-rows // tactic.rows), 1) / ((2 if across else 32) * gpu.processors)
        waste = tactic.columns * -(-length // tactic.columns) / max(length, 1) or 1
        return abs(math.log2(blocks)) + abs(math.log2(each / (8 if few else 16))) / 2 + waste

    ranked = sorted(tactics, key=misfit)
    if not across and rows >= 16 * gpu.processors and length > 128:
        # With a row to each warp, few blocks start and none has a barrier.
        each = 256 if length % 256 == 0 else 128
        ranked[1:1] = [ByRows(rows=8 * 256 // each, columns=each, warps=warps) for warps in (4, 8)]
    return ranked


def _advances_by_one(offset: Dim, row: Axis) -> bool:
    """Whether the second row starts one element after the first."""
    return dims.substitute(offset, {row: 1}) - dims.substitute(offset, {row: 0}) == 1
