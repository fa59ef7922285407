"""Putting the operands of products where the kernels want them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tempra.backends.cpu.emitter import Write
from tempra.backends.cpu.tiles import Depth, Left
from tempra.graph import dims, scalar
from tempra.graph.buffer import Buffer
from tempra.graph.dims import Dim, Symbol
from tempra.graph.dtypes import F32
from tempra.graph.scalar import Scalar
from tempra.lowering.kernels import TOTAL, Store
from tempra.lowering.lazy import Lazy, position_in
from tempra.lowering.schedule import Schedule


def as_view(schedule: Schedule, lazy: Lazy) -> Lazy:
    """A formula that is cheap to read in any order: it is stored if it holds reductions."""
    return schedule.store(lazy) if lazy.reductions else lazy


def packed(schedule: Schedule, right: Lazy, columns: int) -> Lazy:
    """right[..., k, n] as [..., panel, k, column] in a buffer of its own, padded with zeros."""
    right = as_view(schedule, right)
    *batch, depth, total = right.shape
    shape = (*batch, dims.ceildiv(total, columns), depth, columns)
    *at, panel, k, column = position_in(shape)
    value = right.at_or([*at, k, panel * columns + column], 0)
    return schedule.store(replace(right, shape=shape, value=value), range(len(shape)), F32)


def start_of(view: Lazy, position: Sequence[Dim]) -> tuple[Buffer, Dim]:
    """Where an element of a float32 view lies. Axes beyond the position are at zero."""
    load = view[[*position, *[0] * (len(view.shape) - len(position))]]
    assert isinstance(load, scalar.Load), load
    return load.buffer, load.offset


def depth_loops(view: Lazy) -> Depth | None:
    """The fewest loops along the depth of view[b, row, *depth], if it is float32 in place."""
    if view.access is None or view.access.dtype != F32:
        return None
    loops: list[tuple[Dim, Dim]] = []
    for axis, extent in list(enumerate(view.shape))[2:]:
        stride = view.stride(axis)
        if stride is None or not all(isinstance(v, Symbol) for v in dims.variables(stride)):
            return None
        if loops and loops[-1][1] == extent * stride:
            extent *= loops.pop()[0]
        if extent != 1:
            loops.append((extent, stride))
    return tuple(loops) or ((1, 1),)


def rows_in_place(view: Lazy, batch: Dim, first: Dim) -> Left:
    depth = depth_loops(view)
    assert depth is not None
    buffer, _ = start_of(view, ())
    return Left(buffer, lambda row: start_of(view, (batch, first + row))[1], depth)


def finished(result: Store, position: Sequence[Dim], total: Scalar) -> Write:
    """What to store for a sum of products, after the epilogue."""
    offset, value = result.at(position)
    return result.buffer, offset, scalar.replace(value, {TOTAL: total})
