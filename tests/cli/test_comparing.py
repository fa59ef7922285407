"""`tempra compare`, and the arithmetic of tolerances."""

import numpy as np
import pytest
from cli_models import NETWORK, X, network
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from polygraphy.comparator import RunResults

from support.commands import report_of, text_of, write_model
from tempra.tools.compare.comparison import Tolerances, difference

COMPARE = ("compare", "net.engine", "--inputs=x.npz")


def test_against_each_kind_of_reference(folder):
    results = RunResults()
    results.add([network(X)], runner_name="trt")
    results.save("right.json")
    for against in ["onnxruntime", "net.onnx", "right.json", "net.engine"]:
        assert text_of(*COMPARE, "--against", against).splitlines()[-1].startswith("Passed")

    write_model("other.onnx", NETWORK.replace("{-1, 1}", "{-1, 2}"))
    text_of("build", "other.onnx", "-o", "other.engine")
    for against in ["other.onnx", "other.engine"]:
        outputs = report_of(*COMPARE, "--against", against, "--all-outputs", status=1)["outputs"]
        assert {x["name"]: x["passed"] for x in outputs} == {
            "hidden": False,
            "y": False,
            "magnitude": True,
        }


def test_a_mismatch_gives_the_worst_element_and_a_tolerance_that_passes(folder):
    expected = network(X)
    expected["y"][3, 1] += 0.5
    expected["y"][0, 0] += 0.25
    np.savez("off.npz", **expected)

    text = text_of(*COMPARE, "--against=off.npz", status=1)
    assert "FAIL y: 2 of 10 elements" in text
    assert "the worst is at [3, 1]" in text
    assert "ok   magnitude" in text
    for remedy in text.partition("would pass with ")[2].splitlines()[0].split(" or "):
        flag, value = remedy.split()
        text_of(*COMPARE, "--against=off.npz", flag, f"y={value}")
        text_of(*COMPARE, "--against=off.npz", flag, f"magnitude={value}", status=1)
    text_of(*COMPARE, "--against=off.npz", "--atol=0.49", status=1)


def test_nan_a_wrong_shape_and_a_missing_output_never_pass(folder):
    np.savez("nan.npz", y=np.where(np.eye(5, 2), np.nan, network(X)["y"]))
    text = text_of(*COMPARE, "--against=nan.npz", "--atol=1e30", status=1)
    assert "0 elements are NaN, and 2 in the reference" in text
    assert "would pass with no tolerance" in text
    assert "FAIL magnitude: the reference has no such output" in text
    assert (
        report_of(*COMPARE, "--against=nan.npz", status=1)["outputs"][0]["largest_error"] == "inf"
    )
    np.savez("short.npz", **network(X[:1]))
    assert "its shape is [5, 2], not [1, 2]" in text_of(*COMPARE, "--against=short.npz", status=1)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([2**60 + 1], [2**60]),
        ([True], [False]),
        ([5.0, -3e38], [1.0, -3e38]),
        ([np.inf], [-np.inf]),
    ],
    ids=["large integers", "booleans", "beside a mask", "infinities"],
)
def test_default_tolerances_hide_nothing(actual, expected):
    assert not difference("y", np.array(actual), np.array(expected), Tolerances("int8")).passed


@settings(max_examples=150, derandomize=True, deadline=None)
@given(arrays("f4", (2, 4), elements=st.floats(width=32)), st.floats(0, 2), st.floats(0, 9))
def test_mismatches_are_those_of_numpy(pair, rtol, atol):
    found = difference("y", *pair, Tolerances(rtol={None: rtol}, atol={"y": atol}))
    actual, expected = pair.astype("f8")
    assert found.mismatches == (~np.isclose(actual, expected, rtol, atol, equal_nan=True)).sum()
    if np.isfinite(found.passing_atol):
        assert np.allclose(
            actual, expected, rtol, found.passing_atol + 1e-15 * found.largest_error, True
        )
