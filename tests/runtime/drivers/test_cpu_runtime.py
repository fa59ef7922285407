"""Threads, processes, memory and errors."""

import ctypes
import gc
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import tempra
from support.cases import Case, assert_close, f32, i64, onnx_runtime
from tempra.runtime.drivers.cpu.thread_pool import Job
from tempra.runtime.execution.runner import MOST_SHAPES

NETWORK = Case(
    "a = MatMul(x, v); b = Softmax(a); MatMul(b, w)",
    sizes=[{"S": rows} for rows in (500, 3, 130, 257)],
    x=f32["S", 64],
    v=f32[64, 200].weight,
    w=f32[200, 72].weight,
)
IN_A_NEW_PROCESS = """
import os, sys, threading, time
import numpy as np
import tempra
engine = tempra.load(sys.argv[1], threads=4)
feeds = {"x": np.ones((500, 64), np.float32)}
first = engine.run(feeds)["y"]
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("cpu") / "network.engine"
    tempra.build(NETWORK.model(), device="cpu").save(path)
    return path


def run_script(saved, script):
    command = [sys.executable, "-c", IN_A_NEW_PROCESS + textwrap.dedent(script), saved]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 0, done.stderr


def test_many_callers_share_the_team(saved):
    engines = [tempra.load(saved, threads=threads) for threads in (1, 3, 8)]
    feeds = [NETWORK.feeds(run) for run in range(4)]
    expected = [onnx_runtime(NETWORK.model(), x) for x in feeds]

    def call(number):
        assert_close(engines[number % 3].run(feeds[number % 4]), expected[number % 4])

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(call, range(600)))


def test_a_forked_child_gets_workers_of_its_own(saved):
    script = """
        if os.fork() == 0:
            same = (engine.run(feeds)["y"] == first).all()
            has_workers = len(os.listdir("/proc/self/task")) >= 4
            os._exit(0 if same and has_workers else 1)
        assert os.wait()[1] == 0
        assert (engine.run(feeds)["y"] == first).all()
    """
    run_script(saved, script)


def test_the_interpreter_exits_in_the_middle_of_a_run(saved):
    script = """
        def forever():
            while True:
                engine.run(feeds)
                started.set()
        started = threading.Event()
        threading.Thread(target=forever, daemon=True).start()
        started.wait()
    """
    run_script(saved, script)


def test_workers_outlive_their_first_engine_and_fall_asleep(saved):
    script = """
        del engine
        assert (tempra.load(sys.argv[1], threads=4).run(feeds)["y"] == first).all()

        def awake():
            paths = [f"/proc/self/task/{task}/stat" for task in os.listdir("/proc/self/task")]
            return [open(path).read().rpartition(")")[2].split()[0] for path in paths].count("R")

        while awake() > 1:
            time.sleep(0.01)
        assert (tempra.load(sys.argv[1], threads=4).run(feeds)["y"] == first).all()
    """
    run_script(saved, script)


@pytest.mark.parametrize(("depth", "threads"), [(4096, 2), (4, 1)], ids=["long", "tiny"])
def test_a_lone_product_of_few_blocks_is_shared_unless_it_is_tiny(depth, threads):
    case = Case("MatMul(x, w)", x=f32[40, depth], w=f32[depth, 128].weight)
    engine, asked = tempra.build(case.model(), device="cpu", threads=2), []

    def note_threads(job):
        asked.append(ctypes.c_int64.from_address(job.address).value)  # It is a job's first word.

    with mock.patch.object(Job, "run", note_threads):
        engine.run(case.feeds(0))
    assert asked == [threads]


def test_engines_in_reference_cycles_are_collected(saved):
    for _ in range(5):
        cycle = [tempra.load(saved)]
        cycle.append(cycle)
        cycle[0].run(NETWORK.feeds())
        engine = weakref.ref(cycle[0])
        del cycle
        gc.collect()
        assert engine() is None


def test_a_context_keeps_a_bounded_number_of_shapes(saved):
    context, feeds = tempra.load(saved).context(), NETWORK.feeds()
    expected = onnx_runtime(NETWORK.model(), feeds)["y"]
    for rows in (1, 2, 1, 400, 2, *range(100), 1):
        assert_close(context.run({"x": feeds["x"][:rows]}), {"y": expected[:rows]})
    assert len(context._inner.runner.plans) == MOST_SHAPES


def test_feeds_in_any_layout(saved):
    engine, x = tempra.load(saved), NETWORK.feeds(1)["x"]
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for feed in (np.asfortranarray(x), unaligned, x.astype(">f4"), x.tolist()):
        np.testing.assert_equal(engine.run({"x": feed}), engine.run({"x": x}))


def test_a_bad_index_leaves_the_context_usable():
    case = Case("Gather(table, i)", table=f32[10, 300].weight, i=i64["S"])
    context = tempra.build(case.model(), device="cpu", threads=4).context()
    indices = np.arange(5000) % 10
    with pytest.raises(tempra.Error, match=r"index 12345678901 .* size 10"):
        context.run({"i": np.where(np.arange(5000) == 4321, 12345678901, indices)})
    assert_close(context.run({"i": indices}), onnx_runtime(case.model(), {"i": indices}))


@pytest.mark.parametrize("where", ["output", "activations"])
def test_running_out_of_memory_is_an_error(where, tmp_path, saved):
    text = "p = MatMul(a, b); MatMul(p, a)" if where == "activations" else "MatMul(a, b)"
    case = Case(text, a=f32["S", 2], b=f32[2, "S"])
    tempra.build(case.model(), device="cpu").save(tmp_path / "outer.engine")
    script = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))
        engine, a = tempra.load({str(tmp_path / "outer.engine")!r}), np.ones((10**6, 2), "f4")
        try:
            engine.run({{"a": a, "b": a.T}})
        except tempra.Error as error:
            assert "not enough memory" in str(error) and {where!r} in str(error), error
        else:
            sys.exit(1)
        assert engine.run({{"a": a[:3], "b": a[:3].T}})["y"].all()
    """
    run_script(saved, script)
