"""Timing a stream of tokens, judging them, and listing the kernels of one step."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

import tempra
from benchmarks.measuring.cases import PROFILE_SECONDS
from benchmarks.reporting.console import markdown_table


class Timed(NamedTuple):
    tokens: list[int]
    first: float  # milliseconds from the call to the first token
    each: float  # the mean milliseconds for each later token
    total: float


def timed(generate: Any, *arguments: Any, **options: Any) -> Timed:
    began, tokens, times = time.perf_counter(), [], []
    for token in generate(*arguments, **options):
        tokens.append(int(token))
        times.append((time.perf_counter() - began) * 1e3)
    each = (times[-1] - times[0]) / max(len(times) - 1, 1)
    return Timed(tokens, times[0], each, (time.perf_counter() - began) * 1e3)


def shortfalls(logits: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
    """How far each token's logit is below the best, in standard deviations of that step's logits.

    The logits are a reference's, which was fed the same tokens. So a near tie does not spread.
    """
    rows = logits[-len(tokens) :].astype(np.float32)
    return (rows.max(1) - rows[np.arange(len(tokens)), tokens]) / rows.std(1)


def agreement(tokens: Iterable[int], theirs: Sequence[int]) -> str:
    """How many tokens are the peer's, up to the first that is not."""
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(tokens, theirs, strict=False))
    return f"{len([*pairs])} of {len(theirs)}"


def kernel_table(engine: "tempra.Engine", feeds: dict[str, np.ndarray]) -> str:
    """The kernels of one run, with those that every layer repeats on one line."""
    from tempra.tools.bench.profiling import profile_kernels
    from tempra.tools.bench.timing import TimingPlan

    groups = defaultdict(list)
    for kernel in profile_kernels(engine, feeds, TimingPlan(seconds=PROFILE_SECONDS))[0]:
        if kernel.calls:
            groups[kernel.kind, kernel.tactic, kernel.flops, kernel.bytes].append(kernel)
    rows = []
    for (kind, tactic, _, size), kernels in groups.items():
        total = sum(kernel.microseconds for kernel in kernels)
        figures = (
            f"{total:.1f}",
            f"{total / len(kernels):.1f}",
            f"{size * len(kernels) / total / 1e3:.0f}",
        )
        nodes = ", ".join(kernels[0].nodes[:3])
        rows.append((str(len(kernels)), *figures, kind, tactic, nodes))
    rows.sort(key=lambda row: -float(row[1]))
    headings = [
        "Kernels",
        "µs in all",
        "µs each",
        "GB/s",
        "Kind",
        "Tactic",
        "The first one's nodes",
    ]
    return markdown_table(headings, rows)
