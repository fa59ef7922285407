"""The build settings, which an engine keeps so that it can be rebuilt."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from tempra.graph.ranges import Range, Scaling
from tempra.plan.program import Profile


@dataclass(frozen=True)
class Layer:
    """A node's precision, and why, where that is not simply the one that was asked for.

    A build with `max_error` also finds the `error` of the outputs when this layer alone is in the
    reduced precision, and its `gain`: its share of the model's multiplications.
    """

    precision: str
    reason: str = ""
    error: float | None = None
    gain: float | None = None


@dataclass(frozen=True)
class Settings:
    precision: str
    profiles: tuple[Profile, ...]  # each gives every free dimension of the model its range
    optimization_level: int
    skipped_rewrites: tuple[str, ...] = ()
    layers: Mapping[str, Layer] = field(default_factory=dict)  # by node
    ranges: Mapping[str, Range] = field(default_factory=dict)  # by tensor
    scalings: Mapping[str, Scaling] = field(default_factory=dict)  # by weight

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(given: Mapping[str, Any]) -> Settings:
        return Settings(
            given["precision"],
            tuple({name: tuple(span) for name, span in p.items()} for p in given["profiles"]),
            given["optimization_level"],
            tuple(given.get("skipped_rewrites", ())),
            {node: Layer(**layer) for node, layer in given.get("layers", {}).items()},
            {
                name: Range(peak, low, high, tuple(map(tuple, outliers)))
                for name, (peak, low, high, outliers) in given.get("ranges", {}).items()
            },
            {name: Scaling(*scaling) for name, scaling in given.get("scalings", {}).items()},
        )
