"""`torch.compile(backend="tempra")`, beside an engine of the same model that is called directly.

Both have fixed shapes, and are FP16 on a GPU and FP32 on the CPU. Times are the host's, so they
include Dynamo's guards and the check for changed weights. Outputs are checked against PyTorch's.
"Dynamo alone" is a call whose back end returns at once, which no back end could undercut.
"""

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import tempra
from benchmarks.measuring import machine
from benchmarks.measuring.arguments import add_device, add_models, chosen_models, positive
from benchmarks.measuring.reference import check_close
from benchmarks.models import MODELS
from benchmarks.models.files import silence_exporter
from benchmarks.models.networks import network
from benchmarks.reporting.console import note, print_table
from tempra.compat.torch import backend

ROUND_SECONDS = 0.05
ALLOWED_RATIO, ALLOWED_MICROSECONDS = 1.05, 50


class Bypassable:
    """Tempra's back end. While `is_bypassed`, its graph gives the results of its first call."""

    def __init__(self) -> None:
        self.is_bypassed = False

    def __call__(self, *arguments: Any, **keywords: Any) -> Callable[..., Any]:
        graph, first = backend(*arguments, **keywords), []

        def call(*inputs: Any) -> Any:
            if not first:
                first.append(graph(*inputs))
            return first[0] if self.is_bypassed else graph(*inputs)

        return call


def as_arrays(results: Any) -> dict[str, Any]:
    tensors = [results] if isinstance(results, torch.Tensor) else results
    return {str(n): x.cpu().numpy() for n, x in enumerate(tensors)}


def exported_engine(
    module: torch.nn.Module, inputs: list[torch.Tensor], device: str, options: dict[str, Any]
) -> tempra.Engine:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        # The exporter keeps NumPy's views of the weights, which the back end would have to watch.
        torch.onnx.export(copy.deepcopy(module), tuple(inputs), path, dynamo=True, verbose=False)
        return tempra.build(path, device=device, **options)


def called_directly(
    engine: tempra.Engine, inputs: list[torch.Tensor], device: str
) -> Callable[[], Any]:
    feeds = {binding.name: x for binding, x in zip(engine.inputs, inputs, strict=True)}
    outputs = {
        x.name: torch.empty(x.shape, dtype=getattr(torch, x.dtype.name), device=device)
        for x in engine.outputs
    }
    context = engine.context()

    def run() -> Any:
        if device == "cuda":
            context.enqueue(feeds, outputs, stream=0)
        else:
            context.run(feeds, outputs)
        return outputs.values()

    return run


def microseconds(call: Callable[[], Any], device: str, waits: bool) -> float:
    synchronize = getattr(torch, device).synchronize
    synchronize()
    count, began = 0, time.perf_counter()
    while count < 3 or (count < 200 and time.perf_counter() - began < ROUND_SECONDS):
        call()
        count += 1
        if waits:
            synchronize()
    synchronize()
    return (time.perf_counter() - began) / count * 1e6


def rows_of(name: str, args: argparse.Namespace, timings: Path) -> list[list[str]]:
    model, device = MODELS[name], args.device
    module = network(model).to(device)
    feeds = model.feeds(model.sizes(args.batch or model.batches[device][0]))
    inputs = [torch.from_numpy(x).to(device) for x in feeds.values()]
    precision = "fp16" if device == "cuda" else "fp32"
    options = {"precision": precision, "optimization_level": args.optimization_level}
    options |= {"timing_cache": timings, "threads": torch.get_num_threads()}
    torch.compiler.reset()
    switch, engine = Bypassable(), exported_engine(module, inputs, device, options)
    compiled = torch.compile(module, backend=switch, fullgraph=True, options=options)
    sides = [called_directly(engine, inputs, device), lambda: compiled(*inputs)]
    expected = as_arrays(module(*inputs))
    for side in sides:
        check_close(as_arrays(side()), expected, precision)
    note(f"{name} is built and right")
    switch.is_bypassed = True
    dynamo = statistics.median(microseconds(sides[1], device, False) for _ in range(args.rounds))
    switch.is_bypassed, rows = False, []
    for waits in (True, False) if device == "cuda" else (True,):
        turns = [[microseconds(x, device, waits) for x in sides] for _ in range(args.rounds)]
        direct, through = map(statistics.median, zip(*turns, strict=True))
        is_within = through <= direct * ALLOWED_RATIO + ALLOWED_MICROSECONDS
        calls = "waiting for each" if waits else "back to back"
        times = (f"{x:.0f}" for x in (direct, through, dynamo))
        rows.append([name, calls, *times, "yes" if is_within else "no"])
    return rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_models(parser, sets=("zoo", "workloads"))
    add_device(parser)
    parser.add_argument("--batch", type=positive, help="default: each model's first")
    parser.add_argument("--rounds", type=positive, default=11)
    parser.add_argument("--optimization-level", type=int, default=3, metavar="N")


def run(args: argparse.Namespace) -> None:
    silence_exporter()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    torch._dynamo.config.allow_rnn = True
    with tempfile.TemporaryDirectory() as scratch:  # one timing cache, so that both choose alike
        timings = Path(scratch, "timings")
        rows = [row for name in chosen_models(args) for row in rows_of(name, args, timings)]
    times = ["Engine, µs", "torch.compile, µs", "Dynamo alone, µs"]
    headings = ["Model", "Calls", *times, "Within 5% + 50 µs"]
    print_table(headings, rows, machine.describe(args.device))
