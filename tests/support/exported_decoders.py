"""Tiny decoders in each exporter's form, and ONNX Runtime's logits for a text with no cache."""

import re

import numpy as np
import onnx
import onnx.parser

from support.cases import onnx_runtime

WORDS, WIDTH, POSITIONS = 23, 16, 40
_HEADER = '<ir_version: 10, opset_import: ["": 24, "com.microsoft": 1]>'
_CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64 origin = {0}, int64 step = {1},
    float hidden = {-1e30}>"""

# A mask and positions, with the cache grown by Concat.
OPTIMUM = f"""
g (int64[batch, new] input_ids, int64[batch, total] attention_mask, int64[batch, new] position_ids,
   float[batch, past, {WIDTH}] "past_key_values.0.key") => (logits, "present.0.key") {_CONSTANTS} {{
    words = Gather(table, input_ids)  places = Gather(place_table, position_ids)
    x = Add(words, places)  k = MatMul(x, w)
    "present.0.key" = Concat<axis=1>("past_key_values.0.key", k)
    turned = Transpose<perm=[0,2,1]>("present.0.key")  scores = MatMul(x, turned)
    before = Shape<start=1, end=2>("past_key_values.0.key")  first = Squeeze(before)
    length = Shape<start=1, end=2>("present.0.key")  last = Squeeze(length)
    keys = Range(origin, last, step)  rows = Range(first, last, step)
    queries = Unsqueeze(rows, one)  is_earlier = LessOrEqual(keys, queries)
    mask = Unsqueeze(attention_mask, one)  is_real = Cast<to=9>(mask)
    is_seen = And(is_earlier, is_real)  masked = Where(is_seen, scores, hidden)
    chances = Softmax(masked)  found = MatMul(chances, "present.0.key")
    y = Add(x, found)  logits = MatMul(y, head)
}}"""

# GroupQueryAttention, which counts the mask and takes its positions from that count.
GENAI = f"""
g (int64[batch, new] input_ids, int64[batch, total] attention_mask,
   float[batch, 1, past, {WIDTH}] "past_key_values.0.key",
   float[batch, 1, past, {WIDTH}] "past_key_values.0.value")
   => (logits, "present.0.key", "present.0.value") {_CONSTANTS} {{
    count = ReduceSum<keepdims=0>(attention_mask, one)  last = Sub(count, step)
    seqlens = Cast<to=6>(last)  sizes = Shape(attention_mask)  width = Gather(sizes, step)
    length = Cast<to=6>(width)  x = Gather(table, input_ids)  k = MatMul(x, w)
    found, "present.0.key", "present.0.value" =
        com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1, do_rotary=1>
        (x, k, x, "past_key_values.0.key", "past_key_values.0.value", seqlens, length, cos, sin)
    y = Add(x, found)  logits = MatMul(y, head)
}}"""

# A branch that projects the encoder's output at the first step, and later reads it from the cache.
# As in some exports, the later steps are right only for one token.
MERGED = f"""
g (int64[batch, new] input_ids, float[batch, frames, {WIDTH}] encoder_hidden_states,
   int64[batch, frames] encoder_attention_mask, int64[new] cache_position, bool[1] use_cache_branch,
   float[batch, past, {WIDTH}] "past_key_values.0.decoder.key",
   float[batch, kept, {WIDTH}] "past_key_values.0.encoder.key")
   => (logits, "present.0.decoder.key", "present.0.encoder.key") {_CONSTANTS} {{
    "present.0.encoder.key", source = If(use_cache_branch) <
        then_branch = later () => (none, old) {{
            none = Slice(encoder_hidden_states, zero, zero, one)
            old = Identity("past_key_values.0.encoder.key") }},
        else_branch = first () => (fresh, same) {{
            fresh = MatMul(encoder_hidden_states, w)  same = Identity(fresh) }}>
    words = Gather(table, input_ids)  places = Gather(place_table, cache_position)
    x = Add(words, places)  turned = Transpose<perm=[0,2,1]>(source)  scores = MatMul(x, turned)
    mask = Unsqueeze(encoder_attention_mask, one)  is_real = Cast<to=9>(mask)
    masked = Where(is_real, scores, hidden)  chances = Softmax(masked)
    found = MatMul(chances, source)
    "present.0.decoder.key" = Concat<axis=1>("past_key_values.0.decoder.key", found)
    earlier = ReduceSum("past_key_values.0.decoder.key", one)
    causal = CumSum(found, step)  running = Where(use_cache_branch, found, causal)
    history = Add(earlier, running)  bounded = Sin(history)
    y = Add(x, bounded)  logits = MatMul(y, head)
}}"""

# A state of a fixed size, and logits for the last position alone.
RECURRENT = f"""
g (int64[batch, new] input_ids, float[batch, 1, {WIDTH}] "past.0.conv")
   => (logits, "present.0.conv") {_CONSTANTS} {{
    x = Gather(table, input_ids)  added = ReduceSum(x, one)
    "present.0.conv" = Add("past.0.conv", added)  bounded = Sin("present.0.conv")
    y = Squeeze(bounded, one)  logits = MatMul(y, head)
}}"""

FORMS = {"optimum": OPTIMUM, "genai": GENAI, "merged": MERGED, "recurrent": RECURRENT}

# The same, with its lengths as inputs.
WITH_LENGTHS = re.sub(r"count = .*Cast<to=6>\(width\)", "", GENAI, flags=re.DOTALL)
WITH_LENGTHS = WITH_LENGTHS.replace("seqlens, length", "seqlens_k, total_sequence_length").replace(
    "int64[batch, total] attention_mask", "int32[batch, 1] seqlens_k, int32 total_sequence_length"
)

# The logits of OPTIMUM's last position, from a cache and a mask of a fixed size.
STATIC = f"""
g (int64[batch, new] input_ids, int64[batch, 12] attention_mask, int64[batch, new] position_ids,
   int64[batch] write_indices, int64[batch] nonpad_kv_seqlen, int64 num_logits_to_keep,
   float[batch, 12, {WIDTH}] "past_key_values.0.key") => (logits, "present.0.key") {_CONSTANTS} {{
    words = Gather(table, input_ids)  places = Gather(place_table, position_ids)
    x = Add(words, places)  k = MatMul(x, w)
    "present.0.key" = TensorScatter<axis=1>("past_key_values.0.key", k, write_indices)
    back = Neg(num_logits_to_keep)  rows = Unsqueeze(back, zero)  query = Gather<axis=1>(x, rows)
    turned = Transpose<perm=[0,2,1]>("present.0.key")  scores = MatMul(query, turned)
    count = ReduceSum<keepdims=0>(attention_mask, one)  agrees = Equal(count, nonpad_kv_seqlen)
    by_row = Unsqueeze(agrees, one)  is_one = Cast<to=9>(attention_mask)  both = And(is_one, by_row)
    is_real = Unsqueeze(both, one)  masked = Where(is_real, scores, hidden)
    chances = Softmax(masked)  found = MatMul(chances, "present.0.key")
    y = Add(query, found)  logits = MatMul(y, head)
}}"""

# The first of these keeps only its window of the cache, and the second keeps all of it.
SLIDING = GENAI.replace("do_rotary=1", "do_rotary=1, local_window_size=4, sliding_window_cache=1")
WINDOWED = GENAI.replace("do_rotary=1", "do_rotary=1, local_window_size=4")


def model_of(text, **replaced):
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(_HEADER + text)
    angles = np.outer(range(POSITIONS), 0.5 ** np.arange(WIDTH // 2))
    weights = {
        "table": rng.normal(0, 0.5, (WORDS, WIDTH)),
        "place_table": rng.normal(0, 0.5, (POSITIONS, WIDTH)),
        "w": rng.normal(0, 0.5, (WIDTH, WIDTH)),
        "head": rng.normal(0, 1, (WIDTH, WORDS)),
        "cos": np.cos(angles),
        "sin": np.sin(angles),
    }
    for name, array in (weights | replaced).items():
        if f" {name}," in text or f" {name})" in text or f"({name}," in text:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f4"), name))
    return model


def encoded(form, batch=1):
    """Further feeds, which are the same for each row."""
    if form != "merged":
        return {}
    hidden = np.random.default_rng(1).normal(size=(1, 5, WIDTH)).astype("f4")
    return {"encoder_hidden_states": hidden.repeat(batch, 0)}


def uncached_logits(form, text):
    """The logits after a whole text, from one run on empty caches."""
    model, length = model_of(FORMS.get(form, form)), len(text)
    known = encoded(form) | {
        "input_ids": np.int64([text]),
        "attention_mask": np.ones((1, length), "i8"),
        "encoder_attention_mask": np.ones((1, 5), "i8"),
        "position_ids": np.arange(length)[None],
        "cache_position": np.arange(length),
        "use_cache_branch": np.array([False]),
    }
    feeds = {}
    for port in model.graph.input:
        shape = [1, *(dim.dim_value for dim in port.type.tensor_type.shape.dim[1:])]
        feeds[port.name] = known.get(port.name, np.zeros(shape, "f4"))
    return onnx_runtime(model, feeds)["logits"].reshape(-1, WORDS)[-1]


def uncached_greedy(form, prompt, count):
    text = [*prompt]
    for _ in range(count):
        text.append(int(uncached_logits(form, text).argmax()))
    return text[len(prompt) :]
