"""An exported engine on CUDA streams, with the caller's own GPU memory."""

from ctypes import c_void_p

import numpy as np
import pytest

from export.c_api import CContext, CError
from export.export_models import DETECTOR, NETWORK
from export.toolchain import engine_for
from support.cases import Case, f32, i64

pytestmark = pytest.mark.gpu


class Cuda:
    """Memory and a stream in the primary context, as an application would have them."""

    def __init__(self):
        from cuda.bindings import driver

        self.api, self.blocks = driver, []
        self.cuInit(0)
        self.cuCtxPushCurrent(self.cuDevicePrimaryCtxRetain(self.cuDeviceGet(0)))
        self.stream = self.cuStreamCreate(1)

    def __getattr__(self, name):
        def call(*arguments):
            status, *results = getattr(self.api, name)(*arguments)
            assert not status, status
            return results[0] if results else None

        return call

    def upload(self, array, offset=0):
        self.blocks.append(self.cuMemAlloc(array.nbytes + 64))
        self.cuMemcpyHtoD(address := int(self.blocks[-1]) + offset, array, array.nbytes)
        self.cuCtxSynchronize()
        return address

    def download(self, address, like):
        self.cuMemcpyDtoH(array := np.empty_like(like), address, like.nbytes)
        return array

    def enqueue(self, context):
        context.call("enqueue", c_void_p(int(self.stream)))


@pytest.fixture
def cuda():
    yield (cuda := Cuda())
    cuda.cuStreamDestroy(cuda.stream)
    for block in cuda.blocks:
        cuda.cuMemFree(block)
    cuda.cuCtxPopCurrent()


@pytest.fixture(scope="module")
def network(opened):
    engine = engine_for(NETWORK, "cuda")
    return engine, opened(engine)


def test_tensors_may_move_between_queued_runs(network, cuda):
    engine, context, queued = network[0], CContext(network[1]), []
    for number, offset in enumerate((0, 0, 0, 4, 16, 0)):
        x = NETWORK.feeds(1)["x"] * number
        expected = engine.run({"x": x})["y"]
        queued.append((x, cuda.upload(x, offset), expected, cuda.upload(expected * 0, offset)))
    for x, source, expected, target in queued:
        context.set_input("x", x, source)
        context.set_output("y", expected, target)
        cuda.enqueue(context)
    context.call("synchronize")
    for *_, expected, target in queued:
        np.testing.assert_equal(cuda.download(target, expected), expected)


def test_the_callers_graph_can_capture_a_run(network, cuda):
    engine, context, x = network[0], CContext(network[1]), NETWORK.feeds(0)["x"]
    context.set_input("x", x, source := cuda.upload(x))
    cuda.enqueue(context)
    cuda.cuStreamBeginCapture(cuda.stream, cuda.api.CUstreamCaptureMode(0))
    cuda.enqueue(context)
    graph = cuda.cuGraphInstantiate(cuda.cuStreamEndCapture(cuda.stream), 0)
    cuda.cuCtxSynchronize()
    cuda.cuMemcpyHtoD(source, -x, x.nbytes)
    cuda.cuCtxSynchronize()
    cuda.cuGraphLaunch(graph, cuda.stream)
    context.call("synchronize")
    expected = engine.run({"x": -x})["y"]
    np.testing.assert_equal(cuda.download(context.view("y").data, expected), expected)
    with pytest.raises(CError, match="a CUDA graph has captured this context"):
        context.run(NETWORK.feeds(1))


def test_a_bad_index_is_reported_by_synchronize_or_the_next_run(opened, cuda):
    case = Case("Gather(table, i)", table=f32[10, 4].weight, i=i64["S"])
    context = CContext(opened(engine_for(case, "cuda")))
    context.set_input("i", bad := np.array([1, 77]), cuda.upload(bad))
    cuda.enqueue(context)
    with pytest.raises(CError, match=r"index 77 .* size 10"):
        context.call("synchronize")
    cuda.enqueue(context)
    cuda.cuStreamSynchronize(cuda.stream)
    with pytest.raises(CError, match=r"index 77 .* size 10"):
        cuda.enqueue(context)
    assert context.run({"i": np.array([1])})["y"].shape == (1, 4)


def test_sizes_from_data_are_known_when_enqueue_returns(opened, cuda):
    engine, x = engine_for(DETECTOR, "cuda"), DETECTOR.feeds()["x"]
    context, expected = CContext(opened(engine)), engine.run({"x": x})["y"]
    context.set_input("x", x, cuda.upload(x))
    cuda.enqueue(context)
    view = context.view("y")
    assert tuple(view.shape[:2]) == expected.shape
    context.call("synchronize")
    np.testing.assert_equal(cuda.download(view.data, expected), expected)
