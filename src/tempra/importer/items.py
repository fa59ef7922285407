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

Pattern: TypeAlias = "tuple[Dim | None, ...]"  # a shape, with None where it varies


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is known at build time. It leaves no trace in the program."""

    dtype: DType
    tensors: tuple[Value, ...]

    def __post_init__(self) -> None:
        for tensor in self.tensors:
            require_element(self, tensor)


@dataclass(frozen=True)
class Kept:
    """A sequence that the host keeps. The one size of `handle` is its length."""

    handle: Value
    element: Pattern | None  # None if it has never held anything

    @property
    def dtype(self) -> DType:
        return self.handle.dtype


@dataclass(frozen=True)
class Nothing:
    """An optional value that is empty."""


@dataclass(frozen=True)
class Either:
    """The result of branches that differ in rank or in kind. Its users branch too."""

    condition: Dim
    then: Item
    otherwise: Item


Tensors: TypeAlias = Listed | Kept
Item: TypeAlias = Value | Listed | Kept | Nothing | Either
Body: TypeAlias = Callable[..., list[Item]]  # a subgraph, which is imported each time it is called


def declared_ranks(body: Body) -> list[int | None]:
    """Those of a subgraph's inputs, as far as the model gives them."""
    (subgraph,) = cast("functools.partial[list[Item]]", body).args
    return [None if x.shape is None else x.shape.rank() for x in subgraph.inputs]


def require_element(sequence: Tensors, tensor: Value) -> None:
    if tensor.dtype != sequence.dtype:
        raise ModelError(f"cannot put {tensor.type} in a sequence of {sequence.dtype}")
