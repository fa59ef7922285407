"""No command destroys one of its inputs, or saves what it calibrated on made-up data."""

import numpy as np
import onnx
import pytest

import tempra
from support.cases import Case, f32
from support.commands import in_process, report_of, text_of, write_model
from tempra.tools import tensor_files

INT8 = ["wide.onnx", "--device=cpu", "--precision=int8"]


@pytest.fixture(autouse=True)
def wide(folder):
    """A model with external weights, another version of it, and a folder of samples."""
    for name, factor in (("wide", 1), ("other", 4)):
        weights = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32) * factor
        model = Case("h = MatMul(x, w); y = Relu(h)", x=f32["N", 64], w=weights).model()
        onnx.save(model, f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
    (folder / "samples").mkdir()
    np.savez("samples/0.npz", x=np.random.default_rng(1).normal(size=(9, 64)).astype(np.float32))
    (folder / "link").symlink_to("wide.data")


@pytest.mark.parametrize(
    "command",
    [
        "build wide.onnx -o wide.data",
        "build wide.onnx -o link",
        "build wide.onnx -o other.data --weights other.onnx",
        "build wide.onnx -o other.data --verify --against other.onnx",
        "build wide.onnx -o a --timing-cache wide.data",
        "run wide.onnx --precision int8 --calibration samples --save-outputs samples/0.npz",
        "bench wide.onnx --trace wide.data",
        "inspect wide.onnx --html wide.data",
        "debug kernels.json --dump .",
    ],
)
def test_no_input_is_overwritten(command, folder):
    (folder / "kernels.json").write_bytes((folder / "net.engine").read_bytes())
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    done = in_process(*command.split())
    assert (done.returncode, "would destroy" in done.stderr) == (2, True), done.stderr
    assert {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()} == before


def test_a_failed_write_keeps_the_old_file(folder, monkeypatch):
    def fail(file, tensor):
        raise OSError(28, "No space left on device")

    (folder / "y.npz").write_text("old")
    monkeypatch.setattr(tensor_files, "write_array", fail)
    assert "No space" in in_process("run", "net.engine", "--save-outputs=y.npz").stderr
    assert (folder / "y.npz").read_text() == "old"


@pytest.mark.parametrize("command", ["build -o a", "build -o a --verify", "run", "compare"])
def test_made_up_inputs_do_not_calibrate(command, folder):
    done = in_process(*command.split(), *INT8, "--calibration-cache=cache")
    assert (done.returncode, "--calibration" in done.stderr) == (2, True)
    assert not {"a", "cache"} & {file.name for file in folder.iterdir()}


def test_bench_calibrates_on_made_up_inputs_and_saves_nothing(folder):
    done = in_process("bench", *INT8, "--calibration-cache=cache", "--duration=0", "--warm-up=0")
    assert (done.returncode, "cache is not written" in done.stderr) == (0, True)
    assert not (folder / "cache").exists()


def test_new_weights_for_a_calibrated_engine_need_data_or_a_word():
    text_of("build", *INT8, "--inputs=samples/0.npz", "-o", "int8.engine")
    refit = ["compare", "int8.engine", "--weights=other.onnx", "--against=other.onnx"]
    refit += ["--inputs=samples/0.npz"]
    assert "--keep-ranges" in in_process(*refit).stderr
    text_of(*refit, "--keep-ranges")
    text_of(*refit, "--calibration=samples")


def test_inputs_are_seen_as_the_build_sees_them():
    text = "g (float[n, 2] a, float[n, 2] b) => (float[?, 2] y) { y = Concat<axis=0>(a, b) }"
    write_model("two.onnx", text)
    for shapes, rows in (("a:1x2,b:4x2", 5), ("n=3", 6)):
        assert report_of("run", "two.onnx", "--shapes", shapes)["outputs"][0]["shape"] == [rows, 2]
    text_of("build", "two.onnx", "-o", "two", "--input-shape=b:[7, 2]", "--no-cache")
    assert tempra.load("two").inputs["b"].shape == (7, 2)


def test_a_build_names_its_state(tmp_path):
    model = write_model(
        tmp_path / "sum.onnx", "g (float[1] x, float[1] h) => (y) { y = Add(x, h) }"
    )
    text_of("build", model, "-o", tmp_path / "sum", "--state", "h=y")
    state = (engine := tempra.load(tmp_path / "sum")).state()
    for x in 2.0, 3.0:
        engine.run({"x": [x]}, state=state)
    assert state["h"].tolist() == [5]
