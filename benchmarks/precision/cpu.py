"""Tempra beside ONNX Runtime and OpenVINO on the same quantized files, and in BF16.

    python -m benchmarks.precision.cpu [--batches 1 8] [--threads 1 2]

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
from benchmarks import machine
from benchmarks.arguments import add_folder, positive
from benchmarks.cases import TEMPRA
from benchmarks.cpu import interleaved
from benchmarks.cpu_peers import PEERS, Runner, open_vino
from benchmarks.export import export_missing, onnx_path
from benchmarks.precision import subjects
from benchmarks.precision.accuracy import with_onnx_runtime
from benchmarks.zoo import MODELS, TOKENS, Sizes, Tensors

ROUNDS = 5


@dataclass(frozen=True)
class Contest:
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


def quantized(folder: Path, batch: int, threads: int) -> Iterator[tuple[Contest, Entrants]]:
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
        contest = Contest(name, path, subject.path, sizes, feeds, threads)
        entrants = {TEMPRA: contest.tempra} | {n: partial(p, contest) for n, p in PEERS.items()}
        yield contest, entrants | {"Tempra's FP32": partial(contest.tempra, subject.path)}


def in_bfloat16(folder: Path, batch: int, threads: int) -> Iterator[tuple[Contest, Entrants]]:
    export_missing(folder, ["dynamo"], names := ("resnet50", "bert-base"))
    for name in names:
        sizes, path = MODELS[name].sizes(batch), onnx_path(folder, "dynamo", name)
        contest = Contest(f"{name}, BF16", path, path, sizes, MODELS[name].feeds(sizes), threads)
        ours = partial(contest.tempra, precision="bf16")
        yield contest, {TEMPRA: ours, "OpenVINO": partial(open_vino, contest, "bf16")}


def measure(contest: Contest, entrants: Entrants) -> str:
    expected = with_onnx_runtime(contest.in_floats, optimized=True)(contest.inputs)
    runners = {name: make() for name, make in entrants.items()}
    times = {name: min(x) for name, x in interleaved(runners, contest.inputs, ROUNDS).items()}

    def cell(name: str) -> str:
        results = runners[name](contest.inputs)
        first = results[0] if isinstance(results, list) else next(iter(results.values()))
        error = np.sqrt(np.square(first - expected).sum() / np.square(expected).sum())
        return f"{name} {times[name] / times[TEMPRA]:.2f} ({error:.1e})"

    return " | ".join(map(cell, runners))


def main() -> None:
    from llvmlite.binding import get_host_cpu_features

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", nargs="+", type=positive, default=[1])
    parser.add_argument("--threads", nargs="+", type=positive, default=[machine.cores()])
    parser.add_argument("--only", default="", help="the cases with this in their names")
    add_folder(parser)
    args = parser.parse_args()
    features = get_host_cpu_features()
    found = [name for name in ("avx512vnni", "avxvnni", "avx512bf16") if features.get(name)]
    print(machine.describe("cpu"), found or "without VNNI or BF16")
    for family in (quantized, in_bfloat16)[: 1 + ("avx512bf16" in found)]:
        for batch, threads in itertools.product(args.batches, args.threads):
            for contest, entrants in family(args.folder, batch, threads):
                if args.only in contest.name:
                    conditions = f"{contest.name}, batch {batch}, {threads} thread(s)"
                    print(f"| {conditions} | {measure(contest, entrants)} |", flush=True)


if __name__ == "__main__":
    main()
