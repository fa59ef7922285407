"""`Scorer`, called as Ray Data calls it."""

import numpy as np
import pytest

import tempra
from support.commands import model_of
from tempra.serve import Scorer


def test_scoring_gives_each_row_what_it_would_get_alone(tmp_path):
    graph = "g (float[batch, n] x) => (float[batch, n] y) { m = ReduceMax(x)  y = Div(x, m) }"
    tempra.build(model_of(graph), device="cpu").save(tmp_path / "scaled.engine")
    score = Scorer(tmp_path / "scaled.engine")

    assert score({"x": np.float32([[1, 2], [2, 8]])})["y"].tolist() == [[0.5, 1], [0.25, 1]]
    ragged = np.array([np.float32([3]), np.float32([1, 4])], object)
    assert [row.tolist() for row in score({"x": ragged})["y"]] == [[1], [0.25, 1]]
    with pytest.raises(tempra.Error, match="no column 'x'"):
        score({"z": ragged})
    with pytest.raises(tempra.Error, match="cannot be kept"):
        Scorer(tmp_path / "scaled.engine", keep=["y"])


def test_a_size_that_is_1_by_chance_keeps_its_axis():
    graph = "g (float[1, 3] x) => (int64[k, 2] y) { at = NonZero(x)  y = Transpose(at) }"
    score = Scorer(tempra.build(model_of(graph), device="cpu").to_bytes())
    rows = score({"x": np.float32([[1, 1, 0], [0, 1, 0], [0, 0, 0]])})["y"]
    assert [row.tolist() for row in rows] == [[[0, 0], [0, 1]], [[0, 1]], []]
