"""Precisions that the caller asks for, by the names or the operators of nodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from tempra.errors import EngineFileError, InputError, choose_from
from tempra.graph.value import Value
from tempra.importer.source import ModelSource, flat_model
from tempra.importer.walk import label as label_of
from tempra.precision.formats import BYTES, QUANTIZED, TYPES
from tempra.program.engine_file import Durable
from tempra.program.settings import BuildSettings, Layer

OVERRIDDEN = "it matches the override"


@dataclass(frozen=True)
class RequestedPrecisions:
    """The precision of the whole build, and those of single nodes."""

    precision: str
    nodes: Mapping[str, str]

    @staticmethod
    def of_build(settings: BuildSettings) -> RequestedPrecisions:
        nodes = {node: layer.precision for node, layer in settings.layers.items()}
        if unknown := [x for x in (settings.precision, *nodes.values()) if str(x) not in TYPES]:
            raise EngineFileError(f"the engine has a precision that Tempra lacks: {unknown[0]!r}")
        return RequestedPrecisions(settings.precision, nodes)

    @property
    def has_bytes(self) -> bool:
        return any(x in BYTES for x in (self.precision, *self.nodes.values()))

    @property
    def otherwise(self) -> str:
        """The precision of whatever is not quantized."""
        return "fp16" if self.precision in QUANTIZED else self.precision

    def of(self, value: Value) -> str:
        return self.of_nodes(value) or self.precision

    def of_nodes(self, value: Value) -> str | None:
        """A value that several nodes were fused into takes the most exact of their precisions."""
        asked = [self.nodes[node] for node in value.nodes if node in self.nodes]
        return min(asked, key=list(TYPES).index, default=None)

    def float_of(self, value: Value) -> str:
        return self.otherwise if (asked := self.of(value)) in QUANTIZED else asked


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
