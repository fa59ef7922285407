"""Reduced precision: what it rounds, what it keeps, and what it records."""

import logging

import numpy as np
import onnx
import pytest

import tempra
from support.cases import Case, boolean, build, f16, f32, i64, onnx_runtime
from support.marks import on_gpus

SIZES = [{"N": 2, "S": 9, "H": 5, "W": 4}, {"N": 1, "S": 3, "H": 2, "W": 3}]
IMAGES = Case(
    """a = Conv<pads=[1,1,1,1]>(x, stem); r = Relu(a); m = MaxPool<kernel_shape=[2,2]>(r)
    b = Conv(m, first, bias); s = Relu(b); d = Conv<group=64, pads=[1,1,1,1]>(s, each)
    c = Conv(d, second); t = Add(c, m); u = Relu(t)
    y = Conv<pads=[1,1,1,1], strides=[2,2]>(u, last)""",
    x=f32["N", 3, "H", "W"],
    stem=f32[64, 3, 3, 3].weight,
    first=f32[64, 64, 1, 1].weight,
    bias=f32[64].weight,
    each=f32[64, 1, 3, 3].weight,
    second=f32[64, 64, 1, 1].weight,
    last=f32[24, 64, 3, 3].weight,
    sizes=SIZES,
)
GAINS = np.where(np.arange(64) % 29 == 5, 40, 1).astype(np.float32)  # outliers, as BERT has
TOKENS = Case(
    """n = LayerNormalization(x, gains); q = MatMul(n, wq); k = MatMul(n, wk)
    qh = Reshape(q, heads); kh = Reshape(k, heads); qt = Transpose<perm=[0,2,1,3]>(qh)
    kt = Transpose<perm=[0,2,3,1]>(kh); s = MatMul(qt, kt); p = Softmax(s); o = MatMul(p, qt)
    ot = Transpose<perm=[0,2,1,3]>(o); j = Reshape(ot, flat); r = Add(j, x)
    h = MatMul(r, up); g = Gelu(h); y = MatMul(g, down)""",
    x=f32["N", "S", 64],
    gains=GAINS,
    heads=[0, 0, 2, 32],
    flat=[0, 0, 64],
    **{
        name: (np.random.default_rng(n).normal(0, 0.06, (64, 64)) / GAINS[:, None]).astype("f4")
        for n, name in enumerate(("wq", "wk"))
    },
    up=f32[64, 96].weight,
    down=f32[96, 40].weight,
    sizes=SIZES,
)


def samples(case, count=12):
    for seed in range(count):
        rng = np.random.default_rng(100 + seed)
        yield {name: x.draw(rng, SIZES[0]) for name, x in case.inputs.items()}


def error_of(engine, case, feeds=None, model=None):
    feeds = feeds or case.feeds()
    got, want = engine.run(feeds)["y"], onnx_runtime(model or case.model(), feeds)["y"]
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def arithmetic_of(engine):
    steps = (getattr(engine, "program", None) or engine._program).code.steps
    return {step.work.precision for step in steps if step.kind not in ("loop", "pointwise")}


@pytest.mark.parametrize(
    ("case", "precision", "name", "tolerance"),
    [
        pytest.param(TOKENS, "tf32", "tf32", 2e-3, id="tokens-tf32"),
        pytest.param(TOKENS, "bf16", "bfloat16", 2e-2, id="tokens-bf16"),
        pytest.param(IMAGES, "bf16", "bfloat16", 2e-2, id="images-bf16"),
        pytest.param(TOKENS, "int8", "int8", 4e-2, id="tokens-int8"),
        # So few pixels calibrate it that some of the new ones are clipped.
        pytest.param(IMAGES, "int8", "int8", 6e-2, id="images-int8"),
        pytest.param(TOKENS, "fp8", "float8_e4m3fn", 1e-1, id="tokens-fp8"),
    ],
)
def test_each_precision_is_used_and_close(case, precision, name, tolerance, backend):
    options = {"calibration": samples(case)} if precision.endswith("8") else {}
    engine = build(case.model(), backend, precision=precision, **options)
    assert all(error_of(engine, case, case.feeds(run)) < tolerance for run in range(2))
    if backend != "cpu" or precision == "int8":
        assert name in arithmetic_of(engine)


