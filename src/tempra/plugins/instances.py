"""A class plugin as Tempra holds it. All are V3 inside, and V2 is adapted to that."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tempra.plugins import classes
from tempra.plugins.classes import Descs, DynamicDescs, Phase, PluginCapabilityType, ResourceContext
from tempra.plugins.failures import PluginError, ask, blaming, made, tell
from tempra.plugins.fields import PluginField, PluginFieldCollection
from tempra.plugins.tensors import DataType, DimsExprs, DynamicPluginTensorDesc, ExprBuilder


class Instance:
    """Owns a plugin object and destroys it when dropped. A clone keeps its parent alive."""

    def __init__(self, plugin: Any, parent: Instance | None = None) -> None:
        self._plugin = plugin
        if parent is None or plugin is not parent._plugin:
            weakref.finalize(self, _destroy, plugin, parent).atexit = False

    @staticmethod
    def created(creator: Any, name: str, fields: Sequence[PluginField], phase: Phase) -> Instance:
        creator = _CreatorFromV2(creator) if isinstance(creator, classes.CreatorV2) else creator
        return Instance(made(creator, "create_plugin", name, PluginFieldCollection(fields), phase))

    @property
    def build(self) -> Any:
        return made(self._plugin, "get_capability_interface", PluginCapabilityType.BUILD)

    @property
    def runtime(self) -> Any:
        return made(self._plugin, "get_capability_interface", PluginCapabilityType.RUNTIME)

    def attached(self, device: str) -> Instance:
        return Instance(made(self.runtime, "attach_to_context", ResourceContext(device)), self)

    def workspace_size(self, inputs: DynamicDescs, outputs: DynamicDescs) -> int:
        with blaming("the plugin's get_workspace_size"):
            if (size := int(self.build.get_workspace_size(inputs, outputs))) < 0:
                raise PluginError(f"the plugin asks for a workspace of {size} bytes")
        return size

    def exact_workspace_size(self, inputs: Descs, outputs: Descs) -> int:
        return self.workspace_size(_exactly(inputs), _exactly(outputs))


def serialized(plugin: Any) -> bytes:
    """The state of a V2 plugin. As in TensorRT, it may give text, which is stored as UTF-8."""
    state = made(plugin, "serialize")
    return state.encode() if isinstance(state, str) else bytes(memoryview(state))


def _destroy(plugin: Any, parent: Instance | None) -> None:
    ask(plugin, "destroy")


def _exactly(descs: Descs) -> DynamicDescs:
    return [*map(DynamicPluginTensorDesc.exactly, descs)]


class _CreatorFromV2:
    def __init__(self, creator: classes.CreatorV2) -> None:
        self._creator = creator

    def create_plugin(self, name: str, fields: PluginFieldCollection, phase: Phase) -> _FromV2:
        if phase is Phase.BUILD:
            return _FromV2(made(self._creator, "create_plugin", name, fields))
        plugin = made(self._creator, "deserialize_plugin", name, fields[0].data.tobytes())
        tell(plugin, "initialize")
        return _FromV2(plugin, is_initialized=True)


class _FromV2(classes.PluginV3, classes.PluginV3Build, classes.PluginV3Runtime):
    """An engine's plugin is initialized once, and the clones of its contexts share that."""

    def __init__(self, plugin: Any, is_initialized: bool = False) -> None:
        self._plugin, self._is_initialized = plugin, is_initialized
        self.num_outputs, self.enqueue = plugin.num_outputs, plugin.enqueue  # type: ignore[method-assign]

    def clone(self) -> _FromV2:
        return _FromV2(made(self._plugin, "clone"))

    def destroy(self) -> None:
        if self._is_initialized:
            ask(self._plugin, "terminate")
        ask(self._plugin, "destroy")

    def get_output_data_types(self, input_types: list[DataType]) -> list[DataType]:
        outputs = range(self.num_outputs)
        return [made(self._plugin, "get_output_datatype", n, input_types) for n in outputs]

    def get_output_shapes(
        self, inputs: list[DimsExprs], shape_inputs: list[DimsExprs], expr_builder: ExprBuilder
    ) -> list[DimsExprs]:
        if shape_inputs:
            raise PluginError("only a V3 plugin can have shape inputs")
        return [
            made(self._plugin, "get_output_dimensions", n, [*map(DimsExprs, inputs)], expr_builder)
            for n in range(self.num_outputs)
        ]

    def supports_format_combination(self, pos: int, in_out: DynamicDescs, num_inputs: int) -> bool:
        descs = [x.desc for x in in_out]
        return bool(self._plugin.supports_format_combination(pos, descs, num_inputs))

    def configure_plugin(self, inp: DynamicDescs, out: DynamicDescs) -> None:
        tell(self._plugin, "configure_plugin", inp, out)

    def on_shape_change(self, inp: Descs, out: Descs) -> None:
        self.configure_plugin(_exactly(inp), _exactly(out))

    def get_workspace_size(self, inp: DynamicDescs, out: DynamicDescs) -> Any:
        largest = ([replace(x.desc, dims=x.max) for x in descs] for descs in (inp, out))
        return self._plugin.get_workspace_size(*largest)

    def get_fields_to_serialize(self) -> list[PluginField]:
        return [PluginField("serialized", serialized(self._plugin))]
