"""The tensor operations of fused plugins.

They follow NumPy in broadcasting and in meaning. Two tensors must have the same type, and a
Python number takes the type of the tensor beside it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tempra.plugins.failures import PluginError
from tempra.plugins.symbolic import (
    RECORDER,
    Operand,
    Size,
    Tensor,
    alike,
    as_element,
    as_whole,
    combined,
    concatenate,
    constant,
    is_number,
    onnx,
    vector_of,
)

__all__ = [
    "Tensor", "abs", "arange", "ceil", "clip", "concatenate", "constant", "cos", "erf", "exp",
    "floor", "log", "loop", "max_over", "maximum", "minimum", "onnx", "round", "sigmoid", "sign",
    "sin", "softmax", "softplus", "sqrt", "sum_over", "tanh", "where",
]  # fmt: skip


def _unary(operator: str) -> Callable[[Tensor], Tensor]:
    return lambda x: onnx(operator, x)


abs, sign, floor, ceil, round = map(_unary, ("Abs", "Sign", "Floor", "Ceil", "Round"))
exp, log, sqrt, sin, cos, erf = map(_unary, ("Exp", "Log", "Sqrt", "Sin", "Cos", "Erf"))
tanh, sigmoid, softplus = map(_unary, ("Tanh", "Sigmoid", "Softplus"))


def maximum(a: Operand, b: Operand) -> Tensor:
    return combined("Max", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return combined("Min", a, b)


def clip(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return onnx("Where", condition, *alike(a, b))


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return onnx("Softmax", x, axis=axis)


def arange(count: Size) -> Tensor:
    return onnx("Range", 0, count, 1)


# Loop bodies. A body runs once, on tensors that hold every value of its indices.


def loop(shape: Sequence[Size], body: Callable[..., Operand]) -> Tensor:
    """The tensor whose element [i, j, ...] is `body(i, j, ...)`."""
    if RECORDER.get().loop_axes:
        raise PluginError(
            "a loop cannot be made inside another", hint="make it first, and index it"
        )
    return onnx("Expand", _within(shape, body), vector_of(shape))


def sum_over(count: Size, body: Callable[[Tensor], Operand]) -> Tensor:
    """The sum of `body(k)` for k from 0 up to but excluding `count`."""
    return as_element(_over(count, body).sum(0))


def max_over(count: Size, body: Callable[[Tensor], Operand]) -> Tensor:
    return as_element(_over(count, body).max(0))


def _over(count: Size, body: Callable[[Tensor], Operand]) -> Any:
    return onnx(
        "Expand", _within([count], body), vector_of([count, *[1] * RECORDER.get().loop_axes])
    )


def _within(shape: Sequence[Size], body: Callable[..., Operand]) -> Tensor:
    """New indices get axes before those of the loops around them."""
    recorder = RECORDER.get()
    outer = recorder.loop_axes
    recorder.loop_axes = total = outer + len(shape)
    try:
        ones = ([1] * (total - axis - 1) for axis in range(len(shape)))
        result = body(*(as_element(arange(size).reshape(size, *next(ones))) for size in shape))
    finally:
        recorder.loop_axes = outer
    result = result if isinstance(result, Tensor) else constant(result)
    if not is_number(result):
        raise PluginError("a loop's body must give one element", hint="index every axis")
    return as_whole(result)
