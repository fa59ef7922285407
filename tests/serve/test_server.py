"""`tempra serve` as one process, through real connections."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from serving import (
    LOOKUP,
    TYPES,
    TYPES_FEEDS,
    as_json,
    at_once,
    check_lookup,
    check_types,
    check_with_nvidias_client,
    from_json,
    infer,
    lookup_feeds,
    posted,
    running,
    until,
)

import tempra
from support.commands import in_process, model_of, write_model

INFER = "/v2/models/lookup/infer"
HEADER_LENGTH = "Inference-Header-Content-Length"
LIMIT = 2**16

CENTRE = """
centre (float[batch, 2] x) => (float[batch, 2] y) <int64[1] axes = {0}>
{ mean = ReduceMean(x, axes)  y = Sub(x, mean) }"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    engine = tempra.build(model_of(LOOKUP), device="cpu", profiles=[{"batch": (1, 2, 8)}])
    engine.save(folder / "lookup.engine")
    return folder


@pytest.fixture(scope="module", params=[1, 2], ids=["one process", "two workers"])
def server(folder, request):
    models = [
        write_model(folder / "centre.onnx", CENTRE),
        write_model(folder / "types.onnx", TYPES),
    ]
    options = ["--device=cpu", "--max-wait-ms=5", "--max-body=64K", f"--workers={request.param}"]
    with running(folder / "lookup.engine", *models, *options) as server:
        yield server


def test_nvidias_client_gets_metadata_and_results(server):
    assert server.address.startswith("127.0.0.1:")
    check_with_nvidias_client(server)


@pytest.mark.parametrize("binary", [True, False])
def test_every_kind_of_number_survives(server, binary):
    with server.client() as client:
        check_types(infer(client, "types", TYPES_FEEDS, binary).values())


def test_each_of_many_clients_gets_its_own_answer_and_a_bad_one_fails_alone(server):
    def counts():
        return np.array(
            [server.metric(f"tempra_batch_requests_{x}", model="lookup") for x in ("sum", "count")]
        )

    def client(number):
        for turn in range(10):
            feeds = lookup_feeds(100 * number + turn)
            if number % 16 == 0:
                feeds["ids"][0, 0] = 1000 + number
            status, text = server.ask(INFER, as_json(feeds) | {"id": f"{number}"})
            if number % 16 == 0:
                assert (status, f"index {1000 + number} in 'ids'" in text) == (400, True)
            else:
                assert (status, json.loads(text)["id"]) == (200, f"{number}")
                check_lookup(feeds, from_json(text))

    before = counts()
    at_once(client, range(32))
    requests, runs = counts() - before
    assert requests == 300 > runs
    until(lambda: server.metric("tempra_requests_total", model="lookup", status="400") >= 20)


def test_a_model_that_mixes_samples_is_never_batched(server):
    def client(number):
        x = np.float32([[number, 1], [3 * number, 3]])
        _, text = server.ask("/v2/models/centre/infer", as_json({"x": x}))
        assert from_json(text)["y"].tolist() == [[-number, -1], [number, 1]]

    assert "ReduceMean giving 'mean' may mix" in server.models["centre"]
    assert "proved" in server.models["lookup"]
    at_once(client, range(16))


def changed(**changes):
    body = as_json({"ids": np.array([[0, 1]]), "gain": np.float32([1])})
    body["inputs"][0] = {k: v for k, v in (body["inputs"][0] | changes).items() if v is not None}
    return body


def in_binary(size, sent):
    header = json.dumps(changed(data=None, parameters={"binary_data_size": size})).encode()
    return header + bytes(sent), {HEADER_LENGTH: str(len(header))}


def many(name, datatype, data):
    return {"inputs": [{"name": name, "shape": [1], "datatype": datatype, "data": data}]}


BAD_REQUESTS = {
    "malformed JSON": ('{"inputs": [', {}, 400, "Invalid JSON"),
    "nested too deeply": ("[" * 5000, {}, 400, "recursion limit"),
    "not an object": ("[]", {}, 400, "object"),
    "no shape": (changed(shape=None), {}, 400, "inputs.0.shape"),
    "wrong datatype": (changed(datatype="FP32"), {}, 400, "must have the datatype INT64"),
    "wrong rank": (changed(shape=[2], data=[0, 1]), {}, 400, "rank 2"),
    "negative size": (changed(shape=[-1, 2]), {}, 400, "cannot have the shape"),
    "huge and empty": (changed(shape=[0, 2**39, 2**39], data=[]), {}, 400, "cannot have the shape"),
    "too few numbers": (changed(data=[100]), {}, 400, "its data has [1]"),
    "sizes disagree": (changed(shape=[2, 1], data=[0, 1]), {}, 400, "must agree"),
    "outside the profile": (
        as_json({"ids": np.zeros((9, 1), int), "gain": np.ones(9, "f4")}),
        {},
        400,
        "1 to 8",
    ),
    "a fraction": (changed(data=[0, 1.5]), {}, 400, "has a float"),
    "no number": (json.dumps(changed()).replace("[[0, 1]]", "[0, 1x]"), {}, 400, "not a list of"),
    "a string": (changed(data=[0, "1"]), {}, 400, "has a str"),
    "null for a float": (many("gain", "FP32", [None]), {}, 400, "None"),
    "overflow": (changed(data=[0, 2**70]), {}, 400, "does not fit INT64"),
    "float overflow": (many("gain", "FP32", [1e39]), {}, 400, "does not fit FP32"),
    "nested in another shape": (changed(data=[[0], [1]]), {}, 400, "unequal"),
    "misspelt input": (changed(name="idz"), {}, 400, "did you mean 'ids'"),
    "missing input": (many("gain", "FP32", [1]), {}, 400, "lacks the input 'ids'"),
    "repeated input": (changed(name="gain"), {}, 400, "more than once"),
    "misspelt output": (changed() | {"outputs": [{"name": "row"}]}, {}, 400, "mean 'rows'"),
    "shared memory": (changed(parameters={"shared_memory_region": "r"}), {}, 400, "not supported"),
    "classification": (
        changed() | {"outputs": [{"name": "rows", "parameters": {"classification": 3}}]},
        {},
        400,
        "not supported",
    ),
    "a time-out in words": (changed() | {"parameters": {"timeout": "1s"}}, {}, 400, "microseconds"),
    "short binary": (*in_binary(16, 8), 400, "8 came"),
    "long binary": (*in_binary(16, 24), 400, "8 bytes that belong to no input"),
    "header past the end": ("{}", {HEADER_LENGTH: "99"}, 400, "the body has 2 bytes"),
    "compressed": ("{}", {"Content-Encoding": "gzip"}, 415, "gzip"),
    "oversized": (" " * (LIMIT + 1), {}, 413, f"limit of {LIMIT} bytes"),
    "oversized, in chunks": ([b" " * LIMIT, b" "], {}, 413, f"limit of {LIMIT} bytes"),
}


