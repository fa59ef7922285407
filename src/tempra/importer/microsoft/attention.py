"""ONNX Runtime's attention operators. Where its manual is silent, these do what its CPU does."""

from __future__ import annotations

from typing import Any

from tempra.graph.value import Value
from tempra.importer.registry import Ints, importer, one_of
from tempra.importer.standard.nn.attention import (
    after,
    attend,
    band,
    heads_joined,
    in_heads,
    rotated,
)
from tempra.importer.standard.nn.layers import matmul
from tempra.importer.standard.tensor.indexing import positions
from tempra.importer.standard.tensor.movement import split
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, I64


@importer("com.microsoft.Attention")
def projected_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,  # It has no effect without do_rotary.
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, ...]:
    one_of("do_rotary", do_rotary, {0: None})
    one_of("past_present_share_buffer", past_present_share_buffer, {0: None})
    return self_attention(
        matmul(x, weights) if bias is None else matmul(x, weights) + bias,
        mask,
        past,
        attention_bias,
        qkv_hidden_sizes,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


def self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None = None,
    widths: Ints = (),
    **attributes: Any,
) -> tuple[Value, ...]:
    """The result and the new cache, from queries, keys and values side by side."""
    q, k, v = split(projected, widths or None, axis=2, outputs=3)
    cache = [] if past is None else past.unstacked(0, 2)
    result, k, v, _ = multi_head_attention(
        q, k, v, None, mask, attention_bias, *cache, **attributes
    )
    if k.shape != v.shape and past is None:
        return (result,)
    return result, k.stacked(0, v)


@importer("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value, Value, Value]:
    parts = [query] if key is None else [query, key] if value is None else [query, key, value]
    if len(parts) < 3:  # The last input is packed as [batch, positions, heads, parts, width].
        parts[-1].require_rank(5)
        parts[-1:] = [x.transpose(0, 2, 1, 3) for x in parts[-1].unstacked(3, 4 - len(parts))]
    parts = [in_heads(x, num_heads) for x in parts]
    if bias is not None:
        biases = split(bias, tuple(x.shape[1] * x.shape[3] for x in parts), outputs=3)
        # Keys and values that are already split into heads include their bias.
        are_projected = key is not None and key.rank == 4
        for n, x in enumerate(parts[: 1 if are_projected else 3]):
            parts[n] = x + biases[n].reshape(x.shape[1], 1, x.shape[3])
    (q, k, v), first = parts, 0 if past_key is None else past_key.shape[2]
    if past_key is None or past_value is None or past_length is None:
        k, v = present = after(past_key, k), after(past_value, v)
    else:  # The caches have room to spare, and the new rows go after the first `past_length`.
        (first,) = q.graph.sizes(past_length.reshape(1), low=0)
        total = first + k.shape[2]
        present = _written_at(past_key, k, first), _written_at(past_value, v, first)
        k, v = (_of_own_beam(x.slice(2, 0, total), beams, first) for x in present)
    masks = [] if attention_bias is None else [attention_bias]
    if mask is not None:
        masks.append(_kept_keys(mask, q, k).select(0, q.graph.constant(mask_filter_value, F32)))
    if unidirectional:
        masks += band(q, k, first + k.shape[2] * dims.is_equal(q.shape[2], 1), -1, 0)
    found = attend(q, k, v, masks, scale=scale or None)
    return heads_joined(found.result), *present, found.masked


def _written_at(cache: Value, new: Value, first: Dim) -> Value:
    cache.require_rank(4)
    end, room = first + new.shape[2], cache.shape[2]
    message = "past_sequence_length = {} leaves no room for {} in {}"
    cache.graph.require(dims.is_at_most(end, room), message, (first,), new.shape, cache.shape)
    return cache.slice(2, 0, first).concat(2, new, cache.slice(2, end, dims.maximum(room - end, 0)))


def _of_own_beam(cache: Value, beams: Value | None, first: Dim) -> Value:
    """In a beam search, `beams` tells which of its batch's beams holds each past position."""
    if beams is None:
        return cache
    beams.require_rank(3)
    (samples, _, total, _), width = cache.shape, beams.shape[1]
    own, heads, places = (positions(cache, axis).without([-1]) for axis in range(3))
    sources = (
        beams.cast(I64).reshape(samples, 1, beams.shape[2]).padded(2, 0, total - beams.shape[2])
    )
    return cache.gather(
        0, (places < first).select(own / width * width + sources, own), heads, places
    )


def _kept_keys(mask: Value, q: Value, k: Value) -> Value:
    """From flags for each key or each pair, or from each sample's end, and then perhaps start."""
    batch, keys = q.shape[0], q.graph.iota(k.shape[2])
    mask.require_rank(1, 2, 3)
    if mask.rank > 1:
        return (mask > 0).unflattened(0, mask.shape[0], *[1] * (4 - mask.rank))
    has_starts = dims.is_equal(mask.size, 2 * batch)
    message = "a mask of {} is not one or two numbers for each sample of {}"
    q.graph.require(dims.is_equal(mask.size, batch) + has_starts, message, mask.shape, q.shape)
    limits = mask.cast(I64).padded(0, 0, 2 * batch - mask.size).reshape(2, batch, 1, 1, 1)
    ends, starts = limits.unstacked(0, 2)
    return (keys >= starts) & (keys < ends)


@importer("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,  # It only turns off one of ONNX Runtime's checks.
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A lone position is that of the first element of each sequence."""
    one_of("scale", scale, {1.0: None})
    cos.require_rank(2)
    if x.rank == 3 and not num_heads:
        width = 2 * cos.shape[1]
        x.graph.require(dims.is_at_most(1, width), "a table of {} holds no angles", cos.shape)
        heads = x.unflattened(2, x.shape[2] // width, width).transpose(0, 2, 1, 3)
    else:
        heads = in_heads(x, num_heads)
    if position_ids.rank < 2:
        position_ids = position_ids.reshape(1, 1) + x.graph.iota(heads.shape[2])
    pairs = rotary_embedding_dim // 2 or heads.shape[3] // 2
    cos, sin = (
        table.gather(0, position_ids).stretched(*position_ids.shape, pairs) for table in (cos, sin)
    )
    turned = rotated(heads, cos, sin, interleaved)
    return heads_joined(turned) if x.rank == 3 else turned
