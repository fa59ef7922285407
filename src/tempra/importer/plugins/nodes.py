"""Import a node through its plugin, of whichever kind that is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from tempra.errors import ModelError
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.importer.items import Item
from tempra.importer.plugins import classes, fused
from tempra.importer.plugins.calls import add_call
from tempra.importer.plugins.fused import Inline
from tempra.importer.plugins.lookup import IDENTIFYING, STANDARD_PLUGINS, creator_of, identity_of
from tempra.plugins.failures import PluginError
from tempra.plugins.functions import ArrayFunction, FunctionCreator, Fused, TritonKernel
from tempra.plugins.registry import creator_for
from tempra.plugins.specs import LAUNCHES, KernelLaunch, Spec, size_of
from tempra.program.plugin_call import Recipe, Result


@dataclass(frozen=True)
class FunctionDraft:
    recipe: Recipe  # The builder fills in its device.
    devices: Sequence[str]


class KernelDraft:
    """`tensors` are the call's inputs and then its outputs, of which the last may be temporary."""

    def __init__(self, launches: Sequence[KernelLaunch], tensors: Sequence[Spec]) -> None:
        self.launches, self.tensors = launches, tensors


def import_plugin_node(
    graph: Graph,
    node: ir.Node,
    items: Sequence[Item | None],
    attributes: Mapping[str, Any],
    inline: Inline,
) -> Sequence[Item]:
    inputs = [x for x in items if isinstance(x, Value | None)]
    if len(inputs) < len(items):
        raise ModelError("a plugin takes only tensors, not sequences or optional values")
    if fused.is_stored(node):
        return fused.replayed(node, inputs, inline)
    identity = identity_of(node)
    attributes = {name: x for name, x in attributes.items() if name not in IDENTIFYING}
    if identity in STANDARD_PLUGINS and not creator_of(node):
        return STANDARD_PLUGINS[identity](graph, inputs, attributes, len(node.outputs))
    if any(map(callable, attributes.values())):
        raise ModelError("a plugin cannot take a subgraph")
    creator, present = creator_for(identity), [x for x in inputs if x is not None]
    if isinstance(creator, Fused):
        keywords = creator.keywords(len(inputs), attributes)
        results = fused.traced(node, inputs, inline, lambda x: creator.call(x, keywords))
    elif len(present) < len(inputs):
        raise ModelError("only a fused plugin can do without an input that is not the last")
    elif isinstance(creator, FunctionCreator):
        results = _called(graph, node, creator, present, attributes)
    else:
        results = classes.called(graph, node, creator, present, attributes)
    _check_declared(node, results)
    return results


def _called(
    graph: Graph,
    node: ir.Node,
    creator: FunctionCreator,
    inputs: Sequence[Value],
    attributes: Mapping[str, Any],
) -> list[Value]:
    keywords = creator.keywords(len(inputs), attributes)
    specs = [Spec(map(size_of, x.shape), x.dtype) for x in inputs]
    if isinstance(creator, TritonKernel):
        return _launched(graph, creator, inputs, specs, keywords)
    assert isinstance(creator, ArrayFunction)
    recipe = Recipe(*identity_of(node), True, node.name or "", tuple(attributes.items()), "")
    results = _results(creator.described(specs, keywords))
    return add_call(graph, FunctionDraft(recipe, creator.devices), inputs, results)


def _launched(
    graph: Graph,
    creator: TritonKernel,
    inputs: Sequence[Value],
    specs: list[Spec],
    keywords: Mapping[str, Any],
) -> list[Value]:
    launches: list[KernelLaunch] = []
    with LAUNCHES.set_for(launches):
        outputs = creator.call(specs, keywords)
    _results(outputs)
    arguments = (x for call in launches for x in (*call.arguments, *call.keywords.values()))
    used = dict.fromkeys(x for x in arguments if isinstance(x, Spec) and x not in specs)
    for number, output in enumerate(outputs):
        if output not in used:
            raise PluginError(
                f"no kernel is given the plugin's output {number}, or it is an input",
                hint="make it with Spec or `like`, and pass it to `launch`",
            )
    results = _results([*used])
    if any(dim is None for _, pattern in results for dim in pattern):
        raise PluginError("the sizes of a kernel's tensors cannot depend on the data")
    values = add_call(graph, KernelDraft(launches, [*specs, *used]), inputs, results)
    return [values[[*used].index(output)] for output in outputs]


def _results(specs: Sequence[Any]) -> list[Result]:
    for number, spec in enumerate(specs):
        if not isinstance(spec, Spec):
            raise PluginError(
                f"output {number} is described by a {type(spec).__name__}, not a Spec"
            )
    return [(spec.dtype, spec._pattern) for spec in specs]


def _check_declared(node: ir.Node, results: Sequence[Value]) -> None:
    """Against what the model says of the node's outputs, as far as it says anything."""
    if any(x.uses() or x.is_graph_output() for x in node.outputs[len(results) :]):
        raise PluginError(
            f"it has {len(node.outputs)} outputs, and its plugin gives {len(results)}"
        )
    for output, result in zip(node.outputs, results, strict=False):
        dtype = output.dtype.numpy() if output.dtype else result.dtype
        shape = result.shape if output.shape is None else tuple(output.shape)
        pairs = zip(shape, result.shape, strict=False)
        clashes = any(isinstance(a, int) and isinstance(b, int) and 0 <= a != b for a, b in pairs)
        if dtype != result.dtype or len(shape) != result.rank or clashes:
            raise PluginError(
                f"the plugin gives {result.dtype}{list(result.shape)} for {output.name!r}, "
                f"which the model declares as {dtype}[{', '.join(map(str, shape))}]"
            )
