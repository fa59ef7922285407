"""What `build` and `inspect` say about a model or an engine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from rich.filesize import decimal

from tempra.cli.terminal import describe_shape, describe_some, say, show_table
from tempra.tools.inspect.facts import Facts


def show_model(facts: Facts) -> None:
    opsets = ", ".join(f"{domain} {number}" for domain, number in facts["opsets"].items())
    say(f"ONNX model {facts['name']!r} from {facts['producer'] or 'an unnamed producer'}; {opsets}")
    show_bindings(facts)
    say(f"Weights: {facts['weights']}, {decimal(facts['weight_bytes'])}")
    say(f"Operators: {_counts(facts['operators'].items())}")
    for node in facts["unsupported"]:
        say(f"Unsupported: {node}")
    if facts["problem"]:
        say(f"It cannot be imported: {' '.join(map(str.strip, facts['problem'].splitlines()))}")
    elif not facts["unsupported"]:
        say("Everything in it is supported")


def show_engine(facts: Facts) -> None:
    show_bindings(facts)
    for number, (profile, memory) in enumerate(
        zip(facts["profiles"], facts["context_bytes"], strict=True)
    ):
        if profile:
            say(f"Profile {number}: {_ranges(profile)}")
        say(f"Memory of a context: {_memory(**memory)}")
    kernels, weights = facts["kernels"], facts["summary"]["streamable_weights_size_in_bytes"]
    say(f"Memory of the weights: {decimal(weights)}")
    kinds = Counter(f"{kernel['precision']} {kernel['kind']}" for kernel in kernels)
    say(f"Kernels: {len(kernels)} ({_counts(kinds.most_common())})")
    for x in facts["plugins"]:
        name = "::".join(filter(None, [x["namespace"], x["name"]]))
        say(f"Plugin {name} version {x['version']} runs {x['node']}, on {x['device']}")
    for reason, count in Counter(
        f"{x['precision']}: {x['reason']}" for x in facts["layers"].values() if x["reason"]
    ).items():
        say(f"{count} layer(s) in {reason}")


def show_origin(facts: Facts) -> None:
    programs = ", ".join(
        x["target"] + " (of another release, so it would be rebuilt)" * (not x["readable"])
        for x in facts["programs"]
    )
    size = decimal(facts["file_bytes"]) + ", stripped of weights" * facts["stripped"]
    say(f"Engine of {size}, written by Tempra {facts['release']}, for {programs}")
    skipped = f", without {', '.join(facts['skipped_rewrites'])}" * bool(facts["skipped_rewrites"])
    say(f"Built in {facts['precision']} at level {facts['optimization_level']}{skipped}")


def show_kernels(facts: Facts) -> None:
    show_table(
        ["#", "Kind", "Precision", "Tactic", "ONNX nodes"],
        [
            [str(x["number"]), x["kind"], x["precision"], x["tactic"], describe_some(x["nodes"])]
            for x in facts["kernels"]
        ],
    )


def show_bindings(facts: Facts) -> None:
    show_table(
        ["", "Name", "Type", "Shape"],
        [
            [role, x["name"], x["dtype"], "?" if x["shape"] is None else describe_shape(x["shape"])]
            for role in ("input", "output")
            for x in facts[f"{role}s"]
        ],
    )


def _memory(optimum: int | None, most: int | None) -> str:
    if optimum is None:
        return "it depends on the data"
    limit = "with no limit" if most is None else f"and {decimal(most)} at most"
    return decimal(optimum) + f" at the optimum, {limit}" * (most != optimum)


def _counts(pairs: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{count} {name}" for name, count in pairs)


def _ranges(profile: Mapping[str, tuple[int, int, int | None]]) -> str:
    return ", ".join(
        f"{name} {smallest} {'or more' if largest is None else f'to {largest}'} (best at {optimum})"
        for name, (smallest, optimum, largest) in profile.items()
    )
