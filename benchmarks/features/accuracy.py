"""Check that one engine for each model matches ONNX Runtime at many shapes.

Each engine serves batches of 1, 3 and 8, and padded sequences of 7, 128 and 200 tokens.
Exits with status 1 if any output's relative L2 error is above 1e-4 (fp32) or 1e-2 (fp16).
"""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tempra
from benchmarks.measuring import machine
from benchmarks.measuring.arguments import (
    add_build_options,
    add_device,
    add_models,
    add_timeout,
    build_options,
    chosen_models,
    positive,
)
from benchmarks.measuring.reference import TOLERANCES, Reference, worst_error
from benchmarks.measuring.workers import WorkerError, in_own_process
from benchmarks.models.files import EXPORTERS, exported
from benchmarks.models.zoo import ZOO, profile
from benchmarks.reporting.console import note, print_table

BATCHES = (1, 3, 8)
LENGTHS = (7, 128, 200)
DEFAULT_PRECISIONS = {"cpu": ["fp32"], "cuda": ["fp32", "fp16"]}


@dataclass(frozen=True)
class Checked:
    passed: bool
    cells: list[str]


def errors_by_shape(
    name: str, folder: Path, exporter: str, settings: dict[str, Any]
) -> dict[str, float]:
    model, path = ZOO[name], exported(folder, name, exporter)
    lengths = [{"sequence": n} for n in LENGTHS] if model.defaults else [{}]
    shapes = {
        ", ".join(f"{dimension} {size}" for dimension, size in sizes.items()): sizes
        for sizes in ({"batch": batch, **length} for batch in BATCHES for length in lengths)
    }
    engine = tempra.build(path, profiles=[profile(model.sizes(batch=1))], **settings)
    reference = Reference(path, machine.cores())
    errors = {}
    for shape, sizes in shapes.items():
        feeds = model.padded_feeds(sizes)
        errors[shape] = worst_error(engine.run(feeds), reference.run(feeds))
    return errors


def check(args: argparse.Namespace, name: str, exporter: str, precision: str) -> Checked:
    settings = {"device": args.device, "precision": precision, **build_options(args)}
    try:
        errors = in_own_process(
            errors_by_shape, name, args.folder, exporter, settings, seconds=args.timeout
        )
    except WorkerError as error:
        passed, cells = False, ["", "", "", f"FAILED: {error}"]
    else:
        wrong = [shape for shape, error in errors.items() if error > TOLERANCES[precision]]
        worst = max(errors, key=errors.__getitem__)
        passed = not wrong
        outcome = "passed" if passed else f"FAILED at {'; '.join(wrong)}"
        cells = [str(len(errors)), f"{errors[worst]:.1e}", worst, outcome]
    note(f"{name}, {exporter}, {precision}: {cells[1]} {cells[-1]}")
    return Checked(passed, [name, exporter, precision, *cells])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_models(parser, sets=["zoo"])
    add_device(parser)
    add_build_options(parser)
    add_timeout(parser)
    add = parser.add_argument
    add(
        "--precision",
        nargs="+",
        choices=["fp32", "fp16"],
        help="default: fp32, and fp16 too on a GPU",
    )
    add("--exporter", nargs="+", choices=EXPORTERS, default=EXPORTERS, help="default: both")
    add("--jobs", type=positive, default=1, metavar="N", help="engines to check at once")


def run(args: argparse.Namespace) -> int:
    precisions = args.precision or DEFAULT_PRECISIONS[args.device]
    engines = itertools.product(chosen_models(args), args.exporter, precisions)
    with ThreadPoolExecutor(args.jobs) as pool:
        verdicts = list(pool.map(lambda engine: check(args, *engine), engines))

    headings = ["Model", "Exporter", "Precision", "Shapes", "Worst error", "At", "Result"]
    print_table(headings, [verdict.cells for verdict in verdicts], machine.describe(args.device))
    return 0 if all(verdict.passed for verdict in verdicts) else 1
