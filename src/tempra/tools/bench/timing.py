"""Throughput and latency of the call that an application makes."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

import tempra
from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.runtime.execution.probe import Probe
from tempra.symbolic.dtypes import Array

Call = Callable[[], object]
Progress = Callable[[str, int, int], object]
T = TypeVar("T")

ROUNDS = 5  # Rivals take turns, so that a slow spell of the machine hits them alike.
SETTLE_SECONDS = 0.05  # The previous rival's threads need this long to stop spinning.


@dataclass(frozen=True)
class TimingPlan:
    """`seconds` and `iterations` are both minimums."""

    warm_up: float = 0.2
    seconds: float = 3
    iterations: int = 10
    streams: int = 1


@dataclass(frozen=True)
class Spread:
    """In milliseconds."""

    min: float
    median: float
    mean: float
    p90: float
    p95: float
    p99: float
    max: float

    @staticmethod
    def of(seconds: Sequence[float]) -> Spread:
        times = 1e3 * np.array(seconds)
        least, median, *tail = np.percentile(times, [0, 50, 90, 95, 99, 100]).tolist()
        return Spread(least, median, float(times.mean()), *tail)


@dataclass(frozen=True)
class Speed:
    runs: int
    runs_per_second: float
    latency: Spread


def race(calls: Sequence[Call], schedule: TimingPlan, progress: Progress) -> list[Speed]:
    """Each stream is a thread that makes one call after another."""
    times: list[list[float]] = [[] for _ in calls]
    walls = [0.0] * len(calls)
    least = -(-schedule.iterations // (ROUNDS * schedule.streams))
    has_ended = threading.Event()  # Without it, Ctrl-C would wait for the whole round.

    def timed(call: Call) -> float:
        if has_ended.is_set():
            raise CancelledError
        return _timed(call)

    with ThreadPoolExecutor(schedule.streams) as pool, ExitStack() as stack:
        stack.callback(has_ended.set)

        def on_all_streams(call: Call, seconds: float, count: int) -> list[float]:
            task = functools.partial(repeated, functools.partial(timed, call), seconds, count)
            streams = [pool.submit(task) for _ in range(schedule.streams)]
            return [seconds for stream in streams for seconds in stream.result()]

        progress("warming up", 0, 1)
        for call in calls:
            on_all_streams(call, schedule.warm_up, 1)
        for done in range(ROUNDS):
            progress("timing", done, ROUNDS)
            for number, call in enumerate(calls):
                if len(calls) > 1:
                    time.sleep(SETTLE_SECONDS)
                    on_all_streams(call, 0, 1)
                began = time.perf_counter()
                times[number] += on_all_streams(call, schedule.seconds / ROUNDS, least)
                walls[number] += time.perf_counter() - began
    pairs = zip(times, walls, strict=True)
    return [Speed(len(own), len(own) / wall, Spread.of(own)) for own, wall in pairs]


def latency_parts(
    engine: Engine, feeds: Mapping[str, Array], profile: int, schedule: TimingPlan
) -> dict[str, Spread]:
    """The host's time to start a run, the copies to and from the device, and the kernels.

    They are measured apart, on one stream, so they need not add up to the latency exactly.
    """
    probe = Probe()
    run = EngineView(engine).probed(probe)

    def whole_and_compute() -> tuple[float, float]:
        probe.seconds = 0
        return _timed(lambda: run(feeds)), probe.seconds

    def sampled(measure: Callable[[], T]) -> list[T]:
        measure()
        return repeated(measure, schedule.seconds / (2 * ROUNDS), schedule.iterations)

    whole, compute = np.transpose(sampled(whole_and_compute))
    if engine.device == "cpu":  # Kernels read and write the caller's arrays.
        enqueue, copies = whole - compute, [0.0]
    else:
        enqueue, copies = map(sampled, _gpu_measures(engine, feeds, profile))
    parts = {"enqueue": enqueue, "copies": copies, "compute": compute}
    return {name: Spread.of(seconds) for name, seconds in parts.items()}


def repeated(measure: Callable[[], T], seconds: float, least: int) -> list[T]:
    results: list[T] = []
    end = time.perf_counter() + seconds
    while len(results) < least or time.perf_counter() < end:
        results.append(measure())
    return results


def _gpu_measures(
    engine: Engine, feeds: Mapping[str, Array], profile: int
) -> tuple[Callable[[], float], Callable[[], float]]:
    context, results = engine.context(profile), engine.run(feeds)
    inputs, outputs = (
        {name: tempra.Tensor(x.shape, x.dtype, engine.device) for name, x in arrays.items()}
        for arrays in (feeds, results)
    )

    def copy_both_ways() -> None:
        for name, array in feeds.items():
            tempra.copy(inputs[name], array)
        for name, array in results.items():
            tempra.copy(array, outputs[name])

    def enqueue() -> float:
        seconds = _timed(lambda: context.enqueue(inputs, outputs))
        context.synchronize()
        return seconds

    copy_both_ways()
    return enqueue, functools.partial(_timed, copy_both_ways)


def _timed(call: Call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began
