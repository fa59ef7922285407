"""The weights with which neighbouring elements are blended, by their distance from a point."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tempra.graph.value import Value


@dataclass(frozen=True)
class InterpolationFilter:
    radius: int  # From this distance on, the weight is 0.
    weight: Callable[[Value], Value]

    @property
    def steps(self) -> range:
        """The neighbours that count, from the one at or before the point."""
        return range(1 - self.radius, 1 + self.radius)


LINEAR = InterpolationFilter(1, lambda distance: (1 - distance).map("max", 0))


def cubic(a: float) -> InterpolationFilter:
    def weight(d: Value) -> Value:
        near = (d * (a + 2) - (a + 3)) * d * d + 1
        far = ((d * a - 5 * a) * d + 8 * a) * d - 4 * a
        return (d <= 1).select(near, (d < 2).select(far, 0))

    return InterpolationFilter(2, weight)
