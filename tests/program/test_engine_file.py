"""Saved engines: they open anywhere, never go stale, and damage to them is noticed."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import tempra
from support.cases import Case, assert_close, f32, i64, onnx_runtime
from tempra import plugins
from tempra.api import build_cache
from tempra.api.view import EngineView
from tempra.program import container, files
from tempra.program.engine_file import EngineFile

# The engines in `fixtures/` were built from this model, and must open in every later release.
CASE = Case(
    """c = Conv<pads=[1,1,1,1]>(image, filters); r = Relu(c); p = ReduceMean<keepdims=0>(r, sides)
    e = Gather(table, ids); s = Add(e, p); y0 = MatMul(s, w); y1 = Softmax(y0)""",
    image=f32["N", 3, "H", 6],
    ids=i64["N"].between(0, 5),
    sides=[2, 3],
    filters=f32[8, 3, 3, 3].weight,
    table=f32[5, 8].weight,
    w=f32[8, 4].weight,
)
FIXTURES = Path(__file__).parents[1] / "fixtures"
RUN_ELSEWHERE = """
import sys, numpy as np, tempra
np.savez(sys.argv[3], **tempra.load(sys.argv[1]).run(dict(np.load(sys.argv[2]))))
compilers = ("onnx", "onnx_ir", "triton", "tempra.builder", "tempra.backends", "tempra.lowering")
assert not [name for name in compilers if name in sys.modules], sys.modules.keys()
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("engines") / "model.engine"
    tempra.build(CASE.model(), device="cpu", profiles=[{"N": (1, 2, 3)}]).save(path)
    return path


def check(engine):
    for run in range(3):
        feeds = CASE.feeds(run)
        assert_close(
            engine.run(feeds), onnx_runtime(CASE.model(), feeds), engine.precision == "fp16"
        )


def with_program(path, **changes):
    file = EngineFile.read(memoryview(path.read_bytes()))
    return b"".join(replace(file, programs=(replace(file.programs[0], **changes),)).pieces())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_another_process_runs_it_without_a_compiler(device, tmp_path):
    paths = [tmp_path / name for name in ("model.engine", "in.npz", "out.npz")]
    tempra.build(CASE.model(), device=device, optimization_level=0).save(paths[0])
    np.savez(paths[1], **CASE.feeds())
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", RUN_ELSEWHERE, *paths], check=True, env=environment)
    assert_close(dict(np.load(paths[2])), onnx_runtime(CASE.model(), CASE.feeds()))


@pytest.mark.parametrize("name", ["format1-avx2-fp32.engine", "format1-sm_90-fp16.engine"])
def test_released_engines_still_open(name):
    engine = tempra.load(FIXTURES / name)
    check(engine)
    assert engine.profiles == ({"N": (1, 2, 3), "H": (0, 224, None)},)


def test_a_released_int8_engine_keeps_its_ranges():
    engine = tempra.load(FIXTURES / "format1-sm_90-int8.engine", device="cpu")
    assert "int8" in {layer.precision for layer in engine.layer_precisions.values()}
    actual, expected = (
        engine.run(CASE.feeds())["y0"],
        onnx_runtime(CASE.model(), CASE.feeds())["y0"],
    )
    assert 1e-5 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.03


def test_a_released_stripped_engine_takes_its_weights():
    engine = tempra.load(FIXTURES / "format1-avx2-stripped.engine")
    assert sorted(engine.missing_weights) == ["filters", "table", "w"]
    engine.refit({x.name: onnx.numpy_helper.to_array(x) for x in CASE.model().graph.initializer})
    check(engine)


def test_a_released_engine_is_rebuilt_with_its_plugins():
    """It is y = FixtureShift<by=2.5>(FixtureCube(x)): the first is fused, the second is called."""

    @plugins.function("FixtureShift")
    def shift(x, *, by: float):
        return x + by

    try:
        engine = tempra.load(FIXTURES / "format1-avx2-plugins.engine")
        assert engine.run({"x": np.float32([1, 2, 3])})["y"].tolist() == [3.5, 10.5, 29.5]
    finally:
        registry = plugins.get_plugin_registry()
        registry.deregister_creator(registry.get_creator("FixtureShift"))


