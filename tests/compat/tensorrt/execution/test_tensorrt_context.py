"""Loading and running engines, as TensorRT's own samples do."""

import gc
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
    wait,
)
from tempra.compat import tensorrt as trt
from tempra.compat.devices import current_device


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


@pytest.mark.parametrize(("axis", "shape"), [(0, (1, 3)), (1, (2, 1))])
def test_a_profile_of_one_value_fixes_the_outputs(axis, shape):
    client = Client("g (float[2,3] x, int64[1] s) => (float[a,b] y) { y = ReduceSum(x, s) }")
    client.profile(values=["s"], s=[(axis,)] * 3)
    assert client.engine().get_tensor_shape("y") == shape


def test_channels_last_inputs_and_outputs():
    client, x = Client(), noise(2, 3, 4, 5)
    given = client.network.add_input("x", trt.float32, (2, 3, -1, 5))
    client.profile(x=[(2, 3, 1, 5), x.shape, (2, 3, 9, 5)])
    client.mark("y", client.network.add_concatenation([given, given]))
    given.allowed_formats = client.network.get_output(0).allowed_formats = 1 << trt.TensorFormat.HWC
    engine = client.engine()
    assert (engine.get_tensor_format("x"), engine.get_tensor_shape("y")) == (
        trt.TensorFormat.HWC,
        (2, 6, -1, 5),
    )
    assert engine.get_tensor_profile_shape("x", 0)[2] == (2, 3, 9, 5)
    context, expected = engine.create_execution_context(), np.hstack([x, x]).transpose(0, 2, 3, 1)
    assert context.set_input_shape("x", x.shape)
    assert context.get_tensor_shape("y") == (2, 6, 4, 5)
    assert context.get_tensor_strides("y") == (120, 1, 30, 6)
    memory = on_device(x.transpose(0, 2, 3, 1)), on_device(0 * expected)
    assert context.execute_v2([tensor.address for tensor in memory])
    np.testing.assert_array_equal(memory[1].numpy(), expected)


def test_a_cache_is_updated_at_its_own_address():
    client, cache, new = Client(), noise(2, 1, 4, 3), noise(2, 1, 2, 3, seed=1)
    inputs = [
        client.network.add_input(name, trt.float32, x.shape)
        for name, x in (("old", cache), ("new", new))
    ]
    client.mark(
        "updated",
        client.network.add_kv_cache_update(
            *inputs, client.constant([0, 2]), trt.KVCacheMode.LINEAR
        ),
    )
    engine, memory = client.engine(), (on_device(cache), on_device(new))
    assert engine.get_aliased_input_tensor("updated") == "old"
    assert engine.create_execution_context().execute_v2([x.address for x in (*memory, memory[0])])
    cache[0, :, :2], cache[1, :, 2:] = new
    np.testing.assert_array_equal(memory[0].numpy(), cache)


TWO_PRODUCTS = "g (float[64,64] x) => (float[64,64] y) { h = MatMul(x, x) y = MatMul(h, h) }"
SQUARE = noise(64, 64) / 8


def assert_fourth_power(engine, context):
    np.testing.assert_allclose(
        infer(engine, context, x=SQUARE)["y"], np.linalg.matrix_power(SQUARE, 4), atol=1e-4
    )


def test_a_context_takes_its_memory_from_the_clients_allocator():
    class Memory(trt.IGpuAllocator):
        def allocate(self, size, alignment, flags):
            block = on_device(np.zeros(size, np.uint8))
            blocks[block.address] = block
            return block.address

        def deallocate(self, memory):
            return blocks.pop(memory) is not None

    client, blocks = Client(TWO_PRODUCTS), {}
    (runtime := trt.Runtime(client.log)).gpu_allocator = Memory()
    engine = runtime.deserialize_cuda_engine(client.plan())
    assert_fourth_power(engine, context := engine.create_execution_context())
    assert [x.numpy().any() for x in blocks.values()] == [True]
    del context
    gc.collect()
    assert (blocks, client.log.warnings) == ({}, [])


