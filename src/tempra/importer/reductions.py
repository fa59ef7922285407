"""Operators that combine the elements along some axes, and normalizations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

from tempra.errors import ModelError
from tempra.graph import dims
from tempra.graph import primitives as p
from tempra.graph.dtypes import computed_as
from tempra.graph.value import Value
from tempra.importer.indexing import positions
from tempra.importer.movement import flatten
from tempra.importer.registry import Ints, importer

Combine: TypeAlias = Callable[[Value, Ints], Value]


def _log_sum_exp(x: Value, axes: Ints) -> Value:
    peak = x.reduce("max", axes)
    shift = (peak.map("abs") < float("inf")).select(peak, 0)
    return (x - shift).map("exp").reduce("add", axes).map("log") + shift


_REDUCTIONS: dict[str, Combine] = {
    "ReduceSum": lambda x, axes: x.reduce("add", axes),
    "ReduceProd": lambda x, axes: x.reduce("mul", axes),
    "ReduceMax": lambda x, axes: x.reduce("max", axes),
    "ReduceMin": lambda x, axes: x.reduce("min", axes),
    "ReduceMean": Value.mean,
    "ReduceL1": lambda x, axes: x.map("abs").reduce("add", axes),
    "ReduceL2": lambda x, axes: (x * x).reduce("add", axes).map("sqrt"),
    "ReduceSumSquare": lambda x, axes: (x * x).reduce("add", axes),
    "ReduceLogSum": lambda x, axes: x.reduce("add", axes).map("log"),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduction(
    combine: Combine, x: Value, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    if not axes and not noop_with_empty_axes:
        axes = tuple(range(x.rank))
    result = combine(x.cast(computed_as(x.dtype)), axes).cast(x.dtype)
    return result if keepdims else result.without(axes)


def _arg_extreme(
    function: str, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    size = x.shape[x.axis(axis)]
    x.graph.require(dims.is_at_most(1, size), f"axis {axis} of {{}} is empty", x.shape)
    # If there is a NaN, the extreme is NaN and equals nothing: the NaNs are chosen.
    is_extreme = x.map("eq", x.reduce(function, [axis])).map("or", ~x.map("eq", x))
    if select_last_index:
        result = is_extreme.select(positions(x, axis), 0).reduce("max", [axis])
    else:
        result = is_extreme.select(positions(x, axis), size).reduce("min", [axis])
    return result if keepdims else result.without([axis])


for _operator, _combine in _REDUCTIONS.items():
    importer(_operator)(functools.partial(_reduction, _combine))
importer("ArgMax")(functools.partial(_arg_extreme, "max"))
importer("ArgMin")(functools.partial(_arg_extreme, "min"))


@importer("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return _reduction(Value.mean, x, tuple(range(2, x.rank)), noop_with_empty_axes=1)


@importer("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return x.reduce("max", range(2, x.rank))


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


# Normalizations. Their statistics are never in half precision, whatever `stash_type` says.


@importer("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    scaled = x.apply(p.Normalize(tuple(range(x.axis(axis), x.rank)), epsilon)) * scale
    return scaled if bias is None else scaled + bias


@importer("RMSNormalization", since=23)
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    axes = tuple(range(x.axis(axis), x.rank))
    return x.apply(p.Normalize(axes, epsilon, centred=False)).cast(scale.dtype) * scale


@importer("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    unit = x.apply(p.Normalize(tuple(range(x.axis(2), x.rank)), epsilon))
    return unit * scale.along(1, x.rank) + bias.along(1, x.rank)


@importer("GroupNormalization", since=21)
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    groups = x.reshape(
        *p.replaced(x.shape, x.axis(1), num_groups, x.shape[1] // max(num_groups, 1))
    )
    unit = groups.apply(p.Normalize(tuple(range(2, groups.rank)), epsilon)).reshape(*x.shape)
    return unit * scale.along(1, x.rank) + bias.along(1, x.rank)


@importer("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    if training_mode or not spatial:
        raise ModelError(
            "only the spatial form is supported, and not in training mode",
            hint="export the model in eval mode",
        )
    wide = computed_as(x.dtype)
    scale, bias, mean, variance = (v.cast(wide) for v in (scale, bias, mean, variance))
    factor = scale / (variance + epsilon).map("sqrt")
    shift, axis = bias - mean * factor, min(1, x.rank - 1)
    return (x.cast(wide) * factor.along(axis, x.rank) + shift.along(axis, x.rank)).cast(x.dtype)
