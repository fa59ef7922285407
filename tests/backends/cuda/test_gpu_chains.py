"""Two products, or a depthwise convolution and its pooling, in one kernel."""

from unittest import mock

import numpy as np
import pytest

import tempra
from support.cases import Case, build, f32
from support.kernels import scheduled
from support.marks import on_gpus
from tempra.api.view import EngineView
from tempra.backends.cuda.generation import Generator
from tempra.backends.cuda.kernels.back_to_back import BackToBack
from tempra.backends.cuda.kernels.pooled_depthwise import PooledDepthwise, WholeImages

ROWS = [{"S": 70}, {"S": 1}]
MLP = Case(
    "n = Tanh(x); h = MatMul(n, u); t = Add(h, c); a = Gelu(t); o = MatMul(a, v); y = Add(o, x)",
    x=f32["S", 48],
    u=f32[48, 136].weight,
    c=f32[136].weight,
    v=f32[136, 48].weight,
    sizes=ROWS,
)
BOTTLENECKS = Case(
    """s = Conv<pads=[1,1,1,1]>(x, w0); r = Relu(s); a = Conv<pads=[1,1,1,1]>(r, w1); b = Relu(a)
    c = Conv(b, w2); d = Add(c, r); e = Relu(d); f = Conv(e, w3); g = Relu(f)
    h = Conv<pads=[1,1,1,1]>(g, w4); y = Add(h, e)""",
    x=f32["N", 8, 5, 7],
    w0=f32[128, 8, 3, 3].weight,
    w1=f32[64, 128, 3, 3].between(-0.04, 0.04).weight,
    w2=f32[128, 64, 1, 1].between(-0.2, 0.2).weight,
    w3=f32[64, 128, 1, 1].between(-0.2, 0.2).weight,
    w4=f32[128, 64, 3, 3].between(-0.04, 0.04).weight,
    sizes=[{"N": 2}, {"N": 1}],
)
EXCITATION = Case(
    """p = GlobalAveragePool(x); a = Conv(p, u, b); r = Sigmoid(a); e = Conv(r, v); s = Sigmoid(e)
    y = Mul(x, s)""",
    x=f32["N", 144, 3, 3],
    u=f32[6, 144, 1, 1].between(-0.2, 0.2).weight,
    b=f32[6].weight,
    v=f32[144, 6, 1, 1].weight,
    sizes=[{"N": 2}, {"N": 19}],
)


@pytest.fixture(autouse=True)
def any_middle_is_large(monkeypatch):
    monkeypatch.setattr("tempra.backends.cuda.chains.LEAST_MIDDLE_BYTES", 0)


def joins(engine):
    steps = EngineView(getattr(engine, "engine", engine)).program.code.steps
    return any(step.launches[0].tactic.startswith("OnChip") for step in steps)


def with_tactic(number):
    ranked = Generator.tactics

    def tactics(self, kernel, point):
        offered = ranked(self, kernel, point)
        return [offered[number]] if isinstance(kernel, BackToBack) else offered

    return mock.patch.object(Generator, "tactics", tactics)


@pytest.mark.parametrize(
    ("case", "is_stored"), [(MLP, False), (BOTTLENECKS, True), (EXCITATION, False)]
)
def test_the_middle_is_stored_only_for_other_readers(case, is_stored):
    (joined,) = (x for x in scheduled(case, "cuda", "fp16") if isinstance(x, BackToBack))
    assert len(joined.writes) == 1 + is_stored


@on_gpus
@pytest.mark.parametrize("tactic", [0, 1, -1])
@pytest.mark.parametrize("case", [MLP, BOTTLENECKS, EXCITATION], ids=["MLP", "ResNet", "SE"])
def test_matches_onnx_runtime(case, tactic, backend):
    with with_tactic(tactic):
        case.check(backend, precision="fp16")


