"""What `tempra serve` adds to a request, and what batching gains, on MiniLM and on a trivial model.

Requests are binary, hold one sentence, and ask for the pooled output. The clients run on this
machine too, so they send ready-made bytes over plain sockets, and answers are checked afterwards.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx.parser

import tempra
from benchmarks.measuring import machine
from benchmarks.measuring.arguments import add_folder, positive
from benchmarks.measuring.reference import TOLERANCES, Reference, worst_error
from benchmarks.models.files import exported
from benchmarks.models.model import Tensors
from benchmarks.models.zoo import profile
from benchmarks.reporting.console import note, print_table

OUTPUT, CLIENTS = "pooler_output", 32

# So little work that only the server is measured.
TRIVIAL = """<ir_version: 9, opset_import: ["": 18]>
trivial (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask)
    => (float[batch, sequence] pooler_output)
{ kept = Mul(input_ids, attention_mask)  pooler_output = Cast<to = 1>(kept) }"""


class Caller:
    """One client, with a sentence of its own."""

    def __init__(self, model: str, feeds: Tensors, reference: Reference) -> None:
        self.feeds, self.expected = feeds, {OUTPUT: reference.run(feeds)[OUTPUT]}
        inputs = [
            {"name": name, "shape": x.shape, "datatype": "INT64"}
            | {"parameters": {"binary_data_size": x.nbytes}}
            for name, x in feeds.items()
        ]
        outputs = [{"name": OUTPUT, "parameters": {"binary_data": True}}]
        header = json.dumps({"inputs": inputs, "outputs": outputs}).encode()
        body = b"".join([header, *(x.tobytes() for x in feeds.values())])
        self.request = (
            f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\n"
            f"Inference-Header-Content-Length: {len(header)}\r\nContent-Length: {len(body)}\r\n\r\n"
        ).encode() + body
        self.answers: set[bytes] = set()

    async def call_for(self, port: int, seconds: float) -> list[float]:
        """The time of each request, made one after another."""
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        times, end = [], time.perf_counter() + seconds
        while (began := time.perf_counter()) < end:
            writer.write(self.request)
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"\ncontent-length: (\d+)", head.lower())
            assert head.startswith(b"HTTP/1.1 200"), head
            body = await reader.readexactly(int(length[1]))
            times.append(time.perf_counter() - began)
            self.answers.add(body[-self.expected[OUTPUT].nbytes :])
        writer.close()
        return times

    def run_for(self, engine: tempra.Engine, seconds: float) -> list[float]:
        times, end = [], time.perf_counter() + seconds
        while (began := time.perf_counter()) < end:
            engine.run(self.feeds)
            times.append(time.perf_counter() - began)
        return times

    def check(self, tolerance: float) -> None:
        for answer in self.answers:
            error = worst_error({OUTPUT: np.frombuffer(answer, "f4")[None]}, self.expected)
            if error > tolerance:
                sys.exit(f"an answer is wrong: its relative error is {error:.1e}")


@contextmanager
def server(engine: Path, *options: str) -> Iterator[int]:
    command = [sys.executable, "-m", "tempra", "serve", engine, "--port=0", "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield int(json.loads(process.stdout.readline())["url"].rpartition(":")[2])
        finally:
            process.terminate()


async def requests_a_second(callers: list[Caller], port: int, seconds: float) -> float:
    began = time.perf_counter()
    times = await asyncio.gather(*(caller.call_for(port, seconds) for caller in callers))
    return sum(map(len, times)) / (time.perf_counter() - began)


def measure(
    callers: list[Caller], engine: tempra.Engine, ports: list[int], args: argparse.Namespace
) -> list[str]:
    direct, served, rates = [], [], [[], []]
    for _ in range(args.rounds):
        direct += callers[0].run_for(engine, args.seconds / 4)
        served += asyncio.run(callers[0].call_for(ports[1], args.seconds / 4))
        for port, measured in zip(ports, rates, strict=True):
            measured.append(asyncio.run(requests_a_second(callers, port, args.seconds)))
    for caller in callers:
        caller.check(TOLERANCES[engine.precision])
    call, request = (1e3 * statistics.median(times) for times in (direct, served))
    alone, batched = map(statistics.median, rates)
    times = [f"{milliseconds:.2f}" for milliseconds in (call, request, request - call)]
    return [*times, f"{alone:.0f}", f"{batched:.0f}", f"{batched / alone:.2f}"]


def rows_for(path: Path, lengths: list[int], args: argparse.Namespace) -> Iterator[list[str]]:
    precision = "fp32" if args.device == "cpu" else "fp16"
    sizes = profile({"batch": 8, "sequence": 32})
    engine = tempra.build(path, device=args.device, precision=precision, profiles=[sizes])
    reference, random = Reference(path, 1), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        engine.save(saved := Path(folder, f"{path.stem}.engine"))
        ports = [stack.enter_context(server(saved, *x)) for x in (["--max-batch=1"], [])]
        for tokens in lengths:
            callers = [
                Caller(
                    path.stem, {"input_ids": ids, "attention_mask": np.ones_like(ids)}, reference
                )
                for ids in random.integers(1000, 20000, (CLIENTS, 1, tokens))
            ]
            row = [path.stem, str(tokens), *measure(callers, engine, ports, args)]
            note(" ".join(row))
            yield row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tokens", type=positive, nargs="+", default=[8, 32, 128])
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="for each server, in a round")


def run(args: argparse.Namespace) -> None:

    rows = [*rows_for(exported(args.folder, "minilm"), args.tokens, args)]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(TRIVIAL), trivial := Path(folder, "trivial.onnx"))
        rows += rows_for(trivial, args.tokens[:1], args)
    latency = ["engine.run, ms", "Over HTTP, ms", "Added, ms"]
    load = [f"Requests/s from {CLIENTS} clients: alone", "batched", "Gain"]
    print_table(["Model", "Tokens", *latency, *load], rows, machine.describe(args.device))
