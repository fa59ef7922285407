"""Operators that read an image at positions which are themselves data."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tempra.errors import ModelError
from tempra.graph.value import Value
from tempra.importer.registry import Ints, Sizes, importer, one_of
from tempra.importer.standard.axes import are_numbers
from tempra.importer.standard.image.interpolation import LINEAR, InterpolationFilter, cubic
from tempra.importer.standard.nn.layers import filtered, with_bias
from tempra.importer.standard.nn.windows import sliding_windows, spread, tap_positions
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I32, I64, computed_as

MOST_BIN_SIZE = 2**14  # Without a limit, one absurdly large region could take hours.


@dataclass(frozen=True)
class _Taps:
    """The neighbours of some points along one axis of an image, and how much each counts."""

    position: Value  # These are whole numbers as floats, and may lie outside the image.
    weight: Value


def _neighbours(point: Value, kernel: InterpolationFilter, axis: int, rank: int) -> _Taps:
    """They lie along one new axis, of a tensor of that rank."""
    steps = point.graph.constant(kernel.steps, point.dtype).along(axis, rank)
    position = point.map("floor") + steps
    return _Taps(position, kernel.weight((position - point).map("abs")))


def _read(x: Value, leading: Sequence[Value], positions: Sequence[Value]) -> Value:
    """x[*leading, *positions], and 0 outside the image."""
    picks, inside = [], x.graph.constant(True)
    for position, size in zip(positions, x.shape[len(leading) :], strict=True):
        # Few processors can convert a vector of floats to 64-bit integers.
        picks.append(position.cast(I32).cast(I64).clip(0, size - 1))
        inside &= (position >= 0) & (position < size)
    return inside.select(x.gather(0, *leading, *picks), 0)


def _weighted(x: Value, leading: Sequence[Value], taps: Sequence[_Taps]) -> Value:
    terms = _read(x, leading, [tap.position for tap in taps]).cast(taps[0].weight.dtype)
    return functools.reduce(operator.mul, (tap.weight for tap in taps), terms)


def _summed(terms: Value, axes: int) -> Value:
    return terms.reduce("add", range(axes)).without(range(axes))


def _planes(x: Value, count: int, rank: int) -> list[Value]:
    """The indices along the first axes of `x`, as the first axes of a tensor of that rank."""
    return [x.graph.iota(x.shape[axis]).along(axis, rank) for axis in range(count)]


@importer("GridSample", since=16)
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    kernels = {"nearest": None, "linear": LINEAR, "cubic": cubic(-0.75)}
    kernel = one_of("mode", mode.removeprefix("bi"), kernels)
    one_of("padding_mode", padding_mode, dict.fromkeys(["zeros", "border", "reflection"]))
    grid.require_rank(x.rank)
    rank, margin = x.rank - x.axis(2), 0 if align_corners else 0.5
    grid = grid.cast(computed_as(grid.dtype)).stretched(x.shape[0], *grid.shape[1:])

    def folded(point: Value, size: Dim) -> Value:
        if padding_mode == "reflection":
            span = point.like(size) - (1 - 2 * margin)
            turned = (point + margin).map("abs").map("rem", (span * 2).map("max", 1))
            point = turned.map("min", span * 2 - turned) - margin
        return point if padding_mode == "zeros" else point.clip(0, size - 1)

    def located(unit: Value, size: Dim) -> Value:
        unit = unit.unflattened(0, unit.shape[0], 1) + 1
        return unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2

    def around(axis: int, point: Value, size: Dim) -> _Taps:
        if kernel is LINEAR:
            return _neighbours(folded(point, size), kernel, axis, rank + x.rank)
        near = _neighbours(point, kernel, axis, rank + x.rank)
        return _Taps(folded(near.position, size), near.weight)

    space, planes = x.shape[2:], _planes(x, 2, x.rank)
    points = list(map(located, reversed(grid.unstacked(-1, rank)), space))
    if kernel is None:
        return _read(x, planes, [point.map("round") for point in map(folded, points, space)])
    taps = list(map(around, range(rank), points, space))
    return _summed(_weighted(x, planes, taps), rank).cast(x.dtype)


@importer("AffineGrid", since=20)
def affine_grid(theta: Value, size: Sizes, *, align_corners: int = 0) -> Value:
    rank, wide = len(size) - 2, computed_as(theta.dtype)
    theta.graph.require(int(rank in (2, 3)), "{} is not the shape of images or volumes", size)
    matrices = theta.stretched(size[0], rank, rank + 1).cast(wide)
    *columns, grid = matrices.reshape(size[0], *[1] * rank, rank, rank + 1).unstacked(-1, rank + 1)
    for axis, (length, column) in enumerate(zip(size[2:], reversed(columns), strict=True), 1):
        twice = _floats(theta, length, axis, rank + 2) * 2
        unit = twice / dims.maximum(length - 1, 1) if align_corners else (twice + 1) / length
        grid += column * (unit - 1)
    return grid.cast(theta.dtype)


@importer("DeformConv", since=19)
def deformable_conv(
    x: Value,
    weights: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """The patches are sampled as [images, groups, channels, taps, pixels], and then multiplied."""
    kernel = weights.shape[2:]
    if not are_numbers(kernel) or kernel_shape not in ((), kernel) or min(group, offset_group) < 1:
        raise ModelError(f"the attributes do not fit weights of {weights.type}")
    windows, _ = sliding_windows(x, kernel, strides, dilations, pads, "NOTSET", ceil_mode=0)
    (images, channels, *_), rank, wide = x.shape, len(windows), computed_as(x.dtype)
    outputs = [window.outputs for window in windows]
    count, pixels = dims.product(kernel), dims.product(outputs)
    offset = offset.stretched(images, offset_group * count * rank, *outputs).cast(wide)
    shifts = offset.reshape(images, offset_group, 1, count, rank, pixels).unstacked(4, rank)
    taps = []
    for axis, (window, shift) in enumerate(zip(windows, shifts, strict=True)):
        regular = spread(tap_positions(x, window), axis, rank).stretched(*outputs, *kernel)
        point = regular.reshape(pixels, count).swap_last().cast(wide) + shift
        taps.append(_neighbours(point, LINEAR, axis, rank + 5))
    grouped = x.unflattened(1, offset_group, channels // offset_group)
    patches = _summed(_weighted(grouped, _planes(grouped, 3, 5), taps), rank).cast(x.dtype)
    if mask is not None:
        mask = mask.stretched(images, offset_group * count, *outputs)
        patches *= mask.reshape(images, offset_group, 1, count, pixels)
    columns = patches.reshape(images, channels, *kernel, *outputs)
    return with_bias(filtered(columns, weights, group), bias)


# Regions of interest. Their tensors end in the axes [regions, channels, rows, columns].


@importer("RoiAlign", since=10)
def roi_align_10(
    x: Value,
    rois: Value,
    images: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    return roi_align(
        x,
        rois,
        images,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


@importer("RoiAlign", since=16)
def roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """The leading axes are the samples of a bin, down and across, and the neighbours of each."""
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0}
    shift = one_of("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    function = one_of("mode", mode, {"avg": "add", "max": "max"})
    corners = _columns(x, rois, 4, (output_height, output_width))
    left, top, right, bottom = (corner * spatial_scale - shift for corner in corners)
    taps, is_sample, total = [], x.graph.constant(True), left.like(1)
    for axis, (start, end, bins) in enumerate(
        [(top, bottom, output_height), (left, right, output_width)]
    ):
        size = x.shape[2 + axis]
        step = (end - start if shift else (end - start).map("max", 1)) / bins
        count = step.like(sampling_ratio) if sampling_ratio > 0 else step.map("ceil").map("max", 0)
        sample = _up_to(count, axis, 8)
        first = start + _floats(x, bins, 2 + axis, 4) * step
        point = first + (sample + 0.5) * step / count.map("max", 1)
        near = _neighbours(point.clip(0, size - 1), LINEAR, 2 + axis, 8)
        counts = (point >= -1) & (point <= size)
        taps.append(_Taps(near.position.map("min", size - 1), counts.select(near.weight, 0)))
        is_sample, total = is_sample & (sample < count), total * count
    terms = _weighted(x, _sources(x, images, rois), taps)
    terms = is_sample.select(terms, 0 if function == "add" else -math.inf)
    result = terms.reduce(function, range(4)).without(range(4))
    return (total > 0).select(result / total if function == "add" else result, 0).cast(x.dtype)


@importer("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    images, *corners = _columns(x, rois, 5, pooled_shape)
    left, top, right, bottom = (_rounded_away(corner * spatial_scale) for corner in corners)
    positions, in_bin, is_filled = [], x.graph.constant(True), x.graph.constant(True)
    for axis, (start, end) in enumerate([(top, bottom), (left, right)]):
        step = (end - start + 1).map("max", 1) / pooled_shape[axis]
        bins, size = _floats(x, pooled_shape[axis], 2 + axis, 4), x.shape[2 + axis]
        low = ((bins * step).map("floor") + start).clip(0, size)
        high = (((bins + 1) * step).map("ceil") + start).clip(0, size)
        positions.append(low + _up_to(high - low, axis, 6))
        in_bin, is_filled = in_bin & (positions[-1] < high), is_filled & (low < high)
    seen = in_bin.select(_read(x, _sources(x, images.cast(I64), rois), positions), -math.inf)
    return is_filled.select(seen.reduce("max", [0, 1]).without([0, 1]), 0)


def _columns(x: Value, rois: Value, count: int, bins: Ints) -> list[Value]:
    x.require_rank(4)
    rois.require_rank(2)
    if len(bins) != 2 or min(bins) < 1:
        raise ModelError(f"the output's height and width must be positive, not {list(bins)}")
    return [column.along(0, 4) for column in rois.cast(computed_as(x.dtype)).unstacked(1, count)]


def _sources(x: Value, images: Value, rois: Value) -> list[Value]:
    """The image and the channel that each element of the result comes from."""
    images = images.reshape(rois.shape[0]).along(0, 4)
    checked = images.checked(images >= 0, "a region lies in image {value}")
    return [checked, x.graph.iota(x.shape[1]).along(1, 4)]


def _floats(x: Value, count: Dim, axis: int, rank: int) -> Value:
    return x.graph.iota(count).cast(computed_as(x.dtype)).along(axis, rank)


def _up_to(counts: Value, axis: int, rank: int) -> Value:
    """0, 1 and so on, as far as the largest of some counts needs."""
    most = counts.reduce("max", range(counts.rank)).reshape().map("max", 0)
    message = f"a region is not finite, or one of its bins is over {MOST_BIN_SIZE} pixels long"
    checked = most.cast(I64).checked(most <= MOST_BIN_SIZE, message)
    return _floats(counts, counts.graph.sizes(checked, low=0, typical=2)[0], axis, rank)


def _rounded_away(x: Value) -> Value:
    return (x < 0).select((x - 0.5).map("ceil"), (x + 0.5).map("floor"))