@pytest.mark.parametrize("stale", ["release", "processor"])
def test_a_program_that_does_not_fit_is_rebuilt_once(stale, saved, caplog, monkeypatch, tmp_path):
    target = replace(
        EngineView(tempra.load(saved)).program.target, name="future", features=("warp-drive",)
    )
    changes = {"abi": 0} if stale == "release" else {"target": target}
    data = with_program(saved, blobs=(b"never looked at",), **changes)
    check(tempra.load(data))
    assert ["rebuilding" in record.message for record in caplog.records] == [True]

    with pytest.raises(tempra.Error, match=r"programs for \w+ \(ABI \d\), but cpu needs \w+"):
        tempra.load(data, rebuild=False)
    monkeypatch.delattr("tempra.builder.pipeline.compile_program")
    tempra.load(data).save(tmp_path / "both.engine")
    monkeypatch.setenv("TEMPRA_CACHE_DIR", str(tmp_path / "empty"))
    check(tempra.load(tmp_path / "both.engine"))
    assert len(caplog.records) == 1


def test_a_rebuilt_program_that_is_loaded_again_counts_as_used(saved):
    tempra.load(data := with_program(saved, abi=0))
    (before,) = build_cache.cached_files()
    tempra.load(data)
    (after,) = build_cache.cached_files()
    assert after.last_used > before.last_used


def test_a_damaged_or_unwritable_cache_only_costs_a_rebuild(saved, tmp_path, monkeypatch):
    data = with_program(saved, abi=0)
    tempra.load(data)
    (cached,) = (tmp_path / "cache").rglob("*.engine")
    cached.write_bytes(cached.read_bytes()[:-300])
    check(tempra.load(data))
    monkeypatch.setenv("TEMPRA_CACHE_DIR", str(cached))
    check(tempra.load(data))


def test_a_cache_that_may_not_be_entered_only_costs_a_rebuild(saved, monkeypatch):
    def forbidden(*_, **__):
        raise PermissionError(13, "Permission denied")

    data = with_program(saved, abi=0)
    for method in ("is_dir", "iterdir", "mkdir"):
        monkeypatch.setattr(Path, method, forbidden)
    check(tempra.load(data))


def test_half_precision_stores_each_weight_once_and_narrow(tmp_path):
    model = Case(
        "a = MatMul(x, w); y = MatMul(a, w)", x=f32["N", 512], w=f32[512, 512].weight
    ).model()
    tempra.build(model, device="cpu", precision="fp16").save(tmp_path / "half")
    assert 2**19 < (tmp_path / "half").stat().st_size < 2**19 + 2**16


def test_a_weight_too_large_for_half_precision_keeps_its_product_in_fp32(backend):
    Case("MatMul(x, w)", x=f32["N", 8], w=f32[8, 4].between(1e5, 2e5).weight).check(
        backend, precision="fp16"
    )


def test_damage_is_noticed_before_anything_runs(saved):
    data, rng = saved.read_bytes(), random.Random(0)
    used = [at for at, byte in enumerate(data) if byte]  # zeros may be padding
    for at in [*range(64), *rng.sample(used, 200)]:
        flipped = data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
        for damaged in (flipped, data[:at]):
            with pytest.raises(tempra.Error, match="engine"):
                tempra.load(damaged)


def test_a_newer_format_names_its_release(saved, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(container, "FORMAT", 2)
        future.setattr(container, "__version__", "7.0")
        file = b"".join(container.pack({}, []))
    with pytest.raises(tempra.Error, match=r"(?s)format 2.*Tempra 7\.0 or later"):
        tempra.load(file)


def test_files_that_are_not_engines_are_named(tmp_path):
    (tmp_path / "model.onnx").write_bytes(CASE.model().SerializeToString())
    with pytest.raises(tempra.Error, match=r"(?s)model\.onnx: this is not a Tempra engine.*build"):
        tempra.load(tmp_path / "model.onnx")
    with pytest.raises(tempra.Error, match="nowhere: cannot read"):
        tempra.load(tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"ftrt\0\0\0\0", "(?s)built by NVIDIA TensorRT.*again from the ONNX model"),
        (b"ptrt\0\0\0\0", "TensorRT"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"TEMPRA ENGINE\r\n1 2 ", "damaged"),
        (b"", "empty"),
    ],
)
def test_what_came_in_place_of_an_engine_is_named(data, message):
    with pytest.raises(tempra.Error, match=message):
        tempra.load(data)


