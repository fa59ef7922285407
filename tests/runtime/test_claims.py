"""Devices, and the clusters that threads claim of them."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime_models import LAYERS, run_script

import tempra
from tempra.runtime.claims import share_of
from tempra.runtime.devices import Device


@pytest.fixture(autouse=True)
def count(device):
    (info,) = (x for x in tempra.devices() if x.name in (device, f"{device}:0"))
    if len(info.clusters) < 2:
        pytest.skip("needs two clusters")
    yield len(info.clusters)
    tempra.finish()


def elsewhere(function, *arguments, name="other"):
    with ThreadPoolExecutor(1, name) as pool:
        return pool.submit(function, *arguments).result()


def test_the_cpus_clusters_divide_its_cores():
    cpu = tempra.devices()[0]
    assert (cpu.name, sum(cpu.clusters)) == ("cpu", len(os.sched_getaffinity(0)))
    assert cpu.memory_bytes > 2**28


def test_a_conflict_names_the_holder(device):
    held = elsewhere(tempra.claim, device, 0, name="camera")
    with pytest.raises(tempra.Error, match=r"clusters \[0, 1\].*'camera_0' holds clusters \[0\]"):
        tempra.claim(device, [1, 0])
    with tempra.claim(device, 1), pytest.raises(tempra.Error, match="'MainThread' holds"):
        held.release() or tempra.claim(device, 0)
    held.release()
    with tempra.claim(device) as everything:
        assert everything.clusters[:2] == (0, 1)


@pytest.mark.parametrize("clusters", [-1, 99, [], "0", 0.5])
def test_bad_clusters_are_named(device, clusters):
    with pytest.raises(tempra.Error, match=r"(?s)not clusters of .*choose from \[0, 1"):
        tempra.claim(device, clusters)


def test_a_thread_uses_its_own_claim_or_the_main_threads_or_what_is_left(device, count, engine):
    def share(clusters=None):
        if clusters is None:
            return share_of(Device.named(device))
        with tempra.claim(device, clusters), tempra.Stream() as stream:
            return share(), stream.submit(share).result()

    with tempra.claim(device, 0):
        assert (share(), elsewhere(share), elsewhere(share, 1)) == ((0,), (0,), ((1,), (1,)))
    assert share() is None
    with elsewhere(tempra.claim, device, 0):
        assert share() == tuple(range(1, count))
    with elsewhere(tempra.claim, device), pytest.raises(tempra.Error, match=r"no cluster.*other_0"):
        engine.run(LAYERS.feeds())


def test_threads_run_side_by_side_on_their_claims(device, engine):
    context, feeds, together = engine.context(), LAYERS.feeds(), threading.Barrier(2, timeout=30)
    expected = context.run(feeds)

    def work(cluster):
        with tempra.claim(device, cluster):
            together.wait()
            return [run(feeds) for run in (engine.run, context.run) * 10]

    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_equal(list(pool.map(work, (0, 1))), [[expected] * 20] * 2)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_claim_confines_the_caller_and_its_workers(saved):
    script = """
        from tempra.runtime.drivers.cpu import executable
        cores, tasks = os.sched_getaffinity(0), lambda: set(os.listdir("/proc/self/task"))
        # A machine of two cores has no cluster with room for a worker, so one is made up.
        mine = frozenset({max(cores), 1023})
        executable.core_clusters = lambda most: [None, mine]
        before, stop = tasks(), threading.Event()

        def work():
            with tempra.claim("cpu", 1):
                while not stop.is_set():
                    assert (engine.run(feeds)["y0"] == first).all()
            assert os.sched_getaffinity(0) == cores

        (thread := threading.Thread(target=work)).start()
        while {max(cores)} != os.sched_getaffinity(thread.native_id) or len(tasks() - before) < 2:
            time.sleep(0.001)
        (worker,) = tasks() - before - {str(thread.native_id)}
        stop.set()
        assert os.sched_getaffinity(int(worker)) == {max(cores)}
    """
    run_script(saved, script)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_each_process_has_its_own_claims(saved):
    script = """
        tempra.claim("cpu")
        if os.fork() == 0:
            with tempra.claim("cpu", 0):
                os._exit(int((engine.run(feeds)["y0"] != first).any()))
        assert os.wait()[1] == 0
    """
    run_script(saved, script)


def test_init_and_finish_can_be_repeated(device, engine):
    for _ in range(2):
        tempra.init()
        tempra.init()
        tempra.claim(device)
        future = engine.run_async(LAYERS.feeds())
        tempra.finish()
        assert future.done()
        tempra.finish()
        np.testing.assert_equal(engine.run(LAYERS.feeds()), future.result())
