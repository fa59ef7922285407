"""Optimization profiles: from what the user wrote to a range for every free dimension."""

from __future__ import annotations

import logging
import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tempra.errors import InputError, choose_from, located
from tempra.graph.reading import element_name
from tempra.importer.model import Declared
from tempra.program.records import Profile, Range
from tempra.symbolic.dims import Dim, Symbol
from tempra.symbolic.types import declared_name

log = logging.getLogger("tempra")

# The optimum assumed for a dimension that no profile mentions.
_BATCH, _IMAGE_SIDE, _LENGTH, _PAST_LENGTH = 1, 224, 128, 512
_SAMPLES, _MOST_CHANNELS = 48_000, 2  # of a sound


def complete_profiles(
    given: Sequence[Mapping[str, Any]] | None, inputs: Mapping[str, Declared]
) -> tuple[Profile, ...]:
    given = [] if given is None else given
    if not isinstance(given, Sequence) or not all(isinstance(p, Mapping) for p in given):
        raise InputError(
            "profiles must be a list of mappings", hint='such as [{"batch": (1, 8, 64)}]'
        )
    profiles: list[dict[str, Range]] = []
    optima = _assumed_optima(inputs)
    for number, profile in enumerate(given or [{}]):
        with located(f"profile {number}"):
            ranges = _ranges(profile, inputs)
        assumed = {name: size for name, size in optima.items() if name not in ranges}
        if assumed:
            listed = ", ".join(f"{name} = {size}" for name, size in assumed.items())
            log.info(
                "profile %d takes any size of %s, and is tuned for %s", number, [*assumed], listed
            )
        profiles.append({name: (0, size, None) for name, size in optima.items()} | ranges)
    anything = {name: (-(2**63), span[1], None) for p in profiles for name, span in p.items()}
    return tuple(anything | profile for profile in profiles)


def dimensions(profiles: Sequence[Profile]) -> dict[str, Dim]:
    """Each free dimension as a symbol that spans the profiles, or as the one size they allow."""
    found: dict[str, Dim] = {}
    for name, (_, typical, _) in profiles[0].items():
        lows, _, highs = zip(*(profile[name] for profile in profiles), strict=True)
        low, high = min(lows), math.inf if None in highs else max(highs)
        found[name] = low if low == high else Symbol(name, low, high, typical).dim
    return found


def _assumed_optima(inputs: Mapping[str, Declared]) -> dict[str, int]:
    optima: dict[str, int] = {}
    is_decoder = any(name.startswith("past") for name in inputs)
    # A decoder's mask comes last, so that it decides only the sizes that it alone has.
    for name in sorted(inputs, key=lambda name: is_decoder and "mask" in name):
        shape = inputs[name].shape
        for axis, dim in enumerate(shape):
            if axis == _axis_of_samples(inputs[name]):
                size = _SAMPLES
            elif axis == 0:
                size = _BATCH
            elif name.startswith("past"):
                size = _PAST_LENGTH
            elif is_decoder and "mask" in name and axis == len(shape) - 1:
                size = _PAST_LENGTH + _LENGTH
            else:
                size = _IMAGE_SIDE if len(shape) == 4 else _LENGTH
            if isinstance(dim, str):
                optima.setdefault(dim, size)
    order = (dim for declared in inputs.values() for dim in declared.shape if isinstance(dim, str))
    return {dim: optima[dim] for dim in order}


def _axis_of_samples(declared: Declared) -> int | None:
    """In a waveform, the one axis besides the batch that is not a few channels."""
    shape = declared.shape
    long = [
        axis
        for axis, dim in enumerate(shape)
        if (axis or len(shape) == 1) and (isinstance(dim, str) or dim > _MOST_CHANNELS)
    ]
    return long[0] if declared.may_be_sound and len(long) == 1 and len(shape) <= 3 else None


def _ranges(profile: Mapping[str, Any], inputs: Mapping[str, Declared]) -> dict[str, Range]:
    free = _assumed_optima(inputs)
    ranges: dict[str, Range] = {}
    for key, entry in profile.items():
        is_element = _is_element(key, inputs)
        if key not in free and key not in inputs and not is_element:
            raise InputError(
                f"the model has no free dimension or input {key!r}",
                hint=choose_from(key, [*free, *inputs]),
            )
        is_one = key in free or is_element
        for name, span in [(key, entry)] if is_one else _along_axes(key, entry, inputs[key]):
            checked = _range(name, span, 0 if name in free else -math.inf)
            if ranges.setdefault(name, checked) != checked:
                raise InputError(f"{name} is given both as {ranges[name]} and as {checked}")
    namesakes = {declared_name(name): span for name, span in reversed(ranges.items())}
    shared = (name for name in free if declared_name(name) in namesakes)
    return {name: namesakes[declared_name(name)] for name in shared} | ranges


def _is_element(key: object, inputs: Mapping[str, Declared]) -> bool:
    """Whether it names an element of an input of integers, as `engine.profiles` does."""
    parts = re.fullmatch(r"(.*)\((0|[1-9]\d{0,3})\)", str(key))
    if not parts or key in inputs or not (declared := inputs.get(parts[1])):
        return False
    sizes = (dim if isinstance(dim, int) else 0 for dim in declared.shape)
    return declared.dtype.kind in "iu" and int(parts[2]) < math.prod(sizes)


def _along_axes(name: str, shapes: Any, declared: Declared) -> list[tuple[str, Any]]:
    if values := _values(declared, shapes):
        return [(element_name(name, number), span) for number, span in enumerate(values)]
    try:
        low, optimum, high = shapes
        axes = list(zip(declared.shape, zip(low, optimum, high, strict=True), strict=True))
    except (TypeError, ValueError):
        raise InputError(
            f"input {name!r} needs three shapes like {list(declared.shape)}, not {shapes!r}",
            hint="give its smallest, its usual and its largest shape",
        ) from None
    for axis, (dim, span) in enumerate(axes):
        if isinstance(dim, int) and span != (dim, dim, dim):
            raise InputError(
                f"axis {axis} of input {name!r} is fixed at {dim}, and cannot be {span}"
            )
    return [(dim, span) for dim, span in axes if isinstance(dim, str)]


def _values(declared: Declared, given: Any) -> list[Any] | None:
    """The range of each element, if the profile gives an integer input's values, not its shapes."""
    fixed = [dim for dim in declared.shape if isinstance(dim, int)]
    try:
        spans = np.array(given, object).reshape(3, math.prod(fixed)).T.tolist()
    except ValueError:
        return None
    is_shape = spans == [[dim] * 3 for dim in fixed]
    is_fixed = declared.dtype.kind in "iu" and len(fixed) == len(declared.shape)
    return [*map(tuple, spans)] if is_fixed and not is_shape else None


def _range(name: str, span: Any, least: float) -> Range:
    try:
        low, optimum, high = span
        low, optimum = operator.index(low), operator.index(optimum)
        high = None if high is None else operator.index(high)
    except (TypeError, ValueError):
        raise InputError(
            f"{name} needs three whole numbers (min, opt, max), not {span!r}"
        ) from None
    if not least <= low <= optimum <= (optimum if high is None else high):
        raise InputError(f"{name} = {span!r} is out of order", hint="give 0 <= min <= opt <= max")
    return low, optimum, high
