"""Between an image and the columns that hold its windows, for windows of any size."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.importer.registry import Ints, Sizes, importer
from tempra.importer.standard.nn.windows import per_axis
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.dtypes import BOOL


def image_to_columns(x: Value, kernel: Shape, windows: Sequence[p.Window]) -> Value:
    """[batch, channels, *space] as [batch, channels, *kernel, *outputs], padded with zeros."""
    rank, picks = len(kernel), []
    for axis, (size, window) in enumerate(zip(kernel, windows, strict=True)):
        reach = window.source(window.outputs - 1, size - 1) + 1
        x = x.padded(2 + axis, window.before, reach - x.shape[2 + axis])
        taps = x.graph.iota(size).along(axis, 2 * rank)
        outputs = x.graph.iota(window.outputs).along(rank + axis, 2 * rank)
        picks.append(outputs * window.stride + taps * window.dilation)
    return x.gather(2, *picks)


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
    x.require_rank(3)
    rank, graph = len(image), x.graph
    graph.require(int(len(block) == rank > 0), "blocks of {} do not fit {}", block, image)
    strides, dilations = per_axis("strides", strides, rank), per_axis("dilations", dilations, rank)
    pads, counts = per_axis("pads", pads, 2 * rank, 0), []
    for axis, (size, length, stride) in enumerate(zip(image, block, strides, strict=True)):
        room = size + pads[axis] + pads[axis + rank] - (length - 1) * dilations[axis] - 1
        fits = dims.is_at_most(0, room) * dims.is_at_most(1, length)
        graph.require(fits, "blocks of {} do not fit {}", block, image)
        counts.append(dims.maximum(room, 0) // stride + 1)
    columns = x.unflattened(2, *counts).unflattened(1, x.shape[1] // dims.product(block), *block)
    return overlap_added(columns, image, pads[:rank], strides, dilations)


def overlap_added(
    columns: Value, image: Shape, before: Sequence[Dim], strides: Ints, dilations: Ints
) -> Value:
    """Add [batch, channels, *kernel, *blocks] into an image. Each element is read once."""
    for axis in reversed(range(len(image))):
        pair = columns.moved(2 + axis, -1).moved(2 + 2 * axis, -1)
        line = _overlap_added(pair, before[axis] + image[axis], strides[axis], dilations[axis])
        columns = line.slice(-1, before[axis], image[axis]).moved(-1, 2 + 2 * axis)
    return columns


def _overlap_added(x: Value, size: Dim, stride: int, dilation: int) -> Value:
    """[..., taps, blocks] as a line of at least that size.

    Tap t of block b lands on b * stride + t * dilation. The remainder of a position by the stride
    decides the first tap that can land there, and after it only every `period`-th tap can.
    """
    graph, (*leading, taps, blocks) = x.graph, x.shape
    common = math.gcd(stride, dilation)
    period, step = stride // common, dilation // common
    rows, count = dims.ceildiv(size, stride), dims.ceildiv(taps, period)
    phase, n = graph.iota(period), graph.iota(count).along(0, 3)
    first = phase if step == 1 else (phase * pow(step, -1, period)).map("rem", period)
    lag = n * step if step == 1 else n * step + first * step / period
    # With zeros around the blocks and after the taps, every pick below lies inside.
    lead = count * step - 1
    padded = x.padded(-2, 0, count * period - taps).padded(-1, lead, rows - blocks)
    terms = padded.gather(-2, n * period + first, graph.iota(rows).along(0, 2) + lead - lag)
    line = terms.reduce("max" if x.dtype == BOOL else "add", [-3])
    spaced = line.reshape(*leading, rows, period, 1).padded(-1, 0, common - 1)
    return spaced.reshape(*leading, rows * stride)
