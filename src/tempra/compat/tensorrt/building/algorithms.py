"""The algorithm selector. It is offered each kernel's one tactic, so it records and checks them."""

from __future__ import annotations

from collections.abc import Sequence

import tempra
from tempra.compat.tensorrt.execution.kernels import EngineLayer, Operand, kernels_of
from tempra.errors import InputError


class IAlgorithmContext:
    def __init__(self, kernel: EngineLayer) -> None:
        self.name = kernel.name
        self.num_inputs, self.num_outputs = len(kernel.inputs), len(kernel.outputs)


class IAlgorithm:
    def __init__(self, kernel: EngineLayer) -> None:
        self.algorithm_variant = kernel

    def get_algorithm_io_info(self, index: int) -> Operand:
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
    contexts, choices = [*map(IAlgorithmContext, kernels)], [*map(IAlgorithm, kernels)]
    for context, choice in zip(contexts, choices, strict=True):
        selected = list(selector.select_algorithms(context, [choice]))
        if any(selected) or (rejects_empty and not selected):
            raise InputError(
                f"the selector chose {selected} for {context.name!r}, whose one algorithm is 0"
            )
    selector.report_algorithms(contexts, choices)
