"""Every family of GPU kernels, in a spread of its tactics, on ragged shapes."""

from dataclasses import astuple
from unittest import mock

import numpy as np
import pytest

from support.cases import Case, assert_close, boolean, build, f32, onnx_runtime
from support.marks import on_gpus
from tempra.backends.cuda import targets
from tempra.backends.cuda.generation import Generator
from tempra.backends.cuda.kernels.attention import Flash
from tempra.backends.cuda.kernels.depthwise import GroupPatches, Patches
from tempra.backends.cuda.kernels.loops import ByRows, Flat, Squares
from tempra.backends.cuda.kernels.matmul import PackedMatmul, Tiled
from tempra.backends.cuda.kernels.ping_pong import PingPong, PingPongConvolution
from tempra.backends.cuda.kernels.resident_weights import ResidentWeights, can_stay_resident
from tempra.backends.cuda.kernels.split_keys import SplitKeys
from tempra.backends.cuda.kernels.tma_convolution import TmaConvolution, can_gather_with_tma
from tempra.backends.cuda.kernels.tma_matmul import TmaMatmul, can_use_tma

ROWS = [{"S": 70}, {"S": 1}]
IMAGES = [{"N": 2, "H": 5, "W": 7}, {"N": 1, "H": 3, "W": 2}]
LAYERS = Case(
    "n = LayerNormalization(x, g); h = MatMul(n, w); b = Add(h, c); a = Gelu(b); "
    "o = MatMul(a, v); r = Add(o, n); y = MatMul(r, w)",
    x=f32["S", 72],
    g=f32[72].between(0.5, 1).weight,
    w=f32[72, 104].weight,
    c=f32[104].weight,
    v=f32[104, 72].weight,
    sizes=ROWS,
)
CONV = Case(
    "a = Conv<pads=[1,1,1,1], strides=[2,1]>(x, w); r = Sigmoid(a); y = Conv<pads=[1,1,1,1]>(r, v)",
    x=f32["N", 32, "H", "W"],
    sizes=IMAGES,
    w=f32[24, 32, 3, 3].weight,
    v=f32[40, 24, 3, 3].weight,
)
DEPTHWISE = Case(
    "a = Conv<group=8, pads=[1,1,1,1]>(x, w, b); s = Add(a, x); "
    "y = Conv<group=8, pads=[2,0,1,2], strides=[2,2], dilations=[1,2]>(s, v)",
    x=f32["N", 8, "H", "W"],
    sizes=IMAGES,
    w=f32[8, 1, 3, 3].weight,
    b=f32[8].weight,
    v=f32[8, 1, 5, 2].weight,
)
TURNED = Case(
    "t = Transpose<perm=[2,1,0]>(x); y = Add(t, z)",
    x=f32["S", 3, 41],
    z=f32[41, 1, "S"],
    sizes=ROWS,
)
ATTENTION = Case(
    "kt = Transpose<perm=[0,2,1]>(k); s = MatMul(q, kt); t = Mul(s, scale); "
    "m = Where(keep, t, low); p = Softmax(m); y = MatMul(p, v)",
    q=f32[2, "S", 40],
    k=f32[2, "S", 40],
    v=f32[2, "S", 24],
    keep=boolean[2, 1, "S"],
    low=-3e38,
    scale=0.15,
    sizes=ROWS,
)

SHARED_HEADS = Case(
    "a = Tanh(k); b = Tanh(v); y = Attention(q, a, b)",
    opset=23,
    q=f32[1, 2, "S", 40],
    k=f32[1, 1, "S", 40],
    v=f32[1, 1, "S", 24],
    sizes=ROWS[:1],
)
DECODING = Case(
    "y = Attention(q, k, v, keep)",
    opset=23,
    q=f32[1, 6, "S", 40],
    k=f32[1, 2, "T", 40],
    v=f32[1, 2, "T", 24],
    keep=boolean[1, 1, "S", "T"],
    sizes=[{"S": 2, "T": 150}, {"S": 1, "T": 3}],
)
GATED = Case(
    "n = LayerNormalization(x, g); a = MatMul(n, w); s = Sigmoid(a); b = MatMul(n, u)\n"
    "m = Mul(s, b); y = MatMul(m, v)",
    x=f32["S", 64],
    g=f32[64].between(0.5, 1).weight,
    w=f32[64, 72].weight,
    u=f32[64, 72].weight,
    v=f32[72, 16].weight,
    sizes=ROWS,
)
DEEP = Case(
    "a = Tanh(x); h = MatMul(a, w); r = Add(h, a); o = MatMul(r, v); y = MatMul(o, w)",
    x=f32["S", 128],
    w=f32[128, 128].weight,
    v=f32[128, 128].weight,
    sizes=[{"S": 330}],
)
GROUPED = Case(
    "a = Conv<group=4, pads=[1,1,1,1]>(x, w, b); r = Relu(a); "
    "y = Conv<group=2, pads=[2,0,1,2], strides=[2,1], dilations=[1,2]>(r, v)",
    x=f32["N", 8, "H", "W"],
    sizes=IMAGES,
    w=f32[16, 2, 3, 3].weight,
    b=f32[16].weight,
    v=f32[8, 8, 3, 2].weight,
)

