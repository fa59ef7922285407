"""`precision="int4"`, and the storage of weights that have fewer than 8 bits."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tempra
from support.cases import Case, assert_close, f16, f32, i64, onnx_runtime
from tempra.api.view import EngineView
from tempra.builder import pipeline

DECODER = Case(
    """x = Gather(table, ids); h = MatMul(x, up); r = Relu(h); z = Gemm<transB=1>(r, down)
    y = Gemm<transB=1>(z, table); y1 = MatMul(z, shared); y2 = Neg(shared)""",
    ids=i64["S"].between(0, 50),
    table=f32[50, 64].weight,
    up=f32[64, 81].weight,
    down=f32[64, 81].weight,
    shared=f32[64, 8].weight,
)
CHANNEL_AXES = {"table": 0, "up": 1, "down": 0}


def weights_of(model):
    return {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}


def with_weights(model, weights):
    for x in model.graph.initializer:
        if x.name in weights:
            x.CopyFrom(onnx.numpy_helper.from_array(weights[x.name], x.name))
    return model


def on_the_grid(model, seed):
    """Weights that 4 bits hold exactly: each block of 32 has a step, and starts with -8 of them."""
    rng, weights = np.random.default_rng(seed), weights_of(model)
    for name in weights.keys() & CHANNEL_AXES.keys():
        shape = np.moveaxis(weights[name], CHANNEL_AXES[name], 0).shape
        codes = rng.integers(-7, 8, shape)
        codes[:, ::32] = -8
        steps = rng.choice([-3, -1, 2, 5], (shape[0], 3)).repeat(32, 1)[:, : shape[1]] / 128
        rows = (codes * steps).astype(weights[name].dtype)
        weights[name] = np.moveaxis(rows, 0, CHANNEL_AXES[name])
    return with_weights(model, weights)


def error(engine, model, feeds):
    got, want = (x["y"].astype(np.float32) for x in (engine.run(feeds), onnx_runtime(model, feeds)))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def test_a_float_model_is_quantized_saved_and_refitted(device, tmp_path):
    model, feeds = DECODER.model(), DECODER.feeds()
    built = tempra.build(model, device=device, precision="int4", optimization_level=0)
    layers = {node.split()[-1]: layer for node, layer in built.layer_precisions.items()}
    assert [layers[f"'node{n}'"].precision for n in (1, 3, 4, 5)] == [*["int4"] * 3, "fp16"]
    assert layers["'node5'"].reason == "its weights are also used elsewhere"
    assert 0.05 < error(built, model, feeds) < 0.2

    built.save(tmp_path / "engine")
    engine = tempra.load(tmp_path / "engine", device=device)
    blocks, codes = 50 * 2 + 81 * 2 + 64 * 3, 50 * 64 + 2 * 64 * 81
    assert engine.summary().total_weights_size_in_bytes == codes // 2 + 2 * blocks + 4 * 64 * 8
    assert engine.weights["up"].shape == (64, 81)
    exact = on_the_grid(DECODER.model(), 0)
    engine.refit(exact)
    assert error(engine, exact, feeds) < 0.02  # Only activations are rounded.
    with pytest.raises(tempra.Error, match=r"'up' has values beyond the range of fp16"):
        engine.refit({"up": np.full((64, 81), np.inf, np.float32)})

    view = EngineView(engine)
    rebuilt = pipeline.compile_program(
        view.durable, view.program.target, None, {}, None, narrows=False
    )
    assert len(rebuilt[1].code.steps) == len(view.program.code.steps)


def test_a_float16_model(device):
    case = Case("MatMul(x, up)", x=f16["S", 64], up=f16[64, 81].weight)
    model = on_the_grid(case.model(), 1)
    engine = tempra.build(model, device=device, precision="int4", optimization_level=0)
    assert [layer.precision for layer in engine.layer_precisions.values()] == ["int4"]
    assert error(engine, model, case.feeds()) < 0.01


def test_a_models_own_int4_is_stored_packed(device):
    def nibbles(seed):
        return np.random.default_rng(seed).integers(-8, 8, (65, 33)).astype(ml_dtypes.int4)

    case = Case(
        "w = DequantizeLinear<axis=1>(q, s); y = MatMul(x, w)",
        x=f32["S", 65],
        q=nibbles(0),
        s=f32[33].weight,
        sizes=[{"S": 2}],
    )
    engine = case.check(device, symbolic=False)
    assert engine.summary().total_weights_size_in_bytes == 1073 + 4 * 33
    engine.refit({"q": nibbles(1)})
    expected = onnx_runtime(with_weights(case.model(), {"q": nibbles(1)}), case.feeds())
    assert_close(engine.run(case.feeds()), expected)
