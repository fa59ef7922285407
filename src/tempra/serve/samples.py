"""Joining requests along a dimension whose samples are independent, and parting the results."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tempra.api import Binding, Engine
from tempra.errors import InputError, choose_from

Tensors = Mapping[str, np.ndarray]

UNBOUNDED_BATCH = 64  # The largest batch, where neither a profile nor the user sets one.
_REMEMBERED_SHAPES = 1024


@dataclass(frozen=True)
class Fit:
    """What decides whether a request may join others."""

    key: Hashable  # Equal for requests that agree in all but their samples.
    samples: int
    spans: tuple[range, ...]  # The batch sizes that the profiles allow at its other dimensions.

    @functools.cached_property
    def largest(self) -> int:
        return max(span[-1] for span in self.spans)

    def allows(self, samples: int) -> bool:
        return samples in self.spans[0] or any(samples in span for span in self.spans)


class Samples:
    def __init__(self, engine: Engine, dimensions: Sequence[str], max_batch: int | None) -> None:
        """The dimensions all count the same samples."""
        self._dimensions, self._max_batch = dimensions, max_batch
        self._inputs, self._profiles = tuple(engine.inputs), engine.profiles
        self.input_axes = _axes(engine.inputs, dimensions)
        self.output_axes = _axes(engine.outputs, dimensions)
        self._shared = [x.name for x in self._inputs if x.name not in self.input_axes]
        self._fit_of_shapes = functools.lru_cache(_REMEMBERED_SHAPES)(self._fit_at)

    def fit(self, feeds: Tensors) -> Fit | None:
        """None for a request that must run alone, as one that the engine will refuse must."""
        fit = self._fit_of_shapes(tuple([feeds[x.name].shape for x in self._inputs]))
        if fit is None or not self._shared:
            return fit
        return replace(fit, key=(fit.key, *(feeds[name].tobytes() for name in self._shared)))

    def _fit_at(self, shapes: tuple[tuple[int, ...], ...]) -> Fit | None:
        sizes: dict[str, int] = {}
        for binding, shape in zip(self._inputs, shapes, strict=True):
            if len(shape) != len(binding.shape):
                return None
            for dim, size in zip(binding.shape, shape, strict=True):
                if size != (sizes.setdefault(dim, size) if isinstance(dim, str) else dim):
                    return None
        samples, *unequal = {sizes.pop(name) for name in self._dimensions}
        if unequal:
            return None
        spans = tuple(filter(None, (self._span(profile, sizes) for profile in self._profiles)))
        return Fit(tuple(sizes.values()), samples, spans) if spans and samples else None

    def join(self, requests: Sequence[Tensors]) -> Tensors:
        return dict(requests[0]) | {
            name: np.concatenate([feeds[name] for feeds in requests], axis)
            for name, axis in self.input_axes.items()
        }

    def part(
        self, outputs: Tensors, requests: Sequence[tuple[int, Sequence[str]]]
    ) -> list[Tensors]:
        """For each request's count of samples and the outputs that it names, its own results.

        They are copies, so that one slow client does not keep the whole batch in memory.
        """
        before = {name: (slice(None),) * self.output_axes[name] for name in outputs}
        results: list[Tensors] = []
        start = 0
        for count, names in requests:
            own = slice(start, start := start + count)
            results.append({name: outputs[name][*before[name], own].copy() for name in names})
        return results

    def _span(
        self, profile: Mapping[str, tuple[int, int, int | None]], others: Mapping[str, int]
    ) -> range:
        for name, size in others.items():
            low, _, high = profile[name]
            if size < low or (high is not None and size > high):
                return range(0)
        lows, _, highs = zip(*(profile[name] for name in self._dimensions), strict=True)
        low, limits = max(lows), [x for x in (*highs, self._max_batch) if x is not None]
        return range(max(low, 1), min(limits, default=max(UNBOUNDED_BATCH, low)) + 1)


def find_samples(
    engine: Engine, declared: str | None, max_batch: int | None
) -> tuple[Samples | None, str]:
    """How the engine's requests may be joined, if they may, and the reason in words."""
    free = list(engine.profiles[0])
    candidates = {name: group for name in free if (group := _parted_along(engine, name))}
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
        return Samples(
            engine, candidates[declared], max_batch
        ), f"joins along {declared!r}, as declared"
    if not candidates:
        return None, "runs each request alone: no free dimension is one axis of every output"

    from tempra.tools.independence import mixing_nodes

    mixers = mixing_nodes(engine)
    obstacles = {
        name: next(filter(None, map(mixers.get, group)), None) for name, group in candidates.items()
    }
    for name, group in candidates.items():
        if obstacles[name] is None:
            return Samples(engine, group, max_batch), f"joins along {name!r}, proved independent"
    first, obstacle = next(iter(obstacles.items()))
    return None, f"runs each request alone: {obstacle} may mix the samples along {first!r}"


def _parted_along(engine: Engine, name: str) -> list[str] | None:
    """The dimension if results can be parted along it, or else it with its namesakes, or None.

    The towers of a model each have their own `batch`, `batch@2` and so on, if nothing ties them.
    """
    namesakes = [x for x in engine.profiles[0] if x.startswith(f"{name}@")]
    return next((x for x in ([name], [name, *namesakes]) if _can_be_parted(engine, x)), None)


def _can_be_parted(engine: Engine, dimensions: Sequence[str]) -> bool:
    """Each must be an axis of some input, since an input's values may decide a size too."""

    def count(binding: Binding) -> int:
        return sum(size in dimensions for size in binding.shape)

    return (
        all(any(name in x.shape for x in engine.inputs) for name in dimensions)
        and all(count(x) <= 1 for x in engine.inputs)
        and all(count(x) == 1 for x in engine.outputs)
    )


def _axes(bindings: Sequence[Binding], dimensions: Sequence[str]) -> dict[str, int]:
    return {x.name: n for x in bindings for n, size in enumerate(x.shape) if size in dimensions}
