"""Float32 weights that 16 bits hold exactly are kept so, and nothing is ever rounded for it."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tempra
from support.cases import Case, assert_close, f32, i64, onnx_runtime, renamed

CASE = Case(
    "x = Gather(table, ids); h = MatMul(x, w); t = Transpose(table); y = MatMul(h, t)",
    ids=i64["N"].between(0, 300),
    table=f32[300, 256].weight,
    w=f32[256, 256].weight,
)
FEEDS, FULL_BYTES = {"ids": np.array([7])}, 4 * 256 * (300 + 256)


def weights_in(dtype, seed=0):
    rng, shapes = np.random.default_rng(seed), {"table": (300, 256), "w": (256, 256)}
    return {name: rng.normal(0, 0.1, x).astype(dtype).astype("f4") for name, x in shapes.items()}


def model_with(weights):
    model = CASE.model()
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
    return model


def built(weights, rows=1):
    return tempra.build(model_with(weights), device="cpu", profiles=[{"N": (1, rows, None)}])


def check(engine, weights, stored_bytes):
    assert engine.summary().total_weights_size_in_bytes == stored_bytes
    assert {x.dtype for x in engine.weights} == {np.dtype("f4")}
    assert_close(engine.run(FEEDS), onnx_runtime(model_with(weights), FEEDS))


@pytest.mark.parametrize(("dtype", "strip"), [(np.float16, False), (ml_dtypes.bfloat16, True)])
def test_a_refit_widens_them_only_when_it_must(dtype, strip):
    check(engine := built(first := weights_in(dtype)), first, FULL_BYTES // 2)
    engine = tempra.load(engine.to_bytes(strip=strip))
    engine.refit(exact := weights_in(dtype, 1))
    check(engine, exact, FULL_BYTES // 2)
    engine = tempra.load(engine.to_bytes(strip=strip))
    context = engine.context()
    engine.refit(fine := {"w": weights_in("f4", 2)["w"] * 1e-6})
    if strip:
        engine.refit({"table": exact["table"]})
    for each in engine, tempra.load(engine.to_bytes()):
        check(each, exact | fine, FULL_BYTES)
    assert_close(context.run(FEEDS), engine.run(FEEDS))


def test_a_cached_build_has_them_too(monkeypatch):
    monkeypatch.setenv("TEMPRA_BUILD_CACHE_MB", "50")
    for dtype in np.float16, np.float16, "f4":
        check(
            built(weights := weights_in(dtype)), weights, FULL_BYTES // (1 if dtype == "f4" else 2)
        )


def test_one_inexact_value_or_many_rows_keep_a_weight_wide():
    weights = weights_in(np.float16)
    check(built(weights, rows=64), weights, FULL_BYTES)
    weights["w"][-1, -1] = 0.1
    check(built(weights), weights, FULL_BYTES - 2 * 300 * 256)


def test_a_decoder_has_them_even_if_tuned_for_prompts():
    model = renamed(model_with(weights_in(np.float16)), {"ids": "past_ids"})
    engine = tempra.build(model, device="cpu", profiles=[{"N": (1, 64, None)}])
    assert engine.summary().total_weights_size_in_bytes == FULL_BYTES // 2


def test_merged_weights_of_two_types_are_not_rounded():
    case = Case(
        "a = MatMul(x, w); b = MatMul(x, v); y0 = Transpose(a); y1 = Transpose(b)",
        x=f32[1, 256],
        w=weights_in(ml_dtypes.bfloat16)["w"],
        v=weights_in(np.float16)["w"],
    )
    case.check("cpu", symbolic=False)
