"""The docs' Python examples run among the files and names that they speak of, and are checked.

A scene is a generator. It yields the names that an example starts with, and then checks what the
example has left in them. Without a GPU, "cuda" is read as "cpu". plugins.md has its own test.
"""

import re
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_equal

import tempra
from support.cases import Case, f32, i64, onnx_runtime, renamed
from support.exported_decoders import OPTIMUM, model_of, uncached_greedy
from tempra.graph.value import Value
from tempra.importer import registry
from tempra.runtime.devices import FIRST_GPU

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/plugins.md"})]
EXAMPLES = {
    f"{page.name}-{number}": textwrap.dedent(code)
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def save_text_model():
    tokens = i64["batch", "sequence"]
    case = Case("Mul(input_ids, attention_mask)", input_ids=tokens, attention_mask=tokens)
    onnx.save(case.model(), "bert.onnx")


def saved_and_loaded():
    save_text_model()
    names = {"ids": np.int64([[3, 4, 5]]), "mask": np.int64([[1, 1, 0]])}
    yield names
    assert_equal(names["outputs"], {"y": np.int64([[3, 4, 0]])})


def two_profiles():
    save_text_model()
    yield (names := {})
    assert list(names["engine"].profiles) == [
        {"batch": (1, 1, 4), "sequence": (1, 64, 512)},
        {"batch": (5, 32, 64), "sequence": (1, 128, 512)},
    ]


def ranges_of_values():
    yield (names := {})
    case = Case(
        "y, y1 = TopK(x, k); y2 = Expand(one, shape)", x=f32[200], k=i64[1], shape=i64[3], one=1.0
    )
    engine = tempra.build(case.model(), profiles=names["profiles"], optimization_level=0)
    feeds = {"x": np.arange(200, dtype="f4"), "k": [2], "shape": [1, 2, 3]}
    assert_equal(engine.run(feeds), {"y": [199, 198], "y1": [199, 198], "y2": np.ones((1, 2, 3))})
    with pytest.raises(tempra.Error, match="100"):
        engine.run(feeds | {"k": [101]})


def other_input_shapes():
    yield (names := {})
    case = Case(
        "y = Neg(mask); y1 = Mul(image, temperature)",
        mask=f32[1, 8], image=f32[1, 3, 4, 4], temperature=f32[1],
    )  # fmt: skip
    engine = tempra.build(case.model(), input_shapes=names["input_shapes"], optimization_level=0)
    image = np.ones((2, 3, 5, 6), "f4")
    results = engine.run({"mask": np.ones((3, 9), "f4"), "image": image, "temperature": 0.5})
    assert_equal(results, {"y": np.full((3, 9), -1), "y1": image / 2})


def new_operator():
    yield {"importer": registry.importer, "Value": Value}
    Case("Softsign(x)", x=f32[2, 5]).check_meaning()


def session():
    case = Case("MatMul(image, w)", image=f32[2, 3], w=f32[3, 4].weight)
    onnx.save(case.model(), "model.onnx")
    yield (names := {"x": case.feeds()["image"]})
    assert_allclose(names["logits"], onnx_runtime(case.model(), case.feeds())["y"], atol=1e-5)


def onnx_backend():
    yield (names := {})
    assert_equal([names["outputs"][0], names["outputs"]["y"]], [[0, 2], [0, 2]])


def calibrated():
    yield (names := {})
    engine, data = names["engine"], np.load("examples/digits/held_out.npz")
    assert "int8" in {layer.precision for layer in engine.layer_precisions.values()}
    (scores,) = engine.run({"image": data["images"]}).values()
    assert np.mean(scores.argmax(1) == data["labels"]) > 0.98


def decoder():
    case = Case(
        "y1 = Concat<axis=1>(past, input_ids); y = ReduceSum(y1)",
        input_ids=i64[1, "S"], past=i64[1, "T"],
    )  # fmt: skip
    model = renamed(case.model(), {"y": "logits", "y1": "present.0", "past": "past.0"})
    engine = tempra.build(model, optimization_level=0)
    yield (names := {"engine": engine, "prompt": [[1, 2, 3]], "next_token": [[10]]})
    assert (names["logits"].item(), names["state"].length) == (16, 4)


def generation():
    onnx.save(model_of(OPTIMUM), "model.onnx")
    expected = uncached_greedy(OPTIMUM, [3, 1, 4], 5)
    yield (names := {"prompt": [3, 1, 4], "end_of_text": expected[-1], "reply": []})
    assert names["reply"] == expected[: expected.index(expected[-1]) + 1]


def tensors():
    yield (names := {})
    assert_equal(names["here"].numpy(), np.arange(128, 384).reshape(2, 128))
    assert_equal(names["raw"].numpy(), np.arange(128))


def recorder():
    with mock.patch("builtins.print") as printed:
        yield (names := {})
    count, code, message, has_overflowed = printed.call_args.args
    assert (count, code, "missing.engine" in message, has_overflowed) == (1, "file", True, False)
    assert len(names["errors"]) == 0


# Each example contains one of these texts. One with no scene fails.
SCENES = {
    'load("bert.engine")': saved_and_loaded,
    '{"input_ids": [(': two_profiles,
    'profiles = [{"k"': ranges_of_values,
    "input_shapes =": other_input_shapes,
    "@importer": new_operator,
    "InferenceSession": session,
    "onnx_backend": onnx_backend,
    "calibration=": calibrated,
    "engine.state": decoder,
    "tempra.generate(": generation,
    "tempra.copy": tensors,
    "ErrorRecorder": recorder,
}


@pytest.mark.parametrize("code", EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_does_what_it_says(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    (scene,) = (scene() for text, scene in SCENES.items() if text in code)
    if not FIRST_GPU.is_usable:
        code = re.sub(r'"cuda(:0)?"', '"cpu"', code).replace('"CUDA"', '"CPU"')
    with mock.patch.dict(registry.OPERATORS, {k: list(v) for k, v in registry.OPERATORS.items()}):
        names = next(scene)
        names["tempra"] = tempra
        exec(code, names)
        next(scene, None)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda x: x.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
