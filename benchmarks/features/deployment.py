"""Refit, file sizes, streaming, claims and the summary's figures, for ResNet-50 and BERT-base.

Stops with an error if any result is wrong, or differs where it must be identical.
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import tempra
from benchmarks.measuring import machine
from benchmarks.measuring.arguments import (
    add_build_options,
    add_device,
    add_models,
    build_options,
    chosen_models,
)
from benchmarks.measuring.reference import TOLERANCES, Reference, worst_error
from benchmarks.measuring.rounds import seconds_of
from benchmarks.models.files import exported
from benchmarks.models.model import Tensors
from benchmarks.models.zoo import ZOO
from benchmarks.reporting.console import note, print_table

PRECISIONS = ["fp32", "fp16", "int8"]
LARGEST_BATCH = {"cpu": 16, "cuda": 64}
TIMED_BATCHES = {"cpu": (1,), "cuda": (1, 16, 64)}
ROUNDS = {"cpu": 9, "cuda": 31}
ROUGH = {"int8": 0.25}  # The weights are random, and only two samples calibrate them.
METHOD = (
    "Times are medians of runs that take turns, each a `context.run` on device tensors. Memory is "
    "the rise in the process's resident set on the CPU, and the fall in free memory on a GPU. "
    "Transfer is one copy of the streamed bytes from pinned memory."
)

Rows = Iterator[tuple[str, str]]


class BoundContext:
    """A context, with tensors on its device."""

    def __init__(self, engine: tempra.Engine, feeds: Tensors) -> None:
        shapes = {name: x.shape for name, x in feeds.items()}
        self.context = engine.context()
        self.feeds = {name: _on(engine.device, x) for name, x in feeds.items()}
        self.outputs = {
            x.name: _on(engine.device, np.zeros(x.shape, x.dtype))
            for x in engine.outputs_for(shapes)
        }

    def __call__(self) -> None:
        self.context.run(self.feeds, self.outputs)

    def results(self) -> Tensors:
        self()
        return {name: x.numpy().copy() for name, x in self.outputs.items()}


class Study:
    def __init__(self, name: str, precision: str, args: argparse.Namespace, scratch: Path) -> None:
        self.model, self.device, self.scratch = ZOO[name], args.device, scratch
        self.path, self.precision = exported(args.folder, name), precision
        largest = self.model.sizes(LARGEST_BATCH[self.device])
        profile = {dim: (1, self.model.sizes(1)[dim], size) for dim, size in largest.items()}
        options = {"timing_cache": scratch / "timings"} | build_options(args)
        options["calibration"] = self.calibration = [self.feeds(2)] if precision == "int8" else None
        self.build = partial(
            tempra.build, device=self.device, precision=precision, profiles=[profile], **options
        )
        self.saved = scratch / "model.engine"
        self.build(self.path).save(self.saved)

    def feeds(self, batch: int = 1) -> Tensors:
        return self.model.feeds(self.model.sizes(batch))

    def sizes(self) -> Rows:
        engine, size = tempra.load(self.saved), self.saved.stat().st_size
        weights = engine.summary().total_weights_size_in_bytes
        yield "File", f"{_mb(size)}, of which {_mb(size - weights)} is not weights"
        yield "Stripped file", _mb(len(engine.to_bytes(strip=True)))

    def refit(self) -> Rows:
        engine, untouched = (
            tempra.load(self.saved),
            BoundContext(tempra.load(self.saved), self.feeds()),
        )
        bound, other = BoundContext(engine, self.feeds()), self.scratch / "other.onnx"
        old = _save_with_other_weights(self.path, other, engine)
        refit = partial(engine.refit, calibration=self.calibration)
        from_file = seconds_of(refit, other)
        _require_same(bound.results(), self.build(other).run(self.feeds()), "a fresh build")
        error = worst_error(bound.results(), Reference(other, machine.cores()).run(self.feeds()))
        if error > (TOLERANCES | ROUGH)[self.precision]:
            raise SystemExit(f"the refitted engine is wrong: relative error {error:.1e}")
        from_arrays = seconds_of(refit, old)
        _require_same(bound.results(), untouched.results(), "the first weights")
        label = "Refit, with calibration" if self.calibration else "Refit"
        yield label, f"{from_arrays:.2f} s from arrays, {from_file:.2f} s from ONNX"
        yield "Error after a refit", f"{error:.1e}"
        after, before = self._medians(bound, untouched)
        yield "Time after a refit, over before", f"{after / before:.2f}"

    def memory(self) -> Rows:
        BoundContext(
            tempra.load(self.saved), self.feeds()
        ).results()  # Loads what any engine needs.
        everything = tempra.load(self.saved).weight_budget
        yield from self._memory_under("All weights kept", everything)
        yield from self._memory_under("A quarter kept", everything // 4)

    def _memory_under(self, label: str, budget: int) -> Rows:
        before = self._in_use()
        engine = tempra.load(self.saved, weight_budget=budget)
        loaded = self._in_use() - before
        bound = BoundContext(engine, self.feeds(LARGEST_BATCH[self.device]))
        before = self._in_use()
        with ThreadPoolExecutor(1) as pool:
            running, peak = pool.submit(bound), 0
            while not running.done():
                peak = max(peak, self._used())
                time.sleep(0.002)
        running.result()
        after, summary = loaded + self._used() - before, engine.summary()
        measured = max(loaded + peak - before, after)
        stated = budget + summary.device_memory_size_v2_in_bytes
        said = f"{_mb(budget)} of weights + {_mb(summary.device_memory_size_v2_in_bytes)} context"
        yield label, f"{_mb(measured)} at most: {measured / stated:.3f} of the summary's {said}"
        if self.device == "cpu":  # Its scratch memory is pages of a file, mapped while in use.
            stated = budget + summary.device_memory_size_in_bytes
            yield f"{label}, between runs", f"{_mb(after)}: {after / stated:.3f} of the summary's"

    def streaming(self) -> Rows:
        whole = tempra.load(self.saved)
        streamed = tempra.load(self.saved, weight_budget=whole.weight_budget // 4)
        for batch in TIMED_BATCHES[self.device]:
            rivals = [BoundContext(engine, self.feeds(batch)) for engine in (streamed, whole)]
            for _ in range(3):
                _require_same(*(x.results() for x in rivals), "the engine with no budget")
            label = f"Time with a quarter kept, batch {batch}"
            if self.device == "cpu":
                slow, compute = self._medians(*rivals)
                yield label, f"{slow / compute:.2f} of the time with all"
                continue
            size = sum(x.end - x.start for stage in streamed._residency.transfers for x in stage)
            ends = tempra.Tensor(size, "u1", self.device), tempra.Tensor(size, "u1", pinned=True)
            slow, compute, transfer = self._medians(*rivals, partial(tempra.copy, *ends))
            parts = f"compute {compute:.2f} ms and transfer {transfer:.2f} ms ({_mb(size)})"
            yield (
                label,
                f"{slow:.2f} ms: {slow / max(compute, transfer):.2f} of the larger of {parts}",
            )

    def claims(self) -> Rows:
        engine, feeds = tempra.load(self.saved), self.feeds(TIMED_BATCHES[self.device][-1])
        confined, whole = BoundContext(engine, feeds), BoundContext(engine, feeds)
        (sizes,) = (x.clusters for x in tempra.devices() if x.name == engine.device)

        def on_one_cluster() -> None:
            with tempra.claim(self.device, 0):
                confined()

        slow, fast = self._medians(on_one_cluster, whole)
        claimed = {name: x.numpy() for name, x in confined.outputs.items()}
        _require_same(claimed, whole.results(), "the whole device")
        yield f"Time on one of {len(sizes)} clusters", f"{slow / fast:.1f} of the time on all"

    def _medians(self, *rivals: Callable[[], None]) -> list[float]:
        rounds = [[seconds_of(rival) for rival in rivals] for _ in range(ROUNDS[self.device] + 2)]
        return [1e3 * statistics.median(times) for times in zip(*rounds[2:], strict=True)]

    def _in_use(self) -> int:
        gc.collect()
        tempra.finish()
        return self._used()

    def _used(self) -> int:
        if self.device == "cpu":
            return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        import torch

        free, total = torch.cuda.mem_get_info()
        return total - free


def _save_with_other_weights(path: Path, other: Path, engine: tempra.Engine) -> Tensors:
    """Gives the old ones. No weight stays zero, and none changes its sign."""
    model, random, old = onnx.load(path), np.random.default_rng(1), {}
    refittable = {binding.name for binding in engine.weights if binding.dtype != np.int64}
    for tensor in (x for x in model.graph.initializer if x.name in refittable):
        old[tensor.name] = array = onnx.numpy_helper.to_array(tensor)
        noise = np.resize(random.random(4099, np.float32), array.shape)
        new = np.where(array == 0, 0.01 * noise, array * (0.9 + 0.2 * noise))
        tensor.CopyFrom(onnx.numpy_helper.from_array(new.astype(array.dtype), tensor.name))
    onnx.save(model, other)
    return old


def _require_same(actual: Tensors, expected: Tensors, what: str) -> None:
    if any(actual[name].tobytes() != x.tobytes() for name, x in expected.items()):
        raise SystemExit(f"the results differ from those of {what}")


def _on(device: str, array: np.ndarray) -> tempra.Tensor:
    tempra.copy(tensor := tempra.Tensor(array.shape, array.dtype, device), array)
    return tensor


def _mb(size: int) -> str:
    return f"{size / 1e6:.{2 if size < 1e7 else 0}f} MB"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_models(parser, ["resnet50", "bert-base"], sets=["zoo"])
    add_device(parser)
    add_build_options(parser)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)


def run(args: argparse.Namespace) -> None:
    rows = []
    for name in chosen_models(args):
        for precision in args.precisions:
            with tempfile.TemporaryDirectory() as scratch:
                study = Study(name, precision, args, Path(scratch))
                for part in (study.sizes, study.memory, study.streaming, study.claims, study.refit):
                    for row in part():
                        rows.append([name, precision, *row])
                        note(": ".join(rows[-1]))
    print_table(
        ["Model", "Precision", "Measure", "Result"], rows, machine.describe(args.device), METHOD
    )
