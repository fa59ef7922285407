"""A computation: named inputs and outputs, the values between them, and guards on shapes."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tempra.errors import ModelError, ShapeError
from tempra.graph import primitives as p
from tempra.graph.folding import constant_of, elements_of, fold
from tempra.graph.meaning import Sizes, meaning
from tempra.graph.reading import read_sizes
from tempra.graph.value import Value
from tempra.program.control import Action, Block, CheckGuards
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Shape, Symbol
from tempra.symbolic.dtypes import I64, Array, DType
from tempra.symbolic.functions import convert
from tempra.symbolic.types import Guard, TensorType

LARGEST_TENSOR = 2**40  # in elements
TYPICAL_SIZE = 32  # Kernels are tuned for this where a size comes from data.


@dataclass
class Scope:
    """A block that is being imported: the model itself, a branch, or a loop's body."""

    depth: int = 0
    actions: list[Action[Value]] = field(default_factory=list)
    guards: dict[Dim, Guard] = field(default_factory=dict)
    read: ChainMap[Value, Shape] = field(default_factory=ChainMap)
    decided: ChainMap[Dim, int] = field(default_factory=ChainMap)  # Conditions known in here.

    def inner(self) -> Scope:
        return Scope(self.depth + 1, read=self.read.new_child(), decided=self.decided.new_child())

    def block(self, parameters: Iterable[Value], results: Iterable[Value]) -> Block[Value]:
        checks = (
            [CheckGuards[Value]("", (), (), tuple(self.guards.values()))] if self.guards else []
        )
        return Block(tuple(parameters), (*self.actions, *checks), tuple(results))


