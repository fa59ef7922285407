"""Turn a whole ONNX model into a graph of primitives."""

from __future__ import annotations

import importlib
import math
import pkgutil
import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx.defs
import onnx_ir as ir

from tempra.errors import ModelError, located
from tempra.graph import primitives as p
from tempra.graph.graph import Graph
from tempra.graph.reading import element_name, read_as
from tempra.importer.flow.branches import as_output
from tempra.importer.plugins.lookup import identity_of
from tempra.importer.refusals import CLASSICAL_ML, NUMBERS_ONLY
from tempra.importer.registry import OPERATORS, element_type
from tempra.importer.walk import STANDARD, Walk, is_plugin, is_readable, label, operator
from tempra.plugins.registry import HOW_TO_REGISTER, Identity, absence
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import Array, DType, is_float
from tempra.symbolic.types import TensorType

for _module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
    importlib.import_module(_module.name)  # each registers its operators

OPSETS = range(7, 30)
_LEAST_HOP = 4  # Models of spectra and of text take shorter steps.


@dataclass(frozen=True)
class Declared:
    """An input as the model declares it. A free dimension is its name."""

    dtype: DType
    shape: tuple[int | str, ...]
    may_be_sound: bool = False  # It holds floats, and the model starts by cutting frames.


def declared_inputs(model: ir.Model) -> dict[str, Declared]:
    inputs, has_frames = {}, _starts_with_frames(model.graph)
    for value in model.graph.inputs:
        name = value.name or ""
        if value.const_value is None:
            with located(f"input {name!r}"):
                if name in inputs:
                    raise ModelError("the model declares it twice")
                declared = _declared(name, value)
            inputs[name] = replace(declared, may_be_sound=has_frames and is_float(declared.dtype))
    return inputs


def _starts_with_frames(graph: ir.Graph) -> bool:
    """Whether an STFT, or a convolution with steps as long, comes before all other layers."""
    for node in graph:
        strides = node.attributes.get("strides") if node.op_type == "Conv" else None
        steps = strides.value if strides and strides.type == ir.AttributeType.INTS else None
        if node.op_type == "STFT" or (steps and len(steps) == 1 and steps[0] >= _LEAST_HOP):
            return True
        if node.op_type in ("MatMul", "Gemm", "LSTM", "GRU", "ConvTranspose"):
            break
    return False


def opsets_of(model: ir.Model) -> dict[str, int]:
    """The version that each domain is read as."""
    return {**model.opset_imports, **dict.fromkeys(STANDARD, _opset(model))}


def import_graph(
    model: ir.Model,
    weights: Mapping[str, Array],
    sizes: Mapping[str, Dim],
    into: Graph | None = None,
) -> Graph:
    """`sizes` are the free dimensions, and the elements of inputs that the profiles limit."""
    opsets = opsets_of(model)
    _refuse_unsupported(model, opsets)
    graph = Graph(weights) if into is None else into
    atoms = map(dims.as_atom, sizes.values())
    graph.symbols = {atom.name: atom for atom in atoms if isinstance(atom, dims.Symbol)}
    limited = {key.rpartition("(")[0] for key in sizes if re.search(r"\(\d+\)$", key)}
    for name, declared in declared_inputs(model).items():
        if lost := [dim for dim in declared.shape if isinstance(dim, str) and dim not in sizes]:
            raise ModelError(f"no profile has a range for {lost[0]!r}")
        shape = tuple(sizes[dim] if isinstance(dim, str) else dim for dim in declared.shape)
        value = graph.inputs[name] = graph.apply(p.Input(TensorType(declared.dtype, shape), name))
        value.name = name
        if name in limited:
            elements = [element_name(name, n) for n in range(dims.typical(value.size))]
            spans = {
                x: dims.bounds(sizes[x]) if x in sizes else (-math.inf, math.inf) for x in elements
            }
            symbols = (graph.symbols.get(x) or graph.symbol(x, *spans[x]) for x in elements)
            with graph.crediting([f"input {name!r}"]):
                read_as(value, tuple(symbols))
    results = Walk(graph, opsets, ChainMap()).through(model.graph, *graph.inputs.values())
    for output, result in zip(model.graph.outputs, results, strict=True):
        with located(f"output {output.name!r}"):
            graph.set_output(output.name or "", as_output(graph, result))
    return graph


