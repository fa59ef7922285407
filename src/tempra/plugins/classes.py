"""The base classes of plugins and their creators, with TensorRT's methods and life cycles."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NoReturn, Self, TypeAlias

from tempra.plugins.fields import PluginField, PluginFieldCollection
from tempra.plugins.tensors import (
    DataType,
    DimsExprs,
    DynamicPluginTensorDesc,
    ExprBuilder,
    PluginTensorDesc,
)

TENSORRT_VERSION = 101600  # These classes follow the interfaces of this release.

Descs: TypeAlias = list[PluginTensorDesc]
DynamicDescs: TypeAlias = list[DynamicPluginTensorDesc]


class Phase(IntEnum):
    BUILD = 0
    RUNTIME = 1


class PluginCapabilityType(IntEnum):
    CORE = 0
    BUILD = 1
    RUNTIME = 2


@dataclass(frozen=True)
class ResourceContext:
    """What `attach_to_context` is told."""

    device: str  # The plugin's tensors will be on "cpu" or "cuda:N".
    error_recorder = None  # A plugin reports an error by raising it.

    @property
    def gpu_allocator(self) -> NoReturn:
        raise AttributeError(
            "gpu_allocator is not supported: ask for memory with get_workspace_size, "
            "or allocate a tempra.Tensor"
        )


class _Owned:
    def clone(self) -> Self:
        return copy.copy(self)

    def destroy(self) -> None:
        """Tempra has finished with this object."""


class _Enqueuing:
    def enqueue(
        self,
        input_desc: Descs,
        output_desc: Descs,
        inputs: list[int],
        outputs: list[int],
        workspace: int,
        stream: int,
    ) -> int | None:
        """Compute on the CPU, or queue work on the CUDA stream. All the integers are addresses."""
        raise NotImplementedError("the plugin does not define it")


class PluginV3(_Owned):
    """One object usually inherits this and the three capabilities."""

    def get_capability_interface(self, type: PluginCapabilityType) -> Any:
        return self


class PluginV3Core:
    plugin_name = ""
    plugin_version = "1"
    plugin_namespace = ""


class PluginV3Build:
    num_outputs = 1
    timing_cache_id: str | None = None  # Plugins with the same id share their timings.
    format_combination_limit = 100

    def get_output_data_types(self, input_types: list[DataType]) -> Sequence[DataType]:
        return input_types[:1] * self.num_outputs

    def get_output_shapes(
        self, inputs: list[DimsExprs], shape_inputs: list[DimsExprs], expr_builder: ExprBuilder
    ) -> Sequence[DimsExprs]:
        return inputs[:1] * self.num_outputs

    def supports_format_combination(self, pos: int, in_out: DynamicDescs, num_inputs: int) -> bool:
        """Whether tensor `pos`, of the inputs and then the outputs, goes with those before it."""
        raise NotImplementedError("the plugin does not define it")

    def configure_plugin(self, inp: DynamicDescs, out: DynamicDescs) -> int | None:
        return None

    def get_workspace_size(self, inp: DynamicDescs, out: DynamicDescs) -> int:
        return 0

    def get_valid_tactics(self) -> Sequence[int]:
        """Positive numbers for the ways in which it can work. The fastest is kept."""
        return []

    def get_aliased_input(self, output_index: int) -> int:
        """The input that an output changes in place, or -1."""
        return -1


class PluginV3Runtime(_Enqueuing):
    def set_tactic(self, tactic: int) -> int | None:
        return None

    def on_shape_change(self, inp: Descs, out: Descs) -> int | None:
        return None

    def attach_to_context(self, context: ResourceContext) -> Any:
        """A plugin for one context alone."""
        return self.clone()  # type: ignore[attr-defined]

    def get_fields_to_serialize(self) -> Sequence[PluginField]:
        """What the engine stores, and its creator is given in the RUNTIME phase."""
        raise NotImplementedError("the plugin does not define it")


class PluginV2(_Owned, _Enqueuing):
    """The older interface, with dynamic shapes."""

    plugin_type = ""
    plugin_version = "1"
    plugin_namespace = ""
    num_outputs = 1

    def get_output_datatype(self, index: int, input_types: list[DataType]) -> DataType:
        return input_types[0]

    def get_output_dimensions(
        self, output_index: int, inputs: list[DimsExprs], expr_builder: ExprBuilder
    ) -> DimsExprs:
        return inputs[0]

    def supports_format_combination(self, pos: int, in_out: Descs, num_inputs: int) -> bool:
        raise NotImplementedError("the plugin does not define it")

    def configure_plugin(self, inp: DynamicDescs, out: DynamicDescs) -> None:
        pass

    def get_workspace_size(self, inp: Descs, out: Descs) -> int:
        return 0

    def initialize(self) -> int | None:
        return None

    def terminate(self) -> None:
        pass

    def serialize(self) -> bytes:
        raise NotImplementedError("the plugin does not define it")

    def get_serialization_size(self) -> int:
        return len(self.serialize())


class Creator:
    """What the registry holds. `devices` are the kinds in whose memory its plugins can work."""

    name = ""
    plugin_version = "1"
    plugin_namespace = ""
    field_names: Sequence[PluginField] = ()
    tensorrt_version = TENSORRT_VERSION
    # A plugin written for TensorRT would crash on a host address, so the CPU is opt-in.
    devices: Sequence[str] = ("cuda",)


class CreatorV3(Creator):
    def create_plugin(self, name: str, fields: PluginFieldCollection, phase: Phase) -> Any:
        raise NotImplementedError("the creator does not define it")


class CreatorV2(Creator):
    def create_plugin(self, name: str, fields: PluginFieldCollection) -> PluginV2 | None:
        raise NotImplementedError("the creator does not define it")

    def deserialize_plugin(self, name: str, data: bytes) -> PluginV2 | None:
        raise NotImplementedError("the creator does not define it")
