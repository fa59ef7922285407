"""Builds that are kept by content."""

import itertools
import json
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tempra
from support.cases import Case, assert_close, f32, onnx_runtime
from tempra.api import build_cache
from tempra.plugins import get_plugin_registry
from tempra.program.cache import mark_used

CASE = Case(
    "h = MatMul(x, w); s = Mul(h, gain); Softmax(s)",
    x=f32["N", 64], w=f32[64, 512].weight, gain=2.0,
)  # fmt: skip


@pytest.fixture(autouse=True)
def cache_is_on(monkeypatch):
    monkeypatch.delenv(build_cache.LIMIT_VARIABLE, raising=False)


def built(model, **options):
    """An engine, and whether anything was compiled for it."""
    phases = set()
    options = {"device": "cpu", "progress": lambda phase, *_: phases.add(phase)} | options
    return tempra.build(model, **options), "compiling" in phases


def with_weight(name, change):
    model = CASE.model()
    (tensor,) = (x for x in model.graph.initializer if x.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), name))
    return model


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_same_content_gives_the_same_engine_without_compiling(device, precision, tmp_path):
    options = {"device": device, "precision": precision, "optimization_level": 0}
    first, compiled = built(CASE.model(), **options)
    assert compiled
    onnx.save(CASE.model(), tmp_path / "m.onnx", save_as_external_data=True)
    for same in (CASE.model().SerializeToString(), tmp_path / "m.onnx"):
        again, compiled = built(same, **options)
        assert not compiled
        assert again.to_bytes() == first.to_bytes()
        assert_close(again.run(CASE.feeds()), first.run(CASE.feeds()))


def test_whatever_changes_the_result_changes_the_key(monkeypatch):
    built(CASE.model())
    for model in (with_weight("w", np.negative), with_weight("gain", np.negative)):
        engine, compiled = built(model)
        assert compiled
        assert_close(engine.run(CASE.feeds()), onnx_runtime(model, CASE.feeds()))
    for options in (
        {"profiles": [{"N": (1, 2, 3)}]},
        {"input_shapes": {"x": [2, 64]}},
        {"precision": "fp16", "precision_overrides": {"MatMul": "fp32"}},
        {"precision": "fp16"},
        {"skip_rewrites": ["join_reshapes"]},
        {"target": "neon"},
    ):
        assert built(CASE.model(), **options)[1], options
    assert not built(CASE.model(), threads=1)[1]
    monkeypatch.setattr(build_cache, "_compiler_digest", lambda: b"another release")
    assert built(CASE.model())[1]


def test_a_plugin_is_never_served_from_the_cache():
    model, registry = Case("Uncached(x)", x=f32[3]).model(), get_plugin_registry()
    for factor in (2, 3):
        tempra.plugins.fused("Uncached")(lambda x, factor=factor: x * float(factor))
        try:
            result = built(model)[0].run({"x": np.ones(3, np.float32)})["y"]
        finally:
            registry.deregister_creator(registry.get_creator("Uncached"))
        assert result.tolist() == [factor] * 3
    with pytest.raises(tempra.Error, match="not registered"):
        built(model)


def test_it_holds_no_weights():
    built(model := CASE.model())
    (file,) = build_cache.cached_files()
    assert model.graph.initializer[0].raw_data[:32] not in file.path.read_bytes()
    assert file.bytes < len(model.graph.initializer[0].raw_data) / 4


def test_it_can_be_turned_off(monkeypatch):
    built(CASE.model(), cache=False)
    assert not build_cache.cached_files()
    built(CASE.model())
    assert built(CASE.model(), cache=False)[1]
    monkeypatch.setenv(build_cache.LIMIT_VARIABLE, "0")
    assert built(CASE.model())[1]
    monkeypatch.setenv(build_cache.LIMIT_VARIABLE, "lots")
    with pytest.raises(tempra.Error, match="TEMPRA_BUILD_CACHE_MB must be a whole number"):
        built(CASE.model())


def test_the_least_recently_used_build_goes_first(monkeypatch):
    models = [with_weight("gain", lambda x, n=n: x + np.float32(n)) for n in range(3)]
    built(models[0]), built(models[1]), built(models[0])
    room = sum(file.bytes for file in build_cache.cached_files()) + 2048
    monkeypatch.setattr(build_cache, "cache_limit", lambda: room)
    built(models[2])
    assert [built(models[n])[1] for n in (0, 2, 1)] == [False, False, True]


def test_uses_in_quick_succession_keep_their_order():
    for n in range(4):
        built(with_weight("gain", lambda x, n=n: x + np.float32(n)))
    for order in itertools.permutations(file.path for file in build_cache.cached_files()):
        for path in order:
            mark_used(path)
        assert [file.path for file in build_cache.cached_files()] == [*reversed(order)]


def test_a_damaged_entry_or_an_unusable_folder_only_costs_a_build(monkeypatch, caplog):
    built(CASE.model())
    (file,) = build_cache.cached_files()
    file.path.write_bytes(file.path.read_bytes()[:-3000])
    assert [built(CASE.model())[1] for _ in range(2)] == [True, False]
    assert "is damaged" in caplog.text
    monkeypatch.setenv("TEMPRA_CACHE_DIR", str(file.path))
    assert built(CASE.model())[1]
    assert "was not cached" in caplog.text


def test_a_cached_build_repeats_its_warnings(caplog):
    said = []
    for _ in range(2):
        caplog.clear()
        built(CASE.model(), precision="fp16", target="sse4")
        said.append([x.getMessage() for x in caplog.records if x.levelno == logging.WARNING])
    assert said[0] == said[1] != []


def test_builds_and_clearing_may_race():
    expected = onnx_runtime(CASE.model(), CASE.feeds())

    def work(_):
        assert_close(built(CASE.model())[0].run(CASE.feeds()), expected)
        build_cache.trim_cache(0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_a_new_process_finds_it_and_the_command_clears_it(tmp_path):
    def output(*arguments):
        return subprocess.check_output([sys.executable, *arguments], text=True)

    onnx.save(CASE.model(), path := tmp_path / "m.onnx")
    built(path)
    code = "import sys, tempra; tempra.build(sys.argv[1], device='cpu'); print(*sys.modules)"
    assert "tempra.builder.pipeline" not in output("-c", code, path).split()
    (entry,) = json.loads(output("-m", "tempra", "cache", "--json"))["builds"]
    assert (entry["model"], entry["precision"]) == (str(path), "fp32")
    assert "Removed 1 build" in output("-m", "tempra", "cache", "--clear")
    assert not build_cache.cached_files()
