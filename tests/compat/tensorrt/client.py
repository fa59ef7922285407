"""What a TensorRT program does to build and run, on whichever device the facade has chosen."""

import numpy as np
import onnx

import tempra
from support.commands import model_of
from tempra.compat import tensorrt as trt
from tempra.compat.devices import current_device


class Log(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.errors, self.warnings = [], []

    def log(self, severity, msg):
        if severity <= trt.Logger.WARNING:
            (self.warnings if severity == trt.Logger.WARNING else self.errors).append(msg)


class Client:
    def __init__(self, model=None, opset=18):
        self.log = Log()
        self.builder = trt.Builder(self.log)
        self.network, self.config = (
            self.builder.create_network(),
            self.builder.create_builder_config(),
        )
        self.config.clear_flag(trt.BuilderFlag.TF32)
        self.config.builder_optimization_level = 0
        self.parser = trt.OnnxParser(self.network, self.log)
        if model is not None:
            model = model_of(model, opset) if isinstance(model, str) else model
            assert self.parser.parse(model.SerializeToString()), self.log.errors

    def profile(self, values=(), **shapes):
        profile = self.builder.create_optimization_profile()
        for name, three in shapes.items():
            (profile.set_shape_input if name in values else profile.set_shape)(name, *three)
        return self.config.add_optimization_profile(profile)

    def constant(self, values, dtype=None):
        array = np.asarray(values, dtype)
        return self.network.add_constant(array.shape, array).get_output(0)

    def mark(self, name, layer, index=0):
        layer.get_output(index).name = name
        self.network.mark_output(layer.get_output(index))

    def plan(self):
        return self.builder.build_serialized_network(self.network, self.config)

    def engine(self):
        plan = self.plan()
        assert plan, self.log.errors
        engine = trt.Runtime(self.log).deserialize_cuda_engine(plan)
        assert engine, self.log.errors
        return engine

    def refusal(self):
        assert self.plan() is None
        return self.log.errors[-1]


def on_device(array):
    tensor = tempra.Tensor(array.shape, array.dtype, current_device())
    tempra.copy(tensor, array)
    return tensor


def read(address, shape, dtype):
    wait()
    return tempra.Tensor(shape, dtype, current_device(), address=address).numpy().copy()


def wait():
    if current_device() != "cpu":
        from cuda.bindings import driver

        with tempra.runtime.devices.FIRST_GPU.driver:
            driver.cuCtxSynchronize()


class Allocator(trt.IOutputAllocator):
    def __init__(self):
        trt.IOutputAllocator.__init__(self)
        self.memory, self.shapes = {}, {}

    def reallocate_output(self, tensor_name, memory, size, alignment):
        self.memory[tensor_name] = tempra.Tensor(size, "uint8", current_device())
        return self.memory[tensor_name].address

    def notify_shape(self, tensor_name, shape):
        self.shapes[tensor_name] = shape


def infer(engine, context=None, **feeds):
    """An output gets an address if its shape is known, and else an allocator."""
    context, allocator, kept = context or engine.create_execution_context(), Allocator(), []
    for name, array in feeds.items():
        is_on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        kept.append(array if is_on_host else on_device(array))
        assert context.set_input_shape(name, array.shape), engine.logger.errors
        context.set_tensor_address(name, array.ctypes.data if is_on_host else kept[-1].address)
    outputs = [name for name in engine if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
    for name in outputs:
        if -1 in (shape := context.get_tensor_shape(name)):
            context.set_output_allocator(name, allocator)
        else:
            size = max(context.get_max_output_size(name), 1)
            context.set_tensor_address(name, allocator.reallocate_output(name, 0, size, 256))
            allocator.notify_shape(name, shape)
    assert context.execute_async_v3(0), engine.logger.errors
    types = {name: trt.nptype(engine.get_tensor_dtype(name)) for name in outputs}
    return {x: read(allocator.memory[x].address, allocator.shapes[x], types[x]) for x in outputs}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


# A dense layer, for the tests that need only some model.
X, W = noise(3, 256), noise(256, 256, seed=1) / 16
SHAPES = [(1, 256), (3, 256), (4, 256)]


def dense(weight=W):
    model = model_of("g (float[n,256] x) => (float[n,256] y) { h = MatMul(x, w) y = Relu(h) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def assert_dense(engine, weight=W, context=None):
    np.testing.assert_allclose(infer(engine, context, x=X)["y"], (X @ weight).clip(0), atol=1e-4)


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
