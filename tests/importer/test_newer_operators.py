"""Operators that are imported by their function bodies, or that ONNX Runtime cannot check."""

import numpy as np
import onnx.defs
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

import tempra
from support.cases import Case, assert_close, build, f32, i8, i32, i64, u8
from tempra.importer.standard.quantized.gguf import FORMATS

X, GAIN = f32["N", "S", 6], f32[6].weight
CASES = {
    "affine grid": Case(
        "s = Shape(x); y = AffineGrid(theta, s)", x=f32["N", 1, "H", "W"], theta=f32["N", 2, 3]
    ),
    "centre crop": Case("CenterCropPad<axes=[1,2]>(x, to)", x=X, to=[9, 3]),
    "losses": Case(
        "y0, y1 = SoftmaxCrossEntropyLoss(x, labels, w)\n"
        'y2 = NegativeLogLikelihoodLoss<reduction="none", ignore_index=2>(x, labels)',
        x=f32["N", 6, "S"],
        labels=i64["N", "S"].between(0, 6),
        w=GAIN.between(0.5, 2),
    ),
    "group norm by groups": Case(
        "GroupNormalization<num_groups=2>(x, g, g)", x=f32["N", 6, "S"], g=f32[2].weight, opset=18
    ),
    "fourier transform of an odd length": Case("DFT(z, n)", z=f32[1, 500, 2], n=525),
    "signed shifts": Case(
        'y0 = BitShift<direction="LEFT">(a, b); y1 = BitShift<direction="RIGHT">(a, b)',
        a=i8["T"],
        b=i8["T"].between(-2, 11),
        opset=28,
    ),
    "bits": Case("y0 = BitCast<to=6>(x); y1 = BitCast<to=1>(y0)", x=X, opset=26),
    "near zero": Case("y0 = Expm1(x); y1 = Log1p(x)", x=X.between(-1e-6, 1e-6), opset=29),
    "gates": Case("y0 = SwiGLU(x, x); y1 = GeGLU(x, x)", x=X, opset=29),
    "running log-sum-exp": Case("LogCumSumExp<axis=1>(x)", x=X, opset=29),
    "causal conv": Case(
        'y0, y1 = CausalConvWithState<activation="silu">(x, w, , past)',
        x=f32["N", 6, "S"],
        w=f32[6, 1, 3].weight,
        past=f32["N", 6, 2],
        opset=29,
    ),
    "linear attention": Case(
        'y0, y1 = LinearAttention<q_num_heads=2, kv_num_heads=2, update_rule="linear">(x, x, x)',
        x=X,
        opset=29,
    ),
    "experts": Case(
        "GroupedMatMul(x, w, chosen)",
        x=f32["S", 6],
        w=f32[4, 6, 3].weight,
        chosen=i32["S", 2].between(0, 4),
        opset=29,
    ),
    "packing": Case(
        "y0 = Pack<bits=3>(x); s = Shape(x); n = Gather(s, one); y1 = Unpack<bits=3>(y0, n)",
        x=u8["N", "T"].between(0, 8),
        one=1,
        opset=29,
    ),
}


def check_against_reference(model, backend, runs):
    if model.opset_import[0].version > onnx.defs.onnx_opset_version():
        pytest.skip("needs a newer onnx")
    engine, reference = build(model, backend), ReferenceEvaluator(model)
    for feeds in runs:
        with np.errstate(all="ignore"):
            expected = map(np.asarray, reference.run(None, feeds))
        assert_close(engine.run(feeds), dict(zip(reference.output_names, expected, strict=True)))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_the_reference(case, backend):
    check_against_reference(case.model(), backend, map(case.feeds, range(3)))


@pytest.mark.parametrize("name", FORMATS)
def test_packed_blocks_match_the_reference(name):
    elements, size, _ = FORMATS[name]
    text = f'DequantizePacked<format="{name}", shape=[2,{2 * elements}]>(x)'
    case = Case(text, x=u8[4 * size], opset=29)
    data = np.random.default_rng(0).integers(0, 256, 4 * size, np.uint8)
    check_against_reference(case.model(), "cpu", [{"x": data & 0xBF}, {"x": data & 0xDF}])


def test_a_subgraph_in_a_body_sees_the_values_around_its_node():
    """They are named as the body's own are, which must not hide them."""
    text = """<ir_version: 10, opset_import: ["": 23, "ai.onnx.preview": 1]>
    g (float[1,2,S,4] x, float[S,S] Q) => (float[1,2,S,4] y, float[1,2,S,4] z) <float[1] K = {2}> {
        y = ai.onnx.preview.FlexAttention<score_mod = f (float s) => (float t) {
            bias = Mul(Q, K)  t = Add(s, bias) }>(x, x, x)
        twice = Add(Q, Q)
        z = Attention(x, x, x, twice)
    }"""
    feeds = Case("", x=f32[1, 2, "S", 4], Q=f32["S", "S"]).feeds()
    y, z = build(onnx.parser.parse_model(text), "cpu").run(feeds).values()
    np.testing.assert_allclose(y, z, atol=1e-6)


def test_a_fault_inside_a_body_names_the_models_node():
    case = CASES["losses"]
    feeds = case.feeds()
    feeds["labels"][0, 0] = 6
    with pytest.raises(tempra.Error, match=r"^\w+Loss 'node\d'.*: index 6 "):
        build(case.model(), "cpu").run(feeds)


def test_softplus_keeps_its_digits_far_below_zero(backend):
    x = np.float32([-80, -30, -16, -9, -3, 0, 5, np.inf, -np.inf])
    y = build(Case("Softplus(x)", x=f32[9]).model(), backend).run({"x": x})["y"]
    np.testing.assert_allclose(y, np.logaddexp(0, x.astype(float)), rtol=1e-5)


def test_a_confident_log_softmax_keeps_its_digits(backend):
    engine = build(Case("LogSoftmax(x)", x=f32[2, 3]).model(), backend)
    y = engine.run({"x": np.float32([[0, -20, -np.inf], [5, 5, -90]])})["y"]
    expected = [[-np.exp(-20), -20, -np.inf], [-np.log(2), -np.log(2), -95 - np.log(2)]]
    np.testing.assert_allclose(y, expected, rtol=1e-5)
