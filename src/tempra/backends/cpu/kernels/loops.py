"""Loop kernels: pointwise work, views, gathers and reductions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tempra.backends.cpu.kernels import transposes
from tempra.backends.cpu.kernels.gathers import MANY_ROWS, is_read_in_order, with_tables_of_indices
from tempra.backends.cpu.llvm.emitter import MOST_UNROLLED, computed
from tempra.backends.cpu.llvm.routine import Routine, Task
from tempra.lowering.formulas.lazy import Lazy, Position, digits_of, flatten, position_in
from tempra.lowering.kernels import Store
from tempra.lowering.loops import LoopNest, loop_nest
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Axis, Dim
from tempra.symbolic.dtypes import F32
from tempra.symbolic.scalar import Apply, Index, Load, Reduction, Scalar

_FEW_COLUMNS = 4  # So few columns, such as an image's colours, would leave most lanes idle.
_LONG_RUN = 16  # So many elements fill a vector on any machine.
_MARGINS = (16, 256, 1024)  # A pad is taken to end within one of these from either end of a row.
_LONGEST_TABLE = 4096  # A few tables of this many floats stay in the nearest caches.
_COSTLY = 12  # From this cost on, an element is a long chain of dependent instructions.


@dataclass(frozen=True)
class Loops(Task):
    """Vectors run along the result's contiguous axis, or along whichever axis reductions read."""

    kind = "loop"
    is_product = False

    def emit(self, f: Routine) -> None:
        nest = loop_nest(_in_even_steps(self.result))
        axis = _outer_vector_axis(nest)
        if axis is None:
            _by_rows(f, nest.store, nest.outer)
        elif cuts := _seams(nest.store.values) or _margins(nest.store):
            _in_pieces(f, nest.store, cuts)
        elif gathers := _repeated_gathers(nest.store.values):
            _with_tables(f, nest.store, gathers)
        elif (read_axis := _transposed_axis(nest.store.values)) is not None:
            store, (*others, wide, narrow) = nest.store, nest.store.shape
            if (
                _has_few_columns(store)
                and read_axis < axis - 1
                and store.stride(axis - 1) == narrow
            ):
                store = store.viewed(lambda lazy: lazy.reshaped(*others, wide * narrow))
            _transposing(f, _with_rows_along(read_axis, store))
        elif not nest.store.values.reductions and _has_few_columns(nest.store):
            _across_rows(f, nest.store, axis)
        elif axis == len(nest.store.shape) - 1:
            _across_rows(f, with_tables_of_indices(f, nest.store), nest.outer)
        elif nest.outer == len(nest.store.shape) and _has_long_rows(nest.store, axis):
            _transposing(f, _with_rows_along(axis, nest.store))
        else:
            order = [n for n in range(len(nest.store.shape)) if n != axis]
            order.insert(nest.outer - 1, axis)
            _across_rows(f, nest.store.viewed(lambda lazy: lazy.transposed(*order)), nest.outer)


def _in_even_steps(store: Store) -> Store:
    """Split the axes that a store divides, as one does that shuffles a product's pixels.

    Split the last axis too if the loads divide it into long runs, as those of a Tile do.
    """
    axes = range(len(store.shape))
    if store.values.reductions or not axes:
        return store
    if any(store.stride(axis) is None for axis in axes):
        shape = [size for axis in axes for size in digits_of(store.offsets, axis)]
    elif dims.typical((digits := digits_of(store.values, axes[-1]))[-1]) >= _LONG_RUN:
        shape = [*store.shape[:-1], *digits]
    else:
        return store
    return store.viewed(lambda lazy: lazy.reshaped(*shape))


def _has_few_columns(store: Store) -> bool:
    """A guessed size counts only where loads are gathers anyway, so that it risks little."""
    if len(store.shape) < 2:
        return False
    (*_, rows, columns), values = store.shape, store.values
    is_guessed = dims.typical(columns) <= _FEW_COLUMNS and dims.typical(rows) >= MANY_ROWS
    are_gathers = {dims.stride(load.offset, values.axes[-1]) for load in values.loads} == {None}
    return dims.at_most(columns, _FEW_COLUMNS) or (is_guessed and are_gathers)


def _with_rows_along(axis: int, store: Store) -> Store:
    """The same work, with an axis moved to just before the last."""
    *others, last = (n for n in range(len(store.shape)) if n != axis)
    return store.viewed(lambda lazy: lazy.transposed(*others, axis, last))


def _has_long_rows(store: Store, axis: int) -> bool:
    """Whether reductions that run along `axis` gain from having their results transposed."""
    is_long = dims.typical(store.shape[-1]) >= 2 * transposes.BAND
    return is_long and transposes.can_transpose_in_registers(_with_rows_along(axis, store))


