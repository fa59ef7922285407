"""Operators that combine the elements along some axes, softmax among them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TypeAlias

from tempra.errors import ModelError
from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.importer.registry import AxesInput, Ints, importer
from tempra.importer.standard.axes import are_numbers, chosen_size, marks, squeezed
from tempra.importer.standard.tensor.indexing import positions
from tempra.importer.standard.tensor.movement import flatten
from tempra.symbolic import dims
from tempra.symbolic.dims import Shape
from tempra.symbolic.dtypes import F64, I64, computed_as, is_float

Combine: TypeAlias = Callable[[Value, Ints], Value]


def _widened(combine: Combine, *, needs_floats: bool = False) -> Combine:
    """Steps between the elements and the result are not rounded to a narrow type."""

    def widened(x: Value, axes: Ints) -> Value:
        wide = F64 if needs_floats and not is_float(x.dtype) else computed_as(x.dtype)
        return combine(x.cast(wide), axes).as_result(x.dtype)

    return widened


def lp_norm(x: Value, order: int, total: Callable[[Value], Value]) -> Value:
    """The norm of that order, where `total` sums whatever elements belong together."""
    if order < 1:
        raise ModelError(f"p = {order} must be positive")
    size = x.cast(computed_as(x.dtype)).map("abs")
    if order <= 2:
        return total(size) if order == 1 else total(size * size).map("sqrt")
    return total(size.map("pow", order)).map("pow", 1 / order)


def _energy(x: Value, axes: Ints) -> Value:
    return (x * x).reduce("add", axes)


def _log_sum_exp(x: Value, axes: Ints) -> Value:
    peak = x.reduce("max", axes)
    shift = (peak.map("abs") < float("inf")).select(peak, 0)
    return (x - shift).map("exp").reduce("add", axes).map("log") + shift


_REDUCTIONS: dict[str, Combine] = {
    "ReduceSum": lambda x, axes: x.reduce("add", axes),
    "ReduceProd": lambda x, axes: x.reduce("mul", axes),
    "ReduceMax": lambda x, axes: x.reduce("max", axes),
    "ReduceMin": lambda x, axes: x.reduce("min", axes),
    "ReduceMean": _widened(Value.mean),
    "ReduceL1": lambda x, axes: x.map("abs").reduce("add", axes),
    "ReduceL2": _widened(lambda x, axes: _energy(x, axes).map("sqrt"), needs_floats=True),
    "ReduceSumSquare": _widened(_energy),
    "ReduceLogSum": _widened(lambda x, axes: x.reduce("add", axes).map("log"), needs_floats=True),
    "ReduceLogSumExp": _widened(_log_sum_exp, needs_floats=True),
}


def _reduction(
    combine: Combine,
    x: Value,
    axes: AxesInput = (),
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    """`axes` is a list or a tensor. If the result keeps its rank, their number may be free."""
    if isinstance(axes, Value) and keepdims and not axes.type.is_static:
        reduced, count = _marks_of_any_number(axes, x.rank, not noop_with_empty_axes), 0
    else:
        axes = x.graph.sizes(axes) if isinstance(axes, Value) else axes
        axes = axes if axes or noop_with_empty_axes else tuple(range(x.rank))
        reduced, count = marks(x.graph, axes, x.rank), len(axes)
    kept = tuple(chosen_size([mark], [1], n) for mark, n in zip(reduced, x.shape, strict=True))
    if are_numbers(reduced):
        result = combine(x, tuple(axis for axis, mark in enumerate(reduced) if mark == 1))
    else:  # Each axis is split into a kept part and a reduced part, one of which has size 1.
        spans = (chosen_size([mark], [n], 1) for mark, n in zip(reduced, x.shape, strict=True))
        pairs = x.reshape(*itertools.chain(*zip(kept, spans, strict=True)))
        result = combine(pairs, tuple(range(1, pairs.rank, 2)))
    return result.reshape(*(kept if keepdims else squeezed(kept, reduced, count)))


def _marks_of_any_number(axes: Value, rank: int, empty_means_all: bool) -> Shape:
    """For each axis of a tensor, the condition that it is among `axes`."""
    listed, every = axes.reshape(axes.size).cast(I64), axes.graph.iota(rank).along(0, 2)
    message = f"axis {{value}} is out of range for a tensor of rank {rank}"
    listed = listed.checked((listed >= -rank) & (listed < rank), message)
    is_named = (listed.map("eq", every) | listed.map("eq", every - rank)).reduce("max", [1])
    is_all = axes.graph.dimensions(axes.size).map("eq", 0) & empty_means_all
    return axes.graph.sizes((is_named | is_all).reshape(rank))


def arg_extreme(
    function: str, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    size = x.shape[x.axis(axis)]
    x.graph.require(dims.is_at_most(1, size), f"axis {axis} of {{}} is empty", x.shape)
    result = _place_of(function, x, axis, last=bool(select_last_index))
    return result if keepdims else result.without([axis])


def _place_of(function: str, x: Value, axis: int, *, last: bool = False) -> Value:
    # If there is a NaN, the extreme is NaN and equals nothing: the NaNs are chosen.
    is_extreme = x.map("eq", x.reduce(function, [axis])) | ~x.map("eq", x)
    if last:
        return is_extreme.select(positions(x, axis), 0).reduce("max", [axis])
    return is_extreme.select(positions(x, axis), x.shape[axis]).reduce("min", [axis])


for _operator, _combine in _REDUCTIONS.items():
    importer(_operator)(functools.partial(_reduction, _combine))
importer("ArgMax")(functools.partial(arg_extreme, "max"))
importer("ArgMin")(functools.partial(arg_extreme, "min"))


@importer("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return _reduction(_widened(Value.mean), x, tuple(range(2, x.rank)), noop_with_empty_axes=1)


@importer("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return x.reduce("max", range(2, x.rank))


@importer("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return lp_norm(x, p, lambda terms: terms.reduce("add", range(2, x.rank))).as_result(x.dtype)


# Softmax. Before opset 13, all the axes from `axis` onwards are normalized together.


@importer("Softmax", since=13)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return x.apply(p.Softmax(x.axis(axis)))


@importer("Softmax")
def softmax_1(x: Value, *, axis: int = 1) -> Value:
    is_last = x.axis(axis) == x.rank - 1
    return softmax(x if is_last else flatten(x, axis=axis)).reshape(*x.shape)


@importer("LogSoftmax", since=13)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    shifted = x - x.reduce("max", [axis])
    return shifted - shifted.map("exp").reduce("add", [axis]).map("log")


@importer("LogSoftmax")
def log_softmax_1(x: Value, *, axis: int = 1) -> Value:
    return log_softmax(flatten(x, axis=x.axis(axis))).reshape(*x.shape)


@importer("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    return positions(x, axis).map("eq", _place_of("max", x, axis)).cast(x.dtype)


@importer("Hardmax")
def hardmax_1(x: Value, *, axis: int = 1) -> Value:
    return hardmax(flatten(x, axis=x.axis(axis))).reshape(*x.shape)
