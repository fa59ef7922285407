"""The rewrite driver: it applies rules until none matches, and merges equal values."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tempra.graph.graph import Graph, ancestors
from tempra.graph.primitives import VIEWS, Constant, Op
from tempra.graph.value import Value

log = logging.getLogger("tempra")


@dataclass(frozen=True)
class Declined:
    """The pattern matched, but the rewrite would be wrong or slower. The reason is logged."""

    reason: str


# None where the pattern does not match; otherwise what replaces the value, or several values.
Outcome: TypeAlias = Value | Mapping[Value, Value] | Declined | None


@dataclass(frozen=True)
class Rule:
    root: type[Op]
    rewrite: Callable[[Value], Outcome]

    @property
    def name(self) -> str:
        return self.rewrite.__name__


def rule(root: type[Op]) -> Callable[[Callable[[Value], Outcome]], Rule]:
    """Make a rule of a function that is tried on each value of one primitive."""
    return lambda rewrite: Rule(root, rewrite)


def apply_rules(graph: Graph, rules: Iterable[Rule]) -> None:
    """Rewrite until no rule matches. Each rule must simplify the graph, so that this ends."""
    rules = list(rules)
    while _sweep(graph, rules):
        pass


def _sweep(graph: Graph, rules: list[Rule]) -> bool:
    changed = False
    seen: dict[tuple[Op, tuple[Value, ...]], Value] = {}
    for value in graph:
        if value not in graph:
            continue
        twin = seen.setdefault((value.op, value.inputs), value)
        if twin is not value and twin in graph:
            if any(
                not isinstance(x.op, Constant) for x in value.inputs
            ):  # Otherwise it is no node's work.
                twin.nodes = tuple(dict.fromkeys(twin.nodes + value.nodes))
            graph.replace(value, twin)
            changed = True
        else:
            changed |= any(_apply(graph, r, value) for r in rules if isinstance(value.op, r.root))
    return changed


def _apply(graph: Graph, rule: Rule, value: Value) -> bool:
    with graph.crediting(value.nodes):
        outcome = rule.rewrite(value)
    if isinstance(outcome, Declined):
        log.debug("%s declined at %s: %s", rule.name, ", ".join(value.nodes), outcome.reason)
    if outcome is None or isinstance(outcome, Declined):
        return False
    graph.applied_rules.add(rule.name)
    replacements = {value: outcome} if isinstance(outcome, Value) else outcome
    made = ancestors(replacements.values(), stop=graph.__contains__)
    dropped = [gone for old, new in replacements.items() for gone in graph.replace(old, new)]
    nodes = tuple(
        dict.fromkeys(node for gone in reversed(dropped) if gone.inputs for node in gone.nodes)
    )
    workers = [new for new in made if new.inputs and not isinstance(new.op, VIEWS)] or made
    for new in made:
        new.nodes = nodes if new in workers else ()
    return True
