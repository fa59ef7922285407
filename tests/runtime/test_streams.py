"""Streams, events and futures, and the recorder of their errors."""

import asyncio
import gc
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
from runtime_models import LAYERS, run_script

import tempra
from support.cases import assert_close, onnx_runtime

BAD = {"ids": np.array([[1, 300]])}


def test_work_is_done_in_order_and_an_error_reaches_only_its_future(engine):
    with tempra.Stream() as stream:
        order, feeds = [], [LAYERS.feeds(0), BAD, [], LAYERS.feeds(1)]
        futures = [engine.run_async(x, stream=stream) for x in feeds]
        for future in futures:
            future.add_done_callback(order.append)
        stream.synchronize()
        assert order == futures
    for n in (0, 3):
        assert_close(futures[n].result(), onnx_runtime(LAYERS.model(), feeds[n]))
    assert "index 300" in str(futures[1].exception())
    assert "mapping" in str(futures[2].exception())
    with pytest.raises(tempra.Error, match="closed"):
        engine.run_async(feeds[0], stream=stream)


def test_copies_and_runs_follow_each_other_on_a_stream(device, engine):
    context, stream, feeds = engine.context(), tempra.Stream(), LAYERS.feeds()
    ids = tempra.Tensor(feeds["ids"].shape, "int64", device)
    y0 = engine.outputs_for({"ids": ids.shape})["y0"]
    there, back = tempra.Tensor(y0.shape, y0.dtype, device), np.empty(y0.shape, y0.dtype)
    stream.copy(ids, feeds["ids"])
    context.run_async({"ids": ids}, {"y0": there}, stream=stream)
    stream.copy(back, there).result()
    np.testing.assert_equal(back, engine.run(feeds)["y0"])


def test_an_event_holds_another_stream_back():
    first, second, gate, done = tempra.Stream(), tempra.Stream(), Future(), []
    first.wait(gate)
    first.submit(done.append, "first")
    second.wait(event := first.record())
    second.submit(done.append, "second")
    assert second.submit(done.append, "cancelled").cancel()
    later = second.record()
    assert tempra.Stream().submit(list, done).result() == []
    gate.cancel()
    assert later.result() >= event.result()
    assert done == ["first", "second"]


def test_futures_can_be_awaited(engine):
    async def main():
        runs = (engine.run_async(x) for x in (LAYERS.feeds(), BAD))
        return await asyncio.gather(*runs, return_exceptions=True)

    good, bad = asyncio.run(main())
    np.testing.assert_equal(good, engine.run(LAYERS.feeds()))
    assert isinstance(bad, tempra.Error)


def test_streams_are_limited_and_free_their_threads():
    gc.collect()
    streams = []
    with pytest.raises(tempra.Error, match="1,000 streams"):
        streams.extend(tempra.Stream() for _ in range(1001))
    assert len(streams) > 990  # other tests' engines may hold a few
    streams.pop().close()
    worker = tempra.Stream().submit(threading.current_thread).result()
    worker.join(30)
    assert not worker.is_alive()


def test_mistakes_with_streams_are_named(engine):
    stream = tempra.Stream()
    assert "same stream" in str(stream.submit(stream.synchronize).exception())
    with pytest.raises(tempra.Error, match="an event or a future"):
        stream.wait(3)
    with pytest.raises(tempra.Error, match="is not a stream"):
        engine.run_async(LAYERS.feeds(), stream="default")


def test_a_recorder_keeps_each_error_of_every_thread_once(engine):
    with tempra.ErrorRecorder() as errors, tempra.ErrorRecorder(capacity=3) as few:
        with ThreadPoolExecutor(4) as pool:
            raised = [pool.submit(engine.run, BAD) for _ in range(40)]
        assert all(future.exception() for future in raised)
        assert engine.context().run_async({"ids": np.zeros((9, 9), int)}).exception()
        assert [error.code for error in errors] == ["input"] * 40 + ["shape"]
        assert "index 300" in errors[0].message
        assert (len(few), few.has_overflowed, errors.has_overflowed) == (3, True, False)
        few.clear()
        assert (len(few), few.has_overflowed) == (0, False)
    assert engine.run_async(BAD).exception()
    assert len(errors) == 41
    with pytest.raises(tempra.Error, match="capacity"):
        tempra.ErrorRecorder("many")


def test_a_build_can_be_cancelled():
    phases = []
    with tempra.ErrorRecorder() as errors, pytest.raises(tempra.Error, match="while compiling"):
        tempra.build(
            LAYERS.model(),
            optimization_level=0,
            progress=lambda phase, done, total: phases.append(phase) or phase != "compiling",
        )
    assert (phases.count("compiling"), errors[0].code) == (1, "cancelled")


def test_closing_a_context_fails_the_work_that_is_left(engine):
    context, stream, gate = engine.context(), tempra.Stream(), Future()
    before = context.run_async(LAYERS.feeds(), stream=stream)
    stream.wait(gate)
    after = context.run_async(LAYERS.feeds(), stream=stream)
    before.result()
    context.close()
    context.close()
    gate.set_result(None)
    assert "the context is closed" in str(after.exception())


def test_the_interpreter_exits_with_work_in_flight(saved):
    script = """
        from concurrent.futures import Future
        streams = [tempra.Stream() for _ in range(4)]
        streams[0].wait(Future())
        futures = [engine.run_async(feeds, stream=x) for x in streams for _ in range(1000)]
        futures[1000].result()
    """
    run_script(saved, script)


def test_a_thread_that_outlives_the_main_one_keeps_its_streams(saved):
    script = """
        import time
        from concurrent.futures import Future
        stream, gate, queued, order = tempra.Stream(), Future(), threading.Event(), []

        def go_on():
            stream.wait(gate)
            early = stream.submit(order.append, "early")
            queued.set()
            time.sleep(0.5)  # The main thread ends.
            late = [stream.submit(order.append, "late"), engine.run_async(feeds, stream=stream)]
            assert not early.done()
            gate.set_result(None)
            assert (late[1].result()["y0"] == first).all()
            assert order == ["early", "late"]

        threading.excepthook = lambda _: os._exit(2)
        threading.Thread(target=go_on).start()
        queued.wait()
    """
    run_script(saved, script)


def test_a_child_forked_with_work_in_flight_carries_on(saved):
    script = """
        context, stream = engine.context(), tempra.Stream()
        inside, forked = threading.Event(), threading.Event()

        def allocate(shape, dtype):  # so the fork comes in the middle of a run
            inside.set()
            forked.wait()
            return np.empty(shape, dtype)

        futures = [context.run_async(feeds, {"y0": allocate}, stream=stream) for _ in range(3)]
        inside.wait()
        if os.fork() == 0:
            assert "parent process" in str(futures[-1].exception())
            stream.synchronize()
            again = context.run_async(feeds, stream=stream)
            if engine.device == "cpu":
                assert (again.result()["y0"] == first).all()
            else:
                assert "spawn" in str(again.exception())
            sys.exit()
        forked.set()
        assert os.wait()[1] == 0
        assert (futures[-1].result()["y0"] == first).all()
    """
    run_script(saved, script)
