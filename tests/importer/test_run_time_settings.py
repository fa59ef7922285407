"""Operators whose shapes, axes and scales are inputs. One engine serves each set of values."""

import numpy as np
import pytest

import tempra
from support.cases import Case, assert_close, boolean, build, f32, i32, i64, onnx_runtime

X, PLANES, ONE, TWO = f32["N", 4, 6], f32[1, 2, "H", "W"], i64[1], i64[2]
MOST, LEAST = 2**63 - 1, -(2**63)
REGIONS = [[0, 1, 2, 7, 5], [1, -3, 4.5, 2.5, 11], [1, 4, 4, 4, 4], [0, 30, 30, 32, 32]]

# A model, and the values of some inputs in each of three runs. Other inputs are random.
CASES = {
    "reshape": (
        Case("Reshape(x, to)", x=X, to=i64[3]),
        {"to": [[0, -1, 3], [2, 2, 6], [-1, 0, 0]]},
    ),
    "expand, tile and fill": (
        Case("y0 = Expand(z, n); y1 = Tile(z, n); y2 = ConstantOfShape(n)", z=f32[1, 3], n=TWO),
        {"n": [[2, 3], [4, 1], [0, 3]]},
    ),
    "squeeze and unsqueeze": (
        Case("y0 = Unsqueeze(x, axes); y1 = Squeeze(y0, axes)", x=f32["N", 3], axes=TWO),
        {"axes": [[0, 3], [-2, 1], [1, 0]]},
    ),
    "slice": (
        Case("Slice(x, start, end, axis, step)", x=X, start=ONE, end=ONE, axis=ONE, step=ONE),
        {
            "start": [[1], [MOST], [-2]],
            "end": [[MOST], [LEAST], [1]],
            "axis": [[1], [-1], [2]],
            "step": [[2], [-2], [1]],
        },
    ),
    "slice along a known axis": (
        Case("Slice(x, start, end, axis)", x=X, start=i32[1], end=i32[1], axis=np.int32([2])),
        {"start": [[1], [-(2**31)], [9]], "end": [[-1], [2**31 - 1], [3]]},
    ),
    "split": (
        Case("y0, y1 = Split<axis=2>(x, parts)", x=X, parts=TWO),
        {"parts": [[2, 4], [6, 0], [1, 5]]},
    ),
    "pad": (
        Case('y0 = Pad(x, n, , axis); y1 = Pad<mode="edge">(x, n, , axis)', x=X, n=TWO, axis=ONE),
        {"n": [[1, 2], [-1, 3], [2, -2]], "axis": [[0], [-1], [1]]},
    ),
    "ranges": (
        Case(
            "y0 = Range(a, b, c); y1 = Range(d, e, f)",
            **dict.fromkeys("abc", i64[()]),
            **dict.fromkeys("def", f32[()]),
        ),
        {
            "a": [1, 9, 4],
            "b": [8, -3, 2],
            "c": [3, -4, 1],
            "d": [0.5, 2, 1],
            "e": [3, -1, 0],
            "f": [0.75, -0.5, 1],
        },
    ),
    "one hot": (
        Case("OneHot(at, depth, values)", at=i64["S"].between(-3, 5), depth=f32[1], values=f32[2]),
        {"depth": [[5], [3], [9]]},
    ),
    "reductions": (
        Case("y0 = ReduceMean(x, axes); y1 = ReduceMax<keepdims=0>(x, axes)", x=X, axes=TWO),
        {"axes": [[0, 2], [-1, 1], [1, 0]]},
    ),
    "resize by scales": (
        Case('y0 = Resize(x, , by); y1 = Resize<mode="linear">(x, , by)', x=PLANES, by=f32[4]),
        {"by": [[1, 1, 2, 2], [1, 1, 0.5, 1.75], [1, 1, 1, 1]]},
    ),
    "resize to sizes": (
        Case('Resize<mode="linear", antialias=1, axes=[2,3]>(x, , , to)', x=PLANES, to=TWO),
        {"to": [[4, 3], [9, 2], [1, 5]]},
    ),
    "fourier transform": (
        Case("DFT(x, length, axis)", x=f32["N", 4, 6, 2], length=i64[()], axis=i64[()]),
        {"length": [4, 9, 2], "axis": [1, -2, 0]},
    ),
    "regions decide their samples": (
        Case(
            "y0 = MaxRoiPool<pooled_shape=[2,3]>(x, rois)\n"
            "image, boxes = Split<axis=1>(rois, parts); flat = Squeeze(image, one)\n"
            "at = Cast<to=7>(flat); y1 = RoiAlign<output_height=2>(x, boxes, at)",
            x=f32[2, 2, "H", "W"],
            rois=f32["T", 5],
            parts=[1, 4],
            one=[1],
        ),
        {"rois": [REGIONS, REGIONS[2:3], REGIONS[:2]]},
    ),
    "dropout": (
        Case("Dropout(x, ratio, training)", x=X, ratio=f32[()], training=boolean[()]),
        {"ratio": [0.5, 0, 0], "training": [False, True, False]},
    ),
}

