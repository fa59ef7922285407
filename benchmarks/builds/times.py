"""The time of `tempra.build` in a new process: with an empty cache, and then from the cache.

Tempra is given no profile. Each engine is checked against ONNX Runtime at the model's usual sizes,
and again with each of them 32 larger.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import machine
from benchmarks.measuring.arguments import add_device, add_models, chosen_models, positive
from benchmarks.measuring.reference import TOLERANCES, Reference, worst_error
from benchmarks.measuring.workers import in_own_process
from benchmarks.models import MODELS
from benchmarks.models.files import exported
from benchmarks.reporting.console import note, print_table

HEADINGS = ["Model", "Cold build", "Its processor time", "Cached build", "Error"]
_GROWTH = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_models(parser, default=["exports"], sets=["exports"])
    add_device(parser)
    parser.add_argument("--rounds", type=positive, default=1, help="report the best of so many")


def run(args: argparse.Namespace) -> None:
    rows = []
    for name in chosen_models(args):
        path, colds, cached = exported(args.folder, name), [], []
        for _ in range(args.rounds):
            with tempfile.TemporaryDirectory() as cache:
                colds.append(in_own_process(_timed_build, path, args.device, cache))
                cached.append(in_own_process(_timed_build, path, args.device, cache))
                error = in_own_process(_error, name, path, args.device, cache)
            if error > TOLERANCES["fp32"]:
                raise SystemExit(f"the outputs of {name} are wrong: relative error {error:.1e}")
        times = (f"{seconds:.1f} s" for seconds in (*min(colds), min(cached)[0]))
        rows.append([name, *times, f"{error:.0e}"])
        note(", ".join(rows[-1]))
    method = "Each time includes importing Tempra. Processor time includes the workers'."
    print_table(HEADINGS, rows, machine.describe(args.device), method)


def _timed_build(path: Path, device: str, cache: str) -> tuple[float, float]:
    os.environ["TEMPRA_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cache
    began, used = time.perf_counter(), _processor_seconds()
    import tempra

    tempra.build(path, device=device)
    return time.perf_counter() - began, _processor_seconds() - used


def _processor_seconds() -> float:
    own, system, children, their_system, _ = os.times()
    return own + system + children + their_system


def _error(name: str, path: Path, device: str, cache: str) -> float:
    os.environ["TEMPRA_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cache
    import tempra

    model, errors = MODELS[name], []
    engine, reference = tempra.build(path, device=device), Reference(path, machine.cores())
    for growth in (0, _GROWTH):
        feeds = model.feeds({axis: size + growth for axis, size in model.defaults.items()})
        results = (model.compared(runner.run(feeds)) for runner in (engine, reference))
        errors.append(worst_error(*results))
    return max(errors)
