"""Loop kernels: pointwise work, views, gathers and reductions."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import partial

from tempra.backends.cpu.llvm.emitter import MOST_UNROLLED
from tempra.backends.cpu.llvm.routine import Routine, Task
from tempra.lowering.formulas.lazy import Lazy, flatten, position_in
from tempra.lowering.kernels import Store
from tempra.lowering.loops import LoopNest, loop_nest
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Axis, Dim
from tempra.symbolic.dtypes import F32
from tempra.symbolic.scalar import Apply, Index, Load, Reduction

_BAND = 16  # A cache line holds this many floats.
_FEW_COLUMNS = 4  # So few columns, such as an image's colours, would leave most lanes idle.
_MANY_ROWS = 16  # From this many rows on, a table pays for being filled.
_LONGEST_TABLE = 4096  # A few tables of this many floats stay in the nearest caches.
_COSTLY = 12  # From this cost on, an element is a long chain of dependent instructions.


@dataclass(frozen=True)
class Loops(Task):
    """Vectors run along the result's contiguous axis, or along whichever axis reductions read."""

    kind = "loop"
    is_product = False

    def emit(self, f: Routine) -> None:
        nest = loop_nest(self.result)
        axis = _outer_vector_axis(nest)
        if axis is None:
            _by_rows(f, nest.store, nest.outer)
        elif cuts := _seams(nest.store.values):
            _in_pieces(f, nest.store, cuts)
        elif gathers := _repeated_gathers(nest.store.values):
            _with_tables(f, nest.store, gathers)
        elif (read_axis := _transposed_axis(nest.store.values)) is not None:
            order = [n for n in range(axis) if n != read_axis]
            store = nest.store.viewed(lambda lazy: lazy.transposed(*order, read_axis, axis))
            if dims.at_most(store.shape[-1], _FEW_COLUMNS):
                _across_rows(f, store, axis)
            else:
                _in_squares(f, store)
        else:
            order = [n for n in range(len(nest.store.shape)) if n != axis]
            order.insert(nest.outer - 1, axis)
            _across_rows(f, nest.store.viewed(lambda lazy: lazy.transposed(*order)), nest.outer)


