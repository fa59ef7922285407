"""Providers, their options, and the options that mean nothing to Tempra."""

import logging
from unittest import mock

import numpy as np
import pytest

import tempra
from support.commands import model_of
from tempra.compat import onnxruntime as ort
from tempra.compat.onnxruntime import environment, errors, providers
from tempra.compat.onnxruntime.providers import CPU, CUDA, TENSORRT
from tempra.errors import DeviceError

MODEL = model_of(
    """g (float[n, 2] x) => (float[n, 2] y, float[n, 2] z) <float[2, 2] w = {1, 2, 3, 4}>
    { y = MatMul(x, w) z = Neg(x) }"""
).SerializeToString()
X = np.arange(6, dtype="f4").reshape(3, 2)
Y = X @ np.array([[1, 2], [3, 4]], "f4")


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(environment, "_logged", set())


@pytest.fixture
def no_gpu(monkeypatch):
    fault = DeviceError("there is no NVIDIA driver")
    monkeypatch.setattr(providers, "check_gpu", mock.Mock(side_effect=fault))


def test_a_missing_gpu_is_an_error_unless_the_program_also_lists_the_cpu(no_gpu):
    assert (ort.get_available_providers(), ort.get_device()) == ([CPU], "CPU")
    with pytest.raises(errors.EPFail, match="no NVIDIA driver"):
        ort.InferenceSession(MODEL, providers=[TENSORRT, CUDA])
    with pytest.warns(UserWarning, match=f"{CUDA}.*no NVIDIA driver"):
        assert ort.InferenceSession(MODEL, providers=[CUDA, CPU]).get_providers() == [CPU]


def test_another_vendors_provider_is_named_and_skipped():
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider"):
        session = ort.InferenceSession(MODEL, providers=["CoreMLExecutionProvider"])
    assert session.get_providers() == [CPU]


SHAPES = {
    "trt_profile_min_shapes": "a:0:1x2,b:1,a:0:5x2,b:5",
    "trt_profile_opt_shapes": "a:0:2x2,b:2,a:0:6x2,b:6",
    "trt_profile_max_shapes": "a:0:4x2,b:4,a:0:8x2,b:8",
}
PROFILES = [
    {"a:0": ((1, 2), (2, 2), (4, 2)), "b": ((1,), (2,), (4,))},
    {"a:0": ((5, 2), (6, 2), (8, 2)), "b": ((5,), (6,), (8,))},
]


@pytest.mark.parametrize(
    ("wanted", "device", "options"),
    [
        ([CPU, CUDA], "cpu", {}),
        ([CUDA], "cuda:0", {"precision": "tf32"}),
        ([(CUDA, {"device_id": 2, "use_tf32": 0})], "cuda:2", {"precision": "fp32"}),
        ([(TENSORRT, {"trt_fp16_enable": True}), CUDA], "cuda:0", {"precision": "fp16"}),
        ([(TENSORRT, {"trt_bf16_enable": "1"})], "cuda:0", {"precision": "bf16"}),
        (
            [(TENSORRT, {"trt_fp16_enable": False, "trt_builder_optimization_level": 0} | SHAPES)],
            "cuda:0",
            {"precision": "tf32", "optimization_level": 0, "profiles": PROFILES},
        ),
    ],
)
def test_gpu_options_become_those_of_a_build(wanted, device, options, monkeypatch, caplog):
    monkeypatch.setattr(providers, "_gpu_fault", lambda: None)
    settings = providers.settings_of(providers.usable(providers.requested(wanted, None)), -1)
    assert (settings.device, settings.build_options, caplog.text) == (device, options, "")


def test_an_option_with_no_meaning_is_logged_once(caplog):
    options = ort.SessionOptions()
    options.enable_mem_pattern, options.intra_op_num_threads = False, 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for _ in range(2):
        ort.InferenceSession(MODEL, options, [(CPU, {"use_arena": 0})])
    warnings = [x.getMessage() for x in caplog.records if x.levelno == logging.WARNING]
    names = ["enable_mem_pattern", "session.intra_op.allow_spinning", "use_arena"]
    assert [name in line for name, line in zip(names, warnings, strict=True)] == [True] * 3


def test_a_program_that_asks_for_errors_only_gets_no_warning(caplog):
    options = ort.SessionOptions()
    options.enable_mem_pattern, options.log_severity_level = False, 3
    with caplog.at_level(logging.INFO, "tempra"):
        ort.InferenceSession(MODEL, options)
    assert [x.levelname for x in caplog.records if "mem_pattern" in x.getMessage()] == ["INFO"]


def test_a_second_session_starts_from_the_build_cache(monkeypatch):
    monkeypatch.delenv("TEMPRA_BUILD_CACHE_MB")
    ort.InferenceSession(MODEL)
    with mock.patch("tempra.builder.pipeline.compile_program", side_effect=AssertionError):
        np.testing.assert_array_equal(ort.InferenceSession(MODEL).run(["y"], {"x": X})[0], Y)


def test_an_unsupported_model_is_refused_by_its_node():
    model = model_of("g (float[2] x) => (float[2] y) { [odd] y = com.example.Odd(x) }")
    with pytest.raises(errors.InvalidGraph, match="Odd 'odd'") as raised:
        ort.InferenceSession(model.SerializeToString())
    assert isinstance(raised.value, tempra.Error)


def test_an_output_that_was_not_allocated_follows_the_inputs_and_spares_earlier_results():
    session = ort.InferenceSession(MODEL)
    binding, kept = session.io_binding(), []
    binding.bind_output("z")
    for x in (X, X + 1, X[:1]):
        binding.bind_cpu_input("x", x)
        session.run_with_iobinding(binding)
        kept += binding.get_outputs()
    assert [z.numpy().tolist() for z in kept] == [(-x).tolist() for x in (X, X + 1, X[:1])]


@pytest.mark.gpu
@pytest.mark.parametrize("provider", [CUDA, (TENSORRT, {"trt_fp16_enable": True})])
def test_values_and_bindings_on_the_gpu(provider):
    assert (ort.get_device(), CUDA in ort.get_available_providers()) == ("GPU", True)
    session = ort.InferenceSession(MODEL, providers=[provider])
    x = ort.OrtValue.ortvalue_from_numpy(X, "cuda", 0)
    assert (x.device_name(), x.shape(), x.__dlpack_device__()) == ("cuda", [3, 2], (2, 0))
    for feed in (X, x):
        np.testing.assert_array_equal(session.run(["y"], {"x": feed})[0], Y)

    binding, on_host = session.io_binding(), np.zeros_like(X)
    binding.bind_input("x", "cuda", 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_output("y", "cuda")
    binding.bind_output("z", "cpu", 0, np.float32, X.shape, on_host.ctypes.data)
    x.update_inplace(2 * X)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    assert [y.device_name() for y in binding.get_outputs()] == ["cuda", "cpu"]
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [2 * Y, -2 * X])

    binding.bind_output("y")
    binding.bind_ortvalue_output("z", ort.OrtValue.from_dlpack(x))  # in place
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == "cpu"
    np.testing.assert_array_equal(x.numpy(), -2 * X)

    session.set_providers([CPU])
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == "cuda"
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [-2 * Y, 2 * X])
