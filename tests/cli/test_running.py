"""`tempra build` and `tempra run`: shapes, files of tensors, and the choice of outputs."""

import json
import os
import platform
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import onnx
import pytest
from cli_models import NETWORK, ODD_NAMES, X, hidden, network, write_named
from polygraphy.comparator import RunResults
from polygraphy.json import load_json, save_json

import tempra
from support.commands import (
    COMMAND,
    environment,
    in_process,
    read_npz,
    report_of,
    text_of,
    write_model,
)
from tempra.cli.spellings import parse_range, parse_shapes
from tempra.tools.models import Model

pytestmark = pytest.mark.usefixtures("folder")


def outputs_of(*arguments):
    text_of("run", *arguments, "--save-outputs=out.npz")
    return read_npz("out.npz")


def check_network(outputs, x=X):
    assert list(outputs) == ["y", "magnitude"]
    for name, expected in network(x).items():
        np.testing.assert_allclose(outputs[name], expected, atol=1e-5)


def test_help_lists_the_commands_without_loading_the_library():
    command = [sys.executable, "-X", "importtime", "-m", "tempra", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=environment())
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert {"build", "run", "bench", "compare", "inspect", "debug", "serve"} <= {
        *done.stdout.split()
    }
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "llvmlite", "triton", "rich.console"}
    assert text_of("--version") == f"tempra {tempra.__version__}\n"


def test_build_saves_an_engine_and_describes_it():
    options = ["--device=cpu", "--range=batch=1:2:4", "--range=x:16x3", "--threads=1", "--verify"]
    text = text_of("build", "net.onnx", "-o", "built.engine", *options)

    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert rows[1:5] == [
        "input x float32 [batch, 3]",
        "output y float32 [batch, 2]",
        "output magnitude float32 [batch, 3]",
        "Profile 0: batch 1 to 4 (best at 2)",
    ]
    assert "Profile 1: batch 16 to 16 (best at 16)" in rows
    assert "Kernels: 3 (2 float32 matmul, 1 float32 loop)" in rows
    assert "Memory of a context" in text
    assert rows[-2].startswith("Passed against ONNX Runtime")
    assert rows[-1].startswith("Built built.engine (")
    assert list(tempra.load("built.engine").profiles) == [
        {"batch": (1, 2, 4)},
        {"batch": (16,) * 3},
    ]


def test_a_failed_verification_writes_no_engine(folder):
    np.savez("wrong.npz", **network(X + 1))
    options = ["--verify", "--inputs=x.npz", "--against=wrong.npz"]
    report = report_of("build", "net.onnx", "-o", "built.engine", *options, status=1)
    assert report["verification"]["passed"] is False
    assert report["profiles"] == [{"batch": [0, 5, None]}]
    assert not (folder / "built.engine").exists()


def test_build_draws_a_progress_bar_on_a_terminal():
    screen, terminal = pty.openpty()
    command = [*COMMAND, "build", "net.onnx", "-o", "a", "--device=cpu"]
    drawn = b""
    with subprocess.Popen(command, stderr=terminal, env=environment(TERM="xterm")) as build:
        os.close(terminal)
        with suppress(OSError):  # How Linux says that the other end has closed.
            while chunk := os.read(screen, 4096):
                drawn += chunk
    os.close(screen)
    assert build.returncode == 0
    assert "━" in drawn.decode()


def test_a_stripped_engine_runs_with_weights_and_under_a_budget():
    assert report_of("build", "net.engine", "-o", "bare.engine", "--strip")["stripped"]
    assert "--weights" in in_process("run", "bare.engine").stderr
    write_model("other.onnx", NETWORK.replace("{1, 0, 2, 1}", "{1, 0, 0, 1}"))
    outputs = outputs_of("bare.engine", "--weights=other.onnx", "--inputs=x.npz")
    np.testing.assert_allclose(outputs["y"], hidden(X), atol=1e-5)
    check_network(outputs_of("net.engine", "--weight-budget=0", "--inputs=x.npz"))


