"""Loop kernels: pointwise work, views, gathers and reductions."""

from __future__ import annotations

from dataclasses import dataclass

from tempra.backends.cpu.emitter import MOST_UNROLLED
from tempra.backends.cpu.routine import Routine, Task
from tempra.graph import dims, scalar
from tempra.graph.dims import Axis, Dim
from tempra.graph.scalar import Load, Reduce
from tempra.lowering.kernels import Store
from tempra.lowering.lazy import Lazy, position_in
from tempra.lowering.loops import LoopNest, loop_nest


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
        else:
            order = [n for n in range(len(nest.store.shape)) if n != axis]
            order.insert(nest.outer - 1, axis)
            _across_rows(f, nest.store.viewed(lambda lazy: lazy.transposed(*order)), nest.outer)


def _across_rows(f: Routine, store: Store, outer: int) -> None:
    """Lanes are neighbours along the last outer axis, and each has reductions of its own."""
    (*rows, extent), inner = store.shape[:outer], store.shape[outer:]
    width = lanes = f.machine.lanes
    if store.values.reductions and _scattered(store.values, store.values.axes[outer - 1]) == 0:
        # Several vectors at once use whole cache lines, and hide the latency of each sum.
        width = next((n * lanes for n in (4, 2) if extent % (n * lanes) == 0), lanes)
    cycles = _cycles(store.values, dims.product(inner)) * (width // lanes)
    for row, start, stop in f.share(tuple(rows), dims.ceildiv(extent, width), cycles):
        for column in f.vectors(extent, start, stop, width):
            f.hoist(store.at((*row, column, *position_in(store.shape)[outer:]))[1])
            for rest in f.nest(inner):
                f.store(store.buffer, *store.at((*row, column, *rest)))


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
            for column in f.vectors(inner[-1]):
                f.store(store.buffer, *store.at((*row, *middle, column)))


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

    def count(reduction: Reduce) -> int:
        loads = (part for part in scalar.walk(reduction.body) if isinstance(part, Load))
        return sum(dims.stride(load.offset, axis or reduction.axis) not in (0, 1) for load in loads)

    return sum(map(count, values.reductions))


def _cycles(values: Lazy, elements: Dim) -> Dim:
    """Roughly, for a vector of rows with that many elements each."""
    reduced = dims.total(reduction.axis.extent for reduction in values.reductions)
    return 2 * reduced + (1 + values.cost // 2) * elements
