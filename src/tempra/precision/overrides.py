"""Precisions that the caller asks for, by the names or the operators of nodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from tempra.errors import InputError, choose_from
from tempra.importer.source import ModelSource, flat_model
from tempra.importer.walk import label as label_of
from tempra.precision.formats import TYPES
from tempra.precision.layers import OVERRIDDEN
from tempra.program.engine_file import Durable
from tempra.program.settings import Layer


def checked_precision(precision: object) -> str:
    if (name := str(precision).strip().lower()) not in TYPES:
        raise InputError(f"precision {precision!r} is not supported", hint=choose_from("", TYPES))
    return name


def with_overrides(durable: Durable, overrides: Mapping[str, str]) -> Durable:
    """Where several patterns match a node, the last wins."""
    if not isinstance(overrides, Mapping):
        raise InputError('`precision_overrides` must be a mapping, such as {"/head/*": "fp32"}')
    nodes = {
        label_of(node): [x for x in (node.name, *(y.name for y in node.outputs), node.op_type) if x]
        for node in flat_model(ModelSource(durable.model, {})).graph.all_nodes()
    }
    layers: dict[str, Layer] = {}
    for key, precision in overrides.items():
        pattern = str(key)
        layer = Layer(checked_precision(precision), f"{OVERRIDDEN} {pattern!r}")
        matched = [
            label
            for label, names in nodes.items()
            if pattern in (label, *names) or any(fnmatchcase(name, pattern) for name in names)
        ]
        if not matched:
            known = dict.fromkeys(name for names in nodes.values() for name in names)
            nearest = choose_from(pattern, known)
            raise InputError(
                f"the precision override {pattern!r} matches no node, tensor or operator",
                hint=nearest if len(nearest) < 500 else "a pattern may use * and ?",
            )
        layers |= dict.fromkeys(matched, layer)
    return replace(durable, settings=replace(durable.settings, layers=layers))
