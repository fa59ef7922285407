"""Sorts, scans and suppression, at sizes that reach each of their methods."""

import numpy as np
import onnx
import pytest
from cpu_harness import build_like, check

import tempra
from support.cases import Case, assert_close, boolean, f32, onnx_runtime

HEADER = '<ir_version: 10, opset_import: ["": 21]>'
TYPES = {
    "float": "f4",
    "double": "f8",
    "float16": "f2",
    "int8": "i1",
    "int64": "i8",
    "uint64": "u8",
}


def keys_of(dtype, shape):
    """Any bit patterns, with many ties. Floats include both zeros, infinities and NaNs."""
    rng = np.random.default_rng(0)
    pool = np.frombuffer(rng.bytes(200 * dtype.itemsize), dtype)
    if dtype.kind == "f":
        pool = np.append(pool, np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan] * 5, dtype))
    return rng.choice(pool, shape)


@pytest.mark.parametrize("name", TYPES)
def test_long_rows_are_sorted_stably(name):
    text = f"""{HEADER} g ({name}[3,N] x, int64[1] k) => (int64[3,?] up, int64[3,?] down) {{
        a, up = TopK<largest=0>(x, k)
        b, down = TopK(x, k)
    }}"""
    engine = tempra.build(onnx.parser.parse_model(text), device="cpu")
    for length, count in [(1000, 1000), (777, 100), (777, 5), (40, 40)]:
        x = keys_of(np.dtype(TYPES[name]), (3, length))
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        results = engine.run({"x": x, "k": np.int64([count])})
        np.testing.assert_equal(results["up"], ranks.argsort(1, "stable")[:, :count])
        np.testing.assert_equal(results["down"], (-ranks).argsort(1, "stable")[:, :count])


@pytest.mark.parametrize("target", ["avx512", "sse4"])
def test_suppression_against_many_vectors_of_chosen_boxes(target):
    model = onnx.parser.parse_model(f"""{HEADER}
        g (float[2,N,4] b, float[2,3,N] s, int64[1] most) => (int64[?,3] y)
        <float[1] iou = {{0.3}}, float[1] least = {{0.2}}>
        {{ y = NonMaxSuppression(b, s, most, iou, least) }}""")
    engine, rng = build_like(target, model), np.random.default_rng(0)
    for count, most in [(900, 1000), (900, 37), (3, 2)]:
        corner = rng.random((2, count, 2), "f") * 300
        boxes = np.concatenate([corner, corner + 20 + 20 * rng.random(corner.shape, "f")], 2)
        feeds = {"b": boxes, "s": rng.random((2, 3, count), "f"), "most": np.int64([most])}
        assert_close(engine.run(feeds), onnx_runtime(model, feeds), False)


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
def test_scans_down_columns(symbolic):
    case = Case(
        "y = CumSum(x, first); y1 = CumSum<reverse=1, exclusive=1>(x, second)",
        sizes=[{"S": 21, "T": 19}, {"S": 1, "T": 1}, {"S": 5, "T": 32}],
        x=f32[3, "S", "T"],
        first=0,
        second=1,
    )
    check(case, symbolic=symbolic, threads=3)


def test_non_zero_writes_nothing_for_the_elements_that_it_skips():
    case = Case("NonZero(x)", x=boolean["S"])
    engine = tempra.build(case.model(), device="cpu")
    for x in ([False] * 9, [True, False, False, True, False], [False, True]):
        (found,) = engine.run({"x": np.array(x)}).values()
        np.testing.assert_equal(found, np.nonzero(x))
