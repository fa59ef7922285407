"""ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import pytest

import tempra
from support.cases import assert_close, build, f32, i8, i32, i64, onnx_runtime, u8
from support.microsoft import Fused
from tempra.graph import primitives as p

X, GAIN, BIAS = f32["N", "S", 16], f32[16].weight, f32[16].weight
KEYS, PAST, FLAGS = f32["N", "T", 16], f32["N", 2, "T", 8], i32["N", "S"].between(0, 2)
PROJECTION = {"x": X, "w": f32[16, 48].weight, "b": f32[48].weight}
TABLES = {"cos": f32[99, 4].weight, "sin": f32[99, 4].weight}

CASES = {
    "activations": Fused(
        "y0 = ms.Gelu(x); y1 = ms.BiasGelu(x, b); y2 = ms.FastGelu(x, b); y3 = ms.FastGelu(x)\n"
        "y4 = ms.QuickGelu(x); y5 = ms.QuickGelu<alpha=1.0>(x)",
        x=X,
        b=BIAS,
    ),
    "normalizations": Fused(
        "y0, y1 = SimplifiedLayerNormalization<epsilon=0.1>(x, g)\n"
        'y2, "", "", y3 = ms.SkipLayerNormalization(x, skip, g, b, g)\n'
        'y4, "", "", y5 = ms.SkipSimplifiedLayerNormalization(x, skip, g, b)\n'
        "y6 = ms.SkipLayerNormalization(x, shared, g)",
        x=X,
        skip=X,
        shared=f32["S", 16],
        g=GAIN,
        b=BIAS,
    ),
    "embeddings": Fused(
        "y0, y1, y2 = ms.EmbedLayerNormalization(ids, kinds, words, places, segments, g, b, mask)\n"
        "y3, y4 = ms.EmbedLayerNormalization(ids, , words, places, , g, b, , ids)",
        ids=i32["N", "S"].between(0, 40),
        kinds=FLAGS,
        mask=FLAGS,
        words=f32[40, 16].weight,
        places=f32[41, 16].weight,
        segments=f32[2, 16].weight,
        g=GAIN,
        b=BIAS,
    ),
    "products": Fused(
        "y0 = ms.FusedMatMul<alpha=0.5, transB=1>(x, z); y1 = ms.TransposeMatMul<transA=1>(x, x)\n"
        "y2 = ms.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, x)",
        x=X,
        z=KEYS,
    ),
    "products with activations": Fused(
        'y0 = ms.FusedConv<activation="Clip", activation_params=[0.0,0.5], pads=[1,1]>(x, w, b)\n'
        'y1 = ms.FusedConv<activation="Relu", pads=[2,0]>(x, w, b, x)\n'
        'y2 = ms.FusedGemm<activation="LeakyRelu", activation_alpha=0.2, transB=1>(rows, m, b)',
        x=f32["N", 16, "S"],
        w=f32[16, 16, 3].weight,
        b=BIAS,
        rows=f32["S", 5],
        m=f32[16, 5].weight,
    ),
    "causal convolutions": Fused(
        'y0, y1 = ms.CausalConvWithState<activation="silu">(x, w, b, past)\n'
        "y2, y3 = ms.CausalConvWithState(x, w)",
        x=f32["N", 16, "S"],
        w=f32[16, 1, 3].weight,
        b=BIAS,
        past=f32["N", 16, 2],
    ),
    "integer products": Fused(
        "ms.MatMulIntegerToFloat(a, w, step, steps, zero, , b)",
        a=u8["N", "S", 9],
        w=i8[9, 16].between(-60, 60).weight,
        step=0.02,
        steps=GAIN,
        zero=np.uint8(31),
        b=BIAS,
    ),
    "rotary positions": Fused(
        "y0 = ms.RotaryEmbedding(x, at, cos, sin)\n"
        "y1 = ms.RotaryEmbedding<interleaved=1>(heads, first, cos, sin)\n"
        "y2 = ms.RotaryEmbedding<num_heads=1, rotary_embedding_dim=8>(x, at, cos, sin)",
        x=X,
        heads=f32["N", 3, "S", 8],
        at=i64["N", "S"].between(0, 99),
        first=i64[1].between(0, 50),
        **TABLES,
    ),
    "attention of an encoder": Fused(
        "y0 = ms.Attention<num_heads=2>(x, w, b, flags)\n"
        "y1 = ms.Attention<num_heads=4>(x, w, b, n)\n"
        "y2 = ms.Attention<num_heads=2, qkv_hidden_sizes=[12,12,24], scale=0.5>(x, w, b, , , bias)",
        flags=FLAGS,
        n=i32["N"].between(1, 2),
        bias=f32[1, 2, "S", "S"],
        **PROJECTION,
    ),
    "attention between two ends": Fused(
        "y0 = ms.Attention<num_heads=2>(x, w, b, ends); y1 = ms.Attention<num_heads=1>(x, w, b, m)",
        sizes=[{"N": 2, "S": 7}],
        ends=np.int32([5, 7, 0, 3]),
        m=i32["N", "S", "S"].between(0, 2),
        **PROJECTION,
    ),
    "attention of a decoder": Fused(
        "y0, y1 = ms.Attention<num_heads=2, unidirectional=1>(x, w, b, , past)",
        past=f32[2, "N", 2, "T", 8],
        **PROJECTION,
    ),
    "attention across sequences": Fused(
        "y0 = ms.MultiHeadAttention<num_heads=2>(x, k, v, b, flags, bias)\n"
        "y1 = ms.MultiHeadAttention<num_heads=2>(x, heads, heads)",
        x=X,
        k=KEYS,
        v=KEYS,
        b=f32[48].weight,
        flags=i32["N", "T"].between(0, 2),
        bias=f32["N", 1, "S", "T"],
        heads=PAST,
    ),
    "attention with a cache": Fused(
        "y0, y1, y2 = ms.MultiHeadAttention<num_heads=2, unidirectional=1>"
        "(x, k, x, , , , old, old)",
        x=X,
        k=X,
        old=PAST,
    ),
}


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_onnx_runtime(case, symbolic, backend):
    case.check(backend, symbolic)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("attention")])
def test_attention_is_fused(name):
    assert not any(isinstance(value.op, p.Softmax) for value in CASES[name].optimized_graph())


def test_packed_inputs_mean_the_same_as_separate_ones():
    """ONNX Runtime takes packed inputs only on a GPU."""
    case = Fused(
        "q, k, v = Split<axis=3, num_outputs=3>(all); kv = Concat<axis=3>(k, v)\n"
        "q3 = Reshape(q, flat); k3 = Reshape(k, flat); v3 = Reshape(v, flat)\n"
        "y0 = ms.MultiHeadAttention<num_heads=2>(q3, k3, v3)\n"
        "y1 = ms.MultiHeadAttention<num_heads=2>(q3, kv)\n"
        "y2 = ms.MultiHeadAttention<num_heads=2>(all)",
        all=f32["N", "S", 2, 3, 8],
        flat=[0, 0, 16],
    )
    apart, *packed = build(case.model(), "cpu").run(case.feeds()).values()
    np.testing.assert_allclose(packed, [apart, apart], rtol=1e-5, atol=1e-6)


def grouped(attributes="", inputs="q, k, v", extras="", **tensors):
    """The total length comes from a mask's shape, as in exported decoders."""
    return Fused(
        "length = Shape<start=1>(mask); total = Cast<to=6>(length)\n"
        f"y0, y1, y2 = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2{attributes}>"
        f"({inputs}, old_k, old_v, last, total{extras})",
        q=f32["N", "S", 64],
        k=f32["N", "S", 32],
        v=f32["N", "S", 32],
        old_k=f32["N", 2, "P", 16],
        old_v=f32["N", 2, "P", 16],
        last=i32["N"],
        mask=i64["N", "T"],
        sizes=[
            {"N": 2, "S": 5, "P": 0, "T": 5},  # a prompt
            {"N": 2, "S": 1, "P": 5, "T": 6},  # one more token
            {"N": 1, "S": 3, "P": 6, "T": 9},  # more of a prompt
            {"N": 2, "S": 1, "P": 12, "T": 7},  # a cache with room to spare
        ],
        **tensors,
    )


