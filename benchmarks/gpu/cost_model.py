"""Judge the constants of the GPU's cost model on recorded timings, and fit new ones. Needs no GPU.

`python -m benchmarks gpu --record-timings FILE` records every product that the tuner times. The
timings that come with the repository are from the zoo and the workloads, on an H100 and an H200.
"""

import argparse
import csv
import dataclasses
import itertools
import json
import logging
import math
import statistics
from dataclasses import asdict, astuple
from pathlib import Path

import numpy as np
from filelock import FileLock

from benchmarks.reporting.console import markdown_table
from tempra.backends.cuda.generation import size_at
from tempra.backends.cuda.kernels.matmul import PackedMatmul, Tiled
from tempra.backends.cuda.kernels.ping_pong import PingPong, PingPongConvolution
from tempra.backends.cuda.kernels.resident_weights import ResidentWeights
from tempra.backends.cuda.kernels.tma_convolution import TmaConvolution
from tempra.backends.cuda.kernels.tma_matmul import TmaMatmul
from tempra.backends.cuda.targets import architecture_of
from tempra.backends.cuda.tuning.cost_model import CostModel, MatmulProblem
from tempra.backends.cuda.tuning.matmul_tactics import problem_of

TIMINGS = Path(__file__).with_name("matmul_timings.csv")
_KINDS = Tiled, TmaMatmul, TmaConvolution, PingPong, PingPongConvolution, ResidentWeights
TACTICS = {kind.__name__: kind for kind in _KINDS}
PRIOR_WEIGHT = 0.3  # keeps a constant that the timings say nothing about where it is
LAUNCH, CYCLES, BYTES = 1.0, 1755, 3e6  # a launch's microseconds, and what one microsecond does

Trials = list[tuple[tuple, float]]  # for one product: the arguments of `cycles`, and microseconds


class TimingRecorder(logging.Handler):
    """Appends a row for each timed tactic: target, problem, tactic, its fields and microseconds."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        logging.getLogger("tempra").setLevel(logging.DEBUG)
        logging.getLogger("tempra").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            logging.lastResort.handle(record)
        kernel, point, gpu, microseconds = getattr(record, "timed", [None] * 4)
        if not isinstance(kernel, PackedMatmul):
            return
        problem = json.dumps(problem_of(kernel, lambda dim: size_at(dim, point), gpu))
        with FileLock(f"{self._path}.lock"), self._path.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(
                [
                    f"sm_{gpu.number}",
                    problem,
                    type(tactic).__name__,
                    json.dumps([getattr(tactic, name) for name in _fields_of(type(tactic))]),
                    time,
                ]
                for tactic, time in microseconds.items()
                if time < math.inf
            )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("timings", nargs="?", type=Path, default=TIMINGS)


def run(args: argparse.Namespace) -> None:
    from scipy.optimize import least_squares

    products, present = read(args.timings), np.array(astuple(CostModel()))

    def residuals(logs: np.ndarray) -> list[float]:
        """Only the order within a product matters, so each product has a scale of its own."""
        model, errors = CostModel(*present * np.exp(logs)), [*PRIOR_WEIGHT * logs]
        for trials in products:
            ratios = np.log([_microseconds(model, arguments) / time for arguments, time in trials])
            errors += [*ratios - ratios.mean()]
        return errors

    fitted = CostModel(*present * np.exp(least_squares(residuals, np.zeros(len(present))).x))
    models = CostModel(), fitted
    rows = [[name, *(f"{asdict(x)[name]:.4g}" for x in models)] for name in asdict(fitted)]
    rows.append(["First choice over the best", *(f"{regret(x, products):.3f}" for x in models)])
    print(markdown_table(["Constant", "Present", "Fitted"], rows))
    print(f"\n{sum(map(len, products))} timings of {len(products)} products.")


def read(path: Path) -> list[Trials]:
    """A product's rows follow each other. Others of its size may have other epilogues or cards."""

    def trial(target: str, problem: str, kind: str, fields: str, time: str) -> tuple[tuple, float]:
        values = (tuple(x) if isinstance(x, list) else x for x in json.loads(fields))
        tactic = TACTICS[kind](**dict(zip(_fields_of(TACTICS[kind]), values, strict=True)))
        return (tactic, MatmulProblem(*json.loads(problem)), architecture_of(target)), float(time)

    with path.open(newline="") as file:
        groups = itertools.groupby(csv.reader(file), lambda row: row[:2])
        products = [[trial(*row) for row in rows] for _, rows in groups]
    return [trials for trials in products if len(trials) > 1]


def _microseconds(model: CostModel, arguments: tuple) -> float:
    """With what all of a product's tactics share: a launch, and its traffic with memory."""
    _, x, _ = arguments
    moved = x.batch * x.item * (x.rows + x.depth) * x.columns
    return LAUNCH + math.hypot(model.cycles(*arguments) / CYCLES, moved / BYTES)


def _fields_of(kind: type) -> list[str]:
    """A tactic is timed alone with its usual release."""
    return [field.name for field in dataclasses.fields(kind) if field.name != "release"]


def regret(model: CostModel, products: list[Trials]) -> float:
    """The time of the model's first choice over that of the best, as a geometric mean."""
    return statistics.geometric_mean(
        min(trials, key=lambda trial: model.cycles(*trial[0]))[1] / min(time for _, time in trials)
        for trials in products
    )
