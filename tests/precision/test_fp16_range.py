"""What FP16 is too narrow for stays wide, and a refit cannot bring it in later."""

import numpy as np
import pytest

import tempra
from support.cases import Case, build, f16, f32, i64, onnx_runtime
from tempra.api.view import EngineView

GPU = pytest.mark.parametrize("gpu", ["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])


def normal(*shape, scale=1.0, dtype=np.float32):
    return (np.random.default_rng(sum(shape)).normal(size=shape) * scale).astype(dtype)


def error_of(engine, case, axis=None):
    feeds = case.feeds()
    got, want = (
        x["y"].astype(float) for x in (engine.run(feeds), onnx_runtime(case.model(), feeds))
    )
    return np.max(np.linalg.norm(got - want, axis=axis) / np.linalg.norm(want, axis=axis))


def stream(scale, dtype=np.float32):
    """A residual stream that is normalized only on its way into each branch, as in T5."""
    return Case(
        """e = Gather(table, i); n = LayerNormalization(e, gain); h = MatMul(n, a); r = Add(e, h)
        m = LayerNormalization(r, gain); g = MatMul(m, b); s = Add(r, g)
        o = LayerNormalization(s, gain); y = MatMul(o, b)""",
        i=i64[40].between(0, 99),
        table=normal(99, 64, dtype=dtype),
        gain=np.ones(64, dtype),
        a=normal(64, 64, scale=scale, dtype=dtype),
        b=normal(64, 64, scale=0.1, dtype=dtype),
    )


@GPU
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_large_residual_stream_stays_wide_and_its_products_do_not(gpu, dtype):
    case = stream(5000, dtype)
    engine = build(case.model(), gpu, precision="fp16")
    wide = {name: x.astype(np.float32) for name, x in case.tensors.items() if name != "i"}
    exact = Case(";".join(case.lines), i=case.tensors["i"], **wide)
    assert error_of(engine, exact) < 5e-3
    layers = getattr(engine, "engine", engine).layer_precisions
    assert {x.precision for node, x in layers.items() if "MatMul" in node} == {"fp16"}


def test_a_spelled_out_normalization_starts_an_estimate_and_a_stripped_engine_remembers():
    case = Case(
        """q = Pow(x, two); v = ReduceMean<axes=[-1]>(q); d = Sqrt(v); k = Div(one, d)
        n = Mul(x, k); h = MatMul(n, a); r = Add(x, h); y = MatMul(r, b)""",
        opset=13,
        x=f32[4, 64],
        one=1.0,
        two=2.0,
        a=normal(64, 64, scale=5000),
        b=normal(64, 8),
    )
    engine = tempra.build(case.model(), device="cpu", precision="fp16")
    for each in (engine, tempra.load(engine.to_bytes(strip=True))):
        assert EngineView(each).settings.wide_results[:1] == ("Add 'node6'",)
        assert each.layer_precisions["MatMul 'node7'"].precision == "tf32"


def test_an_ordinary_stream_stays_narrow():
    engine = tempra.build(stream(0.2).model(), device="cpu", precision="fp16")
    assert EngineView(engine).settings.wide_results == ()
    assert {x.precision for x in engine.layer_precisions.values()} == {"fp16"}


def test_a_small_class_token_keeps_nothing_wide():
    case = Case(
        """h = MatMul(x, w); size = Shape(h); token = Expand(cls, size)
        c = Concat<axis=1>(token, h); n = LayerNormalization(c, gain)
        g = MatMul(n, w); r = Add(c, g); y = MatMul(r, w)""",
        x=f32["N", 1, 16],
        cls=normal(1, 1, 16, scale=1e-6),
        gain=np.ones(16, np.float32),
        w=normal(16, 16, scale=0.2),
    )
    engine = tempra.build(case.model(), device="cpu", precision="fp16")
    assert EngineView(engine).settings.wide_results == ()
    assert {x.precision for x in engine.layer_precisions.values()} == {"fp16"}


ONE_SMALL_COLUMN = normal(64, 16) * np.where(np.arange(16) == 3, 1e-8, 1).astype(np.float32)
SMALL = {
    "a matrix": Case("y = MatMul(x, w)", x=f32[8, 64], w=normal(64, 16, scale=1e-8)),
    "one column": Case("y = MatMul(x, w)", x=f32[8, 64], w=ONE_SMALL_COLUMN),
    "filters": Case("y = Conv(x, w)", x=f32[8, 8, 2, 2], w=normal(8, 8, 1, 1, scale=1e-8)),
    "a table": Case(
        "e = Gather(table, i); y = MatMul(e, w)",
        i=i64[8].between(0, 9),
        table=normal(9, 16, scale=1e-8),
        w=normal(16, 16),
    ),
    "and then large ones": Case(
        "h = MatMul(x, w); r = Relu(h); y = MatMul(r, v)",
        x=f32[8, 64],
        w=normal(64, 16, scale=1e-9),
        v=normal(16, 16, scale=1e4),
    ),
}


@pytest.mark.parametrize("case", SMALL.values(), ids=SMALL)
def test_small_weights_keep_their_digits(case, backend):
    assert error_of(build(case.model(), backend, precision="fp16"), case, axis=0) < 5e-3


def squared_relu():
    up = normal(32, 64, scale=0.2, dtype=np.float16)
    up[:, 3] *= 400
    tensors = {"up": up, "down": normal(64, 16, scale=0.002, dtype=np.float16)}
    text = "h = MatMul(x, up); r = Relu(h); s = Mul(r, r); y = MatMul(s, down)"
    return Case(text, x=f16[12, 32], **tensors)


def assert_squared_relu_is_right(engine):
    case = squared_relu()
    feeds, up, down = case.feeds(), case.tensors["up"], case.tensors["down"]
    squares = (feeds["x"].astype(float) @ up).clip(0) ** 2
    assert squares.max() > 65504
    np.testing.assert_allclose(engine.run(feeds)["y"], squares @ down, rtol=5e-3, atol=0.05)


def test_a_float16_model_keeps_fp32_between_its_products_on_the_cpu():
    assert_squared_relu_is_right(build(squared_relu().model(), "cpu"))


@GPU
def test_an_override_widens_a_float16_model(gpu):
    overrides = {"node3": "fp32"}
    assert_squared_relu_is_right(build(squared_relu().model(), gpu, precision_overrides=overrides))


@pytest.mark.parametrize("strip", [False, True])
def test_a_refit_may_not_leave_the_range(strip):
    weights = {"w": normal(16, 16), "bias": normal(16), "huge": normal(16, scale=1e6)}
    text = "h = MatMul(x, w); a = Add(h, bias); g = MatMul(a, w); y = Add(g, huge)"
    model = Case(text, x=f32[2, 16], **weights).model()
    engine = tempra.load(tempra.build(model, device="cpu", precision="fp16").to_bytes(strip=strip))
    for name, factor, message in [
        ("bias", 1e6, "beyond"),
        ("w", 1e6, "beyond"),
        ("w", 1e-8, "small"),
    ]:
        with pytest.raises(tempra.Error, match=f"'{name}' has values.* {message}"):
            engine.refit(weights | {name: weights[name] * np.float32(factor)})
    engine.refit(weights | {"huge": 2 * weights["huge"]})
    assert not engine.missing_weights


@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32", "int4"])
@pytest.mark.parametrize("coordinates", [1, 2], ids=["rotary", "fourier features"])
def test_a_product_that_makes_angles_stays_in_fp32(coordinates, precision):
    case = Case(
        "at = Cast<to=1>(places); a = MatMul(at, speeds); t = Concat<axis=1>(a, a); c = Cos(t)\n"
        "y = Identity(c); y1 = MatMul(c, w)",
        places=i64["S", coordinates].between(2000, 9000),
        speeds=f32[coordinates, 32].between(0, 1).weight,
        w=f32[64, 32].weight,
    )
    model, feeds = case.model(), case.feeds()
    engine = tempra.build(model, device="cpu", precision=precision)
    assert abs(engine.run(feeds)["y"] - onnx_runtime(model, feeds)["y"]).max() < 5e-3
    precisions = [engine.layer_precisions[f"MatMul 'node{n}'"].precision for n in (1, 5)]
    assert precisions == ["fp32", precision]
