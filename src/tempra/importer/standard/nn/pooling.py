"""Pools. A wide one is split into narrow ones, so its work grows slowly with its window."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Literal

from tempra.graph.primitives import Pool, Window
from tempra.graph.value import Value
from tempra.importer.registry import Ints, importer
from tempra.importer.standard.math.reductions import lp_norm
from tempra.importer.standard.nn.windows import sliding_windows, spread, tap_positions
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import computed_as

_PASS_COST = 8  # Storing and loading an element costs about as much as this many taps.
_MOST_BLOCK = 16
_MOST_READS = 20  # Beyond this many reads of each element, even one axis is worth splitting.


def pooled(x: Value, function: Literal["add", "max"], windows: tuple[Window, ...]) -> Value:
    """The sum or maximum of each window, one axis after another where that is less work."""
    reads = [*map(_reads, windows)]
    by_axis = sum(reads) + _PASS_COST * (len(reads) - 1)
    if math.prod(reads) <= 2 * by_axis and max(reads) <= _MOST_READS:
        return x.apply(Pool(function, windows))
    for axis, window in enumerate(windows, 2):
        x = _pooled_along(x, function, axis, window)
    return x


def _reads(window: Window) -> float:
    """How many of the windows along an axis hold each element of the input."""
    return min(window.size / window.stride, dims.bounds(window.outputs)[1])


def _pooled_along(x: Value, function: Literal["add", "max"], axis: int, window: Window) -> Value:
    """Overlapping windows share the results of short blocks.

    Unlike a running total, this loses no digits, and a NaN reaches only the windows that hold it.
    """

    def along(y: Value, narrow: Window) -> Value:
        windows = [Window(1, 1, 1, 0, size) for size in y.shape[2:]]
        is_identity, windows[axis - 2] = narrow == windows[axis - 2], narrow
        return y if is_identity else y.apply(Pool(function, tuple(windows)))

    cost = functools.partial(_cost, replace(window, before=0, outputs=1))
    block = min(range(1, _MOST_BLOCK + 1), key=cost)
    if _reads(window) <= cost(block):
        return along(x, window)
    inner, outer, rest = _split(window, block)
    result = _pooled_along(along(x, inner), function, axis, outer)
    return result.map(function, along(x, rest)) if rest.size else result


def _split(window: Window, block: int) -> tuple[Window, Window, Window]:
    """A window for each block, one over the blocks' results, and one for the taps left over."""
    (count, rest), span = divmod(window.size, block), block * window.dilation
    step = math.gcd(window.stride, span)  # Only blocks that start this far apart are needed.
    outer = Window(count, window.stride // step, span // step, 0, window.outputs)
    inner = replace(window, size=block, stride=step, outputs=outer.reach)
    return inner, outer, replace(window, size=rest, before=window.before - count * span)


@functools.cache
def _cost(window: Window, block: int) -> float:
    """Taps for each element of the input, if the window is first cut into blocks of that size."""
    if block == 1 or 2 * block > window.size:
        return window.size / window.stride if block == 1 else math.inf
    inner, outer, rest = _split(window, block)
    later = min(_cost(outer, size) for size in range(1, _MOST_BLOCK + 1))
    return (block + _PASS_COST + later) / inner.stride + rest.size / window.stride


@importer("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    outputs: int,
) -> list[Value]:
    windows, _ = sliding_windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    peaks = pooled(x, "max", windows)
    return [peaks, _peak_indices(x, peaks, windows, storage_order)] if outputs > 1 else [peaks]


def _peak_indices(x: Value, peaks: Value, windows: tuple[Window, ...], is_reversed: int) -> Value:
    """The flat index in `x` of the first largest element of each window."""
    rank, space = len(windows), x.shape[2:]
    area, axes = dims.product(space), range(-rank, 0)
    picks, inside, flat = [], x.graph.constant(True), x.graph.dimensions(0)
    for axis, (window, size) in enumerate(zip(windows, space, strict=True)):
        position = spread(tap_positions(x, window), axis, rank)
        picks.append(position.clip(0, size - 1))
        inside, flat = inside & picks[-1].map("eq", position), flat * size + position
    seen = x.gather(2, *picks)
    is_peak = seen.map("eq", peaks.reshape(*peaks.shape, *[1] * rank)) | ~seen.map("eq", seen)
    first = (inside & is_peak).select(flat, area).reduce("min", axes).without(axes)
    if is_reversed:  # In column-major order, the first spatial axis varies fastest.
        rest, first = first, first.like(0)
        for size in reversed(space):
            rest, first = rest / size, first * size + rest.map("rem", size)
    planes = x.graph.iota(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * rank)
    return planes * area + first


@importer("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    windows, pads_after = sliding_windows(
        x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    )
    wide = x.cast(computed_as(x.dtype))
    count = wide.like(1)
    for axis, (window, after) in enumerate(zip(windows, pads_after, strict=True), 2):
        low, high = (
            (-window.before, x.shape[axis] + after) if count_include_pad else (0, x.shape[axis])
        )
        count = count * _taps_between(wide, window, low, high).along(axis, x.rank)
    return (pooled(wide, "add", windows) / count).as_result(x.dtype)


def _taps_between(x: Value, window: Window, low: Dim, high: Dim) -> Value:
    """For each output, how many of its taps read positions from `low` up to `high`."""
    if dims.at_most(low, -window.before) and dims.at_most(window.reach, high):
        return x.like(window.size)
    starts = x.graph.iota(window.outputs) * window.stride - window.before

    def taps_below(limit: Dim) -> Value:
        distance = (starts.like(limit) - starts).map("max", 0)
        return ((distance + (window.dilation - 1)) / window.dilation).map("min", window.size)

    return (taps_below(high) - taps_below(low)).cast(x.dtype)


@importer("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    windows, _ = sliding_windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return lp_norm(x, p, lambda terms: pooled(terms, "add", windows)).as_result(x.dtype)
