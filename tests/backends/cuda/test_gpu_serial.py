"""Sorts, scans, scatters and suppression that take several passes, against ONNX Runtime."""

import numpy as np
import pytest

from support.cases import Case, assert_close, boolean, build, f32, f64, i32, i64, onnx_runtime
from support.marks import on_gpus

pytestmark = on_gpus
ROWS = [{"S": 150}, {"S": 21}]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, backend):
    """The interpreter is slow, so there a few elements must take as many passes as many do."""
    if backend == "interpreted":
        monkeypatch.setattr("tempra.backends.cuda.kernels.sorting.RANKED_RUN", 32)
        monkeypatch.setattr("tempra.backends.cuda.kernels.sorting.BITONIC_RUN", 16)
        monkeypatch.setattr("tempra.backends.cuda.kernels.sort_passes.BITONIC_RUN", 16)
        monkeypatch.setattr("tempra.backends.cuda.kernels.sort_passes.PROBES", 4)
        monkeypatch.setattr("tempra.backends.cuda.kernels.sorting.SELECTION_RUN", 32)
        monkeypatch.setattr("tempra.backends.cuda.kernels.sorting.MOST_SELECTED", 8)
        monkeypatch.setattr("tempra.backends.cuda.kernels.sorting.FAN_IN", 4)
        monkeypatch.setattr("tempra.backends.cuda.kernels.scatter.SPAN_ELEMENTS", 32)
        monkeypatch.setattr("tempra.lowering.serial.SCAN_CHUNK", 32)


def sizes(backend):
    return ROWS if backend == "interpreted" else [{"S": 70_001}, {"S": 300}, {"S": 21}]


@pytest.mark.parametrize(
    ("keys", "largest"),
    [(f32, 1), (i32.between(-9, 9), 0), (i64.between(-(2**34), 2**34), 1), (f64, 0)],
    ids=["float32", "int32 with ties", "int64", "float64"],
)
@pytest.mark.parametrize(("rows", "k"), [(1, 20), (5, 7)])
def test_top_k(keys, largest, rows, k, backend):
    text = f"y0, y1 = TopK<largest={largest}>(x, k)"
    Case(text, x=keys[rows, "S"], k=[k], sizes=sizes(backend)).check(backend)


@pytest.mark.parametrize("share", [1, 3])
def test_a_sort_of_many_keys_is_bitonic(share, backend, monkeypatch):
    monkeypatch.setattr("tempra.backends.cuda.kernels.sorting.MANY_KEYS", 0)
    length = 75 if backend == "interpreted" else 70_001
    keys = i32.between(-50, 50)[2, length]
    Case("y0, y1 = TopK(x, k)", x=keys, k=[length // share]).check(backend)


def test_a_whole_sort_puts_nan_last_and_zeros_together(backend):
    case = Case("y0, y1 = TopK<largest=0>(x, k)", x=f32[2, 70], k=[70])
    x = case.feeds()["x"]
    x[:, ::9] = [np.nan, 0.0, -0.0, np.inf, -np.inf, -np.nan, 0.0, -1e-45]
    order = build(case.model(), backend).run({"x": x})["y1"]
    np.testing.assert_array_equal(order, x.argsort(1, "stable"))


def test_a_long_scan(backend):
    Case("CumSum(x, axis)", x=i64[2, "S"], axis=1, sizes=sizes(backend)).check(backend)


@pytest.mark.parametrize(
    ("function", "kind", "targets"),
    [
        ("add", i64, 2),
        ("add", i64, 40),
        ("max", f32, 40),
        ("min", i32, 9),
        ("mul", i64, 40),
        ("add", boolean, 40),
    ],
)
def test_a_scatter_that_combines_at_busy_targets(function, kind, targets, backend):
    Case(
        f'ScatterND<reduction="{function}">(x, at, new)',
        x=kind[40, 3],
        at=i64["S", 1].between(0, targets),
        new=kind["S", 3],
        sizes=sizes(backend),
    ).check(backend)


@pytest.mark.parametrize("most", [7, 1000])
def test_suppression_across_tiles(most, backend):
    count = 150 if backend == "interpreted" else 3000
    case = Case(
        "NonMaxSuppression(boxes, scores, most, overlap)",
        boxes=f32[1, count, 4].between(0, 10),
        scores=f32[1, 2, count],
        most=[most],
        overlap=[0.4],
    )
    model, feeds = case.model(), case.feeds()
    assert_close(build(model, backend).run(feeds), onnx_runtime(model, feeds))
