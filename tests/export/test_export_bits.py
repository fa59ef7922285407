"""C gives the same bits as Python. `make test-targets` does so for many more models."""

import os
import sys
from pathlib import Path

import onnx
import pytest

from export.export_models import MODELS, RANDOM_MODELS
from export.toolchain import NAME, all_feeds, engine_for, run
from support.cases import Case, f32
from tempra import plugins
from tempra.api.view import EngineView
from tempra.program.records import TensorMap

PLUGINS = Path(__file__).parents[1] / "plugins"


@pytest.mark.parametrize("case", MODELS.values(), ids=MODELS)
def test_same_bits(case, device, toolchain, tmp_path):
    toolchain.check_same_bits(engine_for(case, device), all_feeds(case), tmp_path)


def test_weights_that_are_prepared_in_several_stages(device, toolchain, tmp_path, monkeypatch):
    monkeypatch.setattr("tempra.export.codegen.buffers.MOST_TEMPORARY_BYTES", 1)
    case = Case(
        "t = Tanh(v); s = Softmax(t); u = MatMul(s, v); a = MatMul(x, u); MatMul(a, s)",
        x=f32["S", 40],
        v=f32[40, 40].weight,
    )
    engine = engine_for(case, device)
    assert len(EngineView(engine).program.code.prepare) > 1
    toolchain.check_same_bits(engine, all_feeds(case), tmp_path)


def test_a_c_plugin_comes_along(device, toolchain, tmp_path):
    library = tmp_path / "exported.so"
    source = (PLUGINS / "sample_library.c").read_text().replace('"Repeated"', f'"On_{device}"')
    include = f"-I{toolchain.folder / 'include'}"
    run("gcc", "-shared", "-fPIC", include, "-xc", "-", "-o", library, input=source)
    plugins.load(library)
    attributes = 'times=3, plugin_version="2", plugin_namespace="c"'
    case = Case(f"r = Relu(x); p = On_{device}<{attributes}>(r); Neg(p)", x=f32["S", "T"])
    project = tmp_path / "project"
    toolchain.check_same_bits(engine_for(case, device), all_feeds(case), project)
    said = run(project / "check", "weights.bin", "samples.bin", cwd=project, status=1)
    assert f"node1': no library has plugin 'On_{device}'" in said


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["graph 0", "graph 1", "script 0", "script 1"])
def test_random_models_on_a_gpu(name, toolchain, tmp_path):
    case = RANDOM_MODELS[name]
    toolchain.check_same_bits(engine_for(case, "cuda"), all_feeds(case), tmp_path)


@pytest.mark.gpu
def test_a_plugin_of_triton_kernels_comes_along(toolchain, tmp_path):
    case = Case("h = Neg(x); Flipped<gain=-1.5, shift=-3>(h)", x=f32["S", "T"])
    onnx.save(case.model(), tmp_path / "model.onnx")
    options = ["--plugins", PLUGINS / "sample_kernels.py", "--shapes", "x:7x70", "--name", NAME]
    command = [sys.executable, "-m", "tempra", "export", tmp_path / "model.onnx", "-o", tmp_path]
    run(*command, *options, "--device", "cuda", env=os.environ | {"TRITON_INTERPRET": "0"})
    said = run(toolchain.checker(tmp_path), "weights.bin", "samples.bin", cwd=tmp_path)
    assert "the same bits" in said


@pytest.mark.gpu
def test_tma_descriptors_and_dependent_launches(toolchain, tmp_path):
    case = Case(
        "a = MatMul(x, v); b = Relu(a); c = MatMul(b, v); d = Relu(c); MatMul(d, v)",
        sizes=[{"S": 4096}, {"S": 777}],
        x=f32["S", 1024],
        v=f32[1024, 1024].weight,
    )
    engine = engine_for(case, "cuda", precision="fp16", optimization_level=1)
    launches = [x for step in EngineView(engine).program.code.steps for x in step.launches]
    if int(engine.targets[0].removeprefix("sm_")) >= 90:
        assert any(isinstance(x, TensorMap) for launch in launches for x in launch.arguments)
        assert any(launch.function.is_dependent_launch for launch in launches)
    toolchain.check_same_bits(engine, all_feeds(case), tmp_path)
