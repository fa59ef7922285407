"""Pretrained models on real input, through `Engine.run` and beside ONNX Runtime, on the CPU.

DETR, Whisper and DistilGPT-2 are exported from Hugging Face's copies; Piper's voice comes as ONNX.
Neither runtime is told the shapes.
"""

import argparse
import time

import tempra
from benchmarks.cpu.speed import ROUNDS
from benchmarks.measuring import machine
from benchmarks.measuring.arguments import add_folder
from benchmarks.measuring.reference import Reference, worst_error
from benchmarks.measuring.rounds import interleaved
from benchmarks.models.pretrained import TASKS, Task
from benchmarks.reporting.console import note, print_table


def measure(task: Task, engine: tempra.Engine) -> list[str]:
    peer = Reference(task.model, machine.cores(), spins=True)
    error = worst_error(task.perform(engine.run), task.perform(peer.run))
    runners = {
        "ours": lambda _: task.perform(engine.run),
        "theirs": lambda _: task.perform(peer.run),
    }
    ours, theirs = map(min, interleaved(runners, {}, ROUNDS).values())
    return [task.name, f"{error:.1e}", f"{ours / theirs:.2f}"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"default: {list(TASKS)}")
    add_folder(parser)


def run(args: argparse.Namespace) -> None:
    rows = []
    for name in args.tasks:
        tasks = TASKS[name](args.folder / "pretrained")
        began = time.perf_counter()
        engine = tempra.build(tasks[0].model, device="cpu", cache=False)
        note(f"built {name} in {time.perf_counter() - began:.0f} s")
        for task in tasks:
            rows.append(measure(task, engine))
            note(": ".join(rows[-1]))
    print_table(
        ["Task", "Relative L2 error", "Time over ONNX Runtime's"], rows, machine.describe("cpu")
    )
