"""Sorting as counting: a key's place is the number of keys that precede it.

Short rows are counted outright. Longer ones are sorted in tiles, which are then merged many at a
time, by a binary search in each. A pass that a row is too short to need launches nothing.
"""

from __future__ import annotations

from dataclasses import replace

from tempra.graph import dims, scalar
from tempra.graph.dims import Dim
from tempra.graph.dtypes import I32, I64
from tempra.graph.scalar import Scalar, apply, select
from tempra.lowering.kernels import Kernel, Loop, Store
from tempra.lowering.lazy import Lazy, Position, pointwise, stored_in, strides_of
from tempra.lowering.schedule import Schedule
from tempra.lowering.serial import Scattering, Sorting, within

MOST_COUNTED = 2048
TILE, MERGED = 256, 64
LONGEST = 2**32


def add_sorting(kernel: Sorting, schedule: Schedule) -> None:
    (rows, length), nodes = kernel.keys.shape, kernel.nodes
    buffer = schedule.buffer(I64, rows * length, constant=kernel.runs_at_load)
    order = stored_in(buffer, (rows, length))
    run, runs = 1, length if dims.at_most(length, MOST_COUNTED) else TILE
    while run == 1 or not (dims.at_most(length, run) or run >= LONGEST):
        needed = rows if run == 1 else rows * dims.is_at_most(run + 1, length)
        places = replace(_places(kernel, order, needed, run, runs), nodes=nodes)
        targets = schedule.store(places, range(2)).reshaped(needed * length)
        columns = pointwise((needed * length, 1), lambda at: scalar.index(at[0] % length))
        flat = replace(order.reshaped(rows * length, 1), nodes=nodes)
        schedule.add(Scattering(Store.strided(buffer, (1, 1), flat), targets, columns, None))
        run, runs = (LONGEST if runs == length and run == 1 else run * dims.typical(runs)), MERGED
    first = replace(order.view(kernel.result.shape, lambda at: at), nodes=nodes)
    schedule.add(Loop(replace(kernel.result, values=first)))


def _places(kernel: Sorting, order: Lazy, rows: Dim, run: int, runs: Dim) -> Lazy:
    """Where each key goes in the buffer, when `runs` sorted runs of that length are merged."""
    length = order.shape[1]

    def place(at: Position) -> Scalar:
        row, column = at
        start = 0 if runs == length and run == 1 else column // (run * runs) * (run * runs)

        def preceding(number: Dim) -> Scalar:
            first = start + number * run
            if run == 1:
                other = dims.minimum(first, length - 1)
                return (scalar.less(first, length) & kernel.precedes(row, other, column)).to(I32)
            count: Scalar = scalar.index(0)
            for step in (run >> n for n in range(run.bit_length())):
                is_inside, probe = within(count + scalar.index(first + step - 1), length)
                is_before = kernel.precedes(row, within(order[row, probe], length)[1], column)
                fits = apply("le", count, run - step)
                count = count + select(is_inside & fits & is_before, scalar.index(step), 0)
            return count.to(I32)

        return scalar.reduce("add", runs, preceding).to(I64) + scalar.index(row * length + start)

    return pointwise((rows, length), place)


def in_order_of_targets(kernel: Scattering, schedule: Schedule) -> Kernel:
    """The same scatter with equal targets side by side, for one thread to combine in turn."""
    count, width = kernel.updates.shape
    buffer = schedule.buffer(I64, count, constant=kernel.runs_at_load)
    order = stored_in(buffer, (1, count))
    result = Store.strided(buffer, strides_of(order.shape), replace(order, nodes=kernel.nodes))
    add_sorting(Sorting(result, kernel.targets.reshaped(1, count), descending=False), schedule)

    def source(number: Dim) -> Dim:
        return within(order[0, number], count)[1]

    targets = kernel.targets.view((count,), lambda at: [source(at[0])])
    updates = kernel.updates.view((count, width), lambda at: [source(at[0]), at[1]])
    return replace(
        kernel, targets=schedule.store(targets, [0]), updates=schedule.store(updates, [0, 1])
    )
