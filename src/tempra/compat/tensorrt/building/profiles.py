"""Optimization profiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tempra.compat.tensorrt.foundation.formats import in_memory_order
from tempra.compat.tensorrt.foundation.values import Dims
from tempra.compat.tensorrt.network.definition import INetworkDefinition
from tempra.errors import InputError
from tempra.tools.facades.sizes import element_name

Sizes = Sequence[int]


class IOptimizationProfile:
    def __init__(self) -> None:
        self._shapes: dict[str, list[Dims]] = {}
        self._values: dict[str, list[Dims]] = {}
        self.extra_memory_target = 1.0

    def set_shape(self, input: str, min: Sizes, opt: Sizes, max: Sizes) -> None:
        shapes = _ordered(input, min, opt, max)
        if any(size < 0 for size in shapes[0]):
            raise RuntimeError(f"input {input!r} cannot have the shape {shapes[0]}")
        self._shapes[input] = shapes

    def set_shape_input(self, input: str, min: Sizes, opt: Sizes, max: Sizes) -> None:
        self._values[input] = _ordered(input, min, opt, max)

    def get_shape(self, input: str) -> list[Dims]:
        return [*map(Dims, self._shapes.get(input, ()))]

    def get_shape_input(self, input: str) -> list[list[int]]:
        return [*map(list, self._values.get(input, ()))]

    def _for(self, network: INetworkDefinition) -> dict[str, Any]:
        """The profile as `tempra.build` takes it."""
        given, names = self._shapes | self._values, [x.name for x in network._inputs]
        for name in given.keys() - names:
            network._ignore(f"the profile's entry for {name!r}", f"the inputs are {names}")
        if self.extra_memory_target != 1:
            network._ignore("extra_memory_target", "all profiles share their weights")
        for x in network._inputs:
            if -1 in x.shape and x.name not in self._shapes:
                raise InputError(
                    f"input {x.name!r} has the shape {x.shape}, and no range of shapes",
                    hint="call set_shape on each profile, and config.add_optimization_profile",
                )
        shapes = {
            x.name: [tuple(in_memory_order(x._format, sizes)) for sizes in self._shapes[x.name]]
            for x in network._inputs
            if x.name in self._shapes
        }
        # Values go element by element, since three lists of them could be taken for three shapes.
        values = {
            element_name(name, number): span
            for name in names
            for number, span in enumerate(zip(*self._values.get(name, ()), strict=True))
        }
        return shapes | values


def _ordered(name: str, *given: Sizes) -> list[Dims]:
    low, usual, high = three = [*map(Dims, given)]
    has_one_rank = len(low) == len(usual) == len(high)
    if not has_one_rank or not all(a <= b <= c for a, b, c in zip(*three, strict=True)):
        raise RuntimeError(f"input {name!r} needs min <= opt <= max, of one length, not {three}")
    return three
