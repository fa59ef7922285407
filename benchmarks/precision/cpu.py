"""Tempra beside ONNX Runtime and OpenVINO on the same quantized files, and in BF16.

Each figure is a runner's time over Tempra's, and in brackets its error. That is against the float
model, since one flipped rounding makes two right runs of a quantized one drift apart.
BF16 needs a processor that has it.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import tempra
from benchmarks.cpu.peers import PEERS, open_vino
from benchmarks.measuring import machine
from benchmarks.measuring.arguments import add_folder, positive
from benchmarks.measuring.cases import TEMPRA
from benchmarks.measuring.reference import relative_error
from benchmarks.measuring.rounds import Runner, interleaved
from benchmarks.models.files import exported
from benchmarks.models.model import Sizes, Tensors
from benchmarks.models.zoo import TOKENS, ZOO
from benchmarks.precision import subjects
from benchmarks.precision.accuracy import with_onnx_runtime

ROUNDS = 5


@dataclass(frozen=True)
class QuantizedCase:
    """What the peers need to know of a case."""

    name: str
    path: Path
    in_floats: Path
    sizes: Sizes
    inputs: Tensors
    threads: int

    def feeds(self) -> Tensors:
        return self.inputs

    def tempra(self, path: Path | None = None, **options: object) -> Runner:
        profile = {name: (1, size, None) for name, size in self.sizes.items()}
        settings = {"device": "cpu", "threads": self.threads, "profiles": [profile]}
        return tempra.build(path or self.path, **settings, **options).run


Entrants = dict[str, Callable[[], Runner]]


def quantized(folder: Path, batch: int, threads: int) -> Iterator[tuple[QuantizedCase, Entrants]]:
    images, text = subjects.resnet50(folder), subjects.minilm()
    crops = {"image": np.resize(images.judging[0]["image"], (batch, 3, 224, 224))}
    words = text.judging[0]["input_ids"][text.judging[0]["attention_mask"] > 0]
    ids = np.resize(words, (batch, TOKENS))
    tokens = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    lengths = {"batch_size": batch, "sequence_length": TOKENS}
    qdq = partial(subjects.quantized_by_onnx_runtime, folder=folder)
    for name, subject, path, sizes, feeds in (
        ("resnet50, Q/DQ", images, qdq(images, products_only=False), {"batch": batch}, crops),
        ("minilm, Q/DQ of everything", text, qdq(text, products_only=False), lengths, tokens),
        ("minilm, Q/DQ of products", text, qdq(text, products_only=True), lengths, tokens),
        (
            "minilm, published",
            text,
            subjects.from_hub("onnx/model_quantized.onnx"),
            lengths,
            tokens,
        ),
    ):
        case = QuantizedCase(name, path, subject.path, sizes, feeds, threads)
        entrants = {TEMPRA: case.tempra} | {n: partial(p, case) for n, p in PEERS.items()}
        yield case, entrants | {"Tempra's FP32": partial(case.tempra, subject.path)}


def in_bfloat16(folder: Path, batch: int, threads: int) -> Iterator[tuple[QuantizedCase, Entrants]]:
    for name in ("resnet50", "bert-base"):
        sizes, path = ZOO[name].sizes(batch), exported(folder, name)
        case = QuantizedCase(f"{name}, BF16", path, path, sizes, ZOO[name].feeds(sizes), threads)
        ours = partial(case.tempra, precision="bf16")
        yield case, {TEMPRA: ours, "OpenVINO": partial(open_vino, case, "bf16")}


def measure(case: QuantizedCase, entrants: Entrants) -> str:
    expected = with_onnx_runtime(case.in_floats, optimized=True)(case.inputs)
    runners = {name: make() for name, make in entrants.items()}
    times = {name: min(x) for name, x in interleaved(runners, case.inputs, ROUNDS).items()}

    def cell(name: str) -> str:
        results = runners[name](case.inputs)
        first = results[0] if isinstance(results, list) else next(iter(results.values()))
        error = relative_error(first, expected)
        return f"{name} {times[name] / times[TEMPRA]:.2f} ({error:.1e})"

    return " | ".join(map(cell, runners))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batches", nargs="+", type=positive, default=[1])
    parser.add_argument("--threads", nargs="+", type=positive, default=[machine.cores()])
    parser.add_argument("--only", default="", help="the cases with this in their names")
    add_folder(parser)


def run(args: argparse.Namespace) -> None:
    from llvmlite.binding import get_host_cpu_features

    features = get_host_cpu_features()
    found = [name for name in ("avx512vnni", "avxvnni", "avx512bf16") if features.get(name)]
    print(machine.describe("cpu"), found or "without VNNI or BF16")
    for family in (quantized, in_bfloat16)[: 1 + ("avx512bf16" in found)]:
        for batch, threads in itertools.product(args.batches, args.threads):
            for case, entrants in family(args.folder, batch, threads):
                if args.only in case.name:
                    conditions = f"{case.name}, batch {batch}, {threads} thread(s)"
                    print(f"| {conditions} | {measure(case, entrants)} |", flush=True)