# A case above, the values that replace those of its first run, and what the error says.
WRONG = [
    ("reshape", {"to": [5, -1, 1]}, "cannot reshape"),
    ("reshape", {"to": [-1, -1, 2]}, "-1 twice"),
    ("reshape", {"to": [-2, -4, 6]}, "negative"),
    ("reshape", {"to": [2**32, 2**32, 48]}, "cannot reshape"),
    ("expand, tile and fill", {"n": [-1, 3]}, "below 0"),
    ("expand, tile and fill", {"n": [2, 2]}, "cannot broadcast"),
    ("squeeze and unsqueeze", {"axes": [1, -3]}, "repeated"),
    ("squeeze and unsqueeze", {"axes": [0, 4]}, "out of range"),
    ("slice", {"step": [0]}, "is 0"),
    ("slice", {"axis": [LEAST]}, "out of range"),
    ("split", {"parts": [3, 4]}, "cannot split"),
    ("split", {"parts": [7, -1]}, "below 0"),
    ("pad", {"n": [-2, -1]}, "cannot crop"),
    ("ranges", {"c": 0}, "must not be 0"),
    ("ranges", {"f": 0}, "must not be 0"),
    ("reductions", {"axes": [3, 0]}, "out of range"),
    ("resize by scales", {"by": [1, 1, -2, 2]}, "must be positive"),
    ("resize by scales", {"by": [1, 1, np.nan, 2]}, "must be positive"),
    ("fourier transform", {"axis": -1}, "not one axis"),
    ("fourier transform", {"length": 0}, "cannot have length"),
    ("regions decide their samples", {"rois": [[2, 0, 0, 1, 1]]}, "index 2"),
    ("regions decide their samples", {"rois": [[-1, 0, 0, 1, 1]]}, "image -1"),
    ("regions decide their samples", {"rois": [[0, 0, 0, 1e9, 1]]}, "pixels long"),
    ("regions decide their samples", {"rois": [[0, 0, 0, np.nan, 1]]}, "not finite"),
    ("dropout", {"training": True}, "training mode"),
]


def feeds_for(name, run, changes=()):
    case, values = CASES[name]
    chosen = {key: runs[run] for key, runs in values.items()} | dict(changes)
    return case.feeds(run) | {key: np.array(x, case.inputs[key].dtype) for key, x in chosen.items()}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name, backend):
    model = CASES[name][0].model()
    engine = build(model, backend)
    for feeds in (feeds_for(name, run) for run in range(3)):
        assert_close(engine.run(feeds), onnx_runtime(model, feeds))


@pytest.mark.parametrize("name", dict.fromkeys(name for name, *_ in WRONG))
def test_wrong_values_name_the_node_and_leave_the_engine_working(name):
    model = CASES[name][0].model()
    engine, feeds = build(model, "cpu"), feeds_for(name, 0)
    for changes, message in (wrong[1:] for wrong in WRONG if wrong[0] == name):
        with pytest.raises(tempra.Error, match=f"'node.*{message}"):
            engine.run(feeds_for(name, 0, changes))
    assert_close(engine.run(feeds), onnx_runtime(model, feeds))
