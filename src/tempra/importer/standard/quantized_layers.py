"""Operators on quantized tensors: ONNX's own, and those that ONNX Runtime's quantizers write.

Most mean a float operator between a dequantization and a quantization, and are imported so. A
later pass gives their products to the integer kernels, as it does for a Q/DQ model.
"""

from __future__ import annotations

from tempra.errors import ModelError, ShapeError
from tempra.graph import dims
from tempra.graph import primitives as p
from tempra.graph.dtypes import F32, I8, I32, U8
from tempra.graph.quantized import dequantize, integer_product, quantize
from tempra.graph.value import Value
from tempra.importer.registry import Ints, importer, one_of
from tempra.importer.standard.layers import conv, gemm, matmul
from tempra.importer.standard.pooling import average_pool
from tempra.importer.standard.quantization import dequantize_linear, dynamic_quantize_linear, spread

# Integer results


@importer("MatMulInteger", since=10)
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    _check_bytes(a, b)
    left, right = a if a.rank > 1 else a.reshape(1, a.size), b if b.rank > 1 else b.along(0, 2)
    a_zero, b_zero = _for_rows(a_zero or a.like(0)), _for_columns(b_zero or b.like(0))
    product = integer_product(p.MatMul(), left, a_zero, right, b_zero)
    return product.without([axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1])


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
        x.graph.apply(p.Input(x.type, "")),  # only the windows are wanted, so it must not fold
        weights,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    ).op
    assert isinstance(op, p.Conv)
    weights_zero = spread(weights_zero or weights.like(0), weights, 0)
    return integer_product(op, x, (x_zero or x.like(0)).reshape(), weights, weights_zero)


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
    scale = _for_rows(a_scale).cast(F32) * _for_columns(b_scale).cast(F32)
    result = dequantize(matmul_integer(a, b, a_zero, b_zero), scale).cast(a_scale.dtype)
    return result + bias if bias else result


@importer("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    q, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(q, b, scale, b_scale, zero, b_zero, bias)


def _check_bytes(*operands: Value) -> None:
    for x in operands:
        if x.dtype not in (I8, U8) or x.rank == 0:
            raise ModelError(f"expected a tensor of int8 or uint8, not {x.type}")


def _for_rows(parameter: Value) -> Value:
    if parameter.size == 1:
        return parameter.reshape()
    return parameter.along(0, 2) if parameter.rank == 1 else parameter


def _for_columns(parameter: Value) -> Value:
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
    left = dequantize(a, _for_rows(a_scale), _for_rows(a_zero))
    right = dequantize(b, _for_columns(b_scale), _for_columns(b_zero))
    return quantize(matmul(left, right), _for_rows(scale), _for_rows(zero))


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
        _real(x, x_scale, x_zero),
        dequantize_linear(weights, weights_scale, weights_zero, axis=0),
        bias and dequantize(bias.cast(I32), x_scale.reshape() * weights_scale),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _stepped(result, scale, zero, x)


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
    left = _real(a, a_scale, a_zero)
    result = gemm(left, right, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _stepped(result, scale, zero, a) if scale else result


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
        result = _real(a, a_scale, a_zero).map(function, _real(b, b_scale, b_zero))
        return _stepped(result, scale, zero, a)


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
    return _stepped(_real(x, x_scale, x_zero).map("sigmoid"), scale, zero, x)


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
    real = _real(x, x_scale, x_zero)
    return _stepped((real < 0).select(real * alpha, real), scale, zero, x)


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
    real, axis = _real(x, x_scale, x_zero), x.axis(axis)
    if opset < 13:  # all the axes from `axis` onwards are normalized together
        real = real.reshape(*x.shape[:axis], dims.product(x.shape[axis:]))
    return _stepped(real.apply(p.Softmax(axis)).reshape(*x.shape), scale, zero, x)


@importer("com.microsoft.QLinearConcat")
def qlinear_concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    if not triples or len(triples) % 3:
        raise ModelError("each tensor must come with its scale and its zero point")
    first, *others = (_real(*triples[n : n + 3]) for n in range(0, len(triples), 3))
    return _stepped(first.concat(axis, *others), scale, zero, triples[0])


@importer("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: int = 0
) -> Value:
    space = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return _stepped(_real(x, x_scale, x_zero).mean(space), scale, zero, x)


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
    one_of("channels_last", channels_last, {0: None})
    result = average_pool(
        _real(x, x_scale, x_zero),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _stepped(result, scale, zero, x)


def _real(q: Value | None, scale: Value | None, zero: Value | None) -> Value:
    if q is None or scale is None:
        raise ModelError("an input or its scale is missing")
    return dequantize(q, scale.reshape(), zero and zero.reshape())


def _stepped(x: Value, scale: Value | None, zero: Value | None, like: Value) -> Value:
    if scale is None:
        raise ModelError("the scale of its result is missing")
    return quantize(x, scale.reshape(), (zero or like.like(0)).reshape())


# Quantized weights alone


@importer("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # permits rounding the activations, which Tempra never does here
) -> Value:
    """Each column of weights is cut into blocks, whose codes are packed from the low bits up."""
    one_of("bits", bits, dict.fromkeys((2, 4, 8)))
    if min(K, N, block_size) < 1 or packed.dtype != U8:
        raise ShapeError(f"K, N and block_size must be positive, and {packed.type} must be uint8")
    blocks = -(-K // block_size)

    def unpacked(x: Value, count: int) -> Value:
        x = x.reshape(N, -(-count * bits // 8), 1)
        shifts = x.graph.constant(range(0, 8, bits), U8)
        codes = x.map("shr", shifts) & (2**bits - 1) if bits < 8 else x
        return codes.reshape(N, codes.shape[1] * codes.shape[2]).slice(1, 0, count)

    def for_each_weight(x: Value) -> Value:
        x = x.reshape(N, blocks)
        return (
            x.apply(p.Gather(1), groups.slice(0, 0, K)) if groups else spread(x, q, 1, block_size)
        )

    q = unpacked(packed, blocks * block_size).slice(1, 0, K)
    if zeros is None:
        weights = dequantize(q, for_each_weight(scales), q.like(2 ** (bits - 1)))
    else:
        zeros = for_each_weight(unpacked(zeros, blocks) if zeros.dtype == U8 else zeros)
        weights = dequantize(q.cast(zeros.dtype), for_each_weight(scales), zeros)
    result = matmul(a, weights.cast(a.dtype).swap_last())
    return result + bias if bias else result
