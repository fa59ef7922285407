"""Tempra's 8-bit engines beside its own FP16 ones, in alternating rounds on one GPU.

    python -m benchmarks.precision.gpu [MODEL:BATCH:PRECISION ...]

Times are of one replay of a CUDA graph, with the model's FP32 inputs and outputs on the device: the
median round. Weights are seeded and random, so the errors only show that the engines are sound.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from benchmarks import machine
from benchmarks.arguments import add_folder
from benchmarks.cases import Case
from benchmarks.console import markdown_table, sentence
from benchmarks.export import export_missing, onnx_path
from benchmarks.gpu import ROUNDS
from benchmarks.gpu_runners import GpuRunner, TempraRunner
from benchmarks.reference import Reference
from benchmarks.workers import Worker
from benchmarks.zoo import MODELS

CASES = (
    *("resnet50:64:fp16", "resnet50:64:int8", "resnet50:256:int8"),
    *("bert-base:64:fp16", "bert-base:64:int8", "bert-base:64:fp8"),
    *("vit-b16:64:fp16", "vit-b16:64:int8", "vit-b16:64:fp8"),
)
TOLERANCES = {"tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2, "int8": 0.08, "fp8": 0.15}
SAMPLES = 4  # that calibrate, and as many others that fill the batch


@dataclass(frozen=True)
class NarrowCase(Case):
    precision: str = "fp16"  # type: ignore[misc]


class Runner(TempraRunner):
    def __init__(self, case: NarrowCase) -> None:
        import torch

        GpuRunner.__init__(self)
        model = MODELS[case.model]
        drawn = model.feeds(model.sizes(2 * SAMPLES))
        feeds = {name: x[:SAMPLES] for name, x in drawn.items()}
        if case.precision.endswith("8"):
            case.build_options["calibration"] = [{n: x[SAMPLES:] for n, x in drawn.items()}]

        def filled(x: np.ndarray) -> np.ndarray:
            return np.resize(x, (case.batch, *x.shape[1:]))

        self._case = case
        self._expected = {n: filled(y) for n, y in Reference(case.path, 2).run(feeds).items()}
        self._inputs = {name: torch.from_numpy(filled(x)).cuda() for name, x in feeds.items()}
        self._outputs = {
            name: torch.full(y.shape, torch.nan, device="cuda")
            for name, y in self._expected.items()
        }
        torch.cuda.synchronize()


def _case(text: str, args: argparse.Namespace) -> NarrowCase:
    model, batch, precision = text.split(":")
    path, options = onnx_path(args.folder, "dynamo", model), {"timing_cache": args.timing_cache}
    return NarrowCase(model, path, "cuda", int(batch), None, options, precision)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--timing-cache", metavar="FILE")
    add_folder(parser)
    args = parser.parse_args()
    cases = [_case(text, args) for text in args.cases]
    export_missing(args.folder, ["dynamo"], {case.model for case in cases})
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(Runner, case)) for case in cases]
        for worker in workers:
            worker.wait()
        with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(len(workers)) as pool:
            list(pool.map(lambda worker: worker.call("build", lock.name), workers))
        rounds = [[worker.call("time_round") for worker in workers] for _ in range(ROUNDS)]
        errors = [worker.call("error") for worker in workers]
    rows, are_right = [], []
    for case, time, error in zip(cases, np.median(rounds, axis=0), errors, strict=True):
        are_right.append(error <= TOLERANCES[case.precision])
        verdict = f"{error:.1e}" + " (WRONG)" * (not are_right[-1])
        speed = f"{time:.3f}", f"{case.batch / time * 1e3:,.0f}"
        rows.append([case.model, str(case.batch), case.precision, *speed, verdict])
    print(markdown_table(["Model", "Batch", "Precision", "ms", "Samples/s", "Error"], rows))
    print(f"\n{sentence(machine.describe('cuda'))}")
    return 0 if all(are_right) else 1


if __name__ == "__main__":
    sys.exit(main())
