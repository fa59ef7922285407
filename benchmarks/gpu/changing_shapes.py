"""MiniLM under requests of ever-changing shape, beside one repeated shape of the mean size.

Batches run from 1 to 8 and lengths from 8 to 256 tokens, so few shapes ever come twice.
"""

import argparse
import statistics

import numpy as np

import tempra
from benchmarks.measuring import arguments, machine
from benchmarks.measuring.reference import Reference, check_close
from benchmarks.measuring.rounds import seconds_of
from benchmarks.models.files import exported
from benchmarks.models.zoo import ZOO
from benchmarks.reporting.console import print_table

PROFILE = {"batch": (1, 4, 8), "sequence": (8, 128, 256)}
REQUESTS, ROUNDS = 300, 5
METHOD = "FP16. Wall microseconds of `Engine.run` on NumPy arrays: the mean of the median round."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_folder(parser)
    arguments.add_build_options(parser)


def run(args: argparse.Namespace) -> None:
    path, model, random = exported(args.folder, "minilm"), ZOO["minilm"], np.random.default_rng(0)
    options = arguments.build_options(args)
    engine = tempra.build(path, device="cuda", precision="fp16", profiles=[PROFILE], **options)

    def changing() -> dict[str, int]:
        return {
            name: int(random.integers(low, high + 1)) for name, (low, _, high) in PROFILE.items()
        }

    def microseconds(shapes: list[dict[str, int]]) -> float:
        times = [seconds_of(engine.run, feeds) for feeds in [*map(model.feeds, shapes)]]
        return statistics.mean(times) * 1e6

    reference = Reference(path, machine.cores())
    for feeds in [model.feeds(changing()) for _ in range(5)]:
        check_close(engine.run(feeds), reference.run(feeds), "fp16")
    repeated = [{name: optimum for name, (_, optimum, _) in PROFILE.items()}] * REQUESTS
    rounds = [
        (microseconds(repeated), microseconds([changing() for _ in range(REQUESTS)]))
        for _ in range(ROUNDS)
    ]
    same, other = map(statistics.median, zip(*rounds, strict=True))
    row = [f"{same:.0f}", f"{other:.0f}", f"{other / same:.2f}"]
    print_table(["One shape", "Changing shapes", "Ratio"], [row], machine.describe("cuda"), METHOD)
