"""What only a real GPU can show: tuning, graphs, streams and DLPack."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tempra
from support.cases import Case, assert_close, f32, i64, onnx_runtime

pytestmark = pytest.mark.gpu

CASE = Case(
    "e = Gather(table, ids); s = Add(e, x); h = MatMul(s, w); y0 = Relu(h); "
    "n = LayerNormalization(y0, g); y1 = MatMul(n, w)",
    ids=i64["N", "S"].between(0, 50),
    x=f32["N", "S", 64],
    table=f32[50, 64].weight,
    w=f32[64, 64].weight,
    g=f32[64].weight,
)
PROFILES = [{"N": (1, 2, 4), "S": (1, 7, 64)}, {"N": (1, 64, 128), "S": (1, 64, 64)}]


@pytest.fixture(scope="module")
def engine():
    return tempra.build(CASE.model(), device="cuda", profiles=PROFILES, optimization_level=1)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def on_gpu(torch, feeds):
    return {name: torch.from_numpy(x).cuda() for name, x in feeds.items()}


def on_host(tensors):
    return {name: x.cpu().numpy() for name, x in tensors.items()}


def expected(feeds):
    return onnx_runtime(CASE.model(), feeds)


def test_device_inputs_give_device_outputs_that_outlive_the_run(engine, torch):
    results = [engine.run(on_gpu(torch, CASE.feeds(run))) for run in range(3)]
    assert_close({name: x.numpy() for name, x in results[0].items()}, expected(CASE.feeds(0)))
    tensors = [{name: torch.from_dlpack(x) for name, x in result.items()} for result in results]
    del results
    gc.collect()
    for run, result in enumerate(tensors):
        assert result["y0"].is_cuda
        assert_close(on_host(result), expected(CASE.feeds(run)))


def test_results_can_be_fed_back(engine, torch):
    feeds = CASE.feeds()
    first = engine.run(on_gpu(torch, feeds))["y1"]
    second = engine.run(feeds | {"x": first})
    assert_close({k: x.numpy() for k, x in second.items()}, expected(feeds | {"x": first.numpy()}))


def test_queued_runs_each_keep_their_own_addresses(engine, torch):
    context, streams = engine.context(), [torch.cuda.Stream() for _ in range(2)]
    feeds = [CASE.feeds(n % 3) | {"x": CASE.feeds(n % 3)["x"] + n} for n in range(24)]
    inputs = [on_gpu(torch, feed) for feed in feeds]
    outputs = [{name: torch.full_like(x["x"], torch.nan) for name in ("y0", "y1")} for x in inputs]
    torch.cuda.synchronize()
    for n, pair in enumerate(zip(inputs, outputs, strict=True)):
        context.enqueue(*pair, stream=streams[n // 12].cuda_stream)
    context.synchronize()
    for feed, result in zip(feeds, outputs, strict=True):
        assert_close(on_host(result), expected(feed))


def test_misaligned_tensors_work_and_strided_ones_are_refused(engine, torch):
    feeds = CASE.feeds()
    inputs = on_gpu(torch, feeds)
    shifted = [
        torch.empty(inputs["x"].numel() + 1).cuda()[1:].view_as(inputs["x"]) for _ in range(3)
    ]
    outputs = dict(zip(("y0", "y1"), shifted[1:], strict=True))
    engine.context().run(inputs | {"x": shifted[0].copy_(inputs["x"])}, outputs)
    assert_close(on_host(outputs), expected(feeds))
    with pytest.raises(tempra.Error, match="'x' is not contiguous"):
        engine.run(inputs | {"x": inputs["x"].transpose(0, 1)})
    with pytest.raises(tempra.Error, match="'x' must be float32"):
        engine.run(inputs | {"x": inputs["x"].half()})


def test_a_queued_fault_is_raised_by_synchronize(engine, torch):
    context, inputs = engine.context(), on_gpu(torch, CASE.feeds())
    inputs["ids"][1, 2] = 77
    context.enqueue(inputs, {name: torch.empty_like(inputs["x"]) for name in ("y0", "y1")})
    with pytest.raises(tempra.Error, match="'node0': index 77"):
        context.synchronize()
    assert_close(context.run(CASE.feeds()), expected(CASE.feeds()))


def test_closing_waits_for_a_run_whose_stream_is_gone(engine, torch):
    from cuda.bindings import driver

    inputs = on_gpu(torch, feeds := CASE.feeds())
    outputs = {name: torch.zeros_like(inputs["x"]) for name in ("y0", "y1")}
    torch.cuda.synchronize()
    _, stream = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    with engine.context() as context:
        with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
            torch.cuda._sleep(200_000_000)
        context.enqueue(inputs, outputs, stream=int(stream))
        driver.cuStreamDestroy(stream)
    assert_close(on_host(outputs), expected(feeds))


def test_more_shapes_than_are_cached_from_many_threads(engine):
    def check(number):
        rng = np.random.default_rng(number)
        sizes = {"N": int(rng.integers(1, 100)), "S": int(rng.integers(1, 64))}
        feeds = {name: x.draw(rng, sizes) for name, x in CASE.inputs.items()}
        assert_close(engine.run(feeds), expected(feeds))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, range(210)))


def test_a_timing_cache_repeats_a_build_without_timing(tmp_path, monkeypatch):
    def built(name):
        options = {
            "precision": "fp16",
            "profiles": PROFILES[1:],
            "timing_cache": tmp_path / "timings",
        }
        tempra.build(CASE.model(), device="cuda", **options).save(tmp_path / name)
        return (tmp_path / name).read_bytes()

    first = built("first")
    monkeypatch.delattr("tempra.runtime.drivers.cuda.bench.GpuBench.seconds")
    assert built("second") == first
    assert_close(tempra.load(first).run(CASE.feeds()), expected(CASE.feeds()), is_rough=True)


def test_an_engine_moves_between_the_devices(engine, tmp_path):
    engine.save(tmp_path / "gpu.engine")
    on_cpu = tempra.load(tmp_path / "gpu.engine", device="cpu")
    assert_close(on_cpu.run(CASE.feeds()), expected(CASE.feeds()))
    tempra.build(CASE.model(), device="cpu", optimization_level=0).save(tmp_path / "cpu.engine")
    moved = tempra.load(tmp_path / "cpu.engine", device="cuda")
    assert moved.device == "cuda:0"
    assert_close(moved.run(CASE.feeds()), expected(CASE.feeds()))


def test_a_decoder_feeds_back_without_waiting_for_the_whole_gpu(monkeypatch):
    case = Case(
        "h = MatMul(x, w); y0 = Concat<axis=0>(past, h); e = Softmax<axis=0>(y0); "
        "y1 = MatMul(e, w)",
        x=f32[1, 64],
        past=f32["S", 64],
        w=f32[64, 64].weight,
    )
    engine = tempra.build(case.model(), device="cuda", optimization_level=0)
    tokens, past = np.random.default_rng(0).random((200, 1, 64), "f4"), np.zeros((0, 64), "f4")
    cache, slow_calls = tempra.Tensor((0, 64), "float32", "cuda"), []
    for step, token in enumerate(tokens):
        if step == 3:
            gc.collect()
            for name in ("cuMemAlloc", "cuCtxSynchronize"):
                monkeypatch.setattr(f"cuda.bindings.driver.{name}", slow_calls.append)
        results = engine.run({"x": token, "past": cache})
        cache = results["y0"]
    monkeypatch.undo()
    assert not slow_calls
    for token in tokens:
        expected = onnx_runtime(case.model(), {"x": token, "past": past})
        past = expected["y0"]
    assert_close({name: x.numpy() for name, x in results.items()}, expected)


def test_a_dropped_result_is_not_reused_while_its_borrower_has_work_queued(engine, torch):
    inputs = on_gpu(torch, CASE.feeds())
    others = inputs | {"x": inputs["x"] + 1}
    with torch.cuda.stream(torch.cuda.Stream()):
        borrowed = torch.from_dlpack(engine.run(inputs)["y1"])
        copied = torch.empty_like(borrowed)
        torch.cuda._sleep(10**8)
        copied.copy_(borrowed)
        del borrowed
    _kept = [engine.run(others) for _ in range(3)]
    torch.cuda.synchronize()
    assert_close({"y1": copied.cpu().numpy()}, {"y1": expected(CASE.feeds())["y1"]})


@pytest.mark.parametrize("names_stream", [False, True])
def test_an_asynchronous_run_follows_the_callers_stream(engine, torch, names_stream):
    feeds, stream = CASE.feeds(), torch.cuda.Stream()
    inputs = on_gpu(torch, feeds)
    late = torch.zeros_like(inputs["x"])
    raw = tempra.Tensor(late.shape, "float32", "cuda", address=late.data_ptr())
    engine.run(inputs)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        late.copy_(inputs["x"])
        if names_stream:
            future = engine.run_async(feeds | {"x": raw}, stream=stream.cuda_stream)
        else:
            future = engine.run_async(inputs | {"x": late})
    assert_close({name: x.numpy() for name, x in future.result().items()}, expected(feeds))


@pytest.mark.parametrize("budget", [None, 0])
def test_raw_pointers_and_pinned_copies_on_the_callers_stream(engine, torch, budget):
    context = tempra.load(engine.to_bytes(), weight_budget=budget).context()
    feeds, handle = CASE.feeds(), torch.cuda.Stream().cuda_stream
    memory = [torch.empty(2**12, device="cuda") for _ in range(4)]
    like = feeds | expected(feeds)
    there = {
        name: tempra.Tensor(x.shape, x.dtype, "cuda", address=room.data_ptr())
        for (name, x), room in zip(like.items(), memory, strict=True)
    }
    here = {name: tempra.Tensor(x.shape, x.dtype, pinned=True) for name, x in like.items()}
    for name, x in feeds.items():
        tempra.copy(here[name], x)
        tempra.copy(there[name], here[name], stream=handle)
    outputs = {name: there.pop(name) for name in ("y0", "y1")}
    for _ in range(3):
        context.enqueue(there, outputs, stream=handle)
    for name, tensor in outputs.items():
        tempra.copy(here[name], tensor, stream=handle)
    context.synchronize()
    assert_close({name: here[name].numpy() for name in outputs}, expected(feeds))
    with pytest.raises(tempra.Error, match="not all memory of cuda:0"):
        tempra.Tensor(4, "float32", "cuda", address=feeds["x"].ctypes.data)


def test_a_layout_that_was_accepted_does_not_excuse_a_wrong_one(engine, torch):
    context, inputs = engine.context(), on_gpu(torch, CASE.feeds())
    outputs = {name: torch.empty_like(inputs["x"]) for name in ("y0", "y1")}
    torch.cuda.synchronize()
    context.enqueue(inputs, outputs, stream=0)
    for wrong, message in [
        (outputs["y1"].half(), "float16"),
        (outputs["y1"].cpu(), "'y1'"),
        (outputs["y1"][:1], "for these inputs"),
        (inputs["x"], "shares memory with 'x'"),
    ]:
        with pytest.raises(tempra.Error, match=message):
            context.enqueue(inputs, outputs | {"y1": wrong}, stream=0)
    context.synchronize()
    assert_close(on_host(outputs), expected(CASE.feeds()))


def test_a_script_runs_again_and_again_on_device_tensors(torch):
    case = Case("y0 = NonZero(x); y1 = Identity(x)", x=i64[3, 500].between(0, 2))
    engine, rng = tempra.build(case.model(), device="cuda"), np.random.default_rng(0)
    inputs = [(rng.random((3, 500)) < share).astype(np.int64) for share in (0.5, 0.1, 0, 0.5, 0.5)]
    results = [engine.run(on_gpu(torch, {"x": x})) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result["y0"].numpy(), np.nonzero(x))
        np.testing.assert_array_equal(result["y1"].numpy(), x)
