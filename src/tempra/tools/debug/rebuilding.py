"""Compiling an engine's model again: without some rewrites, or to see what the compiler makes."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.backends.interface import Dump, no_dump
from tempra.builder import pipeline
from tempra.graph import primitives as p
from tempra.graph.graph import Graph
from tempra.lowering.kernel_graph import SharedBuffers
from tempra.tools.inspect.kernels import kernels_of

_LONGEST_OPERATION = 200


def rebuilt(engine: Engine, skipped: Sequence[str] = (), dump: Dump = no_dump) -> Engine:
    view = EngineView(engine)
    durable, device, target = view.durable, view.device, view.program.target
    settings = replace(
        durable.settings, skipped_rewrites=(*durable.settings.skipped_rewrites, *skipped)
    )
    timer = device.ordinal if device.runs(target) else None
    durable, program = pipeline.compile_program(
        replace(durable, settings=settings), target, timer, {}, None, narrows=False, dump=dump
    )
    return view.with_program(durable, program)


def suspect_rewrites(engine: Engine) -> list[str]:
    """All but those that are skipped already, and the graph's rules that change nothing here."""
    view, applied = EngineView(engine), set[str]()

    def note(name: str, contents: Graph | str) -> None:
        if isinstance(contents, Graph):
            applied.update(contents.applied_rules)

    model = pipeline.optimized_model(view.durable, note)
    pipeline.kernel_graphs(model, view.durable, view.program.target, SharedBuffers(), False, note)
    idle = {rule.name for rules in pipeline.PASSES.values() for rule in rules} - applied
    return [
        x for x in pipeline.rewrite_names() if x not in {*idle, *view.settings.skipped_rewrites}
    ]


def guilty_rewrites(
    engine: Engine, is_right: Callable[[Engine], bool], announce: Callable[[str], None]
) -> list[str]:
    """The fewest rewrites, found by bisection, without which a wrong engine is right.

    There are none if it is wrong even without any. `announce` is told of each build.
    """
    guilty, suspects = list[str](), suspect_rewrites(engine)
    count = len(suspects)

    @functools.cache
    def is_right_without(*names: str) -> bool:
        announce(f"building without {len(names)} of {count} rewrites")
        return is_right(rebuilt(engine, names))

    if not is_right_without(*suspects):
        return []
    while suspects and not (guilty and is_right_without(*guilty)):
        low, high = 0, len(suspects) - 1  # Skipping all up to `high` is known to help.
        while low < high:
            middle = (low + high) // 2
            if is_right_without(*suspects[: middle + 1], *guilty):
                high = middle
            else:
                low = middle + 1
        guilty, suspects = [suspects[high], *guilty], suspects[:high]
    return guilty


def dumps_of(engine: Engine) -> dict[str, str]:
    """By file name: the graph after each pass, each kernel's code, and a list of the kernels."""
    files: dict[str, str] = {}

    def dump(name: str, contents: Graph | str) -> None:
        if isinstance(contents, Graph):
            name, contents = f"{len(files):02}-{name}.txt", graph_text(contents)
        files[name] = contents

    kernels = kernels_of(EngineView(rebuilt(engine, dump=dump)).program, {})
    files["kernels.json"] = json.dumps([*map(asdict, kernels)], indent=1)
    return files


def graph_text(graph: Graph) -> str:
    numbers = {value: f"%{number}" for number, value in enumerate(graph)}
    lines = []
    for value, number in numbers.items():
        is_named = isinstance(value.op, (p.Input, p.Weight))
        operation = type(value.op).__name__ if is_named else repr(value.op).removesuffix("()")
        if isinstance(value.op, p.Constant):
            operation = f"Constant {graph.contents(value).tolist()}"
        operands = "".join(f" {numbers[x]}" for x in value.inputs)
        notes = [repr(value.name)] * bool(value.name) + [*value.nodes] * bool(value.inputs)
        remark = f"  # {', '.join(notes)}" if notes else ""
        lines.append(f"{number}: {value.type} = {operation[:_LONGEST_OPERATION]}{operands}{remark}")
    lines += [f"output {name!r} = {numbers[value]}" for name, value in graph.outputs.items()]
    return "\n".join(lines) + "\n"
