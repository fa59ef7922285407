"""The operators that ONNX Runtime's optimizers fuse layers into, apart from attention."""

from __future__ import annotations

from tempra.errors import ModelError
from tempra.graph.value import Value
from tempra.importer.registry import Floats, Ints, find_importer, importer, one_of
from tempra.importer.standard.math import pointwise
from tempra.importer.standard.nn.layers import conv, gemm, matmul
from tempra.importer.standard.nn.normalizations import layer_norm, rms_norm
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F32, I32, computed_as

# What may follow a product, and the attributes that its parameters stand for.
_ACTIVATIONS = {
    **dict.fromkeys(
        ["Identity", "Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"], ()
    ),
    **dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}

# Normalizations


@importer("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    wide = x.cast(computed_as(x.dtype))
    power = (wide * wide).mean(range(x.axis(axis), x.rank))
    factor = 1 / (power + epsilon).map("sqrt")
    return rms_norm(x, scale, axis=axis, epsilon=epsilon), factor.cast(F32)


@importer("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _biased(x, bias) + skip
    return *layer_norm(total, scale, shift, epsilon=epsilon), total


@importer("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _biased(x, bias) + skip
    result, factor = simplified_layer_norm(total, scale, epsilon=epsilon)
    return result, factor.like(0).stretched(*factor.shape), factor, total


def _biased(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


@importer("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    places: Value | None = None,
    segments: Value | None = None,
    scale: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # The node's outputs already tell whether lengths are wanted.
) -> tuple[Value, Value, Value]:
    if words is None or places is None or scale is None:
        raise ModelError("it needs word_embedding, position_embedding and gamma")
    ids.require_rank(2)
    positions = ids.graph.iota(ids.shape[1]) if positions is None else positions
    total = words.gather(0, ids) + places.gather(0, positions)
    if segments is not None and segment_ids is not None:
        total += segments.gather(0, segment_ids)
    return *normalized_embeddings(total, scale, shift, mask, epsilon), total


def normalized_embeddings(
    total: Value, scale: Value, shift: Value | None, mask: Value | None, epsilon: float
) -> tuple[Value, Value]:
    """The sum of the embeddings normalized, and the number of ones in each sample's mask."""
    flags = total.graph.constant(0, I32).stretched(*total.shape[:2]) if mask is None else mask
    lengths = flags.map("eq", 1).cast(I32).reduce("add", [1]).without([1])
    return layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths


# Activations


@importer("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    return pointwise.gelu(_biased(x, bias))


@importer("com.microsoft.FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return pointwise.gelu(_biased(x, bias), approximate="tanh")


@importer("com.microsoft.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return pointwise.swish(x, alpha=alpha)


# Products


@importer("com.microsoft.FusedConv")
def fused_conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "Identity",
    activation_params: Floats = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    result = conv(
        x,
        weights,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _activated(_biased(result, residual), activation, *activation_params)


@importer("com.microsoft.FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "Identity",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Value:
    result = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = (activation_alpha, activation_beta, activation_gamma)
    return _activated(result, activation, *(x for x in given if x is not None))


def _activated(x: Value, activation: str, *settings: float) -> Value:
    names = one_of("activation", activation, _ACTIVATIONS)
    convert = find_importer(activation, 7)
    assert convert is not None
    if len(settings) != len(names):
        raise ModelError(f"{activation} takes {len(names)} parameter(s), not {list(settings)}")
    result: Value = convert(x.graph, [x], dict(zip(names, settings, strict=True)), 1)[0]
    return result


@importer("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
    transBatchA: int = 0,  # noqa: N803
    transBatchB: int = 0,  # noqa: N803
) -> Value:
    def arranged(x: Value, swaps: int, batch_follows: int) -> Value:
        if batch_follows and x.rank > 2:
            x = x.transpose(*range(1, x.rank - 1), 0, x.rank - 1)
        return x.swap_last() if swaps and x.rank > 1 else x

    product = matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return product if alpha == 1 else product * alpha


# Convolutions over time


@importer("com.microsoft.CausalConvWithState")
def causal_conv_with_state(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> tuple[Value, Value]:
    """A depthwise convolution of [batch, channels, time]. The state is the end of its input."""
    one_of("ndim", ndim, {1: None})
    one_of("channels_last", channels_last, {0: None})
    one_of("state_window", state_window, {0: None})
    is_gated = one_of("activation", activation, {"none": False, "silu": True, "swish": True})
    for tensor in (x, weights):
        tensor.require_rank(3)
    history = (weights.shape[2] - 1) * dilation
    whole = x.padded(2, history, 0) if past is None else past.concat(2, x)
    result = conv(whole, weights, bias, dilations=(dilation,), group=dims.typical(weights.shape[0]))
    result = result.no_larger_than(x)
    return pointwise.swish(result) if is_gated else result, whole.slice(2, x.shape[2], history)
