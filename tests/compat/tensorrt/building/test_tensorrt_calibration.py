"""INT8 calibrators, their caches and dynamic ranges."""

import numpy as np
import pytest

from compat.tensorrt.client import (
    SHAPES,
    Calibrator,
    Client,
    W,
    X,
    dense,
    infer,
)
from tempra.compat import tensorrt as trt


def test_calibration_from_data_from_a_cache_and_from_ranges(client):
    def peak():
        return trt.Refitter(client.engine(), client.log).get_dynamic_range("x")[1]

    client.config.set_flag(trt.BuilderFlag.INT8)
    assert "needs an int8_calibrator" in client.refusal()
    stale = b"TRT-8600-EntropyCalibration2\nx: 3c008912\n"
    client.config.int8_calibrator = first = Calibrator([X, 2 * X], stale)
    y, expected = infer(client.engine(), x=X)["y"], (X @ W).clip(0)
    assert np.linalg.norm(y - expected) < 0.05 * np.linalg.norm(expected)
    header, line, *_ = first.cache.decode().splitlines()
    assert (header, line[:3]) == ("TRT-101600-MinMaxCalibration", "x: ")
    assert np.frombuffer(bytes.fromhex(line[3:]), ">f4") * 127 == pytest.approx(2 * abs(X).max())
    client.config.int8_calibrator = second = Calibrator([X], first.cache)
    assert (peak(), len(second.batches)) == (pytest.approx(2 * abs(X).max()), 1)
    client.config.int8_calibrator = None
    client.network.get_input(0).set_dynamic_range(-3, 2)
    assert peak() == pytest.approx(3)


def test_a_calibrator_is_read_though_no_layer_needs_a_range():
    client = Client("g (float[3,256] x) => (float[3,256] y) { y = Neg(x) }")
    client.config.set_flag(trt.BuilderFlag.INT8)
    client.config.int8_calibrator = Calibrator([])
    assert "neither a usable cache nor a batch" in client.refusal()
    client.config.int8_calibrator = calibrator = Calibrator([X, X])
    np.testing.assert_array_equal(infer(client.engine(), x=X)["y"], -X)
    assert (calibrator.batches, calibrator.cache[:4]) == ([], b"TRT-")


def test_batches_are_float32_though_the_input_is_not(client):
    client.network.get_input(0).dtype = trt.float16
    client.config.set_flag(trt.BuilderFlag.INT8)
    client.config.int8_calibrator = Calibrator([X])
    y, expected = infer(client.engine(), x=X.astype("f2"))["y"], (X @ W).clip(0)
    assert np.linalg.norm(y - expected) < 0.05 * np.linalg.norm(expected)


def test_a_cache_for_other_weights_is_made_again():
    cache = None
    for weight in (W, 2 * W):
        (client := Client(dense(weight))).profile(x=SHAPES)
        client.config.set_flag(trt.BuilderFlag.INT8)
        client.config.int8_calibrator = calibrator = Calibrator([X], cache)
        assert client.plan()
        assert (calibrator.batches, calibrator.cache != cache) == ([], True)
        cache = calibrator.cache
    assert any("other values of 'w'" in text for text in client.log.warnings)
