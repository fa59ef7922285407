"""Operators that sort or accumulate along an axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tempra.graph import primitives as p
from tempra.graph import serial
from tempra.graph.value import Value
from tempra.importer.registry import importer
from tempra.importer.standard.tensor.indexing import gather_elements
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim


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
            y = y.flipped(number) if reverse else y
            if exclusive:
                first = y.like(start).broadcast_to(*p.replaced(y.shape, y.axis(number), 1))
                y = first.concat(number, y)
            y = running(y.slice(number, 0, size), function, number)
            return y.flipped(number) if reverse else y

        (chosen,) = x.graph.sizes(axis.reshape())
        if isinstance(chosen, int):
            return along(x, chosen)
        is_valid = dims.is_at_most(-x.rank, chosen) * dims.is_at_most(chosen, x.rank - 1)
        x.graph.require(is_valid, "axis {} is out of range for {}", (chosen,), x.shape)
        middle = _around(x, chosen % x.rank)
        return along(x.reshape(*middle), 1).reshape(*x.shape)


_cumulative("CumSum", "add", 0, since=11)
_cumulative("CumProd", "mul", 1, since=26)


def running(x: Value, function: Any, axis: int) -> Value:
    return along_rows(x, axis, lambda rows: rows.apply(serial.Accumulate(function)))


def along_rows(x: Value, axis: int, change: Callable[[Value], Value]) -> Value:
    """Apply a function of matrices to a tensor, with the lines along one axis as the rows."""
    lines = x.moved(axis, -1)
    rows = change(lines.reshape(dims.product(lines.shape[:-1]), lines.shape[-1]))
    return rows.reshape(*lines.shape[:-1], rows.shape[1]).moved(-1, axis)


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
