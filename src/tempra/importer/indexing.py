"""Operators that pick elements by their position."""

from __future__ import annotations

from tempra.graph import dims
from tempra.graph import primitives as p
from tempra.graph.dtypes import I64
from tempra.graph.value import Value
from tempra.importer.registry import Number, importer


def positions(x: Value, axis: int) -> Value:
    """Each element's index along an axis, shaped to broadcast with `x`."""
    axis = x.axis(axis)
    return x.graph.iota(x.shape[axis]).along(axis, x.rank)


@importer("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis, index = x.axis(axis), indices.number
    size = x.shape[axis]
    if not isinstance(index, int):
        return x.apply(p.Gather(axis), indices)
    reach = index + 1 if index >= 0 else -index
    message = f"index {index} is out of range for axis {axis} of {{}}"
    x.graph.require(dims.is_at_most(reach, size), message, x.shape)
    picked = x.slice(axis, index if index >= 0 else size + index, 1)
    return picked.reshape(*p.replaced(x.shape, axis, *indices.shape))


@importer("GatherElements", since=11)
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    x.graph.require(int(x.rank == indices.rank), "{} and {} differ in rank", x.shape, indices.shape)
    picks = [indices if n == x.axis(axis) else positions(indices, n) for n in range(x.rank)]
    return x.apply(p.Gather(0), *picks)


@importer("GatherND", since=11)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    depth = indices.shape[indices.axis(-1)]
    is_known = isinstance(depth, int) and depth > 0
    x.graph.require(int(is_known), "the last axis of {} must have a fixed size", indices.shape)
    columns = [indices.slice(-1, n, 1).without([-1]) for n in range(dims.typical(depth))]
    for column in columns:
        column.name = column.name or indices.name
    return x.apply(p.Gather(0), *(positions(columns[0], n) for n in range(batch_dims)), *columns)


@importer("Trilu", since=14)
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows, columns = positions(x, -2), positions(x, -1)
    diagonal = rows if k is None else rows + k.reshape()
    return (diagonal.map("le", columns) if upper else columns.map("le", diagonal)).select(x, 0)


@importer("OneHot", since=9)
def one_hot(indices: Value, depth: Number, values: Value, *, axis: int = -1) -> Value:
    cut, count = axis % (indices.rank + 1), int(depth)
    chosen = indices.cast(I64).reshape(*indices.shape[:cut], 1, *indices.shape[cut:])
    chosen = (chosen < 0).select(chosen + count, chosen)
    off, on = (values.reshape(2).slice(0, n, 1).reshape() for n in (0, 1))
    return chosen.map("eq", indices.graph.iota(count).along(cut, chosen.rank)).select(on, off)
