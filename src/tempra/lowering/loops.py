"""The order of a loop kernel's loops, and as few of them as its indices allow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tempra.lowering.formulas.lazy import Lazy, divisions, typical_stride
from tempra.lowering.kernels import Store
from tempra.symbolic import scalar
from tempra.symbolic.dims import Shape


@dataclass(frozen=True)
class LoopNest:
    """Stores whose axes are loops, from the outermost in. None has an extent of 1.

    Every reduction depends on the first `outer` axes alone, so it is computed once for all
    positions along the rest. With no reductions, all axes are outer. Within each of the two
    groups, the axes follow the first store's layout.
    """

    stores: tuple[Store, ...]
    outer: int

    @property
    def store(self) -> Store:
        return self.stores[0]

    def viewed(self, view: Callable[[Lazy], Lazy], outer: int) -> LoopNest:
        return LoopNest(tuple(store.viewed(view) for store in self.stores), outer)


def loop_nest(*stores: Store) -> LoopNest:
    shape = [size for size in stores[0].shape if size != 1]
    nest = LoopNest(stores, 0).viewed(lambda lazy: lazy.reshaped(*shape), 0)
    axes, offset = nest.store.values.axes, nest.store.offset
    spans = [scalar.free_axes(x) for store in nest.stores for x in store.values.reductions]
    is_outer = [not spans or any(axis in span for span in spans) for axis in axes]

    # An axis that picks its place from data, as a cache's samples do, is no good in vectors.
    picks = {axis for x in scalar.index(offset).operands for axis in scalar.free_axes(x)}

    def depth(axis: int) -> tuple[bool, bool, int]:
        return not is_outer[axis], axes[axis] not in picks, -typical_stride(offset, axes[axis])

    order = sorted(range(len(shape)), key=depth)
    nest = nest.viewed(lambda lazy: lazy.transposed(*order), sum(is_outer))
    for axis in reversed(range(1, len(order))):
        if axis != nest.outer:
            nest = _merged(nest, axis)
    return nest


def _merged(nest: LoopNest, axis: int) -> LoopNest:
    """Join an axis to the one before it, unless indices would need more divisions."""
    old = nest.store.shape
    shape: Shape = (*old[: axis - 1], old[axis - 1] * old[axis], *old[axis + 1 :])
    merged = nest.viewed(lambda lazy: lazy.reshaped(*shape), nest.outer - (axis < nest.outer))
    return nest if _divisions(merged) > _divisions(nest) else merged


def _divisions(nest: LoopNest) -> int:
    parts = (part for x in nest.stores for part in (*x.offsets.parts, *x.values.parts))
    return sum(len(divisions(part.dim)) for part in parts if isinstance(part, scalar.Index))
