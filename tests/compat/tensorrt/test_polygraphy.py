"""The unmodified Polygraphy, in the situations of its own tests of TensorRT."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from compat.tensorrt.client import noise
from support.commands import COMMAND, environment, model_of, tempra_command

results = pytest.importorskip("polygraphy.comparator").RunResults

ROOT = Path(__file__).parents[3]
MODELS = {
    "I": ("g (float[1,1,2,2] x) => (float[1,1,2,2] y) { y = Identity(x) }", 8),
    "II": (
        "g (float[64,64] X) => (float[] out_2) { out_0 = Identity(X) out_2 = Identity(out_0) }",
        11,
    ),
    "D": ("g (float[1,2,height,width] X) => (float[1,2,height,width] Y) { Y = Identity(X) }", 10),
    "adds": ("g (float[3] x) => (float[3] y) { a = Add(w, w) b = Add(a, w) y = Add(x, b) }", 11),
    "block": (
        """g (float[-1,3,32,32] data) => (float[-1,8,8,8] y) {
            c = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (data, k)
            n = BatchNormalization(c, v, m, m, v)
            r = Relu(n)
            p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r)
            q = Conv <pads = [1, 1, 1, 1]> (p, l)
            y = Sum(p, q)
        }""",
        11,
    ),
}
WEIGHTS = {
    "adds": {"w": noise(3)},
    "block": {
        "k": noise(8, 3, 3, 3) / 5,
        "l": noise(8, 8, 3, 3) / 9,
        "m": noise(8),
        "v": noise(8) ** 2 + 1,
    },
}
LOADER = """
import numpy as np
def load_data():
    return [{"x": np.full((1, 1, 2, 2), 6.4341, np.float32)}] * 5
