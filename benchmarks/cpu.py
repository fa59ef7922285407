"""`Engine.run` beside its CPU peers, in interleaved rounds."""

import statistics
import time
from collections.abc import Iterator, Sequence

from benchmarks.cases import TEMPRA, Case, Result
from benchmarks.cpu_peers import PEERS, Runner
from benchmarks.reference import Reference, worst_error
from benchmarks.workers import WorkerError, describe_exception, in_own_process
from benchmarks.zoo import Tensors

ROUNDS = 7
ROUND_SECONDS = 0.3
FEWEST_RUNS = 3
METHOD = (
    "FP32. Milliseconds for one call, with NumPy arrays in and out: the median call of each "
    "runner's fastest round, as other work on a machine only ever adds time."
)


def measure(
    cases: Sequence[Case], peers: Sequence[str], rounds: int, timeout: float
) -> Iterator[Result]:
    for case in cases:
        try:
            yield in_own_process(_measure, case, peers, rounds, seconds=timeout)
        except WorkerError as error:
            yield Result(case, failures={TEMPRA: str(error)})


def _measure(case: Case, peers: Sequence[str], rounds: int) -> Result:
    result, feeds = Result(case), case.feeds()
    expected = Reference(case.path, case.threads).run(feeds)
    engine, result.build_seconds = case.build()
    result.record_error(worst_error(engine.run(feeds), expected))

    runners: dict[str, Runner] = {TEMPRA: engine.run}
    for name in peers:
        try:
            runners[name] = PEERS[name](case)
        except Exception as error:  # noqa: BLE001 - the table says so, and keeps the others
            result.failures[name] = describe_exception(error)

    result.rounds = interleaved(runners, feeds, rounds)
    result.milliseconds = {name: min(times) for name, times in result.rounds.items()}
    return result


def interleaved(runners: dict[str, Runner], feeds: Tensors, rounds: int) -> dict[str, list[float]]:
    """The milliseconds of each runner's median call, in each round."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            _wait_until_idle()
            times[name].append(_time_round(run, feeds))
    return times


def _time_round(run: Runner, feeds: Tensors) -> float:
    run(feeds)  # Wakes this runner's threads, and brings its data back into the caches.
    seconds: list[float] = []
    end = time.perf_counter() + ROUND_SECONDS
    while len(seconds) < FEWEST_RUNS or time.perf_counter() < end:
        began = time.perf_counter()
        run(feeds)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds) * 1e3


def _wait_until_idle(pause: float = 0.05, tries: int = 100) -> None:
    """Let the last runner's threads stop spinning. Forbidding them to spin would slow it down."""
    for _ in range(tries):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return
    raise RuntimeError(f"threads are still spinning {pause * tries:.0f} s after their last run")
