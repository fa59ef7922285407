"""The registry and the creators. The plugin classes themselves are those of `tempra.plugins`."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tempra import plugins
from tempra.compat.devices import current_device
from tempra.plugins.classes import Creator
from tempra.plugins.registry import Identity
from tempra.tools.facades.nodes import standard_plugins

log = logging.getLogger("tempra")

_STANDARD = standard_plugins()


class _OnTheDevice:
    """Its plugins are given the addresses that the client's other code is."""

    @property
    def devices(self) -> tuple[str]:
        return (current_device().partition(":")[0],)


class IPluginCreator(_OnTheDevice, plugins.CreatorV2):  # type: ignore[misc]
    pass


class IPluginCreatorV3One(_OnTheDevice, plugins.CreatorV3):  # type: ignore[misc]
    pass


@dataclass
class NodePlugin:
    """A plugin that is no more than a node's attributes, since the build makes the real one."""

    identity: Identity
    attributes: dict[str, Any]
    num_outputs: int


class _StandardCreator(Creator):
    """For one of the standard plugins, which Tempra has as operators."""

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
            else:
                log.warning("the field %r is ignored: %s has no such field", x.name, self.name)
        return NodePlugin(self._identity, attributes, 4 if "NMS" in self.name else 1)


class IPluginRegistry:
    """Tempra's own registry, with creators for the standard plugins."""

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

    plugin_creator_list = all_creators


def get_plugin_registry() -> IPluginRegistry:
    return IPluginRegistry()


def init_libnvinfer_plugins(logger: object, namespace: str) -> bool:
    """The standard plugins are always there."""
    return True
