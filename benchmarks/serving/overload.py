"""`tempra serve` at twice its capacity, with mixed shapes, bad requests and clients that leave.

Capacity is measured first, on the good requests. Then requests arrive at random, whether or not
earlier ones have been answered. Exits with status 1 unless every answer is right or is a clear
refusal, every health check is answered in time, and the server's memory stays flat.

Stolen time is time in which a virtual machine had work but its host ran something else, summed over
the cores. It delays the server and the clients alike. It helps to explain a late health check, and
does not excuse one.
"""

import argparse
import asyncio
import json
import random
import resource
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import psutil

from benchmarks.measuring import machine
from benchmarks.measuring.reference import TOLERANCES
from benchmarks.reporting.console import note, print_table
from benchmarks.serving.clients import (
    Connection,
    Query,
    closed_loop,
    infer_request,
    posted,
    senders,
)
from benchmarks.serving.server import (
    ServedModel,
    add_server_arguments,
    running_server,
    served_model,
    workers_of,
)

SHAPES = [(1, 8), (1, 32), (1, 32), (1, 77), (1, 128), (2, 16), (4, 32), (8, 64)]
CAPACITY_CLIENTS, MOST_CONNECTIONS = 64, 1024
CARELESS_SHARE = 0.2
HEALTH_SECONDS, MEMORY_GROWTH = 0.1, 1.1
IDLE_SECONDS = 3  # The server closes a connection that has been idle for 5.
RIGHT, LEFT, UNSENT = "right answer", "client left", "not sent: the clients fell behind"


@dataclass
class Behaviour:
    query: Query
    refusals: tuple[int, ...] = ()  # Besides 503, which any request may get.
    leaves_after: float | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)
    parser.add_argument("--seconds", type=float, default=600)


