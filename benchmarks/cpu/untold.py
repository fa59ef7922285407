"""Time an engine that was built with no profile, beside one that was told the exact shapes.

Exits with status 1 if their outputs differ.
"""

import argparse
import tempfile
from pathlib import Path

import tempra
from benchmarks.measuring import arguments, machine
from benchmarks.measuring.cases import Case
from benchmarks.measuring.reference import TOLERANCES
from benchmarks.measuring.rounds import interleaved
from benchmarks.reporting.console import note, print_table

METHOD = "FP32, batch 1. Milliseconds of the median call of each engine's fastest round."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_models(parser, default=["exports"], sets=["exports"])
    arguments.add_saved_engines(parser)
    parser.add_argument("--rounds", type=arguments.positive, default=5, metavar="N")


def run(args: argparse.Namespace) -> int:
    rows, failed = [], False
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.engine_folder(args) or Path(scratch)
        for name in arguments.chosen_models(args):
            case = Case(name, args.folder, "cpu", "fp32", 1)
            paths = case.saved_engine(folder), case.saved_engine(folder, is_fixed=True)
            if args.build_only:
                continue
            (untold, told), feeds = map(tempra.load, paths), case.feeds()
            if (error := case.error(untold.run(feeds), told.run(feeds))) > TOLERANCES["fp32"]:
                note(f"{name}: the outputs differ, by a relative error of {error:.1e}")
                failed = True
            times = interleaved({"untold": untold.run, "told": told.run}, feeds, args.rounds)
            a, b = map(min, times.values())
            rows.append([name, f"{a:.1f}", f"{b:.1f}", f"{a / b:.2f}"])
    if rows:
        print_table(["Model", "No profile", "Told", "Ratio"], rows, machine.describe("cpu"), METHOD)
    return int(failed)
