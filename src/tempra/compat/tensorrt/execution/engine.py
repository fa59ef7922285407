"""An engine, and what it says of its tensors and its memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import tempra
from tempra.api.bindings import Binding, Bindings
from tempra.compat.tensorrt.execution.bindings import EngineBindings
from tempra.compat.tensorrt.execution.context import IExecutionContext, IRuntimeConfig
from tempra.compat.tensorrt.execution.inspector import EngineInspector
from tempra.compat.tensorrt.foundation.enums import (
    EngineCapability,
    EngineStat,
    ExecutionContextAllocationStrategy,
    Flagged,
    HardwareCompatibilityLevel,
    ProfilingVerbosity,
    SerializationFlag,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
)
from tempra.compat.tensorrt.foundation.formats import in_logical_order, in_memory_order
from tempra.compat.tensorrt.foundation.metadata import EngineMetadata
from tempra.compat.tensorrt.foundation.reporting import Reporter, Scoped, failing_with
from tempra.compat.tensorrt.foundation.unsupported import Unsupported
from tempra.compat.tensorrt.foundation.values import Dims, IHostMemory, data_type, has_data_type
from tempra.errors import InputError
from tempra.tools.facades.kernels import kernel_count
from tempra.tools.facades.sizes import element_name, output_shape
from tempra.tools.models import stored_model

_OLD_BUDGET = "use weight_streaming_budget_v2, which has no minimum"


class ISerializationConfig(Scoped, Flagged):
    flags = 0


def _summarized(field: str) -> property:
    return property(lambda self: getattr(self._engine.summary(), field))


class ICudaEngine(EngineBindings, Reporter):
    engine_capability = EngineCapability.STANDARD
    name = ""
    profiling_verbosity = ProfilingVerbosity.DETAILED
    tactic_sources = property(lambda self: self._metadata.tactic_sources)
    hardware_compatibility_level = property(
        lambda self: HardwareCompatibilityLevel(self._metadata.hardware_compatibility)
    )

    def __init__(self, maker: Reporter, engine: tempra.Engine, allocator: Any) -> None:
        super().__init__(maker)
        self._allocator = allocator
        self._engine, self._model = engine, stored_model(engine)
        self._metadata = EngineMetadata.of(self._model)
        shown = (x for x in engine.outputs if x.name not in self._metadata.hidden)
        self._tensors = Bindings(
            replace(x, shape=tuple(in_logical_order(self.get_tensor_format(x.name), x.shape)))
            for x in (*engine.inputs, *shown)
        )
        self._inputs = Bindings(self._tensors[: len(engine.inputs)])
        for x in (x for x in self._tensors if not has_data_type(x.dtype) or "..." in x.shape):
            raise InputError(f"TensorRT's API cannot describe {x.name!r}, {x.dtype}{[*x.shape]}")
        self._modes = {x.name: TensorIOMode.OUTPUT for x in self._tensors}
        self._modes |= {x.name: TensorIOMode.INPUT for x in self._inputs}
        self.name = self._model.graph.name
        self.profiling_verbosity = ProfilingVerbosity(self._metadata.verbosity)
        self.num_io_tensors = len(self._tensors)
        self.num_optimization_profiles = len(engine.profiles)

    # Tensors

    def _tensor(self, name: str) -> Binding:
        found: Binding = self._tensors[name]
        return found

    def _logical(self, name: str, shape: Sequence[Any]) -> Dims:
        """A shape in the order of memory, as the client sees it."""
        return Dims.of(in_logical_order(self.get_tensor_format(name), shape))

    def _stored(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(in_memory_order(self.get_tensor_format(name), shape))

    def _fixed_values(self, profiles: Iterable[int]) -> dict[str, int]:
        """The dimensions and the elements of shape inputs that these profiles allow one value."""
        first, *others = (self._engine.profiles[number] for number in profiles)
        return {
            name: low
            for name, (low, _, _) in first.items()
            if all(x[name] == (low, low, low) for x in (first, *others))
        }

    def _input(self, name: str, profile_index: int) -> tuple[Binding, Any]:
        if profile_index not in range(self.num_optimization_profiles):
            raise InputError(f"the engine has no profile {profile_index}")
        return self._inputs[name], self._engine.profiles[profile_index]

    @failing_with(None)
    def get_tensor_name(self, index: int) -> str:
        if index not in range(self.num_io_tensors):
            raise InputError(f"the engine has {self.num_io_tensors} tensors, and no number {index}")
        return str(self._tensors[index].name)

    def get_tensor_mode(self, name: str) -> Any:
        return self._modes.get(name, TensorIOMode.NONE)

    @failing_with(Dims)
    def get_tensor_shape(self, name: str) -> Dims:
        if self._tensor(name) in self._inputs:
            return Dims.of(self._tensor(name).shape)
        fixed = self._fixed_values(range(self.num_optimization_profiles))
        return self._logical(name, output_shape(self._engine, name, fixed))

    @failing_with(None)
    def get_tensor_dtype(self, name: str) -> Any:
        return data_type(self._tensor(name).dtype)

    def is_shape_inference_io(self, name: str) -> bool:
        return (
            name in self._metadata.shape_inputs or element_name(name, 0) in self._engine.profiles[0]
        )

    def get_tensor_location(self, name: str) -> Any:
        return TensorLocation.HOST if self.is_shape_inference_io(name) else TensorLocation.DEVICE

    def is_debug_tensor(self, name: str) -> bool:
        return name in self._metadata.debug

    def get_aliased_input_tensor(self, name: str) -> str | None:
        return self._metadata.aliases.get(name)

    def get_tensor_format(self, name: str, profile_index: int = 0) -> Any:
        return TensorFormat(self._metadata.formats.get(name, TensorFormat.LINEAR))

    def get_tensor_format_desc(self, name: str, profile_index: int = 0) -> str:
        format = self.get_tensor_format(name)
        order = "Row major linear" if format == TensorFormat.LINEAR else "Channels last"
        return f"{order} format (k{format.name})"

    def get_tensor_vectorized_dim(self, name: str, profile_index: int = 0) -> int:
        return -1

    def get_tensor_components_per_element(self, name: str, profile_index: int = 0) -> int:
        return 1

    @failing_with(0)
    def get_tensor_bytes_per_component(self, name: str, profile_index: int = 0) -> int:
        return self._tensor(name).dtype.itemsize

    @failing_with(list)
    def get_tensor_profile_shape(self, name: str, profile_index: int) -> list[Dims]:
        """A size with no limit, which only `tempra.build` allows, has a largest value of -1."""
        x, profile = self._input(name, profile_index)
        spans = [profile[size] if isinstance(size, str) else (size,) * 3 for size in x.shape]
        return [Dims.of(span[n] for span in spans) for n in range(3)]

    @failing_with(list)
    def get_tensor_profile_values(self, profile_index: int, name: str) -> list[list[int]]:
        _, profile = self._input(name, profile_index)
        if noted := self._metadata.shape_inputs.get(name):
            return noted[profile_index]
        elements = (element_name(name, n) for n in range(len(profile)))
        return [*map(list, zip(*(profile[x] for x in elements if x in profile), strict=True))]

    # Memory and weights

    device_memory_size = _summarized("device_memory_size_in_bytes")
    device_memory_size_v2 = _summarized("device_memory_size_v2_in_bytes")
    num_aux_streams = _summarized("auxiliary_stream_count")
    refittable = _summarized("is_refittable")
    streamable_weights_size = _summarized("streamable_weights_size_in_bytes")
    weight_streaming_scratch_memory_size = _summarized(
        "weight_streaming_scratch_memory_size_in_bytes"
    )

    @failing_with(0)
    def get_device_memory_size_for_profile(self, profile_index: int) -> int:
        return self._engine.summary(profile_index).profile_device_memory_size_in_bytes

    @failing_with(0)
    def get_device_memory_size_for_profile_v2(self, profile_index: int) -> int:
        return self._engine.summary(profile_index).profile_device_memory_size_v2_in_bytes

    def get_weight_streaming_automatic_budget(self) -> int:
        return self._engine.summary().weight_streaming_automatic_budget_in_bytes

    @failing_with(None)
    def _set_budget(self, budget: int) -> None:
        self._engine.weight_budget = budget

    weight_streaming_budget_v2 = property(lambda self: self._engine.weight_budget, _set_budget)

    weight_streaming_budget = Unsupported(_OLD_BUDGET)
    minimum_weight_streaming_budget = Unsupported(_OLD_BUDGET)

    def get_engine_stat(self, stat: int = EngineStat.TOTAL_WEIGHTS_SIZE) -> int:
        """The stripped size is -1 unless the engine is stripped."""
        summary = self._engine.summary()
        if stat == EngineStat.TOTAL_WEIGHTS_SIZE:
            return summary.total_weights_size_in_bytes
        return summary.stripped_weights_size_in_bytes or -1

    # What it makes

    @property
    def num_layers(self) -> int:
        """As in TensorRT, each profile counts them again."""
        return kernel_count(self._engine) * self.num_optimization_profiles

    def create_runtime_config(self) -> IRuntimeConfig:
        return IRuntimeConfig()

    @failing_with(None)
    def create_execution_context(
        self, strategy: Any = ExecutionContextAllocationStrategy.STATIC, runtime_config: Any = None
    ) -> IExecutionContext:
        """With any strategy, a context allocates memory as it needs it, unless it is given some."""
        config = runtime_config or strategy
        if not isinstance(config, IRuntimeConfig):
            config = IRuntimeConfig()
            config.set_execution_context_allocation_strategy(strategy or 0)
        return IExecutionContext(self, config)

    def create_execution_context_without_device_memory(self) -> Any:
        return self.create_execution_context(ExecutionContextAllocationStrategy.USER_MANAGED)

    def create_engine_inspector(self) -> EngineInspector:
        return EngineInspector(self)

    def create_serialization_config(self) -> ISerializationConfig:
        return ISerializationConfig()

    def serialize(self) -> IHostMemory:
        return IHostMemory(self._engine.to_bytes())

    def serialize_with_config(self, config: ISerializationConfig) -> IHostMemory:
        strip = config.get_flag(SerializationFlag.EXCLUDE_WEIGHTS)
        return IHostMemory(self._engine.to_bytes(strip=strip))
