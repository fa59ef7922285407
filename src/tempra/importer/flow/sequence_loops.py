"""Operators that make a whole sequence. If its length is not known at build time, they loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tempra.errors import ModelError
from tempra.graph import primitives as p
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.importer.flow.loops import host_loop
from tempra.importer.flow.sequences import at, length
from tempra.importer.items import Body, Item, StaticSequence, Tensors
from tempra.importer.registry import importer
from tempra.importer.standard.math.ordering import running
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I64

MOST_LISTED = 256


@importer("SplitToSequence", since=11)
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Sequence[Item]:
    graph, size = x.graph, x.shape[x.axis(axis)]
    if split is not None and split.rank:
        return _split_as_listed(x, axis, split.cast(I64))
    if size == 0:
        return [StaticSequence(x.dtype, ())]
    step = 1 if split is None else graph.sizes(split, low=1)[0]

    def piece(number: Value) -> list[Item]:
        if split is None and number.number is None:  # A gather needs no new plan for each round.
            index = number.reshape(1) if keepdims else number
            return [x.gather(axis, index)]
        start = graph.sizes(number, low=0)[0] * step
        part = _part(x, axis, start, dims.minimum(step, dims.maximum(size - start, 0)))
        return [part if keepdims or split is not None else part.without([axis])]

    return _each(graph, dims.ceildiv(size, step), piece)


@importer("SequenceMap", since=17)
def sequence_map(first: Tensors, *others: Item, body: Body, graph: Graph) -> Sequence[Item]:
    def mapped(number: Value) -> list[Item]:
        return body(*(at(x, number) if isinstance(x, Tensors) else x for x in (first, *others)))

    return _each(graph, length(first), mapped)


def _split_as_listed(x: Value, axis: int, lengths: Value) -> Sequence[Item]:
    graph = x.graph
    lengths.require_rank(1)
    if isinstance(lengths.op, p.Broadcast) and (lengths.inputs[0].number or 0) > 0:
        parts = x.unflattened(axis, lengths.size, lengths.inputs[0].number)  # All are equal.
        return _each(graph, lengths.size, lambda number: [parts.gather(x.axis(axis), number)])
    (total,) = graph.sizes(lengths.reduce("add", [0]))
    fits = dims.is_equal(total, x.shape[axis])
    graph.require(fits, f"cannot split axis {axis} of {{}} into {{}} elements", x.shape, (total,))
    starts = running(lengths, "add", 0) - lengths

    def piece(number: Value) -> list[Item]:
        start, count = (graph.sizes(y.gather(0, number), low=0)[0] for y in (starts, lengths))
        return [_part(x, axis, start, count)]

    return _each(graph, lengths.size, piece)


def _part(x: Value, axis: int, start: Dim, count: Dim) -> Value:
    fits = dims.is_at_most(start + count, x.shape[axis])
    x.graph.require(fits, f"a part lies beyond axis {axis} of {{}}", x.shape)
    return x.slice(axis, start, count)


def _each(graph: Graph, count: Dim, make: Callable[[Value], list[Item]]) -> Sequence[Item]:
    """A sequence for each result of `make`, which is given the numbers up to `count`."""
    if not isinstance(count, int) or not 0 < count <= MOST_LISTED:
        return host_loop(graph, count, [], lambda number, _: (1, make(number)))[1]
    columns = [*zip(*(make(graph.dimensions(n)) for n in range(count)), strict=True)]
    if not all(isinstance(x, Value) for column in columns for x in column):
        raise ModelError("a sequence can hold only tensors")
    return [StaticSequence(column[0].dtype, column) for column in columns]
