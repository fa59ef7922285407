"""Products with so few columns that they would leave most lanes of a tile idle.

The last layer of an image model is one: its filters are three colours, or a single mask.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tempra.backends.cpu.kernels.tiles import Depth
from tempra.backends.cpu.llvm.ir import IrValue, constant
from tempra.backends.cpu.llvm.routine import Routine
from tempra.backends.cpu.machines import Machine
from tempra.backends.cpu.operands import MatrixProduct, depth_loops, finished, start_of
from tempra.lowering.formulas.lazy import flatten, offset_of
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32

_MOST_HEIGHT = 8  # Each row of a tile keeps a pointer in a register.
_BLOCK_ROWS = 48  # It is whole tiles of any height, and whole vectors on any machine.
_SUM_COST = 8  # Adding up the lanes of a vector takes as long as this many FMAs.
_LOAD_PENALTY = 1.25  # These tiles load more vectors for each FMA, and few are aligned.


@dataclass(frozen=True)
class DotProducts(MatrixProduct):
    """result[b, m, n] = epilogue(sum(left[b, m, *k] * right[b, n, k])), with lanes along k."""

    @property
    def tactic(self) -> str:
        return "dot products"

    def emit(self, f: Routine) -> None:
        count, total, columns = self.result.shape
        height = _height(f.machine, dims.typical(columns))
        sums = f.scratch(columns * _BLOCK_ROWS)
        each = self.right.shape[2] // f.machine.lanes + _SUM_COST + self.result.values.cost
        blocks = dims.ceildiv(total, _BLOCK_ROWS)
        for (b,), start, stop in f.share((count,), blocks, _BLOCK_ROWS * columns * each // 2):
            for number in f.loop(stop, start):
                first = f.let(number * _BLOCK_ROWS)
                rows = f.let(dims.minimum(total - first, _BLOCK_ROWS))
                for top in f.loop(rows, step=height):
                    # Beyond the last row, that one is read again.
                    tile = [f.let(first + dims.minimum(top + n, rows - 1)) for n in range(height)]
                    for (row, column), dot in self._dots(f, b, tile).items():
                        f.write(f.address(sums, column * _BLOCK_ROWS + top + row), dot)
                self._finish(f, sums, b, first, rows)

    def _dots(self, f: Routine, b: Dim, rows: list[Dim]) -> dict[tuple[int, int], IrValue]:
        """The sums for each of these rows, by its place among them, and for each column."""
        depth = depth_loops(self.left)
        assert depth is not None
        (*outer, run), (*strides, _) = zip(*depth, strict=True)
        buffer, _ = start_of(self.left, ())
        starts = [f.let(start_of(self.left, (b, row))[1]) for row in rows]
        places = itertools.product(range(len(rows)), range(dims.typical(self.result.shape[2])))
        zero = f.splat(constant(0, "float"), f.machine.lanes)
        sums = {place: f.variable(zero) for place in places}
        for taps in f.nest(outer):
            for k in f.vectors(run):
                for (row, column), total in sums.items():
                    x = scalar.load(buffer, starts[row] + offset_of(taps, tuple(strides)) + k)
                    weight = self.right[b, column, flatten(taps, tuple(outer)) * run + k]
                    total.set(f.intrinsic("fmuladd", f.value(x), f.value(weight), total.get()))
        return {place: f.across_lanes("add", F32, total.get()) for place, total in sums.items()}

    def _finish(self, f: Routine, sums: Buffer, b: Dim, first: Dim, rows: Dim) -> None:
        """The epilogue's lanes follow the result's layout."""
        columns = self.result.shape[2]
        if columns != 1 and self.result.stride(2) == 1:
            width = 1 << (dims.typical(columns) - 1).bit_length()
            places = ((row, f.lanes(columns, width)) for row in f.loop(rows))
        else:
            places = ((row, column) for column in f.loop(columns) for row in f.vectors(rows))
        for row, column in places:
            total = scalar.load(sums, column * _BLOCK_ROWS + row)
            f.store(*finished(self.result, (b, first + row, column), total))


class DotConvolution(DotProducts):
    """A row is a pixel, and the batch is the group. The image carries its padding."""

    kind = "convolution"


def prefers_dots(machine: Machine, depth: Depth | None, columns: Dim) -> bool:
    """Whether they beat a tile, which takes one FMA for each step along the depth."""
    if depth is None or not isinstance(columns, int) or columns > machine.lanes // 2:
        return False
    run, stride = dims.typical(depth[-1][0]), depth[-1][1]
    runs = dims.typical(dims.product(extent for extent, _ in depth[:-1]))
    vectors = runs * -(-run // machine.lanes)
    return stride == 1 and columns * (_LOAD_PENALTY * vectors + _SUM_COST) < runs * run


def _height(machine: Machine, columns: int) -> int:
    """The most rows whose sums fit the registers, as those of the machine's first tile do."""
    rows, vectors = machine.tiles[0]
    most = min(rows * vectors // columns, _MOST_HEIGHT)
    return max(height for height in range(1, most + 1) if _BLOCK_ROWS % height == 0)
