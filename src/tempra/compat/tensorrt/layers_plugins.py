"""Layers that call a plugin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tempra.compat.tensorrt.drafts import Draft
from tempra.compat.tensorrt.enums import LayerType
from tempra.compat.tensorrt.layer import ILayer, Setting
from tempra.compat.tensorrt.plugin_carriers import carried, outputs_of
from tempra.compat.tensorrt.plugin_registry import NodePlugin
from tempra.importer.plugin_classes import SHAPE_INPUTS
from tempra.importer.plugin_lookup import OVERRIDDEN


class _PluginLayer(ILayer):
    plugin = Setting()
    _shape_inputs = 0  # which come last

    def __init__(self, network: Any, inputs: Sequence[Any], plugin: Any, **more: Any) -> None:
        self.OUTPUTS = outputs_of(plugin)
        super().__init__(network, inputs, plugin=plugin, **more)

    def _emit(self, draft: Draft, *inputs: ir.Value) -> Any:
        plugin = self.plugin if isinstance(self.plugin, NodePlugin) else carried(self.plugin)
        name, version, namespace = plugin.identity
        given = plugin.attributes.items()
        attributes = {key: ir.tensor(x) if isinstance(x, np.ndarray) else x for key, x in given}
        attributes |= {"plugin_version": version, "plugin_namespace": namespace}
        if self._shape_inputs:
            attributes[SHAPE_INPUTS] = [*range(len(inputs))][-self._shape_inputs :]
        node = ir.node(name, inputs, attributes, num_outputs=self.OUTPUTS)
        node.metadata_props[OVERRIDDEN] = "1"  # it may have the name of an operator
        return draft.append(node)


class IPluginV2Layer(_PluginLayer):
    KIND = LayerType.PLUGIN_V2


class IPluginV3Layer(_PluginLayer):
    KIND = LayerType.PLUGIN_V3