# Float32 models that overflow, or lose their meaning, if everything in them becomes float16.

LARGE = np.random.default_rng(0).normal(0, 0.125, (64, 64)).astype(np.float32)
LARGE[:, [5, 41]] *= 600
TRAPS = {
    "a spelled-out normalization": Case(
        """h = MatMul(x, w); mean = ReduceMean<axes=[-1]>(h); d = Sub(h, mean); square = Pow(d, two)
        v = ReduceMean<axes=[-1]>(square); safe = Add(v, tiny); s = Sqrt(safe); n = Div(d, s)
        y = MatMul(n, out)""",
        opset=13,
        x=f32["S", 64],
        w=LARGE,
        out=f32[64, 32].weight,
        two=2.0,
        tiny=1e-12,
    ),
    "a mask of the lowest float": Case(
        """real = Cast<to=1>(mask); padding = Sub(one, real); bias = Mul(padding, lowest)
        kt = Transpose<perm=[0,2,1]>(k); s = MatMul(q, kt); m = Add(s, bias); p = Softmax(m)
        y = MatMul(p, k)""",
        q=f32[9, 3, 16].between(-1, 1),
        k=f32[9, 3, 16].between(-1, 1),
        mask=i64[9, 1, 3].between(0, 2),
        one=1.0,
        lowest=-3.4e38,
    ),
    "long positions": Case(
        """at = Cast<to=1>(position); angle = Mul(at, frequency); c = Cos(angle); q = MatMul(x, w)
        turned = Mul(q, c); y = MatMul(turned, w)""",
        x=f32["S", 32],
        position=i64["S", 1].between(4000, 9000),
        frequency=f32[32].between(0.1, 1).weight,
        w=f32[32, 32].weight,
    ),
    "weights beyond its range": Case(
        "h = MatMul(x, w); n = LayerNormalization(h, g); y = MatMul(n, v)",
        x=f32["S", 64],
        w=LARGE * 1000,
        g=f32[64].weight,
        v=f32[64, 8].weight,
    ),
    "a bias beyond its range": Case(
        "h = MatMul(x, w); a = Add(h, bias); n = LayerNormalization(a, g); y = MatMul(n, w)",
        x=f32[4, 16],
        w=f32[16, 16].weight,
        bias=f32[16].between(-3e5, 3e5).weight,
        g=f32[16].weight,
    ),
    "a table beyond its range": Case(
        "rows = Gather(table, at); y = MatMul(rows, w)",
        at=i64[4].between(0, 9),
        table=f32[9, 16].between(-3e5, 3e5).weight,
        w=f32[16, 16].weight,
    ),
}


@pytest.mark.parametrize("case", TRAPS.values(), ids=TRAPS)
def test_fp16_keeps_wide_what_needs_it(case, backend):
    assert error_of(build(case.model(), backend, precision="fp16"), case) < 1e-2


def layers_of(case, **options):
    """By the node's number, for a GPU."""
    layers = build(case.model(), "interpreted", prepares=False, **options).layer_precisions
    return {int(node.split("node")[1].rstrip("'")): layer for node, layer in layers.items()}


def test_the_engine_says_what_stayed_wide_and_why():
    layers = layers_of(TRAPS["a spelled-out normalization"], precision="fp16")
    assert (layers[0].precision, layers[3].precision) == ("fp16", "fp32")
    assert "squares" in layers[3].reason
    assert "sums" in layers[4].reason
    layers = layers_of(TRAPS["weights beyond its range"], precision="fp16")
    assert (layers[0].precision, layers[2].precision) == ("fp32", "fp16")
    assert "'w'" in layers[0].reason
    layers = layers_of(IMAGES, precision="int8", calibration=samples(IMAGES, 1))
    assert [layers[n].precision for n in (0, 3, 5, 6)] == ["fp16", "int8", "fp16", "int8"]
    assert "few channels" in layers[5].reason