def test_a_distrusted_engine_is_compiled_again():
    tempra.build("net.onnx", target="sse4" if platform.machine() == "x86_64" else "avx2").save(
        "old"
    )
    report = report_of("build", "old", "-o", "new", "--distrust-code", "--device=cpu", "--verify")
    assert [x["target"] for x in report["programs"]] == [tempra.load("net.engine").targets[0]]


def test_precision_options_reach_the_build(folder):
    (folder / "samples").mkdir()
    np.savez("samples/a.npz", x=X)
    np.save("samples/b.npy", 3 * X)
    options = ["--precision=int8", "--override=mix=fp32", "--calibration-method=minmax"]
    options += ["--calibration=samples", "--calibration-cache=ranges.txt", "--timing-cache=times"]
    report = report_of("build", "net.onnx", "-o", "small.engine", "--device=cpu", *options)
    assert report["precision"] == "int8"
    assert report["layers"]["MatMul 'mix'"]["precision"] == "fp32"
    scales = dict(
        line.rsplit(": ") for line in (folder / "ranges.txt").read_text().splitlines()[1:]
    )
    assert np.frombuffer(bytes.fromhex(scales["x"]), ">f4") * 127 == pytest.approx(3)
    assert (folder / "times").exists()


def write_folder(path):
    path.mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(X), path / "input_0.pb")


FORMATS = {
    "x.npz": lambda path: None,
    "x=any.npy": lambda path: np.save(path, X.astype(">f8").copy(order="F")),
    "bare.npy": lambda path: np.save(path, X),
    "named.PB": lambda path: path.write_bytes(
        onnx.numpy_helper.from_array(X, "x").SerializeToString()
    ),
    "data_set": write_folder,
    "x=raw.bin": X.tofile,
    "polygraphy.json": lambda path: save_json([{"x": X}], str(path)),
    "lists.json": lambda path: path.write_text(json.dumps({"x": X.tolist()}), "utf-8-sig"),
}


@pytest.mark.parametrize("given", FORMATS)
def test_inputs_in_each_format(given, folder):
    FORMATS[given](folder / given.removeprefix("x="))
    check_network(outputs_of("net.engine", "--inputs", given))


def test_polygraphy_reads_what_is_saved_as_json_and_its_iterations_can_be_picked():
    save_json([{"x": -X}, {"x": X}], "two.json")
    assert "first of the 2 sets" in in_process("run", "net.engine", "--inputs=two.json").stderr
    saves = ["--save-inputs=in.json", "--save-outputs=out.json"]
    text_of("run", "net.engine", "--inputs=two.json", "--iteration=1", *saves)
    np.testing.assert_array_equal(load_json("in.json")[0]["x"], X)
    check_network(dict(RunResults.load("out.json")["tempra"][0].items()))


def test_seeded_inputs_repeat_and_take_the_optimum_of_a_profile_that_fits():
    first, second = outputs_of("net.engine"), outputs_of("net.engine")
    assert len(np.unique(first["magnitude"])) == 4 * 3
    np.testing.assert_array_equal(first["y"], second["y"])
    assert (outputs_of("net.engine", "--seed=1")["y"] != first["y"]).all()
    assert outputs_of("net.engine", "--use-profile=1")["y"].shape == (16, 2)
    assert report_of("run", "net.engine", "--shapes=batch=20")["profile"] == 1


def test_seeded_integers_suit_tables_and_masks():
    write_model(
        "lookup.onnx",
        """g (int64[n] a, int32[n] b, int64[n] attention_mask)
            => (float[n] x, float[n] y, float[n] z)
        <float[5] words = {1, 2, 3, 4, 5}, float[1] kinds = {7}>
        { x = Gather(words, a)  c = Cast<to = 7>(b)  y = Gather(kinds, c)
          z = Cast<to = 1>(attention_mask) }""",
    )
    outputs = outputs_of("lookup.onnx", "--shapes=n=100")
    assert [{*x.tolist()} for x in outputs.values()] == [{1, 2, 3, 4, 5}, {7}, {1}]


