"""Sizes and loops as exporters write them: vectors of free length, and states that gain a rank."""

import numpy as np
import onnx.parser
import pytest

import tempra
from support.cases import assert_close, build, f32, onnx_runtime

CONSTANTS = """<bool go = {1}, float nought = {0}, int64[1] zero = {0}, int64[1] one = {1},
                int64[1] three = {3}>"""


def loop(signature, inputs, body):
    return f"""Loop({inputs}) <body = b {signature} {{ more = Identity(running) {body} }}>"""


# The signature, the nodes, and the feeds of each run, in which a tuple is a shape.
CASES = {
    "a counter that is a vector": (
        "(float[T,4] x, int64[1] n) => (y)",
        "y = " + loop(
            "(int64[1] i, bool running) => (bool more, row)", "n, go", "row = Gather(x, i)"
        ),
        [{"x": (5, 4), "n": [5]}, {"x": (3, 4), "n": [2]}],
    ),
    "a sum that starts as a scalar": (
        "(float[T,4] x, int64 n) => (y, rows)",
        "total, rows = " + loop(
            "(int64 i, bool running, float[] old) => (bool more, float[] new, float[4] kept)",
            "n, go, nought",
            "row = Gather(x, i) new = Add(old, row) kept = Neg(new)",
        ) + " y = Neg(total)",
        [{"x": (3, 4), "n": n} for n in (3, 1, 0)],
    ),
    "repeat_interleave": (
        "(float[T,3] x, int64[T] counts) => (y)",
        """size = Shape(counts)
        ones = ConstantOfShape<value = int64[1] {1}>(size)
        times = SplitToSequence(counts, ones)
        rows = SplitToSequence(x, ones)
        none = SequenceEmpty<dtype=1>()
        parts = """ + loop(
            "(int64 i, bool running, seq(float[?,3]) old) => (bool more, seq(float[?,3]) new)",
            "size, go, none",
            """count = SequenceAt(times, i) row = SequenceAt(rows, i)
            shape = Concat<axis=0>(count, three) part = Expand(row, shape)
            new = SequenceInsert(old, part)""",
        ) + " y = ConcatFromSequence<axis=0>(parts)",
        [{"x": (3, 3), "counts": [2, 1, 4]}, {"x": (1, 3), "counts": [3]}],
    ),
    "a size in a piece of a sequence": (
        "(float[1,3] x, int64[T] counts, int64[K] cuts) => (y)",
        """pieces = SplitToSequence(counts, cuts) first = Squeeze(zero)
        count = SequenceAt(pieces, first) shape = Concat<axis=0>(count, three)
        y = Expand(x, shape)""",
        [{"x": (1, 3), "counts": [4, 1, 2], "cuts": [1, 2]}],
    ),
    "a bound that is a sliced element": (
        "(float[N,2] x, int64[B] which) => (y)",
        "n = Size(which) y = " + loop(
            "(int64 i, bool running) => (bool more, row)",
            "n, go",
            """here = Unsqueeze(i, zero) next = Add(here, one) start = Slice(which, here, next)
            end = Add(start, one) row = Slice(x, start, end, zero)""",
        ),
        [{"x": (3, 2), "which": [2, 0, 2]}, {"x": (1, 2), "which": [0]}],
    ),
    "a row that is squeezed without axes": (
        "(float[T,1,W] x, int64 n) => (y)",
        "y = " + loop(
            "(int64 i, bool running) => (bool more, row)",
            "n, go",
            "picked = Gather(x, i) row = Squeeze(picked)",
        ),
        [{"x": (3, 1, 4), "n": 2}],
    ),
    "a constant expanded to a free size": (
        "(float[N,S] x) => (y)",
        "c = Constant<value = int64[3] {4, 5, 6}>() s = Shape<start=1>(x) y = Expand(c, s)",
        [{"x": (2, 3)}, {"x": (2, 1)}],
    ),
    "corners of free length": (
        "(float[H,W] x, int64[?] low, int64[?] high) => (y)",
        "y = Slice(x, low, high)",
        [{"x": (6, 7), "low": [1, 0], "high": [4, 3]}, {"x": (6, 7), "low": [2], "high": [3]}],
    ),
    "pads of free length": (
        "(float[H,3] x, int64[?] pads) => (y)",
        "y = Pad(x, pads)",
        [{"x": (2, 3), "pads": [1, 0, 2, 1]}],
    ),
    "a shape of free length with a declared rank": (
        "(float[6] x, int64[?] shape) => (float[?,?] y)",
        "y = Reshape(x, shape)",
        [{"x": (6,), "shape": [2, 3]}, {"x": (6,), "shape": [-1, 1]}],
    ),
    "an expansion that may add axes": (
        "(float[H,1] x, int64[?] shape) => (y)",
        "y = Expand(x, shape)",
        [{"x": (4, 1), "shape": [2, 1, 3]}, {"x": (4, 1), "shape": [3]}],
    ),
}  # fmt: skip


def model_of(signature, nodes):
    header = '<ir_version: 10, opset_import: ["": 21]>'
    return onnx.parser.parse_model(f"{header} g {signature} {CONSTANTS} {{ {nodes} }}")


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name, backend):
    *text, runs = CASES[name]
    engine, rng = build(model := model_of(*text), backend), np.random.default_rng(0)
    for run in runs:
        feeds = {
            k: f32[x].draw(rng, {}) if isinstance(x, tuple) else np.array(x) for k, x in run.items()
        }
        assert_close(engine.run(feeds), onnx_runtime(model, feeds))


def test_a_length_that_cannot_work_is_an_error_of_that_run():
    engine = build(model_of(*CASES["pads of free length"][:2]), "cpu")
    with pytest.raises(tempra.Error, match=r"Pad.*shape \[3\].*must be one of \[4\]"):
        engine.run({"x": np.zeros((2, 3), np.float32), "pads": [1, 1, 1]})


def test_a_state_whose_rank_keeps_changing_is_refused():
    signature = "(int64 i, bool running, float[] old) => (bool more, float[] new)"
    nodes = "y = " + loop(signature, "n, go, nought", "new = Unsqueeze(old, zero)")
    with pytest.raises(tempra.Error, match="still changes its rank"):
        build(model_of("(int64 n) => (y)", nodes), "cpu")
