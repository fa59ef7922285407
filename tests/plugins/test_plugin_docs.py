"""The examples in docs/plugins.md, as they stand there."""

import re

import numpy as np
import onnx
import pytest
from plugin_models import (
    HERE,
    assert_matches,
    build_in_fresh_process,
    check,
    check_in_fresh_process,
    library_of,
)

from support.cases import Case, f32
from tempra import plugins

EXAMPLES = re.findall(
    r"```(?:python|c)\n(.*?)```", (HERE.parents[1] / "docs/plugins.md").read_text(), re.S
)


def example(name, folder, suffix=".py"):
    (text,) = (text for text in EXAMPLES if f'"{name}"' in text)
    (path := folder / f"example{suffix}").write_text(text)
    return path


def test_the_first_example_is_short_and_works(tmp_path, monkeypatch):
    assert len(EXAMPLES[0].splitlines()) <= 10
    case = Case("h = MatMul(x, w); y = Snake<alpha=0.5>(h)", x=f32["S", 8], w=f32[8, 4].weight)
    onnx.save(case.model(), tmp_path / "vocoder.onnx")
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[0], scope := {})
    for run in range(3):
        actual = scope["tempra"].load("vocoder.engine").run(case.feeds(run))
        assert_matches(actual, case, run, lambda x, w: x @ w + 1 - np.cos(x @ w))


def peaks(x):
    return np.int64([n for n in range(1, len(x) - 1) if x[n] > max(x[n - 1], x[n + 1], 0.5)])


@pytest.mark.parametrize(
    ("name", "case", "reference"),
    [
        (
            "Distances",
            Case("Distances(a, b)", a=f32["S", "H"], b=f32["T", "H"]),
            lambda a, b: np.linalg.norm(a[:, None] - b, axis=2),
        ),
        ("Peaks", Case("Peaks<height=0.5>(x)", x=f32["T"]), peaks),
        ("Gain", Case("Gain<gain=2.0>(x)", x=f32["S", 3]), lambda x: x + x),
        ("Cube", Case("Cube(x)", x=f32["S", 3]), lambda x: x**3),
    ],
)
def test_an_example_works(name, case, reference, device, tmp_path):
    if name == "Cube":
        plugins.load(library_of(example(name, tmp_path, ".c"), tmp_path / "cube.so"))
    else:
        plugins.load(example(name, tmp_path))
    check(case, reference, device)


@pytest.mark.gpu
def test_the_kernel_example_works(tmp_path):
    case = Case("SoftShrink(x)", x=f32["S", "T"])
    build_in_fresh_process(tmp_path, case, example("SoftShrink", tmp_path))
    check_in_fresh_process(tmp_path, "cuda", case, lambda x: np.sign(x) * (abs(x) - 0.5).clip(0))
