"""An engine, and what it says of its tensors and its memory."""

from __future__ import annotations

from typing import Any

import tempra
from tempra.api.bindings import Binding, Bindings
from tempra.compat.tensorrt.execution.bindings import EngineBindings
from tempra.compat.tensorrt.execution.context import IExecutionContext
from tempra.compat.tensorrt.execution.inspector import EngineInspector
from tempra.compat.tensorrt.foundation.enums import (
    EngineCapability,
    ExecutionContextAllocationStrategy,
    Flagged,
    ProfilingVerbosity,
    SerializationFlag,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
)
from tempra.compat.tensorrt.foundation.metadata import EngineMetadata
from tempra.compat.tensorrt.foundation.reporting import Reporter, Scoped, failing_with
from tempra.compat.tensorrt.foundation.values import Dims, IHostMemory, data_type, has_data_type
from tempra.errors import InputError
from tempra.tools.facades.sizes import element_name
from tempra.tools.facades.wiring import kernel_count
from tempra.tools.models import stored_model


class ISerializationConfig(Scoped, Flagged):
    flags = 0


def _summarized(field: str) -> property:
    return property(lambda self: getattr(self._engine.summary(), field))


def _of_linear(answer: Any) -> Any:
    """A method about a tensor's format, which is always the same."""
    return lambda self, name, profile_index=0: answer


class ICudaEngine(EngineBindings, Reporter):
    engine_capability = EngineCapability.STANDARD
    name = ""
    profiling_verbosity = ProfilingVerbosity.DETAILED

    def __init__(self, maker: Reporter, engine: tempra.Engine) -> None:
        super().__init__(maker)
        self._engine, self._model = engine, stored_model(engine)
        self._metadata, self._inputs = EngineMetadata.of(self._model), engine.inputs
        shown = (x for x in engine.outputs if x.name not in self._metadata.hidden)
        self._tensors = Bindings((*self._inputs, *shown))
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
        return Dims.of(self._tensor(name).shape)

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

    get_tensor_format = _of_linear(TensorFormat.LINEAR)
    get_tensor_format_desc = _of_linear("Row major linear format (kLINEAR)")
    get_tensor_vectorized_dim = _of_linear(-1)
    get_tensor_components_per_element = _of_linear(1)
    get_aliased_input_tensor = _of_linear(None)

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

    # What it makes

    @property
    def num_layers(self) -> int:
        """As in TensorRT, each profile counts them again."""
        return kernel_count(self._engine) * self.num_optimization_profiles

    def create_execution_context(
        self, strategy: int = ExecutionContextAllocationStrategy.STATIC
    ) -> IExecutionContext:
        """With any strategy, a context allocates memory as it needs it, unless it is given some."""
        return IExecutionContext(self)

    create_execution_context_without_device_memory = create_execution_context

    def create_engine_inspector(self) -> EngineInspector:
        return EngineInspector(self)

    def create_serialization_config(self) -> ISerializationConfig:
        return ISerializationConfig()

    def serialize(self) -> IHostMemory:
        return IHostMemory(self._engine.to_bytes())

    def serialize_with_config(self, config: ISerializationConfig) -> IHostMemory:
        strip = config.get_flag(SerializationFlag.EXCLUDE_WEIGHTS)
        return IHostMemory(self._engine.to_bytes(strip=strip))
