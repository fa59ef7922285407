"""Operators that make tensors from shapes, or rearrange them."""

from __future__ import annotations

import itertools

import numpy as np

from tempra.errors import ModelError, ShapeError
from tempra.graph import primitives as p
from tempra.graph.graph import Graph
from tempra.graph.reading import is_raw
from tempra.graph.value import Value
from tempra.importer.items import Either, Item
from tempra.importer.registry import Dims, Floats, Ints, Sizes, importer, one_of
from tempra.importer.standard.axes import chosen, chosen_size, marks, places, squeezed
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, F64, I64, Array, computed_as, is_float

_ENDLESS = 2**62  # Exporters write "to the end" as a number beyond this.
_INT32_MAX, _INT64_MAX = 2**31 - 1, 2**63 - 1
_MOST_OPTIONAL_AXES = 2  # Each doubles the versions of the nodes that follow a Squeeze.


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
def constant_of_shape(shape: Sizes, *, graph: Graph, value: Array | None = None) -> Value:
    return graph.constant(np.float32(0) if value is None else value).reshape().broadcast_to(*shape)


@importer("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return x.graph.dimensions(x.shape[start:end])


@importer("Size")
def size_of(x: Value) -> Value:
    return x.graph.dimensions(x.size)


@importer("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    graph, dtype, message = start.graph, start.dtype, "the step must not be 0"
    start, limit, delta = (x.reshape().cast(computed_as(dtype)) for x in (start, limit, delta))
    if is_float(dtype):
        steps = ((limit - start).cast(F64) / delta.cast(F64)).map("ceil").clip(0, _ENDLESS)
        (count,) = graph.sizes(steps.cast(I64).checked(~delta.map("eq", 0), message), low=0)
    else:
        first, last, step = (graph.sizes(x)[0] for x in (start, limit, delta))
        graph.require(1 - dims.is_equal(step, 0), message)
        count = _steps(first, last, step)
    return (graph.iota(count).cast(start.dtype) * delta + start).cast(dtype)


# Views


@importer("Reshape", since=5)
def reshape(x: Value, shape: Dims, *, allowzero: int = 0) -> Value:
    sizes, free = list(shape), [_is_code(x.graph, size, -1) for size in shape]
    x.graph.require(dims.is_at_most(dims.total(free), 1), "{} has -1 twice", shape)
    for axis, size in enumerate(shape):
        copies = 0 if allowzero else _is_code(x.graph, size, 0)
        if axis >= x.rank:
            x.graph.require(1 - copies, f"{{}} has no axis {axis} to copy to {{}}", x.shape, shape)
        x.graph.require(dims.is_at_most(0, size + free[axis]), "{} has a negative size", shape)
        old = x.shape[axis] if axis < x.rank else 0
        sizes[axis] = chosen_size([free[axis], copies], [1, old], size)
    if not allowzero:
        _require_no_computed_zero(x, shape)
    others = dims.product(sizes)
    rest = 0 if others == 0 else x.size // others
    return x.reshape(*(chosen_size([f], [rest], size) for f, size in zip(free, sizes, strict=True)))


def _is_code(graph: Graph, size: Dim, code: int) -> Dim:
    """Whether a size is Reshape's 0 or -1. One that is computed from shapes is taken as a size."""
    return dims.is_equal(size, code) if isinstance(size, int) or is_raw(size, graph) else 0


def _require_no_computed_zero(x: Value, shape: Dims) -> None:
    """Refuse a computed size of 0 where copying the input's size would give another valid shape.

    Reading every computed size as a possible copy would keep later shapes from simplifying.
    """
    pairs = list(zip(shape, (*x.shape, *[0] * len(shape)), strict=False))
    # If copying leaves no 0 and there is no -1, an empty input only fits the shape as it is.
    sums = [dims.sealed(size + old) for size, old in pairs if not _is_positive(size + old)]
    copy_misfits = 0 if -1 in shape else dims.product(sums)
    message = "reshaping {} to {} is ambiguous, since a 0 may copy a size: set allowzero = 1"
    for size, old in pairs:
        if not (isinstance(size, int) or size == old or is_raw(size, x.graph)):
            x.graph.require(size + dims.is_equal(old, 0) + copy_misfits, message, x.shape, shape)


def _is_positive(size: Dim) -> bool:
    return dims.bounds(size)[0] >= 1


@importer("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    cut = axis if axis == x.rank else x.axis(axis)
    return x.reshape(dims.product(x.shape[:cut]), dims.product(x.shape[cut:]))


@importer("Squeeze")
def squeeze(x: Value, axes: Dims = ()) -> Item:
    return _without_axes(x, axes) if axes else _without_ones(x, 0, _MOST_OPTIONAL_AXES)


def _without_ones(x: Value, first: int, choices: int) -> Item:
    """Drop each axis of size 1 from `first` on. For a free axis, the rank is decided in the run."""
    if first == x.rank:
        return x
    is_one = dims.is_equal(x.shape[first], 1)
    if is_one == 1:
        return _without_ones(x.without([first]), first, choices)
    if is_one == 0 or not choices:
        message = "too many free axes of {} could be dropped: name the axes to drop"
        x.graph.require(1 - is_one, message, x.shape)
        return _without_ones(x, first + 1, choices)
    # This slice is the whole tensor when the size is 1, and stays inside it for any other size.
    dropped = x.padded(first, 0, 1 - dims.minimum(x.shape[first], 1)).slice(first, 0, 1)
    return Either(
        is_one,
        _without_ones(dropped.without([first]), first, choices - 1),
        _without_ones(x, first + 1, choices - 1),
    )


def _without_axes(x: Value, axes: Dims) -> Value:
    dropped = marks(x.graph, axes, x.rank)
    for axis, (mark, size) in enumerate(zip(dropped, x.shape, strict=True)):
        is_one = 1 - mark + dims.is_equal(size, 1)
        x.graph.require(is_one, f"axis {axis} of {{}} is not 1", x.shape)
    return x.reshape(*squeezed(x.shape, dropped, len(axes)))


@importer("Unsqueeze")
def unsqueeze(x: Value, axes: Dims) -> Value:
    added = marks(x.graph, axes, x.rank + len(axes))

    def size(axis: int) -> Dim:
        source = axis - dims.total(added[:axis])
        moves = ((1 - added[axis]) * dims.is_equal(source, n) for n in range(x.rank))
        return chosen_size(moves, x.shape, 1)

    return x.reshape(*map(size, range(len(added))))


@importer("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return x.transpose(*(reversed(range(x.rank)) if perm is None else perm))


@importer("Expand", since=8)
def expand(x: Value, shape: Sizes) -> Value:
    return x.broadcast_to(*shape)


@importer("Tile")
def tile(x: Value, repeats: Sizes) -> Value:
    x.graph.require(int(len(repeats) == x.rank), "cannot tile {} by {}", x.shape, repeats)
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = x.reshape(*(dim for size in x.shape for dim in (1, size)))
    return spread.broadcast_to(*itertools.chain(*pairs)).reshape(*map(dims.product, pairs))


@importer("Slice")
def strided_slice(
    x: Value, starts: Dims, ends: Dims, axes: Dims | None = None, steps: Dims | None = None
) -> Value:
    axes, steps = axes or tuple(range(len(starts))), steps or (1,) * len(starts)
    if len({len(starts), len(ends), len(axes), len(steps)}) > 1:
        raise ModelError("starts, ends, axes and steps must be equally long")
    for step in steps:
        x.graph.require(1 - dims.is_equal(step, 0), "one of the steps {} is 0", steps)
    for axis, here in enumerate(places(x.graph, axes, x.rank)):
        if any(condition != 0 for condition in here):
            start, end = chosen(here, starts, 0), chosen(here, ends, x.shape[axis])
            x = _sliced(x, axis, start, end, chosen(here, steps, 1))
    return x


def _sliced(x: Value, axis: int, start: Dim, end: Dim, step: Dim) -> Value:
    size, back = x.shape[axis], dims.is_at_most(step, -1)
    is_open = 0 if back == 0 else back * _is_largest_integer(x.graph, end)
    start, end = _clamped(start, size, 0, size - back), _clamped(end, size, -back, size - back)
    end = dims.choose(is_open, -1, end)
    count = _steps(start, end, step)
    if isinstance(step, int):
        return x.slice(axis, start, count, step)
    return x.gather(axis, x.graph.iota(count) * step + start)


def _is_largest_integer(graph: Graph, end: Dim) -> Dim:
    """ONNX Runtime reads such an end as "all the way", even for a backward step."""
    if not isinstance(end, int) and not is_raw(end, graph):
        return 0
    end = dims.maximum(end, 0)  # The comparisons would overflow for the lowest integer.
    return dims.sealed(dims.is_equal(end, _INT32_MAX) + end // _INT64_MAX)


@importer("Split")
def split(
    x: Value, split: Sizes | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Value]:
    size = x.shape[x.axis(axis)]
    if split is None:
        if not outputs or num_outputs not in (0, outputs):
            raise ModelError(f"num_outputs = {num_outputs}, but it has {outputs} outputs")
        part = dims.ceildiv(size, outputs)
        split = (*[part] * (outputs - 1), size - part * (outputs - 1))
    _require_sizes(x.graph, split)
    fits = dims.is_equal(dims.total(split), size) * (len(split) == outputs)
    x.graph.require(fits, f"cannot split axis {axis} of {{}} into {{}}", x.shape, split)
    return [x.slice(axis, dims.total(split[:n]), part) for n, part in enumerate(split)]


@importer("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = _image_shape(x, blocksize), blocksize
    if one_of("mode", mode, {"DCR": True, "CRD": False}):
        blocks = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


@importer("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = _image_shape(x, blocksize), blocksize
    order = one_of("mode", mode, {"DCR": (3, 5, 1), "CRD": (1, 3, 5)})
    blocks = x.reshape(n, c, h // b, b, w // b, b).transpose(0, *order, 2, 4)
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
    axes: Dims | None = None,
    *,
    mode: str = "constant",
) -> Value:
    axes = tuple(range(x.rank)) if axes is None else axes
    if len(pads) != 2 * len(axes):
        raise ShapeError(f"{list(pads)} is not two pads for each of {len(axes)} axes")
    halves, where = (pads[: len(axes)], pads[len(axes) :]), places(x.graph, axes, x.rank)
    before, after = (tuple(chosen(here, half, 0) for here in where) for half in halves)
    if one_of("mode", mode, {"constant": True, "edge": False, "reflect": False, "wrap": False}):
        value = x.like(0) if fill is None or fill.size == 0 else fill.reshape()
        return _padded(x, before, after, mode, value)
    # Cropping comes first, so that the padding never repeats an element that was cut off.
    for axis, size in enumerate(x.shape):
        start, end = dims.maximum(-before[axis], 0), size + dims.minimum(after[axis], 0)
        x.graph.require(dims.is_at_most(start, end), "cannot crop {} by {}", x.shape, pads)
        x = x.slice(axis, start, dims.maximum(end - start, 0))
    before, after = (tuple(dims.maximum(n, 0) for n in side) for side in (before, after))
    return _padded(x, before, after, mode)


def _padded(x: Value, before: Dims, after: Dims, mode: str, *fill: Value) -> Value:
    """A new size that depends on data is kept as one term, so that products of sizes stay short."""
    ends = list(after)
    for axis, size in enumerate(map(dims.total, zip(before, x.shape, after, strict=True))):
        if is_raw(before[axis], x.graph) or is_raw(after[axis], x.graph):
            message = "cannot crop {} by {} and {}"
            x.graph.require(dims.is_at_most(0, size), message, x.shape, before, after)
            ends[axis] += dims.sealed(size) - size
    return x.apply(p.Pad(before, tuple(ends), mode), *fill)


def _clamped(index: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """An index that may count from the end, brought into a range."""
    if isinstance(index, int) and abs(index) >= _ENDLESS:
        return high if index > 0 else dims.minimum(low, high)
    index += size * dims.is_at_most(index, -1)
    return dims.minimum(dims.maximum(index, low), high)


def _steps(start: Dim, end: Dim, step: Dim) -> Dim:
    """How many of start, start + step and so on come before the end."""
    sign = 1 - 2 * dims.is_at_most(step, -1)
    return dims.maximum(dims.ceildiv((end - start) * sign, dims.maximum(step * sign, 1)), 0)


def _require_sizes(graph: Graph, shape: Dims) -> None:
    for size in shape:
        graph.require(dims.is_at_most(0, size), "{} has a negative size", shape)


def _image_shape(x: Value, blocksize: int) -> Dims:
    if blocksize < 1:
        raise ModelError(f"blocksize = {blocksize} must be positive")
    x.require_rank(4)
    return x.shape
