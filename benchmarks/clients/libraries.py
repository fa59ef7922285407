"""Libraries that call ONNX Runtime, unchanged and end to end, on it and on Tempra's stand-in.

Each runtime has a process of its own, with the library's default settings, and they take turns.
Models come from Hugging Face. This needs the extra `clients`, which `make test-clients` installs.
"""

import argparse
import os
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.clients.programs import PROGRAMS
from benchmarks.measuring import machine
from benchmarks.measuring.arguments import add_folder
from benchmarks.measuring.reference import relative_error
from benchmarks.measuring.rounds import time_round
from benchmarks.measuring.workers import Worker, WorkerError, in_own_process
from benchmarks.reporting.console import note, print_table

NO_TELEMETRY = dict.fromkeys(["ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"], "1")
SETTLING_SECONDS = 0.5  # for the other process's threads to stop spinning


class LoadedLibrary:
    def __init__(self, name: str, folder: Path, is_on_tempra: bool) -> None:
        began = time.perf_counter()
        if is_on_tempra:
            from tempra.compat.onnxruntime import install

            install()
        self._job = PROGRAMS[name].load(folder)
        self._first = self._job(), time.perf_counter() - began

        import onnxruntime

        if ("Tempra" in onnxruntime.get_build_info()) != is_on_tempra:
            raise RuntimeError("the library got the wrong runtime")

    def first_result_and_seconds(self) -> tuple[Any, float]:
        return self._first

    def milliseconds(self) -> float:
        time.sleep(SETTLING_SECONDS)
        return time_round(lambda _: self._job(), {})


def difference(name: str, ours: Any, theirs: Any) -> str:
    """Raises ValueError if the results disagree."""
    if isinstance(theirs, list):
        if ours != theirs or not theirs:
            raise ValueError(f"Tempra gave {ours}, and ONNX Runtime {theirs}")
        note(f"{name} gave {ours}")
        return "same text"
    if ours.shape != theirs.shape:
        raise ValueError(f"Tempra's shape is {ours.shape}, and ONNX Runtime's {theirs.shape}")
    program = PROGRAMS[name]
    error = relative_error(program.compared(ours), program.compared(theirs))
    if error > program.tolerance:
        raise ValueError(f"the relative error is {error:.1e}")
    return f"{error:.0e}"


def measure(name: str, folder: Path, rounds: int) -> list[str]:
    if prepare := PROGRAMS[name].prepare:
        in_own_process(prepare, folder)
    with Worker(LoadedLibrary, name, folder, False) as real:
        real.wait()
        with Worker(LoadedLibrary, name, folder, True) as stand_in:
            stand_in.wait()
            sides = real, stand_in
            (theirs, their_start), (ours, our_start) = (
                side.call("first_result_and_seconds") for side in sides
            )
            checked = [difference(name, ours, theirs), f"{their_start:.1f}", f"{our_start:.1f}"]
            turns = [[side.call("milliseconds") for side in sides] for _ in range(rounds)]
    if not turns:
        return ["", "", "", *checked]
    their_time, our_time = map(statistics.median, zip(*turns, strict=True))
    return [f"{their_time:.1f}", f"{our_time:.1f}", f"{their_time / our_time:.2f}", *checked]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def library(text: str) -> str:
        if text not in PROGRAMS:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(PROGRAMS)}")
        return text

    parser.add_argument("libraries", nargs="*", type=library, help=", ".join(PROGRAMS))
    parser.add_argument("--rounds", type=int, default=5, help="0 only compares the results")
    add_folder(parser)


def run(args: argparse.Namespace) -> int:
    os.environ.update(NO_TELEMETRY)
    (folder := args.folder / "clients").mkdir(parents=True, exist_ok=True)
    rows, status = [], 0
    for name in args.libraries or PROGRAMS:
        note(f"running {name}")
        try:
            rows.append([name, PROGRAMS[name].job, *measure(name, folder, args.rounds)])
        except (WorkerError, ValueError) as error:
            note(f"{name} failed: {error}")
            status = 1
    times = ["ONNX Runtime, ms", "Tempra, ms", "Speed-up"]
    starts = ["ONNX Runtime's start, s", "Tempra's start, s"]
    method = (
        "A start runs from the imports to the first result. Tempra's includes its builds, unless "
        "they are in the build cache: run the command twice to see both."
    )
    headings = ["Library", "Job", *times, "Difference", *starts]
    print_table(headings, rows, machine.describe("cpu"), method)
    return status
