"""Layers that call a plugin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import LayerType
from tempra.compat.tensorrt.network.layers.base import ILayer, Setting
from tempra.compat.tensorrt.network.onnx_writer import OnnxWriter
from tempra.compat.tensorrt.plugin.carriers import carried, outputs_of
from tempra.compat.tensorrt.plugin.registry import NodePlugin
from tempra.tools.facades.nodes import plugin_node


class _PluginLayer(ILayer):
    plugin = Setting()
    _shape_inputs = 0  # How many of the last inputs are shape inputs.

    def __init__(self, network: Any, inputs: Sequence[Any], plugin: Any, **more: Any) -> None:
        self.OUTPUTS = outputs_of(plugin)
        super().__init__(network, inputs, plugin=plugin, **more)

    def _emit(self, writer: OnnxWriter, *inputs: ir.Value) -> Any:
        plugin = self.plugin if isinstance(self.plugin, NodePlugin) else carried(self.plugin)
        return writer.append(
            plugin_node(
                plugin.identity, plugin.attributes, inputs, self._shape_inputs, self.OUTPUTS
            )
        )


class IPluginV2Layer(_PluginLayer):
    KIND = LayerType.PLUGIN_V2


class IPluginV3Layer(_PluginLayer):
    KIND = LayerType.PLUGIN_V3
