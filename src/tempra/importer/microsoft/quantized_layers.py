"""The fused layers that ONNX Runtime's `quantize_dynamic` writes."""

from __future__ import annotations

from collections.abc import Sequence

from tempra.errors import ModelError
from tempra.graph.value import Value
from tempra.importer.microsoft.attention import self_attention
from tempra.importer.microsoft.fused import normalized_embeddings
from tempra.importer.microsoft.quantized import matmul_integer_to_float
from tempra.importer.registry import Floats, Strings, importer, one_of
from tempra.importer.standard.nn.recurrent import Product, lstm
from tempra.importer.standard.quantized.conversions import quantized_by_range
from tempra.importer.standard.quantized.layers import as_real


@importer("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    w_scale: Value | None = None,
    w_zero: Value | None = None,
    r_scale: Value | None = None,
    r_zero: Value | None = None,
    *,
    activations: Strings = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> Sequence[Value]:
    """The input is quantized once, and each direction's hidden state at every step."""
    for weights in (w, r):
        weights.require_rank(3)
    return lstm(
        *(x, w.swap_last(), r.swap_last(), b, lengths, h, c, peepholes),
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
        times_w=_quantized_product(w_scale, w_zero),
        times_r=_quantized_product(r_scale, r_zero),
    )


def _quantized_product(scale: Value | None, zero: Value | None) -> Product:
    """The scale and the zero point are for each direction, or for each of its columns."""
    if scale is None or zero is None:
        raise ModelError("it needs a scale and a zero point for both W and R")

    def multiply(x: Value, weights: Value) -> Value:
        directions = weights.shape[0]
        w_scale, w_zero = (y.reshape(directions, 1, y.size // directions) for y in (scale, zero))
        q, x_scale, x_zero = quantized_by_range(x, 1)
        return matmul_integer_to_float(q, weights, x_scale, w_scale, x_zero, w_zero)

    return multiply


@importer("com.microsoft.QAttention")
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, ...]:
    """Only the projection is in integers."""
    one_of("do_rotary", do_rotary, {0: None})
    one_of("past_present_share_buffer", past_present_share_buffer, {0: None})
    return self_attention(
        matmul_integer_to_float(x, weights, x_scale, weights_scale, x_zero, weights_zero, bias),
        mask,
        past,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


@importer("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    places: Value | None = None,
    segments: Value | None = None,
    gain: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    words_scale: Value | None = None,
    places_scale: Value | None = None,
    segments_scale: Value | None = None,
    gain_scale: Value | None = None,
    shift_scale: Value | None = None,
    words_zero: Value | None = None,
    places_zero: Value | None = None,
    segments_zero: Value | None = None,
    gain_zero: Value | None = None,
    shift_zero: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, Value]:
    """Only the rows that are picked are dequantized."""
    ids.require_rank(2)
    positions = ids.graph.iota(ids.shape[1])
    total = as_real(words and words.gather(0, ids), words_scale, words_zero)
    total += as_real(places and places.gather(0, positions), places_scale, places_zero)
    if segments is not None and segment_ids is not None:
        total += as_real(segments.gather(0, segment_ids), segments_scale, segments_zero)
    gain, shift = as_real(gain, gain_scale, gain_zero), as_real(shift, shift_scale, shift_zero)
    return normalized_embeddings(total, gain, shift, mask, epsilon)
