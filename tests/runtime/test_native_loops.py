"""Loops on the CPU, whose later rounds run in native code, against ONNX Runtime."""

from unittest import mock

import numpy as np
import pytest

import tempra
from support.cases import assert_close, f32, i64, onnx_runtime
from support.flow import Flow
from tempra.runtime.scripts.native_loops import NativeLoop

X = {"x": f32["N", 5], "n": i64}
COUNTED = Flow(
    """y, y1, y2, y3 = Loop(n, , x, x) <body = b (int64 i, bool k, float[?,5] s, float[?,5] same)
        => (bool k, float[?,5] t, float[?,5] same, float[?,5] t, int64 j) {
            u = Sin(s) t = Add(u, same) j = Mul(i, i) }>""",
    "y, y1, y2, y3",
    **X,
)
WHILE = Flow(
    """y, y1, y2 = Loop(, yes, zero, x) <body = b (int64 i, bool k, int64 m, float[?,5] s)
        => (bool again, int64 m2, float[?,5] t, float[?,5] u) {
            m2 = Add(m, one) again = Less(m2, n) u = Cos(s) t = Add(u, x) }>""",
    "y, y1, y2",
    **X,
    yes=True,
    zero=0,
    one=1,
)
SWAPPING = Flow(
    """y, y1 = Loop(n, , x, x) <body = b (int64 i, bool k, float[?,5] a, float[?,5] c)
        => (bool k, float[?,5] c, float[?,5] t) { u = Add(a, c) t = Sin(u) }>""",
    "y, y1",
    **X,
)
INDEXED = Flow(
    """y = Loop(n, ) <body = b (int64 i, bool k) => (bool k, float[5] t) { t = Gather(x, i) }>""",
    x=f32[50, 5],
    n=i64,
)


@pytest.mark.parametrize(
    ("case", "is_native"),
    [(COUNTED, True), (WHILE, True), (SWAPPING, False)],
    ids=["counted", "while", "a state moves to another"],
)
def test_every_number_of_rounds_matches(case, is_native):
    model = case.model()
    engine = tempra.build(model, device="cpu")
    with mock.patch.object(
        NativeLoop, "finish", autospec=True, side_effect=NativeLoop.finish
    ) as spy:
        for run, rounds in enumerate([1, 8, 9, 10, 39, 40, 41, 42, 333]):
            feeds = case.feeds(run % 3) | {"n": np.array(rounds)}
            assert_close(engine.run(feeds), onnx_runtime(model, feeds))
    assert spy.called == is_native


def test_a_failed_check_ends_the_loop_and_the_engine_lives():
    engine, feeds = tempra.build(INDEXED.model(), device="cpu"), INDEXED.feeds()
    with pytest.raises(tempra.Error, match=r"index 50 .*out of range"):
        engine.run(feeds | {"n": np.array(2**40)})
    np.testing.assert_array_equal(engine.run(feeds | {"n": np.array(50)})["y"], feeds["x"])
