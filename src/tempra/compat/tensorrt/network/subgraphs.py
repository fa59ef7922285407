"""Cutting the bodies of loops and branches out of an ONNX graph.

TensorRT has no subgraphs: a layer is inside a loop because it depends on one of the loop's
recurrences or iterators. So layers are all written into the main graph, and those inside are moved
out once the loop is complete.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from tempra.tools.facades.nodes import captured


def operands(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and the outer values that its subgraphs read."""
    return [x for x in (*node.inputs, *captured(node)) if x is not None]


def dependents(graph: ir.Graph, roots: Iterable[ir.Value]) -> list[ir.Node]:
    """The nodes that depend on any of the roots, in the graph's order."""
    reached, found = set(roots), []
    for node in graph:
        if not reached.isdisjoint(operands(node)):
            reached.update(node.outputs)
            found.append(node)
    return found


def needed_for(results: Iterable[ir.Value], nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Those of the nodes that the results depend on, in the same order."""
    wanted, found = set(results), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(operands(node))
            found.append(node)
    return found[::-1]


def cut_out(
    graph: ir.Graph, nodes: Sequence[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value]
) -> ir.Graph:
    """Move the nodes into a subgraph, together with those that produce its outputs."""
    moved = [*dict.fromkeys([*nodes, *filter(None, (x.producer() for x in outputs))])]
    graph.remove(moved)
    return ir.Graph(inputs, outputs, nodes=moved, name="body")


def copied(
    node: ir.Node, inputs: Sequence[ir.Value | None], outer: Mapping[ir.Value, ir.Value]
) -> ir.Node:
    """A copy with other inputs, and with `outer` applied to the values that its subgraphs read."""

    def attribute(given: ir.Attr) -> ir.Attr:
        if given.type != ir.AttributeType.GRAPH:
            return given
        graph = given.value.clone(allow_outer_scope_values=True)
        for inner in graph.all_nodes():
            for number, value in enumerate(inner.inputs):
                inner.replace_input_with(number, outer.get(value, value))
        return ir.AttrGraph(given.name, graph)

    return ir.Node(
        node.domain,
        node.op_type,
        inputs,
        [*map(attribute, node.attributes.values())],
        overload=node.overload,
        outputs=[ir.Value(name=x.name) for x in node.outputs],
        metadata_props=dict(node.metadata_props),
    )
