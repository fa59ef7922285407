"""A real server on a free port of localhost, a model for it, and NVIDIA's client."""

import http.client
import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families

from support.commands import COMMAND, environment

LOOKUP = """
lookup (int64[batch, length] ids, float[batch] gain)
    => (float[batch, length, 2] rows, float[batch] total)
<float[4, 2] table = {1, 2, 3, 4, 5, 6, 7, 8}, int64[2] axes = {1, 2}>
{
    found = Gather(table, ids)
    gains = Unsqueeze(gain, axes)
    rows = Mul(found, gains)
    total = ReduceSum<keepdims = 0>(rows, axes)
}"""

TYPES = """
types (bool[n] a, uint64[n] b, float16[n] c, double d, int8[n] e)
    => (bool[n] v, uint64[n] w, float16[n] x, double y, int8[n] z)
{ v = Not(a)  w = Identity(b)  x = Neg(c)  y = Neg(d)  z = Identity(e) }"""
TYPES_FEEDS = {
    "a": np.array([True, False, True]),
    "b": np.uint64([2**64 - 1, 0, 2**53 + 1]),
    "c": np.float16([np.nan, np.inf, 0.1]),
    "d": np.array(0.1),
    "e": np.int8([-128, 127, 0]),
}


def check_types(outputs):
    a, b, c, _, e = TYPES_FEEDS.values()
    for output, wanted in zip(outputs, [~a, b, -c, np.array(-0.1), e], strict=True):
        np.testing.assert_array_equal(output, wanted, strict=True)


def lookup_feeds(seed):
    random = np.random.default_rng(seed)
    batch, length = random.integers(1, 4), random.choice([2, 5])
    gain = random.integers(1, 10**4, batch).astype(np.float32)
    return {"ids": random.integers(0, 4, (batch, length)), "gain": gain}


def check_lookup(feeds, outputs):
    rows = np.arange(1, 9).reshape(4, 2)[feeds["ids"]] * feeds["gain"][:, None, None]
    np.testing.assert_array_equal(outputs["rows"], rows.astype(np.float32), strict=True)
    np.testing.assert_array_equal(outputs["total"], rows.sum((1, 2)))


@dataclass
class Server:
    process: subprocess.Popen
    address: str
    models: dict
    grpc: str | None

    def client(self):
        return triton.InferenceServerClient(self.address)

    def connect(self):
        return closing(http.client.HTTPConnection(self.address, timeout=120))

    def ask(self, path, body=None, headers=None):
        """The status and the text of the answer."""
        with self.connect() as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def send(self, data):
        """A socket on which these bytes have been sent."""
        host, _, port = self.address.rpartition(":")
        connection = socket.create_connection((host, port), timeout=60)
        connection.sendall(data)
        return connection

    def samples(self, name, headers=None):
        families = text_string_to_metric_families(self.ask("/metrics", headers=headers)[1])
        return [sample for family in families for sample in family.samples if sample.name == name]

    def metric(self, name, headers=None, **labels):
        samples = self.samples(name, headers)
        return sum(x.value for x in samples if labels.items() <= x.labels.items())


@contextmanager
def running(*arguments, status=0, **variables):
    command = [*COMMAND, "serve", *map(str, arguments), "--port=0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment(**variables)) as process:
        try:
            started = json.loads(process.stdout.readline())
            yield Server(
                process, started["url"].removeprefix("http://"), started["models"], started["grpc"]
            )
        finally:
            process.terminate()
            try:
                process.wait(90)
            finally:
                process.kill()
    assert process.returncode == status


def infer(client, model, feeds, binary=True):
    inputs = [
        triton.InferInput(name, [*x.shape], triton.np_to_triton_dtype(x.dtype)).set_data_from_numpy(
            x, binary
        )
        for name, x in feeds.items()
    ]
    wanted = None
    if not binary:
        outputs = client.get_model_metadata(model)["outputs"]
        wanted = [triton.InferRequestedOutput(x["name"], binary_data=False) for x in outputs]
    result = client.infer(model, inputs, outputs=wanted)
    outputs = result.get_response()["outputs"]
    assert all(("data" in x) != binary for x in outputs)
    return {x["name"]: result.as_numpy(x["name"]) for x in outputs}


def as_json(feeds):
    return {
        "inputs": [
            {
                "name": name,
                "shape": x.shape,
                "datatype": triton.np_to_triton_dtype(x.dtype),
                "data": x.tolist(),
            }
            for name, x in feeds.items()
        ]
    }


def from_json(text):
    return {
        x["name"]: np.float32(x["data"]).reshape(x["shape"]) for x in json.loads(text)["outputs"]
    }


def check_with_nvidias_client(server):
    with server.client() as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("lookup")
        assert not client.is_model_ready("absent")
        assert client.get_server_metadata()["extensions"] == [
            "binary_tensor_data",
            "model_configuration",
        ]
        metadata = client.get_model_metadata("lookup", "1")
        assert metadata["inputs"][0] == {"name": "ids", "datatype": "INT64", "shape": [-1, -1]}
        assert metadata["outputs"][0] == {"name": "rows", "datatype": "FP32", "shape": [-1, -1, 2]}
        config = client.get_model_config("lookup")
        assert config["input"][0] == {"name": "ids", "data_type": "TYPE_INT64", "dims": [-1, -1]}
        for seed, binary in enumerate([True, False]):
            feeds = lookup_feeds(seed)
            check_lookup(feeds, infer(client, "lookup", feeds, binary))


def posted(model, body, announced=None):
    """The bytes of an HTTP request."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\n"
    return f"{head}Content-Length: {announced or len(data)}\r\n\r\n".encode() + data


def until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def at_once(function, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))
