"""What a client's plugins inherit: the classes of `tempra.plugins`, with TensorRT's extras."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

from tempra import plugins
from tempra.compat.devices import current_device
from tempra.compat.tensorrt.foundation.enums import APILanguage
from tempra.compat.tensorrt.foundation.reporting import left_to_subclass
from tempra.compat.tensorrt.foundation.unsupported import Unsupported
from tempra.plugins.classes import TENSORRT_VERSION

log = logging.getLogger("tempra")


@dataclass
class InterfaceInfo:
    kind: str = ""
    major: int = 1
    minor: int = 0


class IVersionedInterface:
    api_language = APILanguage.PYTHON
    interface_info = property(lambda self: InterfaceInfo(*self._INTERFACE))
    _INTERFACE: tuple[Any, ...] = ()


class IPluginV2(plugins.PluginV2):
    """TensorRT's V2 classes in one. A plugin in Python always has dynamic shapes."""

    FORMAT_COMBINATION_LIMIT = plugins.PluginV3Build.format_combination_limit
    tensorrt_version = TENSORRT_VERSION
    serialization_size = property(lambda self: self.get_serialization_size())

    get_output_shape = Unsupported("it is for implicit batches, so use get_output_dimensions")
    supports_format = Unsupported("it is for implicit batches, so use supports_format_combination")
    configure_with_format = Unsupported("it is for implicit batches, so use configure_plugin")
    execute_async = Unsupported("it is for implicit batches, so use enqueue")
    attach_to_context = Unsupported("Tempra has no handles of cuDNN or cuBLAS to give")
    detach_from_context = Unsupported("Tempra has no handles of cuDNN or cuBLAS to take back")

    def get_output_data_type(self, index: int, input_types: list[Any]) -> Any:
        return self.get_output_datatype(index, input_types)


class IPluginV3(plugins.PluginV3, IVersionedInterface):
    _INTERFACE = ("PLUGIN",)


class IPluginCapability(IVersionedInterface):
    """What a V3 plugin's `get_capability_interface` gives."""


class IPluginV3OneCore(plugins.PluginV3Core, IPluginCapability):
    _INTERFACE = ("PLUGIN_V3ONE_CORE",)


class IPluginV3OneBuild(plugins.PluginV3Build, IPluginCapability):
    _INTERFACE: tuple[Any, ...] = ("PLUGIN_V3ONE_BUILD",)
    DEFAULT_FORMAT_COMBINATION_LIMIT = plugins.PluginV3Build.format_combination_limit
    _metadata_string: str | None = None

    @property
    def metadata_string(self) -> str | None:
        return self._metadata_string

    @metadata_string.setter
    def metadata_string(self, text: str | None) -> None:
        if text:
            log.warning("a plugin's metadata_string is ignored: the inspector shows only kernels")
        self._metadata_string = text


class IPluginV3OneBuildV2(IPluginV3OneBuild):
    _INTERFACE = ("PLUGIN_V3ONE_BUILD", 2)


class IPluginV3OneRuntime(plugins.PluginV3Runtime, IPluginCapability):
    _INTERFACE = ("PLUGIN_V3ONE_RUNTIME",)


class IPluginResource(IVersionedInterface):
    """Something that plugins share through the registry, such as a library's handle."""

    _INTERFACE = ("IPluginResource",)
    clone = left_to_subclass("clone")
    release = left_to_subclass("release")


class IPluginCreatorInterface(IVersionedInterface):
    """A client's plugins get addresses on the facade's device, as the rest of its code does."""

    @property
    def devices(self) -> tuple[str]:
        return (current_device().partition(":")[0],)


class IPluginCreator(IPluginCreatorInterface, plugins.CreatorV2):  # type: ignore[misc]
    _INTERFACE = ("PLUGIN CREATOR_V1",)


class IPluginCreatorV3One(IPluginCreatorInterface, plugins.CreatorV3):  # type: ignore[misc]
    _INTERFACE = ("PLUGIN CREATOR_V3ONE",)
