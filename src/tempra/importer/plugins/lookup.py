"""Which plugin a node means. As in TensorRT's parser, the node's domain plays no part."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import onnx_ir as ir

from tempra.importer.registry import Function, Importer
from tempra.plugins.classes import Creator
from tempra.plugins.registry import Identity, get_plugin_registry

# Keys in a node's metadata, which the durable half keeps.
OVERRIDDEN = "tempra.plugin_override"  # The node's plugin replaces a built-in operator.
EXPANSION = "tempra.plugin_expansion"  # This holds a fused plugin's ONNX, in base64.

IDENTIFYING = ("plugin_version", "plugin_namespace")
STANDARD_PLUGINS: dict[Identity, Importer] = {}


def standard_plugin(*names: str, versions: str = "1") -> Callable[[Function], Function]:
    """Register an importer as some of TensorRT's plugins. Each character is a version."""

    def register(function: Function) -> Function:
        for name in names:
            STANDARD_PLUGINS.update({Identity(name, v): Importer(function, 1) for v in versions})
        return function

    return register


def identity_of(node: ir.Node) -> Identity:
    given = (node.attributes.get(name) for name in IDENTIFYING)
    version, namespace = (x and x.value for x in given)
    return Identity(node.op_type, str(version or "1"), str(namespace or ""))


def creator_of(node: ir.Node) -> Creator | None:
    return get_plugin_registry().get_creator(*identity_of(node))


def is_claimed(node: ir.Node) -> bool:
    """Whether a plugin was chosen for it when the engine was first built."""
    return OVERRIDDEN in node.metadata_props or EXPANSION in node.metadata_props


def has_plugin(node: ir.Node) -> bool:
    return is_claimed(node) or identity_of(node) in STANDARD_PLUGINS or bool(creator_of(node))


def override_with_plugins(model: ir.Model) -> None:
    """Give each node that has a registered plugin to it, before local functions are inlined."""
    for node in list(_nodes_in(model)):
        if not creator_of(node):
            continue
        node.metadata_props[OVERRIDDEN] = "1"
        if function := model.functions.get(node.op_identifier()):
            defaults = (x for x in function.attributes.values() if x.value is not None)
            node.attributes.update({x.name: x for x in defaults if x.name not in node.attributes})
            node.overload += OVERRIDDEN  # The node then no longer calls the function.


def _nodes_in(model: ir.Model) -> Iterator[ir.Node]:
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()
