"""TensorRT's builder and runtime, used as its own samples use them."""

import json

import numpy as np
import onnx
import pytest
from trt_client import Allocator, Client, infer, noise, on_device, read

import tempra
from support.commands import model_of
from tempra.compat import tensorrt as trt

X, W = noise(3, 256), noise(256, 256, seed=1) / 16
SHAPES = [(1, 256), (3, 256), (4, 256)]


def dense(weight=W):
    model = model_of("g (float[n,256] x) => (float[n,256] y) { h = MatMul(x, w) y = Relu(h) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


@pytest.fixture
def client():
    (made := Client(dense())).profile(x=SHAPES)
    return made


def assert_dense(engine, weight=W, context=None):
    np.testing.assert_allclose(infer(engine, context, x=X)["y"], (X @ weight).clip(0), atol=1e-4)


def test_a_parsed_network_keeps_its_names(client):
    assert [(x.type.name, x.get_output(0).name, x.get_output(0).shape) for x in client.network] == [
        ("CONSTANT", "w", (256, 256)),
        ("MATRIX_MULTIPLY", "h", (-1, 256)),
        ("ACTIVATION", "y", (-1, 256)),
    ]


@pytest.mark.parametrize(
    ("model", "code", "text"),
    [
        ("g (float[2] x) => (float[2] y) { a = Relu(x) y = Wave(a) }", "UNSUPPORTED_NODE", "Wave"),
        (
            "g (float[2] x, float[3] z) => (float[2] y) { a = Relu(x) y = Add(a, z) }",
            "INVALID_NODE",
            "Add",
        ),
        (None, "MODEL_DESERIALIZE_FAILED", "cannot parse"),
    ],
)
def test_the_parser_lists_its_errors(model, code, text):
    parser = Client().parser
    assert not parser.parse(model_of(model).SerializeToString() if model else b"\xff\xff")
    error = parser.get_error(0)
    assert (parser.num_errors, error.code().name, error.node()) == (1, code, 1 if model else -1)
    assert text in str(error)


def test_profiles_and_the_older_binding_calls(client):
    assert client.profile(x=[(5, 256), (6, 256), (8, 256)]) == 1
    engine = client.engine()
    assert (engine.num_bindings, engine.get_binding_index("y [profile 1]"), engine["z"]) == (
        4,
        3,
        -1,
    )
    assert (engine.get_binding_shape(1), engine.binding_is_input(2)) == ((-1, 256), True)
    assert engine.get_profile_shape(0, "x") == SHAPES
    context = engine.create_execution_context()
    assert (context.infer_shapes(), context.execute_async_v3(0)) == (["x"], False)
    assert not context.set_input_shape("x", (6, 256))
    assert "profile 0 allows (1, 256) to (4, 256)" in client.log.errors[-1]
    assert not context.set_optimization_profile_async(2, 0)
    context.active_optimization_profile = 1
    for rows, run in ((6, context.execute_v2), (5, lambda x: context.execute_async_v2(x, 0))):
        x = noise(rows, 256, seed=rows)
        assert context.set_binding_shape(2, x.shape)
        assert context.get_binding_shape(3) == x.shape
        tensors = on_device(x), on_device(x)
        assert not run([0, 0, tensors[0].address, 0])
        assert run([0, 0, *(tensor.address for tensor in tensors)])
        assert not run([0, 0, tensors[0].address])
        np.testing.assert_allclose(
            read(tensors[1].address, x.shape, "f4"), (x @ W).clip(0), atol=1e-4
        )
    inspector = engine.create_engine_inspector()
    layers = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))["Layers"]
    assert len(layers) == engine.num_layers
    assert "MatMul" in layers[0]


def test_shape_inputs_and_sizes_that_come_from_data():
    client = Client(
        "g (float[6] x, int64[2] s) => (float[a,b] y, int64[1,c] z) "
        "{ y = Reshape(x, s) z = NonZero(x) }"
    )
    assert [client.network.get_input(n).is_shape_tensor for n in (0, 1)] == [False, True]
    client.profile(values=["s"], s=[(1, 1), (2, 3), (6, 6)])
    engine, x = client.engine(), np.float32([0, 1, 0, 2, 3, 0])
    assert engine.get_tensor_profile_values(0, "s") == [[1, 1], [2, 3], [6, 6]]
    context = engine.create_execution_context()
    for feed, shape in ((x, (3, 2)), (0 * x, (1, 6))):
        results = infer(engine, context, x=feed, s=(sizes := np.int64(shape)))
        assert (context.get_tensor_shape("y"), context.get_tensor_shape("z")) == (
            tuple(sizes),
            (1, -1),
        )
        np.testing.assert_array_equal(results["y"], feed.reshape(shape))
        np.testing.assert_array_equal(results["z"], np.nonzero(feed))
    assert context.get_max_output_size("z") == 48
    (empty := Allocator()).reallocate_output = lambda *_: 0
    context.set_output_allocator("z", empty)
    kept = on_device(x), on_device(x)
    assert not context.execute_v2([kept[0].address, sizes.ctypes.data, kept[1].address, 0])
    assert "gave no memory" in client.log.errors[-1]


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