def test_text_cannot_switch_trust_on(saved):
    with pytest.raises(tempra.Error, match="trust_code must be True or False"):
        tempra.load(saved, trust_code="false")


def test_saving_needs_the_path_of_a_file(saved, tmp_path):
    for path in (None, "", f"{tmp_path}/folder/", tmp_path):
        with pytest.raises(tempra.Error, match=r"path of a file|no folder|Is a directory"):
            tempra.load(saved).save(path)
    assert list(tmp_path.iterdir()) == []


def test_saving_keeps_a_private_file_private_and_a_pipe_a_pipe(saved, tmp_path):
    engine, private, pipe = tempra.load(saved), tmp_path / "private", tmp_path / "pipe"
    private.touch(0o600)
    engine.save(private)
    assert private.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(engine.save, pipe)
        assert pipe.read_bytes() == private.read_bytes() == saved.read_bytes()
    assert (saving.result(), pipe.is_fifo()) == (None, True)


def test_a_failed_save_leaves_the_old_file_whole(saved, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (old := tmp_path / "model.engine").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(tempra.Error, match=r"model\.engine.*No space"):
        tempra.load(saved).save(old)
    assert [(path, path.read_bytes()) for path in tmp_path.iterdir()] == [(old, b"old")]


def test_an_engine_can_be_saved_over_its_own_file(saved, tmp_path):
    (path := tmp_path / "model.engine").write_bytes(saved.read_bytes())
    engine = tempra.load(path)
    engine.save(path)
    check(engine)
    assert path.read_bytes() == saved.read_bytes()


@pytest.mark.parametrize("has_cache", [True, False], ids=["mapped", "no cache folder"])
def test_a_loaded_engine_does_not_depend_on_its_file(has_cache, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SMALL_FILE_BYTES", 0)
    if not has_cache:
        monkeypatch.setenv("TEMPRA_CACHE_DIR", str(saved))
    (path := tmp_path / "live.engine").write_bytes(data := saved.read_bytes())
    engine = tempra.load(path)
    assert bool(files.mapping_of(EngineView(engine).durable.weights["table"])) == has_cache
    path.write_bytes(bytes(len(data)))
    check(engine)
    with path.open("wb") as file:  # which empties it first
        file.write(engine.to_bytes())
    assert path.read_bytes() == data


def test_a_save_removes_the_drafts_of_killed_saves_and_no_others(saved, tmp_path):
    killed = f"""if True:
        import os
        from tempra.program.files import open_atomically
        with open_atomically({str(tmp_path / "killed")!r}):
            os.kill(os.getpid(), 9)
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with files.open_atomically(tmp_path / "slow") as slow:
        assert subprocess.run([sys.executable, "-c", killed], env=environment).returncode == -9
        assert len(list(tmp_path.iterdir())) == 2
        tempra.load(saved).save(tmp_path / "quick")
        slow.write(b"whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["quick", "slow"]
    assert (tmp_path / "slow").read_bytes() == b"whole"


def test_the_models_metadata_is_kept():
    model, metadata = Case("Neg(x)", x=f32[2]).model(), {"character": "a\nß\n字", "stride": "32"}
    onnx.helper.set_model_props(model, metadata)
    assert tempra.load(tempra.build(model, device="cpu").to_bytes()).metadata == metadata


def test_one_file_holds_programs_for_several_machines():
    engine = tempra.build(CASE.model(), target="sse4")
    for target in ("neon", "AVX2", "avx2"):
        engine.add_target(target)
    assert engine.targets == ("sse4", "neon", "avx2")
    loaded = tempra.load(engine.to_bytes(), rebuild=False)
    assert EngineView(loaded).program.target.name in ("neon", "avx2")
    check(loaded)


def test_an_engine_for_wider_vectors_runs_here():
    check(tempra.load(tempra.build(CASE.model(), target="avx512").to_bytes()))
