"""Shapes that depend on axes which may be known only at run time.

Ranks are known, so each size is chosen among a few by conditions, which are dimensions that are 0
or 1. For constant axes the conditions are numbers, and the choices fold away.
"""

from __future__ import annotations

from collections.abc import Iterable

from tempra.graph.graph import Graph
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.types import normalized_axis


def places(graph: Graph, axes: Shape, rank: int) -> list[Shape]:
    """For each axis of a tensor, the condition that each of `axes` means it."""
    for axis in axes:
        if isinstance(axis, int):
            normalized_axis(axis, rank)
        exists = dims.is_at_most(-rank, axis) * dims.is_at_most(axis, rank - 1)
        graph.require(exists, f"axes {{}} are out of range for a tensor of rank {rank}", axes)
    found = [tuple(dims.is_equal(axis % rank, n) for axis in axes) for n in range(rank)]
    for conditions in found:
        graph.require(dims.is_at_most(dims.total(conditions), 1), "an axis is repeated in {}", axes)
    return found


def marks(graph: Graph, axes: Shape, rank: int) -> Shape:
    """For each axis of a tensor, the condition that it is among `axes`."""
    # The remainder changes no value. It hides the sum from proofs, which would take very long.
    return tuple(dims.total(here) % 2 for here in places(graph, axes, rank))


def chosen(conditions: Iterable[Dim], options: Iterable[Dim], otherwise: Dim) -> Dim:
    """The option whose condition holds. At most one does."""
    pairs = zip(conditions, options, strict=True)
    return otherwise + dims.total(holds * (option - otherwise) for holds, option in pairs)


def chosen_size(conditions: Iterable[Dim], sizes: Iterable[Dim], otherwise: Dim) -> Dim:
    conditions = list(conditions)
    size = chosen(conditions, sizes, otherwise)
    return size if are_numbers(conditions) else dims.sealed(size)


def squeezed(shape: Shape, dropped: Shape, count: int) -> Shape:
    """A shape less the `count` axes that are marked."""

    def lands(axis: int, place: int) -> Dim:
        if not place <= axis <= place + count:
            return 0
        return (1 - dropped[axis]) * dims.is_equal(dims.total(dropped[:axis]), axis - place)

    return tuple(
        chosen_size((lands(axis, place) for axis in range(len(shape))), shape, 0)
        for place in range(len(shape) - count)
    )


def are_numbers(sizes: Iterable[Dim]) -> bool:
    return all(isinstance(size, int) for size in sizes)
