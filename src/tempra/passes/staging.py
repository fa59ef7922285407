"""Cut a model with control flow or data-dependent sizes into straight-line graphs.

A stage computes what the next action needs, and as little else as it can, so that the rest may
still fuse with its users. Views and constants are never handed on: each stage makes its own.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tempra.graph import primitives as p
from tempra.graph.graph import Graph, ancestors
from tempra.graph.value import Value
from tempra.program import control as c
from tempra.program.control import Action, Block, symbols_in
from tempra.symbolic.dims import Symbol
from tempra.symbolic.types import Guard


@dataclass(frozen=True)
class Staged:
    """A model. With no script, its one stage is the whole of it."""

    whole: Graph
    stages: list[Graph]
    script: Block[int] | None


def cut_into_stages(graph: Graph, ranged: Iterable[Symbol] = ()) -> Staged:
    """The `ranged` symbols are read even if nothing uses them, since a profile limits them."""
    whole = graph.scope.block(graph.inputs.values(), graph.outputs.values())
    if all(isinstance(action, c.CheckGuards) for action in _needed(whole, ranged)):
        return Staged(graph, [graph], None)
    stages: list[Graph] = []
    given = symbols_in(*(x.type for x in graph.inputs.values()))
    cutter = _StageCutter(
        graph, stages, itertools.count(), depth=0, slots={}, known=given, checked=[]
    )
    return Staged(graph, stages, cutter.block(whole, ranged))


@dataclass
class _StageCutter:
    whole: Graph
    stages: list[Graph]
    numbers: Iterator[int]
    depth: int
    slots: dict[Value, int]  # The values that have been computed, and where they are kept.
    known: set[Symbol]
    checked: list[Guard]

    def block(self, block: Block[Value], wanted_after: Iterable[Symbol] = ()) -> Block[int]:
        needed = _needed(block, wanted_after)
        checks = (action for action in needed if isinstance(action, c.CheckGuards))
        guards = [(guard, symbols_in(guard)) for action in checks for guard in action.guards]
        actions = [action for action in needed if not isinstance(action, c.CheckGuards)]
        operands = [*map(self._operands, actions), list(block.results)]
        parameters, done = self._new_slots(block.parameters), list[Action[int]]()
        uses = _Uses(operands, self._unstored(x for group in operands for x in group))
        reads = {a.inputs[0]: a.inputs[0] for a in actions if isinstance(a, c.Read)}
        for number, action in enumerate([*actions, None]):
            done += self._checks(guards)
            if wanted := [x for x in operands[number] if x not in self.slots]:
                done.append(self._run([*wanted, *self._ready(reads)], uses, number))
            if action is not None:
                done.append(self._action(action))
        return Block(parameters, tuple(done), self._slots_of(block.results))

    def _checks(self, waiting: list[tuple[Guard, set[Symbol]]]) -> list[Action[int]]:
        """Each guard is checked as soon as its symbols are known."""
        ready = [guard for guard, symbols in waiting if symbols <= self.known]
        waiting[:] = [(guard, symbols) for guard, symbols in waiting if not symbols <= self.known]
        self.checked += ready
        return [c.CheckGuards("", (), (), tuple(ready))] if ready else []

    def _action(self, action: Action[Value]) -> Action[int]:
        inputs = self._slots_of(action.inputs)
        changes: dict[str, object] = {}
        match action:
            case c.Bind(symbols=symbols):
                self.known |= symbols_in(symbols)
            case c.If(then=then, otherwise=otherwise):
                changes = {"then": self._inner(then), "otherwise": self._inner(otherwise)}
            case c.Loop(body=body, again=again):
                changes = {"body": self._inner(body, symbols_in(again))}
            case c.Repeat(body=Block() as body):
                shared = self._stored_behind(body.results)
                inputs += self._slots_of(shared)
                changes = {"body": self._stage([*body.parameters, *shared], body.results)}
        outputs = self._new_slots(action.outputs)
        return replace(action, inputs=inputs, outputs=outputs, **changes)  # type: ignore[arg-type, return-value]

    def _inner(self, block: Block[Value], wanted_after: Iterable[Symbol] = ()) -> Block[int]:
        own = {"slots": dict(self.slots), "known": set(self.known), "checked": list(self.checked)}
        return replace(self, depth=self.depth + 1, **own).block(block, wanted_after)  # type: ignore[arg-type]

    def _operands(self, action: Action[Value]) -> list[Value]:
        """Its inputs, and what its blocks take from around them."""
        inner = [x for block in action.blocks for x in _tensors(block)]
        captured = _frontier(inner, lambda x: x.depth <= self.depth and not _is_free(x))
        return [*action.inputs, *captured]

    def _run(self, wanted: Sequence[Value], uses: _Uses, number: int) -> c.Run[int]:
        """The stage before an action, which also keeps what later actions need of its work."""
        computed = dict.fromkeys(x for x in self._unstored(wanted) if not _is_free(x))
        kept = [x for x in computed if uses.outlives(x, number, computed)]
        outputs = [x for x in dict.fromkeys([*wanted, *kept]) if x not in self.slots]
        inputs = self._stored_behind(outputs)
        stage = self._stage(inputs, outputs)
        return c.Run("", self._slots_of(inputs), self._new_slots(outputs), stage)

    def _stage(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> int:
        stage = Graph(self.whole.weights)
        stage.pinned, stage.scope.guards = self.whole.pinned, {g.holds: g for g in self.checked}
        copies: dict[Value, Value] = {}
        for value, name in zip(inputs, _port_names(inputs), strict=True):
            copies[value] = stage.inputs[name] = stage.apply(p.Input(value.type, name))
        for value in ancestors(outputs, stop=copies.__contains__):
            copies[value] = Value(stage, value.op, [copies[x] for x in value.inputs], value.type)
            copies[value].nodes = value.nodes
        for value, copy in copies.items():
            copy.name = value.name
        for value, name in zip(outputs, _port_names(outputs), strict=True):
            stage.set_output(name, copies[value])
        self.stages.append(stage)
        return len(self.stages) - 1

    def _ready(self, reads: dict[Value, Value]) -> list[Value]:
        """Take out the tensors that can be computed by now, so that their reads share one wait.

        Each is mapped to the value that last held it up, which is the one to look at first.
        """
        ready = []
        for tensor, obstacle in reads.items():
            if self._is_blocked(obstacle):
                continue
            edge = _frontier([tensor], lambda x: x in self.slots or self._is_blocked(x))
            if blocked := [x for x in edge if x not in self.slots]:
                reads[tensor] = blocked[0]
            else:
                ready.append(tensor)
        for tensor in ready:
            del reads[tensor]
        return ready

    def _is_blocked(self, value: Value) -> bool:
        if value in self.slots:
            return False
        return isinstance(value.op, p.Input) or not value.symbols <= self.known

    def _unstored(self, values: Iterable[Value]) -> list[Value]:
        return ancestors(values, stop=self.slots.__contains__)

    def _stored_behind(self, values: Sequence[Value]) -> list[Value]:
        return _frontier(values, self.slots.__contains__)

    def _slots_of(self, values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(self.slots[value] for value in values)

    def _new_slots(self, values: Sequence[Value]) -> tuple[int, ...]:
        self.slots |= zip(values, self.numbers, strict=False)
        return self._slots_of(values)


class _Uses:
    """Who needs each value of a block: other values, and the actions, which are numbered."""

    def __init__(self, operands: Sequence[Sequence[Value]], values: Iterable[Value]) -> None:
        self._last_action = {x: number for number, group in enumerate(operands) for x in group}
        self._users = defaultdict[Value, list[Value]](list)
        for value in values:
            for operand in value.inputs:
                self._users[operand].append(value)

    def outlives(self, value: Value, action: int, stage: Container[Value]) -> bool:
        """Whether it is needed after the stage before an action, if only through views."""
        waiting = [value]
        while waiting:
            view = waiting.pop()
            users = [user for user in self._users[view] if user not in stage]
            if self._last_action.get(view, -1) > action or not all(map(_is_free, users)):
                return True
            waiting += users
        return False


def _needed(block: Block[Value], wanted_after: Iterable[Symbol]) -> list[Action[Value]]:
    """The actions that the results or the guards depend on."""
    values: set[Value] = set()
    symbols = set(wanted_after)

    def use(tensors: Iterable[Value]) -> None:
        for value in ancestors(tensors, stop=values.__contains__):
            values.add(value)
            symbols.update(value.symbols)

    if all(isinstance(action, c.CheckGuards) for action in block.actions):
        return list(block.actions)
    use(block.results)
    kept = []
    for action in reversed(block.actions):
        gives = action.symbols if isinstance(action, c.Bind) else ()
        if isinstance(action, c.CheckGuards) or values & {*action.outputs} or symbols & {*gives}:
            kept.append(action)
            use([*action.inputs, *(x for inner in action.blocks for x in _tensors(inner))])
            symbols |= symbols_in(action)
    return kept[::-1]


def _tensors(block: Block[Value]) -> Iterator[Value]:
    """The values that the actions of a block, and of the blocks within it, take or give."""
    yield from block.results
    for action in block.actions:
        yield from action.inputs
        for inner in action.blocks:
            yield from _tensors(inner)


def _frontier(roots: Sequence[Value], stop: Callable[[Value], bool]) -> list[Value]:
    """The values at which a walk back from the roots stops."""
    behind = (x for value in ancestors(roots, stop) for x in value.inputs)
    return [x for x in dict.fromkeys([*roots, *behind]) if stop(x)]


def _is_free(value: Value) -> bool:
    """Whether it costs no kernel, so that each stage can make it again."""
    return value.is_constant or isinstance(value.op, (p.Constant, p.Iota, *p.VIEWS))


def _port_names(values: Sequence[Value]) -> list[str]:
    """The model's own names, where there are any and they differ."""
    names: dict[str, None] = {}
    for value in values:
        name = value.name or "#"
        while name in names:
            name = f"{name}#{len(names)}"
        names[name] = None
    return list(names)
