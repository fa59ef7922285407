"""Resize and Upsample, as gathers along one axis after another."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tempra.errors import ModelError
from tempra.graph.graph import Graph
from tempra.graph.primitives import replaced
from tempra.graph.value import Value
from tempra.importer.registry import Floats, Ints, Sizes, importer, one_of
from tempra.importer.standard.axes import chosen_size
from tempra.importer.standard.image.interpolation import LINEAR, InterpolationFilter, cubic
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.dtypes import F32, F64, I64, computed_as, extremes, is_float

_MOST_SCALE = 2**31
_MOST_REPEATS = 256
_TIE = 1e-6  # A coordinate this close to halfway is a tie that float32 missed, as in ONNX Runtime.
_CHECKED_SIZES = np.arange(2**16)


@dataclass(frozen=True)
class _ResizedAxis:
    """One axis in float32: each output's index, the two lengths, and the scale between them."""

    index: Value
    old: Value
    new: Value
    scale: Value
    region: list[Value]  # The part to resize starts and ends at these fractions of the axis.


def _half_pixel(s: _ResizedAxis) -> Value:
    return (s.index + 0.5) / s.scale - 0.5


def _aligned_corners(s: _ResizedAxis) -> Value:
    return s.index * (s.old - 1) / (s.new - 1).map("max", 1)


def _cropped(s: _ResizedAxis) -> Value:
    start, end = s.region
    stepped = start * (s.old - 1) + s.index * (end - start) * (s.old - 1) / (s.new - 1)
    return (s.new > 1).select(stepped, (start + end) * 0.5 * (s.old - 1))


def _rounded_up_from(x: Value, fraction: float) -> Value:
    whole = x.map("floor")
    return (x - whole >= fraction).select(whole + 1, whole)


_COORDINATES: dict[str, Callable[[_ResizedAxis], Value]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda s: _half_pixel(s) + (s.old - s.new / s.scale) * 0.5,
    "pytorch_half_pixel": lambda s: (s.new > 1).select(_half_pixel(s), s.index * 0),
    "align_corners": _aligned_corners,
    "asymmetric": lambda s: s.index / s.scale,
    "tf_half_pixel_for_nn": lambda s: (s.index + 0.5) / s.scale,
    "tf_crop_and_resize": _cropped,
}
# Each takes a coordinate and the scale. "simple" is the rule before opset 11.
_ROUNDINGS: dict[str, Callable[[Value, Value], Value]] = {
    "round_prefer_floor": lambda x, _: _rounded_up_from(x, 0.5 + _TIE),
    "round_prefer_ceil": lambda x, _: _rounded_up_from(x, 0.5 - _TIE),
    "floor": lambda x, _: x.map("floor"),
    "ceil": lambda x, _: x.map("ceil"),
    "simple": lambda x, scale: (scale < 1).select(x.map("ceil"), x.map("floor")),
}


@importer("Upsample")
def upsample_7(x: Value, *, scales: Floats, mode: str = "nearest") -> Value:
    return upsample(x, x.graph.constant(scales, F32), mode=mode)


