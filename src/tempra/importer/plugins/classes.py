"""Make a node's class plugin, and agree on its tensors' shapes and types."""

from __future__ import annotations

import difflib
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from tempra.errors import ModelError
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.importer.plugins.calls import add_call
from tempra.importer.plugins.lookup import identity_of
from tempra.plugins.classes import Creator, DynamicDescs, Phase
from tempra.plugins.failures import PluginError, ask, blaming, made
from tempra.plugins.fields import PluginField, PluginFieldType
from tempra.plugins.instances import Instance
from tempra.plugins.tensors import (
    DataType,
    DimensionExpr,
    DimsExprs,
    DynamicPluginTensorDesc,
    ExprBuilder,
    PluginTensorDesc,
    dim_of,
)
from tempra.program.plugin_call import Count, Recipe
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.dtypes import I32, I64, limits

log = logging.getLogger("tempra")

SHAPE_INPUTS = "tensorrt_plugin_shape_input_indices"

# What a tensor may be cast to, if the plugin refuses its own type: the most exact first.
_FLOATS = (DataType.FLOAT, DataType.HALF, DataType.BF16)
_INTEGERS = (DataType.INT64, DataType.INT32)


@dataclass(frozen=True)
class ClassDraft:
    """A plugin in its BUILD phase, and a recipe that still lacks all that depends on the device."""

    instance: Instance
    recipe: Recipe
    devices: Sequence[str]
    inputs: DynamicDescs
    outputs: DynamicDescs
    room: list[tuple[int, ...]]  # Each output has at most this shape at the profile's optimum.


def called(
    graph: Graph,
    node: ir.Node,
    creator: Creator,
    given: Sequence[Value],
    attributes: Mapping[str, Any],
) -> list[Value]:
    attributes = dict(attributes)
    inputs, shape_inputs = _parted(given, attributes.pop(SHAPE_INPUTS, ()))
    fields = _fields(graph.label, creator, attributes)
    instance = Instance.created(creator, node.name or "", fields, Phase.BUILD)
    plugin, own_types = instance.build, [DataType.of(x.dtype) for x in inputs]

    builder = ExprBuilder(own_types, graph.symbol)
    shapes = _output_shapes(plugin, [x.shape for x in inputs], shape_inputs, builder)
    counts, device = builder._counts, "cuda" if "cuda" in creator.devices else "cpu"
    spans = [_spans(shape, counts) for shape in (*(x.shape for x in inputs), *shapes)]
    wanted = _output_types(plugin, own_types)
    descs = _negotiated(plugin, own_types, spans, device)
    takes, gives = descs[: len(inputs)], descs[len(inputs) :]

    results = [(x.desc.type.dtype, shape) for x, shape in zip(gives, shapes, strict=True)]
    for count in counts:
        if results[count.output : count.output + 1] not in ([(I32, ())], [(I64, ())]):
            raise PluginError(f"output {count.output} is a size, so it must be a scalar integer")
    cast = [_cast(x, desc.desc.type) for x, desc in zip(inputs, takes, strict=True)]
    recipe = Recipe(*identity_of(node), False, node.name or "", (), "")
    recipe = replace(recipe, aliases=_aliases(plugin, cast, results))
    room = [tuple(dims.typical(_at_most(dim, counts)) for dim in shape) for shape in shapes]
    draft = ClassDraft(instance, recipe, creator.devices, takes, gives, room)
    return list(map(_cast, add_call(graph, draft, cast, results, counts), wanted))


def _parted(given: Sequence[Value], indices: Any) -> tuple[list[Value], list[Shape]]:
    """The inputs that `enqueue` gets, and the elements of those that only decide shapes."""
    if not isinstance(indices, tuple) or not all(n in range(len(given)) for n in indices):
        raise ModelError(f"{SHAPE_INPUTS} = {indices!r} is not a list of its inputs' numbers")
    inputs = [x for n, x in enumerate(given) if n not in indices]
    return inputs, [x.graph.sizes(x) for n, x in enumerate(given) if n in indices]


def _fields(node: str, creator: Creator, attributes: Mapping[str, Any]) -> list[PluginField]:
    with blaming("the creator's field_names"):
        names = [field.name for field in creator.field_names]
    missing = [name for name in names if name not in attributes]
    extra = [name for name in attributes if name not in names]
    spellings = {name.lower(): name for name in missing}
    for name in extra:  # The plugin would use its default in place of a misspelt attribute.
        if near := difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0.8):
            raise ModelError(
                f"its plugin does not take the attribute {name!r}",
                hint=f"rename it to {spellings[near[0]]!r}, or else remove it",
            )
    if missing:
        log.warning("%s has no attributes for its plugin's fields %s", node, missing)
    if extra:
        log.warning("%s has attributes that its plugin does not take: %s", node, extra)
    return [_field(name, attributes[name]) for name in names if name in attributes]


