"""Operators that pick elements by their position."""

from __future__ import annotations

from tempra.errors import ModelError
from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.importer.registry import element_type, importer, one_of
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I64
from tempra.symbolic.types import normalized_axis


def positions(x: Value, axis: int) -> Value:
    """Each element's index along an axis, shaped to broadcast with `x`."""
    axis = x.axis(axis)
    return x.graph.iota(x.shape[axis]).along(axis, x.rank)


def element_picks(x: Value, indices: Value, axis: int) -> list[Value]:
    """An index for each axis of `x`: the given one along `axis`, and elsewhere its own place."""
    x.graph.require(int(x.rank == indices.rank), "{} and {} differ in rank", x.shape, indices.shape)
    return [indices if n == x.axis(axis) else positions(indices, n) for n in range(x.rank)]


def index_columns(indices: Value, depth: int) -> list[Value]:
    """The indices along the last axis, named so that an error can speak of them.

    The tools read computed tensors from memory by name, so a column must not pass for one.
    """
    columns = indices.unstacked(-1, depth)
    is_given = indices.name in indices.graph.inputs or indices.is_constant
    for number, column in enumerate(columns):
        name = indices.name if is_given or not indices.name else f"{indices.name}[..., {number}]"
        column.name = column.name or name
    return columns


def checked_lengths(lengths: Value, steps: Dim) -> Value:
    fits = (lengths >= 0) & (lengths <= steps)
    return lengths.checked(fits, "a length of {value} does not fit the time axis")


@importer("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis, index = x.axis(axis), indices.number
    size = x.shape[axis]
    if index is None or indices.dtype.kind not in "iu":
        return x.gather(axis, indices)
    reach = index + 1 if index >= 0 else -index
    message = f"index {index} is out of range for axis {axis} of {{}}"
    x.graph.require(dims.is_at_most(reach, size), message, x.shape)
    picked = x.slice(axis, index if index >= 0 else size + index, 1)
    return picked.reshape(*p.replaced(x.shape, axis, *indices.shape))


@importer("GatherElements", since=11)
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return x.gather(0, *element_picks(x, indices, axis))


@importer("GatherND", since=11)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    depth = indices.shape[indices.axis(-1)]
    is_known = isinstance(depth, int) and depth > 0
    x.graph.require(int(is_known), "the last axis of {} must have a fixed size", indices.shape)
    columns = index_columns(indices, dims.typical(depth))
    return x.gather(0, *(positions(columns[0], n) for n in range(batch_dims)), *columns)


@importer("Trilu", since=14)
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows, columns = positions(x, -2), positions(x, -1)
    diagonal = rows if k is None else rows + k.reshape()
    return (diagonal.map("le", columns) if upper else columns.map("le", diagonal)).select(x, 0)


@importer("EyeLike", since=9)
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    x.require_rank(2)
    ones = (positions(x, 0) + k).map("eq", positions(x, 1))
    return ones.cast(x.dtype if dtype is None else element_type(dtype))


@importer("OneHot", since=9)
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    cut = normalized_axis(axis, indices.rank + 1)
    (count,) = depth.graph.sizes(depth.reshape().cast(I64), low=0)
    chosen = indices.cast(I64).stacked(cut)
    chosen = (chosen < 0).select(chosen + count, chosen)
    off, on = values.reshape(2).unstacked(0, 2)
    return chosen.map("eq", indices.graph.iota(count).along(cut, chosen.rank)).select(on, off)


@importer("ReverseSequence", since=10)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise ModelError("batch_axis and time_axis must be 0 and 1, in either order")
    steps, batch = (x.shape[x.axis(axis)] for axis in (time_axis, batch_axis))
    lengths = checked_lengths(lengths.reshape(batch).along(batch_axis, 2), steps)
    picks = [x.graph.iota(x.shape[axis]).along(axis, 2) for axis in (0, 1)]
    time = picks[time_axis]
    picks[time_axis] = (time < lengths).select(lengths - 1 - time, time)
    return x.gather(0, *picks)


@importer("TensorScatter", since=24)
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis, wraps = cache.axis(axis), one_of("mode", mode, {"linear": False, "circular": True})
    if axis == 0:
        raise ModelError("axis must not be the batch's")
    update.require_rank(cache.rank)
    room, count = cache.shape[axis], update.shape[axis]
    cache.graph.require(
        dims.is_at_most(count, room), "{} does not fit in {}", update.shape, cache.shape
    )
    update = update.stretched(*p.replaced(cache.shape, axis, count))
    starts = cache.graph.constant(0, I64).broadcast_to(cache.shape[0]) if starts is None else starts
    starts = starts.cast(I64).reshape(cache.shape[0])
    fits = (starts >= 0) if wraps else (starts >= 0) & (starts <= room - count)
    starts = starts.checked(fits, "an update written at {value} does not fit the cache")
    return cache.apply(p.Update(axis, room, wraps=wraps), update, fits.select(starts, -1))
