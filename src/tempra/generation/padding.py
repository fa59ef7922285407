"""On which side a model's prompts can be padded, so that a batch gives what each would alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.errors import InputError
from tempra.generation.inputs import DecoderInputs

if TYPE_CHECKING:
    import onnx

_SEQLENS, _BIAS = 5, 10  # among the inputs of GroupQueryAttention


def pads_right(engine: Engine, inputs: DecoderInputs) -> bool:
    """GroupQueryAttention reads only each row's length, so its real tokens must come first.

    Any other attention hides padding on the left, if it is told the mask and the positions.
    """
    import onnx

    for port in inputs.others:
        if all(isinstance(size, int) for size in port.shape[1:]):
            raise _refusal(f"padding would enter {port.name!r}, which has a fixed size")
    model = onnx.load_from_string(EngineView(engine).durable.model)
    nodes = [node for body in (model.graph, *model.functions) for node in _all_nodes(body)]
    grouped = [node for node in nodes if node.op_type == "GroupQueryAttention"]
    if not grouped:
        for role in ("attention_mask", "position_ids"):
            if role not in inputs.positional:
                raise _refusal(f"the model has no input {role!r} with which to skip padding")
        return False
    roles = inputs.positional.keys() & {"attention_mask", "seqlens_k"}
    lengths = {inputs.positional[role].name for role in roles}
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and not lengths.isdisjoint(node.input):
            lengths.update(filter(None, node.output))
    for node in grouped:
        if node.input[_SEQLENS] not in lengths or any(node.input[_BIAS : _BIAS + 1]):
            raise _refusal(f"node {node.name!r} does not skip padding by each row's length alone")
    return True


def _all_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)
        yield node


def _refusal(reason: str) -> InputError:
    return InputError(
        f"prompts of different lengths cannot share a batch, since {reason}",
        hint="give prompts of one length, or one prompt at a time",
    )
