"""The registry and the creators. The plugin classes themselves are those of `tempra.plugins`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tempra import plugins
from tempra.compat.devices import current_device
from tempra.importer import model as _  # noqa: F401 - importing it registers the standard plugins
from tempra.importer.plugin_lookup import STANDARD_PLUGINS
from tempra.plugins.classes import Creator
from tempra.plugins.registry import Identity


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
        parameters = STANDARD_PLUGINS[identity].signature.parameters.values()
        self._kinds = {x.name: x.annotation for x in parameters if x.kind is x.KEYWORD_ONLY}
        self.field_names = plugins.PluginFieldCollection(map(plugins.PluginField, self._kinds))

    def create_plugin(
        self, name: str, field_collection: Iterable[plugins.PluginField], phase: int = 0
    ) -> NodePlugin:
        attributes = {
            x.name: x.data.item() if self._kinds[x.name] in ("int", "float") else x.data.tolist()
            for x in field_collection
            if x.name in self._kinds
        }
        return NodePlugin(self._identity, attributes, 4 if "NMS" in self.name else 1)


class IPluginRegistry:
    """Tempra's own registry, with creators for the standard plugins."""

    def __getattr__(self, name: str) -> Any:
        return getattr(plugins.get_plugin_registry(), name)

    def get_creator(self, name: str, version: str = "1", namespace: str = "") -> Creator | None:
        identity = Identity(name, version, namespace)
        found = plugins.get_plugin_registry().get_creator(*identity)
        return found or (_StandardCreator(identity) if identity in STANDARD_PLUGINS else None)

    def get_plugin_creator(self, type: str, version: str = "1", plugin_namespace: str = "") -> Any:
        return self.get_creator(type, version, plugin_namespace)

    @property
    def all_creators(self) -> list[Creator]:
        standard = map(_StandardCreator, STANDARD_PLUGINS)
        return [*plugins.get_plugin_registry().all_creators, *standard]

    plugin_creator_list = all_creators


def get_plugin_registry() -> IPluginRegistry:
    return IPluginRegistry()


def init_libnvinfer_plugins(logger: object, namespace: str) -> bool:
    """The standard plugins are always there."""
    return True
