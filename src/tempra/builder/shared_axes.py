"""Find which axes with one name are really one dimension.

Exporters give one name to unrelated axes, so a name is only a hint. The model is imported once with
a symbol for each axis, and its guards show which of them its operators need to agree. Those keep a
name in common, and compile as if the name had been trusted. The others become `name@2` and so on.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import onnx_ir as ir

from tempra.builder.profiles import complete_profiles, dimensions
from tempra.errors import Error, InputError
from tempra.graph import primitives as p
from tempra.graph.graph import Graph, ancestors
from tempra.graph.value import Value
from tempra.importer.model import Declared, declared_inputs, import_graph
from tempra.program.control import Action, CheckGuards, If
from tempra.symbolic import dims
from tempra.symbolic.dims import Atom, Dim, Shape, Symbol
from tempra.symbolic.dtypes import Array, is_float
from tempra.symbolic.types import declared_name

_MANY_LAYERS = 8

# For each axis, the first of the axes that it must agree with, which may be itself.
Leaders: TypeAlias = dict[str, str]


def separate_unrelated_axes(
    model: ir.Model, weights: Mapping[str, Array], profiles: Sequence[Mapping[str, Any]] | None
) -> None:
    inputs = declared_inputs(model)
    apart = _names_apart(inputs)
    axes = [dim for shape in apart.values() for dim in shape if isinstance(dim, str)]
    repeated = {declared_name(axis) for axis in axes if axis != declared_name(axis)}
    if not repeated:
        return
    renamed = {name: replace(x, shape=apart[name]) for name, x in inputs.items()}
    try:
        sizes = dimensions(complete_profiles(profiles, renamed))
    except InputError:  # The profiles may use names that are only settled below.
        sizes = dimensions(complete_profiles(None, renamed))
    probe = _AxisProbe(weights, {x: x for x in axes if declared_name(x) in repeated}, sizes)
    _rename(model, apart, {axis: axis for axis in probe.leaders})
    try:
        leaders = probe.shared_axes(model)
    except Error:  # The build itself reports the error, unless trusting the names avoids it.
        leaders = {axis: declared_name(axis) for axis in probe.leaders}
    counts = Counter[str]()
    names = {leader: _numbered(leader, counts) for leader in dict.fromkeys(leaders.values())}
    _rename(model, apart, {axis: names[leader] for axis, leader in leaders.items()})


def _names_apart(inputs: Mapping[str, Declared]) -> dict[str, tuple[int | str, ...]]:
    """Each input's shape, with a name of its own for each free axis.

    The caches of a decoder's layers are alike but never meet. They share their names, so that the
    layers share their kernels.
    """
    kinds = {name: (re.sub(r"\d+", "", name), declared) for name, declared in inputs.items()}
    members, counts = Counter(kinds.values()), Counter[str]()
    families: dict[object, tuple[int | str, ...]] = {}
    shapes = {}
    for name, kind in kinds.items():
        is_layers = members[kind] >= _MANY_LAYERS and len(inputs[name].shape) > 2
        family = kind if is_layers or re.search("past|cache", name) else name
        if family not in families:
            shape = inputs[name].shape
            families[family] = tuple(
                x if isinstance(x, int) else _numbered(x, counts) for x in shape
            )
        shapes[name] = families[family]
    return shapes


def _numbered(axis: str, counts: Counter[str]) -> str:
    counts[name := declared_name(axis)] += 1
    return name if counts[name] == 1 else f"{name}@{counts[name]}"


def _rename(
    model: ir.Model, apart: Mapping[str, Sequence[int | str]], names: Mapping[str, str]
) -> None:
    for value in model.graph.inputs:
        if (name := value.name or "") in apart and value.shape is not None:
            pairs = zip(apart[name], value.shape, strict=True)
            value.shape = ir.Shape(names.get(str(axis), dim) for axis, dim in pairs)


class _NamesAreRight(Exception):  # noqa: N818 - It ends the probe early, and is no error.
    pass


class _AxisProbe(Graph):
    """A graph that watches its guards for axes that must agree."""

    def __init__(
        self, weights: Mapping[str, Array], leaders: Leaders, sizes: Mapping[str, Dim]
    ) -> None:
        super().__init__(weights)
        self.leaders, self._sizes = leaders, sizes
        firsts: dict[tuple[str, Dim], str] = {}
        for axis in leaders:  # An axis that the profiles fix has no guards to go by.
            leaders[axis] = firsts.setdefault((declared_name(axis), sizes[axis]), axis)

    def shared_axes(self, model: ir.Model) -> Leaders:
        with suppress(_NamesAreRight):
            self._stop_if_done()
            import_graph(model, self.weights, self._sizes, self)
            return _after(self.scope.actions, self.leaders)
        return self.leaders

    def require(self, holds: Dim, message: str, *shapes: Shape) -> None:
        is_new = self.scope.depth == 0 and holds not in self.scope.guards
        super().require(holds, message, *shapes)
        if is_new and (leaders := _tied_by(holds, self.leaders)) is not self.leaders:
            self.leaders = leaders
            self._stop_if_done()

    def apply(self, op: p.Op, *inputs: Value) -> Value:
        """Indexing an axis with a range over its namesake ties the two, as in attention masks."""
        result = super().apply(op, *inputs)
        if isinstance(op, p.Gather) and self.scope.depth == 0:
            table, *indices = inputs
            for size, index in zip(table.shape[op.axis :], indices, strict=False):
                if isinstance(size, int):
                    continue
                for a, b in itertools.product(dims.variables(size), _ranges_behind(index)):
                    if declared_name(str(a)) == declared_name(str(b)):
                        self.require(dims.is_equal(a.dim, b.dim), "")
        return result

    def _stop_if_done(self) -> None:
        if all(leader == declared_name(leader) for leader in self.leaders.values()):
            raise _NamesAreRight


def _ranges_behind(index: Value) -> list[Atom]:
    """The symbols in the extents of the ranges that an index is made of, if it reads no data."""
    behind = ancestors([index], stop=lambda x: is_float(x.dtype))
    if any(isinstance(x.op, p.Input) or any(is_float(y.dtype) for y in x.inputs) for x in behind):
        return []
    extents = (x.op.extent for x in behind if isinstance(x.op, p.Iota))
    return [symbol for extent in extents for symbol in dims.variables(extent)]


def _after(actions: Iterable[Action[Value]], leaders: Leaders) -> Leaders:
    """Add the ties within loops, and those that both ways of a branch make."""
    for action in actions:
        if isinstance(action, CheckGuards):
            for guard in action.guards:
                leaders = _tied_by(guard.holds, leaders)
        elif isinstance(action, If):
            then, otherwise = (_after(block.actions, leaders) for block in action.blocks)
            firsts: dict[tuple[str, str], str] = {}
            leaders = {x: firsts.setdefault((then[x], otherwise[x]), x) for x in leaders}
        else:
            leaders = _after((x for block in action.blocks for x in block.actions), leaders)
    return leaders


def _tied_by(guard: Dim, leaders: Leaders) -> Leaders:
    """A guard ties two axes of one name if it fails when either grows or shrinks alone."""
    symbols = {x.name: x for x in dims.variables(guard) if isinstance(x, Symbol)}
    namesakes = defaultdict[str, set[str]](set)
    for name in symbols.keys() & leaders.keys():
        namesakes[declared_name(name)].add(leaders[name])
    usual: dict[str, int] = {}
    for name in sorted(symbols):  # From 3 up, one less is still not 1, which would broadcast.
        usual.setdefault(declared_name(name), max(symbols[name].typical, 3))

    def holds(moved: str, step: int) -> bool:
        def size(symbol: Symbol) -> int:
            return usual[declared_name(symbol.name)] + step * (leaders.get(symbol.name) == moved)

        return bool(dims.evaluate(guard, size))

    for groups in namesakes.values():
        if len(groups) > 1 and holds("", 0):
            pinned = [x for x in groups if not holds(x, 1) and not holds(x, -1)]
            if len(pinned) == 2:
                first, second = sorted(pinned, key=lambda axis: (len(axis), axis))
                leaders = {axis: first if x == second else x for axis, x in leaders.items()}
    return leaders
