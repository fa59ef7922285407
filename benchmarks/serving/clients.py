"""Clients that cost little: they send ready-made bytes, and each process has many connections."""

import asyncio
import gc
import json
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import httptools
import numpy as np
import uvloop

from benchmarks.measuring.reference import relative_error
from benchmarks.measuring.workers import Worker
from benchmarks.models.model import Tensors
from benchmarks.serving.server import OUTPUT

Answer = tuple[int, bytes]


def posted(body: bytes, header_length: int | None = None, announced: int | None = None) -> bytes:
    lines = ["POST /v2/models/model/infer HTTP/1.1", "Host: localhost"]
    lines.append(f"Content-Length: {announced or len(body)}")
    if header_length is not None:
        lines.append(f"Inference-Header-Content-Length: {header_length}")
    return "\r\n".join([*lines, "", ""]).encode() + body


def infer_request(feeds: Tensors, *, binary: bool = True, **parameters: int) -> bytes:
    inputs = [
        {"name": name, "shape": x.shape, "datatype": "INT64"}
        | ({"parameters": {"binary_data_size": x.nbytes}} if binary else {"data": x.tolist()})
        for name, x in feeds.items()
    ]
    outputs = [{"name": OUTPUT, "parameters": {"binary_data": binary}}]
    header = json.dumps({"inputs": inputs, "outputs": outputs, "parameters": parameters}).encode()
    if not binary:
        return posted(header)
    return posted(b"".join([header, *(x.tobytes() for x in feeds.values())]), len(header))


@dataclass
class Query:
    """A request, and the result that it should get if it gets one."""

    request: bytes
    expected: np.ndarray | None = None
    binary: bool = True
    errors: dict[int, float] = field(default_factory=dict)  # By the hash of each distinct answer.

    def error_of(self, body: bytes) -> float:
        if (key := hash(body)) not in self.errors:
            if self.binary:
                found = np.frombuffer(body[-self.expected.nbytes :], np.float32)
            else:
                found = np.float32(json.loads(body)["outputs"][0]["data"])
            self.errors[key] = relative_error(found.reshape(self.expected.shape), self.expected)
        return self.errors[key]


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser, self._body = httptools.HttpResponseParser(self), []
        self._answer: asyncio.Future[Answer] | None = None

    @staticmethod
    async def to(port: int) -> "Connection":
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(Connection, "127.0.0.1", port))[1]

    def ask(self, request: bytes) -> asyncio.Future[Answer]:
        """The status is 0 if the connection broke."""
        self._answer = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._answer

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self._finish(0)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        self._finish(self._parser.get_status_code())

    def _finish(self, status: int) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result((status, b"".join(self._body)))
        self._body.clear()


async def closed_loop(
    port: int, queries: Sequence[Query], clients: int, seconds: float, tolerance: float
) -> tuple[list[float], float]:
    """Each request's seconds, and the requests a second, of clients that ask one after another."""
    times: list[float] = []

    async def client(number: int, connection: Connection) -> None:
        while (sent := time.perf_counter()) < began + seconds:
            query = queries[(number := number + 1) % len(queries)]
            status, body = await connection.ask(query.request)
            times.append(time.perf_counter() - sent)
            if status != 200:
                raise RuntimeError(f"the server answered {status}: {body[:200]}")
            if (error := query.error_of(body)) > tolerance:
                raise RuntimeError(f"an answer is wrong: its relative error is {error:.1e}")
        connection.transport.close()

    connections = [await Connection.to(port) for _ in range(clients)]
    began = time.perf_counter()
    await asyncio.gather(*map(client, range(clients), connections))
    return times, len(times) / (time.perf_counter() - began)


class _Sender:
    def run(self, function: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        gc.freeze()  # Scanning all that was imported would count as the server's delay.
        return uvloop.run(function(*arguments))


@contextmanager
def senders(count: int) -> Iterator[Callable[[Sequence[tuple]], list[Any]]]:
    """A function that runs some calls at once, each in its own process, and gives their results."""
    with ExitStack() as stack, ThreadPoolExecutor(count) as pool:
        workers = [stack.enter_context(Worker(_Sender)) for _ in range(count)]
        for worker in workers:
            worker.wait()
        yield lambda calls: list(pool.map(lambda x, call: x.call("run", *call), workers, calls))