"""


@pytest.fixture
def polygraphy(tmp_path):
    """Runs commands among the models, and gives what each printed."""
    for name, (text, opset) in MODELS.items():
        model = model_of(text, opset)
        weights = WEIGHTS.get(name, {}).items()
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, key) for key, x in weights)
        onnx.save(model, tmp_path / f"{name}.onnx", save_as_external_data=True, size_threshold=0)
    shutil.copy(ROOT / "examples/digits/digits.onnx", tmp_path)

    def run(*commands):
        driver = [sys.executable, Path(__file__).with_name("polygraphy_driver.py")]
        done = subprocess.run(
            [*COMMAND, "compat", *driver],
            input="\n".join(commands),
            cwd=tmp_path,
            env=environment(),
            text=True,
            timeout=600,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        printed = done.stdout.split("\n@@@ ")[1:]
        assert (done.returncode, len(printed)) == (0, len(commands)), done.stdout[-5000:]
        for command, text in zip(commands, printed, strict=True):
            assert "[E]" not in text, text
            assert "PASSED | Runtime" in text or not command.startswith("run"), text
        return printed

    return run


def profile(low, usual, high, name="X"):
    shapes = zip(("min", "opt", "max"), (low, usual, high), strict=True)
    return " ".join(f"--trt-{which}-shapes {name}:[{shape}]" for which, shape in shapes)


def outputs_in(path):
    (iterations,) = results.load(str(path)).values()
    return dict(iterations[0].items())


def test_the_command_itself_with_plugins(polygraphy, tmp_path):
    arguments = "compat polygraphy run I.onnx --trt --onnxrt --plugins libnvinfer_plugin.so -vvvvv"
    done = tempra_command(*arguments.split(), folder=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "PASSED | Runtime" in done.stdout


def test_outputs_and_files(polygraphy, tmp_path):
    polygraphy(
        "run I.onnx --trt",
        "run II.onnx --trt --trt-outputs out_0 --save-outputs one.json",
        "run II.onnx --trt --trt-outputs mark all --save-results all.json",
        "run II.onnx --trt --trt-outputs mark all --trt-exclude-outputs out_2 "
        "--save-results some.json",
        "run I.onnx --trt --save-engine saved.plan",
        "run --trt saved.plan --model-type=engine",
        "run adds.onnx --trt --onnxrt",  # its weights are external
        "run II.onnx --trt --mark-debug out_0 --save-outputs debug.json",
    )
    assert list(outputs_in(tmp_path / "one.json")) == ["out_0"]
    assert set(outputs_in(tmp_path / "all.json")) == {"out_0", "out_2"}
    assert list(outputs_in(tmp_path / "some.json")) == ["out_0"]
    debugged = outputs_in(tmp_path / "debug.json")
    np.testing.assert_array_equal(debugged["out_0"], debugged["out_2"])


def test_shapes(polygraphy):
    run, one = "run D.onnx --trt --onnxrt", "1,2,1,1"
    polygraphy(
        f"{run} --input-shapes X:[1,2,4,4]",
        f"{run} --input-shapes X:[1,2,-1,4]",
        f"{run} --input-shapes X:[{one}] {profile(one, one, one)}",
        f"{run} {profile(one, one, one)}",
        f"{run} --input-shapes X:[1,2,2,2] {profile(one, '1,2,3,3', '1,2,4,4')}",
    )


def test_multiple_profiles(polygraphy):
    one, four = "1,2,1,1", "1,2,4,4"
    run = f"run D.onnx --trt --onnxrt {profile(one, one, one)} {profile(four, four, four)}"
    polygraphy(
        run,
        f"{run} --optimization-profile 0 --input-shapes X:[{one}]",
        f"{run} --optimization-profile 1 --input-shapes X:[{four}]",
    )


def test_allocation_strategies(polygraphy):
    one, two, four = (f"{n},3,32,32" for n in (1, 2, 4))
    profiles = f"{profile(one, one, two, 'data')} {profile(one, four, four, 'data')}"
    shapes = f"--optimization-profile 1 --input-shapes data:[{two}]"
    again = f"run saved.plan --model-type engine --trt {shapes} --load-outputs right.json"
    polygraphy(
        f"run block.onnx --trt --onnxrt {profiles} {shapes} --builder-optimization-level 0 "
        "--save-engine saved.plan --save-outputs right.json",
        *(f"{again} --allocation-strategy {x}" for x in ("static", "profile", "runtime")),
        f"{again} --weight-streaming-budget 0",
    )


def test_calibration(polygraphy, tmp_path):
    (tmp_path / "scales").touch()
    (tmp_path / "loader.py").write_text(LOADER)
    polygraphy(
        "run I.onnx --trt --int8",
        "run I.onnx --trt --int8 --onnxrt --calibration-cache scales",
        "run I.onnx --trt --int8 --calibration-base-class IInt8LegacyCalibrator",
        "run I.onnx --trt --int8 --calibration-base-class IInt8EntropyCalibrator2",
        "run I.onnx --trt --int8 --data-loader-script loader.py",
    )
    assert (tmp_path / "scales").read_text().startswith("TRT-101600-EntropyCalibration2\n")


def test_hints_timings_and_tactics(polygraphy, tmp_path):
    sparse, sources, pool, *_ = polygraphy(
        "run I.onnx --trt --sparse-weights",
        "run I.onnx --trt --tactic-sources CUBLAS CUBLAS_LT",
        "run I.onnx --trt --pool-limit workspace:32M --save-timing-cache second",
        "run adds.onnx --trt --save-timing-cache first",
        "run adds.onnx --trt --load-timing-cache first --save-timing-cache both",
        "run I.onnx --trt --save-timing-cache both",
        "run adds.onnx --trt --save-tactics tactics.json",
        "run adds.onnx --trt --load-tactics tactics.json",
    )
    assert "SPARSE_WEIGHTS is ignored" in sparse
    assert "tactic_sources = 3 is ignored" in sources
    assert "is ignored" not in pool
    first, second, both = ((tmp_path / x).stat().st_size for x in ("first", "second", "both"))
    assert 0 < max(first, second) <= both <= first + second
    assert any(
        "Add" in name for name in json.loads((tmp_path / "tactics.json").read_text())["replay"]
    )


def test_a_trained_cnn(polygraphy):
    quick = "--builder-optimization-level 0"
    _, network, _, engine = polygraphy(
        f"run digits.onnx --trt --onnxrt --fp16 --atol 0.05 {quick}",
        "inspect model digits.onnx --display-as=trt --show layers attrs weights",
        f"convert digits.onnx -o digits.engine {quick}",
        "inspect model digits.engine --show layers",
    )
    assert "LayerType.CONVOLUTION" in network
    assert "<Error" not in network
    assert "Conv '" in engine


def test_tempra_as_a_runner(polygraphy, tmp_path, monkeypatch):
    """The entry point is declared as an installed package would declare it."""
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    target = points["polygraphy.run.plugins"]["tempra"]
    (folder := tmp_path / "site/declared-1.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text("Name: declared\nVersion: 1\n")
    (folder / "entry_points.txt").write_text(f"[polygraphy.run.plugins]\ntempra = {target}\n")
    monkeypatch.syspath_prepend(folder.parent)
    polygraphy(
        "run block.onnx --tempra --onnxrt --input-shapes data:[2,3,32,32] --tempra-device cpu",
        "run II.onnx --tempra --onnxrt --onnx-outputs mark all --save-outputs all.json",
        "convert I.onnx -o I.engine",
        "run I.engine --tempra --trt",
    )
    assert all(
        set(x[0].keys()) == {"out_0", "out_2"}
        for x in results.load(str(tmp_path / "all.json")).values()
    )
