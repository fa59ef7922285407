"""GroupQueryAttention, which keeps the cache of a decoder besides attending to it."""

from __future__ import annotations

from tempra.errors import ModelError
from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.importer.registry import Sizes, importer, one_of
from tempra.importer.standard.nn.attention import attend, band, heads_joined, in_heads, rotated
from tempra.importer.standard.nn.normalizations import rms_norm
from tempra.importer.standard.tensor.indexing import positions
from tempra.importer.standard.tensor.movement import split
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import BOOL, I64


@importer("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    last: Value | None = None,
    total: Sizes = (),
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,  # The scales only bear on a quantized cache, which is refused.
    v_scale: Value | None = None,
    q_gain: Value | None = None,
    k_gain: Value | None = None,
    query_lengths: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Value, Value, Value]:
    """`last` is each sample's last position. The caches may have room to spare beyond it.

    With no new keys, the queries are the last positions of a cache that another layer filled.
    """
    one_of("qk_output", qk_output, {0: None})
    one_of("k_quant_type", k_quant_type.upper(), {"NONE": None})
    one_of("v_quant_type", v_quant_type.upper(), {"NONE": None})
    if last is None or len(total) != 1:
        raise ModelError("it needs seqlens_k, and one number as total_sequence_length")
    if key is None or value is None:
        packed = in_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = split(packed, (num_heads, kv_num_heads, kv_num_heads), axis=1, outputs=3)
    else:
        q, k, v = in_heads(query, num_heads), *(in_heads(x, kv_num_heads) for x in (key, value))
    for past in filter(None, (past_key, past_value)):
        past.require_rank(4)
    q = q if q_gain is None else rms_norm(q, q_gain, epsilon=q_norm_epsilon or qk_norm_epsilon)
    k = k if k_gain is None else rms_norm(k, k_gain, epsilon=k_norm_epsilon or qk_norm_epsilon)

    graph, (batch, _, length, _), added = q.graph, q.shape, k.shape[2]
    capacity = 0 if past_key is None else past_key.shape[2]
    message = "there must be no new keys, or one for each query, but {} has {}"
    graph.require(dims.is_equal(added, length) + dims.is_equal(added, 0), message, q.shape, k.shape)
    last = last.cast(I64).reshape(batch, 1, 1, 1)
    if query_lengths is None:
        graph.require(dims.is_at_most(length, total[0]), "{} is longer than {}", q.shape, total)
        is_prompt = graph.dimensions(total[0]).map("eq", length)  # It may be padded at its end.
        first = is_prompt.select(0, last + 1 - length)
    else:
        first = last + 1 - query_lengths.cast(I64).reshape(batch, 1, 1, 1)

    # A sliding cache has lost its oldest positions, so its row 0 holds position `evicted`.
    evicted, room = last.like(0), dims.maximum(total[0], capacity)
    if sliding_window_cache:
        if local_window_size <= 0:
            raise ModelError("a sliding cache needs a local_window_size above 0")
        # One that is shorter than its window grows to that, so it can start empty like any other.
        held = dims.maximum(capacity, dims.minimum(total[0], local_window_size))
        evicted, room = _evicted(first, held, local_window_size), held + added
    fits = (last >= 0) & (last - evicted < room) & (first >= 0) & (first <= last + 1)
    fits &= (first - evicted + (length - added) <= capacity) & (last - first < length)
    last = last.checked(fits, "seqlens_k = {value} does not fit")
    first = fits.select(first, 0)

    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        at = first + graph.iota(length)
        at = at if query_lengths is None else at.map("min", last)  # Padding may pass the table.
        cos, sin = (x.gather(0, position_ids or at.reshape(batch, length)) for x in (cos, sin))
        q = rotated(q, cos, sin, rotary_interleaved)
        k = rotated(k, cos.slice(-2, 0, added), sin.slice(-2, 0, added), rotary_interleaved)
    kept = fits.select(first - evicted + (length - added), -1).reshape(batch)
    spill = 0 if query_lengths is None else added  # Padding may pass the end of the cache.
    k, v = (_cached(*pair, kept, room, spill) for pair in ((past_key, k), (past_value, v)))

    back = local_window_size - 1 if local_window_size > 0 else -1
    masks = [graph.iota(room) <= last - evicted, *band(q, k, first - evicted, back, causal - 1)]
    if attention_bias is not None:
        masks.append(_by_row_of_cache(attention_bias, evicted, room))
    keys, values = k, v
    if head_sink is not None or smooth_softmax == 1:  # This is one more key, whose value is zero.
        keys, values = (x.padded(2, 0, 1) for x in (k, v))
        masks = [mask.padded(-1, 0, 1, mask.dtype == BOOL) for mask in masks]
        if head_sink is not None:
            masks.append(graph.iota(room + 1).map("eq", room).select(head_sink.along(0, 3), 0))
    may_mask_all = local_window_size > 0
    found = attend(
        q, keys, values, masks, scale=scale or None, softcap=softcap, may_mask_all=may_mask_all
    )
    if sliding_window_cache:
        dropped = _evicted(last + 1, held, local_window_size) - evicted
        k, v = (_rows_from(x, dropped, held) for x in (k, v))
    return heads_joined(found.result), k, v


def _evicted(tokens: Value, capacity: Dim, window: int) -> Value:
    """How many positions a sliding cache has dropped. It drops all that it can spare at once."""
    spare = dims.maximum(capacity - window + 1, 1)
    return ((tokens - capacity).map("max", 0) + (spare - 1)) / spare * spare


def _cached(past: Value | None, new: Value, kept: Value, room: Dim, spill: Dim) -> Value:
    """The first `kept` rows of the past, then what is new, and then zeros."""
    past = new.slice(2, 0, 0) if past is None else past
    whole = past.apply(p.Update(2, room + spill, truncates=True), new, kept)
    return whole if spill == 0 else whole.slice(2, 0, room)


def _rows_from(cache: Value, first: Value, count: Dim) -> Value:
    """Each sample's rows from its own first one on. Past the end, the last row is repeated."""
    rows = (first.without([3]) + cache.graph.iota(count)).map("min", cache.shape[2] - 1)
    return cache.gather(0, *(positions(cache, axis).without([-1]) for axis in (0, 1)), rows)


def _by_row_of_cache(bias: Value, evicted: Value, room: Dim) -> Value:
    """A bias has a column for each position, including any that the cache has dropped."""
    bias.require_rank(4)
    if evicted.number == 0:
        return bias.padded(3, 0, room - bias.shape[3])
    columns = (evicted + bias.graph.iota(room)).map("min", bias.shape[3] - 1)
    return bias.gather(0, *(positions(bias, axis) for axis in range(3)), columns)
