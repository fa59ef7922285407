"""Wall times of calls. Rivals take turns, so that a slow spell of the machine hits them alike."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.models.model import Tensors

Runner = Callable[[Tensors], object]

ROUND_SECONDS = 0.3
FEWEST_RUNS = 3


def seconds_of(function: Callable[..., object], *arguments: Any) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def interleaved(runners: dict[str, Runner], feeds: Tensors, rounds: int) -> dict[str, list[float]]:
    """The milliseconds of each runner's median call, in each round.

    A call that is longer than a round is a round by itself.
    """
    for run in runners.values():
        run(feeds)
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            _wait_until_idle()
            first = seconds_of(run, feeds)
            times[name].append(first * 1e3 if first > ROUND_SECONDS else time_round(run, feeds))
    return times


def time_round(run: Runner, feeds: Tensors) -> float:
    run(feeds)  # Wakes this runner's threads, and brings its data back into the caches.
    seconds: list[float] = []
    end = time.perf_counter() + ROUND_SECONDS
    while len(seconds) < FEWEST_RUNS or time.perf_counter() < end:
        seconds.append(seconds_of(run, feeds))
    return statistics.median(seconds) * 1e3


def _wait_until_idle(pause: float = 0.05, tries: int = 100) -> None:
    """Let the last runner's threads stop spinning. Forbidding them to spin would slow it down."""
    for _ in range(tries):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return
    raise RuntimeError(f"threads are still spinning {pause * tries:.0f} s after their last run")