IN_TURNS = {"warps": 4, "blocks_per_sm": 1}
TACTICS = [
    (LAYERS, PingPong(rows=64, columns=32, depth=32, stages=2, consumers=2, pieces=1, **IN_TURNS)),
    (LAYERS, PingPong(rows=64, columns=96, depth=16, stages=3, consumers=3, pieces=3, **IN_TURNS)),
    (GATED, PingPong(rows=128, columns=128, depth=64, stages=3, consumers=2, pieces=2, **IN_TURNS)),
    (DEEP, PingPong(rows=64, columns=64, depth=32, stages=3, consumers=1, pieces=1, **IN_TURNS)),
    (DEEP, TmaMatmul(rows=64, columns=96, depth=32, stages=2, pieces=3, split=2, **IN_TURNS)),
    (LAYERS, ResidentWeights(rows=64, columns=16, depth=32, stages=1, **IN_TURNS)),
    (CONV, ResidentWeights(rows=128, columns=32, depth=16, stages=4, warps=8, blocks_per_sm=2)),
    (GATED, ResidentWeights(rows=64, columns=64, depth=64, stages=1, **IN_TURNS)),
    (LAYERS, Tiled(rows=16, columns=32, depth=32, warps=2, stages=3)),
    (LAYERS, Tiled(rows=64, columns=32, depth=64, split=2, warps=4, stages=3)),
    (LAYERS, Tiled(rows=128, columns=64, depth=16, warps=8, stages=2)),
    (
        LAYERS,
        TmaMatmul(rows=64, columns=64, depth=64, blocks_per_sm=2, pieces=1, warps=4, stages=3),
    ),
    (
        LAYERS,
        TmaMatmul(rows=128, columns=256, depth=64, blocks_per_sm=1, pieces=2, warps=8, stages=3),
    ),
    (
        LAYERS,
        TmaMatmul(rows=64, columns=96, depth=64, blocks_per_sm=2, pieces=3, warps=4, stages=3),
    ),
    (LAYERS, ByRows(rows=16, columns=128, warps=4)),
    (LAYERS, ByRows(rows=32, columns=32, warps=1)),
    (CONV, Tiled(rows=64, columns=32, depth=32, split=3, warps=4, stages=3)),
    (CONV, Tiled(rows=32, columns=64, depth=64, warps=4, stages=4)),
    (GROUPED, GroupPatches(patch=(4, 2), vector=4, warps=4)),
    (DEPTHWISE, Flat(length=2048, warps=4)),
    (TURNED, Squares(rows=16, columns=64, warps=4)),
    (TURNED, Squares(rows=32, columns=16, warps=2)),
    (DEPTHWISE, Patches(patch=(1, 1), vector=8, warps=4)),
    (DEPTHWISE, Patches(patch=(4, 2), vector=2, warps=4)),
    (ATTENTION, Flash(queries=16, keys=32, warps=2, stages=2)),
    (ATTENTION, Flash(queries=64, keys=64, warps=4, stages=2)),
    (ATTENTION, Flash(queries=32, keys=256, warps=4)),
    (SHARED_HEADS, Flash(queries=64, keys=32, warps=4, stages=2, tma=True)),
    (DECODING, SplitKeys(queries=16, keys=16, warps=2, stages=2)),
    (GATED, Tiled(rows=64, columns=32, depth=32, split=2, warps=4, stages=3)),
    (
        GATED,
        TmaMatmul(rows=64, columns=128, depth=64, blocks_per_sm=2, pieces=2, warps=4, stages=3),
    ),
]


