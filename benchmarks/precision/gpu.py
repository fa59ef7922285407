"""Tempra's 8-bit engines beside its own FP16 ones, on one GPU.

Times are of one replay of a CUDA graph, with the model's FP32 inputs and outputs on the device: the
median round. Weights are seeded and random, so the errors only show that the engines are sound.
"""

import argparse

import numpy as np

from benchmarks.gpu.runners import TempraRunner
from benchmarks.gpu.speed import ROUNDS, measure
from benchmarks.measuring import machine
from benchmarks.measuring.arguments import add_build_options, add_folder, add_timeout, build_options
from benchmarks.measuring.cases import TEMPRA, Case, Result
from benchmarks.measuring.reference import Reference
from benchmarks.models.model import Tensors
from benchmarks.reporting.console import print_table

CASES = (
    *("resnet50:64:fp16", "resnet50:64:int8", "resnet50:256:int8"),
    *("bert-base:64:fp16", "bert-base:64:int8", "bert-base:64:fp8"),
    *("vit-b16:64:fp16", "vit-b16:64:int8", "vit-b16:64:fp8"),
)
SAMPLES = 4  # This many fill the batch, and as many others calibrate.


class CalibratedRunner(TempraRunner):
    def feeds_and_expected(self) -> tuple[Tensors, Tensors]:
        case = self._case
        drawn = case.model.feeds(case.model.sizes(2 * SAMPLES))
        feeds = {name: x[:SAMPLES] for name, x in drawn.items()}
        if case.precision.endswith("8"):
            case.build_options["calibration"] = [{n: x[SAMPLES:] for n, x in drawn.items()}]

        def filled(arrays: Tensors) -> Tensors:
            return {name: np.resize(x, (case.batch, *x.shape[1:])) for name, x in arrays.items()}

        return filled(feeds), filled(Reference(case.path, 2).run(feeds))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", default=CASES, metavar="MODEL:BATCH:PRECISION")
    add_folder(parser)
    add_build_options(parser)
    add_timeout(parser)


def run(args: argparse.Namespace) -> int:
    cases = [
        Case(name, args.folder, "cuda", precision, int(batch), build_options=build_options(args))
        for name, batch, precision in (text.split(":") for text in args.cases)
    ]
    results = [*measure([(x, {TEMPRA: CalibratedRunner}) for x in cases], ROUNDS, args.timeout)]
    headings = ["Model", "Batch", "Precision", "ms", "Samples/s", "Error"]
    print_table(headings, map(_row, results), machine.describe("cuda"))
    return int(any(result.failures for result in results))


def _row(result: Result) -> list[str]:
    case = result.case
    if result.failures:
        cells = ["", "", f"FAILED: {result.failures[TEMPRA]}"]
    else:
        time = result.milliseconds[TEMPRA]
        cells = [f"{time:.3f}", f"{case.batch / time * 1e3:,.0f}", f"{result.error:.1e}"]
    return [case.name, str(case.batch), case.precision, *cells]
