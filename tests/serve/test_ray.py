"""Serving and scoring on Ray clusters that the tests start, on localhost."""

import http.client
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from serving import (
    LOOKUP,
    as_json,
    check_lookup,
    check_with_nvidias_client,
    from_json,
    lookup_feeds,
    posted,
    running,
)

import tempra
from support.commands import COMMAND, environment, in_process, model_of, write_model

INFER = "/v2/models/lookup/infer"


@pytest.fixture
def offline():
    """Variables that send any request for another host to a socket of ours, which must get none."""
    with socket.create_server(("127.0.0.1", 0)) as trap:
        url = f"http://127.0.0.1:{trap.getsockname()[1]}"
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        yield proxies | {name.upper(): value for name, value in proxies.items()}
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


@contextmanager
def two_nodes(variables):
    command = [sys.executable, Path(__file__).with_name("ray_cluster.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(**variables), **pipes) as cluster:

        def tell(*words):
            print(json.dumps(words), file=cluster.stdin, flush=True)
            return json.loads(cluster.stdout.readline())

        yield *json.loads(cluster.stdout.readline()), tell


def until(condition, workers):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        for worker in filter(Future.done, workers):
            worker.result()
        time.sleep(0.2)


PLUGIN = """
from tempra import plugins

@plugins.function("Triple")
def triple(x):
    return 3 * x
"""


def test_a_bare_ray_starts_its_own_cluster_and_ships_plugins(tmp_path, offline):
    (tmp_path / "mine.py").write_text(PLUGIN)
    custom = "g (float[n] x) => (float[n] y) { y = Triple(x) }"
    options = [write_model(tmp_path / "custom.onnx", custom), "--plugins", tmp_path / "mine.py"]
    with running(
        "--ray", write_model(tmp_path / "lookup.onnx", LOOKUP), *options, "--max-body=1K", **offline
    ) as server:
        check_with_nvidias_client(server)
        _, text = server.ask("/v2/models/custom/infer", as_json({"x": np.float32([1, 2])}))
        assert from_json(text)["y"].tolist() == [3, 6]
        assert server.ask(INFER, "{")[0] == 400
        assert server.ask(INFER, " " * 2000)[0] == 413
        with server.send(posted("lookup", b"", announced=2**40)) as unsent:
            assert b" 413 " in unsent.recv(100)
        assert server.metric("tempra_requests_total", status="413") == 0  # The proxy refused them.


def test_two_nodes_survive_a_killed_replica_and_score_a_data_set(tmp_path, offline):
    """The engine is for a processor that neither node has, and its file is gone once it is sent."""
    path = tmp_path / "lookup.engine"
    foreign = "neon" if os.uname().machine == "x86_64" else "avx2"
    engine = tempra.build(model_of(LOOKUP), target=foreign, profiles=[{"batch": (1, 2, 8)}])
    engine.save(path)
    statuses, finished = Counter(), threading.Event()

    def client(number):
        for seed in range(number * 10**6, (number + 1) * 10**6):
            if finished.is_set():
                return
            feeds = lookup_feeds(seed)
            try:
                status, text = server.ask(INFER, as_json(feeds))
            except http.client.IncompleteRead:  # the replica died in the middle of its answer
                status = 503
            assert status in (200, 503), text
            if status == 200:
                check_lookup(feeds, from_json(text))
            statuses[status] += 1
            time.sleep(0.3)  # leaves the new replica most of the processor

    def answering():
        return {x.labels["replica"] for x in server.samples("tempra_requests_total")}

    with two_nodes(offline) as (address, variables, tell):
        options = ["--ray", address, "--replicas=2", "--max-wait-ms=50"]
        with running(path, *options, **variables) as server, ThreadPoolExecutor(4) as pool:
            second = [*COMMAND, "serve", path, "--port=0", *options]
            done = subprocess.run(
                second, env=environment(**variables), capture_output=True, timeout=300
            )
            assert (done.returncode, b"another `tempra serve`" in done.stderr) == (2, True)
            path.unlink()
            check_with_nvidias_client(server)
            before = tell("nodes_of_replicas")
            assert len(set(before.values())) == 2
            clients = [pool.submit(client, number) for number in range(4)]
            try:
                until(lambda: statuses[200] > 12, clients)
                tell("kill", next(iter(before)))
                until(lambda: answering() - {name.rpartition("#")[2] for name in before}, clients)
            finally:
                finished.set()
            for outcome in clients:
                outcome.result()
            assert len(tell("nodes_of_replicas")) == 2

        engine.save(path)
        rows = [{"key": n, "ids": [n % 4, n // 10], "gain": n + 0.5} for n in range(30)]
        scored = sorted(tell("score", str(path), rows), key=lambda row: row["key"])
    feeds = {name: np.array([row[name] for row in rows]) for name in ("ids", "gain")}
    check_lookup(feeds, {x: np.float32([row[x] for row in scored]) for x in ("rows", "total")})


def test_an_address_with_no_cluster_is_refused_at_once(tmp_path):
    model = write_model(tmp_path / "lookup.onnx", LOOKUP)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = in_process("serve", model, "--ray", f"127.0.0.1:{unused.getsockname()[1]}")
    assert (done.returncode, "cannot join a Ray cluster" in done.stderr) == (2, True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray has many on import.
@pytest.mark.parametrize("running", [{"applications": {"other": None}}, {"proxies": {"a": "OK"}}])
def test_a_server_for_localhost_does_not_join_proxies_that_may_be_public(running, monkeypatch):
    from ray.serve.schema import ServeStatus

    from tempra.serve import replicas

    monkeypatch.setattr(replicas.serve, "status", lambda: ServeStatus(**running))
    with pytest.raises(tempra.Error, match="beyond localhost"):
        replicas._check_running_serve("127.0.0.1")
    replicas._check_running_serve("0.0.0.0")
