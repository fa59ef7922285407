"""The `tempra` command, run as a user runs it."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import onnx
import onnx.parser
import pytest

import tempra
from commands import COMMAND, succeed, tempra_command, write_model

AFFINE = """
affine (float[batch, 3] x) => (float[batch, 2] y, float[batch, 3] magnitude)
<float[3, 2] weight = {1, 2, 3, 4, 5, 6}, float[2] bias = {-1, 1}>
{
    product = MatMul(x, weight)
    y = Add(product, bias)
    magnitude = Abs(x)
}"""

LOOKUP = """
lookup (int64[batch, length] input_ids, int64[batch, length] token_type_ids,
        int64[batch, length] attention_mask)
    => (float[batch, length] word, float[batch, length] kind, float[batch, length] kept)
<float[2] words = {10, 20}, float[1] kinds = {7}>
{
    word = Gather(words, input_ids)
    kind = Gather(kinds, token_type_ids)
    kept = Cast<to = 1>(attention_mask)
}"""


def affine(x):
    return x @ np.arange(1, 7, dtype=np.float32).reshape(3, 2) + np.float32([-1, 1])


def read(path):
    with np.load(path) as archive:
        return dict(archive)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with a model, its engine, and good and bad inputs."""
    folder = tmp_path_factory.mktemp("files")
    write_model(folder / "affine.onnx", AFFINE)
    engine = tempra.build(folder / "affine.onnx", device="cpu", profiles=[{"batch": (1, 4, 8)}])
    engine.save(folder / "affine.engine")
    (folder / "cut.engine").write_bytes((folder / "affine.engine").read_bytes()[:100])
    (folder / "notes.txt").write_text("neither a model nor an engine")
    np.savez(folder / "good.npz", x=np.linspace(-1, 1, 15, dtype=np.float32).reshape(5, 3))
    np.savez(folder / "large.npz", x=np.zeros((9, 3), np.float32))
    np.savez(folder / "misnamed.npz", z=np.zeros((2, 3), np.float32))
    np.savez(folder / "pickled.npz", x=np.array([{}], object))
    return folder


def test_help_lists_the_commands_without_loading_the_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tempra", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "build" in done.stdout
    assert "run" in done.stdout
    assert "typer" in imported
    assert not imported & {"onnx", "llvmlite", "triton", "rich.console"}


def test_version():
    assert succeed("--version") == f"tempra {tempra.__version__}\n"


def test_build_saves_an_engine_and_describes_it(files, tmp_path):
    path = tmp_path / "built.engine"
    options = ["--device=cpu", "--range=batch=1:2:4", "--range=batch=16", "--threads=1"]
    summary = succeed("build", files / "affine.onnx", "-o", path, *options)

    rows = [" ".join(line.split()) for line in summary.splitlines()]
    assert rows[1:6] == [
        "input x float32 [batch, 3]",
        "output y float32 [batch, 2]",
        "output magnitude float32 [batch, 3]",
        "Profile 0: batch 1 to 4 (best at 2)",
        "Profile 1: batch 16 to 16 (best at 16)",
    ]
    assert rows[6].startswith(f"Built {path} (")
    assert list(tempra.load(path).profiles) == [{"batch": (1, 2, 4)}, {"batch": (16, 16, 16)}]


def test_build_draws_a_progress_bar_on_a_terminal(files, tmp_path):
    screen, terminal = pty.openpty()
    command = [*COMMAND, "build", files / "affine.onnx", "-o", tmp_path / "a", "--device=cpu"]
    drawn = b""
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as build:
        os.close(terminal)
        with suppress(OSError):  # How Linux says that the other end has closed.
            while chunk := os.read(screen, 4096):
                drawn += chunk
    os.close(screen)
    assert build.returncode == 0
    assert "━" in drawn.decode()


@pytest.mark.parametrize("source", ["affine.onnx", "affine.engine"])
def test_run_computes_the_outputs_of_given_inputs(source, files, tmp_path):
    saved = tmp_path / "outputs.npz"
    inputs = files / "good.npz"
    succeed("run", files / source, "--device=cpu", "--inputs", inputs, "--save-outputs", saved)

    x, outputs = read(inputs)["x"], read(saved)
    assert list(outputs) == ["y", "magnitude"]
    np.testing.assert_allclose(outputs["y"], affine(x), atol=1e-5)
    np.testing.assert_array_equal(outputs["magnitude"], np.abs(x))


