"""The builder and its configuration."""

import io
import json

import numpy as np
import pytest

from compat.tensorrt.client import (
    Calibrator,
    Client,
    X,
    assert_dense,
    noise,
)
from tempra.compat import tensorrt as trt


def test_a_layer_keeps_its_precision(client):
    client.config.set_flag(trt.BuilderFlag.FP16)
    assert client.engine()._engine.weights["w"].dtype == np.float16
    client.network[1].precision = trt.float32
    assert_dense(client.engine())


@pytest.mark.parametrize("cancels", [False, True])
def test_a_monitor_sees_nested_phases(client, cancels):
    class Monitor(trt.IProgressMonitor):
        def phase_start(self, phase_name, parent_phase, num_steps):
            assert (parent_phase, num_steps > 0) == (stack[-1], True)
            stack.append(phase_name)

        def step_complete(self, phase_name, step):
            steps.append(phase_name == stack[-1])
            return not cancels

        def phase_finish(self, phase_name):
            assert stack.pop() == phase_name

    stack, steps, client.config.progress_monitor = [None], [], Monitor()
    assert (client.plan() is None, stack, set(steps)) == (cancels, [None], {True})


REFUSALS = {
    "default_device_type = DeviceType.DLA": lambda c: setattr(
        c.config, "default_device_type", trt.DeviceType.DLA
    ),
    "DeviceType.DLA is refused": lambda c: c.config.set_device_type(
        c.network[1], trt.DeviceType.DLA
    ),
    "SAFETY_SCOPE is refused": lambda c: c.config.set_flag(trt.BuilderFlag.SAFETY_SCOPE),
    "has LINEAR, HWC and DHWC": lambda c: setattr(c.network.get_input(0), "allowed_formats", 8),
    "cannot be made INT8": lambda c: setattr(c.network.get_output(0), "dtype", trt.int8),
    "names more than one": lambda c: setattr(c.network.get_output(0), "name", "x"),
    "no range of shapes": lambda c: c.profile(),
    "is fixed at 256": lambda c: c.profile(x=[(1, 8)] * 3),
    "has no outputs": lambda c: c.network.unmark_output(c.network.get_output(0)),
}


@pytest.mark.parametrize("text", REFUSALS)
def test_a_refusal_says_why(client, text):
    REFUSALS[text](client)
    assert text in client.refusal()


def test_support_is_judged_without_a_build(client):
    assert client.builder.is_network_supported(client.network, client.config)
    client.mark(
        "z",
        client.network.add_elementwise(
            client.network.get_input(0), client.constant(noise(1, 3)), 0
        ),
    )
    assert not client.builder.is_network_supported(client.network, client.config)
    assert "cannot broadcast" in client.log.errors[-1]


def test_what_most_clients_set_draws_no_warning(client):
    config = client.config
    assert (config.get_tactic_sources(), client.builder.platform_has_fast_int8) == (24, True)
    config.DLA_core, config.default_device_type = 0, trt.DeviceType.GPU
    config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    config.set_device_type(client.network[1], trt.DeviceType.GPU)
    for pool in trt.MemoryPoolType:
        config.set_memory_pool_limit(pool, 1 << 28)
    assert_dense(client.engine())
    assert (config.DLA_core, client.log.warnings) == (-1, [])


def test_a_limit_that_is_exceeded_is_reported():
    client = Client("g (float[64,64] x) => (float[64,64] y) { h = MatMul(x, x) y = MatMul(h, h) }")
    client.config.set_memory_pool_limit(trt.MemoryPoolType.TACTIC_DRAM, 16)
    needed = client.engine().device_memory_size
    (warning,) = client.log.warnings
    assert f"TACTIC_DRAM is ignored: the engine needs {needed:,} bytes" in warning


@pytest.mark.parametrize("room", [1 << 30, 5000])
def test_an_engine_is_written_to_a_stream(client, room):
    class Writer(trt.IStreamWriter):
        def write(self, data):
            return file.write(data[: min(4096, room - file.tell())])

    class Reader(trt.IStreamReaderV2):
        def read(self, num_bytes, stream):
            return file.read(num_bytes)

    file, build = io.BytesIO(), client.builder.build_serialized_network_to_stream
    if room == 5000:
        assert not build(client.network, client.config, Writer())
        assert "took only 5,000 of" in client.log.errors[-1]
    else:
        assert build(client.network, client.config, Writer())
        file.seek(0)
        assert_dense(trt.Runtime(client.log).deserialize_cuda_engine(Reader()))


def test_whatever_is_ignored_is_logged(client):
    assert_dense(client.engine())
    assert client.log.warnings == []
    client.builder.max_batch_size, client.builder.max_threads = 8, 1000
    client.config.int8_calibrator, client.config.later_setting = Calibrator([X]), 1
    for flag in (trt.BuilderFlag.FP16, trt.BuilderFlag.BF16, trt.BuilderFlag.INT4):
        client.config.set_flag(flag)
    client.network[1].get_output(0).dtype = trt.float16
    client.network.get_input(0).location = trt.TensorLocation.HOST
    client.engine().create_execution_context().persistent_cache_limit = 1
    parts = (text.partition(" is ignored") for text in client.log.warnings)
    assert {what for what, is_ignored, _ in parts if is_ignored} == {
        *("max_batch_size", "max_threads", "calibration", "BuilderFlag.BF16", "BuilderFlag.INT4"),
        *("the type of 'h'", "the location of 'x'"),
        *("IBuilderConfig.later_setting", "persistent_cache_limit"),
    }


def test_timing_caches_combine(client):
    def cache(**seconds):
        return client.config.create_timing_cache(
            json.dumps({"format": 1, "seconds": seconds}).encode()
        )

    assert (first := cache(a=1, b=2)).combine(cache(b=3, c=4), False)
    assert json.loads(first.serialize())["seconds"] == {"a": 1, "b": 2, "c": 4}
