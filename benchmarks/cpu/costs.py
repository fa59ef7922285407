"""What a CPU engine costs besides its run at the optimum, and how near it comes to the FMA peak.

Builds, the call itself, new shapes, the way from a new process to a result, and memory. Each
result is checked against ONNX Runtime.
"""

import argparse
import ctypes
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import onnx.parser

import tempra
from benchmarks.gpu.floors import operations
from benchmarks.measuring import machine
from benchmarks.measuring.arguments import add_folder
from benchmarks.measuring.reference import Reference, check_close
from benchmarks.measuring.rounds import interleaved, seconds_of
from benchmarks.measuring.workers import in_own_process
from benchmarks.models.files import exported, with_free_sides
from benchmarks.models.model import Sizes, Tensors
from benchmarks.models.zoo import (
    AWAY,
    NEW_BATCHES,
    OBLONG,
    POOLED,
    SQUARE,
    ZOO,
    profile,
    text_model,
)
from benchmarks.reporting.console import note, print_table
from tempra.backends.cpu.llvm.ir import IrBuilder, IrValue, constant
from tempra.backends.cpu.llvm.objects import compile_object
from tempra.backends.cpu.machines import find_target, machine_of
from tempra.builder import pipeline
from tempra.importer.source import read_source
from tempra.runtime.drivers.cpu.linking import LinkedCode
from tempra.runtime.drivers.cpu.thread_pool import Job

Rows = Iterator[tuple[str, str, str]]
ROUNDS = 5
_CHAINS, _TURNS = 12, 20_000_000

