"""What `tempra serve` adds to a request, and how many it answers in a second.

Requests are binary, hold one sentence, and ask for the pooled output. Each client sends its next
request as soon as it has an answer. Every answer is checked against ONNX Runtime.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.measuring import machine
from benchmarks.measuring.arguments import positive
from benchmarks.measuring.reference import TOLERANCES
from benchmarks.measuring.rounds import time_round
from benchmarks.reporting.console import note, print_table
from benchmarks.serving.clients import Query, closed_loop, infer_request, senders
from benchmarks.serving.server import (
    OUTPUT,
    ServedModel,
    add_server_arguments,
    running_server,
    served_model,
    workers_of,
)

SENTENCES = 64
HEADINGS = [
    "Tokens",
    "engine.run, ms",
    "Clients",
    "Requests/s",
    "Median, ms",
    "99th percentile, ms",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)
    add, several = parser.add_argument, {"type": positive, "nargs": "+", "metavar": "N"}
    add("--tokens", **several, default=[32, 128])
    add("--clients", **several, default=[1, 32, 64, 128])
    add("--max-batch", type=positive, metavar="N", help="for the server; 1 turns batching off")
    add("--rounds", type=positive, default=3)
    add("--seconds", type=float, default=2, help="of each round, and of one more to warm up")


def run(args: argparse.Namespace) -> None:
    options = [f"--workers={workers_of(args)}"]
    options += [f"--max-batch={args.max_batch}"] * bool(args.max_batch)
    rows = []
    with (
        served_model(args) as model,
        running_server(model.saved, *options) as (port, _),
        senders(args.senders) as at_once,
    ):
        for tokens in args.tokens:
            for row in measure(model, port, at_once, tokens, args):
                rows.append(row)
                note(", ".join(map(" ".join, zip(HEADINGS, row, strict=True))))
    method = (
        f"{args.model} in {model.engine.precision}, served with `{' '.join(options)}`, and clients "
        f"in {args.senders} process(es). Requests/s is the median of {args.rounds} rounds of "
        f"{args.seconds:g} s, and the percentiles are over all their requests."
    )
    print_table(HEADINGS, rows, machine.describe(args.device), method)


def measure(
    model: ServedModel, port: int, at_once: Callable, tokens: int, args: argparse.Namespace
) -> Iterator[list[str]]:
    random, tolerance = np.random.default_rng(0), TOLERANCES[model.engine.precision]
    samples = [model.sentences(random, 1, tokens) for _ in range(SENTENCES)]
    queries = [Query(infer_request(feeds), expected) for feeds, expected in samples]
    direct = time_round(partial(model.engine.run, output_names=[OUTPUT]), samples[0][0])
    for clients in args.clients:
        shares = filter(None, map(len, np.array_split(range(clients), args.senders)))
        calls = [(closed_loop, port, queries, share, args.seconds, tolerance) for share in shares]
        rounds = [at_once(calls) for _ in range(1 + args.rounds)][1:]
        rate = statistics.median(sum(rate for _, rate in each) for each in rounds)
        times = np.concatenate([times for each in rounds for times, _ in each])
        percentiles = (f"{1e3 * x:.2f}" for x in np.percentile(times, [50, 99]))
        yield [str(tokens), f"{direct:.2f}", str(clients), f"{rate:,.0f}", *percentiles]
