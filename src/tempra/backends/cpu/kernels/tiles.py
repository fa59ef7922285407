"""The register-tiled product at the heart of matmul, convolution and attention.

The left operand is read where it lies, one broadcast element at a time. The right operand is packed
in panels of [depth][tile.columns], so the loop over the depth reads it in order and needs no mask.
Operands of 8 or 16 bits come in groups of 32 bits along the depth, which then counts groups.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from tempra.backends.cpu.llvm import subroutines
from tempra.backends.cpu.llvm.casts import element_of
from tempra.backends.cpu.llvm.emitter import Emitter, Write, computed
from tempra.backends.cpu.llvm.ir import IrValue, Variable, constant
from tempra.backends.cpu.llvm.multipliers import FLOATS, PAIRS, Multiplier
from tempra.backends.cpu.machines import Machine
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim, Symbol
from tempra.symbolic.dtypes import I64, U8
from tempra.symbolic.scalar import Scalar

_UNROLL = 4  # One trip of the innermost loop takes this many steps along the depth.
_MOST_UNROLLED = 8  # A window's row of up to 7 taps needs no loop at all.
_CHAINS = 8  # Two FMA units with a latency of four cycles need this many independent sums.
_WORTH_A_CALL = 2048  # A call takes about 40 cycles, which is 2% of this many.
_WHOLE = 2**12  # Shares of a slice are fractions of this.
LINE_BYTES = 64

Finish = Callable[[Dim, Dim, Scalar], Write]
Tap = Callable[[Dim], tuple[IrValue, IrValue]]
Depth = tuple[tuple[Dim, Dim], ...]  # Each loop has an extent and a stride. The outermost is first.


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int
    multiplier: Multiplier = FLOATS

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def panels(self, columns: Dim) -> Dim:
        return dims.ceildiv(columns, self.columns)

    def cycles(self, depth: Dim) -> Dim:
        """An estimate of the cycles that one row of one panel takes."""
        return depth * self.vectors // 2


def best_tile(machine: Machine, columns: Dim, multiplier: Multiplier = FLOATS) -> Tile:
    """The tile that issues the fewest FMAs and loads for each row."""
    vectors = max(-(-dims.typical(columns) // machine.lanes), 1)

    def instructions(shape: tuple[int, int]) -> float:
        height, width = shape
        panels = -(-vectors // width)
        # A last panel of a known width skips the vectors that it lacks.
        used = vectors if isinstance(columns, int) else panels * width
        return used + (panels + used / height) / 2

    # Products that are added by a second instruction need a register in between.
    shapes = [shape for shape in machine.tiles if multiplier != PAIRS or shape != (4, 3)]
    height, width = min(shapes, key=instructions)
    if isinstance(columns, int):  # A wider panel would only be padding.
        width = min(width, vectors)
    return Tile(height, width, machine.lanes, multiplier)


@dataclass(frozen=True)
class Left:
    """Element k of a row is at `start(row)` plus the offset of k in the loops of `depth`."""

    buffer: Buffer
    start: Callable[[Dim], Dim]
    depth: Depth


@dataclass(frozen=True)
class IndirectLeft:
    """Rows that lie elsewhere for each tap of a window. The taps are the outer loop of `depth`.

    `taps_of(row)(tap)` gives whether the tap is inside the image, and the address of its channels,
    which are zeros if it is not.
    """

    taps_of: Callable[[Dim], Tap]
    depth: Depth


@dataclass(frozen=True)
class RowBlocks:
    """`total` rows in blocks of at most `most`. All but the last are of equal, whole tiles."""

    total: Dim
    most: int
    tile: Tile
    are_often_short: bool = False  # Whatever `total` typically is, as in decoding.
    fewest: Dim = 1  # Rows are cut into about this many blocks, even if fewer would hold them.

    @property
    def height(self) -> Dim:
        count = dims.maximum(dims.ceildiv(self.total, self.most), self.fewest)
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


@dataclass(frozen=True)
class Right:
    """The first `width` columns of a panel. If it `is_far`, whatever follows it is prefetched."""

    start: IrValue
    first: Dim  # This is the number of its first column.
    width: Dim
    is_far: bool


def multiply(
    f: Emitter, left: Left | IndirectLeft, rows: Rows, right: Right, finish: Finish
) -> None:
    """Store what `finish` makes of a row in the block, its columns, and their sums as one vector.

    Sums pass through the first-level cache on their way to the epilogue. Otherwise the epilogue
    competes for registers, and LLVM spills sums inside the loop over the depth.
    """
    tile = rows.among.tile
    is_sliced = _slices(f.machine, left, tile) != 1
    dtype = tile.multiplier.total
    sums = f.scratch((rows.among.most if is_sliced else tile.rows) * tile.columns, dtype)

    def place(top: Dim, row: Dim) -> Dim:
        return (top * is_sliced + row) * tile.columns

    filled = right.width if isinstance(right.width, int) else tile.columns
    width = max(1 << (filled - 1).bit_length(), 2)  # LLVM loads other widths a float at a time.
    column = f.lanes(right.width, width)

    def write(top: Dim, row: Dim) -> Write:
        total = f.value(scalar.load(sums, place(top, row) + f.lanes(filled, width)))
        return finish(top + row, right.first + column, computed(total, column, dtype))

    for top, height in sum_tiles(f, left, rows, right, sums, place):
        together = 2 if height % 2 == 0 else 1
        for row in f.loop(height, step=together):
            f.store_together([write(top, row + n) for n in range(together)])


def sum_tiles(
    f: Emitter,
    left: Left | IndirectLeft,
    rows: Rows,
    right: Right,
    sums: Buffer,
    place: Callable[[Dim, Dim], Dim],
) -> Iterator[tuple[Dim, Dim]]:
    """Write the sums for each row of each tile, in whole vectors, at `place(top, row)`.

    Gives the top row and the height of each tile as it is finished. A deep panel is taken in slices
    that fit the cache, and each slice adds to the sums of those before.
    """
    tile, ((extent, stride), *inner) = rows.among.tile, left.depth
    floats = dims.product(size for size, _ in inner) * tile.columns  # Per step of the outer loop.
    slices, unit = _slices(f.machine, left, tile), 1 if inner else _UNROLL
    length = extent if slices == 1 else dims.ceildiv(extent, slices * unit) * unit

    heights = [*_heights(rows.among)]
    shares = isinstance(left, Left) and _shares_short_tiles(rows.among, heights, left)

    for number in f.loop(slices):
        done, is_even = number * length, slices * length == extent
        steps = f.let(length if is_even else dims.minimum(dims.maximum(extent - done, 0), length))
        start = f.advanced(right.start, f.index(done * floats))
        end = f.advanced(start, f.index(steps * floats))
        ahead = _Prefetch(f, tile, rows.count, end) if right.is_far else None
        for top, height in _tiles(f, rows.count, heights[:1] if shares else heights):
            registers = _Sums(f, tile, height, start, _vectors(tile, right), ahead)
            if isinstance(left, Left):
                offsets = (left.start(top + row) + done * stride for row in range(height))
                starts = [f.address(left.buffer, offset) for offset in offsets]
                registers.add(starts, ((steps, stride), *inner))
            else:
                taps = [left.taps_of(top + row) for row in range(height)]
                for step in f.loop(steps):
                    weights = f.advanced(start, f.index(step * floats))
                    registers.add_tap([tap(done + step) for tap in taps], weights, tuple(inner))
            for row, vector, total in registers.totals():
                offset = place(top, row) + vector * tile.lanes + f.lanes()
                if slices != 1:
                    total += scalar.load(sums, offset, scalar.less(0, number))
                f.store(sums, offset, total)
            with f.when(f.is_less(slices - 2, number)):
                yield top, height
        if shares:
            assert isinstance(left, Left)
            rest = f.let(rows.count % tile.rows)
            top = f.let(rows.count - rest)
            for _ in f.if_less(0, rest):
                addresses = {
                    "left": f.address(left.buffer, done * stride),
                    "offsets": _row_offsets(f, left, top, rest, tile),
                    "right": start,
                    "ahead": ahead.pointer.get() if ahead else start,
                    "sums": f.address(sums, place(top, 0)),
                }
                sizes = {"rows": rest, "pitch": place(0, 1) - place(0, 0), "slice": number}
                sizes["block"] = rows.count
                _ShortTiles.call(f, tile, right, ((steps, stride), *inner), addresses, sizes)
                with f.when(f.is_less(slices - 2, number)):
                    yield top, rest


def _slices(machine: Machine, left: Left | IndirectLeft, tile: Tile) -> Dim:
    """Into how many slices a panel is cut, so that two and the left rows fit the cache."""
    (extent, _), *inner = left.depth
    step_bytes = 4 * tile.columns * dims.typical(dims.product(size for size, _ in inner))
    return dims.maximum(dims.ceildiv(extent, max(machine.cache // 6 // step_bytes, 1)), 1)


def _vectors(tile: Tile, right: Right) -> int:
    return -(-right.width // tile.lanes) if isinstance(right.width, int) else tile.vectors


def _tiles(f: Emitter, rows: Dim, heights: Sequence[int]) -> Iterator[tuple[Dim, int]]:
    """Whole tiles, then shorter ones for what is left: the top row and the height of each."""
    covered: Dim = 0
    for height in heights:
        count = f.let((rows - covered) // height)
        for number in f.loop(count):
            yield covered + number * height, height
        covered = f.let(covered + count * height)


def _heights(blocks: RowBlocks) -> Iterator[int]:
    """The heights of tile that can occur. Each is emitted as code of its own."""
    whole, total = blocks.tile.rows, blocks.total
    step = math.gcd(dims.multiple(total), whole)
    rests = {total % whole} if isinstance(total, int) else set(range(0, whole, step))
    if not dims.at_most(total, whole - 1):
        yield whole
    for height in (2,) if step % 2 == 0 else (3, 2, 1):
        if max(rests) >= height:
            yield height
            rests = {rest % height for rest in rests}


def _shares_short_tiles(blocks: RowBlocks, heights: Sequence[int], left: Left) -> bool:
    """Short tiles of several heights would be most of a kernel's code, and little of its time."""
    if len(heights) <= 2 or blocks.are_often_short:
        return False
    depth = dims.product(extent for extent, _ in left.depth)
    return dims.typical(blocks.total * blocks.tile.cycles(depth)) >= _WORTH_A_CALL