def _declared(name: str, value: ir.Value) -> Declared:
    if not isinstance(value.type, ir.TensorType):
        raise ModelError("only tensors can be inputs, not sequences, maps or optional values")
    if value.shape is None:
        raise ModelError(
            "the model does not declare its rank",
            hint=f"give it to `build`, as in input_shapes={{{name!r}: [None, None]}} for rank 2",
        )

    def dimension(axis: int, dim: int | ir.SymbolicDim) -> int | str:
        known = dim if isinstance(dim, int) else dim.value
        is_anonymous = known < 0 if isinstance(known, int) else known in (None, "", "?")
        return f"{name}[{axis}]" if is_anonymous or known is None else known

    shape = tuple(dimension(axis, dim) for axis, dim in enumerate(value.shape))
    return Declared(element_type(value.type.dtype), shape)


def _opset(model: ir.Model) -> int:
    opset = next((model.opset_imports[d] for d in STANDARD if d in model.opset_imports), None)
    if opset is None and all(node.domain not in STANDARD for node in model.graph.all_nodes()):
        return OPSETS[-1]
    if opset is not None and opset < OPSETS[0] and _means_the_same(model, opset, OPSETS[0]):
        return OPSETS[0]
    if opset is None or opset not in OPSETS:
        raise ModelError(
            f"the model has {'no default opset' if opset is None else f'opset {opset}'}, "
            f"and Tempra reads opsets {OPSETS[0]} to {OPSETS[-1]}",
            hint="export it again, or convert it with onnx.version_converter",
        )
    return opset


def _means_the_same(model: ir.Model, old: int, new: int) -> bool:
    """Whether none of the model's operators changed between two opsets."""
    names = {node.op_type for node in model.graph.all_nodes() if node.domain in STANDARD}
    defined = (name for name in names if onnx.defs.has(name, new))  # Retired ones never changed.
    return all(onnx.defs.get_schema(name, new).since_version <= old for name in defined)


def plugins_in(model: ir.Model) -> list[Identity]:
    """Those that its nodes ask for."""
    opsets = opsets_of(model)
    return sorted({identity_of(x) for x in model.graph.all_nodes() if is_plugin(x, opsets)})


def _refuse_unsupported(model: ir.Model, opsets: Mapping[str, int]) -> None:
    """Each missing operator is named once, with the first node that uses it."""
    missing: dict[tuple[str, Identity], list[ir.Node]] = {}
    for node in model.graph.all_nodes():
        if not is_readable(node, opsets):
            missing.setdefault((node.domain, identity_of(node)), []).append(node)
    if not missing:
        return
    lines = []
    for (domain, identity), (first, *others) in missing.items():
        nodes = label(first) + (f" and {len(others)} more such node(s)" if others else "")
        is_left_out = domain == CLASSICAL_ML or _takes_only_strings(first)
        reason = "Tempra leaves it out" if is_left_out else absence(identity)
        if domain in STANDARD and f"com.microsoft.{first.op_type}" in OPERATORS:
            reason = "it is one of ONNX Runtime's operators, and needs the domain 'com.microsoft'"
        if later := OPERATORS.get(operator(first)):
            reason = f"it exists only from opset {min(x.since for x in later)} on"
        lines.append(f"{nodes} (opset {opsets.get(domain, 1)}): {reason}")
    hint = (
        NUMBERS_ONLY
        if any(x.domain == CLASSICAL_ML or _takes_only_strings(x) for x, *_ in missing.values())
        else "export the model with other operators in their place, "
        f"or write a plugin for each and {HOW_TO_REGISTER}"
    )
    raise ModelError("\n  ".join(["these nodes are not supported:", *lines]), hint=hint)


def _takes_only_strings(node: ir.Node) -> bool:
    return node.domain in STANDARD and node.op_type.startswith(("String", "Regex"))