def test_seeded_inputs_repeat_and_take_the_optimum(files, tmp_path):
    for name in ["first.npz", "second.npz"]:
        succeed("run", files / "affine.engine", "--save-outputs", tmp_path / name)

    first, second = read(tmp_path / "first.npz"), read(tmp_path / "second.npz")
    assert first["y"].shape == (4, 2)
    assert len(np.unique(first["magnitude"])) == 12
    np.testing.assert_array_equal(first["y"], second["y"])


def test_seeded_integers_suit_tables_and_masks(tmp_path):
    model, saved = tmp_path / "lookup.onnx", tmp_path / "outputs.npz"
    write_model(model, LOOKUP)
    succeed("run", model, "--device=cpu", "--range=batch=3,length=1:20:64", "--save-outputs", saved)

    outputs = read(saved)
    assert outputs["word"].shape == (3, 20)
    assert set(outputs["word"].flat) == {10, 20}
    assert set(outputs["kind"].flat) == {7}
    assert set(outputs["kept"].flat) == {1}


def test_any_tensor_name_is_shown_as_text_and_saved(tmp_path):
    shown = ["file", "allow_pickle", "/layers.0/out:0", "[bold]x[/red]", ":smile:", "long" * 40]
    names = [*shown, "\x1b[2Jclear"]

    def tensor(name):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2])

    nodes = [onnx.helper.make_node("Neg", ["[/in]"], [name]) for name in names]
    graph = onnx.helper.make_graph(nodes, "names", [tensor("[/in]")], list(map(tensor, names)))
    model, inputs, saved = tmp_path / "names.onnx", tmp_path / "in.npz", tmp_path / "out.npz"
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)]), model
    )
    np.savez(inputs, **{"[/in]": np.float32([1, -2])})

    built = succeed("build", model, "-o", tmp_path / "names.engine", "--device=cpu")
    ran = succeed("run", tmp_path / "names.engine", "--inputs", inputs, "--save-outputs", saved)

    for text in [built, ran]:
        assert set(shown) | {"[/in]", r"\x1b[2Jclear"} <= set(text.split())
        assert "\x1b" not in text
    outputs = {name: array.tolist() for name, array in read(saved).items()}
    assert outputs == {name: [-1, 2] for name in names}


MISTAKES = {
    "no such file": ("run absent.onnx", "absent.onnx"),
    "not a model": ("run notes.txt", "notes.txt"),
    "truncated engine": ("run cut.engine", "engine"),
    "building an engine": ("build affine.engine -o again.engine", "already an engine"),
    "no such folder": ("build affine.onnx -o absent/a.engine", "no folder absent"),
    "engine over its model": ("build affine.onnx -o affine.onnx", "would destroy"),
    "outputs over inputs": (
        "run affine.engine --inputs good.npz --save-outputs good.npz",
        "destroy",
    ),
    "unknown device": ("run affine.onnx --device tpu", "tpu"),
    "unknown precision": ("run affine.onnx --precision fp7", "fp7"),
    "unknown target": ("run affine.onnx --device cpu --target z80", "z80"),
    "no threads": ("run affine.engine --threads 0", "--threads"),
    "two sizes in a profile": ("run affine.onnx --range batch=1:8", "NAME=MIN:OPT:MAX"),
    "dimension given twice": ("run affine.onnx --range batch=1,batch=2", "twice"),
    "unknown dimension": ("run affine.onnx --range bacth=1:2:4", "bacth"),
    "optimum above maximum": ("run affine.onnx --range batch=1:9:4", "batch"),
    "precision with an engine": ("run affine.engine --precision fp32", "--precision"),
    "profile with an engine": ("run affine.engine --range batch=2", "--range"),
    "level with an engine": ("run affine.engine --optimization-level 0", "--optimization-level"),
    "cache with an engine": ("run affine.engine --timing-cache times", "--timing-cache"),
    "target with an engine": ("run affine.engine --target avx2", "--target"),
    "inputs are not an archive": ("run affine.engine --inputs notes.txt", "not an .npz file"),
    "inputs are pickled": ("run affine.engine --inputs pickled.npz", "not an .npz file"),
    "input has the wrong name": ("run affine.engine --inputs misnamed.npz", "'x'"),
    "input is outside the profile": ("run affine.engine --inputs large.npz", "1 to 8"),
}


@pytest.mark.parametrize(("arguments", "clue"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_gets_one_short_message(arguments, clue, files):
    done = tempra_command(*arguments.split(), folder=files)

    assert done.returncode == 2, done.stderr
    assert clue in done.stderr
    assert "Traceback" not in done.stderr
    assert len(done.stderr.splitlines()) <= 5
    assert done.stdout == ""