# Each prints its private memory at the first result. Mapped files are shared, so they do not count.
_FROM_SCRATCH = """
import re, sys, numpy as np
feeds = dict(np.load(sys.argv[2]))
{}
print(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
_STARTS = {
    "Tempra": "import tempra; engine = tempra.load(sys.argv[1]); engine.run(feeds)",
    "peer": "import onnxruntime as o\n(s := o.InferenceSession(sys.argv[1])).run(None, feeds)",
}


def fma_peak() -> float:
    """Operations a second on one core, from chains of multiply-adds that never wait."""
    target = machine_of(find_target(None))
    b, memory = IrBuilder(target), IrValue("%memory", "ptr")
    places = [b.advanced(memory, n * target.lanes) for n in range(_CHAINS)]
    sums = [b.variable(b.read(place, "float", target.lanes)) for place in places]
    factor = b.read(memory, "float", target.lanes)
    for _ in b.count(constant(0, "i64"), constant(_TURNS, "i64")):
        for total in sums:
            total.set(b.intrinsic("fma", factor, factor, total.get()))
    for place, total in zip(places, sums, strict=True):
        b.write(place, total.get())
    library = LinkedCode([compile_object(b.definition("void @peak", [memory]), target)], ["peak"])
    peak, floats = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["peak"]), np.ones(1024, "f4")
    fastest = min(seconds_of(lambda: peak(floats.ctypes.data)) for _ in range(20))
    return 2 * target.lanes * _CHAINS * _TURNS / fastest


def one_node() -> Rows:
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[N] x) => (y) { y = Neg(x) }'
    engine, x = tempra.build(onnx.parser.parse_model(text), device="cpu"), np.ones(16, "f4")
    check_close(engine.run({"x": x}), {"y": -x})
    seconds = statistics.median(seconds_of(lambda: engine.run({"x": x})) for _ in range(20000))
    yield "one node", "Engine.run", f"{seconds * 1e6:.1f} µs"


def every_model(name: str, path: Path, scratch: Path, peak: float) -> Rows:
    model = ZOO[name]
    optimum = model.sizes(batch=1)
    feeds, options = model.feeds(optimum), {"device": "cpu", "profiles": [profile(optimum)]}
    saved = scratch / "model.engine"
    yield name, "Cold build", f"{in_own_process(_build_seconds, path, options, saved):.1f} s"
    *_, cached = (in_own_process(_build_seconds, path, options, saved, scratch) for _ in range(2))
    yield name, "Cached build, in a new process", f"{cached:.1f} s"

    engine = tempra.load(saved, threads=1)
    check_close(engine.run(feeds), Reference(path, machine.cores()).run(feeds))
    durable = pipeline.durable_half(read_source(path), "fp32", [profile(optimum)], 0)
    work = sum(map(operations, *pipeline.optimized_model(durable).stages))
    milliseconds = min(interleaved({name: engine.run}, feeds, ROUNDS)[name])
    yield name, "Share of the FMA peak, one thread", f"{work / peak / milliseconds * 1e3:.0%}"

    extras = _new_shape_milliseconds(tempra.load(saved), name)
    yield name, "First run at a new shape", f"{np.median(extras):.1f} ms more"

    np.savez(inputs := scratch / "feeds.npz", **feeds)
    starts = [
        _start(code, file, inputs)
        for _ in range(ROUNDS)
        for code, file in zip(_STARTS.values(), (saved, path), strict=True)
    ]
    (seconds, memory), (their_seconds, their_memory) = (np.min(starts[n::2], 0) for n in (0, 1))
    yield (
        name,
        "Process start to first result, over ONNX Runtime's",
        f"{seconds / their_seconds:.2f}",
    )
    yield name, "Private memory, over ONNX Runtime's", f"{memory / their_memory:.2f}"

    for change in AWAY.get(name, ()):
        sizes = {**optimum, **change}
        yield name, f"At {change}", _away(tempra.load(saved), path, sizes, model.feeds(sizes))
    if name in AWAY and "image" in feeds:
        free = with_free_sides(path)
        image = np.random.default_rng(0).standard_normal((1, 3, 200, 312), np.float32)
        engine = tempra.build(free, device="cpu", profiles=[SQUARE])
        yield name, f"At {OBLONG}", _away(engine, free, OBLONG, {"image": image})


def twice_as_deep(folder: Path, scratch: Path) -> Rows:
    base = ZOO["bert-base"]
    deep = exported(
        folder, "bert-24-layers", model=text_model("bert", POOLED, num_hidden_layers=24)
    )
    options = {"device": "cpu", "profiles": [profile(base.sizes(batch=1))]}
    paths, saved = (deep, exported(folder, "bert-base")), scratch / "model.engine"
    rounds = [[in_own_process(_build_seconds, x, options, saved) for x in paths] for _ in range(2)]
    long, short = np.min(rounds, axis=0)  # The first may have had to wait for the disk.
    yield "bert-base", "Build of 24 layers, over 12", f"{long / short:.2f}"


def _build_seconds(path: Path, options: dict, saved: Path, cache: Path | None = None) -> float:
    if cache:
        os.environ["TEMPRA_CACHE_DIR"] = str(cache)
    began = time.perf_counter()
    engine = tempra.build(path, **options, cache=cache is not None)
    seconds = time.perf_counter() - began
    engine.save(saved)
    return seconds


def _new_shape_milliseconds(engine: tempra.Engine, name: str) -> list[float]:
    """Outside the kernels, whose own time varies by more than all of this."""
    model, context, extras = ZOO[name], engine.context(), []
    inside, job_run = [], Job.run

    def outside(feeds: Tensors) -> float:
        inside.clear()
        return seconds_of(lambda: context.run(feeds)) - sum(inside)

    with mock.patch.object(Job, "run", lambda job: inside.append(seconds_of(lambda: job_run(job)))):
        for batch in (1, *sorted(NEW_BATCHES)[:4]):
            feeds = model.feeds(model.sizes(batch))
            extras.append((outside(feeds) - outside(feeds)) * 1e3)
    return extras[1:]


def _start(code: str, model: Path, feeds: Path) -> tuple[float, int]:
    began = time.perf_counter()
    printed = subprocess.check_output(
        [sys.executable, "-c", _FROM_SCRATCH.format(code), model, feeds]
    )
    return time.perf_counter() - began, int(printed)


def _away(engine: tempra.Engine, path: Path, sizes: Sizes, feeds: Tensors) -> str:
    exact = tempra.build(path, device="cpu", profiles=[{n: (s,) * 3 for n, s in sizes.items()}])
    runners = {"general": engine.run, "exact": exact.run}
    expected = Reference(path, machine.cores()).run(feeds)
    for run in runners.values():
        check_close(run(feeds), expected)
    general, special = map(min, interleaved(runners, feeds, ROUNDS).values())
    return f"{general / special:.2f} times an engine for that shape"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)


def run(args: argparse.Namespace) -> None:
    folder, rows, peak = args.folder, [], fma_peak()
    with tempfile.TemporaryDirectory() as scratch:
        models = (every_model(x, exported(folder, x), Path(scratch), peak) for x in ZOO)
        for row in itertools.chain(one_node(), *models, twice_as_deep(folder, Path(scratch))):
            rows.append(row)
            note(": ".join(row))
    facts = machine.describe("cpu") | {"FMA peak of one core": f"{peak / 1e9:.0f} GFLOP/s"}
    print_table(["Model", "Measure", "Result"], rows, facts)
