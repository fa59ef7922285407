"""Products of quantized tensors.

Those with scales are imported as a float operator between a dequantization and a quantization. A
later pass gives their products to the integer kernels, as it does for a Q/DQ model.
"""

from __future__ import annotations

from tempra.errors import ModelError
from tempra.graph import primitives as p
from tempra.graph.quantized import dequantize, integer_product, quantize
from tempra.graph.value import Value
from tempra.importer.registry import Ints, importer
from tempra.importer.standard.nn.layers import as_matrices, conv, matmul
from tempra.importer.standard.quantized.conversions import dequantize_linear, spread
from tempra.symbolic.dtypes import I8, I32, U8

# Integer results


@importer("MatMulInteger", since=10)
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    _check_bytes(a, b)
    a_zero, b_zero = for_rows(a_zero or a.like(0)), for_columns(b_zero or b.like(0))
    return as_matrices(a, b, lambda x, y: integer_product(p.MatMul(), x, a_zero, y, b_zero))


@importer("ConvInteger", since=10)
def conv_integer(
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    _check_bytes(x, weights)
    op = conv(
        # Only the windows are wanted, and a placeholder keeps the operation from folding.
        x.graph.apply(p.Input(x.type, "")),
        weights,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    ).op
    if not isinstance(op, p.Conv):
        raise ModelError(f"the kernel of {weights.type} must have a fixed size")
    weights_zero = spread(weights_zero or weights.like(0), weights, 0)
    return integer_product(op, x, (x_zero or x.like(0)).reshape(), weights, weights_zero)


def _check_bytes(*operands: Value) -> None:
    for x in operands:
        if x.dtype not in (I8, U8) or x.rank == 0:
            raise ModelError(f"expected a tensor of int8 or uint8, not {x.type}")


def for_rows(parameter: Value) -> Value:
    if parameter.size == 1:
        return parameter.reshape()
    return parameter.along(0, 2) if parameter.rank == 1 else parameter


def for_columns(parameter: Value) -> Value:
    return parameter.reshape() if parameter.size == 1 else parameter


# Quantized results


@importer("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    left = dequantize(a, for_rows(a_scale), for_rows(a_zero))
    right = dequantize(b, for_columns(b_scale), for_columns(b_zero))
    return quantize(matmul(left, right), for_rows(scale), for_rows(zero))


@importer("QLinearConv", since=10)
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    result = conv(
        as_real(x, x_scale, x_zero),
        dequantize_linear(weights, weights_scale, weights_zero, axis=0),
        bias and dequantize(bias.cast(I32), x_scale.reshape() * weights_scale),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return as_steps(result, scale, zero, x)


def as_real(q: Value | None, scale: Value | None, zero: Value | None) -> Value:
    if q is None or scale is None:
        raise ModelError("an input or its scale is missing")
    return dequantize(q, scale.reshape(), zero and zero.reshape())


def as_steps(x: Value, scale: Value | None, zero: Value | None, like: Value) -> Value:
    if scale is None:
        raise ModelError("the scale of its result is missing")
    return quantize(x, scale.reshape(), (zero or like.like(0)).reshape())
