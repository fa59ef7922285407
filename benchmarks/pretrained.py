"""Pretrained models on real input, through `Engine.run` and beside ONNX Runtime, on the CPU.

DETR, Whisper and DistilGPT-2 are exported from Hugging Face's copies; Piper's voice comes as ONNX.
Neither runtime is told the shapes. Prints Markdown.
"""

import argparse
import time

import tempra
from benchmarks import machine
from benchmarks.arguments import add_folder
from benchmarks.console import markdown_table, note, sentence
from benchmarks.cpu import ROUNDS, interleaved
from benchmarks.pretrained_models import TASKS, Task
from benchmarks.reference import Reference, worst_error


def measure(task: Task, engine: tempra.Engine) -> list[str]:
    peer = Reference(task.model, machine.cores(), spins=True)
    error = worst_error(task.perform(engine.run), task.perform(peer.run))
    runners = {
        "ours": lambda _: task.perform(engine.run),
        "theirs": lambda _: task.perform(peer.run),
    }
    ours, theirs = map(min, interleaved(runners, {}, ROUNDS).values())
    return [task.name, f"{error:.1e}", f"{ours / theirs:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"default: {list(TASKS)}")
    add_folder(parser)
    args, rows = parser.parse_args(), []
    for name in args.tasks:
        tasks = TASKS[name](args.folder / "pretrained")
        began = time.perf_counter()
        engine = tempra.build(tasks[0].model, device="cpu")
        note(f"built {name} in {time.perf_counter() - began:.0f} s")
        for task in tasks:
            rows.append(measure(task, engine))
            note(": ".join(rows[-1]))
    print(markdown_table(["Task", "Relative L2 error", "Time over ONNX Runtime's"], rows))
    print(f"\n{sentence(machine.describe('cpu'))}")


if __name__ == "__main__":
    main()
