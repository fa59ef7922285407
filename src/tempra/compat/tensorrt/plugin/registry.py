"""The registry of plugins, with creators for the standard ones."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from tempra import plugins
from tempra.compat.tensorrt.plugin.bases import IPluginResource
from tempra.errors import InputError
from tempra.plugins.classes import Creator
from tempra.plugins.registry import Identity
from tempra.tools.facades.nodes import standard_plugins

log = logging.getLogger("tempra")

_STANDARD = standard_plugins()


@dataclass
class NodePlugin:
    """A plugin that is no more than a node's attributes, since the build makes the real one."""

    identity: Identity
    attributes: dict[str, Any]
    num_outputs: int


class _StandardCreator(Creator):
    """The creator of one of the standard plugins, which Tempra has as operators."""

    def __init__(self, identity: Identity) -> None:
        self.name, self.plugin_version, self.plugin_namespace = self._identity = identity
        self._is_single = _STANDARD[identity]
        self.field_names = plugins.PluginFieldCollection(map(plugins.PluginField, self._is_single))

    def create_plugin(
        self, name: str, field_collection: Iterable[plugins.PluginField], phase: int = 0
    ) -> NodePlugin:
        attributes = {}
        for x in field_collection:
            if x.name in self._is_single:
                attributes[x.name] = x.data.item() if self._is_single[x.name] else x.data.tolist()
            elif meant := get_close_matches(x.name, self._is_single, cutoff=0.9):
                raise InputError(f"{self.name} has no field {x.name!r}", hint=f"Use {meant[0]!r}.")
            else:
                log.warning("the field %r is ignored: %s has no such field", x.name, self.name)
        return NodePlugin(self._identity, attributes, 4 if "NMS" in self.name else 1)


class IPluginRegistry:
    """Tempra's own registry, with creators for the standard plugins."""

    error_recorder: Any = None
    parent_search_enabled = True  # There is one registry, so it has no parent to search.

    def __init__(self) -> None:
        self._resources: dict[str, IPluginResource] = {}
        self._users, self._lock = Counter[str](), threading.RLock()

    def __getattr__(self, name: str) -> Any:
        return getattr(plugins.get_plugin_registry(), name)

    def get_creator(self, name: str, version: str = "1", namespace: str = "") -> Creator | None:
        identity = Identity(name, version, namespace)
        found = plugins.get_plugin_registry().get_creator(*identity)
        return found or (_StandardCreator(identity) if identity in _STANDARD else None)

    def get_plugin_creator(self, type: str, version: str = "1", plugin_namespace: str = "") -> Any:
        return self.get_creator(type, version, plugin_namespace)

    @property
    def all_creators(self) -> list[Creator]:
        standard = map(_StandardCreator, _STANDARD)
        return [*plugins.get_plugin_registry().all_creators, *standard]

    plugin_creator_list = all_creators_recursive = all_creators

    def deregister_library(self, handle: Iterable[Creator]) -> None:
        """`handle` is what `load_library` gave."""
        for creator in handle:
            self.deregister_creator(creator)

    def acquire_plugin_resource(self, key: str, resource: IPluginResource) -> IPluginResource:
        """The first call for a key keeps a clone of the resource, and later calls share it."""
        with self._lock:
            if key not in self._resources:
                self._resources[key] = resource.clone()
            self._users[key] += 1
            return self._resources[key]

    def release_plugin_resource(self, key: str) -> int:
        """0, or -1 for an unknown key. The resource is released with its last user."""
        with self._lock:
            if key not in self._resources:
                return -1
            self._users[key] -= 1
            if not self._users[key]:
                self._resources.pop(key).release()
            return 0


_registry = IPluginRegistry()


def get_plugin_registry() -> IPluginRegistry:
    return _registry


def get_builder_plugin_registry(capability: int) -> IPluginRegistry:
    return _registry


def init_libnvinfer_plugins(logger: object, namespace: str) -> bool:
    """The standard plugins are always there."""
    return True
