"""Speed results as a line each, as Markdown and as JSON."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cases import TEMPRA, Result
from benchmarks.console import markdown_table


def one_line(result: Result) -> str:
    parts = [f"{name} {_figure(time)} ms" for name, time in result.milliseconds.items()]
    if result.speedup is not None:
        parts.append(f"speed-up {result.speedup:.2f}")
    if result.error is not None:
        parts.append(f"error {result.error:.1e}")
    if result.build_seconds is not None:
        parts.append(f"built in {result.build_seconds:.0f} s")
    parts += [f"{name} FAILED: {reason}" for name, reason in result.failures.items()]
    return f"{result.case}: {', '.join(parts)}"


def markdown(results: Sequence[Result], peers: Sequence[str]) -> str:
    """A table for each batch size and thread count."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.case.conditions, []).append(result)
    return "\n\n".join(
        f"### {conditions.capitalize()}\n\n{_section(group, [TEMPRA, *peers])}"
        for conditions, group in groups.items()
    )


def write_json(path: Path, results: Sequence[Result], context: dict[str, object]) -> None:
    records = [
        {
            "model": result.case.model,
            "batch": result.case.batch,
            "threads": result.case.threads,
            "precision": result.case.precision,
            "milliseconds": result.milliseconds,
            "speedup": result.speedup,
            "error": None if result.error == math.inf else result.error,
            "build_seconds": result.build_seconds,
            "failures": result.failures,
            "rounds": result.rounds,
        }
        for result in results
    ]
    path.write_text(json.dumps(context | {"results": records}, indent=2) + "\n")


def _section(results: Sequence[Result], runners: Sequence[str]) -> str:
    headings = ["Model", *runners, "Speed-up", "Error", "Build, s"]
    rows = [
        [
            result.case.model,
            *(_time(result, runner) for runner in runners),
            _optional(result.speedup, ".2f"),
            _optional(result.error, ".1e"),
            _optional(result.build_seconds, ".0f"),
        ]
        for result in results
    ]
    if speedups := [result.speedup for result in results if result.speedup is not None]:
        coverage = "" if len(speedups) == len(results) else f" of {len(speedups)}"
        mean = f"{statistics.geometric_mean(speedups):.2f}"
        rows.append([f"Geometric mean{coverage}", *[""] * len(runners), mean, "", ""])
    failures = "".join(
        f"\n- {result.case.model}, {runner}: {reason}"
        for result in results
        for runner, reason in result.failures.items()
    )
    return markdown_table(headings, rows) + (f"\n{failures}" if failures else "")


def _time(result: Result, runner: str) -> str:
    if runner in result.failures:
        return "failed"
    return _figure(result.milliseconds[runner]) if runner in result.milliseconds else ""


def _figure(milliseconds: float) -> str:
    return f"{milliseconds:.3f}" if milliseconds < 10 else f"{milliseconds:.1f}"


def _optional(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)
