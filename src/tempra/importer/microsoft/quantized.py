"""The operators that ONNX Runtime's quantizers write, besides the standard's own."""

from __future__ import annotations

from tempra.errors import ModelError
from tempra.graph import primitives as p
from tempra.graph.quantized import dequantize
from tempra.graph.value import Value
from tempra.importer.registry import Ints, importer
from tempra.importer.standard.math.pointwise import leaky_relu
from tempra.importer.standard.nn.layers import gemm
from tempra.importer.standard.nn.pooling import average_pool
from tempra.importer.standard.quantized.conversions import (
    dequantize_linear,
    dynamic_quantize_linear,
)
from tempra.importer.standard.quantized.layers import (
    as_real,
    as_steps,
    for_columns,
    for_rows,
    matmul_integer,
)
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F32

# Products of integers, with real results


@importer("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    scale = for_rows(a_scale).cast(F32) * for_columns(b_scale).cast(F32)
    result = dequantize(matmul_integer(a, b, a_zero, b_zero), scale).cast(a_scale.dtype)
    return result + bias if bias else result


@importer("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    q, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(q, b, scale, b_scale, zero, b_zero, bias)


# Real operators between a dequantization and a quantization


@importer("com.microsoft.QGemm")
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Value:
    right = dequantize_linear(b, b_scale, b_zero, axis=0 if transB else 1)
    bias = c and dequantize(c, a_scale.reshape() * b_scale)
    left = as_real(a, a_scale, a_zero)
    result = gemm(left, right, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return as_steps(result, scale, zero, a) if scale else result


def _binary(function: str) -> None:
    @importer(f"com.microsoft.QLinear{function.title()}")
    def binary(
        a: Value,
        a_scale: Value,
        a_zero: Value | None = None,
        b: Value | None = None,
        b_scale: Value | None = None,
        b_zero: Value | None = None,
        scale: Value | None = None,
        zero: Value | None = None,
    ) -> Value:
        result = as_real(a, a_scale, a_zero).map(function, as_real(b, b_scale, b_zero))
        return as_steps(result, scale, zero, a)


_binary("add")
_binary("mul")


@importer("com.microsoft.QLinearSigmoid")
def qlinear_sigmoid(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
) -> Value:
    return as_steps(as_real(x, x_scale, x_zero).map("sigmoid"), scale, zero, x)


@importer("com.microsoft.QLinearLeakyRelu")
def qlinear_leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return as_steps(leaky_relu(as_real(x, x_scale, x_zero), alpha=alpha), scale, zero, x)


@importer("com.microsoft.QLinearSoftmax")
def qlinear_softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    axis: int = -1,
    opset: int,
) -> Value:
    real, axis = as_real(x, x_scale, x_zero), x.axis(axis)
    if opset < 13:  # All the axes from `axis` onwards are normalized together.
        real = real.reshape(*x.shape[:axis], dims.product(x.shape[axis:]))
    return as_steps(real.apply(p.Softmax(axis)).reshape(*x.shape), scale, zero, x)


@importer("com.microsoft.QLinearConcat")
def qlinear_concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    if not triples or len(triples) % 3:
        raise ModelError("each tensor must come with its scale and its zero point")
    first, *others = (as_real(*triples[n : n + 3]) for n in range(0, len(triples), 3))
    return as_steps(first.concat(axis, *others), scale, zero, triples[0])


@importer("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: int = 0
) -> Value:
    space = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return as_steps(as_real(x, x_scale, x_zero).mean(space), scale, zero, x)


@importer("com.microsoft.QLinearAveragePool")
def qlinear_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    channels = -1 if channels_last else 1
    result = average_pool(
        as_real(x, x_scale, x_zero).moved(channels, 1),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return as_steps(result.moved(1, channels), scale, zero, x)


@importer("com.microsoft.QLinearWhere")
def qlinear_where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    chosen = condition.select(as_real(a, a_scale, a_zero), as_real(b, b_scale, b_zero))
    return as_steps(chosen, scale, zero, a)