def _transposing(f: Routine, store: Store) -> None:
    """Loads run along the last axis but one, and stores along the last."""
    rows, cycles = store.shape[-2], f.machine.lanes + _cycles(store.values, 1)
    if _has_few_columns(store):
        _across_rows(f, store, len(store.shape) - 1)
    elif dims.typical(rows) > _FEW_COLUMNS and transposes.can_transpose_in_registers(store):
        height = max(_width(f, store.values, -2), transposes.BAND)
        transposes.emit_in_registers(f, store, height, cycles)
    else:
        transposes.emit_by_gathers(f, store, cycles)


def _across_rows(f: Routine, store: Store, outer: int) -> None:
    """Lanes are neighbours along the last outer axis, and each has reductions of its own."""
    (*rows, extent), inner = store.shape[:outer], store.shape[outer:]
    width = _width(f, store.values, outer - 1)
    cycles = _cycles(store.values, dims.product(inner)) * (width // f.machine.lanes)
    for row, start, stop in f.share(tuple(rows), dims.ceildiv(extent, width), cycles):
        for side in _sides(f, store, row):
            for column in f.vectors(extent, start, stop, width):
                f.hoist(side.at((*row, column, *position_in(store.shape)[outer:]))[1])
                for rest in f.nest(inner):
                    f.store(store.buffer, *side.at((*row, column, *rest)))


def _sides(f: Routine, store: Store, row: Position) -> Iterator[Store]:
    """Branch on which piece of a concatenation a row lies in, if computing both is costly."""
    values, value = store.values, store.values.value
    if isinstance(value, Apply) and value.function == "select" and values.cost >= _COSTLY:
        test = replace(values, value=value.arguments[0])
        if not test.loads and scalar.free_axes(test.value) <= set(values.axes[: len(row)]):
            for holds in f.either(f.value(test[*row, *[0] * (len(values.shape) - len(row))])):
                yield store.replacing({test.value: scalar.TRUE if holds else scalar.FALSE})
            return
    yield store


def _repeated_gathers(values: Lazy) -> list[Load]:
    """Loads that every row would gather alike, such as the statistics of groups of channels."""
    if values.reductions or len(values.shape) < 2:
        return []
    *_, rows, last = values.axes
    if dims.typical(rows.extent) < MANY_ROWS or not dims.at_most(last.extent, _LONGEST_TABLE):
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
    """Rows in pieces, within each of which the indices are simpler."""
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


def _margins(store: Store) -> list[int]:
    """Cuts near the ends of a long row, if it is gathered only outside them, as a pad is."""
    values, extent = store.values, store.shape[-1]
    if values.reductions or not isinstance(extent, int) or is_read_in_order(values, -1):
        return []
    pairs = ([margin, extent - margin] for margin in _MARGINS if 64 * margin <= extent)
    return next(
        (cuts for cuts in pairs if is_read_in_order(_columns(cuts[0], cuts[1], values), -1)), []
    )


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
        rest = _with_exponentials_kept(f, store, row) if len(inner) == 1 else store
        f.hoist(rest.at((*row, *position_in(store.shape)[outer:]))[1])
        for middle in f.nest(inner[:-1]):
            for column in f.vectors(inner[-1], width=_width(f, rest.values, -1)):
                f.store(store.buffer, *rest.at((*row, *middle, column)))


def _with_exponentials_kept(f: Routine, store: Store, row: Position) -> Store:
    """Sum a softmax's row, and keep its terms in scratch memory for the results to read."""
    values, last = store.values, store.values.axes[-1]
    for each in values.reductions:
        is_exponential = isinstance(each.body, Apply) and each.body.function == "exp"
        if not is_exponential or each.axis.extent != last.extent:
            continue
        if (term := scalar.substitute(each.body, {each.axis: last.dim})) not in values.parts:
            continue
        terms, kept = replace(values, value=term), f.scratch(last.extent, each.dtype)

        def keep(at: Dim, terms: Lazy = terms, kept: Buffer = kept) -> Scalar:
            f.store(kept, at, terms[*row, at])
            return terms[*row, at]

        f.hoist(terms[*row, last.dim])
        total = computed(f.fold(each.function, each.dtype, last.extent, keep), 0, each.dtype)
        return store.replacing({each: total, term: scalar.load(kept, last.dim)})
    return store


def _width(f: Routine, values: Lazy, number: int) -> int:
    """How many lanes to take at once. Several vectors hide the latency of long chains."""
    axis, lanes = values.axes[number], f.machine.lanes
    has_chains = values.cost >= _COSTLY or any(axis in r.variables for r in values.reductions)
    if not has_chains or not is_read_in_order(values, number):
        return lanes
    is_long = dims.typical(axis.extent) >= 64 * lanes
    # A lone reduction leaves registers for more. It then reads longer runs, and more lanes share
    # the work of finding each term.
    counts = (8, 4, 2) if len(values.reductions) == 1 and values.cost < _COSTLY else (4, 2)
    return next((n * lanes for n in counts if is_long or axis.extent % (n * lanes) == 0), lanes)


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
