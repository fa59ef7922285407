"""Shapes, bounds and axes that come in a vector whose length only a run will tell.

An operator's importer needs that length, so the node is imported for each length that can work,
and a branch picks among them. Mostly just one can, which leaves only a guard.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress

import onnx_ir as ir

from tempra.errors import ModelError, ShapeError
from tempra.graph import primitives as p
from tempra.graph.graph import ancestors
from tempra.graph.reading import FreeLengthError
from tempra.graph.value import Value
from tempra.importer.flow.branches import branch
from tempra.importer.items import Item
from tempra.symbolic import dims

MOST_RANK = 8  # Of a tensor whose shape is such a vector.

Inputs = Sequence[Item | None]
Convert = Callable[[Inputs], Sequence[Item]]


def with_free_lengths(
    convert: Convert, inputs: Inputs, declared: Sequence[ir.Value]
) -> Sequence[Item]:
    """What `convert` gives for a node whose outputs are so `declared`."""
    try:
        return convert(inputs)
    except FreeLengthError as error:
        refusal, vector = ModelError(error.message, hint=error.hint), _source(error, inputs)
    graph, ranks = vector.graph, dict[int, int | None]()
    axes = max(x.rank for x in inputs if isinstance(x, Value))
    for length in range(max(MOST_RANK, len(declared), 2 * axes) + 1):
        with suppress(ModelError, ShapeError), graph.within(graph.scope.inner()):
            first = _at_length(convert, inputs, length)[0]
            ranks[length] = first.rank if isinstance(first, Value) else None
        if length == axes + 1 and {axes, length} <= ranks.keys() and len({*ranks.values()}) == 1:
            del ranks[length]  # It decides no rank, so it has at most an element for each axis.
            break
    shape = declared[0].shape if declared else None
    if not any(lengths := _plausible(vector, ranks, None if shape is None else shape.rank())):
        raise refusal
    message = f"a vector of sizes has the shape {{}}, and its length must be one of {lengths}"
    graph.require(dims.total(dims.is_equal(vector.size, n) for n in lengths), message, vector.shape)

    def among(length: int, *others: int) -> Sequence[Item]:
        way = functools.partial(_at_length, convert, inputs, length)
        if not others:
            return way()
        return branch(graph, dims.is_equal(vector.size, length), way, lambda: among(*others))

    return among(*lengths)


def _plausible(vector: Value, ranks: dict[int, int | None], declared: int | None) -> list[int]:
    """Where the length decides a rank, take the declared one, or else one size for each piece."""
    if len(set(ranks.values())) > 1:
        if declared is not None and (fitting := [n for n in ranks if ranks[n] == declared]):
            return fitting
        pieces = _pieces(vector)
        usual = sum(x.size if isinstance(x.size, int) else 1 for x in pieces)
        if usual in ranks and (len(pieces) > 1 or vector.graph.scope.depth):
            return [usual]
    return [*ranks]


def _at_length(convert: Convert, inputs: Inputs, length: int) -> Sequence[Item]:
    """All of a node's free vectors are taken as equally long, as those of Slice must be."""
    while True:
        try:
            return convert(inputs)
        except FreeLengthError as error:
            vector = _source(error, inputs)
        fixed = _fixed(vector, length)
        inputs = [fixed if x is vector else x for x in inputs]


def _source(error: FreeLengthError, inputs: Inputs) -> Value:
    """The node's input that the vector in the error was made from."""
    for value in reversed(ancestors([error.vector], stop=lambda x: x.type.is_static)):
        if value.rank == 1 and any(value is x for x in inputs):
            return value
    raise ModelError(error.message, hint=error.hint)


def _fixed(vector: Value, length: int) -> Value:
    """The constant pieces of a shape stay constants."""
    pieces = _pieces(vector)
    free = [x for x in pieces if not x.type.is_static]
    if len(free) != 1:
        return vector.reshape(length)
    rest = length - dims.total(x.size for x in pieces if x.type.is_static)
    first, *others = (x if x.type.is_static else x.reshape(rest) for x in pieces)
    return first.concat(0, *others)


def _pieces(vector: Value) -> Sequence[Value]:
    return vector.inputs if isinstance(vector.op, p.Concat) else [vector]
