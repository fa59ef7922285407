"""An infinity, a NaN or a no-data value reaches only the outputs whose windows hold it."""

import numpy as np
import pytest

from support.cases import Case, build, f32
from tempra.backends.cpu.kernels.minimal_filters import FOR_FLOATS


def spread(case, backend, values, **options):
    """For each value put in one pixel, the engine's outputs and those of a plain convolution."""
    model = case.model(symbolic=False)
    engine, graph = build(model, backend, **options), case.optimized_graph()
    for value in values:
        feeds = case.feeds()
        feeds["x"][0, 1, 5, 7] = value
        with np.errstate(all="ignore"):
            (expected,) = graph.evaluate([*graph.outputs.values()], feeds, lambda dim: dim)
        yield engine.run(feeds)["y"], expected


@pytest.mark.parametrize("method", FOR_FLOATS, ids=lambda method: f"patches of {method.size}")
@pytest.mark.parametrize(("side", "channels", "step"), [(11, 64, 2), (50, 20, 1)])
def test_winograd_keeps_an_outlier_to_its_windows(side, channels, step, method, monkeypatch):
    monkeypatch.setattr("tempra.backends.cpu.templates.quickest_filter", lambda *_: method)
    weights = f32[channels, channels, 3, 3].weight
    text = f"Conv<pads=[1,1,1,1], dilations=[{step},{step}]>(x, w)"
    case = Case(text, x=f32[1, channels, side, side], w=weights)
    assert "winograd" in {step.kind for step in build(case.model(), "cpu")._program.code.steps}
    for actual, expected in spread(case, "cpu", [np.nan, np.inf, -3.4e38, 1e20, -99999]):
        np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("size", [3, 7])
def test_a_strided_first_convolution_keeps_a_nan_to_its_windows(size, backend):
    case = Case("Conv<strides=[2,2]>(x, w)", x=f32[1, 3, 13, 17], w=f32[8, 3, size, size].weight)
    for actual, expected in spread(case, backend, [np.nan, np.inf], precision="fp16"):
        np.testing.assert_allclose(actual, expected, atol=2e-2)
