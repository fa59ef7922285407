"""A concatenation as one store for each piece, so that producers can write their slices directly.

The scheduling pass `write_in_place` then drops the stores that merely copy a kernel's result.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.lowering.formulas.bodies import concatenated
from tempra.lowering.formulas.lazy import Lazy, natural_order, stored_in, strides_of
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import LoopKernel, Store
from tempra.lowering.relocation import relocation_for
from tempra.symbolic import dims
from tempra.symbolic.buffer import Role

MOST_COPIES = 2  # Each piece that is not written in place costs a launch.
MOST_FUSED_PIECES = 16  # The work of compiling one formula grows with the square of its pieces.


def concat_in_place(value: Value, pieces: Sequence[Lazy], builder: KernelBuilder) -> Lazy | None:
    """Add the stores and give a view of their buffer, unless one fused formula would be better."""
    assert isinstance(value.op, p.Concat)
    axis, dtype = value.op.axis, max((x.dtype for x in pieces), key=lambda dtype: dtype.itemsize)
    stored = [x for x in pieces if x.access and x.access.buffer.role is Role.ACTIVATION]
    model = next((x for x in stored if x.shape[axis] != 1 and _is_evenly_strided(x)), None)
    if model is None or value.is_output:
        return None
    buffer, strides = (
        builder.buffer(dtype, value.size),
        strides_of(value.shape, natural_order(model)),
    )
    stores: list[Store] = []
    start: dims.Dim = 0
    for piece in pieces:
        named = replace(piece, nodes=(*piece.nodes, *value.nodes))
        stores.append(Store.strided(buffer, strides, named, start * strides[axis]))
        start += piece.shape[axis]
    by_source: dict[object, list[Store]] = {}
    for store in stores:
        by_source.setdefault(store.values.access and store.values.access.buffer, []).append(store)
    copies = sum(len(group) for group in by_source.values() if not relocation_for(group[0], group))
    if copies and (copies > min(MOST_COPIES, len(pieces) - 1) or not _must_be_in_memory(value)):
        return None
    for store in stores:
        builder.add(LoopKernel(store))
    nodes = dict.fromkeys([*(node for x in stored for node in x.nodes), *value.nodes])
    return replace(stored_in(buffer, value.shape, strides), nodes=tuple(nodes))


def _is_evenly_strided(view: Lazy) -> bool:
    return all(view.stride(n) not in (None, 0) for n, size in enumerate(view.shape) if size != 1)


def concat_in_groups(value: Value, pieces: Sequence[Lazy], builder: KernelBuilder) -> Lazy:
    """A concatenation of many pieces, with one store for each group of them."""
    assert isinstance(value.op, p.Concat)
    axis, dtype = value.op.axis, max((x.dtype for x in pieces), key=lambda dtype: dtype.itemsize)
    buffer = builder.buffer(dtype, value.size, constant=value.is_constant)
    strides = strides_of(value.shape)
    start: dims.Dim = 0
    for first in range(0, len(pieces), MOST_FUSED_PIECES):
        group = pieces[first : first + MOST_FUSED_PIECES]
        size = dims.short_size(dims.total(piece.shape[axis] for piece in group))
        joined = concatenated(axis, group, p.replaced(value.shape, axis, size))
        nodes = dict.fromkeys([*(node for piece in group for node in piece.nodes), *value.nodes])
        named = replace(joined, nodes=tuple(nodes))
        builder.add(LoopKernel(Store.strided(buffer, strides, named, start * strides[axis])))
        start = dims.sealed(start + size)
    return stored_in(buffer, value.shape, strides)


def _must_be_in_memory(value: Value) -> bool:
    """Whether a user reads each element several times, and so would store the formula anyway."""
    return any(
        isinstance(user.op, (*p.PRODUCTS, p.Pool, p.Normalize))
        or (isinstance(user.op, p.Reshape) and _must_be_in_memory(user))
        for user in value.users
    )