def _row_offsets(f: Emitter, left: Left, top: Dim, count: Dim, tile: Tile) -> IrValue:
    offsets = f.scratch(tile.rows, I64)
    for row in f.loop(count):
        f.store(offsets, row, scalar.index(left.start(top + row)))
    return f.address(offsets, 0)


@dataclass(frozen=True)
class _ShortTiles:
    """The subroutine for fewer rows than a tile has. `offsets` says where each starts in `left`."""

    tile: Tile
    vectors: int
    is_far: bool
    depth: Depth

    @staticmethod
    def call(
        f: Emitter,
        tile: Tile,
        right: Right,
        depth: Depth,
        addresses: dict[str, IrValue],
        sizes: dict[str, Dim],
    ) -> None:
        """Only what unrolls the innermost loop is compiled in, so that few variants serve all."""
        *outer, (extent, stride) = depth
        symbols = {_symbol(name): size for name, size in sizes.items()}

        def passed(size: Dim) -> Dim:
            symbols[symbol := _symbol(f"depth{len(symbols)}")] = size
            return symbol.dim

        is_unrolled = isinstance(extent, int) and extent <= _MOST_UNROLLED
        general = (
            *((passed(count), passed(step)) for count, step in outer or [(1, 0)]),
            (
                extent if is_unrolled else passed(extent),
                stride if stride == tile.multiplier.group else passed(stride),
            ),
        )
        code = _ShortTiles(tile, _vectors(tile, right), right.is_far, general)
        buffers = {code._buffer(name): address for name, address in addresses.items()}
        subroutines.call(f, code, buffers, dict(symbols.items()))

    def emit(self, f: Emitter) -> None:
        tile, count, pitch = self.tile, _symbol("rows").dim, _symbol("pitch").dim
        left, offsets, sums = map(self._buffer, ("left", "offsets", "sums"))
        right, upcoming = (f.address(self._buffer(name), 0) for name in ("right", "ahead"))
        ahead = _Prefetch(f, tile, _symbol("block").dim, upcoming) if self.is_far else None
        for top, height in _tiles(f, f.let(count), [h for h in (3, 2, 1) if h < tile.rows]):
            registers = _Sums(f, tile, height, right, self.vectors, ahead)
            starts = (f.value(scalar.load(offsets, top + row)) for row in range(height))
            registers.add([f.address(left, f.named(start)) for start in starts], self.depth)
            for row, vector, total in registers.totals():
                offset = (top + row) * pitch + vector * tile.lanes + f.lanes()
                earlier = scalar.load(sums, offset, scalar.less(0, _symbol("slice").dim))
                f.store(sums, offset, total + earlier)

    def _buffer(self, name: str) -> Buffer:
        multiplier = self.tile.multiplier
        types = {"left": multiplier.left, "sums": multiplier.total, "offsets": I64}
        return Buffer(Role.INPUT, name, types.get(name, U8), 0)


