"""Attention for a few queries, whose keys are split into spans."""

import numpy as np
from cpu_harness import check

import tempra
from support.cases import Case, assert_close, boolean, f32, i64, onnx_runtime

SIZES = [{"S": 1, "T": 301}, {"S": 4, "T": 4200}, {"S": 5, "T": 3}]
SHARED_HEADS = Case(
    "Attention(q, k, v, mask)",
    opset=23,
    q=f32[2, 6, "S", 20],
    k=f32[2, 2, "T", 20],
    v=f32[2, 2, "T", 72],
    mask=boolean["S", "T"],
    sizes=SIZES,
)


def tactics(engine):
    return [step.launches[0].tactic for step in engine._program.code.steps]


def test_shared_heads_with_hidden_spans_and_rows_and_nan():
    engine, feeds = check(SHARED_HEADS, "avx2", threads=2), SHARED_HEADS.feeds(1)
    assert "spans of keys" in tactics(engine)
    feeds["mask"][0, :4000], feeds["mask"][1] = False, False
    feeds["q"][0, 0, 2, 0] = np.nan
    got, expected = engine.run(feeds), onnx_runtime(SHARED_HEADS.model(), feeds)
    assert np.isnan(got["y"][0, 0, 2]).all()
    expected["y"][0, 0, 2], expected["y"][:, :, 1] = np.nan, 0
    assert_close(got, expected)


def test_only_the_keys_in_a_masks_range_are_read():
    case = Case(
        "a = Less(places, stop); b = Greater(places, start); mask = And(a, b)\n"
        "y = Attention(q, k, v, mask)",
        opset=23,
        q=f32[1, 4, "S", 8],
        k=f32[1, 2, 600, 8],
        v=f32[1, 2, 600, 8],
        start=i64["S", 1].between(100, 200),
        stop=i64["S", 1].between(300, 500),
        places=np.arange(600),
        sizes=[{"S": 2}],
    )
    engine, feeds = tempra.build(case.model(), device="cpu"), case.feeds()
    expected = onnx_runtime(case.model(), feeds)
    feeds["v"][:, :, :100] = feeds["v"][:, :, 500:] = np.nan
    assert_close(engine.run(feeds), expected)
