"""The `onnx.backend` interface, and ONNX's own node tests through it."""

import re
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test.runner import Runner

import tempra
from support.cases import Case, f32
from support.operator_table import PAGE, current_page
from tempra.compat import onnx_backend
from tempra.importer.model import OPSETS
from tempra.importer.registry import OPERATORS

SHARES = 48  # collecting the cases takes seconds, so they are not parameters themselves
LEFT_OUT_DOMAINS = {"ai.onnx.ml", "ai.onnx.preview.training"}

_IS_OLD = onnx.__version__.startswith("1.23.")
with np.errstate(invalid="ignore"):
    _WRAPS = np.float32(9).astype(ml_dtypes.int4) != 0

# The names that fail, whether that holds here, and why. They must fail, so the list only shrinks.
FAILURES = [
    (
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        not _IS_OLD,
        "it counts cells beyond the declared pads in the divisor, as ONNX Runtime does not",
    ),
    (
        "dft_inverse(_opset19)?",
        True,
        "it expects NumPy's rounding error of 2e-7 where the true result is 0",
    ),
    (
        "geglu(_approximate_none)?(_expanded)?",
        True,
        "far below zero, 1 + erf(x) has too few digits in float32: the error is 4e-7",
    ),
    (
        "resize_downsample_scales_(linear|cubic)_align_corners|maxunpool_export_with_output_shape",
        _IS_OLD,
        "onnx 1.24 changed the case, and we pass the new one",
    ),
    (
        "cast(like)?_FLOAT(16)?_to_U?INT[24](_expanded)?",
        _WRAPS,
        "the standard leaves floats out of range undefined, and this ml_dtypes wraps them around",
    ),
]
ON_GPUS = (
    "attention_4d_fp16|attention_4d_causal_fp16(_expanded)?",
    True,
    "tensor cores take the probabilities in float16, which moves a result by two last places",
)


def is_listed(case, device):
    failures = [*FAILURES, ON_GPUS] if device == "CUDA" else FAILURES
    return any(holds and re.fullmatch(f"test_({names})", case.name) for names, holds, _ in failures)


def is_counted(case):
    """Not in a group that is left out, not random, and from tensors to tensors."""
    graph = case.model.graph
    types = [x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)]
    return (
        {onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING}.isdisjoint(types)
        and LEFT_OUT_DOMAINS.isdisjoint(node.domain for node in graph.node)
        and not re.match(r"test_(image_decoder|bernoulli|training_dropout(?!_zero))", case.name)
    )


@pytest.fixture(scope="module")
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return sorted(filter(is_counted, collect_testcases(None)), key=lambda case: case.name)


def failure(case, device):
    def arrays(tensors):
        to_array = onnx.numpy_helper.to_array
        return [to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in tensors]

    try:
        prepared = onnx_backend.prepare(case.model, device, optimization_level=0)
        for inputs, expected in case.data_sets:
            actual = prepared.run(arrays(inputs))
            Runner.assert_similar_outputs(arrays(expected), actual, case.rtol, case.atol)
    except Exception as error:  # noqa: BLE001 - one case must not hide the others of its share
        return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return None


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("device", ["CPU", pytest.param("CUDA", marks=pytest.mark.gpu)])
def test_node_cases(device, share, node_cases):
    surprises = [
        f"{case.name}: {outcome or 'it passes now, so take it off the list'}"
        for case in node_cases[share::SHARES]
        if bool(outcome := failure(case, device)) != is_listed(case, device)
    ]
    if surprises:
        pytest.fail("\n".join(surprises), pytrace=False)


@pytest.mark.parametrize(("device", "least"), [("CPU", 0.98), ("CUDA", 0.95)])
def test_few_node_cases_are_listed_as_failing(device, least, node_cases):
    assert len(node_cases) > 1500
    assert sum(is_listed(case, device) for case in node_cases) <= (1 - least) * len(node_cases)


def test_every_operator_is_in_a_node_case_or_in_a_model_of_our_own(node_cases):
    tested = {node.op_type for case in node_cases for node in case.model.graph.node}
    for path in Path(__file__).parents[1].rglob("test_*.py"):
        tested.update(re.findall(r"\w+", path.read_text()))
    assert [name for name in OPERATORS if name.rpartition(".")[2] not in tested] == []


def test_no_operator_has_a_version_that_the_importers_have_not_seen():
    """When this fails, read what changed in the new opset, and then raise OPSETS."""
    standard = filter(onnx.defs.has, OPERATORS)
    assert max(onnx.defs.get_schema(name).since_version for name in standard) in OPSETS


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < OPSETS[-1], reason="needs the newest onnx")
def test_the_list_of_operators_is_current():
    assert PAGE.read_text() == current_page(), "run python tests/support/operator_table.py"


SUBTRACT = Case("y0 = Sub(a, b); y1 = Neg(a)", a=f32["N"], b=f32["N"]).model()
A, B = np.float32([[5, 7], [1, 2]])


@pytest.mark.parametrize("inputs", [[A, B], (A, B), {"b": B, "a": A}])
def test_results_are_found_by_place_and_by_name(inputs):
    outputs = onnx_backend.run_model(SUBTRACT, inputs)
    assert (outputs[0].tolist(), outputs["y1"].tolist()) == ([4, 5], [-5, -7])


def test_a_lone_node_runs_in_the_opset_that_is_asked_for():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"], axis=0), np.zeros((2, 2), np.float32)
    assert onnx_backend.run_node(node, x)[0][0, 0] == 0.5
    assert onnx_backend.run_node(node, [x], opset_version=11)[0][0, 0] == 0.25


def test_it_says_what_it_cannot_run():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA:99")
    assert not onnx_backend.supports_device("TPU")
    assert onnx_backend.is_compatible(SUBTRACT)
    assert not onnx_backend.is_compatible(Case("ImageDecoder(a)", a=f32[1]).model())
    with pytest.raises(tempra.Error, match=r"1 arrays .* \['a', 'b'\]"):
        onnx_backend.run_model(SUBTRACT, A)
