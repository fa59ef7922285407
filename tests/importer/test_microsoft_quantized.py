"""What ONNX Runtime's quantizers and its model builder write, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import tempra
from support.cases import build, f32, i8, i32, i64, u8
from support.microsoft import Fused

BYTES, CODES = u8.between(0, 256).weight, i8.between(-60, 60).weight
SCALES = f32.between(0.005, 0.02).weight
IDS, TOKENS = i32["N", "S"].between(-10, 10), f32["S", 32]
NIBBLES = np.random.default_rng(0).integers(-8, 8, (20, 24)).astype(ml_dtypes.int4)
FEW = [{"N": 2, "S": 4}, {"N": 1, "S": 1}, {"N": 3, "S": 9}]

CASES = {
    "LSTM": Fused(
        'y0, y1, y2 = ms.DynamicQuantizeLSTM<hidden_size=4, direction="bidirectional">'
        "(x, w, r, b, , , , , steps, zeros, step, zero)",
        x=f32["S", "N", 6],
        w=CODES[2, 6, 16],
        r=CODES[2, 4, 16],
        b=f32[2, 32].weight,
        steps=SCALES[2, 16],
        zeros=np.zeros((2, 16), np.int8),
        step=SCALES[2],
        zero=np.int8([0, 0]),
        sizes=FEW,
    ),
    "attention": Fused(
        "q, step, zero = DynamicQuantizeLinear(x)\n"
        "y0 = ms.QAttention<num_heads=2>(q, w, b, step, steps, flags, zero)\n"
        "y1, y2 = ms.QAttention<num_heads=2, unidirectional=1>"
        "(q, w, b, step, steps, , zero, , past)",
        x=f32["N", "S", 8],
        w=CODES[8, 24],
        b=f32[24].weight,
        steps=SCALES[24],
        flags=i32["N", "S"].between(0, 2),
        past=f32[2, "N", 2, 3, 4],
        sizes=FEW,
    ),
    "embeddings": Fused(
        "y0, y1 = ms.QEmbedLayerNormalization(ids, flags, words, places, kinds, g, b, flags, "
        "s0, s1, s0, s1, s0, z0, z1, z1, z0, z1)",
        ids=i32["N", "S"].between(0, 20),
        flags=i32["N", "S"].between(0, 2),
        words=BYTES[20, 8],
        places=BYTES[40, 8],
        kinds=BYTES[2, 8],
        g=BYTES[8],
        b=BYTES[8],
        s0=0.01,
        s1=0.02,
        z0=np.uint8(120),
        z1=np.uint8(7),
    ),
    "a choice and a pool": Fused(
        "c = Less(a, b); y0 = ms.QLinearWhere(c, a, s0, z, b, s1, z, s1, z)\n"
        "y1 = ms.QLinearAveragePool<kernel_shape=[3], channels_last=1>(a, s0, z, s0, z)",
        a=u8["N", 5, 3],
        b=u8["N", 5, 3],
        s0=0.0131,
        s1=0.02,
        z=np.uint8(9),
    ),
    "the formats of bitsandbytes": Fused(
        "y0 = ms.MatMulBnb4<K=21, N=3, block_size=16, quant_type=0>(x, w, peaks)\n"
        "y1 = ms.MatMulBnb4<K=21, N=3, block_size=16, quant_type=1>(x, w, peaks)",
        x=f32["S", 21],
        w=BYTES[32],
        peaks=SCALES[4],
    ),
    "rows of a packed table": Fused(
        "y0 = ms.GatherBlockQuantized<block_size=16>(table, ids, three, zeros)\n"
        "y1 = ms.GatherBlockQuantized<block_size=16, bits=8>(table, ids, two)",
        ids=IDS,
        table=BYTES[10, 24],
        three=SCALES[10, 3],
        two=SCALES[10, 2],
        zeros=BYTES[10, 2],
    ),
    "rows of a table of int4": Fused(
        "y0 = ms.GatherBlockQuantized<block_size=16>(table, ids, across, zeros)\n"
        "y1 = ms.GatherBlockQuantized<block_size=16, quantize_axis=0>(table, ids, down)\n"
        "y2 = ms.GatherBlockQuantized<block_size=16, gather_axis=1, quantize_axis=0>"
        "(table, ids, down)",
        ids=i64["S"].between(-20, 20),
        table=NIBBLES,
        across=SCALES[20, 2],
        zeros=NIBBLES[:, :2],
        down=SCALES[2, 24],
    ),
}


def experts(attributes, inner=16):
    return Fused(
        f"ms.MoE<{attributes}>(x, logits, w1, b1, w2, b2)",
        x=TOKENS,
        logits=f32["S", 5],
        w1=f32[5, inner, 32].weight,
        b1=f32[5, inner].weight,
        w2=f32[5, 32, 16].weight,
        b2=f32[5, 32].weight,
    )


def quantized_experts(attributes, bits, blocks=(), inputs="", **tensors):
    return Fused(
        f'ms.QMoE<activation_type="swiglu", swiglu_fusion=1, expert_weight_bits={bits}, '
        f"{attributes}>(x, logits, w1, s1, b1, w2, s2{inputs})",
        x=TOKENS,
        logits=f32["S", 4],
        w1=BYTES[4, 64, 4 * bits],
        s1=SCALES[(4, 64, *blocks)],
        b1=f32[4, 64].weight,
        w2=BYTES[4, 32, 4 * bits],
        s2=SCALES[(4, 32, *blocks)],
        **tensors,
    )


SWIGLU = "activation_alpha=1.702, activation_beta=1.0, swiglu_limit=0.7"
MIXTURES = {
    "gated experts": experts(
        f'k=2, normalize_routing_weights=1, activation_type="swiglu", swiglu_fusion=1, {SWIGLU}', 32
    ),
    "blocks of 4 bits": quantized_experts(
        f"k=2, normalize_routing_weights=1, block_size=16, {SWIGLU}",
        4,
        [2],
        ", , , , , z1, z2",
        z1=BYTES[4, 64, 1],
        z2=BYTES[4, 32, 1],
    ),
    "one expert": experts('activation_type="gelu"'),
    "all experts": experts('k=5, activation_type="silu"'),
    "a scale for each row": quantized_experts("k=3, normalize_routing_weights=1", 8),
    "shares of their own": quantized_experts(
        "k=2, normalize_routing_weights=1",
        4,
        (),
        ", " * 8 + "shares",
        shares=f32["S", 4].between(0, 1),
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_onnx_runtime(case, backend):
    case.check(backend)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", MIXTURES.values(), ids=MIXTURES)
def test_mixtures_of_experts_match_onnx_runtime(case, device):
    case.check(device)


def test_a_row_outside_a_quantized_table_is_zeros():
    engine = build(CASES["rows of a packed table"].model(), "cpu")
    rows = engine.run({"ids": np.int32([[9, 10, -10, -11]])})["y1"][0]
    assert rows.any(1).tolist() == [True, False, True, False]


def test_experts_that_were_prepacked_for_cuda_are_refused():
    case = quantized_experts("k=1", 4)
    case.tensors["w1"] = BYTES[4, 32, 32]
    with pytest.raises(tempra.Error, match="qmoe_weights_prepacked=0"):
        build(case.model(), "cpu")
