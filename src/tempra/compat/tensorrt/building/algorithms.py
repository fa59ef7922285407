"""The algorithm selector. Each kernel offers one algorithm, which it can record and check."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tempra
from tempra.compat.tensorrt.execution.kernels import EngineLayer, IAlgorithmIOInfo, kernels_of
from tempra.compat.tensorrt.foundation.unsupported import Unsupported
from tempra.compat.tensorrt.foundation.values import Dims
from tempra.errors import InputError
from tempra.tools.facades.sizes import evaluated


class IAlgorithmContext:
    def __init__(self, kernel: EngineLayer, profile: Mapping[str, Any]) -> None:
        self.name = kernel.name
        self.num_inputs, self.num_outputs = len(kernel.inputs), len(kernel.outputs)
        self._tensors, self._profile = kernel.inputs + kernel.outputs, profile

    def get_shape(self, index: int) -> list[Dims]:
        """The tensor's smallest, usual and largest shape in the first profile."""
        spans, shape = self._profile.items(), self._tensors[index].shape
        points = ({name: span[n] for name, span in spans if span[n] is not None} for n in range(3))
        return [Dims.of(evaluated(shape, point)) for point in points]


class IAlgorithm:
    timing_msec = Unsupported("no kernel is timed when there is an algorithm selector")
    workspace_size = Unsupported("kernels share a context's memory: see device_memory_size_v2")

    def __init__(self, kernel: EngineLayer) -> None:
        self.algorithm_variant = kernel

    def get_algorithm_io_info(self, index: int) -> IAlgorithmIOInfo:
        return (self.algorithm_variant.inputs + self.algorithm_variant.outputs)[index]


class IAlgorithmSelector:
    def select_algorithms(self, context: IAlgorithmContext, choices: list[IAlgorithm]) -> list[int]:
        return list(range(len(choices)))

    def report_algorithms(
        self, contexts: Sequence[IAlgorithmContext], choices: Sequence[IAlgorithm]
    ) -> None:
        pass


def consult(selector: IAlgorithmSelector, engine: tempra.Engine, rejects_empty: bool) -> None:
    kernels = kernels_of(engine)
    contexts = [IAlgorithmContext(x, engine.profiles[0]) for x in kernels]
    choices = [*map(IAlgorithm, kernels)]
    for context, choice in zip(contexts, choices, strict=True):
        selected = list(selector.select_algorithms(context, [choice]))
        if any(selected) or (rejects_empty and not selected):
            raise InputError(
                f"the selector chose {selected} for {context.name!r}, whose one algorithm is 0"
            )
    selector.report_algorithms(contexts, choices)
