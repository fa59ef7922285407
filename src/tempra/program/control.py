"""What the host does between kernels, in a model with control flow or data-dependent sizes.

Such a model is a *script*: a block of actions. While it is imported, the tensors of the actions
are values. Once it has been cut into straight-line stages, they are numbered slots.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Generic, TypeVar

from tempra.symbolic.dims import Dim, Expr, Shape, Symbol
from tempra.symbolic.types import Guard

T = TypeVar("T")

ROW_BYTES = 16  # the rows that a repeated stage reads and writes are padded to multiples of this


@dataclass(frozen=True)
class Action(Generic[T]):
    node: str
    inputs: tuple[T, ...]
    outputs: tuple[T, ...]

    @property
    def blocks(self) -> tuple[Block[T], ...]:
        return ()


@dataclass(frozen=True)
class Block(Generic[T]):
    parameters: tuple[T, ...]
    actions: tuple[Action[T], ...]
    results: tuple[T, ...]


# Sizes


@dataclass(frozen=True)
class Bind(Action[T]):
    symbols: tuple[Symbol | None, ...]


@dataclass(frozen=True)
class Read(Bind[T]):
    """Give symbols the elements of a small tensor, which must lie within their bounds."""


@dataclass(frozen=True)
class Measure(Bind[T]):
    """Give symbols the sizes of a tensor, or the length of a sequence."""


@dataclass(frozen=True)
class CheckGuards(Action[T]):
    guards: tuple[Guard, ...]


# Work


@dataclass(frozen=True)
class Run(Action[T]):
    """Run the kernels of a stage."""

    stage: int


@dataclass(frozen=True)
class Repeat(Action[T]):
    """Run one stage many times, without returning to the host in between.

    The inputs are states, then matrices with a row for each round, then what every round reads.
    The outputs are the last states, then matrices. Until it is a stage, `body` is a block.
    """

    body: Block[T] | int
    rounds: Dim
    states: int
    scanned: int

    @property
    def blocks(self) -> tuple[Block[T], ...]:
        return () if isinstance(self.body, int) else (self.body,)


@dataclass(frozen=True)
class Builtin(Action[T]):
    """One of the runtime's own functions, which arrange tensors and compute nothing."""

    function: str
    arguments: Shape


# Control flow


@dataclass(frozen=True)
class If(Action[T]):
    condition: Dim
    then: Block[T]
    otherwise: Block[T]

    @property
    def blocks(self) -> tuple[Block[T], ...]:
        return self.then, self.otherwise


@dataclass(frozen=True)
class Loop(Action[T]):
    """The body maps the round's number and the states to new states, while `again` is not 0."""

    body: Block[T]
    limit: Dim
    again: Dim

    @property
    def blocks(self) -> tuple[Block[T], ...]:
        return (self.body,)


def symbols_in(*items: Any) -> set[Symbol]:
    """The symbols in dimensions, and in any records and tuples of them."""
    found: set[Symbol] = set()
    waiting = list(items)
    while waiting:
        item = waiting.pop()
        if isinstance(item, Symbol):
            found.add(item)
        elif isinstance(item, tuple):
            waiting += item
        elif isinstance(item, Expr) or hasattr(item, "variables"):
            found.update(variable for variable in item.variables if isinstance(variable, Symbol))
        elif is_dataclass(item):
            waiting += [getattr(item, field.name) for field in fields(item)]
    return found
