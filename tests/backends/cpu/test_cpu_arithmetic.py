"""The accuracy of the vector functions, and casts, against NumPy in float64."""

import math

import numpy as np
import onnx
import pytest
from cpu_harness import build_like

import tempra
from support.cases import Case, Tensor, f32, i64
from tempra.symbolic.dtypes import SUPPORTED

TRUE_VALUES = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sin": np.sin,
    "Cos": np.cos,
    "Atan": np.arctan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
WITH_AND_WITHOUT_FMA_AND_F16C = pytest.mark.parametrize("target", [None, "sse4"])


def run(text, x, target=None):
    model = Case(text, x=Tensor(x.dtype)["S"]).model()
    return build_like(target, model).run({"x": x})["y"]


def cast(x, dtype, target=None):
    return run(f"Cast<to={onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}>(x)", x, target)


@WITH_AND_WITHOUT_FMA_AND_F16C
@pytest.mark.parametrize("name", TRUE_VALUES)
def test_functions_are_within_their_stated_error(name, target):
    every_magnitude = np.arange(0, 2**32, 16411, dtype=np.uint32).view(np.float32)
    x = np.concatenate([every_magnitude, np.linspace(-12, 12, 200_001, dtype=np.float32)])
    with np.errstate(all="ignore"):
        expected = TRUE_VALUES[name](x.astype(np.float64))
        expected[np.isinf(expected.astype(np.float32))] *= np.inf
    actual = run(f"{name}(x)", x, target)
    np.testing.assert_allclose(actual, expected, rtol=5e-7, atol=np.finfo(np.float32).tiny)


@pytest.mark.parametrize("name", TRUE_VALUES)
def test_functions_have_exact_limits(name):
    x = np.array([-np.inf, -3e38, -200, -0.0, 0, np.inf, np.nan], np.float32)
    with np.errstate(all="ignore"):
        expected = TRUE_VALUES[name](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_equal(run(f"{name}(x)", x), expected)


@WITH_AND_WITHOUT_FMA_AND_F16C
def test_every_half_widens_exactly(target):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(cast(halves, np.float32, target), halves.astype(np.float32))


@WITH_AND_WITHOUT_FMA_AND_F16C
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_narrowing_to_half_rounds_once_to_even(dtype, target):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(dtype)
    ties = (halves + np.append(halves[1:], dtype(2**16))) / 2
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    x = np.concatenate([x, -x, np.array([1e30, np.inf, np.nan], dtype)])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(cast(x, np.float16, target), x.astype(np.float16))


@pytest.mark.parametrize("source", SUPPORTED, ids=str)
def test_casts_match_numpy(source):
    if source.kind == "f":
        x = np.array([0, 0.4, 0.6, 1, 2.5, 99.9, 127], source)
    else:
        x = np.random.default_rng(0).integers(0, 256, 19 * source.itemsize, np.uint8)
        x = x > 99 if source.kind == "b" else x.view(source)
    codes = map(onnx.helper.np_dtype_to_tensor_dtype, SUPPORTED)
    text = ";".join(f"y{n} = Cast<to={code}>(x)" for n, code in enumerate(codes))
    engine = build_like(None, Case(text, x=Tensor(source)[len(x)]).model())
    for dtype, actual in zip(SUPPORTED, engine.run({"x": x}).values(), strict=True):
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(actual, x.astype(dtype), strict=True)


def test_nan_passes_through_maxima():
    case = Case("y = Max(a, b); y1 = Relu(a); y2 = ReduceMin(b)", a=f32["S"], b=f32["S"])
    a, b = np.ones((2, 45), np.float32)
    a[3] = b[44] = np.nan
    larger, rectified, least = build_like(None, case.model()).run({"a": a, "b": b}).values()
    np.testing.assert_array_equal(larger, np.maximum(a, b))
    np.testing.assert_array_equal(rectified, a)
    assert np.isnan(least)


def test_a_long_sum_keeps_its_small_terms():
    x = np.full(2**24, 0.1, np.float32)
    np.testing.assert_allclose(run("ReduceSum(x)", x), x.sum(dtype=np.float64), rtol=2e-5)


def test_products_leave_the_callers_subnormals_alone():
    case = Case("MatMul(x, w)", x=f32[4, 8], w=f32[8, 8].weight)
    build_like(None, case.model()).run(case.feeds())
    assert float(np.float32(2e-38) / np.float32(4)) > 0


def test_only_live_lanes_are_checked():
    engine = build_like(None, Case("Div(a, b)", a=i64["S"], b=i64["S"]).model())
    a = np.array([2**62 + 1, -7, 9])
    np.testing.assert_array_equal(
        engine.run({"a": a, "b": np.array([1, 2, -1])})["y"], [a[0], -3, -9]
    )
    with pytest.raises(tempra.Error, match="division by zero"):
        engine.run({"a": a, "b": np.array([1, 2, 0])})


@WITH_AND_WITHOUT_FMA_AND_F16C
def test_the_nan_of_a_maximum_is_a_nan_to_what_follows(target):
    """It has all its bits set, so rounding it up would wrap around to zero."""
    narrow = "; ".join(f"c{n} = Cast<to={n}>(m); y{n} = Cast<to=1>(c{n})" for n in (10, 16, 17, 19))
    case = Case(
        f"m = Max(a, b); {narrow}; t, y = TopK(m, k)", a=f32[40], b=f32[40], k=[1], opset=21
    )
    feeds = case.feeds(0)
    feeds["b"][17] = np.nan
    results = build_like(target, case.model()).run(feeds)
    assert results.pop("y").tolist() == [17]
    for values in results.values():
        assert np.flatnonzero(np.isnan(values)).tolist() == [17]
