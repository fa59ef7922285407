"""Operators that sort, accumulate or scatter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tempra.errors import ModelError, ShapeError
from tempra.graph import dims, serial
from tempra.graph import primitives as p
from tempra.graph.dims import Dim
from tempra.graph.dtypes import BOOL, I64, computed_as, is_float
from tempra.graph.value import Value
from tempra.importer.registry import Ints, importer, one_of
from tempra.importer.standard.indexing import element_picks, gather_elements, index_columns
from tempra.importer.standard.pointwise import modulo

_REDUCTIONS = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min"}
_ON_TRUTHS: dict[Any, Any] = {"add": "max", "mul": "min"}


@importer("TopK", since=10)
def top_k(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    """The results are sorted even where that was not asked for."""
    (count,) = x.graph.sizes(k.reshape(1), low=0)
    message = f"cannot take the top {{}} along axis {axis} of {{}}"
    x.graph.require(dims.is_at_most(count, x.shape[x.axis(axis)]), message, (count,), x.shape)
    where = along_rows(x, axis, lambda rows: rows.apply(serial.Order(count, bool(largest))))
    return [gather_elements(x, where, axis=axis), where]


@importer("TopK")
def top_k_1(x: Value, *, k: int, axis: int = -1) -> list[Value]:
    return top_k(x, x.graph.dimensions(k), axis=axis)


def _cumulative(name: str, function: str, start: int, since: int) -> None:
    @importer(name, since=since)
    def cumulative(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        def along(y: Value, number: int) -> Value:
            size = y.shape[y.axis(number)]
            y = flipped(y, number) if reverse else y
            if exclusive:
                y = (
                    y.like(start)
                    .broadcast_to(*p.replaced(y.shape, y.axis(number), 1))
                    .concat(number, y)
                )
            y = running(y.slice(number, 0, size), function, number)
            return flipped(y, number) if reverse else y

        (chosen,) = x.graph.sizes(axis.reshape())
        if isinstance(chosen, int):
            return along(x, chosen)
        is_valid = dims.is_at_most(-x.rank, chosen) * dims.is_at_most(chosen, x.rank - 1)
        x.graph.require(is_valid, "axis {} is out of range for {}", (chosen,), x.shape)
        middle = _around(x, chosen % x.rank)
        return along(x.reshape(*middle), 1).reshape(*x.shape)


_cumulative("CumSum", "add", 0, since=11)
_cumulative("CumProd", "mul", 1, since=26)


@importer("ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return scattered(x, element_picks(x, indices, axis), updates, reduction)


@importer("ScatterND", since=11)
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    depth = indices.shape[indices.axis(-1)]
    if not isinstance(depth, int) or not 0 < depth <= x.rank:
        raise ShapeError(f"the last axis of {indices.type} must have a fixed size, up to {x.rank}")
    return scattered(x, index_columns(indices, depth), updates, reduction)


@importer("MaxUnpool", since=9)
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """The indices count through the whole output, as MaxPool's count through its input."""
    count = x.rank - 2
    pads, strides = pads or (0,) * 2 * count, strides or (1,) * count
    if (len(kernel_shape), len(strides), len(pads)) != (count, count, 2 * count):
        raise ShapeError(f"the window does not have the {count} spatial axes of {x.type}")
    space = (
        dims.maximum((size - 1) * strides[n] + kernel_shape[n] - pads[n] - pads[n + count], 0)
        for n, size in enumerate(x.shape[2:])
    )
    shape = (*x.shape[:2], *space) if output_shape is None else x.graph.sizes(output_shape, low=0)
    return scattered(x.like(0).broadcast_to(dims.product(shape)), [indices], x).reshape(*shape)


def scattered(x: Value, picks: Sequence[Value], updates: Value, reduction: str = "none") -> Value:
    """`x`, with x[*picks] updated. An index that is out of range is an error."""
    if x.dtype != updates.dtype:
        raise ModelError(f"cannot put {updates.type} into {x.type}")
    leading, rest = x.shape[: len(picks)], x.shape[len(picks) :]
    slots, width = dims.product(leading), dims.product(rest)
    targets = x.graph.iota(slots).reshape(*leading).gather(0, *picks)
    wanted = (*targets.shape, *rest)
    x.graph.require(
        int(len(wanted) == updates.rank), "the updates are {}, not {}", updates.shape, wanted
    )
    for size, expected in zip(updates.shape, wanted, strict=True):
        x.graph.require(
            dims.is_equal(size, expected), "the updates are {}, not {}", updates.shape, wanted
        )
    if reduction == "mean" and x.dtype != BOOL:
        wide = computed_as(x.dtype) if is_float(x.dtype) else I64
        ones = (x.graph.constant(1, wide).stretched(*y.shape) for y in (x, updates))
        count = scattered(next(ones), picks, next(ones), "add")
        total = scattered(x.cast(wide), picks, updates.cast(wide), "add")
        return ((total if is_float(wide) else total - modulo(total, count)) / count).cast(x.dtype)
    function: Any = one_of("reduction", reduction, _REDUCTIONS)
    op = serial.Scatter(_ON_TRUTHS.get(function, function) if x.dtype == BOOL else function)
    rows = targets.reshape(targets.size), updates.reshape(targets.size, width)
    return x.reshape(slots, width).apply(op, *rows).reshape(*x.shape)


def running(x: Value, function: Any, axis: int) -> Value:
    if x.dtype == BOOL:
        raise ModelError(f"{function} is not defined for bool")
    return along_rows(x, axis, lambda rows: rows.apply(serial.Accumulate(function)))


def along_rows(x: Value, axis: int, change: Callable[[Value], Value]) -> Value:
    """Change each line along an axis, as the rows of a matrix."""
    lines = moved(x, axis, -1)
    rows = change(lines.reshape(dims.product(lines.shape[:-1]), lines.shape[-1]))
    return moved(rows.reshape(*lines.shape[:-1], rows.shape[1]), -1, axis)


def flipped(x: Value, axis: int) -> Value:
    return x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)


def moved(x: Value, source: int, target: int) -> Value:
    others = [axis for axis in range(x.rank) if axis != x.axis(source)]
    others.insert(x.axis(target), x.axis(source))
    return x.transpose(*others)


def _around(x: Value, axis: Dim) -> list[Dim]:
    """The sizes before, along and after an axis that is chosen at run time."""
    ways = [
        (dims.product(x.shape[:n]), x.shape[n], dims.product(x.shape[n + 1 :]))
        for n in range(x.rank)
    ]
    return [
        dims.sealed(dims.total(dims.is_equal(axis, n) * size for n, size in enumerate(sizes)))
        for sizes in zip(*ways, strict=True)
    ]