ROTARY = {"cos": f32[20, 8].weight, "sin": f32[20, 8].weight}
GROUPED = {
    "plain": grouped(),
    "rotary": grouped(", do_rotary=1, scale=0.1", extras=", cos, sin", **ROTARY),
    "packed": grouped(
        ", do_rotary=1, rotary_interleaved=1",
        "all, ,",
        ", cos, sin",
        all=f32["N", "S", 128],
        **ROTARY,
    ),
    "local and capped": grouped(", local_window_size=3, softcap=1.5"),
    "no quantization": grouped(', k_quant_type="NONE", v_quant_type="NONE"'),
    "smooth": grouped(", smooth_softmax=1"),
    "biased, with sinks": grouped(
        extras=", , , , bias, sinks", bias=f32[1, 4, "S", "T"], sinks=f32[4].weight
    ),
}


def decoding_feeds(case, run):
    sizes = case.sizes[run]
    shorter = np.arange(sizes["N"]) * 2 * (sizes["S"] == 1)
    return case.feeds(run) | {"last": np.int32(sizes["T"] - 1 - shorter)}


@pytest.mark.parametrize("case", GROUPED.values(), ids=GROUPED)
def test_grouped_queries_match_onnx_runtime(case, backend):
    model = case.model()
    engine = build(model, backend)
    for run in range(len(case.sizes)):
        feeds = decoding_feeds(case, run)
        assert_close(engine.run(feeds), onnx_runtime(model, feeds))
    assert not any(isinstance(value.op, p.Softmax) for value in case.optimized_graph())