def _field(name: str, given: Any) -> PluginField:
    if isinstance(given, np.ndarray):
        return PluginField(name, given)
    items = given if isinstance(given, tuple) else (given,)
    if items and all(isinstance(x, (str, bytes)) for x in items):
        text = b"".join((x.encode() if isinstance(x, str) else x) + b"\0" for x in items)
        return PluginField(name, text, PluginFieldType.CHAR)
    if not all(isinstance(x, int) for x in items):
        return PluginField(name, items, PluginFieldType.FLOAT32)
    low, high = limits(I32)
    fits = all(low <= x <= high for x in items)
    return PluginField(name, items, PluginFieldType.INT32 if fits else PluginFieldType.INT64)


def _output_shapes(
    plugin: Any, inputs: Sequence[Shape], shape_inputs: Sequence[Shape], builder: ExprBuilder
) -> list[Shape]:
    exprs = ([DimsExprs([*map(DimensionExpr, x)]) for x in side] for side in (inputs, shape_inputs))
    shapes = made(plugin, "get_output_shapes", *exprs, builder)
    with blaming("reading the plugin's output shapes"):
        return _one_each(plugin, "shapes", [tuple(map(dim_of, shape)) for shape in shapes])


def _output_types(plugin: Any, inputs: Sequence[DataType]) -> list[DataType]:
    types = made(plugin, "get_output_data_types", list(inputs))
    with blaming("reading the plugin's output types"):
        return _one_each(plugin, "types", [*map(DataType.of, types)])


def _one_each(plugin: Any, what: str, items: list[Any]) -> list[Any]:
    if len(items) != plugin.num_outputs or not items:
        raise PluginError(f"the plugin has {plugin.num_outputs} outputs, and {len(items)} {what}")
    return items


def _spans(shape: Shape, counts: Sequence[Count]) -> list[tuple[int, ...]]:
    """The shape with -1 where it varies, and its least, usual and largest sizes."""

    def span(dim: Dim) -> tuple[int, int, int, int]:
        low, high = dims.bounds(dim)
        usual = min(dims.typical(dim), dims.typical(_at_most(dim, counts)))
        fixed = dim if isinstance(dim, int) else -1
        return fixed, int(max(low, 0)), usual, -1 if high == math.inf else int(high)

    return [tuple(span(dim)[n] for dim in shape) for n in range(4)]


def _at_most(dim: Dim, counts: Sequence[Count]) -> Dim:
    return dims.substitute(dim, {count.symbol: count.most for count in counts})


def _negotiated(
    plugin: Any, own: list[DataType], spans: Sequence[Sequence[tuple[int, ...]]], device: str
) -> DynamicDescs:
    """The first combination that the plugin takes. The model's own types come first."""

    def choices(kind: DataType) -> list[DataType]:
        family = next((x for x in (_FLOATS, _INTEGERS) if kind in x), ())
        return [*dict.fromkeys([kind, *family])]

    uniform = (
        [floats if x in _FLOATS else integers if x in _INTEGERS and integers else x for x in own]
        for floats in _FLOATS
        for integers in (None, *_INTEGERS)
    )
    ways = itertools.chain([own], uniform, itertools.product(*map(choices, own)))
    for types in itertools.islice(ways, max(plugin.format_combination_limit, 1)):
        pairs = zip([*types, *_output_types(plugin, types)], spans, strict=True)
        descs = [
            DynamicPluginTensorDesc(PluginTensorDesc(span[0], kind, device=device), *span[1:])
            for kind, span in pairs
        ]
        places = range(len(descs))
        if all(ask(plugin, "supports_format_combination", n, descs, len(own)) for n in places):
            return descs
    raise PluginError(
        f"the plugin takes neither inputs of {', '.join(x.name for x in own)} "
        "nor any types that they can be cast to",
        hint="its supports_format_combination must accept some in the LINEAR format",
    )


def _aliases(
    plugin: Any, inputs: Sequence[Value], results: Sequence[tuple[Any, Shape]]
) -> tuple[tuple[int, int], ...]:
    pairs = [(n, ask(plugin, "get_aliased_input", n)) for n in range(len(results))]
    for output, source in (pairs := [pair for pair in pairs if pair[1] != -1]):
        is_shared = sum(other == source for _, other in pairs) > 1
        if is_shared or source not in range(len(inputs)):
            raise PluginError(f"output {output} cannot be in the place of input {source!r}")
        if (inputs[source].dtype, inputs[source].shape) != results[output]:
            raise PluginError(f"output {output} must be like input {source}, whose place it takes")
    return tuple(pairs)


def _cast(x: Value, kind: DataType) -> Value:
    if (x.dtype, kind.dtype) == (I64, I32):
        low, high = limits(I32)
        x = x.checked((x >= low) & (x <= high), "{value} does not fit the plugin's INT32")
    return x.cast(kind.dtype)
