"""Operators that write elements to the positions that data gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tempra.errors import ModelError, ShapeError
from tempra.graph import serial
from tempra.graph.value import Value
from tempra.importer.registry import Ints, importer, one_of
from tempra.importer.standard.math.pointwise import modulo
from tempra.importer.standard.nn.windows import per_axis
from tempra.importer.standard.tensor.indexing import element_picks, index_columns
from tempra.symbolic import dims
from tempra.symbolic.dtypes import BOOL, I64, computed_as, is_float

_REDUCTIONS = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min"}
_ON_BOOLEANS: dict[Any, Any] = {"add": "max", "mul": "min"}


@importer("ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return scattered(x, element_picks(x, indices, axis), updates, reduction)


@importer("ScatterND", since=11)
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    depth = indices.shape[indices.axis(-1)]
    if not isinstance(depth, int) or not 0 < depth <= x.rank:
        raise ShapeError(f"the last axis of {indices.type} must have a fixed size, up to {x.rank}")
    return scattered(x, index_columns(indices, depth), updates, reduction)


@importer("MaxUnpool", since=9)
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """The indices count through the whole output, as MaxPool's count through its input."""
    count = x.rank - 2
    if count < 1 or len(kernel_shape) != count:
        raise ShapeError(f"a kernel of {list(kernel_shape)} does not fit the axes of {x.type}")
    pads, strides = per_axis("pads", pads, 2 * count, 0), per_axis("strides", strides, count)
    space = (
        dims.maximum((size - 1) * strides[n] + kernel_shape[n] - pads[n] - pads[n + count], 0)
        for n, size in enumerate(x.shape[2:])
    )
    shape = (*x.shape[:2], *space) if output_shape is None else x.graph.sizes(output_shape, low=0)
    return scattered(x.like(0).broadcast_to(dims.product(shape)), [indices], x).reshape(*shape)


def scattered(x: Value, picks: Sequence[Value], updates: Value, reduction: str = "none") -> Value:
    """`x`, with x[*picks] updated. An index that is out of range is an error."""
    if x.dtype != updates.dtype:
        raise ModelError(f"cannot put {updates.type} into {x.type}")
    leading, rest = x.shape[: len(picks)], x.shape[len(picks) :]
    slots, width = dims.product(leading), dims.product(rest)
    targets = x.graph.iota(slots).reshape(*leading).gather(0, *picks)
    wanted = (*targets.shape, *rest)
    message = "the updates are {}, not {}"
    x.graph.require_equal(updates.shape, wanted, message, updates.shape, wanted)
    if reduction == "mean" and x.dtype != BOOL:
        wide = computed_as(x.dtype) if is_float(x.dtype) else I64
        ones = (x.graph.constant(1, wide).stretched(*y.shape) for y in (x, updates))
        count = scattered(next(ones), picks, next(ones), "add")
        total = scattered(x.cast(wide), picks, updates.cast(wide), "add")
        return ((total if is_float(wide) else total - modulo(total, count)) / count).cast(x.dtype)
    function: Any = one_of("reduction", reduction, _REDUCTIONS)
    op = serial.Scatter(_ON_BOOLEANS.get(function, function) if x.dtype == BOOL else function)
    rows = targets.reshape(targets.size), updates.reshape(targets.size, width)
    return x.reshape(slots, width).apply(op, *rows).reshape(*x.shape)
