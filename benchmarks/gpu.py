"""`Context.enqueue` beside `torch.compile`, in alternating rounds on one GPU.

All the peers compile at once, then sit idle. Only then are Tempra's engines built, taking
turns on the GPU, and last each case is timed alone. Memory must hold every case together.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks.cases import TEMPRA, Case, Result
from benchmarks.console import note
from benchmarks.gpu_runners import TempraRunner, TorchRunner
from benchmarks.workers import Worker, WorkerError

ROUNDS = 21
BUILDS_AT_ONCE = 4
METHOD = (
    "FP16. Milliseconds of device time for one CUDA graph replay, with inputs and outputs on the "
    "device: the median round. PyTorch is given its images in FP16 and channels-last; Tempra "
    "takes and returns the ONNX file's FP32 tensors."
)
DEFAULT_PEER = "torch.compile"
AUTOTUNED_PEER = "max-autotune"
_MODES = {DEFAULT_PEER: None, AUTOTUNED_PEER: "max-autotune-no-cudagraphs"}

Workers = dict[str, Worker]


def measure(
    entries: Sequence[tuple[Case, Sequence[str]]],
    rounds: int,
    timeout: float,
    peer_deadline: float,
    export: Callable[[], None],
) -> Iterator[Result]:
    """Each case has its peers. They need no ONNX file, so `export` runs while they compile."""
    with ExitStack() as stack:
        deadline = time.monotonic() + peer_deadline
        contests: list[tuple[Result, Workers]] = []
        for case, peers in entries:
            workers = {x: stack.enter_context(Worker(TorchRunner, case, _MODES[x])) for x in peers}
            contests.append((Result(case), workers))
        export()
        for result, workers in contests:
            workers[TEMPRA] = stack.enter_context(Worker(TempraRunner, result.case))

        for result, workers in contests:
            for name in workers:
                seconds = timeout if name == TEMPRA else max(0, deadline - time.monotonic())
                _await_ready(result, workers, name, seconds)

        with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(BUILDS_AT_ONCE) as pool:
            list(pool.map(lambda pair: _ask(*pair, TEMPRA, timeout, "build", lock.name), contests))

        for result, workers in contests:
            _contest(result, workers, rounds, timeout)
            yield result
            for worker in workers.values():
                worker.close()


def _await_ready(result: Result, workers: Workers, name: str, seconds: float) -> None:
    try:
        workers[name].wait(seconds)
    except WorkerError as error:
        result.failures[name] = str(error)
        note(f"{result.case}: {name} failed: {error}")
    else:
        if name != TEMPRA:
            note(f"{result.case}: {name} is ready")


def _ask(result: Result, workers: Workers, name: str, timeout: float, *call: str) -> float | None:
    """A runner's answer, or None once it has failed."""
    if name in result.failures:
        return None
    try:
        return workers[name].call(*call, seconds=timeout)
    except WorkerError as error:
        result.failures[name] = str(error)
        note(f"{result.case}: {name} failed: {error}")
        return None


def _contest(result: Result, workers: Workers, rounds: int, timeout: float) -> None:
    for _ in range(rounds):
        for name in workers:
            if (milliseconds := _ask(result, workers, name, timeout, "time_round")) is not None:
                result.rounds.setdefault(name, []).append(milliseconds)
    result.milliseconds = {name: statistics.median(times) for name, times in result.rounds.items()}
    # Checked last, so that the replays that were timed are the ones judged.
    if (error := _ask(result, workers, TEMPRA, timeout, "error")) is not None:
        result.record_error(error)