def run(args: argparse.Namespace) -> int:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with (
        served_model(args) as model,
        running_server(model.saved, f"--workers={workers_of(args)}") as (port, process),
        senders(args.senders + 1) as at_once,
    ):
        good, careless = behaviours(model)
        tolerance, count = TOLERANCES[model.engine.precision], args.senders
        queries, trial = [x.query for x in good], min(args.seconds, 5)
        call = (closed_loop, port, queries, CAPACITY_CLIENTS // count, trial, tolerance)
        at_once([call] * count)
        capacity = sum(rate for _, rate in at_once([call] * count))
        note(f"capacity is {capacity:,.0f} requests/s")
        load = (port, good, careless, 2 * capacity / count, args.seconds, tolerance)
        calls = [(open_loop, *load, MOST_CONNECTIONS // count, seed) for seed in range(count)]
        *counts, watched = at_once([*calls, (watch, port, process.pid, args.seconds)])

    outcomes, (health, stolen, memory) = sum(counts, Counter()), np.transpose(watched)
    sent = (outcomes.total() - outcomes[UNSENT]) / args.seconds
    _, early, _, _, late = (np.median(x) / 1e6 for x in np.array_split(memory, 5))
    rows = [
        ["Capacity, requests/s", f"{capacity:,.0f}"],
        ["All requests sent, over capacity", f"{sent / capacity:.2f}"],
        *([outcome.capitalize(), f"{n:,}"] for outcome, n in sorted(outcomes.items())),
        [
            "Health check: median, worst, ms",
            f"{1e3 * np.median(health):.1f}, {1e3 * max(health):.1f}",
        ],
        ["CPU time stolen during the worst, ms", f"{1e3 * stolen[health.argmax()]:.0f}"],
        ["Memory: second fifth, last fifth, MB", f"{early:.0f}, {late:.0f}"],
        ["Memory: peak, MB", f"{max(memory) / 1e6:.0f}"],
    ]
    method = f"{args.model} for {args.seconds:g} s, with {workers_of(args)} front end(s)."
    print_table(["Measure", "Result"], rows, machine.describe(args.device), method)
    checks = {
        "some answers were wrong or unclear": any(x.startswith("failed") for x in outcomes),
        "no request was answered": not outcomes[RIGHT],
        "the clients fell behind; add --senders": outcomes[UNSENT] > 0.01 * outcomes.total(),
        "a health check was late": max(health) > HEALTH_SECONDS,
        "memory grew": late > MEMORY_GROWTH * early,
    }
    for reason in filter(checks.get, checks):
        print(f"FAILED: {reason}")
    return int(any(checks.values()))


def behaviours(model: ServedModel) -> tuple[list[Behaviour], list[Behaviour]]:
    """Good requests, and careless ones."""
    generator = np.random.default_rng(0)
    samples = [model.sentences(generator, *shape) for shape in SHAPES * 4]
    good = [
        Behaviour(Query(infer_request(feeds, binary=n % 3 > 0), expected, n % 3 > 0))
        for n, (feeds, expected) in enumerate(samples)
    ]
    feeds, expected = samples[1]
    too_long = {name: np.resize(x, (1, 20_000)) for name, x in feeds.items()}
    return good, [
        Behaviour(Query(posted(b'{"inputs": [')), (400,)),
        Behaviour(Query(infer_request({"input_ids": feeds["input_ids"]})), (400,)),
        Behaviour(Query(infer_request(too_long, binary=False)), (400,)),
        Behaviour(Query(posted(b"", announced=2**30)), (413,)),
        Behaviour(Query(infer_request(feeds, timeout=2000), expected), (504,)),
        Behaviour(Query(infer_request(feeds)), leaves_after=0.02),
        Behaviour(Query(posted(bytes(2**18), announced=2**24)), leaves_after=0.2),
    ]


async def open_loop(
    port: int,
    good: Sequence[Behaviour],
    careless: Sequence[Behaviour],
    rate: float,
    seconds: float,
    tolerance: float,
    most_connections: int,
    seed: int,
) -> Counter[str]:
    """`rate` is that of the good requests, and the careless ones come on top."""
    outcomes, chance = Counter[str](), random.Random(seed)
    idle: list[tuple[Connection, float]] = []
    running: set[asyncio.Task[None]] = set()

    async def connection() -> Connection:
        while idle:
            found, since = idle.pop()
            if time.monotonic() - since < IDLE_SECONDS:
                return found
            found.transport.close()
        return await Connection.to(port)

    async def act(behaviour: Behaviour) -> None:
        link = await connection()
        answer = link.ask(behaviour.query.request)
        if behaviour.leaves_after is None:
            outcomes[judged(behaviour, *await answer, tolerance)] += 1
        else:
            await asyncio.sleep(behaviour.leaves_after)
            outcomes[LEFT] += 1
        if behaviour.leaves_after is None and answer.result()[0] not in (0, 413):
            idle.append((link, time.monotonic()))
        else:
            link.transport.abort()

    def finished(task: asyncio.Task[None]) -> None:
        running.discard(task)
        if error := task.exception():
            outcomes[f"failed: {error!r}"] += 1

    due = began = time.monotonic()
    while (due := due + chance.expovariate(rate / (1 - CARELESS_SHARE))) < began + seconds:
        if (early := due - time.monotonic()) > 0:
            await asyncio.sleep(early)
        if len(running) >= most_connections or early < -1:
            outcomes[UNSENT] += 1
            await asyncio.sleep(0)
            continue
        chosen = chance.choice(careless if chance.random() < CARELESS_SHARE else good)
        running.add(task := asyncio.create_task(act(chosen)))
        task.add_done_callback(finished)
    await asyncio.gather(*running, return_exceptions=True)
    return outcomes


def judged(behaviour: Behaviour, status: int, body: bytes, tolerance: float) -> str:
    if status == 200 and behaviour.query.expected is not None:
        return RIGHT if behaviour.query.error_of(body) <= tolerance else "failed: wrong answer"
    if status in (503, *behaviour.refusals) and json.loads(body)["error"]:
        return f"refused with {status}"
    return f"failed: status {status}"


async def watch(port: int, pid: int, seconds: float) -> list[tuple[float, float, int]]:
    """For each health check on a new connection: its seconds, the CPU seconds that a virtual
    machine's host took away meanwhile, and the resident bytes of the server."""
    server, checks = psutil.Process(pid), []
    processes, end = [server, *server.children()], time.monotonic() + seconds
    while time.monotonic() < end:
        stolen, began = psutil.cpu_times().steal, time.monotonic()
        link = await Connection.to(port)
        status, _ = await link.ask(b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n")
        took = time.monotonic() - began if status == 200 else np.inf
        link.transport.close()
        resident = sum(x.memory_info().rss for x in processes)
        checks.append((took, psutil.cpu_times().steal - stolen, resident))
        await asyncio.sleep(0.1)
    return checks