def test_a_profile_gives_the_values_of_an_input_that_decides_a_shape():
    write_model(
        "first.onnx",
        """g (float[9] x, int64[1] k) => (float[?] y, int64[?] at)
        <int64[1] zero = {0}>
        { y = Slice(x, zero, k)  found = NonZero(y)  at = Squeeze(found, zero) }""",
    )
    assert outputs_of("first.onnx", "--range=k=1:3:9")["at"].tolist() == [0, 1, 2]


def test_inner_tensors_are_read_from_an_unchanged_engine():
    outputs = outputs_of("net.engine", "--inputs=x.npz", "--all-outputs", "--exclude=mag*")
    assert list(outputs) == ["hidden", "y"]
    np.testing.assert_allclose(outputs["hidden"], hidden(X), atol=1e-5)
    assert "fused" in in_process("run", "net.engine", "--outputs=product", "--outputs=y").stderr
    assert list(outputs_of("net.onnx", "--outputs=product")) == ["product"]


def test_shapes_are_read_whatever_the_names_hold():
    model = Model.read(write_named("odd.onnx", ["a", "a:0", "/b/c=1,d"], ["y"]))
    assert parse_shapes(["a:0:3x2, '/b/c=1,d':[4, 2]", "n:a=5"], model) == {
        "n:a:0": 3,
        "n:/b/c=1,d": 4,
        "n:a": 5,
    }
    assert parse_range("a:0:1x2:2X2:[3,2],n:a=0:1:any,n:/b/c=1,d=7", model) == {
        "a:0": [(1, 2), (2, 2), (3, 2)],
        "n:a": (0, 1, None),
        "n:/b/c=1,d": (7, 7, 7),
    }


def test_any_tensor_name_is_shown_as_text_and_saved():
    names = [*ODD_NAMES, "\x1b[2Jclear"]
    write_named("odd.onnx", ["[/in]"], names)
    np.savez("in.npz", **{"[/in]": np.float32([[1, -2]])})

    texts = [
        text_of("build", "odd.onnx", "-o", "odd.engine", "--device=cpu"),
        text_of("run", "odd.engine", "--inputs=in.npz", "--save-outputs=out.npz"),
        text_of("inspect", "odd.onnx"),
        text_of("inspect", "odd.engine"),
        text_of("compare", "odd.engine"),
    ]
    for text in texts:
        assert all(name in text for name in [*ODD_NAMES, r"\x1b[2Jclear"])
        assert "\x1b" not in text
    assert {k: x.tolist() for k, x in read_npz("out.npz").items()} == {x: [[-1, 2]] for x in names}


def test_an_npy_file_under_another_name_is_not_taken_for_raw_bytes(folder):
    write_model("flat.onnx", "g (float[n] x) => (float[n] y) { y = Neg(x) }")
    with (folder / "x.bin").open("wb") as file:
        np.save(file, np.float32([1, 2]))
    text_of("run", "flat.onnx", "--inputs=x=x.bin", "--save-outputs=y.npz")
    assert read_npz("y.npz")["y"].tolist() == [-1, -2]


def test_an_inputs_values_choose_the_profile(folder):
    write_model("k.onnx", "g (float[1] x, int64[1] k) => (float[n] y) { y = Expand(x, k) }")
    np.save("k.npy", np.int64([7]))
    report = report_of("run", "k.onnx", "--range=k=1:3:4", "--range=k=5:5:9", "--inputs=k=k.npy")
    assert (report["profile"], report["outputs"][0]["shape"]) == (1, [7])


def test_a_file_that_gives_no_input_is_not_passed_over(folder):
    np.savez("empty.npz")
    assert "no file gives 'x'" in in_process("run", "net.engine", "--inputs=empty.npz").stderr


def test_outputs_are_not_saved_when_an_input_was_forgotten(folder):
    write_model("two.onnx", "g (float[1] a, float[1] b) => (float[1] y) { y = Add(a, b) }")
    np.savez("a.npz", a=np.float32([1]))
    command = ["run", "two.onnx", "--inputs=a.npz", "--save-outputs=y.npz"]
    done = in_process(*command)
    assert (done.returncode, (folder / "y.npz").exists()) == (2, False)
    assert "no file gives 'b'" in done.stderr
    text_of(*command, "--seed=0")
    assert 1 <= read_npz("y.npz")["y"][0] < 2
