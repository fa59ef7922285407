"""A calibrated engine takes other weights only with new data, or with the caller's word."""

import numpy as np
import pytest

import tempra
from support.cases import Case, build, f32

RANDOM = np.random.default_rng(0)
GAINS = np.where(np.arange(64) == 7, 30, 1)  # This makes the first layer smoothed.
X = (RANDOM.normal(size=(200, 64)) * GAINS).astype(np.float32)
U, V = (RANDOM.normal(size=(2, 64, 64)) / 8).astype(np.float32)
MODEL = Case("h = MatMul(x, u); r = Relu(h); y = MatMul(r, v)", x=f32["S", 64], u=U, v=V).model()
DATA = [{"x": X}]


@pytest.fixture(scope="module")
def saved():
    return tempra.build(MODEL, device="cpu", precision="int8", calibration=DATA).to_bytes()


def error_of(runner, u):
    exact = np.maximum(X @ u, 0) @ V
    return np.linalg.norm(runner.run(DATA[0])["y"] - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("strip", [False, True])
def test_only_the_same_weights_need_no_word(saved, strip):
    engine = tempra.load(tempra.load(saved).to_bytes(strip=strip))
    with pytest.raises(tempra.Error, match=r"(?s)weights 'u'\n.*calibration.*keep_ranges"):
        engine.refit({"u": 4 * U, "v": V})
    engine.refit(MODEL)
    assert engine.to_bytes() == saved
    engine.refit({"u": 0.9 * U}, keep_ranges=True)
    assert error_of(engine, 0.9 * U) < 0.05


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_new_data_gives_new_ranges_to_contexts_and_every_target(device):
    engine = build(MODEL, device, precision="int8", calibration=DATA)
    engine.add_target("sse4")
    context, targets = engine.context(), engine.targets
    assert error_of(context, U) < 0.05
    engine.refit({"u": 4 * U}, calibration=DATA)
    assert engine.targets == targets
    for runner in (engine, context, tempra.load(engine.to_bytes(), device="cpu")):
        assert error_of(runner, 4 * U) < 0.05
    engine.refit({"v": V}, calibration=DATA)  # The smoothed weight comes from its stored form.
    assert error_of(engine, 4 * U) < 0.05


def test_calibration_that_cannot_serve_is_refused(saved):
    plain, engine = tempra.build(MODEL, device="cpu"), tempra.load(saved)
    stripped = tempra.load(engine.to_bytes(strip=True))
    for refitted, options, message in [
        (plain, {}, "no calibrated layers"),
        (stripped, {}, "'v' is still missing"),
        (engine, {"keep_ranges": True}, "cannot go with"),
        (engine, {"calibration": [{"x": 0 * X}]}, "only zeros"),
    ]:
        with pytest.raises(tempra.Error, match=message):
            refitted.refit({"u": U}, **{"calibration": DATA} | options)
    assert engine.to_bytes() == saved
