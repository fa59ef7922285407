"""Two products in one kernel, in each of their tactics."""

from unittest import mock

import numpy as np
import pytest

import tempra
from support.cases import Case, build, f32
from support.kernels import scheduled
from tempra.api.view import EngineView
from tempra.backends.cuda.generation import Generator
from tempra.backends.cuda.kernels.back_to_back import BackToBack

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
on_gpus = pytest.mark.parametrize(
    "backend", ["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)]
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