OVERFLOWS = Case(
    "a = MatMul(x, u); h = MatMul(a, w); big = MatMul(h, w); n = LayerNormalization(big, g);"
    "y = MatMul(n, u)",
    x=f32[5, 64].between(50, 99),
    u=f32[64, 64].weight,
    w=np.abs(LARGE) / 9,
    g=f32[64].weight,
)


@on_gpus
def test_an_override_cures_an_overflow(backend):
    model = OVERFLOWS.model()
    with pytest.raises(tempra.Error, match=r"MatMul 'node2'.*precision_overrides"):
        error_of(build(model, backend, precision="fp16"), OVERFLOWS)
    engine = build(model, backend, precision="fp16", precision_overrides={"node[12]": "FP32"})
    assert error_of(engine, OVERFLOWS) < 5e-3
    assert {"float16", "float32"} <= arithmetic_of(engine)


def test_overrides_go_by_name_output_or_operator_and_the_last_wins():
    asked = {"Conv": "bf16", "node3": "fp32", "y": "tf32"}
    layers = layers_of(IMAGES, precision="fp16", precision_overrides=asked)
    assert [layers[n].precision for n in (0, 3, 9)] == ["bf16", "fp32", "tf32"]
    with pytest.raises(tempra.Error, match=r"(?s)'nodee3' matches no node.*'node3'"):
        layers_of(IMAGES, precision_overrides={"nodee3": "fp16"})


def test_an_override_that_can_do_nothing_says_so_and_is_not_recorded(caplog):
    model = Case("h = MatMul(x, w); y = Relu(h)", x=f32[2, 8], w=f32[8, 8].weight).model()
    for pattern, product in (("*", "bf16"), ("Relu", "fp32")):
        layers = build(model, "cpu", precision_overrides={pattern: "bf16"}).layer_precisions
        assert {node: x.precision for node, x in layers.items()} == {"MatMul 'node0'": product}
        assert ("only to products, not to" in caplog.text) == (pattern == "Relu")


def test_a_large_variance_keeps_nothing_wide():
    case = Case(
        "c = Conv(x, w); n = BatchNormalization(c, g, g, g, var); r = Relu(n); y = Conv(r, w)",
        x=f32[1, 8, 4, 4],
        w=f32[8, 8, 1, 1].weight,
        g=f32[8].weight,
        var=f32[8].between(1e5, 1e6).weight,
    )
    layers = build(case.model(), "cpu", precision="fp16").layer_precisions
    assert {layer.precision for layer in layers.values()} == {"fp16"}


def test_a_cpu_without_the_instructions_narrows_weights_and_says_so(caplog):
    with caplog.at_level(logging.WARNING, "tempra"):
        engine = tempra.build(TOKENS.model(), target="sse4", precision="bf16")
    assert "sse4 does not multiply in bf16" in caplog.text
    assert engine._file.durable.weights["up"].dtype.name == "bfloat16"
    assert arithmetic_of(engine) == {"float32"}


@pytest.mark.parametrize("case", [IMAGES, TOKENS], ids=["images", "tokens"])
def test_int8_survives_a_rebuild_for_another_device(case, tmp_path):
    built = build(case.model(), "interpreted", precision="int8", calibration=samples(case))
    built.engine.save(tmp_path / "engine")
    rebuilt = tempra.load(tmp_path / "engine", device="cpu")
    assert "int8" in arithmetic_of(rebuilt)
    feeds = case.feeds()
    got, want = rebuilt.run(feeds)["y"], built.run(feeds)["y"]
    assert np.linalg.norm(got - want) < 2e-2 * np.linalg.norm(want)


def test_int8_refits_with_the_same_ranges_and_smoothing():
    model = TOKENS.model()
    engine = build(model, "cpu", precision="int8", calibration=samples(TOKENS))
    weights = {x.name: x for x in model.graph.initializer}
    new = {name: onnx.numpy_helper.to_array(weights[name])[:, ::-1] * 0.9 for name in ("wq", "up")}
    for name, array in new.items():
        weights[name].CopyFrom(onnx.numpy_helper.from_array(array, name))
    assert error_of(engine, TOKENS, model=model) > 0.5
    engine.refit(new, keep_ranges=True)
    assert error_of(engine, TOKENS, model=model) < 4e-2


