"""Refitting, stripped engines and weight streaming."""

import numpy as np
import pytest

from compat.tensorrt.client import (
    Calibrator,
    Client,
    W,
    X,
    assert_dense,
    dense,
    infer,
    noise,
    on_device,
)
from tempra.compat import tensorrt as trt


def test_refit_stripping_and_streaming(client):
    client.config.set_flag(trt.BuilderFlag.STRIP_PLAN)
    assert client.plan().nbytes < W.nbytes
    engine = client.engine()
    refitter = trt.Refitter(engine, client.log)
    assert (refitter.get_missing_weights(), refitter.refit_cuda_engine()) == (["w"], False)
    assert trt.OnnxParserRefitter(refitter, client.log).refit_from_bytes(
        dense().SerializeToString()
    )
    assert refitter.refit_cuda_engine()
    assert_dense(engine, W, context := engine.create_execution_context())
    wrong = [("w", W[0]), ("w", W.astype("f2")), ("v", W)]
    assert not any(refitter.set_named_weights(*pair) for pair in wrong)
    there = on_device(-W)
    weights = trt.Weights(trt.float32, there.address, W.size)
    assert refitter.set_named_weights("w", weights, trt.TensorLocation.DEVICE)
    assert refitter.refit_cuda_engine_async(0)
    assert_dense(engine, -W, context)
    assert engine.weight_streaming_budget_v2 == engine.streamable_weights_size >= W.nbytes
    engine.weight_streaming_budget_v2 = 0
    assert engine.weight_streaming_budget_v2 == 0
    assert_dense(engine, -W)


def test_a_built_layer_is_refitted_by_its_role():
    client, x = Client(), noise(1, 2, 3, 3)
    given = client.network.add_input("x", trt.float32, x.shape)
    layer = client.network.add_convolution_nd(given, 1, (1, 1), noise(2), bias := noise(1))
    layer.name = "mix"
    client.network.set_weights_name(bias, "offset")
    client.mark("y", layer)
    refitter = trt.Refitter(engine := client.engine(), client.log)
    assert refitter.get_all() == (["mix", "mix"], [trt.WeightsRole.KERNEL, trt.WeightsRole.BIAS])
    assert refitter.set_weights("mix", trt.WeightsRole.KERNEL, np.float32([1, -1]))
    assert refitter.set_named_weights("offset", np.float32([5]))
    assert refitter.refit_cuda_engine()
    np.testing.assert_allclose(infer(engine, x=x)["y"][0, 0], x[0, 0] - x[0, 1] + 5, 1e-5)


@pytest.mark.parametrize("way", ["keep_ranges", "set_dynamic_range"])
def test_a_calibrated_engine_is_refitted_only_on_the_clients_word(client, way):
    client.config.set_flag(trt.BuilderFlag.INT8)
    client.config.int8_calibrator = Calibrator([X])
    refitter = trt.Refitter(engine := client.engine(), client.log)
    assert refitter.set_named_weights("w", -W)
    assert not refitter.refit_cuda_engine()
    assert refitter.get_dynamic_range("x")[1] == pytest.approx(abs(X).max())
    assert not refitter.set_dynamic_range("x", (-99, 99))
    refitter.keep_ranges = way == "keep_ranges"
    for name in refitter.get_tensors_with_dynamic_range() if way == "set_dynamic_range" else ():
        assert refitter.set_dynamic_range(name, refitter.get_dynamic_range(name))
    assert refitter.refit_cuda_engine()
    y, expected = infer(engine, x=X)["y"], (X @ -W).clip(0)
    assert np.linalg.norm(y - expected) < 0.05 * np.linalg.norm(expected)
