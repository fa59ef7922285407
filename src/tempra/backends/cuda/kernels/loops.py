"""Pointwise work, gathers and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tempra.backends.cuda.kernels.tactic import Size, Tactic, power_of_two_above, power_of_two_below
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton import spelling
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.kernels import Kernel, LoopKernel, Store
from tempra.lowering.loops import loop_nest
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Axis, Dim
from tempra.symbolic.dtypes import BOOL
from tempra.symbolic.scalar import Reduction, Scalar

MOST_UNROLLED = 32  # a reduction this short, such as a pooling window, is written out
MOST_IN_REGISTERS = 8192  # elements of a block


@dataclass(frozen=True)
class RowLoop(Kernel):
    """A loop over [rows, columns], in which reductions depend on the row alone."""


def loop_form(kernel: LoopKernel) -> Kernel:
    """A loop as one flat axis, or as rows if it has reductions."""
    nest = loop_nest(kernel.result)
    store, inner = nest.store, nest.store.shape[nest.outer :]
    if not inner:
        store = replace(store, values=replace(store.values, value=unrolled(store.values.value)))
    rows = dims.product(store.shape[: nest.outer])
    if store.values.reductions:
        return RowLoop(store.viewed(lambda lazy: lazy.reshaped(rows, dims.product(inner))))
    return LoopKernel(store.viewed(lambda lazy: lazy.reshaped(rows)))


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
class Flat(Tactic):
    """Each block computes `length` elements that follow each other."""

    length: int

    def write(self, kernel: LoopKernel, out: Writer) -> Dim:
        (size,) = kernel.result.shape
        index = out.tile("x", size, f"{out.program} * {self.length}", self.length)
        _, value = kernel.result.at([index])
        out.wait_for_previous_kernel()
        out.launch_dependents()
        out.store(kernel.result, [index], out.value(value))
        return dims.ceildiv(size, self.length)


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
        value = out.specialized(kernel.result.values[row, Axis("column", columns).dim])
        reductions = [part for part in scalar.walk(value) if isinstance(part, Reduction)]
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
        for reduction in reductions:
            out.define(reduction, self._reduce(out, reduction, whole.get(reduction.axis.extent)))
        if columns == 1 or columns in whole:
            self._store(out, kernel.result, row, whole.get(columns, 0))
        else:
            with out.block(f"for start in range(0, {out.dim(columns)}, {self.columns})"):
                self._store(
                    out,
                    kernel.result,
                    row,
                    out.tile("y", columns, "start", self.columns, "columns"),
                )
        return dims.ceildiv(rows, self.rows)

    def _reduce(self, out: Writer, reduction: Reduction, whole: Dim | None) -> str:
        nothing = out.value(scalar.identity(reduction.function, reduction.dtype))
        shape = f"({self.rows}, {self.columns})"

        def items(index: Dim) -> str:
            code = out.value(scalar.substitute(reduction.body, {reduction.axis: index}))
            for mask in out.live(index):
                code = f"tl.where({mask}, {code}, {nothing})"
            return out.let(f"tl.broadcast_to({code}, {shape})")

        if whole is not None:
            total = items(whole)
        else:
            total, extent = out.let(f"tl.broadcast_to({nothing}, {shape})"), reduction.axis.extent
            with out.block(f"for start in range(0, {out.dim(extent)}, {self.columns})"):
                more = items(out.tile("y", extent, "start", self.columns, "columns"))
                combined = spelling.function(reduction.function, reduction.dtype)
                out.line(f"{total} = {combined.format(total, more)}")
        if reduction.dtype == BOOL:
            return out.let(f"intrinsics.row_{reduction.function}({total}.to(tl.int32)) != 0")
        return out.let(f"intrinsics.row_{reduction.function}({total})")

    @staticmethod
    def _store(out: Writer, result: Store, row: Dim, column: Dim) -> None:
        out.store(result, [row, column], out.value(result.at([row, column])[1]))


def flat_tactics(kernel: LoopKernel, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    """Threads move 16 bytes at a time, unless that would leave processors idle."""
    vector, threads = 16 // kernel.result.buffer.dtype.itemsize, 128
    if kernel.runs_at_load:
        return [Flat(length=threads * count, warps=threads // 32) for count in (8, 2)]
    share = power_of_two_below(size(kernel.result.shape[0]) // (threads * gpu.processors))
    counts = [min(share, vector, 8), 2, 4, 8, *[16] * (share >= 64)]
    if vector == 16 and share >= 64:  # starting the blocks would take longer than their work
        counts = [16, 32, 8]
    return [Flat(length=threads * count, warps=threads // 32) for count in dict.fromkeys(counts)]


def row_tactics(kernel: RowLoop, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    values = kernel.result.values
    rows, reductions = size(values.shape[0]), values.reductions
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

    return sorted(tactics, key=misfit)


def _advances_by_one(offset: Dim, row: Axis) -> bool:
    """Whether the second row starts one element after the first."""
    return dims.substitute(offset, {row: 1}) - dims.substitute(offset, {row: 0}) == 1
