"""The gRPC form, through NVIDIA's client and its own generated messages."""

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from serving import (
    LOOKUP,
    TYPES,
    TYPES_FEEDS,
    at_once,
    check_lookup,
    check_types,
    lookup_feeds,
    running,
    until,
)
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc

from support.commands import write_model

KEY = {"authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    return [write_model(folder / "lookup.onnx", LOOKUP), write_model(folder / "types.onnx", TYPES)]


@pytest.fixture(scope="module")
def server(models):
    options = ["--device=cpu", "--grpc-port=0", "--workers=2", "--max-body=1M", "--token=sesame"]
    with running(*models, *options) as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.grpc) as client:
        yield client


def infer(client, model, feeds, headers=KEY, **options):
    inputs = [
        triton.InferInput(name, x.shape, triton.np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in feeds.items()
    ]
    result = client.infer(model, inputs, headers=headers, **options)
    assert result.get_response().id == options.get("request_id", "")
    return {x.name: result.as_numpy(x.name) for x in result.get_response().outputs}


def test_health_metadata_and_configuration(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("lookup", "1", headers=KEY)
    assert not client.is_model_ready("absent", headers=KEY)
    assert client.get_server_metadata(headers=KEY).name == "tempra"
    rows = client.get_model_metadata("lookup", headers=KEY).outputs[0]
    assert (rows.name, rows.datatype, rows.shape) == ("rows", "FP32", [-1, -1, 2])
    config = client.get_model_config("types", headers=KEY).config
    types = [f"TYPE_{x}" for x in ("BOOL", "UINT64", "FP16", "FP64", "INT8")]
    for tensors in config.input, config.output:
        assert [model_config_pb2.DataType.Name(x.data_type) for x in tensors] == types
        assert [x.dims for x in tensors] == [[-1], [-1], [-1], [], [-1]]


def test_each_of_many_calls_gets_its_own_answer(client):
    def call(seed):
        feeds = lookup_feeds(seed)
        check_lookup(feeds, infer(client, "lookup", feeds, request_id=str(seed)))

    at_once(call, range(32))
    check_types(infer(client, "types", TYPES_FEEDS).values())
    named = [triton.InferRequestedOutput("total")]
    assert list(infer(client, "lookup", lookup_feeds(0), outputs=named)) == ["total"]


def test_tensors_may_come_as_typed_contents(server):
    feeds = {"ids": np.arange(20_000).reshape(2, -1) % 4, "gain": np.float32([1, 2])}
    request = service_pb2.ModelInferRequest(model_name="lookup")
    ids = request.inputs.add(name="ids", datatype="INT64", shape=feeds["ids"].shape)
    ids.contents.int64_contents.extend(feeds["ids"].ravel().tolist())
    gain = request.inputs.add(name="gain", datatype="FP32", shape=[2])
    gain.contents.fp32_contents.extend([1, 2])
    gain.parameters["content_type"].string_param = "np"
    with grpc.insecure_channel(server.grpc) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        result = triton.InferResult(call(request, metadata=[*KEY.items()]))
        check_lookup(feeds, {name: result.as_numpy(name) for name in ("rows", "total")})
        del gain.contents.fp32_contents[1:]
        with pytest.raises(grpc.RpcError, match=r"its data has \[1\]"):
            call(request, metadata=[*KEY.items()])


GOOD = {"ids": np.array([[0, 1]]), "gain": np.float32([1])}
CLASSES = {"outputs": [triton.InferRequestedOutput("rows", class_count=2)]}
BAD_CALLS = {
    "no token": ("lookup", GOOD, {"headers": {}}, "UNAUTHENTICATED.*Bearer"),
    "unknown model": ("lokup", GOOD, {}, "NOT_FOUND.*did you mean 'lookup'"),
    "unknown version": ("lookup", GOOD, {"model_version": "2"}, "NOT_FOUND.*only version 1"),
    "wrong type": ("lookup", GOOD | {"gain": np.array([1])}, {}, "INVALID_ARGUMENT.*FP32"),
    "bad index": ("lookup", GOOD | {"ids": np.array([[9]])}, {}, "INVALID_ARGUMENT.*index 9"),
    "classification": ("lookup", GOOD, CLASSES, "INVALID_ARGUMENT.*not supported"),
    "compressed": (
        "lookup",
        GOOD | {"ids": np.zeros((1, 999), int)},
        {"compression_algorithm": "gzip"},
        "UNIMPLEMENTED.*gzip",
    ),
    "oversized": ("lookup", GOOD | {"ids": np.zeros((1, 2**18), int)}, {}, "RESOURCE_EXH.*1048576"),
}


@pytest.mark.parametrize(("model", "feeds", "options", "clue"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_is_told_its_cause(client, model, feeds, options, clue):
    with pytest.raises(triton.InferenceServerException, match=clue):
        infer(client, model, feeds, **options)
    check_lookup(GOOD, infer(client, "lookup", GOOD))


def test_calls_that_time_out_or_stall_are_dropped(models):
    options = ["--device=cpu", "--grpc-port=0", "--max-wait-ms=60000", "--transfer-timeout=0.1"]
    with (
        running(models[0], *options) as server,
        triton.InferenceServerClient(server.grpc) as client,
    ):
        for limit in {"timeout": 20_000}, {"client_timeout": 0.5}:
            with pytest.raises(triton.InferenceServerException, match="DEADLINE_EXCEEDED"):
                infer(client, "lookup", GOOD, **limit)
            until(lambda: server.metric("tempra_queue") == 0)
        assert server.metric("tempra_run_seconds_count") == 0

        def never_sent():
            until(lambda: ended)
            yield b""

        ended = []
        with grpc.insecure_channel(server.grpc) as channel:
            with pytest.raises(grpc.RpcError, match="--transfer-timeout"):
                channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")(never_sent())
            ended.append(True)
