"""Exported C libraries: each model's, and that of a single Relu, whose time is all overhead.

Each is built with CMake, and must give the same bits as Python. Runs take host arrays on both
sides. A first result is timed in a new process, from before the library is loaded, with its files
in the system's cache. ONNX Runtime's is the sooner of the plain model's and of one that it has
optimized and saved. On a GPU the engines are FP16, and an enqueue is the host's time alone.
"""

import argparse
import functools
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser

import tempra
from benchmarks.measuring import arguments, machine
from benchmarks.measuring.rounds import interleaved
from benchmarks.measuring.workers import in_own_process
from benchmarks.models import MODELS
from benchmarks.models.files import exported
from benchmarks.models.model import Tensors
from benchmarks.native import library, onnxruntime_c
from benchmarks.reporting.console import note, print_table

ONE_NODE = '<ir_version: 10, opset_import: ["": 21]> g (float[8] x) => (float[8] y) {y = Relu(x)}'
ONE_NODE_CALLS = 1000  # in one call from Python, whose own time would otherwise be most of it
ENQUEUE_BURSTS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_models(parser, ["resnet50"])
    arguments.add_device(parser)
    arguments.add_build_options(parser)
    parser.add_argument("--rounds", type=arguments.positive, default=5)


def run(args: argparse.Namespace) -> None:
    rows = []
    for name in ("one node", *arguments.chosen_models(args)):
        with tempfile.TemporaryDirectory() as folder:
            rows.append([name, *in_own_process(measure, name, Path(folder), args)])
        note(", ".join(rows[-1]))
    last = ["Enqueue, µs"] if args.device == "cuda" else ["First result, ms", "ONNX Runtime's"]
    headings = ["Model", "Library, KB", "C, µs", "Context.run, µs", *last]
    print_table(headings, rows, machine.describe(args.device))


def measure(name: str, folder: Path, args: argparse.Namespace) -> list[str]:
    if name in MODELS:
        sizes, calls = (model := MODELS[name]).sizes(1), 1
        path, feeds, profiles = (
            exported(args.folder, name),
            model.feeds(sizes),
            model.profiles(sizes),
        )
    else:
        path, feeds, profiles = folder / "one.onnx", {"x": np.ones(8, np.float32)}, None
        onnx.save(onnx.parser.parse_model(ONE_NODE), path)
        calls = ONE_NODE_CALLS
    precision = "fp16" if args.device == "cuda" else "fp32"
    options = arguments.build_options(args) | {"profiles": profiles, "precision": precision}
    engine = tempra.build(path, device=args.device, **options)
    feeds = {port.name: feeds[port.name] for port in engine.inputs}
    size = library.build_library(engine, feeds, folder)

    native = library.TimedLibrary(folder)
    native.set_inputs(feeds)
    runners = {"C": lambda _: native.run(calls), "Python": engine.context().run}
    in_c, in_python = (1e3 * min(x) for x in interleaved(runners, feeds, args.rounds).values())
    row = [f"{size / 1e3:.0f}", f"{in_c / calls:.2f}", f"{in_python:.2f}"]
    if args.device == "cuda":
        return [*row, f"{1e6 * _enqueue_seconds(native, feeds):.1f}"]
    outputs = [port.name for port in engine.outputs]
    firsts = _first_results(path, folder, feeds, outputs, args.rounds)
    return [*row, *(f"{1e3 * seconds:.1f}" for seconds in firsts)]


def _enqueue_seconds(native: library.TimedLibrary, feeds: Tensors) -> float:
    tensors = {name: tempra.Tensor(x.shape, x.dtype, "cuda") for name, x in feeds.items()}
    for name, tensor in tensors.items():
        tempra.copy(tensor, feeds[name])
    native.set_inputs(tensors)
    return statistics.median(native.enqueue_seconds() for _ in range(ENQUEUE_BURSTS))


def _first_results(
    model: Path, folder: Path, feeds: Tensors, outputs: list[str], rounds: int
) -> tuple[float, float]:
    """Tempra's seconds, and ONNX Runtime's."""

    def peer(path: Path, **options: object) -> float:
        measured = functools.partial(onnxruntime_c.first_result_seconds, **options)
        return in_own_process(measured, path, feeds, outputs, machine.cores())

    peer(model, save_to=(optimized := folder / "optimized.onnx"))
    for data in model.parent.glob(f"{model.name}.data"):  # The saved model may still refer to it.
        shutil.copy(data, folder)
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(in_own_process(library.first_result_seconds, folder, feeds))
        theirs += [peer(model), peer(optimized, is_optimized=True)]
    return min(ours), min(theirs)