class Graph:
    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.inputs: dict[str, Value] = {}
        self.outputs: dict[str, Value] = {}
        self.scope = Scope()
        self.symbols: dict[str, Symbol] = {}
        self.raw: set[Symbol] = set()  # Symbols that hold a tensor's values, which may be negative.
        self.weights = weights
        self.pinned: set[str] = set()  # the weights whose contents the program depends on
        self.nodes: tuple[str, ...] = ()  # the ONNX nodes that new values are credited to
        self.applied_rules: set[str] = set()  # the names of those that have rewritten it
        self._live: set[Value] = set()

    # Building

    def apply(self, op: p.Op, *inputs: Value) -> Value:
        kind = op.infer(self.require, *(x.type for x in inputs))
        if dims.bounds(kind.size)[0] > LARGEST_TENSOR:
            raise ShapeError(f"a tensor of {kind} is too large: the limit is 2^40 elements")
        if any(isinstance(size, int) and size < 0 for size in kind.shape):
            raise ShapeError(f"a tensor of {kind} has a negative size")
        constants = [x.op for x in inputs if isinstance(x.op, p.Constant)]
        foldable = len(constants) == len(inputs) and not isinstance(op, p.Leaf)
        if foldable and (folded := fold(op, constants, kind)):
            return Value(self, folded, (), kind)
        return Value(self, op, inputs, kind)

    def constant(self, values: Any, dtype: DType | None = None) -> Value:
        array = np.asarray(values) if dtype is None else convert(np.asarray(values), dtype)
        return self.apply(constant_of(array, TensorType(array.dtype, array.shape)))

    def dimensions(self, sizes: Dim | Shape) -> Value:
        """A dimension as an int64 scalar, or several as a vector."""
        array = np.array(sizes, object)
        return self.apply(constant_of(array, TensorType(I64, array.shape)))

    def iota(self, extent: Dim) -> Value:
        return self.apply(p.Iota(extent))

    def require(self, holds: Dim, message: str, *shapes: Shape) -> None:
        if holds == 0:
            raise ShapeError(message.format(*map(list, shapes)))
        if not dims.at_most(1, holds):
            guard = Guard(holds, self.label, message, shapes)
            self.scope.guards.setdefault(holds, guard)

    def require_equal(self, found: Shape, wanted: Shape, message: str, *shapes: Shape) -> None:
        self.require(int(len(found) == len(wanted)), message, *shapes)
        for a, b in zip(found, wanted, strict=True):
            self.require(dims.is_equal(a, b), message, *shapes)

    def sizes(
        self,
        value: Value,
        low: float = -math.inf,
        high: float = math.inf,
        typical: int | None = None,
    ) -> Shape:
        """The elements of a small tensor of integers or truths, as dimensions.

        Those that come from data are read at run time, before the kernels that depend on them.
        A guard checks `low`. The caller vouches for `high`, and kernels are tuned for `typical`.
        """
        return read_sizes(value, low, high, typical)

    def symbol(
        self, name: str, low: float = 0, high: float = math.inf, typical: int | None = None
    ) -> Symbol:
        """A new symbol, which some action must give its value."""
        name = f"{name}#{len(self.symbols)}" if name in self.symbols else name
        usual = int(min(max(TYPICAL_SIZE if typical is None else typical, low), high))
        return self.symbols.setdefault(name, Symbol(name, low, high, usual))

    def placeholder(self, kind: TensorType) -> Value:
        """A tensor that an action gives, or that a block takes."""
        return self.apply(p.Input(kind, ""))

    @contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        before, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = before

    @contextmanager
    def crediting(self, nodes: Iterable[str]) -> Iterator[None]:
        before, self.nodes = self.nodes, tuple(dict.fromkeys(nodes))
        try:
            yield
        finally:
            self.nodes = before

    def set_output(self, name: str, value: Value) -> None:
        self.outputs[name] = value
        self._attach(value)

    # Reading

    @property
    def label(self) -> str:
        """The ONNX nodes that are being imported or rewritten, as errors name them."""
        return ", ".join(self.nodes)

    @property
    def guards(self) -> tuple[Guard, ...]:
        return tuple(self.scope.guards.values())

    def __iter__(self) -> Iterator[Value]:
        """The values that the outputs depend on, each after its inputs."""
        return iter(ancestors(self.outputs.values()))

    def __contains__(self, value: Value) -> bool:
        return value in self._live

    def contents(self, value: Value) -> Array:
        """The elements of a value that is known at build time. The weights behind it are pinned."""
        if isinstance(value.op, p.Constant):
            return elements_of(value.op)
        if not value.is_constant:
            raise ModelError(
                f"{value.name!r} must be known at build time, but is computed at run time",
                hint="export the model with that tensor as a constant",
            )
        self.pinned |= {x.op.name for x in ancestors([value]) if isinstance(x.op, p.Weight)}
        return self.evaluate([value], {}, dims.typical)[0]

    def evaluate(self, values: list[Value], feeds: Mapping[str, Array], size: Sizes) -> list[Array]:
        """The NumPy meaning of some values."""
        results: dict[Value, Array] = {}
        for value in ancestors(values):
            match value.op:
                case p.Input(name=name):
                    result = feeds[name]
                case p.Weight(name=name):
                    result = self.weights[name]
                case p.Constant(elements=tuple(elements)):
                    result = np.reshape(
                        [size(dim) for dim in elements], elements_of(value.op).shape
                    )
                case p.Constant():
                    result = elements_of(value.op)
                case op:
                    result = meaning(op, [results[x] for x in value.inputs], size)
            results[value] = result.astype(value.dtype, copy=False)
        return [results[value] for value in values]

    # Editing

    def replace(self, old: Value, new: Value) -> list[Value]:
        """Make everything that uses `old` use `new`. Gives the values that are then unused."""
        assert old.type == new.type, f"{old} cannot be replaced by {new}"
        users, old.users = old.users, []
        self._attach(new)
        for user in users:
            user.inputs = tuple(new if x is old else x for x in user.inputs)
        new.users += users
        new.name = new.name or old.name
        self.outputs = {name: new if x is old else x for name, x in self.outputs.items()}
        return list(self._detach(old))

    def _attach(self, root: Value) -> None:
        for value in ancestors([root], stop=self._live.__contains__):
            self._live.add(value)
            for operand in value.inputs:
                operand.users.append(value)

    def _detach(self, root: Value) -> Iterator[Value]:
        unused = [root]
        while unused:
            value = unused.pop()
            if value in self._live and not value.users and not value.is_output:
                self._live.remove(value)
                yield value
                for operand in value.inputs:
                    operand.users.remove(value)
                    unused.append(operand)


def ancestors(roots: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> list[Value]:
    """The roots and what they depend on, depth first and without recursion, short of `stop`."""
    order, seen = [], set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            order.append(value)
        elif value not in seen and not (stop and stop(value)):
            seen.add(value)
            stack += [(value, True), *((x, False) for x in reversed(value.inputs))]
    return order
