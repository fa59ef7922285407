"""Time single operators in FP32 beside a peer, and list the worst first.

On a GPU the peer is eager PyTorch with TF32 off, and on the CPU it is ONNX Runtime. Outputs are
checked against ONNX Runtime. Exits with status 1 if any is wrong, or if any build fails.
"""

import argparse
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import tempra
from benchmarks.gpu.turns import GpuTurns
from benchmarks.measuring import arguments, machine, rounds
from benchmarks.measuring.reference import TOLERANCES, Reference, worst_error
from benchmarks.measuring.workers import describe_exception
from benchmarks.models.model import Tensors
from benchmarks.reporting.console import note, print_table
from benchmarks.sweep.operators import OPERATORS
from tempra.host import usable_cores

Call = Callable[[], object]
METHOD = (
    "FP32. Wall milliseconds of one call that waits for its result, on tensors in the device's "
    "memory: the median round. The floor is the time of a copy that moves as many bytes as the "
    "inputs, the weights and the outputs have."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help=", ".join(OPERATORS))
    parser.add_argument("--rounds", type=arguments.positive, default=3, metavar="N")
    arguments.add_device(parser)
    arguments.add_build_options(parser)
    arguments.add_saved_engines(parser)


def run(args: argparse.Namespace) -> int:
    if unknown := set(args.operators) - set(OPERATORS):
        raise SystemExit(f"there is no operator {unknown.pop()!r}: see --help")
    options = arguments.build_options(args) | {"device": args.device}
    spawn, rows, failed = multiprocessing.get_context("spawn"), [], False
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.engine_folder(args) or Path(scratch)
        with ProcessPoolExecutor(usable_cores(), spawn) as pool:
            names = args.operators or OPERATORS
            builds = {name: pool.submit(_build, name, folder, options) for name in names}
        if args.build_only:
            for build in builds.values():
                build.result()  # It raises what the build did.
            return 0
        for name, build in builds.items():
            try:
                rows.append((name, *_measure(name, build.result(), args.device, args.rounds)))
                note(f"{name}: {rows[-1][1]:.3f} ms beside {rows[-1][2]:.3f}")
            except (tempra.Error, ValueError) as error:
                note(f"{name} failed: {describe_exception(error)}")
                failed = True
    rows.sort(key=lambda row: row[2] / row[1])
    cells = [
        [name, *(f"{x:.3f}" for x in (own, peer, floor)), f"{own / peer:.2f}"]
        for name, own, peer, floor in rows
    ]
    headings = ["Operator", "Tempra", "Peer", "Floor", "Over the peer"]
    print_table(headings, cells, machine.describe(args.device), METHOD)
    return int(failed)


def _build(name: str, folder: Path, options: dict) -> Path:
    """The model's file. The engine and the outputs that are expected lie beside it."""
    if (path := folder / f"{name}.onnx").with_suffix(".engine").exists():
        return path
    model, feeds = OPERATORS[name].model_and_feeds()
    path.write_bytes(model.SerializeToString())
    np.savez(path.with_suffix(".npz"), **Reference(path, 1).run(feeds))
    with GpuTurns(folder / "lock") as turns:
        progress = turns.progress if options["device"] == "cuda" else None
        tempra.build(path, progress=progress, **options).save(path.with_suffix(".engine"))
    return path


def _measure(name: str, path: Path, device: str, count: int) -> list[float]:
    expected = dict(np.load(path.with_suffix(".npz")))
    engine, tensors = tempra.load(path.with_suffix(".engine")), OPERATORS[name].tensors()
    feeds = {name: x for name, x in tensors.items() if name.islower()}
    # ONNX Runtime's own long sums are less exact than a single product.
    if (error := worst_error(engine.run(feeds), expected)) > 10 * TOLERANCES["fp32"]:
        raise ValueError(f"the outputs are wrong: relative error {error:.1e}")
    moved = np.empty(sum(x.nbytes for x in (*tensors.values(), *expected.values())) // 2, np.uint8)
    if device == "cuda":
        calls = _on_gpu(name, engine, tensors, moved)
    else:
        peer = Reference(path, usable_cores(), spins=True)
        copy = partial(np.copyto, np.ones_like(moved), np.ones_like(moved))
        calls = [partial(engine.run, feeds), partial(peer.run, feeds), copy]
    runners = {str(n): lambda _, call=call: call() for n, call in enumerate(calls)}
    return [*map(statistics.median, rounds.interleaved(runners, {}, count).values())]


def _on_gpu(name: str, engine: tempra.Engine, tensors: Tensors, moved: np.ndarray) -> list[Call]:
    import torch

    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    placed = {name: torch.from_numpy(x).cuda() for name, x in tensors.items()}
    feeds = {name: x for name, x in placed.items() if name.islower()}
    source = torch.from_numpy(moved).cuda()

    def waiting(call: Call) -> Call:
        return lambda: (call(), torch.cuda.synchronize())

    peer = partial(OPERATORS[name].torch, torch, *placed.values())
    return [partial(engine.run, feeds), waiting(peer), waiting(source.clone)]