def forcing(tactic, used):
    """Put a tactic first wherever its family is on offer."""
    ranked = Generator.tactics

    def tactics(self, kernel, point):
        needs_tma = isinstance(tactic, TmaMatmul) or getattr(tactic, "tma", False)
        if needs_tma and not self.gpu.is_hopper_or_later:
            pytest.skip("this card has no TMA")
        if tactic.is_gluon and not self.gpu.has_wgmma:
            pytest.skip("this card is no Hopper")
        offered, is_product = ranked(self, kernel, point), isinstance(kernel, PackedMatmul)
        if isinstance(tactic, TmaConvolution):
            fits = is_product and can_gather_with_tma(kernel)
        elif isinstance(tactic, TmaMatmul):
            fits = is_product and can_use_tma(kernel)
        elif isinstance(tactic, ResidentWeights):
            fits = is_product and can_stay_resident(kernel)
        else:
            fits = any(type(other) is type(tactic) for other in offered)
        if fits and not kernel.runs_at_load:
            used.append(kernel)
            return [tactic, *offered]
        return offered

    return mock.patch.object(Generator, "tactics", tactics)


@on_gpus
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("case", "tactic"), TACTICS, ids=[f"{type(t).__name__}{astuple(t)}" for _, t in TACTICS]
)
def test_tactic_is_right(case, tactic, precision, backend, monkeypatch):
    uses_tma = isinstance(tactic, TmaMatmul) or getattr(tactic, "tma", False)
    if (uses_tma or tactic.is_gluon) and precision == "fp32":
        pytest.skip("it is not used for float32")
    if tactic.is_gluon:  # Blocks then take tile after tile.
        monkeypatch.setitem(targets._PROCESSORS, 90, 2)
    if case is GATED:  # Tiles then go down bands of rows.
        monkeypatch.setattr("tempra.backends.cuda.kernels.matmul.MOST_CACHED_WEIGHT_BYTES", 0)
    used = []
    with forcing(tactic, used):
        # Splitting needs the variant that is specialized for the optimum.
        is_fixed = getattr(tactic, "split", 1) > 1 or case is SHARED_HEADS
        case.check(backend, precision=precision, symbolic=not is_fixed)
    assert used


BOTTLENECK = Case(
    """a = Conv<pads=[2,2,2,2], strides=[2,2]>(x, w0); r = Relu(a)
    b = Conv<pads=[1,1,1,1]>(r, w1, bias); s = Add(b, r)
    t = Relu(s); c = Conv<pads=[1,1,1,1], strides=[2,2]>(t, w2); d = Conv<strides=[2,2]>(t, w3)
    u = Add(c, d); e = Conv(u, w4); v = Add(e, u); y = Conv(v, w5)""",
    x=f32["N", 3, 11, 20],
    w0=f32[128, 3, 5, 5].weight,
    w1=f32[128, 128, 3, 3].between(-0.04, 0.04).weight,
    bias=f32[128].weight,
    w2=f32[192, 128, 3, 3].between(-0.04, 0.04).weight,
    w3=f32[192, 128, 1, 1].weight,
    w4=f32[192, 192, 1, 1].between(-0.1, 0.1).weight,
    w5=f32[8, 192, 1, 1].weight,
    sizes=[{"N": 3}],
)
COPIED = {"depth": 64, "blocks_per_sm": 2, "warps": 4, "stages": 2}
NARROW_TACTICS = [
    ("int8", Tiled(rows=64, columns=128, depth=64, warps=4, stages=3)),
    ("int8", Tiled(rows=64, columns=64, depth=64, split=2, warps=4, stages=3)),
    ("int8", TmaMatmul(rows=64, columns=128, pieces=2, unrolled=True, **COPIED)),
    ("fp8", TmaMatmul(rows=128, columns=64, pieces=1, **COPIED)),
    ("int8", TmaConvolution(rows=64, columns=128, pieces=2, box=(2, 4, 8), **COPIED)),
    ("int8", TmaMatmul(rows=64, columns=192, pieces=3, **COPIED)),
    ("int8", PingPong(rows=64, columns=192, pieces=3, consumers=1, **COPIED)),
    ("fp8", PingPong(rows=64, columns=64, pieces=1, consumers=1, **COPIED)),
    (
        "int8",
        PingPongConvolution(rows=64, columns=128, pieces=2, box=(2, 4, 8), consumers=1, **COPIED),
    ),
    (
        "fp16",
        PingPongConvolution(rows=64, columns=160, pieces=5, box=(4, 4, 4), consumers=1, **COPIED),
    ),
    ("bf16", PingPong(rows=64, columns=128, pieces=2, consumers=1, **COPIED)),
    ("bf16", ResidentWeights(rows=64, columns=64, **COPIED)),
    ("int8", ResidentWeights(rows=64, columns=64, **COPIED)),
    ("fp16", ResidentWeights(rows=64, columns=32, **COPIED)),
    ("fp16", TmaConvolution(rows=64, columns=160, pieces=5, box=(4, 4, 4), **COPIED)),
    ("fp16", TmaConvolution(rows=64, columns=128, pieces=1, box=(4, 4, 4), **COPIED)),
]


