"""Interpret a program's script: stages in turn, with branches, loops and sizes read in between."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tempra.errors import Error, ShapeError, located
from tempra.program import control as c
from tempra.program.plugin_call import PluginCall
from tempra.runtime.devices import Device
from tempra.runtime.execution.runner import Plan, Runner, TensorHandle
from tempra.runtime.execution.shapes import Sizes, bind_inputs, check_guards, check_profiles
from tempra.runtime.scripts.native_loops import INTERPRETED_ROUNDS, NativeLoop
from tempra.runtime.scripts.sequences import FUNCTIONS
from tempra.symbolic.dims import Symbol

MOST_REMEMBERED = 4096  # sets of guards, each with sizes at which it held
_BYTES_PER_ENTRY = 64  # roughly, on the host, for one port or one step of one round


class ScriptInterpreter:
    def __init__(self, device: Device, runner: Runner, profiles: Sequence[int]) -> None:
        self._device = device
        self._runner, self._program, self._profiles = runner, runner.program, profiles
        self._slots: dict[int, Any] = {}
        self._sizes = Sizes({})
        self._generators: dict[int, np.random.Generator] = {}
        self._passed: set[tuple[int, ...]] = set()
        self._guarded: dict[int, list[str]] = {}
        self._native_loops: dict[int, NativeLoop | None] = {}
        self._callers: dict[int, Callable[[list[TensorHandle], Sizes], list[TensorHandle]]] = {}
        self._handlers: dict[type, Callable[[Any, list[Any]], Sequence[Any]]] = {
            c.Read: self._read,
            c.Measure: self._measure,
            c.CheckGuards: self._require,
            c.Run: self._run,
            c.Repeat: self._repeat,
            c.Builtin: self._call,
            PluginCall: self._call_plugin,
            c.If: self._if,
            c.Loop: self._loop,
        }

    @property
    def sizes(self) -> Sizes:
        """The sizes at the end of the last run."""
        return self._sizes

    def run(self, inputs: Sequence[TensorHandle]) -> list[TensorHandle]:
        """The results may be inputs, or each other. Their kernels may still be queued."""
        assert self._program.script is not None
        self._sizes = bind_inputs(self._program, self._profiles, [x.shape for x in inputs])
        try:
            return self._block(self._program.script, inputs)
        except BaseException:
            with suppress(Error):  # A failed check must not be blamed on the next run.
                self._runner.wait(self._sizes)
            raise
        finally:
            self._slots = {}

    def _block(self, block: c.Block[int], arguments: Sequence[Any]) -> list[Any]:
        slots = self._slots
        slots.update(zip(block.parameters, arguments, strict=True))
        for action in block.actions:
            results = self._handlers[type(action)](action, [slots[n] for n in action.inputs])
            slots.update(zip(action.outputs, results, strict=True))
        return [slots[n] for n in block.results]

    # Sizes

    def _read(self, action: c.Read[int], inputs: list[TensorHandle]) -> Sequence[Any]:
        elements = self._runner.download(inputs[0], self._sizes).ravel().tolist()
        self._bind(action.symbols, [*map(int, elements)])
        bound = [(s, element) for s, element in zip(action.symbols, elements, strict=True) if s]
        if any(symbol.name in self._program.profiles[0] for symbol, _ in bound):
            check_profiles(self._program, self._profiles, self._sizes)
        for symbol, element in bound:
            if not symbol.low <= element <= symbol.high:
                limit = f"below {symbol.low}" if element < symbol.low else f"above {symbol.high}"
                raise ShapeError(f"{action.node}: {symbol} is {element}, and cannot be {limit}")
        return ()

    def _measure(self, action: c.Measure[int], inputs: list[TensorHandle]) -> Sequence[Any]:
        self._bind(action.symbols, inputs[0].shape)
        return ()

    def _bind(self, symbols: Sequence[Symbol | None], values: Sequence[int]) -> None:
        pairs = zip(symbols, values, strict=True)
        self._sizes = Sizes(self._sizes.symbols | {s.name: value for s, value in pairs if s})

    def _require(self, action: c.CheckGuards[int], inputs: list[TensorHandle]) -> Sequence[Any]:
        if id(action) not in self._guarded:
            self._guarded[id(action)] = [symbol.name for symbol in c.symbols_in(action)]
        key = (id(action), *map(self._sizes.symbols.__getitem__, self._guarded[id(action)]))
        if key not in self._passed:
            check_guards(self._program, action.guards, self._sizes)
            if len(self._passed) >= MOST_REMEMBERED:
                self._passed.clear()
            self._passed.add(key)
        return ()

    # Work

    def _plan(self, stage: int, rounds: int = 1) -> Plan:
        runner, names = self._runner, self._program.stages[stage].symbols
        key = (stage, rounds, *map(self._sizes.symbols.__getitem__, names))
        return runner.cached_plan(key) or runner.new_plan(key, stage, self._sizes, rounds)

    def _run(self, action: c.Run[int], inputs: list[TensorHandle]) -> Sequence[TensorHandle]:
        plan, ports = self._plan(action.stage), self._program.stages[action.stage].outputs
        types = (port.buffer.dtype for port in ports)
        outputs = list(map(self._runner.empty, types, plan.layout.output_shapes))
        plan.start([x.address for x in inputs + outputs])
        return outputs

    def _repeat(self, action: c.Repeat[int], inputs: list[TensorHandle]) -> Sequence[TensorHandle]:
        """Each state alternates between two tensors, such that the last round writes the result."""
        assert isinstance(action.body, int)
        rounds, states, empty = (
            self._sizes(action.rounds),
            inputs[: action.states],
            self._runner.empty,
        )
        scanned = inputs[action.states :][: action.scanned]
        shared = inputs[action.states + action.scanned :]
        stacks = []
        for port in self._program.stages[action.body].outputs[action.states :]:
            dtype, size = port.buffer.dtype, self._sizes.bytes(port.buffer)
            stacks.append(empty(dtype, (rounds, (size + -size % c.ROW_BYTES) // dtype.itemsize)))
        if rounds == 0:
            return [*states, *stacks]
        if limit := self._runner.limit:  # Each round has its own row in the tables below.
            body = self._runner.tables[action.body]
            limit.require(rounds * _BYTES_PER_ENTRY * (len(body.ports) + len(body.steps)))
        last, spare = ([empty(x.dtype, x.shape) for x in states] for _ in range(2))
        turns = np.arange(rounds)

        def rows(matrix: TensorHandle) -> Any:
            return matrix.address + turns * (matrix.shape[1] * matrix.dtype.itemsize)

        is_odd = (rounds - turns) % 2
        new = [np.where(is_odd, a.address, b.address) for a, b in zip(last, spare, strict=True)]
        old = [np.append(x.address, after[:-1]) for x, after in zip(states, new, strict=True)]
        same = [np.full(rounds, x.address) for x in shared]
        table = np.stack([*old, *map(rows, scanned), *same, *new, *map(rows, stacks)], 1)
        self._plan(action.body, rounds).start(table.ravel().tolist())
        return [*last, *stacks]

    def _call(self, action: c.Builtin[int], inputs: list[Any]) -> Sequence[Any]:
        arguments = self._sizes.shape(action.arguments)
        if action.function == "draw":
            return [self._runner.upload(np.array(self._random_key(action, arguments), np.uint64))]
        with located(action.node):
            return [FUNCTIONS[action.function](self._runner, *inputs, *arguments)]

    def _random_key(self, action: c.Builtin[int], seed: tuple[int, ...]) -> int:
        """With no seed it comes from the system, so that forked workers do not all draw alike."""
        if not seed:
            return int.from_bytes(os.urandom(8))
        if id(action) not in self._generators:
            self._generators[id(action)] = np.random.default_rng(seed)
        return int(self._generators[id(action)].integers(2**64, dtype=np.uint64))

    def _call_plugin(
        self, action: PluginCall[int], inputs: list[TensorHandle]
    ) -> Sequence[TensorHandle]:
        if id(action) not in self._callers:
            from tempra.runtime.scripts.plugin_calls import caller_of

            self._callers[id(action)] = caller_of(action, self._device, self._runner)
        return self._callers[id(action)](inputs, self._sizes)

    # Control flow

    def _if(self, action: c.If[int], inputs: list[Any]) -> Sequence[Any]:
        return self._block(action.then if self._sizes(action.condition) else action.otherwise, ())

    def _loop(self, action: c.Loop[int], states: list[Any]) -> Sequence[Any]:
        limit = self._sizes(action.limit)
        for number in range(limit):
            if number == INTERPRETED_ROUNDS and (native := self._native(action)):
                layouts = [self._plan(each.stage).layout for each in native.runs]
                if run := self._runner.bind_loop(layouts):
                    return native.finish(self._runner, run, self._slots, number, limit)
            counter = self._runner.upload(np.array(number, np.int64))
            states = self._block(action.body, [counter, *states])
            if not self._sizes(action.again):
                break
        return states

    def _native(self, action: c.Loop[int]) -> NativeLoop | None:
        if id(action) not in self._native_loops:
            self._native_loops[id(action)] = NativeLoop.of(action, self._program)
        return self._native_loops[id(action)]