@on_gpus
@pytest.mark.parametrize("interleaves_from", [0, 2**30])
def test_integers_give_what_two_kernels_do(interleaves_from, backend, monkeypatch):
    monkeypatch.setattr("tempra.backends.cuda.templates.LEAST_INTERLEAVED", interleaves_from)
    model, feeds = BOTTLENECKS.model(symbolic=False), BOTTLENECKS.feeds()
    options = {"precision": "int8", "calibration": [feeds]}
    joined, apart = (
        build(model, backend, skip_rewrites=x, **options) for x in ([], ["chain_kernels"])
    )
    assert (joins(joined), joins(apart)) == (True, False)
    np.testing.assert_array_equal(joined.run(feeds)["y"], apart.run(feeds)["y"])


@on_gpus
def test_an_overflow_of_an_operand_that_is_computed_from_halves_is_reported(backend):
    case = Case(
        "h = MatMul(x, w); n = Mul(h, h); y0 = MatMul(n, v); y1 = MatMul(h, v)",
        x=f32[4, 64].between(290, 300),
        w=np.eye(64, dtype="f4"),
        v=f32[64, 16].between(1e-3, 2e-3).weight,
    )
    engine, feeds = build(case.model(), backend, precision="fp16"), case.feeds()
    assert np.isfinite(engine.run({"x": feeds["x"] / 2})["y0"]).all()
    with pytest.raises(tempra.Error, match=r"MatMul.*beyond the range of float16"):
        engine.run(feeds)


@on_gpus
def test_an_overflow_of_the_middle_is_reported(backend):
    case = Case(
        "n = MatMul(x, w); h = MatMul(n, u); r = Relu(h); y = MatMul(r, v)",
        x=f32[4, 300].between(50, 60),
        w=f32[300, 48].between(0.5, 1).weight,
        u=f32[48, 136].between(0.5, 1).weight,
        v=f32[136, 48].weight,
    )
    engine = build(case.model(), backend, precision="fp16")
    assert joins(engine)
    with pytest.raises(tempra.Error, match="beyond the range of float16"):
        engine.run(case.feeds())


def squeezed(pooling, channels=24, stride=1, sides=(5, 7)):
    return Case(
        f"""t = Conv(x, u); d = Conv<group={channels}, pads=[1,1,1,1], strides=[{stride},1]>(t, w)
        a = Sigmoid(d); {pooling}; m = Mul(a, y1); y = Conv(m, v)""",
        x=f32["N", 8, *sides],
        u=f32[channels, 8, 1, 1].weight,
        w=f32[channels, 1, 3, 3].weight,
        v=f32[8, channels, 1, 1].weight,
        pixels=[2, 3],
        sizes=[{"N": 2}, {"N": 1}],
    )


@on_gpus
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("case", "tactic"),
    [
        (squeezed("y1 = GlobalAveragePool(a)"), None),
        (squeezed("y1 = ReduceSum(a, pixels)", channels=3, stride=2), None),
        (
            squeezed("y1 = ReduceMean(a, pixels)", channels=64),
            WholeImages(patch=(2, 2), vector=2, channels=16, warps=4),
        ),
    ],
    ids=["mean", "sum", "ragged patches"],
)
def test_a_depthwise_convolution_pools_its_own_result(case, tactic, precision, backend):
    ranked, used = Generator.tactics, []

    def tactics(self, kernel, point):
        used.append(type(kernel))
        is_forced = tactic and isinstance(kernel, PooledDepthwise)
        return [tactic] if is_forced else ranked(self, kernel, point)

    with mock.patch.object(Generator, "tactics", tactics):
        case.check(backend, precision=precision)
    assert PooledDepthwise in used


@pytest.mark.parametrize(
    "case",
    [
        squeezed("y1 = GlobalMaxPool(a)"),
        squeezed("y1 = ReduceL2(a, pixels)"),
        squeezed("y1 = GlobalAveragePool(t)"),
        squeezed("y1 = GlobalAveragePool(a)", sides=(40, 40)),
        squeezed("y1 = GlobalAveragePool(a)", sides=("H", "W")),
    ],
)
def test_other_reductions_and_large_images_keep_their_own_kernel(case):
    kernels = scheduled(case, "cuda", "fp16", symbolic=True)
    assert not any(isinstance(x, PooledDepthwise) for x in kernels)
