"""Normalizations that are folded into the products around them."""

import numpy as np
import pytest

from support.cases import Case, assert_close, build, f32, onnx_runtime
from support.kernels import scheduled
from support.marks import on_gpus
from tempra.api.view import EngineView
from tempra.runtime.execution.shapes import Sizes

ROWS = [{"S": 21}, {"S": 1}, {"S": 70}]
TENSORS = {
    "x": f32["S", 32],
    "u": f32[32, 48].weight,
    "g": f32[48].between(0.5, 2).weight,
    "b": f32[48].weight,
    "w": f32[48, 80].weight,
    "c": f32[80].weight,
    "v": f32[80, 48].weight,
}
NORMALIZED = "h = MatMul(x, u); n = LayerNormalization(h, g, b)"


def case(text, **tensors):
    used = {name: x for name, x in TENSORS.items() if name in text.translate(_NO_MARKS).split()}
    return Case(text, opset=23, sizes=ROWS, **used | tensors)


_NO_MARKS = str.maketrans("(),;", "    ")
FOLDED = {
    "before a product with a bias": case(f"{NORMALIZED}; p = MatMul(n, w); y = Add(p, c)"),
    "also in a residual connection": case(
        f"{NORMALIZED}; p = MatMul(n, w); r = Relu(p); q = MatMul(r, v); y = Add(q, n)"
    ),
    "operand and residual of one product": case(
        f"{NORMALIZED}; p = MatMul(n, w); y = Add(p, n)", w=f32[48, 48].weight
    ),
    "RMS, before gates": case(
        "h = MatMul(x, u); n = RMSNormalization(h, g); p = MatMul(n, w); s = Sigmoid(p)\n"
        "q = MatMul(n, other); y = Mul(s, q)",
        other=f32[48, 80].weight,
    ),
    "gates with biases": case(
        f"{NORMALIZED}; p = MatMul(n, w); t = Add(p, c)\n"
        "l, r = Split<axis=1, num_outputs=2>(t); s = Gelu(l); y = Mul(s, r)"
    ),
    "a sum that is used twice": case(
        f"{NORMALIZED}; p = MatMul(n, w); t = Add(p, c); y = Mul(t, p)"
    ),
    "only some rows": case(
        f"{NORMALIZED}; s = Slice(n, start, stop, start, step); y = MatMul(s, w)",
        start=[0],
        stop=[2**30],
        step=[2],
    ),
    "tiny gains": case(
        "h = MatMul(x, u); n = LayerNormalization(h, g); y = MatMul(n, w)",
        g=f32[48].between(2e-4, 4e-4).weight,
        w=f32[48, 80].between(-2e-3, 2e-3).weight,
    ),
    "a width that no tile divides": case(
        f"{NORMALIZED}; y = MatMul(n, w)",
        u=f32[32, 43].weight,
        w=f32[43, 9].weight,
        **dict.fromkeys("gb", f32[43].weight),
    ),
}
KEPT = {
    "an input, which may be exact": case(
        "n = LayerNormalization(x, g); y = MatMul(n, u)", g=f32[32].weight
    ),
    "also an output": case(f"{NORMALIZED}; y = MatMul(n, w); y1 = Softmax(n)"),
    "a gain that is an input": case(f"{NORMALIZED}; y = MatMul(n, w)", g=f32[48]),
    "weights that are an input": case(f"{NORMALIZED}; y = MatMul(n, w)", w=f32[48, 80]),
    "half of each row": case(
        f"{NORMALIZED}; l, r = Split<axis=1, num_outputs=2>(n); y = MatMul(r, w)",
        w=f32[24, 80].weight,
    ),
}
CASES = FOLDED | KEPT


@pytest.mark.parametrize("name", CASES)
def test_a_normalized_tensor_is_stored_only_if_it_must_be(name):
    kernels = scheduled(CASES[name], "cuda", "fp16", symbolic=True)
    is_stored = any(x.result.values.reductions and len(x.result.shape) > 1 for x in kernels)
    assert is_stored == (name in KEPT)


@on_gpus
@pytest.mark.parametrize("name", FOLDED)
def test_matches_onnx_runtime_whichever_kernel_finds_the_statistics(name, backend, monkeypatch):
    monkeypatch.setattr("tempra.backends.cuda.chains.SMALL_RESULTS", 30)
    FOLDED[name].check(backend, precision="fp16")


def test_a_small_product_needs_no_kernel_for_its_statistics():
    model = FOLDED["also in a residual connection"].model()
    engine = build(model, "interpreted", precision="fp16", profiles=[{"S": (1, 128, 2**16)}])
    steps = EngineView(engine.engine).program.code.steps
    few, many = ([x.kind for x in steps if Sizes({"S": n}).launch(x)] for n in (128, 2**16))
    assert (few, many) == (["matmul"] * 3, ["matmul", "reduction", "matmul", "matmul"])


@on_gpus
@pytest.mark.parametrize("results", [0, 2**20], ids=["apart", "joined"])
def test_constant_rows_and_large_means_and_nans_keep_their_meaning(results, backend, monkeypatch):
    monkeypatch.setattr("tempra.backends.cuda.chains.SMALL_RESULTS", results)
    text = "h = MatMul(x, u); n = LayerNormalization<epsilon=1e-12>(h, g, b); y = MatMul(n, w)"
    model = case(text, x=f32["S", 48], u=np.eye(48, dtype="f4")).model()
    x = np.random.default_rng(0).normal(size=(6, 48)).astype("f2").astype("f4")
    x[0], x[1], x[2], x[3, 5] = 0, 3.140625, -40000, np.nan
    x[4] = np.rint(x[4] * 256) / 256 + 4
    engine = build(model, backend, precision="fp16")
    assert_close(engine.run({"x": x}), onnx_runtime(model, {"x": x}), is_rough=True)


@pytest.mark.gpu
def test_a_refit_folds_the_new_gains():
    text, gain = f"{NORMALIZED}; y = MatMul(n, w)", np.linspace(-3, 3, 48, dtype="f4")
    before, after = case(text, g=np.ones_like(gain)), case(text, g=gain)
    feeds = before.feeds()
    engine = build(before.model(), "cuda", precision="fp16")
    engine.refit({"g": gain})
    assert_close(engine.run(feeds), onnx_runtime(after.model(), feeds), is_rough=True)


@pytest.mark.parametrize(("rows", "is_stored"), [(128, False), (2**16, True)])
def test_a_large_residual_is_loaded_and_not_recomputed(rows, is_stored):
    text = f"{NORMALIZED}; p = MatMul(n, w); y = Add(p, n)"
    kernels = scheduled(case(text, x=f32[rows, 32], w=f32[48, 48].weight), "cuda", "fp16")
    assert any(x.result.values.reductions for x in kernels) == is_stored


@pytest.mark.parametrize("rows", [4, 128, 2**16])
def test_a_product_of_narrow_weights_that_gives_statistics_runs_once(rows):
    model = case(f"{NORMALIZED}; y = MatMul(n, w)").model()
    options = {"precision_overrides": {"node2": "fp16"}, "profiles": [{"S": (1, 128, 2**16)}]}
    engine = build(model, "interpreted", precision="int4", **options)
    kinds = [x.kind for x in engine.program.code.steps if Sizes({"S": rows}).launch(x)]
    assert kinds.count("matmul") == 2
