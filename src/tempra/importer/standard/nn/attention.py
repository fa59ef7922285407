"""Attention and rotary positions, spelled so that the rewrite to one fused kernel finds them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tempra.errors import ModelError
from tempra.graph import primitives as p
from tempra.graph.value import Operand, Value
from tempra.importer.registry import element_type, importer, one_of
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import BOOL, F64, computed_as


@dataclass(frozen=True)
class Attended:
    """Each is [batch, heads, queries, ...]. Using any but the result keeps it from being fused."""

    result: Value
    scaled: Value
    capped: Value
    masked: Value
    weights: Value


def attend(
    q: Value,
    k: Value,
    v: Value,
    masks: Sequence[Value] = (),
    *,
    scale: float | None = None,
    softcap: float = 0,
    may_mask_all: bool = False,
    in_double: bool = False,
) -> Attended:
    """For [batch, heads, positions, width]. A mask is a bias, or is true where a key counts.

    Consecutive heads of `q` share those of `k` and `v`. With `may_mask_all`, a query with no key
    left gives zeros. A NaN among its scores still gives NaN.
    """
    for x in (q, k, v):
        x.require_rank(4)
    batch, heads, _, width = q.shape
    keys, values = (_repeated(x, batch, heads) for x in (k, v))
    wide = q.graph.constant(1, computed_as(q.dtype))
    factor = 1 / wide.like(width).map("sqrt") if scale is None else scale
    scaled = (q @ keys.swap_last()).cast(wide.dtype) * factor
    masked = capped = (scaled / softcap).map("tanh") * softcap if softcap > 0 else scaled
    for mask in masks:
        sizes = zip(mask.shape[::-1], scaled.shape[::-1], strict=False)
        fitted = mask.stretched(*[1 if size == 1 else whole for size, whole in sizes][::-1])
        is_choice = mask.dtype == BOOL
        masked = fitted.select(masked, -math.inf) if is_choice else masked + fitted.cast(wide.dtype)
    scores = masked.cast(F64 if in_double else wide.dtype)
    weights = scores.apply(p.Softmax(3))
    if may_mask_all:
        weights = scores.reduce("max", [3]).map("eq", -math.inf).select(0, weights)
    result = weights.cast(v.dtype) @ values
    return Attended(*(x.cast(q.dtype) for x in (result, scaled, capped, masked, weights)))


def _repeated(x: Value, batch: Dim, heads: Dim) -> Value:
    _, groups, *matrix = x.shape
    if heads == groups:
        return x.stretched(batch, heads, *matrix)
    sharers = dims.floordiv(heads, groups)
    message = f"the heads of {{}} cannot be shared among {heads}"
    x.graph.require(dims.is_equal(sharers * groups, heads), message, x.shape)
    spread = x.unflattened(1, groups, 1).stretched(batch, groups, sharers, *matrix)
    return spread.reshape(batch, heads, *matrix)


def in_heads(x: Value, heads: int) -> Value:
    """[batch, positions, heads * width] as [batch, heads, positions, width], if it is not yet."""
    x.require_rank(3, 4)
    if x.rank == 3 and heads < 1:
        raise ModelError(f"the number of heads in {x.type} must be given")
    return x if x.rank == 4 else x.unflattened(2, heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def heads_joined(x: Value) -> Value:
    batch, heads, length, width = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * width)


def after(past: Value | None, new: Value) -> Value:
    return new if past is None else past.concat(2, new)


def band(q: Value, k: Value, first: Operand, back: int, ahead: int) -> list[Value]:
    """Masks for how far a query may look. The first is at key `first`, and -1 is no limit."""
    here, keys = q.graph.iota(q.shape[2]).along(0, 2) + first, q.graph.iota(k.shape[2])
    return [keys >= here - back] * (back >= 0) + [keys <= here + ahead] * (ahead >= 0)


@importer("Attention", since=23)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> tuple[Value, Value, Value, Value]:
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        raise ModelError("past_key and past_value go together, and not with nonpad_kv_seqlen")
    q = in_heads(query, q_num_heads)
    k = after(past_key, in_heads(key, kv_num_heads))
    v = after(past_value, in_heads(value, kv_num_heads))
    masks, total = [], k.shape[2]
    first: Operand = 0 if past_key is None else past_key.shape[2]
    if mask is not None:
        missing = total - mask.shape[mask.axis(-1)]
        q.graph.require(dims.is_at_most(0, missing), "{} masks more than {}", mask.shape, k.shape)
        mask = mask if mask.dtype == BOOL else mask.cast(computed_as(q.dtype))
        masks.append(mask.padded(-1, 0, missing, False if mask.dtype == BOOL else -math.inf))
    if lengths is not None:
        masks.append(q.graph.iota(total) < lengths.along(0, 4))
        first = lengths.along(0, 4) - q.shape[2]
    found = attend(
        q,
        k,
        v,
        masks + band(q, k, first, left_window_size, 0 if is_causal else right_window_size),
        scale=scale,
        softcap=softcap,
        may_mask_all=bool(masks) or left_window_size >= 0,
        in_double=element_type(softmax_precision or 1) == F64,
    )
    stages = dict(enumerate([found.scaled, found.capped, found.masked, found.weights]))
    shown = one_of("qk_matmul_output_mode", qk_matmul_output_mode, stages)
    return heads_joined(found.result) if query.rank == 3 else found.result, k, v, shown


@importer("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = in_heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    for table in (cos, sin):
        message = f"a table of {{}} does not hold {pairs} angles for each position"
        x.graph.require(dims.is_equal(table.shape[table.axis(-1)], pairs), message, table.shape)
    if positions is not None:
        cos, sin = (table.gather(0, positions) for table in (cos, sin))
    turned = rotated(heads, cos, sin, interleaved)
    return heads_joined(turned) if x.rank == 3 else turned


def rotated(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Turn the first pairs of each head by angles [batch, positions, pairs], and leave the rest."""
    batch, heads, length, width = x.shape
    pairs, wide = cos.shape[cos.axis(-1)], computed_as(x.dtype)
    x.graph.require(dims.is_at_most(2 * pairs, width), "angles {} exceed {}", cos.shape, x.shape)
    axis, split = (4, (pairs, 2)) if interleaved else (3, (2, pairs))
    cos, sin = (
        table.stretched(batch, length, pairs).reshape(
            batch, 1, length, *p.replaced(split, axis - 3, 1)
        )
        for table in (cos, sin)
    )
    front = x.slice(3, 0, 2 * pairs).cast(wide).unflattened(3, *split)
    signs = (x.graph.iota(2) * 2 - 1).cast(wide).along(axis, 5)
    turned = front * cos.cast(wide) + front.slice(axis, 1, 2, -1) * sin.cast(wide) * signs
    result = turned.reshape(batch, heads, length, 2 * pairs).cast(x.dtype)
    rest = width - 2 * pairs
    return result if rest == 0 else result.concat(3, x.slice(3, 2 * pairs, rest))
