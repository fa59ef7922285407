"""Say plainly what Tempra leaves out on purpose: strings, maps and the operators of ai.onnx.ml."""

from __future__ import annotations

from collections.abc import Iterator

import onnx

from tempra.errors import ModelError, listed

CLASSICAL_ML = "ai.onnx.ml"
NUMBERS_ONLY = (
    "Tempra compiles neural networks over tensors of numbers, and leaves out strings, maps and "
    f"{CLASSICAL_ML}; run this model with ONNX Runtime, or export only its numeric part"
)


def refuse_maps_and_strings(graph: onnx.GraphProto) -> None:
    found: dict[str, list[str]] = {}
    for name, kind in _non_numeric(graph):
        found.setdefault(kind, []).append(name)
    if not found:
        return
    if operators := [node.op_type for node in graph.node if node.domain == CLASSICAL_ML]:
        found[f"operators of {CLASSICAL_ML}"] = operators
    uses = " and ".join(f"{kind} ({listed([*dict.fromkeys(x)], 3)})" for kind, x in found.items())
    raise ModelError(f"the model uses {uses}, which are not supported", hint=NUMBERS_ONLY)


def _non_numeric(graph: onnx.GraphProto) -> Iterator[tuple[str, str]]:
    for value in (*graph.input, *graph.output, *graph.value_info):
        kind = value.type
        while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
            kind = getattr(kind, field).elem_type
        if field == "map_type":
            yield value.name, "maps"
        elif kind.tensor_type.elem_type == onnx.TensorProto.STRING:
            yield value.name, "strings"
    for tensor in graph.initializer:
        if tensor.data_type == onnx.TensorProto.STRING:
            yield tensor.name, "strings"
