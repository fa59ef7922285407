"""8-bit and bfloat16 products in each target's shapes, with portable twins of its instructions."""

import re

import numpy as np
import onnx.reference
import pytest
from cpu_harness import build_like, fenced

import tempra
from support.cases import Case, f32, i8, onnx_runtime, u8

SIZES = [{"S": 21, "H": 7}, {"S": 1, "H": 2}]
# Every byte may be extreme, so sums of pairs in 16 bits would saturate.
U, S = u8.between(0, 256), i8.between(-128, 128)
INTEGERS = Case(
    """y0 = MatMulInteger(a, w); y1 = MatMulInteger(odd, deep)
    y2 = ConvInteger<pads=[1,1,1,1]>(x, filters, zero)
    y3 = ConvInteger<pads=[1,0,1,0], group=2>(signed, halves)
    y4 = ConvInteger<pads=[1,3,0,2], strides=[1,2]>(colours, stem)
    y5 = ConvInteger<pads=[4,4,4,4], dilations=[4,4]>(wide, sparse)
    y6 = ConvInteger<pads=[4,4,4,4], dilations=[4,4]>(wide_signed, sparse, offset)""",
    wide=U[1, 35, "H", 5],
    wide_signed=S[1, 35, "H", 5],
    sparse=S[5, 35, 3, 3].weight,
    offset=np.int8(-9),
    a=U["S", 72],
    w=S[72, 40].weight,
    odd=S["S", 3001],
    deep=S[3001, 70].weight,
    x=U[1, 8, "H", 5],
    filters=S[24, 8, 3, 3].weight,
    zero=np.uint8(77),
    signed=S[1, 6, "H", 5],
    halves=S[12, 3, 3, 1].weight,
    colours=U[1, 3, "H", 9],
    stem=S[12, 3, 2, 7].weight,
    sizes=SIZES,
)
FLOATS = Case(
    "h = MatMul(a, w); y0 = MatMul(h, v); y1 = Conv<pads=[1,1,1,1]>(x, filters)"
    "; y2 = Conv<pads=[4,4,4,4], dilations=[4,4]>(wide, sparse)",
    wide=f32[1, 35, "H", 5],
    sparse=f32[5, 35, 3, 3].weight,
    a=f32["S", 71],
    w=f32[71, 40].weight,
    v=f32[40, 70].weight,
    x=f32[1, 3, "H", 5],
    filters=f32[24, 3, 3, 3].weight,
    sizes=SIZES,
)


@pytest.mark.parametrize("target", ["avx512_vnni", "avx512", "avx2_vnni", "sse4", "neon"])
def test_integer_sums_are_exact(target):
    engine, oracle = (
        build_like(target, INTEGERS.model()),
        onnx.reference.ReferenceEvaluator(INTEGERS.model()),
    )
    for run in range(len(SIZES)):
        feeds = INTEGERS.feeds(run)
        results = engine.run({name: fenced(x) for name, x in feeds.items()})
        for got, want in zip(results.values(), oracle.run(None, feeds), strict=True):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("target", "side", "channels", "tactic"),
    [
        ("avx2", 47, 22, "patches of 4"),
        ("avx2", 7, 1826, "patches of 2"),
        ("avx2", 13, 1826, "patches of 4"),
        ("avx2", 7, 1830, "6x16 tiles"),
        ("avx512", 25, 38, "patches of 4"),
        ("neon", 13, 38, "patches of 4"),
    ],
)
@pytest.mark.parametrize("kind", [U, S], ids=["unsigned", "signed"])
def test_winograd_on_bytes_is_exact_at_their_extremes(kind, target, side, channels, tactic):
    random, dtype = np.random.default_rng(0), kind[1].dtype
    ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    w = random.choice(np.array([-128, 127], np.int8), (19, channels, 3, 3))
    w[0], w[1] = -128, 127
    x = random.choice(ends, (3, channels, side, side + 1))
    x[0], x[1] = ends
    case = Case("ConvInteger<pads=[1,1,0,2]>(x, w)", x=kind[1, *x.shape[1:]], w=w)
    engine = build_like(target, case.model())
    assert any(tactic in step.launches[0].tactic for step in engine._program.code.steps)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (1, 2)]).astype(float)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    for image, expected in zip(
        x, np.einsum("ncyxij,kcij->nkyx", windows, w, optimize=True), strict=True
    ):
        (result,) = engine.run({"x": fenced(image[None])}).values()
        np.testing.assert_array_equal(result[0], expected)


def test_bfloat16_products():
    engine = build_like("avx512_bf16", FLOATS.model(), precision="bf16")
    products = [step for step in engine._program.code.steps if step.kind != "loop"]
    assert [step.work.precision for step in products] == ["bfloat16"] * 4
    for run in range(len(SIZES)):
        feeds = FLOATS.feeds(run)
        expected = onnx_runtime(FLOATS.model(), feeds)
        for name, got in engine.run({name: fenced(x) for name, x in feeds.items()}).items():
            assert np.linalg.norm(got - expected[name]) < 6e-3 * np.linalg.norm(expected[name])


@pytest.mark.parametrize(
    ("target", "precision", "opcode"),
    [
        ("avx512_vnni", "fp32", rb"\x62.[\x05-\x7d].\x50"),  # vpdpbusd, with its EVEX prefix
        ("avx2_vnni", "fp32", rb"\xc4[\x02-\xe2][\x05-\x7d]\x50"),  # and with VEX
        ("avx512_bf16", "bf16", rb"\x62.[\x06-\x7e].\x52"),  # vdpbf16ps
    ],
)
def test_the_real_instructions_are_emitted(target, precision, opcode):
    integers = Case("MatMulInteger(a, w)", a=U[48, 72], w=S[72, 64].weight)
    case = (
        integers
        if precision == "fp32"
        else Case("MatMul(a, w)", a=f32[48, 72], w=f32[72, 64].weight)
    )

    def count(name):
        code = tempra.build(case.model(), target=name, precision=precision)._program.code
        return len(re.findall(opcode, b"".join(code.binaries), re.DOTALL))

    assert count(target) >= 48 > count("avx512")
