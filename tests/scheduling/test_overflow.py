"""On a GPU, a finite value that does not fit float16 is an error, and all else is left alone."""

import numpy as np
import pytest

import tempra
from support.cases import Case, build, f32
from support.marks import on_gpus

pytestmark = on_gpus
ONES = np.ones((32, 32), np.float32)
PRODUCTS = Case("h = MatMul(x, w); y = MatMul(h, v)", x=f32[20, 32], w=ONES, v=ONES / 1024)
IMAGE = Case("y = Conv<strides=[2,2]>(x, w)", x=f32[1, 3, 9, 9], w=f32[8, 3, 3, 3].weight)


def filled(case, value, everywhere=False):
    x = case.feeds()["x"]
    x[(..., -1, slice(None)) if everywhere else (-1,) * x.ndim] = value
    return {"x": x}


@pytest.mark.parametrize("sign", [1, -1])
def test_a_result_that_overflows_names_its_node_and_the_cure_works(sign, backend):
    engine = build(PRODUCTS.model(), backend, precision="fp16")
    feeds = filled(PRODUCTS, sign * 4096, everywhere=True)
    with pytest.raises(tempra.Error, match=r"node0.*range of float16.*precision_overrides"):
        engine.run(feeds)
    assert np.isfinite(engine.run(filled(PRODUCTS, 2040, everywhere=True))["y"]).all()
    cure = {"node0": "fp32", "node1": "fp32"}
    engine = build(PRODUCTS.model(), backend, precision="fp16", precision_overrides=cure)
    assert engine.run(feeds)["y"][-1, 0] == sign * 4096


@pytest.mark.parametrize("case", [PRODUCTS, IMAGE], ids=["in a prologue", "in a copy"])
def test_an_input_that_overflows_is_reported_but_an_infinite_one_is_not(case, backend):
    engine = build(case.model(), backend, precision="fp16")
    with pytest.raises(tempra.Error, match=r"node0.*range of float16"):
        engine.run(filled(case, 1e5))
    for value in (np.inf, np.nan):
        assert not np.isfinite(engine.run(filled(case, value))["y"]).all()
