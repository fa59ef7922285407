"""The time of each kernel, and a trace of one run for Perfetto."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.runtime.execution.probe import Finished, Probe
from tempra.symbolic.dtypes import Array
from tempra.tools.bench.timing import TimingPlan, repeated
from tempra.tools.inspect.kernels import KernelInfo, kernels_of, work_of
from tempra.tools.probing import kernel_number


@dataclass(frozen=True)
class TimedKernel(KernelInfo):
    """In a loop, a kernel has several calls, whose work and times are added up."""

    calls: int
    microseconds: float  # the median of the runs
    share: float
    gflops_per_second: float
    gb_per_second: float


class _Call(NamedTuple):
    kernel: int
    seconds: float
    flops: int
    bytes: int


def profile_kernels(
    engine: Engine, feeds: Mapping[str, Array], schedule: TimingPlan
) -> tuple[list[TimedKernel], dict[str, Any]]:
    """The kernels, and the run of median length in the Trace Event format."""
    view = EngineView(engine)
    stages, steps = view.program.stages, list[Finished]()
    run = view.probed(Probe(steps.append))

    def call(finished: Finished) -> _Call:
        work, size = work_of(stages[finished.stage], finished.number), finished.sizes
        number = kernel_number(stages, finished)
        return _Call(number, finished.seconds, size(work.flops), size(work.bytes))

    def one_run() -> list[_Call]:
        steps.clear()
        run(feeds)
        return [*map(call, steps)]

    one_run()
    kernels = kernels_of(view.program, steps[-1].sizes.symbols if steps else {})
    runs = repeated(one_run, schedule.seconds / 3, schedule.iterations)
    totals = np.zeros((len(runs), len(kernels), 4))
    for own, calls in zip(totals, runs, strict=True):
        for number, *amounts in calls:
            own[number] += (1, *amounts)
    medians = np.median(totals, axis=0)
    timed = [
        TimedKernel(
            **vars(replace(kernel, flops=int(flops), bytes=int(moved))),
            calls=int(count),
            microseconds=1e6 * seconds,
            share=seconds and seconds / float(medians[:, 1].sum()),
            gflops_per_second=seconds and flops / seconds / 1e9,
            gb_per_second=seconds and moved / seconds / 1e9,
        )
        for kernel, (count, seconds, flops, moved) in zip(kernels, medians.tolist(), strict=True)
    ]
    typical = runs[np.argsort(totals[:, :, 1].sum(axis=1))[len(runs) // 2]]
    return timed, _trace(typical, kernels, engine.device)


def _trace(calls: Sequence[_Call], kernels: Sequence[KernelInfo], device: str) -> dict[str, Any]:
    """Kernels were timed one at a time, and are laid end to end."""
    track, now = {"pid": 1, "tid": 1}, 0
    events: list[dict] = [{"ph": "M", "name": "thread_name", "args": {"name": device}, **track}]
    for call in calls:
        kernel, nanoseconds = kernels[call.kernel], round(1e9 * call.seconds)
        name = f"{kernel.number} {kernel.kind}: {', '.join(kernel.nodes[:1])}"
        times = {"ts": now / 1e3, "dur": max(nanoseconds - 2, 0) / 1e3}  # rounding must not overlap
        facts = vars(kernel) | {"flops": call.flops, "bytes": call.bytes}
        events.append({"ph": "X", "name": name, "cat": kernel.kind, "args": facts} | times | track)
        now += nanoseconds
    return {"traceEvents": events, "displayTimeUnit": "ns"}
