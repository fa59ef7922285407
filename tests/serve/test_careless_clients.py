"""What careless clients can make a server hold, and front ends that die."""

import http.client
import json
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest
import tritonclient.http as triton
from serving import as_json, from_json, infer, posted, running, until

from support.commands import write_model

OUTER = """
outer (float[n] x) => (float[n, n] table, float total) <int64[1] one = {1}>
{ column = Unsqueeze(x, one)  table = Mul(column, x)  total = ReduceSum<keepdims = 0>(x) }"""

# Its products are activations, which the engine keeps for the next run.
SQUARES = """
squares (float[n, 1] x) => (float[n, 1] y)
{ row = Transpose(x)  table = MatMul(x, row)  kept = Relu(table)  y = MatMul(kept, x) }"""

FILL = "fill (int64[1] n) => (float[k] y) { y = ConstantOfShape(n) }"
INFER = "/v2/models/outer/infer"
SMALL = as_json({"x": np.float32([1, 2])})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    graphs = {"outer": OUTER, "squares": SQUARES, "fill": FILL}
    return [write_model(folder / f"{name}.onnx", graph) for name, graph in graphs.items()]


@pytest.fixture(scope="module")
def server(models):
    limits = ["--max-in-flight=4M", "--max-memory=400M", "--transfer-timeout=2"]
    with running(*models, "--device=cpu", *limits) as server:
        yield server


def answer_on(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())["error"]


def bytes_until_closed(connection):
    size = 0
    with suppress(ConnectionResetError):
        while chunk := connection.recv(2**20):
            size += len(chunk)
    return size


def test_stalled_uploads_hold_up_only_large_requests_and_only_for_a_while(server):
    large = json.dumps(SMALL).ljust(2**17)
    with server.send(posted("outer", bytes(2**22), announced=2**23)) as stalled:
        until(lambda: "--max-in-flight" in server.ask(INFER, large)[1])
        assert server.ask(INFER, SMALL)[0] == 200
        status, error = answer_on(stalled)
    assert (status, "--transfer-timeout" in error) == (408, True)
    assert server.ask(INFER, large)[0] == 200


def test_connections_that_never_finish_a_request_or_take_an_answer_are_closed(server):
    body = as_json({"x": np.ones(3000, "f4")}) | {"parameters": {"binary_data_output": True}}
    with ExitStack() as stack:
        unread = stack.enter_context(server.send(posted("outer", body)))
        for data in b"", b"POST /v2 HTTP/1.1\r\nHost: loc":
            silent = stack.enter_context(server.send(data))
        assert bytes_until_closed(silent) == 0
        until(lambda: server.metric("tempra_requests_total", status="408", model="outer") >= 1)
        assert bytes_until_closed(unread) < 4 * 3000**2
    with server.send(b"GET /v2 HTTP/1.1\r\nLong: " + b"x" * 70_000) as endless:
        assert b"headers are larger" in endless.recv(1000)


def test_a_request_that_needs_too_much_memory_is_refused(server):
    status, text = server.ask(INFER, as_json({"x": np.zeros(20_000, "f4")}))
    assert (status, "--max-memory is 419,430,400" in text) == (413, True)
    filling = as_json({"n": np.array([2**27])}) | {"parameters": {"binary_data_output": True}}
    status, text = server.ask("/v2/models/fill/infer", filling)
    assert (status, "419,430,400" in text) == (400, True)


def test_what_a_rare_large_request_took_is_given_back(server):
    process = psutil.Process(server.process.pid)
    with server.client() as client:
        infer(client, "squares", {"x": np.ones((2, 1), "f4")})
        before = process.memory_info().rss
        assert np.all(infer(client, "squares", {"x": np.ones((8000, 1), "f4")})["y"] == 8000)
    assert process.memory_info().rss > before + 200e6
    until(lambda: process.memory_info().rss < before + 50e6)


def check_large_answers(server):
    x = np.arange(600, dtype=np.float32)
    np.testing.assert_array_equal(
        from_json(server.ask(INFER, as_json({"x": x}))[1])["table"], np.outer(x, x)
    )
    with server.client() as client:
        given = triton.InferInput("x", [600], "FP32").set_data_from_numpy(x)
        for binary in True, False:
            asked = [
                triton.InferRequestedOutput("table", binary),
                triton.InferRequestedOutput("total"),
            ]
            result = client.infer("outer", [given], outputs=asked)
            np.testing.assert_array_equal(result.as_numpy("table"), np.outer(x, x))
            assert result.as_numpy("total") == x.sum()


def test_large_answers_arrive_whole_in_json_in_binary_and_mixed(server):
    check_large_answers(server)
    outputs = [{"name": "table"}, {"name": "total", "parameters": {"binary_data": True}}]
    status, text = server.ask(INFER, as_json({"x": np.ones(2000, "f4")}) | {"outputs": outputs})
    assert (status, "ask for it in binary" in text) == (413, True)


def test_a_front_end_that_dies_is_replaced_and_none_outlives_the_server(models):
    def front_ends():
        children = psutil.Process(server.process.pid).children()
        return [x for x in children if "spawn_main" in " ".join(x.cmdline())]

    with running(models[0], "--device=cpu", "--workers=2", status=-9) as server:
        check_large_answers(server)
        first = front_ends()
        assert len(first) == 2
        first[0].kill()
        until(lambda: not first[0].is_running())
        assert all(server.ask(INFER, SMALL)[0] == 200 for _ in range(20))
        last = front_ends()
        server.process.kill()
        server.process.wait()
        until(lambda: not any(x.is_running() and x.status() != psutil.STATUS_ZOMBIE for x in last))
