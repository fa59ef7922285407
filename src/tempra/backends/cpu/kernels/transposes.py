"""Loop kernels whose loads are contiguous along one axis, and whose stores along another."""

from __future__ import annotations

from collections.abc import Sequence

from tempra.backends.cpu.kernels.gathers import is_read_in_order
from tempra.backends.cpu.llvm.emitter import computed
from tempra.backends.cpu.llvm.ir import IrValue
from tempra.backends.cpu.llvm.routine import Routine
from tempra.lowering.kernels import Store
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim

BAND = 16  # A cache line holds this many floats.
_LONG = 1024  # Along an axis of this length, a ragged last tile wastes little.


def can_transpose_in_registers(store: Store) -> bool:
    """Whether all loads run along the last axis but one, and a vector of results is a register."""
    is_contiguous = store.stride(len(store.shape) - 1) == 1
    return is_read_in_order(store.values, -2) and is_contiguous and store.buffer.dtype.itemsize == 4


def emit_in_registers(f: Routine, store: Store, height: int, cycles: Dim) -> None:
    """Compute a tile with `height` or more rows in the lanes, transpose it, and store it.

    `cycles` is for one column of a tile.
    """
    (*others, rows, columns), dtype = store.shape, store.buffer.dtype
    # Going along the shorter axis first keeps one side of the transposition in order. The other
    # side jumps far, so a tile is long there.
    is_tall = dims.typical(columns) <= dims.typical(rows)
    long = 4 * BAND if dims.typical(rows if is_tall else columns) >= _LONG else BAND
    height, width = (max(height, long), BAND) if is_tall else (height, long)
    by_column, by_row = f.scratch(width * height, dtype), f.scratch(height * width, dtype)
    counts = dims.ceildiv(rows, height), dims.ceildiv(columns, width)
    outer, inner = counts if is_tall else reversed(counts)
    for (*position, slow), start, stop in f.share((*others, outer), inner, width * cycles):
        for fast in f.loop(stop, start):
            band, group = (slow, fast) if is_tall else (fast, slow)
            top, left = band * height, group * width
            live_rows, live_columns = _live(f, rows, top, height), _live(f, columns, left, width)
            for column in f.loop(live_columns):
                _, value = store.at((*position, top + f.lanes(live_rows, height), left + column))
                row = f.lanes(width=height)
                f.store(by_column, column * height + row, computed(f.value(value), row, dtype))
            _transpose(f, by_column, by_row, height, width)
            for row in f.loop(live_rows):
                for column in f.vectors(live_columns):
                    offset, _ = store.at((*position, top + row, left + column))
                    f.store(store.buffer, offset, scalar.load(by_row, row * width + column))


def emit_by_gathers(f: Routine, store: Store, cycles: Dim) -> None:
    """In bands of rows, so that each cache line that is gathered from is used whole."""
    *others, rows, extent = store.shape
    outer, vectors = (*others, dims.ceildiv(rows, BAND)), dims.ceildiv(extent, f.machine.lanes)
    for (*position, band), start, stop in f.share(outer, vectors, BAND * cycles):
        for column in f.vectors(extent, start, stop):
            for row in f.loop(dims.minimum(band * BAND + BAND, rows), band * BAND):
                f.store(store.buffer, *store.at((*position, row, column)))


def _live(f: Routine, extent: Dim, start: Dim, size: int) -> Dim:
    if extent % size == 0:
        return size
    return extent if dims.at_most(extent, size) else f.let(dims.minimum(extent - start, size))


def _transpose(f: Routine, by_column: Buffer, by_row: Buffer, height: int, width: int) -> None:
    lanes, lane = f.machine.lanes, f.lanes()
    for top in f.loop(height, step=lanes):
        for left in f.loop(width, step=lanes):
            places = ((left + n) * height + top + lane for n in range(lanes))
            square = _transposed(f, [f.value(scalar.load(by_column, at)) for at in places])
            for n, vector in enumerate(square):
                f.store(
                    by_row, (top + n) * width + left + lane, computed(vector, lane, by_row.dtype)
                )


def _transposed(f: Routine, square: Sequence[IrValue]) -> list[IrValue]:
    """Swap the blocks that lie off the diagonal, and then do so within ever smaller blocks."""
    vectors, lanes = list(square), len(square)
    for size in (lanes >> shift for shift in range(1, lanes.bit_length())):
        upper = [lanes + n - size if n & size else n for n in range(lanes)]
        lower = [lanes + n if n & size else n + size for n in range(lanes)]
        for n in (n for n in range(lanes) if not n & size):
            a, b = vectors[n], vectors[n + size]
            vectors[n], vectors[n + size] = f.shuffle(a, upper, b), f.shuffle(a, lower, b)
    return vectors