class Calibrator(trt.IInt8MinMaxCalibrator):
    def __init__(self, batches, cache=None):
        trt.IInt8MinMaxCalibrator.__init__(self)
        self.batches, self.cache, self.memory = list(batches), cache, on_device(X)

    def get_batch(self, names):
        if not self.batches:
            return None
        tempra.copy(self.memory, self.batches.pop())
        return [self.memory.address]

    def read_calibration_cache(self):
        return self.cache

    def write_calibration_cache(self, cache):
        self.cache = cache.tobytes()


def test_calibration_from_data_from_a_cache_and_from_ranges(client):
    def ranges():
        return client.engine()._engine._file.durable.settings.ranges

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
    assert (ranges()["x"].peak, len(second.batches)) == (pytest.approx(2 * abs(X).max()), 1)
    client.config.int8_calibrator = None
    client.network.get_input(0).set_dynamic_range(-3, 2)
    assert ranges()["x"].peak == pytest.approx(3)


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
    "DLA_core = 0 is refused": lambda c: setattr(c.config, "DLA_core", 0),
    "DeviceType.DLA is refused": lambda c: c.config.set_device_type(
        c.network[1], trt.DeviceType.DLA
    ),
    "SAFETY_SCOPE is refused": lambda c: c.config.set_flag(trt.BuilderFlag.SAFETY_SCOPE),
    "all LINEAR": lambda c: setattr(c.network.get_input(0), "allowed_formats", 8),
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


def test_whatever_is_ignored_is_logged(client):
    assert_dense(client.engine())
    assert client.log.warnings == []
    client.builder.max_batch_size, client.builder.max_threads = 8, 1000
    client.config.int8_calibrator, client.config.later_setting = Calibrator([X]), 1
    for flag in (trt.BuilderFlag.FP16, trt.BuilderFlag.BF16, trt.BuilderFlag.INT4):
        client.config.set_flag(flag)
    client.network[1].get_output(0).dtype = trt.float16
    client.network.get_input(0).location = trt.TensorLocation.HOST
    client.engine().create_execution_context().debug_sync = True
    parts = (text.partition(" is ignored") for text in client.log.warnings)
    assert {what for what, is_ignored, _ in parts if is_ignored} == {
        *("max_batch_size", "max_threads", "calibration", "BuilderFlag.BF16", "BuilderFlag.INT4"),
        *("the type of 'h'", "the location of 'x'"),
        *("IBuilderConfig.later_setting", "IExecutionContext.debug_sync"),
    }


def test_bytes_find_their_external_weights_beside_a_path(tmp_path):
    onnx.save(dense(), path := tmp_path / "dense.onnx", save_as_external_data=True)
    (client := Client()).profile(x=SHAPES)
    assert client.parser.parse(path.read_bytes(), str(path)), client.log.errors
    assert_dense(client.engine())


def test_files_from_tensorrt_are_recognised(client):
    class Recorder(trt.IErrorRecorder):
        def report_error(self, val, desc):
            recorded.append((val, desc))

    runtime, recorded = trt.Runtime(client.log), []
    runtime.error_recorder = Recorder()
    assert runtime.deserialize_cuda_engine(b"ftrt" + bytes(60)) is None
    ((code, text),) = recorded
    assert (code, client.log.errors) == (trt.ErrorCodeTRT.FAILED_INITIALIZATION, [])
    assert "built by NVIDIA TensorRT" in text
    assert "from the ONNX model" in text
    assert client.config.create_timing_cache(b"\x07\x00binary").serialize()
    assert "not Tempra's" in client.log.warnings[-1]


def test_timing_caches_combine(client):
    def cache(**seconds):
        return client.config.create_timing_cache(
            json.dumps({"format": 1, "seconds": seconds}).encode()
        )

    assert (first := cache(a=1, b=2)).combine(cache(b=3, c=4), False)
    assert json.loads(first.serialize())["seconds"] == {"a": 1, "b": 2, "c": 4}


def test_an_engine_from_tempras_own_api_loads(client):
    plan = tempra.build(dense(), optimization_level=0).to_bytes()
    assert_dense(trt.Runtime(client.log).deserialize_cuda_engine(memoryview(plan)))


@pytest.mark.gpu
def test_memory_and_a_stream_from_cuda_bindings(client):
    from cuda.bindings import runtime as cuda

    context, y = client.engine().create_execution_context(), np.empty_like(X)
    (_, stream), kinds = cuda.cudaStreamCreate(), cuda.cudaMemcpyKind
    there = [cuda.cudaMalloc(X.nbytes)[1] for _ in "xy"]
    context.set_input_shape("x", X.shape)
    for x in (X, -X, 2 * X):
        cuda.cudaMemcpyAsync(
            there[0], x.ctypes.data, X.nbytes, kinds.cudaMemcpyHostToDevice, stream
        )
        assert context.execute_async_v2(there, stream)
        cuda.cudaMemcpyAsync(
            y.ctypes.data, there[1], X.nbytes, kinds.cudaMemcpyDeviceToHost, stream
        )
        cuda.cudaStreamSynchronize(stream)
        np.testing.assert_allclose(y, (x @ W).clip(0), atol=1e-4)
    assert not context.execute_v2([X.ctypes.data, there[1]])
