"""A decoder's caches, laid out and updated so that `past` and `present` can be one buffer.

An update is two kinds of kernel. One copies the past, and has no work when the two are one buffer.
The others write only what is new.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tempra.graph import primitives as p
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.lowering.formulas.bodies import before_update, first_updated
from tempra.lowering.formulas.lazy import Lazy, offset_of, position_in, stored_in, strides_of
from tempra.lowering.kernels import Store
from tempra.program.records import CAPACITY, Cache, Port
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.dtypes import I64


def find_caches(graph: Graph, pairs: Mapping[str, str]) -> list[Cache]:
    """Those of some pairs of an input and an output that can be updated in place."""
    caches, names = [], Counter(graph.outputs.values())
    for past_name, present_name in pairs.items():
        past, present = graph.inputs[past_name], graph.outputs[present_name]
        op, is_alone = present.op, past.only_user is present
        # An Update overwrites entries, which nothing else may then want as they were.
        if not (isinstance(op, p.Concat) or (isinstance(op, p.Update) and is_alone)):
            continue
        if present.inputs[0] is not past or past in present.inputs[1:] or names[present] > 1:
            continue
        ports = (
            Port(Buffer(role, name, x.dtype, dims.product(_room(x.shape, op.axis))), x.shape)
            for role, name, x in (
                (Role.INPUT, past_name, past),
                (Role.OUTPUT, present_name, present),
            )
        )
        caches.append(Cache(next(ports), next(ports), op.axis))
    return caches


def in_cache_layout(cache: Cache, port: Port) -> Lazy:
    return stored_in(port.buffer, port.shape, strides_of(_room(port.shape, cache.axis)))


def cache_updates(cache: Cache, value: Value, operands: Sequence[Lazy]) -> Iterator[Store]:
    """The stores that make `value`, which is the cache's output, in order."""
    axis, (past, *others) = cache.axis, operands
    present = in_cache_layout(cache, cache.present)
    strides = strides_of(_room(present.shape, axis))

    def store(values: Lazy, rows: Dim) -> Store:
        offset = offset_of(p.replaced(position_in(values.shape), axis, rows), strides)
        named = replace(values, nodes=(*values.nodes, *value.nodes))
        return Store(cache.present.buffer, Lazy(values.shape, scalar.index(offset), I64), named)

    def copy(kept: Lazy) -> Store:
        count = kept.shape[axis] * dims.is_equal(CAPACITY.dim, 0)
        values = kept.view(p.replaced(present.shape, axis, count), lambda at: at)
        return store(values, position_in(values.shape)[axis])

    if isinstance(op := value.op, p.Update):
        values, starts = others
        yield copy(before_update(op, past, starts, present.shape))
        at = position_in(values.shape)
        is_written, first = first_updated(op, values.shape[axis], starts[at[:1]])
        row = (first + at[axis]) % op.length if op.wraps else first + at[axis]
        # A store has no mask, so a sample that gets no values has its own written back.
        old = scalar.masked(present[p.replaced(at, axis, row)], ~is_written)
        yield store(replace(values, value=scalar.select(is_written, values.value, old)), row)
        return
    yield copy(past)
    start = past.shape[axis]
    for piece in others:
        yield store(piece, start + position_in(piece.shape)[axis])
        start += piece.shape[axis]


def _room(shape: Shape, axis: int) -> Shape:
    return p.replaced(shape, axis, dims.maximum(shape[axis], CAPACITY.dim))
