"""The register-tiled product at the heart of matmul, convolution and attention.

The left operand is read where it lies, one broadcast element at a time. The right operand is packed
in panels of [depth][tile.columns], so the loop over the depth reads it in order and needs no mask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from tempra.backends.cpu.emitter import Emitter, computed
from tempra.backends.cpu.ir import Value, Variable, constant
from tempra.backends.cpu.machines import Machine
from tempra.graph import dims, scalar
from tempra.graph.buffer import Buffer
from tempra.graph.dims import Dim
from tempra.graph.scalar import Scalar

_UNROLL = 4  # steps of the depth in one trip of its loop
_MOST_UNROLLED = 8  # a window's row, up to 7 taps, needs no loop at all
_CHAINS = 8  # sums in flight that keep two FMA units with a latency of four cycles busy
_LINE_BYTES = 64

Depth = tuple[tuple[Dim, Dim], ...]  # loops from the outermost in: the extent, and the stride


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def panels(self, columns: Dim) -> Dim:
        return dims.ceildiv(columns, self.columns)

    def cycles(self, depth: Dim) -> Dim:
        """For one row of one panel."""
        return depth * self.vectors // 2


def best_tile(machine: Machine, columns: Dim) -> Tile:
    """The tile that issues the fewest FMAs and loads for each row."""
    vectors = max(dims.ceildiv(dims.typical(columns), machine.lanes), 1)

    def instructions(shape: tuple[int, int]) -> float:
        height, width = shape
        panels = -(-vectors // width)
        # A last panel of a known width skips the vectors that it lacks.
        used = vectors if isinstance(columns, int) else panels * width
        return used + (panels + used / height) / 2

    return Tile(*min(machine.tiles, key=instructions), machine.lanes)


@dataclass(frozen=True)
class Left:
    """Element k of a row is at `start(row)` plus the offset of k in the loops of `depth`."""

    buffer: Buffer
    start: Callable[[Dim], Dim]
    depth: Depth


@dataclass(frozen=True)
class RowBlocks:
    """`total` rows in blocks of at most `most`. All but the last are of equal, whole tiles."""

    total: Dim
    most: int
    tile: Tile

    @property
    def height(self) -> Dim:
        count = dims.maximum(dims.ceildiv(self.total, self.most), 1)
        tiles = dims.ceildiv(self.total, count * self.tile.rows)
        return dims.maximum(tiles, 1) * self.tile.rows

    @property
    def count(self) -> Dim:
        return dims.ceildiv(self.total, self.height)

    def block(self, f: Emitter, number: Dim) -> Rows:
        first = f.let(number * self.height)
        return Rows(first, f.let(dims.minimum(self.total - first, self.height)), self)


@dataclass(frozen=True)
class Rows:
    first: Dim
    count: Dim
    among: RowBlocks


def multiply(
    f: Emitter, left: Left, rows: Rows, panel: Value, width: Dim, *, prefetches: bool
) -> Iterator[tuple[Dim, Dim, Scalar]]:
    """Multiply rows by the first `width` columns of a panel.

    Gives each vector of sums, still in its register, with its row in the block and its columns in
    the panel. A deep panel is taken in slices that fit the cache, with partial sums between them.
    With `prefetches`, the tiles share the work of fetching whatever follows the slice in memory.
    """
    tile = rows.among.tile
    (extent, stride), *inner = left.depth
    floats = dims.product(size for size, _ in inner) * tile.columns  # in a step of the outer loop
    most = max(f.machine.cache // 2 // (4 * max(dims.typical(floats), 1)), 1)
    slices = dims.maximum(dims.ceildiv(extent, most), 1)
    unit = 1 if inner else _UNROLL
    length = extent if slices == 1 else dims.ceildiv(extent, slices * unit) * unit
    partial = None if slices == 1 else f.scratch(rows.among.most * tile.columns)

    for number in f.loop(slices):
        done = number * length
        is_even = slices * length == extent
        steps = length if is_even else dims.minimum(dims.maximum(extent - done, 0), length)
        right = f.advanced(panel, f.index(done * floats))
        ahead = (
            _Prefetch(f, rows, f.advanced(right, f.index(steps * floats))) if prefetches else None
        )
        for top, height in _tiles(f, rows):
            starts = [
                f.address(left.buffer, left.start(top + n) + done * stride) for n in range(height)
            ]
            vectors = dims.ceildiv(width, tile.lanes) if isinstance(width, int) else tile.vectors
            sums = _Sums(
                f, tile, starts, right, int(vectors), ahead if height == tile.rows else None
            )
            sums.add(((f.let(steps), stride), *inner))
            totals = sums.totals()
            if partial is None:
                yield from _live_vectors(f, tile, top, totals, width)
            else:
                yield from _carried(f, tile, top, totals, width, partial, number, slices)


def _tiles(f: Emitter, rows: Rows) -> Iterator[tuple[Dim, int]]:
    """Whole tiles, then what is left in twos and a one: the first row and the height of each."""
    tile, multiple = rows.among.tile, dims.multiple(rows.among.total)
    covered: Dim = 0
    for height in dict.fromkeys((tile.rows, 2, 1)):
        if dims.at_most(height, rows.among.total) or not isinstance(rows.among.total, int):
            count = (rows.count - covered) // height
            for number in f.loop(f.let(count)):
                yield covered + number * height, height
            covered = f.let(covered + count * height)
        if multiple % height == 0:
            return


def _live_vectors(
    f: Emitter, tile: Tile, top: Dim, totals: list[list[Value]], width: Dim
) -> Iterator[tuple[Dim, Dim, Scalar]]:
    def vector(row: int, number: int) -> tuple[Dim, Dim, Scalar]:
        start = number * tile.lanes
        column = start + f.lanes(dims.minimum(width - start, tile.lanes))
        return top + row, column, computed(totals[row][number], column)

    rows, numbers = range(len(totals)), range(len(totals[0]))
    if isinstance(width, int):
        yield from (vector(row, number) for row in rows for number in numbers)
        return
    for number in numbers:
        for _ in f.if_less(number * tile.lanes, width):
            yield from (vector(row, number) for row in rows)


def _carried(
    f: Emitter,
    tile: Tile,
    top: Dim,
    totals: list[list[Value]],
    width: Dim,
    partial: Buffer,
    number: Dim,
    slices: Dim,
) -> Iterator[tuple[Dim, Dim, Scalar]]:
    """Add the sums of the slices before. Keep the result for the next, or give it after the last."""

    def place(row: int, vector: int) -> Dim:
        return (top + row) * tile.columns + vector * tile.lanes + f.lanes()

    def with_earlier(row: int, vector: int, total: Value) -> Value:
        earlier = scalar.load(partial, place(row, vector), scalar.less(0, number))
        return f.binary("fadd", total, f.value(earlier))

    totals = [[with_earlier(r, v, x) for v, x in enumerate(row)] for r, row in enumerate(totals)]
    for is_followed in f.either(f.is_less(number + 1, slices)):
        if is_followed:
            for r, row in enumerate(totals):
                for v, total in enumerate(row):
                    f.store(partial, place(r, v), computed(total, f.lanes()))
        else:
            yield from _live_vectors(f, tile, top, totals, width)


class _Prefetch:
    """A pointer that crosses the next slice of weights while a block's tiles cross this one."""

    def __init__(self, f: Emitter, rows: Rows, start: Value) -> None:
        self.f, self.tile, self.pointer = f, rows.among.tile, f.variable(start)
        tiles = dims.maximum(rows.count // self.tile.rows, 1)
        self.pace = f.let(dims.ceildiv(4 * self.tile.columns, tiles))  # in bytes for each step
        self.typical_tiles = max(dims.typical(rows.among.height) // self.tile.rows, 1)

    def advance(self, steps: int) -> None:
        f, pointer = self.f, self.pointer.get()
        for offset in range(
            0, -(-4 * steps * self.tile.columns // self.typical_tiles), _LINE_BYTES
        ):
            f.prefetch(f.advanced(pointer, offset, "i8"))
        self.pointer.set(f.advanced(pointer, f.index(steps * self.pace), "i8"))


class _Sums:
    """A tile's accumulators. A small tile has several sets, which take turns along the depth."""

    def __init__(
        self,
        f: Emitter,
        tile: Tile,
        starts: Sequence[Value],
        right: Value,
        vectors: int,
        ahead: _Prefetch | None,
    ) -> None:
        self.f, self.tile, self.starts, self.vectors, self.ahead = f, tile, starts, vectors, ahead
        self.right = f.variable(right)
        zero = f.splat(constant(0, "float"), tile.lanes)
        count = min(-(-_CHAINS // (len(starts) * vectors)), _UNROLL)
        self.sets: list[list[list[Variable]]] = [
            [[f.variable(zero) for _ in range(vectors)] for _ in starts] for _ in range(count)
        ]

    def add(self, depth: Depth, offset: Dim = 0) -> None:
        f, ((extent, stride), *inner) = self.f, depth
        if inner:
            for index in f.loop(extent):
                self.add(tuple(inner), offset + index * stride)
        elif isinstance(extent, int) and extent <= _MOST_UNROLLED:
            self._steps(offset, stride, extent)
        else:
            whole = extent // _UNROLL
            for trip in f.loop(whole):
                self._steps(offset + trip * _UNROLL * stride, stride, _UNROLL)
            if isinstance(rest := extent % _UNROLL, int):
                self._steps(offset + whole * _UNROLL * stride, stride, rest)
            else:
                for index in f.loop(extent, whole * _UNROLL):
                    self._steps(offset + index * stride, stride, 1)

    def totals(self) -> list[list[Value]]:
        def total(row: int, vector: int) -> Value:
            parts = [sums[row][vector].get() for sums in self.sets]
            return reduce(lambda a, b: self.f.binary("fadd", a, b), parts)

        return [[total(r, v) for v in range(self.vectors)] for r in range(len(self.starts))]

    def _steps(self, offset: Dim, stride: Dim, count: int) -> None:
        f, tile, right = self.f, self.tile, self.right.get()
        rows = [f.advanced(start, f.index(offset)) for start in self.starts]
        if self.ahead:
            self.ahead.advance(count)
        for step in range(count):
            places = (step * tile.columns + n * tile.lanes for n in range(self.vectors))
            weights = [f.read(f.advanced(right, place), "float", tile.lanes) for place in places]
            for row, sums in zip(rows, self.sets[step % len(self.sets)], strict=True):
                element = f.splat(
                    f.read(f.advanced(row, f.index(step * stride)), "float"), tile.lanes
                )
                for weight, total in zip(weights, sums, strict=True):
                    total.set(f.intrinsic("fmuladd", element, weight, total.get()))
        self.right.set(f.advanced(right, count * tile.columns))
