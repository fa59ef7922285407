"""Check Tempra's outputs, and time `Context.enqueue` beside `torch.compile` on one GPU.

Every runner exports and compiles at once, each in a process of its own, and holds one lock
whenever it times kernels. Then each case is timed alone. Memory must hold every case together.
Exits with status 1 if any runner fails, or if Tempra's outputs are wrong.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu.runners import EagerRunner, GpuRunner, TempraRunner, TorchRunner
from benchmarks.measuring.cases import TEMPRA, Case, Result, add_case_arguments, chosen_cases
from benchmarks.measuring.reference import TOLERANCES
from benchmarks.measuring.workers import Worker, WorkerError
from benchmarks.models import MODELS
from benchmarks.reporting.console import note
from benchmarks.reporting.speed import report

ROUNDS = 21
METHOD = (
    "FP16. Milliseconds of device time for one CUDA graph replay, with inputs and outputs on the "
    "device: the median round. PyTorch is given its images in FP16 and channels-last; Tempra "
    "takes and returns the ONNX file's FP32 tensors. Where PyTorch cannot replay a graph, it runs "
    "eagerly under autocast, and both times are wall times. "
    "An error above 1e-2 fails, unless the peer's own is as large."
)
COMPILED, AUTOTUNED = "torch.compile", "max-autotune"

Runners = Mapping[str, Callable[[Case], GpuRunner]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_case_arguments(parser, ROUNDS)
    text = "add that mode of torch.compile, for these models or else for all"
    parser.add_argument("--max-autotune", nargs="*", choices=MODELS, metavar="MODEL", help=text)
    text = "append the tuner's timings of products to this file, for gpu-cost-model"
    parser.add_argument("--record-timings", type=Path, metavar="FILE", help=text)


def run(args: argparse.Namespace) -> int:
    if args.no_peers and args.max_autotune is not None:
        raise SystemExit("--max-autotune adds a peer, and --no-peers leaves them out")

    own = partial(TempraRunner, timings=args.record_timings)

    def runners(case: Case) -> Runners:
        if args.no_peers:
            return {TEMPRA: own}
        if not case.model.capturable:
            return {TEMPRA: own, "eager PyTorch": EagerRunner}
        chosen = {TEMPRA: own, COMPILED: TorchRunner}
        if args.max_autotune is not None and case.name in (args.max_autotune or MODELS):
            chosen[AUTOTUNED] = partial(TorchRunner, mode="max-autotune-no-cudagraphs")
        return chosen

    entries = [(case, runners(case)) for case in chosen_cases(args, "cuda", "fp16")]
    results = measure(entries, args.rounds, args.timeout, profile=args.profile)
    return report(results, "cuda", METHOD, args.json)


class Contest:
    """One case, and a process for each of its runners. A runner that fails is left out."""

    def __init__(self, case: Case, runners: Runners, stack: ExitStack) -> None:
        self.result = Result(case)
        self.workers = {name: stack.enter_context(Worker(x, case)) for name, x in runners.items()}

    def prepare(self, name: str, lock_path: str, deadline: float) -> None:
        try:
            self.workers[name].wait(max(0, deadline - time.monotonic()))
        except WorkerError as error:
            self._fail(name, error)
        seconds = self.ask(name, max(0, deadline - time.monotonic()), "build", lock_path)
        if name not in self.result.failures:
            note(f"{self.result.case}: {name} is ready")
        if name == TEMPRA:
            self.result.build_seconds = seconds

    def ask(self, name: str, timeout: float, *call: object) -> Any:
        """A runner's answer, or None once it has failed."""
        if name in self.result.failures:
            return None
        try:
            return self.workers[name].call(*call, seconds=timeout)
        except WorkerError as error:
            return self._fail(name, error)

    def time(self, rounds: int, timeout: float) -> None:
        times = self.result.rounds
        for _ in range(rounds):
            for name in self.workers:
                if (milliseconds := self.ask(name, timeout, "time_round")) is not None:
                    times.setdefault(name, []).append(milliseconds)
        self.result.milliseconds = {name: statistics.median(x) for name, x in times.items()}

    def peer_error(self, error: float, timeout: float) -> float:
        """The peer's own error, if Tempra's is above the tolerance. Some nets amplify rounding."""
        case = self.result.case
        if error <= TOLERANCES[case.precision] or COMPILED not in self.workers:
            return 0
        outputs = self.ask(COMPILED, timeout, "outputs")
        theirs = self.ask(TEMPRA, timeout, "error_of", outputs) if outputs else None
        note(f"{case}: the error of {COMPILED} is {theirs}")
        return theirs or 0

    def _fail(self, name: str, error: WorkerError) -> None:
        self.result.failures[name] = str(error)
        note(f"{self.result.case}: {name} failed: {error}")


def measure(
    entries: Sequence[tuple[Case, Runners]], rounds: int, timeout: float, *, profile: bool = False
) -> Iterator[Result]:
    """`timeout` counts from the start for the builds, so that one slow build cannot lose all."""
    with ExitStack() as stack, tempfile.TemporaryDirectory() as folder:
        deadline = time.monotonic() + timeout
        contests = [Contest(case, runners, stack) for case, runners in entries]
        jobs = [(contest, name) for contest in contests for name in contest.workers]
        # That mode times kernels all through its compilation, outside the lock, so it goes first.
        for autotuned in True, False:
            with ThreadPoolExecutor(len(jobs)) as pool:
                wave = [job for job in jobs if (job[1] == AUTOTUNED) == autotuned]
                list(pool.map(lambda job: job[0].prepare(job[1], f"{folder}/lock", deadline), wave))

        for contest in contests:
            contest.time(rounds, timeout)
            # The check comes after the timing, so that it judges the replays that were timed.
            error = contest.ask(TEMPRA, timeout, "error")
            if profile:
                contest.result.kernels = contest.ask(TEMPRA, timeout, "kernel_profile")
            if error is not None:
                contest.result.record_error(error, contest.peer_error(error, timeout))
            yield contest.result
            for worker in contest.workers.values():
                worker.close()