def test_smoothing_saves_channels_beside_outliers(monkeypatch):
    case = Case(
        "n = Mul(x, gains); y = MatMul(n, w)",
        w=TOKENS.tensors["wq"],
        x=f32["N", "S", 64],
        gains=GAINS,
        sizes=SIZES,
    )

    def error():
        return error_of(
            build(case.model(), "cpu", precision="int8", calibration=samples(case)), case
        )

    smoothed = error()
    monkeypatch.setattr("tempra.precision.calibration.statistics.SMOOTHS_FROM", np.inf)
    assert smoothed < error() / 3


# The accuracy budget

SPIKY = np.random.default_rng(3).normal(0, 0.1, (64, 64)).astype(np.float32)
SPIKY[0] = 30  # meets a channel of zeros, and leaves no digits for the other weights
ONE_BAD_LAYER = Case(
    "a = MatMul(x, u); m = Mul(a, keep); b = MatMul(m, spiky); y = MatMul(b, v)",
    x=f32["N", "S", 64],
    u=f32[64, 64].weight,
    keep=(np.arange(64) > 0).astype(np.float32),
    spiky=SPIKY,
    v=f32[64, 192].weight,
    sizes=SIZES,
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_budget_keeps_only_the_layer_that_needs_it(device):
    case = ONE_BAD_LAYER
    engine = build(
        case.model(), device, precision="int8", calibration=samples(case), max_error=0.03
    )
    first, bad, last = (engine.layer_precisions[f"MatMul 'node{n}'"] for n in (0, 2, 3))
    assert [x.precision for x in (first, bad, last)] == ["int8", "fp16", "int8"]
    assert bad.error > 0.3 > 0.03 > max(first.error, last.error) > 0
    assert (first.gain, bad.gain, last.gain) == pytest.approx((0.2, 0.2, 0.6))
    assert error_of(engine, case, next(samples(case))) < 0.03


@pytest.mark.gpu
def test_the_budget_finds_an_overflow():
    feeds = OVERFLOWS.feeds()
    engine = build(OVERFLOWS.model(), "cuda", precision="fp16", calibration=[feeds], max_error=0.01)
    assert error_of(engine, OVERFLOWS) < 0.01
    measured = [x.precision for x in engine.layer_precisions.values() if x.gain]
    assert set(measured) == {"fp16", "fp32"}


def test_a_budget_out_of_reach_says_how_close_it_came():
    case = Case("MatMul(x, w)", x=f32["S", 64], w=f32[64, 32].weight)
    with pytest.raises(tempra.Error, match=r"max_error = 1e-05: the closest has an error of 0\.0"):
        build(case.model(), "cpu", precision="int8", calibration=samples(case), max_error=1e-5)


def test_a_float16_model_can_be_calibrated():
    case = Case(
        "h = MatMul(x, u); r = Relu(h); y = MatMul(r, u2)",
        x=f16["S", 64],
        u=f16[64, 64].weight,
        u2=f16[64, 8].weight,
    )
    engine = build(case.model(), "cpu", precision="int8", calibration=samples(case))
    assert arithmetic_of(engine) == {"int8"}
    assert error_of(engine, case) < 4e-2


def test_layers_in_branches_and_shared_weights_stay_in_floats():
    case = Case(
        "a = MatMul(x, u); b = MatMul(a, shared); c = MatMul(b, shared);"
        "y = If<then_branch=t() => (o) {r=Relu(c) o=MatMul(r, v)}, "
        "else_branch=e() => (n) {n=Neg(c)}>(flag)",
        x=f32["S", 64],
        flag=boolean.between(1, 2),
        **dict.fromkeys(("u", "shared", "v"), f32[64, 64].weight),
    )
    engine = build(case.model(), "cpu", precision="int8", calibration=samples(case))
    products = [x for node, x in engine.layer_precisions.items() if node.startswith("MatMul")]
    assert sorted(x.precision for x in products) == ["fp16", "fp16", "fp16", "int8"]
    assert error_of(engine, case) < 4e-2
