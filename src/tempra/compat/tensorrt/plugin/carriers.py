"""Plugin objects that a client adds to a network, carried in ONNX nodes as attributes.

Such a node names one of the two creators here. Its one field records the real creator and the
plugin's serialized state, from which a later load or rebuild makes the plugin again. The first
build clones the client's own object.
"""

from __future__ import annotations

import json
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tempra import plugins
from tempra.compat.tensorrt.plugin.bases import IPluginCreator, IPluginCreatorV3One
from tempra.compat.tensorrt.plugin.registry import NodePlugin
from tempra.plugins import Phase, PluginCapabilityType, PluginField, PluginFieldCollection
from tempra.plugins.failures import made
from tempra.plugins.instances import serialized
from tempra.plugins.registry import Identity, creator_for

_FIELD = "record"
_objects = weakref.WeakValueDictionary[str, Any]()


def carried(plugin: Any) -> NodePlugin:
    carrier = _V2 if isinstance(plugin, plugins.PluginV2) else _V3
    _objects[key := uuid.uuid4().hex] = plugin
    record = np.frombuffer(carrier(plugin).record(key), np.uint8)
    identity = Identity(carrier.CREATOR, "1", "tempra")
    return NodePlugin(identity, {_FIELD: record}, outputs_of(plugin))


def outputs_of(plugin: Any) -> int:
    if isinstance(plugin, plugins.PluginV3):
        plugin = made(plugin, "get_capability_interface", PluginCapabilityType.BUILD)
    return int(plugin.num_outputs)


def _record(identity: Identity, state: Any, key: str) -> bytes:
    creator_for(identity)  # Fail now if there is none, since loading the engine will need it.
    return json.dumps({"identity": identity, "state": state, "key": key}).encode()


def _opened(data: bytes) -> tuple[Any, Any, Any]:
    """The creator, the state, and a copy of the object if this process still has it."""
    record = json.loads(data)
    plugin = _objects.get(record["key"])
    return (
        creator_for(Identity(*record["identity"])),
        record["state"],
        plugin and made(plugin, "clone"),
    )


class _Proxy:
    def __init__(self, plugin: Any) -> None:
        self._plugin = plugin

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plugin, name)


class _V2(_Proxy):
    CREATOR = "PluginV2Object"

    def record(self, key: str = "") -> bytes:
        identity = Identity(self.plugin_type, self.plugin_version, self.plugin_namespace)
        return _record(identity, serialized(self._plugin).hex(), key)

    serialize = record


class _V3(_Proxy):
    CREATOR = "PluginV3Object"

    def _capability(self, kind: PluginCapabilityType) -> Any:
        return made(self._plugin, "get_capability_interface", kind)

    def get_capability_interface(self, kind: PluginCapabilityType) -> Any:
        if kind != PluginCapabilityType.RUNTIME:
            return self._capability(kind)
        runtime: Any = _Proxy(self._capability(kind))
        runtime.get_fields_to_serialize = lambda: [PluginField(_FIELD, self.record())]
        return runtime

    def record(self, key: str = "") -> bytes:
        core = self._capability(PluginCapabilityType.CORE)
        fields = made(self._capability(PluginCapabilityType.RUNTIME), "get_fields_to_serialize")
        state = [(*head, data.hex()) for *head, data in (field.stored() for field in fields)]
        identity = Identity(core.plugin_name, core.plugin_version, core.plugin_namespace)
        return _record(identity, state, key)


class _CreatorV2(IPluginCreator):
    name, field_names = _V2.CREATOR, (PluginField(_FIELD),)

    def create_plugin(self, name: str, fields: Sequence[PluginField]) -> Any:
        return self.deserialize_plugin(name, fields[0].data.tobytes())

    def deserialize_plugin(self, name: str, data: bytes) -> Any:
        creator, state, plugin = _opened(data)
        return _V2(plugin or made(creator, "deserialize_plugin", name, bytes.fromhex(state)))


class _CreatorV3(IPluginCreatorV3One):
    name, field_names = _V3.CREATOR, (PluginField(_FIELD),)

    def create_plugin(self, name: str, fields: Sequence[PluginField], phase: Phase) -> Any:
        creator, state, plugin = _opened(fields[0].data.tobytes())
        saved = PluginFieldCollection(
            PluginField.restored(field, code, shape, bytes.fromhex(data))
            for field, code, shape, data in state
        )
        return _V3(plugin or made(creator, "create_plugin", name, saved, Phase.RUNTIME))


for _creator in (_CreatorV2(), _CreatorV3()):
    plugins.get_plugin_registry().register_creator(_creator, "tempra")