def _symbol(name: str) -> Symbol:
    return Symbol(name, 0, math.inf, 1)


class _Prefetch:
    """Prefetches the next slice of weights while a block's tiles multiply by this one.

    Each tile fetches a share in proportion to its height, so that arithmetic hides all of it.
    """

    def __init__(self, f: Emitter, tile: Tile, rows: Dim, start: IrValue) -> None:
        self.f, self.tile, self.pointer = f, tile, f.variable(start)
        self.share = f.let(dims.ceildiv(_WHOLE, dims.maximum(rows, 1)))  # that of one row

    def advance(self, steps: int, height: int) -> None:
        """A short tile fetches at most half, and leaves the rest to the processor's prefetcher."""
        f, pointer, size = self.f, self.pointer.get(), 4 * steps * self.tile.columns
        most = size if height == self.tile.rows else size // 2
        distance = dims.minimum(dims.ceildiv(size * height * self.share, _WHOLE), most)
        unrolled = distance if isinstance(distance, int) else min(most, LINE_BYTES)
        for offset in range(0, unrolled, LINE_BYTES):
            f.prefetch(f.advanced(pointer, offset, "i8"))
        for line in f.loop(distance, unrolled, LINE_BYTES):
            f.prefetch(f.advanced(pointer, f.index(line), "i8"))
        self.pointer.set(f.advanced(pointer, f.index(distance), "i8"))


