"""Expand an operator that has no importer into the function body that the standard gives it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper
from onnx_ir.passes.common import InlinePass

from tempra.errors import ModelError
from tempra.importer.registry import has_no_effect
from tempra.symbolic.types import TensorType

_DOMAIN = "tempra.body"


def has_body(operator: str, domain: str, opset: int) -> bool:
    return onnx.defs.has(operator, opset, domain) and bool(
        _versions(onnx.defs.get_schema(operator, opset, domain))
    )


def captured(node: ir.Node) -> list[ir.Value]:
    """What the subgraphs of a node use from outside it."""
    graphs = [x.value for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH]
    inside = {*graphs, *(inner for graph in graphs for inner in graph.subgraphs())}
    used = (x for graph in graphs for inner in graph.all_nodes() for x in inner.inputs)
    return list({x: None for x in used if x is not None and x.name and x.graph not in inside})


def body_of(node: ir.Node, input_types: Sequence[TensorType | None], opset: int) -> ir.Graph:
    """A graph from the inputs that a node has, and those it captures, to the outputs it names.

    There is a type for each input that it has, or None for one that is not a tensor.
    """
    schema: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)
    call, given = _call(node, schema), iter(input_types)
    outer = {x.name or "": f"outer {n}" for n, x in enumerate(captured(node))}
    _rename_in_subgraphs(call, outer)
    types = [_type_proto(next(given)) if name else onnx.TypeProto() for name in call.input]
    version = max((v for v in _versions(schema) if v <= opset), default=min(_versions(schema)))
    try:
        if version in schema.function_opset_versions:
            text = schema.get_function_with_opset_version(version)
        else:
            text = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), [kind.SerializeToString() for kind in types]
            )
    except (onnx.shape_inference.InferenceError, RuntimeError, ValueError) as error:
        raise ModelError(f"its inputs and attributes do not fit the operator: {error}") from None
    if not (function := onnx.FunctionProto.FromString(text)).node:
        raise ModelError("its inputs and attributes do not fit the operator")
    named = [pair for pair in zip(call.output, function.output, strict=False) if pair[0]]
    call.output[:], function.output[:] = zip(*named, strict=True)
    call.input.extend([*[""] * (len(function.input) - len(call.input)), *outer.values()])
    function.input.extend(outer.values())
    return _inlined(call, function)


def _rename_in_subgraphs(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    for inner in (inner for attribute in node.attribute for inner in attribute.g.node):
        inner.input[:] = [names.get(name, name) for name in inner.input]
        _rename_in_subgraphs(inner, names)


def _versions(schema: Any) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]


def _call(node: ir.Node, schema: Any) -> onnx.NodeProto:
    """The node with every attribute spelled out, and with names that no body uses."""
    call = ir.serde.serialize_node(node)
    for name, attribute in node.attributes.items():
        if has_no_effect(name):
            continue
        if name not in schema.attributes or schema.attributes[name].type.value != attribute.type:
            raise ModelError(f"attribute {name!r} = {attribute.value!r} is not supported")
    for name, attribute in schema.attributes.items():
        if name not in node.attributes and attribute.required:
            raise ModelError(f"the attribute {name!r} is missing")
        if name not in node.attributes and attribute.default_value.name:
            call.attribute.append(attribute.default_value)
    for kind, names, formals in (
        ("input", call.input, schema.inputs),
        ("output", call.output, schema.outputs),
    ):
        names[:] = [name and f"{kind} {n}" for n, name in enumerate(names)]
        for n, formal in enumerate(formals):
            if formal.option == formal.option.Single and not any(names[n : n + 1]):
                raise ModelError(f"the {kind} {formal.name!r} is missing")
    if len(call.input) > schema.max_input or len(call.output) > schema.max_output:
        raise ModelError("it has too many inputs or outputs")
    return call


def _type_proto(kind: TensorType | None) -> onnx.TypeProto:
    if kind is None:
        return onnx.TypeProto()
    shape = [dim if isinstance(dim, int) else str(dim) for dim in kind.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(kind.dtype), shape)


def _inlined(call: onnx.NodeProto, function: onnx.FunctionProto) -> ir.Graph:
    call.domain = function.domain = _DOMAIN
    # The body was generated with the subgraphs in it, so the call does not pass them.
    plain = [x for x in call.attribute if x.type != x.GRAPH]
    call.ClearField("attribute")
    call.attribute.extend(plain)
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names if name]
        for names in (call.input, call.output)
    )
    proto = helper.make_model(
        helper.make_graph([call], "body", inputs, outputs),
        functions=[function],
        opset_imports=[*function.opset_import, helper.make_opsetid(_DOMAIN, 1)],
    )
    model = ir.serde.deserialize_model(proto)
    InlinePass()(model)
    return model.graph
