"""Resize and Upsample, as gathers along one axis after another."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tempra.errors import ModelError
from tempra.graph import dims
from tempra.graph import primitives as p
from tempra.graph.dims import Dim
from tempra.graph.dtypes import F32, I64, computed_as, is_float
from tempra.graph.value import Value
from tempra.importer.registry import Dims, Floats, Ints, importer, one_of


@dataclass(frozen=True)
class _Stretch:
    """One axis in float32: each output's index, the two lengths, and the scale between them."""

    index: Value
    old: Value
    new: Value
    scale: Value


def _half_pixel(s: _Stretch) -> Value:
    return (s.index + 0.5) / s.scale - 0.5


_COORDINATES: dict[str, Callable[[_Stretch], Value]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda s: _half_pixel(s) + (s.old - s.new / s.scale) * 0.5,
    "pytorch_half_pixel": lambda s: (s.new > 1).select(_half_pixel(s), 0),
    "align_corners": lambda s: s.index * (s.old - 1) / (s.new - 1).map("max", 1),
    "asymmetric": lambda s: s.index / s.scale,
    "tf_half_pixel_for_nn": lambda s: (s.index + 0.5) / s.scale,
}
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: (x - 0.5).map("ceil"),
    "round_prefer_ceil": lambda x: (x + 0.5).map("floor"),
    "floor": lambda x: x.map("floor"),
    "ceil": lambda x: x.map("ceil"),
}


@importer("Upsample")
def upsample(x: Value, scales: Floats, *, mode: str = "nearest") -> Value:
    return resize(
        x,
        None,
        scales,
        mode=mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


@importer("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,  # bears only on tf_crop_and_resize, as extrapolation_value does
    scales: Floats = (),
    sizes: Dims = (),
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    coordinate = one_of(
        "coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES
    )
    rounding = one_of("nearest_mode", nearest_mode, _ROUNDINGS)
    kernels = {
        "nearest": None,
        "linear": _linear,
        "cubic": functools.partial(_cubic, cubic_coeff_a),
    }
    kernel = one_of("mode", mode, kernels)
    one_of("antialias", antialias, {0: None})
    one_of("keep_aspect_ratio_policy", keep_aspect_ratio_policy, {"stretch": None})
    chosen = [x.axis(axis) for axis in axes] or list(range(x.rank))
    if sorted([len(scales), len(sizes)]) != [0, len(chosen)] or not all(
        0 < s < 2**31 for s in scales
    ):
        raise ModelError(
            f"it needs either sizes or positive scales, for each of {len(chosen)} axes"
        )
    if kernel and not is_float(x.dtype):
        raise ModelError(f"mode = {mode!r} is not supported for {x.dtype}")
    dtype, one = x.dtype, x.graph.constant(1, F32)
    for place, axis in enumerate(chosen):
        old = x.shape[axis]
        new = sizes[place] if sizes else _scaled(old, scales[place])
        x.graph.require(dims.is_at_most(0, new), "{} has a negative size", sizes)
        if new == old and (sizes or scales[place] == 1):
            continue
        scale = one.like(new) / old if sizes else one.like(scales[place])
        source = coordinate(
            _Stretch(x.graph.iota(new).cast(F32), one.like(old), one.like(new), scale)
        )
        if kernel is None:
            x = _pick(x, axis, rounding(source))
        else:
            x = _blend(x.cast(computed_as(dtype)), axis, source, kernel, bool(exclude_outside))
    return x.cast(dtype)


def _scaled(size: Dim, scale: float) -> Dim:
    """floor(size * scale), for the plain fraction that was rounded to this float32, if any was."""
    plain = Fraction(scale).limit_denominator(4096)
    ratio = plain if np.float32(float(plain)) == np.float32(scale) else Fraction(scale)
    return size * ratio.numerator // ratio.denominator


def _pick(x: Value, axis: int, source: Value) -> Value:
    return x.apply(p.Gather(axis), source.cast(I64).clip(0, x.shape[axis] - 1))


def _blend(
    x: Value, axis: int, source: Value, kernel: Callable[[Value], dict[int, Value]], excludes: bool
) -> Value:
    left = source.map("floor")
    weights = kernel(source - left)
    if excludes:
        inside = {step: ~(left + step < 0) & (left + step < x.shape[axis]) for step in weights}
        weights = {step: inside[step].select(weight, 0) for step, weight in weights.items()}
        total = functools.reduce(operator.add, weights.values())
        weights = {step: weight / total for step, weight in weights.items()}
    terms = (
        _pick(x, axis, left + step) * weight.cast(x.dtype).along(axis, x.rank)
        for step, weight in weights.items()
    )
    return functools.reduce(operator.add, terms)


def _linear(fraction: Value) -> dict[int, Value]:
    """The weight of each neighbour, by its distance from the one on the left."""
    return {0: 1 - fraction, 1: fraction}


def _cubic(a: float, fraction: Value) -> dict[int, Value]:
    def near(d: Value) -> Value:
        return (d * (a + 2) - (a + 3)) * d * d + 1

    def far(d: Value) -> Value:
        return ((d * a - 5 * a) * d + 8 * a) * d - 4 * a

    return {-1: far(fraction + 1), 0: near(fraction), 1: near(1 - fraction), 2: far(2 - fraction)}