def _across_rows(f: Routine, store: Store, outer: int) -> None:
    """Lanes are neighbours along the last outer axis, and each has reductions of its own."""
    (*rows, extent), inner = store.shape[:outer], store.shape[outer:]
    width = _width(f, store.values, outer - 1)
    cycles = _cycles(store.values, dims.product(inner)) * (width // f.machine.lanes)
    for row, start, stop in f.share(tuple(rows), dims.ceildiv(extent, width), cycles):
        for column in f.vectors(extent, start, stop, width):
            f.hoist(store.at((*row, column, *position_in(store.shape)[outer:]))[1])
            for rest in f.nest(inner):
                f.store(store.buffer, *store.at((*row, column, *rest)))


def _repeated_gathers(values: Lazy) -> list[Load]:
    """Loads that every row would gather alike, such as the statistics of groups of channels."""
    if values.reductions or len(values.shape) < 2:
        return []
    *_, rows, last = values.axes
    if dims.typical(rows.extent) < _MANY_ROWS or not dims.at_most(last.extent, _LONGEST_TABLE):
        return []
    gathers = [load for load in values.loads if dims.stride(load.offset, last) not in (0, 1)]
    are_repeated = all(
        rows not in load.variables
        and load.mask is scalar.TRUE
        and load.dtype == F32
        and not load.position.operands
        for load in gathers
    )
    return gathers if are_repeated else []


def _with_tables(f: Routine, store: Store, gathers: list[Load]) -> None:
    """Each gather is done once into a row of scratch memory, which is then read by vectors."""
    *others, rows, extent = store.shape
    tables = {load: f.scratch(extent) for load in gathers}
    reads = {x: scalar.load(table, store.values.axes[-1].dim) for x, table in tables.items()}
    values = replace(store.values, value=scalar.replace(store.values.value, dict(reads.items())))
    width = _width(f, values, -1)
    cycles = _cycles(values, dims.ceildiv(extent, f.machine.lanes))
    for position, start, stop in f.share(tuple(others), rows, cycles):
        with f.unless_done(flatten(position, tuple(others))):
            for column in f.vectors(extent):
                for load, table in tables.items():
                    f.store(table, column, replace(values, value=load)[*position, 0, column])
        for row in f.loop(stop, start):
            for column in f.vectors(extent, width=width):
                f.store(store.buffer, *replace(store, values=values).at((*position, row, column)))


def _in_pieces(f: Routine, store: Store, cuts: list[int]) -> None:
    """A concatenation along the last axis. Within a piece, the other pieces' loads fold away."""
    *rows, extent = store.shape
    for row, _, _ in f.share(tuple(rows), 1, 2 * extent // f.machine.lanes):
        for start, stop in itertools.pairwise([0, *cuts, extent]):
            piece = store.viewed(partial(_columns, start, stop))
            for column in f.vectors(stop - start):
                f.store(store.buffer, *piece.at((*row, column)))


def _columns(start: Dim, stop: Dim, lazy: Lazy) -> Lazy:
    return lazy.view((*lazy.shape[:-1], stop - start), lambda at: (*at[:-1], at[-1] + start))


def _seams(values: Lazy) -> list[int]:
    """The fixed places along the last axis at which the masks of several loads change."""
    if values.reductions or sum(load.mask is not scalar.TRUE for load in values.loads) < 2:
        return []
    last, cuts = values.axes[-1], set()
    for part in values.parts:
        match part:
            case Apply(function="lt", arguments=(Index(dim=a), Index(dim=b))):
                cuts |= {b - a + last.dim, a - b + last.dim + 1}
    return sorted(
        cut for cut in cuts if isinstance(cut, int) and dims.within(cut - 1, last.extent - 1)
    )


def _in_squares(f: Routine, store: Store) -> None:
    """A transposition of the last two axes, in bands that use whole each cache line they read."""
    *others, rows, extent = store.shape
    outer, vectors = (*others, dims.ceildiv(rows, _BAND)), dims.ceildiv(extent, f.machine.lanes)
    cycles = _BAND * (f.machine.lanes + _cycles(store.values, 1))
    for (*position, band), start, stop in f.share(outer, vectors, cycles):
        for column in f.vectors(extent, start, stop):
            for row in f.loop(dims.minimum(band * _BAND + _BAND, rows), band * _BAND):
                f.store(store.buffer, *store.at((*position, row, column)))


def _transposed_axis(values: Lazy) -> int | None:
    """The axis along which a load is contiguous, if that load is scattered along the last."""
    *others, last = values.axes
    for load in [] if values.reductions else values.loads:
        if dims.stride(load.offset, last) not in (0, 1):
            for number, axis in enumerate(others):
                if dims.stride(load.offset, axis) == 1:
                    return number
    return None


def _by_rows(f: Routine, store: Store, outer: int) -> None:
    """Each reduction is vectorized along its own axis, and the result along its innermost."""
    rows, inner = store.shape[:outer], store.shape[outer:]
    cycles = _cycles(store.values, dims.product(inner)) // f.machine.lanes + 20
    for row, _, _ in f.share(rows, 1, cycles):
        if not inner:
            f.store(store.buffer, *store.at(row))
            continue
        f.hoist(store.at((*row, *position_in(store.shape)[outer:]))[1])
        for middle in f.nest(inner[:-1]):
            for column in f.vectors(inner[-1], width=_width(f, store.values, -1)):
                f.store(store.buffer, *store.at((*row, *middle, column)))


def _width(f: Routine, values: Lazy, number: int) -> int:
    """How many lanes to take at once. Several vectors hide the latency of long chains."""
    axis, lanes = values.axes[number], f.machine.lanes
    has_chains = values.cost >= _COSTLY or any(axis in r.variables for r in values.reductions)
    if not has_chains or any(dims.stride(x.offset, axis) not in (0, 1) for x in values.loads):
        return lanes
    is_long = dims.typical(axis.extent) >= 64 * lanes
    return next((n * lanes for n in (4, 2) if is_long or axis.extent % (n * lanes) == 0), lanes)


def _outer_vector_axis(nest: LoopNest) -> int | None:
    """The outer axis to put in the lanes, unless reductions read better along their own."""
    values = nest.store.values
    if nest.outer == 0:
        return None
    if not values.reductions:
        return nest.outer - 1

    def drawback(number: int) -> tuple[bool, int]:
        return dims.typical(values.shape[number]) < 2, _scattered(values, values.axes[number])

    best = min(reversed(range(nest.outer)), key=drawback)
    extents = [reduction.axis.extent for reduction in values.reductions]
    if all(isinstance(extent, int) and extent <= MOST_UNROLLED for extent in extents):
        return best
    # Where neither way reads in order, as in pooling, whole results at least store in order.
    (is_short, across), along = drawback(best), _scattered(values, None)
    return best if not is_short and along > 0 and across <= along else None


def _scattered(values: Lazy, axis: Axis | None) -> int:
    """How many loads inside reductions would be gathers along an axis, by default their own."""

    def count(reduction: Reduction) -> int:
        loads = (part for part in scalar.walk(reduction.body) if isinstance(part, Load))
        return sum(dims.stride(load.offset, axis or reduction.axis) not in (0, 1) for load in loads)

    return sum(map(count, values.reductions))


def _cycles(values: Lazy, elements: Dim) -> Dim:
    """An estimate of the cycles for a vector of rows with that many elements each."""
    reduced = dims.total(reduction.axis.extent for reduction in values.reductions)
    return 2 * reduced + (1 + values.cost // 2) * elements
