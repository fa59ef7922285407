"""Order among CUDA streams, the caller's captures, and waits and finalizers in other threads."""

import contextlib
import gc
import threading

import numpy as np
import pytest

import tempra
from support.cases import Case, assert_close, f32, i64, onnx_runtime
from tempra.runtime.devices import FIRST_GPU

pytestmark = pytest.mark.gpu

LOOKUP = Case(
    "e = Gather(table, ids); h = MatMul(e, w); y = Softmax(h)",
    ids=i64["S"].between(0, 10),
    table=f32[10, 16].weight,
    w=f32[16, 16].weight,
)
IDS = np.array([3, 1, 4, 1, 5])


@pytest.fixture(scope="module")
def saved():
    return tempra.build(LOOKUP.model(), device="cuda", optimization_level=0).to_bytes()


@pytest.fixture
def engine(saved):
    return tempra.load(saved)


@pytest.fixture
def cuda():
    from cuda.bindings import driver

    FIRST_GPU.driver.free_bytes()
    with FIRST_GPU.driver:
        _, context = driver.cuCtxGetCurrent()
    driver.cuCtxPushCurrent(context)
    yield driver
    driver.cuCtxPopCurrent()


def checked(results):
    assert not results[0], results[0]
    return results[-1]


def new_stream(cuda):
    return int(checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def delayed(stream):
    """Whatever is queued next is late, so that a use which does not wait for it goes wrong."""
    from tempra.runtime.drivers.cuda.direct import sleep

    sleep(stream, 50_000)
    return stream


@contextlib.contextmanager
def captured(cuda, stream):
    """It gives a function that replays the graph, in the strictest mode, which is PyTorch's."""
    mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    checked(cuda.cuStreamBeginCapture(stream, mode))
    try:
        yield lambda: checked(cuda.cuGraphLaunch(instance, delayed(stream)))
    finally:
        graph = checked(cuda.cuStreamEndCapture(stream))
    instance = checked(cuda.cuGraphInstantiate(graph, 0))


def on_gpu(array):
    tempra.copy(tensor := tempra.Tensor(array.shape, array.dtype, "cuda"), array)
    return tensor


def tensors(ids=IDS):
    return {"ids": on_gpu(ids)}, {"y": on_gpu(np.zeros((len(ids), 16), "f4"))}


def check(y, ids=IDS):
    assert_close({"y": y.numpy()}, onnx_runtime(LOOKUP.model(), {"ids": ids}))


def test_every_use_of_a_tensor_follows_the_work_that_was_queued_on_it(engine, cuda):
    context, streams = engine.context(), [new_stream(cuda) for _ in range(3)]
    feeds, outputs = tensors()
    here = tempra.Tensor((5, 16), "f4", pinned=True)
    for ids in (IDS + 1, IDS + 2, IDS + 3):
        tempra.copy(feeds["ids"], on_gpu(ids), stream=delayed(streams[0]))
        check(engine.run(feeds)["y"], ids)
        tempra.copy(feeds["ids"], on_gpu(ids - 1), stream=delayed(streams[0]))
        context.enqueue(feeds, outputs, stream=streams[1])
        check(outputs["y"].view((5, 16)), ids - 1)
        tempra.copy(feeds["ids"], ids)
        context.enqueue(feeds, outputs, stream=delayed(streams[1]))
        tempra.copy(here, outputs["y"], stream=streams[2])
        tempra.copy(feeds["ids"], 0 * ids)  # It must not overtake the run that reads it.
        check(here, ids)


def test_a_run_follows_the_default_streams_work_on_a_tensors_address(engine, cuda):
    feeds, new = tensors()[0], on_gpu(IDS + 1)
    engine.run(feeds)
    checked(cuda.cuMemcpyAsync(feeds["ids"].address, new.address, new.nbytes, delayed(0)))
    check(engine.run(feeds)["y"], IDS + 1)


def test_dlpack_orders_streams_in_both_directions(engine):
    torch = pytest.importorskip("torch")
    context, (feeds, outputs) = engine.context(), tensors()
    ids, ours, theirs = torch.from_dlpack(feeds["ids"]), torch.cuda.Stream(), torch.cuda.Stream()
    for turn in range(1, 4):
        with torch.cuda.stream(theirs):
            torch.cuda._sleep(50_000_000)
            ids.add_(1)
        check(engine.run(feeds)["y"], IDS + turn)
        context.enqueue(feeds, outputs, stream=delayed(ours.cuda_stream))
        with torch.cuda.stream(theirs):
            check(torch.from_dlpack(outputs["y"]).cpu(), IDS + turn)


def test_repeated_runs_follow_pytorchs_current_stream_and_keep_their_results_apart(engine):
    torch = pytest.importorskip("torch")
    ids, results = torch.from_numpy(IDS).cuda(), []
    for stream in [torch.cuda.default_stream(), torch.cuda.Stream()] * 2:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            ids.add_(1)
            engine.run({"ids": ids})  # The next run may take this result's memory.
            results.append(engine.run({"ids": ids})["y"])
    for turn, y in enumerate(results, 1):
        check(y, IDS + turn)
    check(engine.run({"ids": torch.cat([ids[:1], ids])[1:]})["y"], IDS + 4)  # It is misaligned.
    with pytest.raises(tempra.Error, match="no input 'other'"):
        engine.run({"ids": ids, "other": ids})
    with pytest.raises(tempra.Error, match="int64"):
        engine.run({"ids": ids.int()})


@pytest.mark.parametrize("earlier_runs", [0, 3])
@pytest.mark.parametrize("budget", [None, 0])
def test_a_run_can_be_captured(saved, cuda, earlier_runs, budget):
    engine, (feeds, outputs) = tempra.load(saved, weight_budget=budget), tensors()
    context, stream, result = engine.context(), new_stream(cuda), tensors()[1]["y"]
    for _ in range(earlier_runs):
        context.enqueue(feeds, outputs, stream=0)
    with captured(cuda, stream) as replay:
        raw = tempra.Tensor(5, "int64", "cuda", address=feeds["ids"].address)
        context.enqueue({"ids": raw}, outputs, stream=stream)
        tempra.copy(result, outputs["y"], stream=stream)
    context.run({"ids": np.zeros(60, int)})  # This outgrows the arena that the graph uses.
    for ids in (IDS + 1, IDS + 2):
        tempra.copy(feeds["ids"], ids)
        replay()
        check(result, ids)

    tempra.copy(feeds["ids"], IDS + 70)
    replay()
    with pytest.raises(tempra.Error, match="index 7"):
        context.synchronize()
    with pytest.raises(tempra.Error, match="CUDA graph"):
        engine.refit({"w": np.ones((16, 16), "f4")})
    context.close()
    engine.refit({"w": np.ones((16, 16), "f4")})


def test_a_recurrent_layer_can_be_captured_and_a_size_from_data_cannot(cuda):
    weights = {"w": f32[1, 8, 4].weight, "r": f32[1, 8, 8].weight}
    case = Case("y = RNN<hidden_size=8>(x, w, r)", x=f32["S", 2, 4], **weights)
    feeds, stream = case.feeds(), new_stream(cuda)
    expected = onnx_runtime(case.model(), feeds)
    recurrent, counting = (
        tempra.build(x.model(), device="cuda", optimization_level=0).context()
        for x in (case, Case("NonZero(x)", x=f32["S", 2, 4]))
    )
    x, y = on_gpu(feeds["x"]), on_gpu(0 * expected["y"])
    with captured(cuda, stream) as replay:
        recurrent.enqueue({"x": x}, {"y": y}, stream=stream)
        with pytest.raises(tempra.Error, match="cannot be captured"):
            counting.enqueue({"x": x}, {"y": tempra.Tensor}, stream=stream)
    replay()
    assert_close({"y": y.numpy()}, expected)


def test_finalizers_and_other_threads_runs_do_not_break_a_capture(saved, engine, cuda):
    context, stream, (feeds, outputs) = engine.context(), new_stream(cuda), tensors()
    garbage = [other := tempra.load(saved), other.context(), tempra.Tensor(9, "f4", pinned=True)]
    for _ in range(3):
        garbage[1].enqueue(*tensors(), stream=0)
    garbage.append(garbage)
    results, thread = [], threading.Thread(target=lambda: results.append(engine.run({"ids": IDS})))
    with captured(cuda, stream) as replay:
        context.enqueue(feeds, outputs, stream=stream)
        del garbage, other
        gc.collect()
        thread.start()
        thread.join()
    replay()
    check(outputs["y"])
    assert_close(results[0], {"y": outputs["y"].numpy()})


def test_another_threads_waits_for_the_device_fail_nothing(engine):
    stop, errors = threading.Event(), []

    def wait_for_the_device():
        try:
            while not stop.wait(1e-5):
                FIRST_GPU.driver.synchronize()
        except tempra.Error as error:
            errors.append(error)

    (thread := threading.Thread(target=wait_for_the_device)).start()
    try:
        for ids in (np.arange(size) % 10 for size in range(1, 30)):
            results = [engine.run({"ids": ids}) for _ in range(3)]  # The second makes a graph.
            assert_close(results[-1], onnx_runtime(LOOKUP.model(), {"ids": ids}))
    finally:
        stop.set()
        thread.join()
    assert not errors


def test_a_fault_reaches_the_next_enqueue_or_the_reader_of_the_result(engine, cuda):
    context, stream = engine.context(), new_stream(cuda)
    bad, good = tensors(IDS + 70), tensors()
    context.enqueue(*bad, stream=stream)
    checked(cuda.cuStreamSynchronize(stream))
    with pytest.raises(tempra.Error, match=r"(?s)index 7.*earlier call of enqueue"):
        context.enqueue(*good, stream=stream)
    context.enqueue(*bad, stream=stream)
    with pytest.raises(tempra.Error, match="index 7"):
        bad[1]["y"].numpy()
    context.enqueue(*good, stream=stream)
    check(good[1]["y"])


def test_shapes_take_turns_in_one_table_with_and_without_graphs(engine, cuda):
    context, stream = engine.context(), new_stream(cuda)
    cases = [np.arange(turn, turn + size) % 10 for turn in range(5) for size in (40, 3, 17)]
    runs = [tensors(ids) for ids in cases]
    for feeds, outputs in runs:
        context.enqueue(feeds, outputs, stream=stream)
    for (_, outputs), ids in zip(runs, cases, strict=True):
        check(outputs["y"], ids)


def test_a_copy_between_two_gpus_follows_the_work_on_both(cuda):
    if len(tempra.devices()) < 3:
        pytest.skip("needs two GPUs")
    source, target = on_gpu(0 * IDS), tempra.Tensor(5, "int64", "cuda:1")
    tempra.copy(source, on_gpu(IDS), stream=delayed(new_stream(cuda)))
    tempra.copy(target, source)
    np.testing.assert_equal(target.numpy(), IDS)


def test_a_stage_with_no_work_launches_nothing(engine):
    for _ in range(3):
        assert engine.run({"ids": IDS[:0]})["y"].shape == (0, 16)
