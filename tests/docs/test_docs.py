"""The docs' Python examples run, each among the files and names that it speaks of.

Without a GPU, "cuda" in them is read as "cpu". The plugins' page has a test of its own.
"""

import re
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import safetensors.numpy

import tempra
from support.cases import Case, f32, i64, renamed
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


def text_model():
    tokens = i64["batch", "sequence"]
    onnx.save(
        Case("Mul(input_ids, attention_mask)", input_ids=tokens, attention_mask=tokens).model(),
        "bert.onnx",
    )
    return {"ids": np.ones((1, 5), np.int64), "mask": np.ones((1, 5), np.int64)}


def classifier():
    case = Case(
        "p = ReduceMean<keepdims=0>(image, sides); MatMul(p, w)",
        image=f32["N", 3, 224, 224], sides=[2, 3], w=f32[3, 1000].weight,
    )  # fmt: skip
    model, array, feeds = (
        renamed(case.model(), {"y": "logits", "w": "fc.weight"}),
        np.ones((3, 1000), "f4"),
        case.feeds(),
    )
    onnx.save(model, "tuned.onnx")
    onnx.save(model, "model.onnx")
    safetensors.numpy.save_file({"fc.weight": array}, "tuned.safetensors")
    return {
        "model": model,
        "engine": tempra.build(model),
        "array": array,
        "feeds": feeds,
        "x": feeds["image"],
    }


def decoder():
    case = Case(
        """f = Cast<to=1>(input_ids); new = Expand(f, shape); y1 = Concat<axis=2>(past, new)
        total = ReduceSum<keepdims=0>(y1, heads); y = Mul(total, slope)""",
        input_ids=i64[1, 1], past=f32[1, 12, "T", 64], shape=[1, 12, 1, 64], heads=[1],
        slope=np.arange(64, dtype="f4"),
    )  # fmt: skip
    engine = tempra.build(renamed(case.model(), {"y": "logits", "y1": "present"}))
    return {"engine": engine, "cache_names": ["past"], "token": 1, "end": 63}


def memory():
    owner = tempra.Tensor((8, 128), "int64", "cuda" if FIRST_GPU.is_usable else "cpu")
    return {"owner": owner, "pointer": owner.address, "rows": np.ones((2, 128), np.int64)}


# The first word that an example contains decides what it is given.
SCENES = {
    "bert.onnx": text_model,
    "cache_names": decoder,
    "pointer": memory,
    "@importer": lambda: {"importer": registry.importer, "Value": Value},
    "": classifier,
}


@pytest.mark.parametrize("code", EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    names = next(scene for word, scene in SCENES.items() if word in code)()
    if not FIRST_GPU.is_usable:
        code = re.sub(r'"cuda(:0)?"', '"cpu"', code).replace('"CUDA"', '"CPU"')
    with mock.patch.dict(registry.OPERATORS, {k: list(v) for k, v in registry.OPERATORS.items()}):
        exec(code, {"tempra": tempra, **names})
