"""Loading and running engines, as TensorRT's own samples do."""

import json

import numpy as np
import pytest

import tempra
from compat.tensorrt.client import (
    SHAPES,
    Allocator,
    Client,
    W,
    X,
    assert_dense,
    dense,
    infer,
    noise,
    on_device,
    read,
)
from tempra.compat import tensorrt as trt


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
