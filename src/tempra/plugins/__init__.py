"""Operators of your own. docs/plugins.md is the guide."""

from tempra.plugins import ops
from tempra.plugins.classes import (
    CreatorV2,
    CreatorV3,
    Phase,
    PluginCapabilityType,
    PluginV2,
    PluginV3,
    PluginV3Build,
    PluginV3Core,
    PluginV3Runtime,
)
from tempra.plugins.failures import PluginError
from tempra.plugins.fields import PluginField, PluginFieldCollection, PluginFieldType
from tempra.plugins.functions import function, fused, kernel
from tempra.plugins.library import include_folder
from tempra.plugins.registry import get_plugin_registry, load
from tempra.plugins.specs import Spec, cdiv, launch
from tempra.plugins.tensors import (
    DataType,
    DimensionExpr,
    DimensionOperation,
    DimsExprs,
    DynamicPluginTensorDesc,
    PluginTensorDesc,
    TensorFormat,
)

__all__ = [
    "CreatorV2",
    "CreatorV3",
    "DataType",
    "DimensionExpr",
    "DimensionOperation",
    "DimsExprs",
    "DynamicPluginTensorDesc",
    "Phase",
    "PluginCapabilityType",
    "PluginError",
    "PluginField",
    "PluginFieldCollection",
    "PluginFieldType",
    "PluginTensorDesc",
    "PluginV2",
    "PluginV3",
    "PluginV3Build",
    "PluginV3Core",
    "PluginV3Runtime",
    "Spec",
    "TensorFormat",
    "cdiv",
    "function",
    "fused",
    "get_plugin_registry",
    "include_folder",
    "kernel",
    "launch",
    "load",
    "ops",
]
