"""Turn a whole ONNX model into a graph of primitives."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from tempra.errors import ModelError, located
from tempra.graph import dims
from tempra.graph import primitives as p
from tempra.graph.dims import Dim
from tempra.graph.dtypes import Array, DType, is_float
from tempra.graph.folding import MOST_ELEMENTS
from tempra.graph.graph import Graph
from tempra.graph.reading import element_name, read_as
from tempra.graph.types import TensorType
from tempra.graph.value import Value
from tempra.importer.registry import Importer, element_type, find_importer

for _module in pkgutil.iter_modules([str(Path(__file__).parent)]):  # each registers its operators
    importlib.import_module(f"{__package__}.{_module.name}")

OPSETS = range(7, 30)
STANDARD = ("", "ai.onnx")


@dataclass(frozen=True)
class Declared:
    """An input as the model declares it. A free dimension is its name."""

    dtype: DType
    shape: tuple[int | str, ...]


def declared_inputs(model: ir.Model) -> dict[str, Declared]:
    inputs = {}
    for value in model.graph.inputs:
        name = value.name or ""
        if value.const_value is None:
            with located(f"input {name!r}"):
                inputs[name] = _declared(name, value)
    return inputs


def import_graph(model: ir.Model, weights: Mapping[str, Array], sizes: Mapping[str, Dim]) -> Graph:
    """`sizes` are the free dimensions, and the elements of inputs that the profiles limit."""
    opsets = {**model.opset_imports, **dict.fromkeys(STANDARD, _opset(model))}
    _refuse_unsupported(model, opsets)
    graph = Graph(weights)
    atoms = map(dims.as_atom, sizes.values())
    graph.symbols = {atom.name: atom for atom in atoms if isinstance(atom, dims.Symbol)}
    for name, declared in declared_inputs(model).items():
        shape = tuple(sizes[dim] if isinstance(dim, str) else dim for dim in declared.shape)
        value = graph.inputs[name] = graph.apply(p.Input(TensorType(declared.dtype, shape), name))
        value.name = name
        if element_name(name, 0) in sizes:
            elements = [element_name(name, n) for n in range(dims.typical(value.size))]
            symbols = (
                graph.symbols.get(x) or graph.symbol(x, *dims.bounds(sizes[x])) for x in elements
            )
            with graph.crediting([f"input {name!r}"]):
                read_as(value, tuple(symbols))
    values = dict(graph.inputs)

    def lookup(tensor: ir.Value) -> Value:
        name = tensor.name or ""
        if name not in values:
            if tensor.const_value is None:
                raise ModelError(f"nothing produces the tensor {name!r}")
            values[name] = _initializer(graph, name, element_type(tensor.const_value.dtype))
        return values[name]

    for node in model.graph:
        label = _label(node)
        with located(label), graph.crediting([label]):
            inputs = [lookup(x) if x is not None and x.name else None for x in node.inputs]
            values |= _import_node(graph, node, inputs, opsets)
    for output in model.graph.outputs:
        graph.set_output(output.name or "", lookup(output))
    return graph


def _importer_of(node: ir.Node, opsets: Mapping[str, int]) -> Importer | None:
    return find_importer(_operator(node), opsets.get(node.domain, 1))


def _import_node(
    graph: Graph, node: ir.Node, inputs: list[Value | None], opsets: Mapping[str, int]
) -> dict[str, Value]:
    convert = _importer_of(node, opsets)
    assert convert is not None
    while inputs and inputs[-1] is None:
        inputs.pop()
    attributes = {name: _attribute(attribute) for name, attribute in node.attributes.items()}
    results = convert(graph, inputs, attributes, len(node.outputs))
    for extra in node.outputs[len(results) :]:
        if extra.uses() or extra.is_graph_output():
            raise ModelError(f"its output {extra.name!r} (number {extra.index()}) is not supported")
    named = {x.name: result for x, result in zip(node.outputs, results, strict=False) if x.name}
    for name, result in named.items():
        result.name = result.name or name
    return named


def _initializer(graph: Graph, name: str, dtype: DType) -> Value:
    """Scalars and small integer tensors are settings, and are compiled in. The rest is opaque."""
    array = graph.weights[name]
    if array.ndim == 0 or (not is_float(dtype) and array.size <= MOST_ELEMENTS):
        graph.pinned.add(name)
        value = graph.constant(array)
    else:
        value = graph.apply(p.Weight(TensorType(dtype, array.shape), name))
    value.name = name
    return value


def _attribute(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        element_type(attribute.value.dtype)
        return attribute.value.numpy()
    return tuple(attribute.value) if isinstance(attribute.value, (list, tuple)) else attribute.value


def _declared(name: str, value: ir.Value) -> Declared:
    if not isinstance(value.type, ir.TensorType):
        raise ModelError("only tensors can be inputs, not sequences, maps or optional values")
    if value.shape is None:
        raise ModelError("the model does not declare its rank", hint="export it with a shape")

    def dimension(axis: int, dim: int | ir.SymbolicDim) -> int | str:
        known = dim if isinstance(dim, int) else dim.value
        is_anonymous = known < 0 if isinstance(known, int) else known in (None, "", "?")
        return f"{name}[{axis}]" if is_anonymous or known is None else known

    shape = tuple(dimension(axis, dim) for axis, dim in enumerate(value.shape))
    return Declared(element_type(value.type.dtype), shape)


def _opset(model: ir.Model) -> int:
    opset = next((model.opset_imports[d] for d in STANDARD if d in model.opset_imports), None)
    if opset is None or opset not in OPSETS:
        raise ModelError(
            f"the model has opset {opset}, and Tempra reads opsets {OPSETS[0]} to {OPSETS[-1]}",
            hint="export it again, or convert it with onnx.version_converter",
        )
    return opset


def _refuse_unsupported(model: ir.Model, opsets: Mapping[str, int]) -> None:
    lines = [
        f"{_label(node)} (opset {opsets.get(node.domain, 1)})"
        for node in model.graph.all_nodes()
        if not _importer_of(node, opsets)
    ]
    if lines:
        raise ModelError(
            "\n  ".join(["these nodes are not supported:", *lines]),
            hint="export the model with other operators in their place",
        )


def _operator(node: ir.Node) -> str:
    return node.op_type if node.domain in STANDARD else f"{node.domain}.{node.op_type}"


def _label(node: ir.Node) -> str:
    operator = _operator(node)
    if node.name or not node.outputs:
        return f"{operator} {node.name!r}"
    return f"{operator} giving {node.outputs[0].name!r}"