@pytest.mark.parametrize(
    ("body", "headers", "code", "clue"), BAD_REQUESTS.values(), ids=BAD_REQUESTS
)
def test_a_bad_request_is_told_its_cause(server, body, headers, code, clue):
    status, text = server.ask(INFER, body, headers)
    assert status == code
    assert clue in json.loads(text)["error"]
    assert server.ask(INFER, changed())[0] == 200


def test_parameters_may_be_null_or_unknown(server):
    body = changed(parameters={"content_type": "np"}) | {"id": None, "parameters": None}
    body["inputs"][1]["parameters"] = None
    body["outputs"] = [{"name": "total", "parameters": {"content_type": "np", "classification": 0}}]
    status, text = server.ask(INFER, body)
    assert (status, from_json(text)) == (200, {"total": [10]})


def test_there_are_no_other_models_or_routes(server):
    assert "did you mean 'lookup'" in server.ask("/v2/models/lokup")[1]
    assert server.ask("/v2/models/lookup/versions/2/infer", changed())[0] == 404
    assert server.ask("/v2/repository/models/lookup/load", {})[0] == 404


@pytest.mark.parametrize("workers", [1, 2])
def test_a_token_a_queue_that_clients_fill_and_leave_and_a_shutdown(folder, workers):
    key = {"Authorization": "Bearer sesame"}
    options = ["--max-queue=2", "--max-wait-ms=60000", f"--workers={workers}"]
    with running(folder / "lookup.engine", *options, TEMPRA_TOKEN="sesame\n") as server:
        assert server.ask("/v2/health/ready")[0] == 200
        for headers in [
            {},
            {"Authorization": "Bearer wrong"},
            {"Authorization": "Bearer s\xe9same"},
        ]:
            assert server.ask(INFER, changed(), headers)[0] == 401
            assert server.ask("/metrics", None, headers)[0] == 401

        status, text = server.ask(INFER, changed() | {"parameters": {"timeout": 20_000}}, key)
        assert (status, "timeout of 0.02 s" in text) == (504, True)
        until(lambda: server.metric("tempra_queue", key) == 0)
        with server.send(
            posted("lookup", changed()).replace(b"Host", b"Authorization: Bearer sesame\r\nHost")
        ):
            until(lambda: server.metric("tempra_queue", key) == 1)
        until(lambda: server.metric("tempra_queue", key) == 0)
        until(lambda: server.metric("tempra_requests_total", key, status="499") == 1)
        assert server.metric("tempra_run_seconds_count", key) == 0

        with ThreadPoolExecutor() as pool:
            accepted = [pool.submit(server.ask, INFER, changed(), key) for _ in range(2)]
            while server.metric("tempra_queue", key) < 2:
                assert not any(answer.done() for answer in accepted)
                time.sleep(0.01)
            status, text = server.ask(INFER, changed(), key)
            assert (status, "queue is full" in text) == (503, True)

            server.process.terminate()
            for answer in accepted:
                assert from_json(answer.result(30)[1])["total"] == [10]
            server.process.wait(30)


@pytest.mark.gpu
def test_front_ends_share_an_engine_on_a_gpu(tmp_path):
    def client(seed):
        feeds = lookup_feeds(seed)
        check_lookup(feeds, from_json(server.ask(INFER, as_json(feeds))[1]))
        named = from_json(server.ask(INFER, changed() | {"outputs": [{"name": "total"}]})[1])
        assert named == {"total": [10]}

    model = write_model(tmp_path / "lookup.onnx", LOOKUP)
    with running(model, "--device=cuda", "--workers=2", "--max-wait-ms=5") as server:
        at_once(client, range(32))


def test_mistakes_in_starting_a_server(server, folder, monkeypatch):
    monkeypatch.chdir(folder)
    tempra.load("lookup.engine").save("stripped.engine", strip=True)
    port = server.address.rpartition(":")[2]
    mistakes = {
        f"--port={port}": "cannot listen",
        f"--port={port} --workers=2": "cannot listen",
        f"--port=0 --grpc-port={port}": "--grpc-port",
        "--ray --workers=2": "does not work with --ray",
        "centre.onnx lookup.engine": "would both be served as 'lookup'",
        "--batch-dimension=bacth": "did you mean 'batch'",
        "--batch-dimension=length": "one axis of every output",
        "--replicas=2": "needs --ray",
        "--token=": "empty",
        "stripped.engine": "--weights",
    }
    for arguments, clue in mistakes.items():
        done = in_process("serve", "lookup.engine", *arguments.split())
        assert (done.returncode, clue in done.stderr) == (2, True), done.stderr
