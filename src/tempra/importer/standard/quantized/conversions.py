"""Operators that take tensors to narrow types and back."""

from __future__ import annotations

from tempra.errors import ModelError
from tempra.graph import primitives as p
from tempra.graph.encoded import Encoding
from tempra.graph.quantized import dequantize, quantize
from tempra.graph.value import Value
from tempra.importer.registry import element_type, importer, one_of
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F32, U8, DType, is_added, is_float, limits, named

_POWER_OF_TWO = named("float8_e8m0fnu")


@importer("QuantizeLinear", since=10)
@importer("com.microsoft.QuantizeLinear")
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else zero.dtype if zero else U8
    if zero and zero.dtype != dtype:
        raise ModelError(f"output_dtype is {dtype}, but the zero point is {zero.dtype}")
    scale = spread(scale, x, axis, block_size).cast(F32)
    zero = spread(zero, x, axis, block_size) if zero else x.graph.constant(0, dtype)
    if precision and (division := element_type(precision)) != F32:
        x, scale = (x.cast(F32) / scale).cast(division), scale.like(1)
    if is_float(dtype) and not saturate:
        return (x.cast(F32) / scale + zero.cast(F32)).cast(dtype)
    return quantize(x, scale, zero)


@importer("DequantizeLinear", since=10)
@importer("com.microsoft.DequantizeLinear")
def dequantize_linear(
    q: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    zeros = zero and spread(zero, q, axis, block_size)
    result = dequantize(q, spread(scale, q, axis, block_size), zeros)  # It checks the operands.
    result = encoded_in_blocks(q, scale, zero, axis, block_size) or result
    if output_dtype:
        return result.cast(element_type(output_dtype))
    return result if scale.dtype == _POWER_OF_TWO else result.cast(scale.dtype)


def encoded_in_blocks(
    q: Value, scale: Value, zero: Value | None, axis: int, block_size: int
) -> Value | None:
    """A constant matrix that is quantized in blocks, as a weight that can stay narrow."""
    if q.rank != 2 or not q.is_constant or block_size < 1:
        return None

    def as_rows(x: Value) -> Value:
        return x.swap_last() if q.axis(axis) == 0 else x

    zeros = as_rows(zero) if zero else q.like(0)
    encoding = Encoding.of_numbers(as_rows(q), block_size, as_rows(scale), zeros)
    return encoding and as_rows(encoding.decoded().swap_last())


@importer("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    return quantized_by_range(x, 0)


def quantized_by_range(x: Value, batch_axes: int) -> tuple[Value, Value, Value]:
    """As uint8, with a scale and a zero point for each index along the first `batch_axes` axes."""

    def extreme(function: str) -> Value:
        """Each row is reduced first, so that threads can share the work."""
        rows = x.reduce(function, [-1]) if x.rank else x
        result = rows.reduce(function, range(batch_axes, x.rank))
        return (result if batch_axes else result.reshape()).map(function, 0)

    low = extreme("min")
    width = extreme("max") - low
    scale = width.map("eq", 0).select(1, width / 255)
    zero = quantize(-low, scale, x.graph.constant(0, U8))
    return quantize(x, scale, zero), scale, zero


def spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, for the tensor or an axis or each block, to broadcast with `x`."""
    if parameter.size == 1 and not block_size:
        return parameter.reshape()
    axis = x.axis(axis)
    if block_size < 0:
        raise ModelError(f"block_size = {block_size} must not be negative")
    blocks = dims.ceildiv(x.shape[axis], block_size or 1)
    expected = p.replaced(x.shape, axis, blocks) if block_size else (blocks,)
    message = f"a scale or zero point of {{}} does not fit axis {axis} of {{}}"
    x.graph.require_equal(parameter.shape, expected, message, parameter.shape, x.shape)
    if not block_size:
        return parameter.along(axis, x.rank)
    shape, count = parameter.shape, parameter.shape[axis]
    repeated = parameter.reshape(*p.replaced(shape, axis, count, 1))
    repeated = repeated.broadcast_to(*p.replaced(shape, axis, count, block_size))
    whole = repeated.reshape(*p.replaced(shape, axis, count * block_size))
    return whole.slice(axis, 0, x.shape[axis])


def converted(x: Value, dtype: DType, saturate: int, round_mode: str) -> Value:
    """ONNX's Cast, whose attributes bear only on 8-bit floats."""
    if dtype == x.dtype or not (is_added(dtype) and dtype.name.startswith("float8")):
        return x.cast(dtype)
    x = x.cast(F32).clip(*limits(dtype)) if saturate else x.cast(F32)
    if dtype != _POWER_OF_TWO:
        return x.cast(dtype)
    direction = one_of("round_mode", round_mode, {"up": 1, "down": -1, "nearest": 0})
    if not direction:
        return x.cast(dtype)
    nearest = x.map("min", limits(dtype)[1]).cast(dtype).cast(F32)
    is_wrong_side = nearest < x if direction > 0 else nearest > x
    return is_wrong_side.select(nearest * 2.0**direction, nearest).cast(dtype)