def test_a_profiler_and_a_listener_see_inside_a_run():
    class Observer(trt.IProfiler, trt.IDebugListener):
        def report_layer_time(self, layer_name, ms):
            times[layer_name] = ms

        def process_debug_tensor(self, addr, location, type, shape, name, stream):
            tensors[name] = read(addr, shape, trt.nptype(type))

    client, times, tensors = Client(TWO_PRODUCTS), {}, {}
    assert client.network.mark_unfused_tensors_as_debug_tensors()
    engine = client.engine()
    context = engine.create_execution_context()
    context.profiler, context.enqueue_emits_profile = Observer(), False
    context.set_debug_listener(context.profiler)
    assert_fourth_power(engine, context)
    assert times == {}
    assert context.report_to_profiler()
    assert len(times) == engine.num_layers
    assert min(times.values()) > 0
    np.testing.assert_allclose(tensors["h"], SQUARE @ SQUARE, atol=1e-4)


@pytest.mark.parametrize("next_profile", [0, 1])
@pytest.mark.parametrize("device", ["any", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_fault_fails_its_own_call_or_the_next(device, next_profile):
    assert device == "any" or current_device().startswith(device)
    client = Client("g (float[4] x, int64[2] at) => (float[2] y) { y = Gather(x, at) }")
    client.profile()
    client.profile()
    context = client.engine().create_execution_context()
    x, at, y = on_device(noise(4)), on_device(np.int64([1, 77])), on_device(noise(2))
    for name, tensor in {"x": x, "at": at, "y": y}.items():
        context.set_tensor_address(name, tensor.address)
    has_begun = context.execute_async_v3(0)
    wait()
    tempra.copy(at, np.int64([1, 2]))
    assert context.set_optimization_profile_async(next_profile, 0)
    assert not (has_begun and context.execute_async_v3(0))
    assert "77" in client.log.errors[-1]
    assert context.execute_async_v3(0)
    np.testing.assert_array_equal(read(y.address, 2, "f4"), noise(4)[1:3])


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


@pytest.mark.gpu
@pytest.mark.parametrize("warms_up", [True, False])
def test_a_run_is_captured_in_the_clients_graph(client, warms_up):
    from cuda.bindings import runtime as cuda

    client.profile(x=[X.shape] * 3)
    context, x, y = client.engine().create_execution_context(), on_device(X), on_device(X)
    _, stream = cuda.cudaStreamCreateWithFlags(cuda.cudaStreamNonBlocking)
    context.set_input_shape("x", X.shape)
    context.set_tensor_address("x", x.address)
    context.set_tensor_address("y", y.address)
    assert not warms_up or context.execute_async_v3(0)
    wait()
    cuda.cudaStreamBeginCapture(stream, cuda.cudaStreamCaptureMode.cudaStreamCaptureModeGlobal)
    is_queued = context.execute_async_v3(stream)
    status, graph = cuda.cudaStreamEndCapture(stream)
    assert (is_queued, status) == (True, cuda.cudaError_t.cudaSuccess), client.log.errors
    _, replay = cuda.cudaGraphInstantiate(graph, 0)
    context.active_optimization_profile = 1  # The graph must outlast a change of profile.
    context.set_input_shape("x", X.shape)
    assert context.execute_v2([x.address, y.address])
    for feed in (-X, 2 * X):
        tempra.copy(x, feed)
        cuda.cudaGraphLaunch(replay, stream)
        np.testing.assert_allclose(read(y.address, X.shape, "f4"), (feed @ W).clip(0), atol=1e-4)


@pytest.mark.gpu
def test_memory_and_a_stream_from_the_clients_own_cuda_context(client):
    """PyCUDA's `autoinit` makes such a context, and so do TensorRT's samples of plugins."""
    from cuda.bindings import driver as cu

    context, y = client.engine().create_execution_context(), np.empty_like(X)
    device = cu.cuDeviceGet(0)[1]
    _, own = cu.cuCtxCreate(*[None] * (cu.CUDA_VERSION >= 13000), 0, device)
    try:
        there, (_, stream) = [cu.cuMemAlloc(X.nbytes)[1] for _ in "xy"], cu.cuStreamCreate(1)
        context.set_input_shape("x", X.shape)
        for x, handle in ((X, stream), (-X, stream), (2 * X, 0)):
            cu.cuMemcpyHtoDAsync(there[0], x.ctypes.data, X.nbytes, handle)
            assert context.execute_async_v2(there, handle), client.log.errors
            cu.cuMemcpyDtoHAsync(y.ctypes.data, there[1], X.nbytes, handle)
            assert cu.cuStreamSynchronize(handle) == (cu.CUresult.CUDA_SUCCESS,)
            np.testing.assert_allclose(y, (x @ W).clip(0), atol=1e-4)
    finally:
        cu.cuCtxDestroy(own)
