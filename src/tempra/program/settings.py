"""The build settings, which an engine keeps so that it can be rebuilt."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from tempra.program.ranges import Packing, Range, Scaling
from tempra.program.records import Profile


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
class BuildSettings:
    precision: str
    profiles: tuple[Profile, ...]  # Each gives a range to every free dimension.
    optimization_level: int
    skipped_rewrites: tuple[str, ...] = ()
    layers: Mapping[str, Layer] = field(default_factory=dict)  # by node
    ranges: Mapping[str, Range] = field(default_factory=dict)  # by tensor
    scalings: Mapping[str, Scaling] = field(default_factory=dict)  # by weight
    calibration_method: str = ""  # Empty if the ranges came from a cache.
    calibrated_weights: Mapping[str, int] = field(default_factory=dict)  # a digest of each
    wide_results: tuple[str, ...] = ()  # nodes whose results are likely not to fit FP16
    wide_weights: tuple[str, ...] | None = None  # those too large for FP16, if the build looked
    state: Mapping[str, str] = field(default_factory=dict)  # If empty, pairs are found by name.
    packings: Mapping[str, Packing] = field(default_factory=dict)  # by weight
    exact_weights: tuple[str, ...] = ()  # those in 16 bits only because that changes no value

    @property
    def has_fp16(self) -> bool:
        """Whether the build makes anything FP16, which quantized builds do between their layers."""
        nodes = (layer.precision for layer in self.layers.values())
        return self.precision in ("fp16", "int8", "fp8", "int4") or "fp16" in nodes

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(given: Mapping[str, Any]) -> BuildSettings:
        ranges = {name: _range(*numbers) for name, numbers in given.get("ranges", {}).items()}
        scalings = {
            name: Scaling(operator.index(axis), tensor)
            for name, (axis, tensor) in given.get("scalings", {}).items()
        }
        if not {scaling.tensor for scaling in scalings.values()} <= {"", *ranges}:
            raise ValueError("a weight is smoothed for a tensor that has no range")
        return BuildSettings(
            given["precision"],
            tuple({name: tuple(span) for name, span in p.items()} for p in given["profiles"]),
            given["optimization_level"],
            tuple(given.get("skipped_rewrites", ())),
            {node: _layer(**layer) for node, layer in given.get("layers", {}).items()},
            ranges,
            scalings,
            str(given.get("calibration_method", "")),
            {name: int(x) for name, x in given.get("calibrated_weights", {}).items()},
            tuple(map(str, given.get("wide_results", ()))),
            None if (wide := given.get("wide_weights")) is None else tuple(map(str, wide)),
            state={name: str(output) for name, output in given.get("state", {}).items()},
            packings={name: _packing(*x) for name, x in given.get("packings", {}).items()},
            exact_weights=tuple(map(str, given.get("exact_weights", ()))),
        )


def _layer(precision: Any, reason: Any = "", **figures: Any) -> Layer:
    return Layer(str(precision), str(reason), **figures)


def _range(peak: Any, low: Any, high: Any, outliers: Any) -> Range:
    divisors = tuple((operator.index(channel), float(x)) for channel, x in outliers)
    return Range(float(peak), float(low), float(high), divisors)


def _packing(name: Any, shape: Any, axis: Any) -> Packing:
    if name not in ("int2", "uint2", "int4", "uint4", "float4_e2m1fn") or axis not in (None, 0, 1):
        raise ValueError(f"a weight is packed as {name!r} along axis {axis!r}")
    return Packing(name, tuple(map(operator.index, shape)), axis)
