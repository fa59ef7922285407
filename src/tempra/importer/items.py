"""What a name in a model can stand for, besides a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, cast

from tempra.errors import ModelError
from tempra.graph.value import Value
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import DType

PartialShape: TypeAlias = "tuple[Dim | None, ...]"  # None stands for a size that varies.


@dataclass(frozen=True)
class StaticSequence:
    """A sequence whose length is known at build time. It leaves no trace in the program."""

    dtype: DType
    tensors: tuple[Value, ...]

    def __post_init__(self) -> None:
        for tensor in self.tensors:
            require_element(self, tensor)


@dataclass(frozen=True)
class HostSequence:
    """A list of tensors that the host keeps during a run. `handle` has the shape [its length]."""

    handle: Value
    element: PartialShape | None  # The shape of its tensors, or None while it has had none.

    @property
    def dtype(self) -> DType:
        return self.handle.dtype


@dataclass(frozen=True)
class EmptyOptional:
    """An optional value that is empty."""


@dataclass(frozen=True)
class Either:
    """One of two results that differ in rank or in kind. A node that uses it becomes a branch."""

    condition: Dim
    then: Item
    otherwise: Item


Tensors: TypeAlias = StaticSequence | HostSequence
Item: TypeAlias = Value | StaticSequence | HostSequence | EmptyOptional | Either
Body: TypeAlias = Callable[..., list[Item]]  # A subgraph. Each call imports it anew.


def declared_ranks(body: Body) -> list[int | None]:
    """Those of a subgraph's inputs, as far as the model gives them."""
    (subgraph,) = cast("functools.partial[list[Item]]", body).args
    return [None if x.shape is None else x.shape.rank() for x in subgraph.inputs]


def require_element(sequence: Tensors, tensor: Value) -> None:
    if tensor.dtype != sequence.dtype:
        raise ModelError(f"cannot put {tensor.type} in a sequence of {sequence.dtype}")