class _Sums:
    """A tile's accumulators. A small tile has several sets, which take turns along the depth."""

    def __init__(
        self,
        f: Emitter,
        tile: Tile,
        height: int,
        right: IrValue,
        vectors: int,
        ahead: _Prefetch | None,
    ) -> None:
        self.f, self.tile, self.height, self.vectors, self.ahead = f, tile, height, vectors, ahead
        self.right = f.variable(right)
        zero = f.splat(constant(0, element_of(tile.multiplier.total)), tile.lanes)
        count = min(-(-_CHAINS // (height * vectors)), _UNROLL)
        self.sets: list[list[list[Variable]]] = [
            [[f.variable(zero) for _ in range(vectors)] for _ in range(height)]
            for _ in range(count)
        ]

    def add(self, starts: Sequence[IrValue], depth: Depth, offset: Dim = 0) -> None:
        """Add the products of the rows at `starts` with the next weights."""
        f, ((extent, stride), *inner) = self.f, depth
        if inner:
            for index in f.loop(extent):
                self.add(starts, tuple(inner), offset + index * stride)
        elif isinstance(extent, int) and extent <= _MOST_UNROLLED:
            self._steps(starts, offset, stride, extent)
        else:
            whole = extent // _UNROLL
            for trip in f.loop(whole):
                self._steps(starts, offset + trip * _UNROLL * stride, stride, _UNROLL)
            if isinstance(rest := extent % _UNROLL, int):
                self._steps(starts, offset + whole * _UNROLL * stride, stride, rest)
            else:
                for index in f.loop(extent, whole * _UNROLL):
                    self._steps(starts, offset + index * stride, stride, 1)

    def add_tap(
        self, rows: Sequence[tuple[IrValue, IrValue]], weights: IrValue, depth: Depth
    ) -> None:
        """Add one tap of a window, unless it is in the padding for every row of the tile."""
        are_inside, starts = zip(*rows, strict=True)
        with self.f.when(reduce(partial(self.f.binary, "or"), are_inside)):
            self.right.set(weights)
            self.add(starts, depth)

    def totals(self) -> Iterator[tuple[int, int, Scalar]]:
        for row, vector in itertools.product(range(self.height), range(self.vectors)):
            lanes, dtype = self.f.lanes(), self.tile.multiplier.total
            first, *others = (computed(s[row][vector].get(), lanes, dtype) for s in self.sets)
            yield row, vector, sum(others, first)

    def _steps(self, starts: Sequence[IrValue], offset: Dim, stride: Dim, count: int) -> None:
        f, tile, right = self.f, self.tile, self.right.get()
        word, item = tile.multiplier.word, element_of(tile.multiplier.left)
        rows = [f.advanced(start, f.index(offset), item) for start in starts]
        if self.ahead:
            self.ahead.advance(count, len(rows))
        for step in range(count):
            places = (step * tile.columns + n * tile.lanes for n in range(self.vectors))
            weights = [f.read(f.advanced(right, place), word, tile.lanes) for place in places]
            for row, sums in zip(rows, self.sets[step % len(self.sets)], strict=True):
                element = f.splat(
                    f.read(f.advanced(row, f.index(step * stride), item), word), tile.lanes
                )
                for weight, total in zip(weights, sums, strict=True):
                    total.set(tile.multiplier.accumulate(f, element, weight, total.get()))
                f.settle([total.get() for total in sums])
        self.right.set(f.advanced(right, count * tile.columns))
