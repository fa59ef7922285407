"""Pools, and Col2Im, which adds windows back into an image."""

from __future__ import annotations

from tempra.graph.primitives import Pool, Window
from tempra.graph.value import Value
from tempra.importer.registry import Ints, Sizes, importer
from tempra.importer.standard.math.reductions import lp_norm
from tempra.importer.standard.nn.windows import per_axis, sliding_windows, spread, tap_positions
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import BOOL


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
    peaks = x.apply(Pool("max", windows))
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
    if is_reversed:  # the first spatial axis varies fastest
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
    count = x.like(1)
    for axis, (window, after) in enumerate(zip(windows, pads_after, strict=True), 2):
        low, high = (
            (-window.before, x.shape[axis] + after) if count_include_pad else (0, x.shape[axis])
        )
        count = count * _taps_between(x, window, low, high).along(axis, x.rank)
    return x.apply(Pool("add", windows)) / count


def _taps_between(x: Value, window: Window, low: Dim, high: Dim) -> Value:
    """For each output, how many of its taps read positions from `low` up to `high`."""
    if dims.at_most(low, -window.before) and dims.at_most(window.reach, high):
        return x.like(window.size)
    sources = tap_positions(x, window)
    return ((sources < high) & ~(sources < low)).cast(x.dtype).reduce("add", [1])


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
    return lp_norm(x, p, lambda terms: terms.apply(Pool("add", windows))).cast(x.dtype)


@importer("Col2Im", since=18)
def columns_to_image(
    x: Value,
    image: Sizes,
    block: Sizes,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Each pixel is the sum, over the taps, of the one block that would have read it there."""
    x.require_rank(3)
    rank, graph = len(image), x.graph
    graph.require(int(len(block) == rank > 0), "blocks of {} do not fit {}", block, image)
    strides, dilations = per_axis("strides", strides, rank), per_axis("dilations", dilations, rank)
    pads = per_axis("pads", pads, 2 * rank, 0)
    counts, taps, blocks, reads = [], [], [], graph.constant(True)
    for axis, (size, length, stride) in enumerate(zip(image, block, strides, strict=True)):
        room = size + pads[axis] + pads[axis + rank] - (length - 1) * dilations[axis] - 1
        fits = dims.is_at_most(0, room) * dims.is_at_most(1, length)
        graph.require(fits, "blocks of {} do not fit {}", block, image)
        counts.append(dims.maximum(room, 0) // stride + 1)
        taps.append(graph.iota(length).along(rank + axis, 2 * rank))
        start = graph.iota(size).along(axis, 2 * rank) + pads[axis] - taps[-1] * dilations[axis]
        blocks.append((start / stride).clip(0, counts[-1] - 1))
        reads &= (blocks[-1] * stride).map("eq", start)
    channels = x.shape[1] // dims.product(block)
    columns = x.unflattened(2, *counts).unflattened(1, channels, *block)
    terms, axes = reads.select(columns.gather(2, *taps, *blocks), 0), range(-rank, 0)
    return terms.reduce("max" if x.dtype == BOOL else "add", axes).without(axes)
