"""A real server on a free port of localhost, a model for it, and NVIDIA's client."""

import http.client
import json
import subprocess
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

    def samples(self, name, headers=None):
        families = text_string_to_metric_families(self.ask("/metrics", headers=headers)[1])
        return [sample for family in families for sample in family.samples if sample.name == name]

    def metric(self, name, headers=None, **labels):
        samples = self.samples(name, headers)
        return sum(x.value for x in samples if labels.items() <= x.labels.items())


@contextmanager
def running(*arguments, **variables):
    command = [*COMMAND, "serve", *map(str, arguments), "--port=0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment(**variables)) as process:
        try:
            started = json.loads(process.stdout.readline())
            yield Server(process, started["url"].removeprefix("http://"), started["models"])
        finally:
            process.terminate()
            try:
                process.wait(90)
            finally:
                process.kill()
    assert process.returncode == 0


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
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        metadata = client.get_model_metadata("lookup", "1")
        assert metadata["inputs"][0] == {"name": "ids", "datatype": "INT64", "shape": [-1, -1]}
        assert metadata["outputs"][0] == {"name": "rows", "datatype": "FP32", "shape": [-1, -1, 2]}
        for seed, binary in enumerate([True, False]):
            feeds = lookup_feeds(seed)
            check_lookup(feeds, infer(client, "lookup", feeds, binary))


def at_once(function, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))
