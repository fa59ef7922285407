"""The engine inspector."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from tempra.compat.tensorrt.execution.kernels import IAlgorithmIOInfo, kernels_of
from tempra.compat.tensorrt.foundation.enums import LayerInformationFormat, ProfilingVerbosity
from tempra.compat.tensorrt.foundation.reporting import Reporter, failing_with
from tempra.compat.tensorrt.foundation.values import Dims
from tempra.errors import InputError

if TYPE_CHECKING:
    from tempra.compat.tensorrt.execution.context import IExecutionContext
    from tempra.compat.tensorrt.execution.engine import ICudaEngine

_TYPE_NAMES = {"FLOAT": "FP32", "HALF": "FP16"}


class EngineInspector(Reporter):
    execution_context: IExecutionContext | None = None

    def __init__(self, engine: ICudaEngine) -> None:
        super().__init__(engine)
        self._engine, self._kernels = engine, kernels_of(engine._engine)

    @failing_with("")
    def get_layer_information(self, layer_index: int, format: int) -> str:
        if layer_index not in range(self._engine.num_layers):
            raise InputError(f"the engine has no layer {layer_index}")
        facts = self._layer(layer_index)
        if format == LayerInformationFormat.JSON:
            return json.dumps(facts)
        return facts if isinstance(facts, str) else ", ".join(f"{k}: {x}" for k, x in facts.items())

    def get_engine_information(self, format: int) -> str:
        numbers, bindings = range(self._engine.num_layers), list(self._engine)
        if format == LayerInformationFormat.JSON:
            return json.dumps({"Layers": [*map(self._layer, numbers)], "Bindings": bindings})
        lines = (self.get_layer_information(number, format) for number in numbers)
        return "\n".join(["Layers:", *lines, "", "Bindings:", *bindings, ""])

    def _layer(self, index: int) -> str | dict[str, Any]:
        profile, number = divmod(index, len(self._kernels))
        kernel, verbosity = self._kernels[number], self._engine.profiling_verbosity
        name = kernel.name + f" [profile {profile}]" * (profile > 0)
        if verbosity != ProfilingVerbosity.DETAILED:
            return "" if verbosity == ProfilingVerbosity.NONE else name
        return {
            "Name": name,
            "LayerType": kernel.kind,
            "Inputs": [*map(self._tensor, kernel.inputs)],
            "Outputs": [*map(self._tensor, kernel.outputs)],
            "Origin": ", ".join(kernel.nodes),
            "TacticName": kernel.tactic_name,
            "TacticValue": f"{kernel.tactic:#018x}",
        }

    def _tensor(self, x: IAlgorithmIOInfo) -> dict[str, Any]:
        context = self.execution_context
        shape = context._sizes.evaluated(x.shape, context._addresses.given) if context else x.shape
        return {
            "Name": x.name,
            "Location": "Device",
            "Dimensions": [*Dims.of(shape)],
            "Format/Datatype": _TYPE_NAMES.get(x.dtype.name, x.dtype.name),
        }
