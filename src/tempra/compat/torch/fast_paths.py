"""The fused calls that `torch.nn`'s transformer layers make at inference, which ONNX lacks.

Each function here takes the arguments of one of them, and computes the same from ordinary layers.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

_PADDING_MASK = 1  # the kind of mask that is [batch, keys]; the others broadcast as they are


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    projected = map(functional.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    q, k, v = (x.unflatten(-1, (heads, width // heads)).transpose(1, 2) for x in projected)
    scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        hidden = (mask[:, None, None] if mask_type == _PADDING_MASK else mask).bool()
        scores = scores.masked_fill(hidden, -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, None
    return result, weights.mean(1) if average_attn_weights else weights


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_gain: Tensor,
    first_shift: Tensor,
    second_gain: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return _multi_head_attention(
            x, x, x, width, heads, *weights, mask, False, False, mask_type
        )[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        hidden = activation(functional.linear(x, up_weight, up_bias))
        return functional.linear(hidden, down_weight, down_bias)

    for block, *norm in (
        (attend, first_gain, first_shift),
        (feed_forward, second_gain, second_shift),
    ):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], *norm, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], *norm, eps)
    return x


REPLACEMENTS = {
    torch._native_multi_head_attention: _multi_head_attention,
    torch._transformer_encoder_layer_fwd: _encoder_layer,
}


def replace_fast_paths(graph: torch.fx.Graph) -> None:
    for fused, plain in REPLACEMENTS.items():
        for node in graph.find_nodes(op="call_function", target=fused):
            node.target = plain
