"""What a server needs: chosen outputs, a run's memory beforehand, a limit, and giving it back."""

import numpy as np
import pytest
from runtime_models import LAYERS, resident_bytes

import tempra
from support.cases import Case, f32, i64

OUTER = Case("p = Mul(a, b); s = Softmax(p); MatMul(s, a)", a=f32["S", 1], b=f32[1, "S"])


@pytest.fixture(scope="module")
def outer(device):
    return tempra.build(OUTER.model(), device=device, optimization_level=0)


def vectors(size):
    return {"a": np.ones((size, 1), "f4"), "b": np.ones((1, size), "f4")}


def test_only_the_named_outputs_are_given(engine):
    feeds = LAYERS.feeds()
    everything = engine.run(feeds)
    for run in (engine.run, engine.context().run):
        np.testing.assert_equal(run(feeds, output_names=["y1"]), {"y1": everything["y1"]})
        for wrong, message in [(["y2"], "no output 'y2'"), ("y1", "list of names")]:
            with pytest.raises(tempra.Error, match=message):
                run(feeds, output_names=wrong)


def test_a_runs_memory_is_known_beforehand_and_can_be_limited(outer):
    size = outer.memory_for({"a": (300, 1), "b": (1, 300)})
    assert 4 * 300**2 <= size < 2**21
    for _ in range(2):  # The second time, the shape has a plan.
        with pytest.raises(tempra.Error, match=f"limit of {size - 1:,} bytes"):
            outer.run(vectors(300), max_bytes=size - 1)
        np.testing.assert_allclose(outer.run(vectors(300), max_bytes=size)["y"], 1, rtol=1e-5)
    with pytest.raises(tempra.Error, match="more than the limit"):
        outer.run(vectors(40_000), max_bytes=2**30)


def test_a_limit_holds_for_sizes_that_come_from_data(device):
    text = "n = ReduceSum<keepdims=0>(x); y0 = Range(zero, n, one); y1 = Neg(x)"
    model = Case(text, x=i64["S"], zero=0, one=1).model()
    engine = tempra.build(model, device=device, optimization_level=0)
    assert engine.memory_for({"x": [1]}) is None
    with pytest.raises(tempra.Error, match="more than the limit"):
        engine.run({"x": [10**9]}, max_bytes=2**20)
    results = engine.run({"x": [3]}, max_bytes=2**20, output_names=["y0"])
    np.testing.assert_equal(results, {"y0": [0, 1, 2]})


def test_trimming_gives_back_what_a_large_run_took(outer):
    def used():
        if outer.device == "cpu":
            return resident_bytes()
        return -tempra.runtime.devices.FIRST_GPU.driver.free_bytes()

    outer.run(vectors(4000))
    outer.run(vectors(4))
    peak, large = used(), 4 * 4000**2
    outer.trim(10 * large)
    outer.run(vectors(4000))
    outer.trim(spare_busy=True)
    assert used() > peak - large / 2 or outer.device != "cpu"  # Others may share the GPU.
    outer.run(vectors(4))
    outer.trim(spare_busy=True)
    assert used() < peak - large / 2 or outer.device != "cpu"
    np.testing.assert_allclose(outer.run(vectors(4))["y"], 1, rtol=1e-5)