@pytest.mark.parametrize("last", [-1, 6, 2**31 - 1])
def test_a_length_beyond_the_cache_is_an_error(last):
    case = GROUPED["plain"]
    feeds = decoding_feeds(case, 1) | {"last": np.int32([5, last])}
    with pytest.raises(tempra.Error, match=f"GroupQueryAttention 'node2'.*seqlens_k = {last} "):
        build(case.model(), "cpu").run(feeds)


def test_queries_alone_attend_to_a_shared_cache(backend):
    case = grouped(", do_rotary=1", "q, none, none", ", cos, sin", none=f32["N", 0, 32], **ROTARY)
    case.sizes = [{"N": 1, "S": queries, "P": 5, "T": 5} for queries in (1, 3, 5)]
    engine = build(case.model(), backend)
    for feeds in (decoding_feeds(case, run) for run in range(3)):
        assert_close(engine.run(feeds), onnx_runtime(case.model(), feeds))


def test_queries_and_keys_are_normalized_before_they_are_rotated():
    """ONNX Runtime does this only on a GPU, so it is given the norms as nodes of their own."""
    tensors = {"gq": GAIN, "gk": GAIN, "heads": [0, 0, -1, 16], "flat": [0, 0, -1], **ROTARY}
    fused = grouped(", do_rotary=1", extras=", cos, sin, , , , , , gq, gk", **tensors)
    apart = grouped(", do_rotary=1", "q3, k3, v", ", cos, sin", **tensors)
    for x in "qk":
        apart.lines[:0] = [
            f"{x}1 = Reshape({x}, heads)",
            f"{x}2 = SimplifiedLayerNormalization<epsilon=0.000001>({x}1, g{x})",
            f"{x}3 = Reshape({x}2, flat)",
        ]
    feeds = decoding_feeds(fused, 2)
    assert_close(build(fused.model(), "cpu").run(feeds), onnx_runtime(apart.model(), feeds))


@pytest.mark.parametrize("capacity", [3, 5])
def test_a_sliding_cache_follows_onnx_runtime_from_step_to_step(capacity, backend):
    case = grouped(
        ", do_rotary=1, local_window_size=3, sliding_window_cache=1",
        extras=", cos, sin, , bias",
        bias=f32[1, 4, "S", "T"],
        **ROTARY,
    )
    steps = [(7, 7), (1, 8), (1, 9), (4, 13)]
    case.sizes = [{"N": 1, "S": new, "P": capacity, "T": total} for new, total in steps]
    engine, caches = build(case.model(), backend), {}
    for run, (_, total) in enumerate(steps):
        feeds = decoding_feeds(case, run) | caches
        found, wanted = engine.run(feeds), onnx_runtime(case.model(), feeds)
        caches = {"old_k": found["y1"], "old_v": found["y2"]}
        held = capacity - (capacity - total) % (capacity - 2)  # Later rows are unspecified.
        assert_close(
            *(
                {**y, "y1": y["y1"][:, :, :held], "y2": y["y2"][:, :, :held]}
                for y in (found, wanted)
            )
        )


def test_padded_chunks_of_queries():
    case = grouped(
        ", do_rotary=1", extras=", cos, sin, , , , , , , , valid", valid=i32[2], **ROTARY
    )
    case.sizes = [{"N": 2, "S": 4, "P": 12, "T": 12}]
    feeds = case.feeds() | {"last": np.int32([8, 1]), "valid": np.int32([3, 2])}
    found, wanted = build(case.model(), "cpu").run(feeds), onnx_runtime(case.model(), feeds)
    assert_close(*({"y": y["y0"][:, :2], "keys": y["y1"][0, :, :9]} for y in (found, wanted)))


def roomy_cache(beams=""):
    return Fused(
        "y0, y1, y2 = ms.MultiHeadAttention<num_heads=2, unidirectional=1>"
        f"(q, k, q, , , , old_k, old_v, n{beams})",
        **dict.fromkeys("qk", f32[4, 1, 16]),
        **dict.fromkeys(["old_k", "old_v"], f32[4, 2, 6, 8]),
        n=i32[1].between(3, 4),
        beams=i32[2, 2, 6].between(0, 2),
    )


def test_a_cache_with_room_to_spare_in_a_beam_search(backend):
    roomy_cache(", beams").check(backend)


def test_a_cache_with_room_to_spare(backend):
    """ONNX Runtime 1.30 gets this wrong, so NumPy is the oracle."""
    feeds = (case := roomy_cache()).feeds()
    q, k = (feeds[name].reshape(4, 2, 1, 8) for name in "qk")
    keys, values = feeds["old_k"].copy(), feeds["old_v"].copy()
    keys[:, :, 3:4], values[:, :, 3:4] = k, q
    weights = np.exp(q @ keys[:, :, :4].mT / np.float32(8**0.5))
    y = (weights / weights.sum(-1, keepdims=True) @ values[:, :, :4]).reshape(4, 1, 16)
    assert_close(build(case.model(), backend).run(feeds), {"y0": y, "y1": keys, "y2": values})
