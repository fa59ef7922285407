"""New weights for an engine, and engines that come without any."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from runtime_models import LAYERS, REFITTABLE, other_weights, weights_of, with_weights
from safetensors.numpy import save_file

import tempra
from support.cases import Case, assert_close, build, f32, onnx_runtime
from tempra.api.loading import read_file
from tempra.api.view import EngineView

FEEDS = LAYERS.feeds()
BLOCK = Case(
    """c = Conv<pads=[1,1,1,1]>(x, filters, offset); n = BatchNormalization(c, g, b, mean, spread)
    r = Relu(n); p = ReduceMean<keepdims=0>(r, sides); q = MatMul(p, wq); k = MatMul(p, wk)
    q1 = Add(q, bq); k1 = Add(k, bk); y = Mul(q1, k1)""",
    x=f32["N", 32, 8, 8],
    sides=[2, 3],
    filters=f32[32, 32, 3, 3].weight,
    spread=f32[32].between(0.5, 2).weight,
    **dict.fromkeys(["offset", "g", "b", "mean", "bq", "bk"], f32[32].weight),
    **dict.fromkeys(["wq", "wk"], f32[32, 32].weight),
)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_refit_equals_a_fresh_build_bit_for_bit(device, precision, tmp_path):
    new = weights_of(BLOCK.model())
    zeros = {name: np.zeros(32, np.float32) for name in ("offset", "b", "mean", "bq", "bk")}
    plain = (
        new | zeros | {"g": np.ones(32, np.float32), "wk": new["wq"], "filters": -new["filters"]}
    )
    options, calibration = {"precision": precision}, None
    if precision == "int8":
        options["calibration_cache"], calibration = tmp_path / "ranges", [BLOCK.feeds()]
    engine = build(with_weights(BLOCK.model(), plain), device, calibration=calibration, **options)
    context, feeds = engine.context(), BLOCK.feeds()
    first = context.run(feeds)
    engine.refit(BLOCK.model(), keep_ranges=True)
    if precision == "int8":  # A cache without its weights' digests serves any weights.
        lines = (tmp_path / "ranges").read_text().splitlines(keepends=True)
        (tmp_path / "ranges").write_text("".join(x for x in lines if "(weight)" not in x))
    fresh = build(BLOCK.model(), device, **options)
    np.testing.assert_equal([engine.run(feeds), context.run(feeds)], [fresh.run(feeds)] * 2)
    np.testing.assert_equal(*(EngineView(x).durable.weights for x in (engine, fresh)))
    assert (context.run(feeds)["y"] != first["y"]).all()
    engine.refit(plain, keep_ranges=True)
    np.testing.assert_equal(context.run(feeds), first)
    stripped = tempra.load(fresh.to_bytes(strip=True))
    stripped.refit(plain, keep_ranges=True)
    np.testing.assert_equal(stripped.run(feeds), first)
    assert (
        stripped.weights["filters"].dtype.itemsize == {"fp32": 4, "fp16": 2, "int8": 1}[precision]
    )
    if precision == "fp16":
        with pytest.raises(tempra.Error, match=r"'wq'.*(float16|FP16|fp16)"):
            engine.refit({"wq": new["wq"] * 1e7})


@pytest.mark.parametrize("form", ["arrays", "tensors", "onnx", "external", "safetensors"])
def test_weights_may_come_in_any_form(device, engine, form, tmp_path):
    new = {name: x.astype(ml_dtypes.bfloat16) for name, x in other_weights().items()}
    model = with_weights(LAYERS.model(), {name: x.astype("f4") for name, x in new.items()})
    given = path = tmp_path / "weights.bin"
    if form == "arrays":
        given = {name: np.asfortranarray(x, np.float64) for name, x in new.items()}
    elif form == "tensors":
        given = {name: tempra.Tensor(x.shape, x.dtype, device) for name, x in new.items()}
        for name, tensor in given.items():
            tempra.copy(tensor, new[name])
    elif form == "safetensors":
        save_file(new, path)
    else:
        external = {"save_as_external_data": form == "external"}
        onnx.save(onnx.load_from_string(model.SerializeToString()), path, "protobuf", **external)
    engine.refit(given)
    assert_close(engine.run(FEEDS), onnx_runtime(model, FEEDS))


def test_the_engine_keeps_copies(engine):
    engine.refit(new := other_weights())
    expected = engine.run(FEEDS)
    for array in new.values():
        array[:] = 0
    np.testing.assert_equal(tempra.load(engine.to_bytes()).run(FEEDS), expected)


def another_graph():
    model = LAYERS.model()
    model.graph.node[4].op_type = "Sigmoid"
    return model


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"biass": np.zeros(256)}, "(?s)no weight 'biass'.*did you mean 'bias'"),
        ({"w4": np.zeros((128, 384))}, r"'w4' has shape \[128, 384\], not \[384, 128\]"),
        ({"bias": np.full(256, 1e300)}, "'bias' must be float32"),
        ({"bias": "none"}, "'bias'"),
        ({"factor": 0.25}, "'factor' cannot change"),
        (another_graph(), "differs .* at Sigmoid 'node4'"),
        ("nowhere.safetensors", "nowhere.safetensors: cannot read"),
        ([1, 2], "not as a list"),
    ],
)
def test_a_refused_refit_changes_nothing(engine, wrong, message):
    before = engine.run(FEEDS), engine.to_bytes()
    with pytest.raises(tempra.Error, match=message):
        engine.refit(other_weights() | wrong if isinstance(wrong, dict) else wrong)
    np.testing.assert_equal((engine.run(FEEDS), engine.to_bytes()), before)


def test_runs_beside_a_refit_see_the_old_weights_or_the_new(engine):
    versions, results, stop = [other_weights(0), other_weights(1)], set(), threading.Event()
    for weights in versions:
        engine.refit(weights)
        results.add(engine.run(FEEDS)["y0"].tobytes())

    def watch(run):
        seen = set()
        while not stop.is_set():
            seen.add(run(FEEDS)["y0"].tobytes())
        return seen

    with ThreadPoolExecutor(2) as pool:
        watchers = pool.map(watch, [engine.run, engine.context().run])
        try:
            for weights in versions * 4:
                engine.refit(weights)
        finally:
            stop.set()
    assert list(watchers) == [results, results]


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_stripped_engine_runs_once_it_has_every_weight(engine, is_stale, tmp_path):
    engine.save(tmp_path / "stripped", strip=True)
    weights = {name: weights_of(LAYERS.model())[name] for name in REFITTABLE}
    size = sum(x.nbytes for x in weights.values())
    assert (tmp_path / "stripped").stat().st_size <= len(engine.to_bytes()) - size
    file = read_file(tmp_path / "stripped")
    file = replace(file, programs=(replace(file.programs[0], abi=0),)) if is_stale else file
    stripped = tempra.load(b"".join(file.pieces()))
    assert [x.name for x in stripped.weights] == list(stripped.missing_weights) == REFITTABLE
    assert stripped.summary().stripped_weights_size_in_bytes == size
    context, last = stripped.context(), {"w4": weights.pop("w4")}
    stripped.refit(weights)
    for run in (context.run, tempra.load(stripped.to_bytes()).run):
        with pytest.raises(tempra.Error, match=r"lacks 1 weight\(s\): 'w4'"):
            run(FEEDS)
    stripped.refit(last)
    np.testing.assert_equal(context.run(FEEDS), engine.run(FEEDS))