@on_gpus
@pytest.mark.parametrize(
    ("precision", "tactic"),
    NARROW_TACTICS,
    ids=[f"{precision} {type(t).__name__}{astuple(t)}" for precision, t in NARROW_TACTICS],
)
def test_narrow_tactic_is_right(precision, tactic, backend, monkeypatch):
    monkeypatch.setattr("tempra.backends.cuda.templates.LEAST_INTERLEAVED", 0)
    model, feeds, used = BOTTLENECK.model(symbolic=False), BOTTLENECK.feeds(), []
    options = {} if "16" in precision else {"calibration": [feeds], "calibration_method": "minmax"}
    ranked = Generator.tactics

    def tactics(self, kernel, point):
        """FP32 kernels that calibrate keep their own tactics."""
        is_narrow = getattr(kernel, "precision", np.dtype("f4")).itemsize < 4
        return (forced if is_narrow else ranked)(self, kernel, point)

    forced = forcing(tactic, used).new
    monkeypatch.setattr(Generator, "tactics", tactics)
    got = build(model, backend, precision=precision, **options).run(feeds)["y"]
    want = onnx_runtime(model, feeds)["y"]
    tolerance = {"fp16": 2e-3, "bf16": 2e-2, "int8": 4e-2, "fp8": 0.12}[precision]
    assert np.linalg.norm(got - want) < tolerance * np.linalg.norm(want)
    assert any(kernel.interleaved for kernel in used) == ("8" in precision)
    assert len(used) >= 2


@on_gpus
@pytest.mark.parametrize("box", [(1, 8, 8), (4, 4, 4)])
def test_a_tma_convolution_with_a_bias_for_each_image_inside_a_concat(box, backend):
    case = Case(
        "a = Conv(x, u); c = Conv<pads=[1,1,1,1]>(a, w); b = Add(c, bias)\n"
        "both = Concat<axis=1>(b, a); y0 = Conv(both, v)\n"
        "d = Conv<pads=[1,1,1,1], strides=[2,2]>(a, w); y1 = Conv(d, u)",
        x=f32[3, 64, 6, 10],
        u=f32[64, 64, 1, 1].weight,
        w=f32[64, 64, 3, 3].between(-0.05, 0.05).weight,
        bias=f32[3, 64, 1, 1],
        v=f32[8, 128, 1, 1].weight,
    )
    used = []
    with forcing(TmaConvolution(rows=64, columns=64, pieces=1, box=box, **COPIED), used):
        case.check(backend, precision="fp16")
    assert len(used) == 2


@on_gpus
@pytest.mark.parametrize(
    "tactic",
    [
        TmaMatmul(rows=64, columns=64, pieces=1, **COPIED),
        PingPong(rows=64, columns=64, pieces=1, consumers=1, **COPIED),
        ResidentWeights(rows=64, columns=64, **COPIED),
    ],
    ids=lambda tactic: type(tactic).__name__,
)
def test_a_product_whose_profile_needs_64_bit_offsets(tactic, backend):
    model, feeds, used = DEEP.model(symbolic=True), DEEP.feeds(), []
    with forcing(tactic, used):
        engine = build(model, backend, precision="fp16", profiles=[{"S": (1, 330, 2**25)}])
    assert_close(engine.run(feeds), onnx_runtime(model, feeds), is_rough=True)
    assert len(used) >= 2


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [64, 4096])
def test_fp32_products_are_as_exact_as_fp32_sums(depth):
    case = Case("MatMul(x, w)", x=f32[256, depth], w=f32[depth, 256])
    feeds = case.feeds()
    x, w = feeds["x"], feeds["w"]
    x[0, 0], w[0], x[1, 1] = np.finfo(np.float32).max, 0, np.inf
    exact, plain = x[2:].astype(np.float64) @ w, np.zeros((254, 256), np.float32)
    for k in range(depth):
        plain += x[2:, k, None] * w[k]
    y = build(case.model(), "cuda").run(feeds)["y"]
    assert np.linalg.norm(y[2:] - exact) <= 1.5 * np.linalg.norm(plain - exact)
    assert np.isfinite(y[0]).all()
    np.testing.assert_array_equal(y[1], np.inf * w[1])
