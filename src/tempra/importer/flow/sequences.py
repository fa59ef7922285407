"""Sequences of tensors and optional values, inside a graph."""

from __future__ import annotations

from tempra.errors import ShapeError
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.importer.flow.handover import builtin, common, empty_like, host_sequence
from tempra.importer.items import (
    EmptyOptional,
    HostSequence,
    Item,
    StaticSequence,
    Tensors,
    require_element,
)
from tempra.importer.registry import element_type, importer
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32
from tempra.symbolic.types import normalized_axis


@importer("SequenceEmpty", since=11)
def empty(*, dtype: int | None = None) -> Tensors:
    return StaticSequence(F32 if dtype is None else element_type(dtype), ())


@importer("SequenceConstruct", since=11)
def construct(first: Value, *others: Value) -> Tensors:
    return StaticSequence(first.dtype, (first, *others))


@importer("SequenceLength", since=11)
def sequence_length(sequence: Tensors, *, graph: Graph) -> Value:
    return graph.dimensions(length(sequence))


@importer("SequenceInsert", since=11)
def insert(sequence: Tensors, tensor: Value, position: Value | None = None) -> Tensors:
    require_element(sequence, tensor)
    graph, index = tensor.graph, _index(position, length(sequence))
    if isinstance(sequence, StaticSequence) and isinstance(index, int):
        cut, tensors = _inside(index, sequence, room=1), sequence.tensors
        return StaticSequence(sequence.dtype, (*tensors[:cut], tensor, *tensors[cut:]))
    stored = host_sequence(graph, sequence)
    longer = graph, stored.dtype, (length(stored) + 1,)
    handle = builtin("insert", [stored.handle, tensor], [index], longer)
    return HostSequence(handle, common(stored.element, tensor.shape))


@importer("SequenceErase", since=11)
def erase(sequence: Tensors, position: Value | None = None, *, graph: Graph) -> Tensors:
    index = _index(position, -1)
    if isinstance(sequence, StaticSequence) and isinstance(index, int):
        cut, tensors = _inside(index, sequence), sequence.tensors
        return StaticSequence(sequence.dtype, (*tensors[:cut], *tensors[cut + 1 :]))
    stored = host_sequence(graph, sequence)
    return HostSequence(
        builtin("erase", [stored.handle], [index], (graph, stored.dtype, (None,))), stored.element
    )


@importer("SequenceAt", since=11)
def at(sequence: Tensors, position: Value) -> Value:
    graph, index = position.graph, _index(position, 0)
    if isinstance(sequence, StaticSequence) and isinstance(index, int):
        return sequence.tensors[_inside(index, sequence)]
    stored = host_sequence(graph, sequence)
    if stored.element is None:
        raise ShapeError("the sequence is empty")
    return builtin("at", [stored.handle], [index], (graph, stored.dtype, stored.element))


@importer("ConcatFromSequence", since=11)
def join(sequence: Tensors, *, axis: int, new_axis: int = 0, graph: Graph) -> Value:
    if isinstance(sequence, StaticSequence) and sequence.tensors:
        first, *others = sequence.tensors
        return (first.stacked if new_axis else first.concat)(axis, *others)
    stored = host_sequence(graph, sequence)
    if stored.element is None:
        raise ShapeError("the sequence is empty")
    cut = normalized_axis(axis, len(stored.element) + bool(new_axis))
    before, after = stored.element[:cut], stored.element[cut + (not new_axis) :]
    nothing = empty_like(graph, stored.dtype, (*before, 0, *after))
    joined = graph, stored.dtype, (*before, length(stored) if new_axis else None, *after)
    return builtin("join", [stored.handle, nothing], [cut, new_axis], joined)


def length(sequence: Tensors) -> Dim:
    return (
        len(sequence.tensors) if isinstance(sequence, StaticSequence) else sequence.handle.shape[0]
    )


@importer("Optional", since=15)
def optional(item: Item | None = None, *, type: object = None) -> Item:
    return EmptyOptional() if item is None else item


@importer("OptionalHasElement", since=15)
def has_element(item: Item | None = None, *, graph: Graph) -> Value:
    return graph.constant(item is not None and not isinstance(item, EmptyOptional))


@importer("OptionalGetElement", since=15)
def get_element(item: Item) -> Item:
    if isinstance(item, EmptyOptional):
        raise ShapeError("the optional value is empty")
    return item


def _index(position: Value | None, default: Dim) -> Dim:
    return default if position is None else position.graph.sizes(position.reshape())[0]


def _inside(index: int, sequence: StaticSequence, room: int = 0) -> int:
    count = len(sequence.tensors)
    if not -count <= index < count + room:
        raise ShapeError(f"position {index} is out of range for {count} tensor(s)")
    return index + count * (index < 0)