@importer("Upsample", since=9)
@importer("Resize", since=10)
def upsample(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    return resize(
        x,
        None,
        scales,
        mode="linear" if mode == "bilinear" else mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="simple",
    )


@importer("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Sizes = (),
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
    kernel = one_of(
        "mode", mode, {"nearest": None, "linear": LINEAR, "cubic": cubic(cubic_coeff_a)}
    )
    graph, dtype, one = x.graph, x.dtype, x.graph.constant(1, F32)
    chosen = [x.axis(axis) for axis in axes] or list(range(x.rank))
    olds = tuple(x.shape[axis] for axis in chosen)
    if len(sizes) != (len(x.axes(chosen)) if scales is None or scales.size == 0 else 0):
        raise ModelError(f"it needs either sizes or scales, for each of {len(chosen)} axes")
    if sizes or scales is None:
        news, factors = _by_sizes(graph, olds, sizes, keep_aspect_ratio_policy)
    else:
        news, factors = _by_scales(olds, scales.reshape(len(chosen)))
    regions: list[list[Value]] = [[] for _ in chosen]
    if coordinate is _cropped:
        if roi is None:
            raise ModelError("tf_crop_and_resize needs the input 'roi'")
        pairs = roi.cast(F32).reshape(2, len(chosen)).unstacked(1, len(chosen))
        regions = [pair.unstacked(0, 2) for pair in pairs]
    outside = []
    steps = [*zip(chosen, olds, news, factors, regions, strict=True)]
    # Gathering along the last axis is the slowest, so it is done where the tensor is smallest.
    if kernel and dims.typical(dims.product(news)) > dims.typical(dims.product(olds)):
        steps.sort(key=lambda step: -step[0])
    for axis, old, new, scale, region in steps:
        if new == old and scale.number == 1 and [end.number for end in region] in ([], [0, 1]):
            continue
        index = graph.iota(new).cast(F32)
        source = coordinate(_ResizedAxis(index, one.like(old), one.like(new), scale, region))
        if region:
            outside.append(((source < 0) | (source > old - 1)).along(axis, x.rank))
        is_multiple = scale.number in range(2, _MOST_REPEATS) and new == old * int(scale.number)
        if kernel is None and is_multiple and _only_repeats(coordinate, rounding, scale):
            x = _repeated(x, axis, int(scale.number))
        elif kernel is None:
            x = _pick(x, axis, rounding(source, scale))
        elif antialias and (scale.number is None or scale.number < 1):
            x = _filtered(_as_floats(x), axis, source, kernel, scale, bool(exclude_outside))
        else:
            x = _blend(_as_floats(x), axis, source, kernel, bool(exclude_outside))
    for is_outside in outside:
        x = is_outside.select(graph.constant(extrapolation_value, x.dtype), x)
    if is_float(x.dtype) and not is_float(dtype):
        x = x.map("round").clip(*extremes(dtype))
    return x.cast(dtype)


def _as_floats(x: Value) -> Value:
    if is_float(x.dtype):
        return x.cast(computed_as(x.dtype))
    return x.cast(F32 if x.dtype.itemsize < 4 else F64)


def _by_sizes(graph: Graph, olds: Shape, sizes: Shape, policy: str) -> tuple[Shape, list[Value]]:
    sign = one_of(
        "keep_aspect_ratio_policy", policy, {"stretch": 0, "not_larger": 1, "not_smaller": -1}
    )

    def ratio(new: Dim, old: Dim) -> Value:
        one = graph.constant(1, F32)
        factor = max(dims.typical(new) // max(dims.typical(old), 1), 1)
        return one * factor if new == old * factor else one.like(new) / old

    if not sign:
        return sizes, [ratio(new, old) for new, old in zip(sizes, olds, strict=True)]
    above, below = sizes[0], olds[0]
    for new, old in zip(sizes[1:], olds[1:], strict=True):
        decides = [dims.is_at_most(sign * new * below, sign * above * old)]
        above, below = chosen_size(decides, [new], above), chosen_size(decides, [old], below)
    news = tuple((2 * above * old + below) // (2 * below) for old in olds)
    return news, [ratio(above, below)] * len(olds)


def _by_scales(olds: Shape, scales: Value) -> tuple[Shape, list[Value]]:
    graph, message = scales.graph, "the scales must be positive, and below 2^31"
    if not scales.is_constant:
        news = _float32_products(olds, scales)
        news = news.checked((scales > 0) & (scales < _MOST_SCALE), message)
        return graph.sizes(news, low=0), scales.unstacked(0, len(olds))
    numbers = graph.contents(scales).tolist()
    graph.require(int(all(0 < scale < _MOST_SCALE for scale in numbers)), message)
    factors = [graph.constant(scale, F32) for scale in numbers]
    return tuple(map(_scaled, olds, factors)), factors


def _float32_products(sizes: Dim | Shape, scales: Value) -> Value:
    """New sizes as ONNX Runtime rounds them: 90 by a scale of 1.3 gives 116."""
    return (scales.graph.dimensions(sizes).cast(F32) * scales).cast(I64)


def _scaled(size: Dim, scale: Value) -> Dim:
    """A formula if the scale stands for a simple fraction. If not, the run works the size out."""
    above, below = Fraction(scale.number).limit_denominator(4096).as_integer_ratio()
    products = _CHECKED_SIZES.astype(F32) * np.float32(scale.number)
    is_same = _CHECKED_SIZES * above // below == products.astype(I64)
    if not isinstance(size, int) and is_same[products < 2**22].all():
        return size * above // below
    typical = int(dims.typical(size) * scale.number)
    return scale.graph.sizes(_float32_products(size, scale), low=0, typical=typical)[0]


def _only_repeats(
    coordinate: Callable[[_ResizedAxis], Value],
    rounding: Callable[[Value, Value], Value],
    scale: Value,
) -> bool:
    """Whether the nearest input to output i is i // scale, for a whole scale."""
    if coordinate in (_aligned_corners, _cropped):
        return False
    # The other modes treat all elements alike, so a short axis stands for any.
    outputs = np.arange(3 * scale.number)
    axis = _ResizedAxis(scale.graph.constant(outputs, F32), scale.like(3), scale * 3, scale, [])
    sources = scale.graph.contents(rounding(coordinate(axis), scale))
    return bool((sources == outputs // scale.number).all())


def _repeated(x: Value, axis: int, count: int) -> Value:
    """As a view, which needs no table of indices and shows a convolution the repeated pixels."""
    spread = x.stacked(axis + 1).stretched(*replaced(x.shape, axis, x.shape[axis], count))
    return spread.reshape(*replaced(x.shape, axis, x.shape[axis] * count))


def _pick(x: Value, axis: int, source: Value) -> Value:
    return x.gather(axis, source.cast(I64).clip(0, x.shape[axis] - 1))


def _blend(
    x: Value, axis: int, source: Value, kernel: InterpolationFilter, excludes: bool
) -> Value:
    """A few neighbours, each a gather of its own, so that all axes can share one kernel."""
    taps = [source.map("floor") + step for step in kernel.steps]
    weights = [kernel.weight((tap - source).map("abs")) for tap in taps]
    if excludes:
        pairs = zip(taps, weights, strict=True)
        weights = [((tap >= 0) & (tap < x.shape[axis])).select(w, 0) for tap, w in pairs]
        total = functools.reduce(operator.add, weights)
        weights = [weight / total for weight in weights]
    terms = (
        _pick(x, axis, tap) * weight.cast(x.dtype).along(axis, x.rank)
        for tap, weight in zip(taps, weights, strict=True)
    )
    return functools.reduce(operator.add, terms)


def _filtered(
    x: Value, axis: int, source: Value, kernel: InterpolationFilter, scale: Value, excludes: bool
) -> Value:
    """Shrinking widens the kernel, so that every input counts."""
    old, new = x.shape[axis], source.size
    # The scale is at least (new - 1/2) / old, however the new size was rounded.
    radius = dims.ceildiv(2 * kernel.radius * old, dims.maximum(2 * new - 1, 1))
    radius = dims.maximum(radius, kernel.radius)
    steps = (x.graph.iota(2 * radius) + (1 - radius)).cast(F32)
    taps = source.map("floor") + steps.along(0, 2)
    weights = kernel.weight((taps - source).map("abs") * scale.map("min", 1))
    if excludes:
        weights = ((taps >= 0) & (taps < old)).select(weights, 0)
    weights = weights.cast(x.dtype).reshape(*weights.shape, *[1] * (x.rank - axis - 1))
    total = (_pick(x, axis, taps) * weights).reduce("add", [axis])
    return (total / weights.reduce("add", [0])).without([axis])
