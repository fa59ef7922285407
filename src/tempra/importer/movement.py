"""Operators that make tensors from shapes, or rearrange them."""

from __future__ import annotations

import itertools
import math

import numpy as np

from tempra.errors import ModelError, ShapeError
from tempra.graph import dims
from tempra.graph import primitives as p
from tempra.graph.dims import Dim
from tempra.graph.dtypes import F32, I64, Array, is_float
from tempra.graph.graph import Graph
from tempra.graph.types import normalized_axis
from tempra.graph.value import Value
from tempra.importer.registry import Dims, Floats, Ints, importer, one_of

_ENDLESS = 2**62  # exporters write "to the end" as a number beyond this


# Sources


@importer("Constant")
def constant(
    *,
    graph: Graph,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    forms = [
        (value, None),
        (value_float, F32),
        (value_floats, F32),
        (value_int, I64),
        (value_ints, I64),
    ]
    for given, dtype in forms:
        if given is not None:
            return graph.constant(given, dtype)
    raise ModelError("it has no value")


@importer("ConstantOfShape")
def constant_of_shape(shape: Dims, *, graph: Graph, value: Array | None = None) -> Value:
    _require_sizes(graph, shape)
    return graph.constant(np.float32(0) if value is None else value).reshape().broadcast_to(*shape)


@importer("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return x.graph.dimensions(x.shape[start:end])


@importer("Size")
def size_of(x: Value) -> Value:
    return x.graph.dimensions(x.size)


@importer("Range")
def arange(start: Value, limit: Value, delta: Value) -> Value:
    graph = start.graph
    first, last, step = (graph.contents(x).item() for x in (start, limit, delta))
    if isinstance(step, dims.Expr) or step == 0:
        raise ModelError(f"a step of {step} is not supported")
    if is_float(start.dtype):
        count = math.ceil((last - first) / step)
    else:
        count = dims.ceildiv(last - first, step) if step > 0 else dims.ceildiv(first - last, -step)
    return graph.iota(dims.maximum(count, 0)).cast(start.dtype) * delta.reshape() + start.reshape()


# Views


@importer("Reshape", since=5)
def reshape(x: Value, shape: Dims, *, allowzero: int = 0) -> Value:
    sizes = list(shape)
    for axis, size in enumerate(shape):
        if size == 0 and not allowzero:
            sizes[axis] = x.shape[x.axis(axis)]
    if -1 in sizes:
        free = sizes.index(-1)
        sizes[free] = 1
        others = dims.product(sizes)
        sizes[free] = 0 if others == 0 else x.size // others
    _require_sizes(x.graph, tuple(sizes))
    return x.reshape(*sizes)


@importer("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    cut = axis if axis == x.rank else x.axis(axis)
    return x.reshape(dims.product(x.shape[:cut]), dims.product(x.shape[cut:]))


@importer("Squeeze")
def squeeze(x: Value, axes: Ints | None = None) -> Value:
    if axes is None:
        axes = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
        for size in (size for size in x.shape if size != 1):
            message = "with no axes given, the rank of the result would differ for {}"
            x.graph.require(1 - dims.is_equal(size, 1), message, x.shape)
    for axis in x.axes(axes):
        x.graph.require(dims.is_equal(x.shape[axis], 1), f"axis {axis} of {{}} is not 1", x.shape)
    return x.without(axes)


@importer("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    shape = list(x.shape)
    for axis in sorted(normalized_axis(axis, x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return x.reshape(*shape)


@importer("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return x.transpose(*(reversed(range(x.rank)) if perm is None else perm))


@importer("Expand", since=8)
def expand(x: Value, shape: Dims) -> Value:
    _require_sizes(x.graph, shape)
    return x.broadcast_to(*shape)


@importer("Tile")
def tile(x: Value, repeats: Dims) -> Value:
    x.graph.require(int(len(repeats) == x.rank), "cannot tile {} by {}", x.shape, repeats)
    _require_sizes(x.graph, repeats)
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = x.reshape(*(dim for size in x.shape for dim in (1, size)))
    return spread.broadcast_to(*itertools.chain(*pairs)).reshape(*map(dims.product, pairs))


@importer("Slice")
def strided_slice(
    x: Value, starts: Dims, ends: Dims, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    axes, steps = axes or tuple(range(len(starts))), steps or (1,) * len(starts)
    if len({len(starts), len(ends), len(x.axes(axes)), len(steps)}) > 1 or 0 in steps:
        raise ModelError("starts, ends, axes and steps must be equally long, and no step may be 0")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        if step > 0:
            start, end = (_clamped(index, size, 0, size) for index in (start, end))
            count = dims.ceildiv(end - start, step)
        else:
            start, end = _clamped(start, size, 0, size - 1), _clamped(end, size, -1, size - 1)
            count = dims.ceildiv(start - end, -step)
        x = x.slice(axis, start, dims.maximum(count, 0), step)
    return x


@importer("Split")
def split(
    x: Value, split: Dims | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Value]:
    size, count = x.shape[x.axis(axis)], num_outputs or outputs
    if split is None:
        part = dims.ceildiv(size, count)
        split = (*[part] * (count - 1), size - part * (count - 1))
    _require_sizes(x.graph, split)
    fits = dims.is_equal(dims.total(split), size) * (len(split) == outputs)
    x.graph.require(fits, f"cannot split axis {axis} of {{}} into {{}}", x.shape, split)
    return [x.slice(axis, dims.total(split[:n]), part) for n, part in enumerate(split)]


@importer("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = _image_shape(x), blocksize
    if one_of("mode", mode, {"DCR": True, "CRD": False}):
        blocks = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


@importer("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int) -> Value:
    (n, c, h, w), b = _image_shape(x), blocksize
    blocks = x.reshape(n, c, h // b, b, w // b, b).transpose(0, 3, 5, 1, 2, 4)
    return blocks.reshape(n, c * b**2, h // b, w // b)


# Joining and padding


@importer("Concat")
def concat(first: Value, *others: Value, axis: int) -> Value:
    return first.concat(axis, *others)


@importer("Pad")
def pad_2(x: Value, *, pads: Ints, mode: str = "constant", value: float = 0.0) -> Value:
    return pad(x, pads, x.like(value), mode=mode)


@importer("Pad", since=11)
def pad(
    x: Value,
    pads: Dims,
    fill: Value | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Value:
    chosen = range(x.rank) if axes is None else [x.axis(axis) for axis in axes]
    if len(pads) != 2 * len(chosen):
        raise ShapeError(f"{list(pads)} is not two pads for each of {len(chosen)} axes")
    before, after = (
        {axis: pads[n + half] for n, axis in enumerate(chosen)} for half in (0, len(chosen))
    )
    sides = (tuple(side.get(axis, 0) for axis in range(x.rank)) for side in (before, after))
    value = x.like(0) if fill is None or fill.size == 0 else fill.reshape()
    fills = one_of("mode", mode, {"constant": [value], "edge": [], "reflect": [], "wrap": []})
    return x.apply(p.Pad(next(sides), next(sides), mode), *fills)


def _clamped(index: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """An index that may count from the end, brought into a range."""
    if isinstance(index, int) and abs(index) >= _ENDLESS:
        return high if index > 0 else dims.minimum(low, high)
    index += size * dims.is_at_most(index, -1)
    return dims.minimum(dims.maximum(index, low), high)


def _require_sizes(graph: Graph, shape: Dims) -> None:
    for size in shape:
        graph.require(dims.is_at_most(0, size), "{} has a negative size", shape)


def _image_shape(x: Value) -> Dims:
    if x.rank != 4:
        raise ShapeError(f"expected a tensor of rank 4, not {x.type}")
    return x.shape
