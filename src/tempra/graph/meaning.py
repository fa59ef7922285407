"""What each primitive computes, in NumPy. This serves constant folding and tests, never a run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tempra.errors import ModelError, ShapeError
from tempra.graph import primitives as p
from tempra.graph.encoded import Decode
from tempra.graph.serial import Serial
from tempra.symbolic import scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, Array, computed_as, extremes, is_float, saturated, summed_as
from tempra.symbolic.functions import FUNCTIONS, compute, convert

Sizes = Callable[[Dim], int]


def meaning(op: p.Op, inputs: Sequence[Array], size: Sizes) -> Array:
    """The result of `op`. `size` gives the values of dimensions."""
    with np.errstate(all="ignore"):
        return np.asarray(_meaning(op, list(inputs), size))


def _meaning(op: p.Op, inputs: list[Array], size: Sizes) -> Any:
    match op, inputs:
        case Serial(), _:
            return op.meaning(size, *inputs)
        case p.Iota(extent), []:
            return np.arange(size(extent), dtype=np.int64)
        case p.Map(function), _:
            if function in ("div", "rem") and not is_float(inputs[1].dtype) and not inputs[1].all():
                raise ModelError("integer division by zero")
            return compute(function, *inputs)
        case p.Cast(dtype), [x]:
            return convert(x, dtype)
        case p.Reinterpret(dtype), [x]:
            return x.view(dtype)
        case p.Assert(message), [x, holds]:
            if not holds.all():
                raise ModelError(message.format(value=x[~holds][0]))
            return x
        case p.Quantize(), [x, scale, zero]:
            steps = x / scale if is_float(zero.dtype) else np.rint(x / scale)
            return saturated(np.where(zero == 0, steps, steps + zero.astype(F32)), zero.dtype)
        case p.Dequantize(), [q, scale, zero]:
            return (q.astype(F32) - zero.astype(F32)) * scale
        case Decode(), _:
            return op.meaning(*inputs)
        case p.Reshape(shape), [x]:
            return x.reshape([size(dim) for dim in shape])
        case p.Transpose(perm), [x]:
            return x.transpose(perm)
        case p.Broadcast(shape), [x]:
            return np.broadcast_to(x, np.broadcast_shapes(x.shape, [size(dim) for dim in shape]))
        case p.Slice(axis, start, count, step), [x]:
            return x.take(size(start) + step * np.arange(size(count)), axis)
        case p.Concat(axis), _:
            return np.concatenate(inputs, axis)
        case p.Pad(), [x, *fill]:
            return _pad(x, [*map(size, op.before)], [*map(size, op.after)], op.mode, *fill)
        case p.Update(), [target, values, starts]:
            return _update(op, target, values, starts, size(op.length))
        case p.Gather(axis), [x, *indices]:
            try:
                key: Any = (*[slice(None)] * axis, *indices, ...)
                return x[key]
            except IndexError as error:
                raise ShapeError(str(error)) from None
        case p.Reduce(function, axes), [x]:
            return _reduce(function, x, axes).astype(x.dtype)
        case p.Softmax(axis), [x]:
            return _softmax(_wide(x), axis).astype(x.dtype)
        case p.Normalize(axes, epsilon, centred), [x]:
            wide = _wide(x) - (_wide(x).mean(axes, keepdims=True) if centred else 0)
            return (wide / np.sqrt((wide**2).mean(axes, keepdims=True) + epsilon)).astype(x.dtype)
        case p.Pool(function, windows), [x]:
            nothing = 0 if function == "add" else extremes(x.dtype)[0]
            stacked = np.stack([view for _, view in _taps(x, windows, size, nothing)])
            return _reduce(function, stacked, (0,))[0].astype(x.dtype)
        case p.MatMul(), [a, b]:
            return (_factor(a) @ _factor(b)).astype(summed_as(a.dtype))
        case p.Conv(windows, groups), [x, weights]:
            sums = _convolve(_factor(x), _factor(weights), windows, groups, size)
            return sums.astype(summed_as(x.dtype))
        case p.Attention(score, zero_if_undefined, zero_if_masked), [q, k, v, *extras]:
            scores = _pointwise(score, [_wide(q) @ _wide(k).swapaxes(-1, -2), *extras])
            weights = _softmax(scores, -1)
            weights = np.nan_to_num(weights) if zero_if_undefined else weights
            if zero_if_masked:
                weights = np.where((scores == -np.inf).all(-1, keepdims=True), 0, weights)
            return (weights @ _wide(v)).astype(q.dtype)
    raise AssertionError(f"{op} has no meaning of its own")


def _wide(x: Array) -> Array:
    return x.astype(computed_as(x.dtype))


def _factor(x: Array) -> Array:
    return x.astype(computed_as(summed_as(x.dtype)))


def _reduce(function: str, x: Array, axes: tuple[int, ...]) -> Array:
    ufunc: Any = FUNCTIONS[function].meaning
    start = scalar.known(scalar.identity(function, x.dtype))
    return np.asarray(ufunc.reduce(_wide(x), axes, keepdims=True, initial=start))


def _softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def _update(op: p.Update, target: Array, values: Array, starts: Array, length: int) -> Array:
    target, values = (np.moveaxis(x, op.axis, 1) for x in (target, values))
    result = np.zeros((len(target), length, *target.shape[2:]), target.dtype)
    result[:, : target.shape[1]] = target
    for sample, new, start in zip(result, values, starts.tolist(), strict=True):
        if op.truncates:
            sample[max(start, 0) :] = 0
        if start >= 0 and (op.wraps or start + len(new) <= length):
            sample[(start + np.arange(len(new))) % max(length, 1)] = new
    return np.moveaxis(result, 1, op.axis)


def _pad(x: Array, before: list[int], after: list[int], mode: Any, fill: Any = None) -> Array:
    if not before:
        return x
    pads = list(zip(before, after, strict=True))
    options = {"constant_values": fill} if mode == "constant" else {}
    x = np.pad(x, np.maximum(pads, 0), mode, **options)
    return x[
        tuple(slice(max(-a, 0), n - max(-b, 0)) for n, (a, b) in zip(x.shape, pads, strict=True))
    ]


def _taps(
    x: Array, windows: Sequence[p.Window], size: Sizes, fill: float
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each tap of the window, the element that it reads for every output."""
    before = [size(window.before) for window in windows]
    after = [size(window.reach) - n for window, n in zip(windows, x.shape[2:], strict=True)]
    padded = _pad(x, [0, 0, *before], [0, 0, *after], "constant", fill)
    for tap in itertools.product(*(range(window.size) for window in windows)):
        view = padded
        for axis, (window, t) in enumerate(zip(windows, tap, strict=True), 2):
            view = view.take(
                np.arange(size(window.outputs)) * window.stride + t * window.dilation, axis
            )
        yield tap, view


def _convolve(x: Array, w: Array, windows: Sequence[p.Window], groups: int, size: Sizes) -> Array:
    total: Any = 0
    for tap, view in _taps(x, windows, size, 0):
        grouped = view.reshape(len(x), groups, w.shape[1], *view.shape[2:])
        key: Any = (..., *tap)
        filters = w[key].reshape(groups, len(w) // groups, w.shape[1])
        total = total + np.einsum("ngc...,gkc->ngk...", grouped, filters)
    return np.asarray(total).reshape(len(x), len(w), *total.shape[3:])


def _pointwise(expression: scalar.Scalar, arguments: Sequence[Array]) -> Array:
    values: dict[scalar.Scalar, Array] = {}
    for node in scalar.walk(expression):
        operands = [values[operand] for operand in node.operands]
        match node:
            case scalar.Argument(number=number):
                values[node] = convert(arguments[number], node.dtype)
            case scalar.Apply(function="cast"):
                values[node] = convert(operands[0], node.dtype)
            case scalar.Apply(function=function):
                values[node] = compute(function, *operands)
            case _:
                values[node] = np.asarray(scalar.known(node))
    return values[expression]
