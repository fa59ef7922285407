"""An engine as one HTML page, which loads nothing else."""

from __future__ import annotations

import json
from importlib import resources
from pathlib import Path

from tempra.errors import InputError
from tempra.tools.inspect.facts import Facts
from tempra.tools.models import Model


def page(title: str, facts: Facts, model: Model) -> str:
    """Names reach the page only as JSON with no "<" in it, and its script shows them as text."""
    results: dict[str, list[str]] = {}
    for name in model.producers:
        results.setdefault(model.node_of(name), []).append(name)
    kernels = [
        kernel | {"inner": [name for node in kernel["nodes"] for name in results.get(node, ())]}
        for kernel in facts["kernels"]
    ]
    data = json.dumps(facts | {"title": title, "kernels": kernels}).replace("<", "\\u003c")
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return template.replace("{{facts}}", data)


def with_times(facts: Facts, path: Path) -> Facts:
    """With the kernels from a saved report of `tempra bench --profile --json`."""
    hint = "write it with `tempra bench ENGINE --profile --json`"
    try:
        report = json.loads(path.read_bytes())
        mark, sizes, kernels = report["fingerprint"], dict(report["sizes"]), report["kernels"]
        numbers = ("flops", "bytes", "microseconds", "share", "gflops_per_second", "gb_per_second")
        times = [{name: float(kernel[name]) for name in numbers} for kernel in kernels]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} holds no times of kernels ({error!r})", hint=hint) from error
    if mark != facts["fingerprint"] or len(times) != len(facts["kernels"]):
        raise InputError(f"the times in {path} are those of another engine", hint=hint)
    merged = [own | timed for own, timed in zip(facts["kernels"], times, strict=True)]
    return facts | {"kernels": merged, "sizes": sizes}
