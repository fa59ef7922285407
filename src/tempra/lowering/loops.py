"""The order of a loop kernel's loops, and as few of them as its indices allow."""

from __future__ import annotations

from dataclasses import dataclass

from tempra.lowering.kernels import Store
from tempra.lowering.lazy import Lazy, position_in, typical_stride
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim, Shape


@dataclass(frozen=True)
class LoopNest:
    """A store whose axes are loops, from the outermost in. None has an extent of 1.

    Every reduction depends on the first `outer` axes alone, so it is computed once for all
    positions along the rest. With no reductions, all axes are outer. Within each of the two
    groups, the axes follow the result's layout.
    """

    store: Store
    outer: int


def loop_nest(store: Store) -> LoopNest:
    store = store.viewed(lambda lazy: lazy.reshaped(*(size for size in lazy.shape if size != 1)))
    values = store.values
    spans = [scalar.free_axes(reduction) for reduction in values.reductions]
    is_outer = [not spans or any(axis in span for span in spans) for axis in values.axes]

    offset, _ = store.at(position_in(store.shape))

    def depth(axis: int) -> tuple[bool, int]:
        return not is_outer[axis], -typical_stride(offset, values.axes[axis])

    order = sorted(range(len(store.shape)), key=depth)
    nest = LoopNest(store.viewed(lambda lazy: lazy.transposed(*order)), sum(is_outer))
    for axis in reversed(range(1, len(order))):
        if axis != nest.outer:
            nest = _merged(nest, axis)
    return nest


def _merged(nest: LoopNest, axis: int) -> LoopNest:
    """Join an axis to the one before it, unless indices would need more divisions."""
    old = nest.store.shape
    shape: Shape = (*old[: axis - 1], old[axis - 1] * old[axis], *old[axis + 1 :])
    store = nest.store.viewed(lambda lazy: lazy.reshaped(*shape))
    if _divisions(store) > _divisions(nest.store):
        return nest
    return LoopNest(store, nest.outer - (axis < nest.outer))


def _divisions(store: Store) -> int:
    def count(dim: Dim) -> int:
        calls = [atom for atom in dims.atoms(dim) if isinstance(atom, dims.Call)]
        return sum(1 + count(call.left) + count(call.right) for call in calls)

    def indices(lazy: Lazy) -> list[Dim]:
        return [part.dim for part in lazy.parts if isinstance(part, scalar.Index)]

    return sum(map(count, [*indices(store.offsets), *indices(store.values)]))
