"""`torch.compile(backend="tempra")`, beside an engine of the same model that is called directly.

Both have fixed shapes, and are FP16 on a GPU and FP32 on the CPU. Times are the host's, so they
include Dynamo's guards and the check for changed weights. Outputs are checked against PyTorch's.
"""

import argparse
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


def as_arrays(results: Any) -> dict[str, Any]:
    tensors = [results] if isinstance(results, torch.Tensor) else results
    return {str(n): x.cpu().numpy() for n, x in enumerate(tensors)}


def called_directly(
    module: torch.nn.Module, inputs: list[torch.Tensor], device: str, options: dict[str, Any]
) -> Callable[[], Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(module, tuple(inputs), path, dynamo=True, verbose=False)
        engine = tempra.build(path, device=device, **options)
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
    inputs = [torch.from_numpy(x).to(device) for x in model.feeds(model.sizes(args.batch)).values()]
    precision = "fp16" if device == "cuda" else "fp32"
    options = {"precision": precision, "optimization_level": args.optimization_level}
    options |= {"timing_cache": timings, "threads": torch.get_num_threads()}
    torch.compiler.reset()
    compiled = torch.compile(module, backend=backend, fullgraph=True, options=options)
    sides = [called_directly(module, inputs, device, options), lambda: compiled(*inputs)]
    expected = as_arrays(module(*inputs))
    for side in sides:
        check_close(as_arrays(side()), expected, precision)
    note(f"{name} is built and right")
    rows = []
    for waits in (True, False) if device == "cuda" else (True,):
        turns = [[microseconds(x, device, waits) for x in sides] for _ in range(args.rounds)]
        direct, through = map(statistics.median, zip(*turns, strict=True))
        is_within = through <= direct * ALLOWED_RATIO + ALLOWED_MICROSECONDS
        calls = "waiting for each" if waits else "back to back"
        rows.append([name, calls, f"{direct:.0f}", f"{through:.0f}", "yes" if is_within else "no"])
    return rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_models(parser, sets=("zoo", "workloads"))
    add_device(parser)
    parser.add_argument("--batch", type=positive, default=1)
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
    headings = ["Model", "Calls", "Engine, µs", "torch.compile, µs", "Within 5% + 50 µs"]
    print_table(headings, rows, machine.describe(args.device))
