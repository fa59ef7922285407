"""An engine's kernels, which are what TensorRT calls its layers."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from xxhash import xxh32_intdigest

import tempra
from tempra.compat.tensorrt.foundation.values import Dims, data_type
from tempra.tools.facades.kernels import KernelTensor, connections
from tempra.tools.facades.sizes import Dim


@dataclass(frozen=True)
class IAlgorithmIOInfo:
    name: str
    dtype: Any
    shape: tuple[Dim, ...]
    strides: Dims
    vectorized_dim = -1
    components_per_element = 1


@dataclass(frozen=True)
class EngineLayer:
    name: str
    kind: str
    nodes: tuple[str, ...]
    tactic_name: str
    inputs: list[IAlgorithmIOInfo]
    outputs: list[IAlgorithmIOInfo]

    @property
    def implementation(self) -> int:
        return xxh32_intdigest(self.kind.encode())

    @property
    def tactic(self) -> int:
        return xxh32_intdigest(self.tactic_name.encode())


def kernels_of(engine: tempra.Engine) -> list[EngineLayer]:
    kernels, seen = [], Counter[str]()
    for x in connections(engine):
        seen[name := " + ".join(x.nodes) or x.kind] += 1
        if seen[name] > 1:
            name += f" ({seen[name]})"
        inputs, outputs = [*map(_described, x.reads)], [*map(_described, x.writes)]
        kernels.append(EngineLayer(name, x.kind, x.nodes, " | ".join(x.tactics), inputs, outputs))
    return kernels


def _described(x: KernelTensor) -> IAlgorithmIOInfo:
    return IAlgorithmIOInfo(x.name, data_type(x.dtype), x.shape, Dims.of(x.strides))
