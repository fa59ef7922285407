"""ONNX nodes as the importer sees them: which it can read, and how one calls a plugin."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tempra.importer.expansion import captured
from tempra.importer.model import OPSETS
from tempra.importer.plugins.classes import SHAPE_INPUTS
from tempra.importer.plugins.lookup import OVERRIDDEN, STANDARD_PLUGINS, identity_of
from tempra.importer.walk import STANDARD, is_readable, label
from tempra.plugins.registry import Identity, absence

__all__ = [
    "STANDARD", "captured", "complaint_about", "has_operator", "is_readable", "label",
    "plugin_node", "standard_plugins",
]  # fmt: skip


def has_operator(name: str) -> bool:
    return is_readable(ir.node(name, []), {"": OPSETS[-1]})


def complaint_about(node: ir.Node) -> str:
    """The error message for a node that the importer cannot read."""
    return f"{label(node)} is not supported, and {absence(identity_of(node))}"


def standard_plugins() -> dict[Identity, dict[str, bool]]:
    """The attributes of each standard plugin, and whether each is one number or a list."""
    return {
        identity: {
            x.name: x.annotation in ("int", "float")
            for x in importer.signature.parameters.values()
            if x.kind is x.KEYWORD_ONLY
        }
        for identity, importer in STANDARD_PLUGINS.items()
    }


def plugin_node(
    identity: Identity,
    fields: Mapping[str, Any],
    inputs: Sequence[ir.Value],
    shape_inputs: int,
    outputs: int,
) -> ir.Node:
    """The last `shape_inputs` of the inputs are shape inputs."""
    name, version, namespace = identity
    attributes = {
        key: ir.tensor(x) if isinstance(x, np.ndarray) else x for key, x in fields.items()
    }
    attributes |= {"plugin_version": version, "plugin_namespace": namespace}
    if shape_inputs:
        attributes[SHAPE_INPUTS] = [*range(len(inputs) - shape_inputs, len(inputs))]
    node = ir.node(name, inputs, attributes, num_outputs=outputs)
    node.metadata_props[OVERRIDDEN] = "1"  # The plugin wins over an operator of its name.
    return node
