"""A named stretch of device memory that kernels read and write."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import DType


class Role(Enum):
    INPUT = "input"  # the caller's, under the model's name
    OUTPUT = "output"
    WEIGHT = "weight"  # as the engine file stores it, under its ONNX name
    LITERAL = "literal"  # a small table that is part of the program
    PREPARED = "prepared"  # computed from weights at load
    ACTIVATION = "activation"  # in a context's arena
    STATE = "state"  # a context's own, zero at first, and kept from run to run


@dataclass(frozen=True)
class Buffer:
    role: Role
    name: str
    dtype: DType
    size: Dim  # in elements

    def __hash__(self) -> int:
        return hash(self.name)  # buffers are looked up all the time, and names seldom repeat

    @property
    def is_constant(self) -> bool:
        return self.role in (Role.WEIGHT, Role.LITERAL, Role.PREPARED)

    @property
    def bytes(self) -> Dim:
        return self.size * self.dtype.itemsize
