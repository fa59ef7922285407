"""`tensorrt.plugin`: plugins that are defined by decorated functions."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from tempra import plugins
from tempra.compat.tensorrt.plugin.functions import Function, FunctionPluginCreator
from tempra.compat.tensorrt.plugin.registry import NodePlugin
from tempra.compat.tensorrt.plugin.tensors import (
    KernelLaunchParams,
    PluginShape,
    PluginTensor,
    ShapeExprs,
    SizeTensorDesc,
    TensorDesc,
    cdiv,
    maximum,
    minimum,
)
from tempra.compat.tensorrt.plugin.tuning import AutoTuneCombination
from tempra.plugins.registry import Identity
from tempra.plugins.tensors import ExprBuilder

__all__ = [
    "AutoTuneCombination", "KernelLaunchParams", "Shape", "ShapeExpr", "ShapeExprs",
    "SizeTensorDesc", "SizeTensorShapeExpr", "SymExprs", "SymInt8", "SymInt16", "SymInt32",
    "SymIntExprs", "Tensor", "TensorDesc", "aot_impl", "autotune", "cdiv", "from_shape_expr",
    "impl", "max", "min", "op", "register", "size_tensor",
]  # fmt: skip

log = logging.getLogger("tempra")

Shape, Tensor, max, min = PluginShape, PluginTensor, maximum, minimum
from_shape_expr, size_tensor = TensorDesc, SizeTensorDesc
ShapeExpr = SizeTensorShapeExpr = SymInt8 = SymInt16 = SymInt32 = plugins.DimensionExpr
SymExprs = SymIntExprs = ShapeExprs
op = SimpleNamespace()  # op.NAMESPACE.NAME(...) gives what `network.add_plugin` takes.

Decorator = Callable[[Function], Function]


def register(plugin_id: str, lazy_register: bool = False) -> Decorator:
    """The function describes the outputs, and its signature is the plugin's."""
    namespace, name = _parts(plugin_id)

    def decorate(function: Function) -> Function:
        definition = FunctionPluginCreator(name, function)
        if not plugins.get_plugin_registry().register_creator(definition, namespace):
            raise ValueError(f"plugin {plugin_id!r} is registered already")
        operators = vars(op).setdefault(namespace, SimpleNamespace())
        setattr(operators, name, lambda *given, **named: _use(definition, *given, **named))
        return function

    return decorate


def impl(plugin_id: str) -> Decorator:
    return _attaching(plugin_id, "compute")


def autotune(plugin_id: str) -> Decorator:
    return _attaching(plugin_id, "tune")


def aot_impl(plugin_id: str) -> Decorator:
    log.warning("the @aot_impl of plugin %r is ignored: Tempra calls its @impl", plugin_id)
    return lambda function: function


def _parts(plugin_id: str) -> list[str]:
    if len(parts := plugin_id.split("::")) != 2:
        raise ValueError(f"a plugin is named as 'namespace::name', not as {plugin_id!r}")
    return parts


def _attaching(plugin_id: str, role: str) -> Decorator:
    namespace, name = _parts(plugin_id)
    definition = plugins.get_plugin_registry().get_creator(name, "1", namespace)
    if not isinstance(definition, FunctionPluginCreator):
        raise ValueError(f"plugin {plugin_id!r} must be given to @register first")

    def decorate(function: Function) -> Function:
        setattr(definition, role, function)
        return function

    return decorate


def _use(
    definition: FunctionPluginCreator, /, *given: Any, **named: Any
) -> tuple[Any, Any, NodePlugin]:
    bound = inspect.signature(definition.describe).bind(*given, **named)
    bound.apply_defaults()
    inputs = [bound.arguments[name] for name in definition.inputs]
    attributes = {name: bound.arguments[name] for name in definition.kinds}
    # Only the number of outputs is wanted yet, so any size will do for one that is free.
    descs = [TensorDesc(map(ExprBuilder.constant, map(abs, x.shape)), x.dtype) for x in inputs]
    count = len(definition.described(descs, attributes))
    stored = {name: _attribute(x) for name, x in attributes.items()}
    identity = Identity(definition.name, "1", definition.plugin_namespace)
    return inputs, [], NodePlugin(identity, stored, count)


def _attribute(value: Any) -> Any:
    """ONNX's own floats and integers would be narrowed on their way to a field."""
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    return value if isinstance(value, str) else np.array(value, ndmin=1)
