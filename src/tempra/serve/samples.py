"""Joining requests along a dimension whose samples are independent, and parting the results."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tempra.api import Binding, Engine
from tempra.errors import InputError, choose_from

Tensors = Mapping[str, np.ndarray]

UNBOUNDED_BATCH = 64  # the largest batch where neither a profile nor the user sets one


@dataclass(frozen=True)
class Fit:
    """What decides whether a request may join others."""

    key: Hashable  # equal for requests that agree in all but their samples
    samples: int
    spans: tuple[range, ...]  # the sizes of batch that run at its other dimensions

    @property
    def largest(self) -> int:
        return max(span[-1] for span in self.spans)

    def allows(self, samples: int) -> bool:
        return any(samples in span for span in self.spans)


class Samples:
    def __init__(self, engine: Engine, dimension: str, max_batch: int | None) -> None:
        self.dimension, self._max_batch = dimension, max_batch
        self._inputs, self._profiles = tuple(engine.inputs), engine.profiles
        self.input_axes = _axes(engine.inputs, dimension)
        self.output_axes = _axes(engine.outputs, dimension)

    def fit(self, feeds: Tensors) -> Fit | None:
        """None for a request that must run alone, as one that the engine will refuse must."""
        sizes: dict[str, int] = {}
        for binding in self._inputs:
            shape = feeds[binding.name].shape
            if len(shape) != len(binding.shape):
                return None
            for dim, size in zip(binding.shape, shape, strict=True):
                if size != (sizes.setdefault(dim, size) if isinstance(dim, str) else dim):
                    return None
        samples = sizes.pop(self.dimension)
        spans = tuple(filter(None, (self._span(profile, sizes) for profile in self._profiles)))
        shared = (feeds[x.name].tobytes() for x in self._inputs if x.name not in self.input_axes)
        return Fit((*sizes.values(), *shared), samples, spans) if spans and samples else None

    def join(self, requests: Sequence[Tensors]) -> Tensors:
        return dict(requests[0]) | {
            name: np.concatenate([feeds[name] for feeds in requests], axis)
            for name, axis in self.input_axes.items()
        }

    def part(self, outputs: Tensors, counts: Sequence[int]) -> list[Tensors]:
        cuts = list(itertools.accumulate(counts[:-1]))
        pieces = [np.split(outputs[name], cuts, axis) for name, axis in self.output_axes.items()]
        return [dict(zip(self.output_axes, own, strict=True)) for own in zip(*pieces, strict=True)]

    def _span(
        self, profile: Mapping[str, tuple[int, int, int | None]], others: Mapping[str, int]
    ) -> range:
        for name, size in others.items():
            low, _, high = profile[name]
            if size < low or (high is not None and size > high):
                return range(0)
        low, _, high = profile[self.dimension]
        limits = [limit for limit in (high, self._max_batch) if limit is not None]
        return range(max(low, 1), min(limits, default=max(UNBOUNDED_BATCH, low)) + 1)


def find_samples(
    engine: Engine, declared: str | None, max_batch: int | None
) -> tuple[Samples | None, str]:
    """How the engine's requests may be joined, if they may, and the reason in words."""
    free = list(engine.profiles[0])
    candidates = [name for name in free if _can_be_parted(engine, name)]
    if declared is not None:
        if declared not in free:
            raise InputError(
                f"the engine has no free dimension {declared!r}", hint=choose_from(declared, free)
            )
        if declared not in candidates:
            raise InputError(
                f"results cannot be parted along {declared!r}: "
                "it must be one axis of every output, and of some inputs"
            )
    if max_batch == 1:
        return None, "runs each request alone, as asked"
    if declared is not None:
        return Samples(engine, declared, max_batch), f"joins along {declared!r}, as declared"
    if not candidates:
        return None, "runs each request alone: no free dimension is one axis of every output"

    from tempra.tools.independence import mixing_nodes

    mixers = mixing_nodes(engine)
    for name in candidates:
        if mixers[name] is None:
            return Samples(engine, name, max_batch), f"joins along {name!r}, proved independent"
    first = candidates[0]
    return None, f"runs each request alone: {mixers[first]} may mix the samples along {first!r}"


def _can_be_parted(engine: Engine, dimension: str) -> bool:
    """Some input must have it as an axis: an input's values may decide a size too."""
    most_axes = max((x.shape.count(dimension) for x in engine.inputs), default=0)
    return most_axes == 1 and all(x.shape.count(dimension) == 1 for x in engine.outputs)


def _axes(bindings: Sequence[Binding], dimension: str) -> dict[str, int]:
    return {x.name: x.shape.index(dimension) for x in bindings if dimension in x.shape}
