"""`If`, and the joining of what its branches give."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tempra.errors import ModelError, ShapeError
from tempra.graph import primitives as p
from tempra.graph.folding import constant_of
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.importer.flow.handover import (
    Handover,
    common,
    element_of,
    empty_like,
    host_sequence,
    known_outside,
)
from tempra.importer.items import (
    Body,
    Either,
    EmptyOptional,
    HostSequence,
    Item,
    PartialShape,
    StaticSequence,
)
from tempra.importer.registry import importer
from tempra.program import control
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import BOOL, I64
from tempra.symbolic.types import Guard

Way = Callable[[], Sequence[Item]]


@importer("If")
def if_else(condition: Value, *, then_branch: Body, else_branch: Body) -> Sequence[Item]:
    return branch(condition.graph, truth(condition), then_branch, else_branch)


def truth(condition: Value) -> Dim:
    if condition.dtype != BOOL:
        raise ModelError(f"the condition must be bool, not {condition.dtype}")
    return condition.graph.sizes(condition.reshape())[0]


def branch(graph: Graph, condition: Dim, then: Way, otherwise: Way) -> Sequence[Item]:
    """Import both sides of a branch, and merge their results.

    Exporters leave in sides whose shapes cannot fit, so such a side fails only a run that takes it.
    """
    if isinstance(known := graph.scope.decided.get(condition, condition), int):
        return then() if known else otherwise()
    merger = _BranchMerger(graph, condition)
    outcomes = [merger.attempt(side, way) for side, way in enumerate((then, otherwise))]
    match outcomes:
        case [ShapeError() as error, ShapeError()]:
            raise error
        case [ShapeError() as error, _] | [_, ShapeError() as error]:
            holds = int(outcomes[1] is error)
            text = error.message.replace("{", "{{").replace("}", "}}")
            guard = Guard(condition if holds else 1 - condition, graph.label, text, ())
            graph.scope.guards.setdefault(guard.holds, guard)
            graph.scope.decided[condition] = holds
            return then() if holds else otherwise()
        case [list(first), list(second)] if len(first) == len(second):
            return merger.finished([*map(merger.joined, first, second)])
    raise ModelError("its branches give different numbers of outputs")


def as_output(graph: Graph, item: Item) -> Value:
    """A model's output. If its rank differs from run to run, its shape is shown as ["..."]."""
    if isinstance(item, Value):
        return item
    if not isinstance(item, Either):
        raise ModelError("only tensors can be outputs, not sequences or optional values")
    if (known := graph.scope.decided.get(item.condition)) is not None:
        return as_output(graph, item.then if known else item.otherwise)
    merger = _BranchMerger(graph, item.condition)
    for side, way in enumerate((item.then, item.otherwise)):
        with graph.within(merger.scopes[side]):
            merger.results[side].append(value := as_output(graph, way))
    result = merger.handover.tensor(value.dtype, (dims.Symbol("...", 0, np.inf, 1).dim,))
    merger.finished([])
    return result


class _BranchMerger:
    def __init__(self, graph: Graph, condition: Dim) -> None:
        self.graph, self.condition, self.handover = graph, condition, Handover(graph)
        self.scopes = graph.scope.inner(), graph.scope.inner()
        self.results: tuple[list[Value], list[Value]] = [], []
        self._outer = set(graph.symbols.values())

    def attempt(self, side: int, way: Way) -> list[Item] | ShapeError:
        self.scopes[side].decided[self.condition] = 1 - side
        try:
            with self.graph.within(self.scopes[side]):
                return list(way())
        except ShapeError as error:
            return error

    def finished(self, items: list[Item]) -> list[Item]:
        then, otherwise = (s.block((), r) for s, r in zip(self.scopes, self.results, strict=True))
        outputs = tuple(self.handover.tensors)
        action = control.If(self.graph.label, (), outputs, self.condition, then, otherwise)
        self.graph.scope.actions.append(action)
        self.handover.measure()
        return items

    def joined(self, a: Item, b: Item) -> Item:
        match a, b:
            case Value(), Value():
                if a.dtype != b.dtype:
                    raise ModelError(f"its branches give {a.type} and {b.type}")
                if a is b:
                    return a
                if a.type == b.type and self._is_known(a) and self._is_known(b):
                    return self._chosen(a, b)
                if a.rank == b.rank and not _are_shapes_of_other_ranks(a, b):
                    return self._tensor(a, b, common(a.shape, b.shape))
            case StaticSequence() | HostSequence(), StaticSequence() | HostSequence() if (
                a.dtype != b.dtype
            ):
                raise ModelError(f"its branches give sequences of {a.dtype} and {b.dtype}")
            case StaticSequence(), StaticSequence() if [x.rank for x in a.tensors] == [
                x.rank for x in b.tensors
            ]:
                pairs = zip(a.tensors, b.tensors, strict=True)
                tensors = (self._tensor(x, y, common(x.shape, y.shape)) for x, y in pairs)
                return StaticSequence(a.dtype, tuple(tensors))
            case StaticSequence() | HostSequence(), StaticSequence() | HostSequence():
                return self._sequence(a, b)
            case EmptyOptional(), EmptyOptional():
                return a
        return Either(self.condition, self._alone(a, 0), self._alone(b, 1))

    def _alone(self, item: Item, side: int) -> Item:
        """Pass on a result that only one side has. The other side gives an empty placeholder."""
        match item:
            case Value() if not self._is_known(item):
                with self.graph.within(self.scopes[1 - side]):
                    pair = item, empty_like(self.graph, item.dtype, (0,) * item.rank)
                return self._tensor(pair[side], pair[1 - side], item.shape)
            case StaticSequence() | HostSequence():
                both = item, StaticSequence(item.dtype, ())
                return self._sequence(both[side], both[1 - side])
            case Either(condition, then, otherwise):
                if not control.symbols_in(condition) <= self._outer:
                    raise ModelError("the rank of a result depends on data read inside its branch")
                return Either(condition, self._alone(then, side), self._alone(otherwise, side))
        return item

    def _tensor(self, a: Value, b: Value, pattern: PartialShape | None) -> Value:
        assert pattern is not None
        self.results[0].append(a)
        self.results[1].append(b)
        return self.handover.tensor(a.dtype, known_outside(pattern, self._outer))

    def _sequence(
        self, a: StaticSequence | HostSequence, b: StaticSequence | HostSequence
    ) -> HostSequence:
        for scope, results, sequence in zip(self.scopes, self.results, (a, b), strict=True):
            with self.graph.within(scope):
                results.append(host_sequence(self.graph, sequence).handle)
        element = common(element_of(a), element_of(b))
        return self.handover.sequence(a.dtype, element and known_outside(element, self._outer))

    def _is_known(self, value: Value) -> bool:
        is_sizes = isinstance(value.op, p.Constant) and value.dtype in (I64, BOOL)
        return is_sizes and control.symbols_in(value.op) <= self._outer

    def _chosen(self, a: Value, b: Value) -> Value:
        pairs = zip(self.graph.sizes(a), self.graph.sizes(b), strict=True)
        elements = np.array([dims.choose(self.condition, x, y) for x, y in pairs], object)
        return self.graph.apply(constant_of(elements, a.type))


def _are_shapes_of_other_ranks(a: Value, b: Value) -> bool:
    """Such vectors are not merged, since their lengths may decide the ranks of other tensors."""
    return a.dtype == I64 and a.type.is_static and b.type.is_static and a.shape != b.shape
