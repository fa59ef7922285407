"""Check that one engine for each model matches ONNX Runtime at many shapes.

Each engine serves batches of 1, 3 and 8, and padded sequences of 7, 128 and 200 tokens. Prints
Markdown. Exits with status 1 if any output's relative L2 error is above 1e-4 (fp32) or 1e-2 (fp16).
"""

import argparse
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tempra
from benchmarks import machine
from benchmarks.arguments import build_options, common_parser, positive
from benchmarks.console import markdown_table, note, sentence
from benchmarks.export import EXPORTERS, export_missing, onnx_path
from benchmarks.reference import TOLERANCES, Reference, worst_error
from benchmarks.workers import WorkerError, in_own_process
from benchmarks.zoo import MODELS, profile

BATCHES = (1, 3, 8)
LENGTHS = (7, 128, 200)
DEFAULT_PRECISIONS = {"cpu": ["fp32"], "cuda": ["fp32", "fp16"]}


@dataclass(frozen=True)
class Verdict:
    passed: bool
    cells: list[str]


def errors_by_shape(name: str, path: Path, settings: dict[str, Any]) -> dict[str, float]:
    model = MODELS[name]
    shapes = {
        ", ".join(f"{dimension} {size}" for dimension, size in sizes.items()): sizes
        for sizes in itertools.starmap(model.sizes, itertools.product(BATCHES, LENGTHS))
    }
    engine = tempra.build(path, profiles=[profile(model.sizes(batch=1))], **settings)
    reference = Reference(path, machine.cores())
    errors = {}
    for shape, sizes in shapes.items():
        feeds = model.feeds(sizes, padded=True)
        errors[shape] = worst_error(engine.run(feeds), reference.run(feeds))
    return errors


def check(args: argparse.Namespace, name: str, exporter: str, precision: str) -> Verdict:
    path = onnx_path(args.folder, exporter, name)
    settings = {"device": args.device, "precision": precision, **build_options(args)}
    try:
        errors = in_own_process(errors_by_shape, name, path, settings, seconds=args.timeout)
    except WorkerError as error:
        passed, cells = False, ["", "", "", f"FAILED: {error}"]
    else:
        wrong = [shape for shape, error in errors.items() if error > TOLERANCES[precision]]
        worst = max(errors, key=errors.__getitem__)
        passed = not wrong
        outcome = "passed" if passed else f"FAILED at {'; '.join(wrong)}"
        cells = [str(len(errors)), f"{errors[worst]:.1e}", worst, outcome]
    note(f"{name}, {exporter}, {precision}: {cells[1]} {cells[-1]}")
    return Verdict(passed, [name, exporter, precision, *cells])


def parse_arguments() -> argparse.Namespace:
    parser = common_parser("python -m benchmarks.accuracy", __doc__)
    add = parser.add_argument
    add("--precision", nargs="+", choices=TOLERANCES, help="default: fp32, and fp16 too on a GPU")
    add("--exporter", nargs="+", choices=EXPORTERS, default=EXPORTERS, help="default: both")
    add("--jobs", type=positive, default=1, metavar="N", help="engines to check at once")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    facts = machine.describe(args.device)
    export_missing(args.folder, args.exporter, args.models)

    precisions = args.precision or DEFAULT_PRECISIONS[args.device]
    engines = itertools.product(args.models, args.exporter, precisions)
    with ThreadPoolExecutor(args.jobs) as pool:
        verdicts = list(pool.map(lambda engine: check(args, *engine), engines))

    headings = ["Model", "Exporter", "Precision", "Shapes", "Worst error", "At", "Result"]
    print(markdown_table(headings, [verdict.cells for verdict in verdicts]))
    print(f"\n{sentence(facts)}")
    return 0 if all(verdict.passed for verdict in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
