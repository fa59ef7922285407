"""The fifteen situations of Polygraphy's TestTrt, with the `tempra` command."""

import json

import numpy as np
import onnx
import pytest
from cli_models import NETWORK, X, network

from support.commands import model_of, read_npz, succeed, text_of, write_model

MODELS = {
    "identity": "g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) { y = Identity(x) }",
    "twice": """g (float[64, 64] X) => (float[?, ?] identity_out_2)
        { identity_out_0 = Identity(X)  identity_out_2 = Identity(identity_out_0) }""",
    "dynamic": """g (float[1, 2, height, width] X) => (float[1, 2, height, width] Y)
        { Y = Identity(X) }""",
}
PLUGIN = """
from tempra import plugins

@plugins.function("Same")
def same(x):
    return x.copy()
"""
ONE, FOUR = "X:1x2x1x1", "X:[1,2,4,4]"

# The model, the options, and the shape of each output.
RUNS = {
    "plain": ("identity", "", {"y": (1, 1, 2, 2)}),
    "custom outputs": ("twice", "--outputs identity_out_0", {"identity_out_0": (64, 64)}),
    "layerwise outputs": (
        "twice",
        "--all-outputs",
        {"identity_out_0": (64, 64), "identity_out_2": (64, 64)},
    ),
    "excluded outputs": (
        "twice",
        "--all-outputs --exclude identity_out_2",
        {"identity_out_0": (64, 64)},
    ),
    "int8": ("identity", "--precision int8", {"y": (1, 1, 2, 2)}),
}
# The options, and the number of elements that are compared.
COMPARISONS = {
    "input shape": ("--shapes X:1x2x4x4", 32),
    "dynamic input shape": ("--shapes X:1x2x-1x4", 2 * 224 * 4),
    "explicit profile": (f"--shapes {ONE} --range {ONE}:1x2x1x1:1x2x1x1", 2),
    "implicit run-time shape": (f"--range {ONE}:1x2x1x1:1x2x1x1", 2),
    "run-time shape off the optimum": (f"--shapes X:1x2x2x2 --range {ONE}:1x2x3x3:1x2x4x4", 8),
    "multiple profiles": (f"--range {ONE} --range {FOUR} --use-profile 1", 32),
}


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, graph in MODELS.items():
        write_model(f"{name}.onnx", graph)


def check_identity(source, *options, command=text_of):
    command("run", source, *options, "--save-inputs=in.npz", "--save-outputs=out.npz")
    (given,), outputs = read_npz("in.npz").values(), read_npz("out.npz")
    assert len(np.unique(given)) > 1
    for output in outputs.values():
        np.testing.assert_array_equal(output, given)
    return {name: output.shape for name, output in outputs.items()}


@pytest.mark.parametrize(("model", "options", "shapes"), RUNS.values(), ids=RUNS)
def test_run(model, options, shapes):
    assert check_identity(f"{model}.onnx", *options.split()) == shapes


@pytest.mark.parametrize(("options", "elements"), COMPARISONS.values(), ids=COMPARISONS)
def test_against_onnx_runtime(options, elements):
    verdict = json.loads(text_of("compare", "dynamic.onnx", "--json", *options.split()))
    assert verdict["against"].startswith("ONNX Runtime")
    assert [(x["passed"], x["elements"]) for x in verdict["outputs"]] == [(True, elements)]


def test_plugins(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    write_model("custom.onnx", MODELS["identity"].replace("Identity", "Same"))
    assert check_identity("custom.onnx", "--plugins=mine.py", command=succeed) == {
        "y": (1, 1, 2, 2)
    }


def test_external_weights(tmp_path):
    model = model_of(NETWORK)
    for weight in model.graph.initializer:
        weight.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight), weight.name)
        )
    (tmp_path / "sub").mkdir()
    onnx.save(model, "sub/net.onnx", save_as_external_data=True, location="data", size_threshold=0)
    assert (tmp_path / "sub/data").stat().st_size >= 48
    np.savez("x.npz", x=X)
    text_of("run", "sub/net.onnx", "--inputs=x.npz", "--all-outputs", "--save-outputs=y.npz")
    np.testing.assert_allclose(read_npz("y.npz")["y"], network(X)["y"], atol=1e-5)


def test_calibration_cache(tmp_path):
    (cache := tmp_path / "cache.txt").touch()
    options = ["--precision=int8", "--calibration-cache", cache, "--rtol=0", "--atol=0"]
    text_of("compare", "identity.onnx", *options)
    assert cache.read_text().startswith("TRT-")


def test_save_and_load_an_engine():
    text_of("build", "identity.onnx", "-o", "identity.engine")
    assert check_identity("identity.engine", command=succeed) == {"y": (1, 1, 2, 2)}
