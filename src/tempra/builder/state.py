"""Which of a model's outputs are its inputs in the next run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from tempra.errors import InputError, ShapeError
from tempra.graph.graph import Graph
from tempra.importer.model import declared_inputs
from tempra.runtime.tensors.feeds import check_names

_PAST = re.compile(r"^past(?:_key_values)?(?=[._]|$)")  # The output's name has "present" there.


def checked_pairs(model: ir.Model, pairs: Any) -> dict[str, str]:
    if not isinstance(pairs, Mapping):
        raise InputError(f"state must map the names of inputs to those of outputs, not {pairs!r}")
    check_names("input", [*declared_inputs(model)], pairs)
    check_names("output", [x.name or "" for x in model.graph.outputs], pairs.values())
    if len({*pairs.values()}) < len(pairs):
        raise InputError("an output can feed only one input of a state")
    return dict(pairs)


def state_pairs(graph: Graph, named: Mapping[str, str]) -> dict[str, str]:
    """The pairs that the user has `named`, or else those that have the usual names."""

    def can_feed(name: str, output: str) -> bool:
        past, present = graph.inputs[name], graph.outputs.get(output)
        return present is not None and (past.dtype, past.rank) == (present.dtype, present.rank)

    for name, output in named.items():
        if not can_feed(name, output):
            raise ShapeError(
                f"output {output!r}, {graph.outputs[output].type}, cannot feed "
                f"input {name!r}, {graph.inputs[name].type}"
            )
    return dict(named) or {
        name: output
        for name in filter(_PAST.match, graph.inputs)
        for output in (_PAST.sub("present", name), "present" + name.removeprefix("past"))
        if can_feed(name, output)
    }
