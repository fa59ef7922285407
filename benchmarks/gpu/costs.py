"""What a GPU engine costs besides its replay at the optimum, for ResNet-50 and BERT-base in FP16.

Build times, the host's time for an enqueue, the first run at a new shape, and the time away from
the optimum beside an engine that was built for that shape alone.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import tempra
from benchmarks.gpu.runners import GpuRunner, on_gpu
from benchmarks.measuring import machine
from benchmarks.measuring.arguments import add_folder
from benchmarks.measuring.reference import Reference, check_close
from benchmarks.models.files import exported, with_free_sides
from benchmarks.models.model import Sizes, Tensors
from benchmarks.models.zoo import AWAY, NEW_BATCHES, OBLONG, SQUARE, ZOO, profile
from benchmarks.reporting.console import note, print_table

ROUNDS, ADDRESS_SETS = 15, 8


class RotatingRunner(GpuRunner):
    """A context with several sets of device tensors, which it takes in turn."""

    def __init__(
        self, context: tempra.Context, feeds: Tensors, like: Tensors, sets: int = 1
    ) -> None:
        super().__init__()
        self.context, self.handle, self.turn = context, self.stream.cuda_stream, 0
        self.sets = [(on_gpu(feeds), on_gpu(like)) for _ in range(sets)]
        for _, outputs in self.sets:
            for tensor in outputs.values():
                tensor.fill_(float("nan"))
        torch.cuda.synchronize()

    def replay(self) -> None:
        self.turn = (self.turn + 1) % len(self.sets)
        self.context.enqueue(*self.sets[self.turn], stream=self.handle)

    def check(self, expected: Tensors) -> None:
        self.context.synchronize()
        for _, outputs in self.sets:
            actual = {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
            check_close(actual, expected, "fp16")


def build(
    path: Path, ranges: dict, timing_cache: Path | None = None
) -> tuple[tempra.Engine, float]:
    """An engine and its seconds, with nothing left in Triton's own cache of binaries."""
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        began = time.perf_counter()
        options = {"profiles": [ranges], "timing_cache": timing_cache, "cache": False}
        return tempra.build(
            path, device="cuda", precision="fp16", **options
        ), time.perf_counter() - began


def enqueue_microseconds(engine: tempra.Engine, feeds: Tensors, expected: Tensors) -> float:
    bound, times = RotatingRunner(engine.context(), feeds, expected, ADDRESS_SETS), []
    for _ in range(50):
        began = time.perf_counter()
        for _ in range(ADDRESS_SETS):
            bound.replay()
        times.append((time.perf_counter() - began) / ADDRESS_SETS * 1e6)
        bound.context.synchronize()
    bound.check(expected)
    return statistics.median(times)


def new_shape_milliseconds(engine: tempra.Engine, name: str) -> np.ndarray:
    """How much longer each shape's first two runs take than its third, on one context."""
    model, context, extras = ZOO[name], engine.context(), []
    for batch in (1, *NEW_BATCHES):
        feeds, times = model.feeds(model.sizes(batch)), []
        bound = RotatingRunner(context, feeds, engine.run(feeds))
        for _ in range(3):
            began = time.perf_counter()
            bound.replay()
            context.synchronize()
            times.append(time.perf_counter() - began)
        extras.append([(seconds - times[2]) * 1e3 for seconds in times[:2]])
    return np.array(extras[1:]).T


def away(engine: tempra.Engine, path: Path, sizes: Sizes, feeds: Tensors) -> str:
    exact, _ = build(path, {name: (size,) * 3 for name, size in sizes.items()})
    expected = Reference(path, machine.cores()).run(feeds)
    rivals = [RotatingRunner(x.context(), feeds, expected) for x in (engine, exact)]
    rounds = [[rival.time_round() for rival in rivals] for _ in range(ROUNDS)]
    for rival in rivals:
        rival.check(expected)
    general, special = np.median(rounds, axis=0)
    return f"{general / special:.2f} ({general:.3f} ms and {special:.3f} ms)"


def measure(name: str, path: Path, scratch: Path) -> Iterator[tuple[str, str]]:
    model = ZOO[name]
    optimum, timings = model.sizes(batch=1), scratch / f"{name}.timings"
    yield "Cold build", f"{build(path, profile(optimum), timings)[1]:.0f} s"
    engine, seconds = build(path, profile(optimum), timings)
    yield "Build with a timing cache", f"{seconds:.0f} s"
    feeds = model.feeds(optimum)
    expected = Reference(path, machine.cores()).run(feeds)
    yield "Enqueue with new addresses", f"{enqueue_microseconds(engine, feeds, expected):.1f} µs"
    for which, extras in zip(
        ["First", "Second"], new_shape_milliseconds(engine, name), strict=True
    ):
        yield (
            f"{which} run at a new shape",
            f"{np.median(extras):.1f} ms more, at most {max(extras):.1f}",
        )
    for change in AWAY[name]:
        sizes = {**optimum, **change}
        yield f"At {_listed(change)}", away(engine, path, sizes, model.feeds(sizes))
    if "image" in feeds:
        path = with_free_sides(path)
        image = np.random.default_rng(0).standard_normal((1, 3, 200, 312), np.float32)
        yield f"At {_listed(OBLONG)}", away(build(path, SQUARE)[0], path, OBLONG, {"image": image})


def _listed(sizes: Sizes) -> str:
    return ", ".join(f"{name} {size}" for name, size in sizes.items())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)


def run(args: argparse.Namespace) -> None:
    folder, rows = args.folder, []
    with tempfile.TemporaryDirectory() as scratch:
        for name in AWAY:
            for row in measure(name, exported(folder, name), Path(scratch)):
                rows.append([name, *row])
                note(": ".join(rows[-1]))
    print_table(["Model", "Measure", "Result"], rows, machine.describe("cuda"))
