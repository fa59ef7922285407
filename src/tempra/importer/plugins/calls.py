"""Add the action that calls a plugin, and get its results."""

from __future__ import annotations

from collections.abc import Sequence

from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.importer.flow.handover import Handover
from tempra.program.control import Read
from tempra.program.plugin_call import Count, PluginCall, Result
from tempra.symbolic import dims


def add_call(
    graph: Graph,
    draft: object,
    inputs: Sequence[Value],
    results: Sequence[Result],
    counts: Sequence[Count] = (),
) -> list[Value]:
    """The builder turns the `draft` into what a program can store."""
    for number, (_, pattern) in enumerate(results):
        sizes = tuple(dim for dim in pattern if dim is not None)
        message = f"the plugin gives its output {number} the negative sizes {{}}"
        graph.require(dims.product(dims.is_at_most(0, dim) for dim in sizes), message, sizes)
    handover, node = Handover(graph), graph.label
    outputs = [handover.tensor(*result) for result in results]
    graph.scope.actions += [
        PluginCall(node, tuple(inputs), tuple(outputs), draft, tuple(results), tuple(counts)),
        *(Read(node, (outputs[count.output],), (), (count.symbol,)) for count in counts),
    ]
    handover.measure()
    return outputs
