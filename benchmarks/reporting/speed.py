"""Speed results as a line each, as Markdown and as JSON."""

import json
import math
import shlex
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.measuring import machine
from benchmarks.measuring.cases import Result
from benchmarks.models import SETS
from benchmarks.reporting.console import markdown_table, note, sentence

LEGEND = (
    "Tempra's engines for the zoo take any batch and length within a profile whose optimum is the "
    "measured shape, and those for the exports have no profile; the peers' shapes are fixed. "
    "Speed-up is the fastest peer's time over Tempra's. Error is the relative L2 distance from "
    "ONNX Runtime."
)


def report(measured: Iterable[Result], device: str, method: str, json_path: Path | None) -> int:
    """Note each result as it comes, then print them all. Returns the exit status."""
    command, facts = f"python -m benchmarks {shlex.join(sys.argv[1:])}", machine.describe(device)
    context = {"command": command, "device": device, "machine": facts}
    results: list[Result] = []
    if json_path:
        write_json(json_path, results, context)  # A bad path should fail before the work.
    for result in measured:
        note(one_line(result))
        results.append(result)
        if json_path:
            write_json(json_path, results, context)
    print(markdown(results), f"{method} {LEGEND}", sentence(facts), sep="\n\n")
    print(f"\nMeasured by `{command}`.")
    return int(any(result.failures for result in results))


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


def markdown(results: Sequence[Result]) -> str:
    """A table for each set of models and thread count, and in the zoo for each batch size."""
    runners = dict.fromkeys(x for result in results for x in (*result.rounds, *result.failures))
    groups: dict[str, list[Result]] = {}
    for result in results:
        case = result.case
        family = next(name for name, models in SETS.items() if case.name in models).capitalize()
        batch = f", batch {case.batch}" * (len(case.model.batches[case.device]) > 1)
        threads = f", {case.threads} thread(s)" if case.threads else ""
        groups.setdefault(family + batch + threads, []).append(result)
    return "\n\n".join(
        f"### {title}\n\n{_section(group, list(runners))}" for title, group in groups.items()
    )


def write_json(path: Path, results: Sequence[Result], context: dict[str, object]) -> None:
    records = [
        {
            "model": result.case.name,
            "batch": result.case.batch,
            "threads": result.case.threads,
            "precision": result.case.precision,
            "milliseconds": result.milliseconds,
            "speedup": result.speedup,
            "error": None if result.error == math.inf else result.error,
            "build_seconds": result.build_seconds,
            "failures": result.failures,
            "rounds": result.rounds,
            "kernels": result.kernels,
        }
        for result in results
    ]
    path.write_text(json.dumps(context | {"results": records}, indent=2) + "\n")


def _section(results: Sequence[Result], runners: Sequence[str]) -> str:
    headings = ["Model", "Batch", *runners, "Speed-up", "Error", "Build, s"]
    rows = [
        [
            result.case.name,
            str(result.case.batch),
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
        rows.append([f"Geometric mean{coverage}", "", *[""] * len(runners), mean, "", ""])
    failures = "".join(
        f"\n- {result.case.name}, {runner}: {reason}"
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
